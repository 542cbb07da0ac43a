"""Checks each part of an installation. Every failure names its fix."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from sqlite3 import Connection
from typing import NamedTuple

from cachelane.core import CacheLaneError, words
from cachelane.core.config import Config
from cachelane.installer import edits, install, routing
from cachelane.planner.accounting.counting import READINGS
from cachelane.store import config as configs
from cachelane.store import database, files, link, paths, recall, stats
from cachelane.store.models import load_models

OK, WARN, FAIL = "ok", "warn", "fail"
OLDEST_FULL_CLIENT = 2, 1, 285  # older ones lose the 1M window behind a base URL
MOST_FALLBACKS, RECENT_TURNS, TURNS_TO_JUDGE = 0.05, 20, 5
Finding = tuple[str, str, str]  # status, detail, fix


class Check(NamedTuple):
    name: str
    status: str
    detail: str
    fix: str


def _python(_: Config) -> Finding:
    return OK, f"{sys.version.split()[0]} at {sys.executable}", ""


def _config(_: Config) -> Finding:
    try:
        load_models()
        return OK, f"upstream {configs.load().upstream}", ""
    except CacheLaneError as error:
        return FAIL, str(error), "Correct the file. Until then, the last good settings stay in use."


def _database(_: Config) -> Finding:
    path = paths.own(paths.DATABASE)
    if database.is_foreign():
        return (
            WARN,
            f"{path} is the older tool's",
            "None needed: it is set aside, whole, when the first turn is recorded.",
        )
    turns = database.read(lambda db: db.execute("SELECT total(turns) FROM totals").fetchone()[0])
    if any(os.path.exists(place) and not os.access(place, os.W_OK) for place in (path, paths.home())):
        return FAIL, f"{path} is read-only", "Make it and its folder writable."
    return OK, f"{words.counted(turns, 'turn')} recorded", ""


def _registration(config: Config) -> Finding:
    edit, fix = install.editor(), "Run `cachelane install`."
    hooks = {event: edits.our_hooks(edit.settings, event) for event in edits.HOOKS}
    missing = [f"the {event} hook" for event, ours in hooks.items() if not ours]
    missing += ["the MCP server"] * ("cachelane" not in edit.state.section("mcpServers", like={}))
    if missing:
        return FAIL, "not installed" if len(missing) > len(hooks) else f"missing {', '.join(missing)}", fix
    if not os.path.exists(program := shlex.split(hooks["SessionStart"][0]["command"])[0]):
        return FAIL, f"the hooks run {program}, which is gone", fix
    if edit.settings.data.get("disableAllHooks"):
        return (
            FAIL,
            "disableAllHooks is set, so nothing starts the proxy",
            "Unset it, or run `cachelane proxy` yourself.",
        )
    if edit.record.hooks_only or edit.record.keep_base_url:
        return OK, "hooks only" if edit.record.hooks_only else "hooks and MCP server, behind another proxy", ""
    env = routing.environment(edit.settings)
    if env.get(edits.BASE_URL) != config.base_url:
        return FAIL, f"the base URL is not {config.base_url}", fix
    if link.is_diverted(env, config):
        return FAIL, "Claude Code would send its requests to your outbound proxy, not to CacheLane", fix
    if config.upstream == routing.ANTHROPIC and env.get("ENABLE_TOOL_SEARCH", "").lower() in ("", "false", "0"):
        return WARN, "tool search is not switched on", 'Set env.ENABLE_TOOL_SEARCH to "true" in settings.json.'
    return OK, "hooks, MCP server and base URL", ""


def _client_version(_: Config) -> Finding:
    """Read from the latest transcript, since running the client would have side effects."""
    query = "SELECT transcript FROM sessions WHERE transcript IS NOT NULL ORDER BY last_at DESC LIMIT 1"
    row, found = database.read(lambda db: db.execute(query).fetchone()), []
    if row and os.path.isfile(row[0]):
        with open(row[0], "rb") as file:
            file.seek(max(0, os.path.getsize(row[0]) - (1 << 20)))
            found = re.findall(rb'"version": ?"(\d+)\.(\d+)\.(\d+)"', file.read())
    if not found:
        return OK, "no session seen yet", ""
    version = b".".join(found[-1]).decode()
    if tuple(map(int, found[-1])) < OLDEST_FULL_CLIENT:
        return (
            WARN,
            f"{version} loses the 1M window behind a base URL",
            "Run `claude update`, or add [1m] to the model's name.",
        )
    return OK, version, ""


def _daemon(config: Config) -> Finding:
    state, status = link.Daemon(config).ask("status")
    record = install.read_record()
    if state == link.OURS and status["database_problem"]:
        return (
            FAIL,
            f"it cannot write the database: {status['database_problem']}",
            f"Free disk space, or fix {paths.home()}.",
        )
    if state == link.OURS:
        return OK, f"version {status['version']}, process {status['pid']}, port {status['port']}", ""
    if record and record.hooks_only:
        return OK, "not needed with hooks only", ""
    if state == link.FOREIGN:
        return FAIL, "the port is taken", link.port_conflict(config)
    if state == link.SILENT:
        return (
            FAIL,
            "running, but not answering",
            f"End the process; the next prompt starts another. See {paths.own(paths.LOG)}.",
        )
    if not config["features.auto_proxy"]:
        return (
            FAIL,
            "not running, and features.auto_proxy is off",
            "Run `cachelane proxy`, or `cachelane config set features.auto_proxy true`.",
        )
    if b"cannot listen" in (files.read_bytes(paths.own(paths.LOG)) or b"").rstrip().rpartition(b"\n")[2]:
        return FAIL, f"it could not listen on {config.base_url}", "Run `cachelane config set proxy.port PORT`."
    return OK, "not running; the next prompt starts it (`cachelane proxy` runs it here)", ""


def _fallbacks(_: Config) -> Finding:
    week = database.read(lambda db: stats.summary(db, stats.Scope(since=time.time() - 7 * database.DAY)))
    detail = f"{week['fallbacks']} of the last week's {week['proxied_requests']} requests were passed on unplanned"
    if week["fallback_ratio"] > MOST_FALLBACKS and week["fallbacks"] > 2:
        return FAIL, detail, f"Upgrade CacheLane, or report what {paths.own(paths.LOG)} says."
    return OK, detail, ""


def _recent_reads(db: Connection) -> list[int]:
    query = "SELECT cache_read FROM turns WHERE kind = 'turn'"
    query += " AND input + cache_read + cache_write_5m + cache_write_1h > 4096"  # shorter prompts may not be cached
    return [row[0] for row in db.execute(f"{query} ORDER BY id DESC LIMIT {RECENT_TURNS}")]


def _cache_reads(_: Config) -> Finding:
    reads = database.read(_recent_reads)
    detail = f"{sum(map(bool, reads))} of the last {len(reads)} turns read the cache"
    if len(reads) >= TURNS_TO_JUDGE and not any(reads):
        return FAIL, detail, "Check that the upstream passes cache_control on. `cachelane report` names any drift."
    return OK, detail if reads else "no turns yet", ""


def _mechanisms(config: Config) -> Finding:
    if config["proxy.relay_only"]:
        return WARN, "the proxy only relays", "Run `cachelane enable`."
    learned = database.read(recall.lessons).items()
    down = [
        f"{name} on {key}: {why}"
        for key, lessons in learned
        for name, why in lessons["stood_down"].items()
        if name not in READINGS
    ]
    if down:
        return (
            WARN,
            "stood down: " + "; ".join(down),
            "If the upstream has changed since, run `cachelane doctor --forget`.",
        )
    return OK, "none has stood down", ""


def _upstream(config: Config) -> Finding:
    from cachelane.proxy.upstream import Upstream, UpstreamError

    async def reach() -> int:
        upstream = Upstream()
        try:
            async with asyncio.timeout(15), upstream.open(config.upstream, b"HEAD", b"/api/hello", [], b"") as response:
                return response.status
        finally:
            await upstream.close()

    try:
        return OK, f"{config.upstream} answered with status {asyncio.run(reach())}; no key was sent", ""
    except (UpstreamError, TimeoutError) as error:
        fix = "Check proxy.upstream_host and HTTPS_PROXY. For a company CA, set NODE_EXTRA_CA_CERTS to its file."
        return FAIL, f"{config.upstream}: {str(error) or 'timed out'}", fix


def forget_lessons() -> None:
    link.Daemon(configs.load_or_last_good()).ask("forget_lessons")
    writer = database.Writer()
    writer.write(recall.forget_lessons)
    writer.close()


def run(*, probe: bool) -> list[Check]:
    try:
        config = configs.load_or_last_good()
    except CacheLaneError:
        config, probe = Config(), False  # the upstream is not known
    checks: dict[str, Callable[[Config], Finding]] = {
        "python": _python,
        "config": _config,
        "database": _database,
        "registration": _registration,
        "claude code": _client_version,
        "daemon": _daemon,
        "fallback rate": _fallbacks,
        "cache reads": _cache_reads,
        "mechanisms": _mechanisms,
    } | ({"upstream": _upstream} if probe else {})
    results = []
    for name, check in checks.items():
        try:
            results.append(Check(name, *check(config)))
        except (CacheLaneError, OSError) as error:
            results.append(Check(name, FAIL, str(error), "Correct the file named, or move it away."))
    return results
