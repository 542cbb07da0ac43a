"""Checks each part of an installation. Every failure names its fix."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import sqlite3
import sys
import time
from collections.abc import Callable
from functools import partial
from sqlite3 import Connection, Row
from typing import Any, NamedTuple

from cachelane.core import CacheLaneError, release, words
from cachelane.core.config import Config
from cachelane.installer import edits, install, plugin
from cachelane.planner import stored
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.forecast.habits import Habits
from cachelane.planner.state import SessionState
from cachelane.planner.stored import Remembered
from cachelane.proxy.collector import Collector
from cachelane.proxy.route import Route
from cachelane.proxy.upstream import probe
from cachelane.store import config as configs
from cachelane.store import database, files, health, link, mod_report, network, paths, recall, stats
from cachelane.store.client_settings import ANTHROPIC
from cachelane.store.models import load_models
from cachelane.store.scope import Scope
from cachelane.store.standing import NOT_INSTALLED, SILENT, Standing

OK, WARN, FAIL = "ok", "warn", "fail"
MOST_FALLBACKS, RECENT_TURNS, TURNS_TO_JUDGE = 0.05, 20, 5
OLDEST_SQLITE = 3, 34
_UPDATE = "Run `claude update`."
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
        configs.load()
        return OK, paths.own(paths.CONFIG), ""
    except CacheLaneError as error:
        return FAIL, str(error), "Correct the file. Until then, the last good settings stay in use."


def _database(_: Config) -> Finding:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        found, needed = (".".join(map(str, version)) for version in (sqlite3.sqlite_version_info, OLDEST_SQLITE))
        return FAIL, f"this Python has SQLite {found}", f"Install CacheLane with one that has {needed} or later."
    path = paths.own(paths.DATABASE)
    if database.is_foreign():
        return (
            WARN,
            f"{path} is the older tool's",
            "None needed: it is set aside, whole, when the first turn is recorded.",
        )
    for place in paths.home(), path:
        if os.path.exists(place) and not os.access(place, os.W_OK):
            return FAIL, f"{place} is read-only", "Make it writable. Until then, nothing is recorded or pruned."
    turns = database.read(lambda db: db.execute("SELECT total(turns) FROM totals").fetchone()[0])
    return OK, f"{words.counted(turns, 'turn')} recorded", ""


def _registration(config: Config) -> Finding:
    edit, fix = install.editor(), "Run `cachelane install`."
    hooks = {event: edits.our_hooks(edit.settings, event) for event in edits.HOOKS}
    missing = [f"the {event} hook" for event, ours in hooks.items() if not ours]
    missing += ["the MCP server"] * (
        not edits.is_our_server(edit.state.section("mcpServers", like={}).get("cachelane"))
    )
    if len(missing) > len(hooks):
        return (FAIL, "not installed", fix) if Standing(config, os.getcwd()).no_plugin else (OK, "the plugin alone", "")
    if missing:
        return FAIL, f"missing {', '.join(missing)}", fix
    if not os.path.exists(program := shlex.split(hooks["SessionStart"][0]["command"])[0]):
        return FAIL, f"the hooks run {program}, which is gone", fix
    if not Standing(config, os.getcwd()).has_hooks:
        return FAIL, "disableAllHooks is set, so nothing of CacheLane's is started", "Unset it, or use `cachelane run`."
    return OK, "hooks and MCP server", ""


def _latest_session(db: Connection) -> Row | None:
    query = "SELECT transcript FROM sessions WHERE transcript IS NOT NULL AND last_at ORDER BY last_at DESC LIMIT 1"
    row: Row | None = db.execute(query).fetchone()
    return row


def _client_version(here: Standing) -> str:
    """As the plugin gave it, or else from the latest transcript: running the client would have side effects."""
    if here.report and here.no_plugin != SILENT:
        return str(here.report.get("version") or "")
    row = database.read(_latest_session)
    if not row or not os.path.isfile(row[0]):
        return ""
    with open(row[0], "rb") as file:
        file.seek(max(0, os.path.getsize(row[0]) - (1 << 20)))
        found = re.findall(rb'"version": ?"(\d{1,6}\.\d{1,6}\.\d{1,6})"', file.read())
    return found[-1].decode() if found else ""


def _loads_no_mods(version: str) -> bool:
    return bool(version) and release(version) < release(mod_report.OLDEST_CLIENT)


def _client(config: Config) -> Finding:
    version = _client_version(Standing(config, os.getcwd()))
    if _loads_no_mods(version):
        needs = f"it needs {mod_report.OLDEST_CLIENT}; before 2.1.285, a base URL also loses the 1M window"
        return WARN, f"{version} cannot load the plugin: {needs}", _UPDATE
    if not mod_report.can_prune(version):
        return WARN, f"{version} is older than {mod_report.PRUNES_FROM}, so the plugin does not prune", _UPDATE
    return OK, version or "no session seen yet", ""


def _why_the_plugin_is_missing(here: Standing, *, has_proxy: bool) -> Finding:
    why = here.no_plugin
    instead = "With an API key, `cachelane install --proxy` works without mods."
    if why == NOT_INSTALLED:
        return WARN, why, "Run `cachelane install`."
    status = WARN if has_proxy else FAIL
    if why == SILENT and _loads_no_mods(version := _client_version(here)):
        return status, f"it cannot load, because Claude Code is {version}", f"{_UPDATE} {instead}"
    if why == SILENT:
        return WARN, why, f"Open a new window. If it stays so, `/plugin` in Claude Code may say why. {instead}"
    return status, why, "Run `cachelane install`." if why.endswith("is gone") else instead


def _plugin(config: Config) -> Finding:
    here = Standing(config, os.getcwd())
    record = install.read_record()
    if here.no_plugin and (not record or record.hooks_only):
        return OK, here.no_plugin, ""
    if here.no_plugin:
        return _why_the_plugin_is_missing(here, has_proxy=bool(record and record.fixed_route))
    if os.path.isdir(paths.claude(*paths.PLUGIN)) and plugin.outdated():
        return WARN, "it is from another release or another Python", "Run `cachelane install`."
    if not here.report:
        return OK, "installed, and not heard from yet", ""
    if here.report.get("is_guarded"):
        fix = "Ask an administrator to enable the plugin in the managed settings; see the manual's page on rollout."
        return WARN, "it runs, but managed settings keep it from pruning and summarising", fix
    if here.report.get("offers_recall") is False:
        fix = "Allow the cachelane MCP server, and leave out --strict-mcp-config and --no-session-persistence."
        return WARN, "it runs, but leaves the context whole, since the model is not offered cachelane_expand", fix
    if refused := here.report.get("refused"):
        return WARN, f"it runs, but may not set {', '.join(map(str, refused))}", "Ask an administrator to allow that."
    return OK, f"it last reported at {words.moment(here.report['at'])}", ""


def _route(config: Config) -> Finding:
    here, record = Standing(config, os.getcwd()), install.read_record()
    if here.no_proxy and record and record.fixed_route:
        return FAIL, f"the proxy is not in the path: {here.no_proxy}", "Remove that, or run `cachelane install`."
    if here.no_proxy:
        return OK, f"no proxy: {here.no_proxy}", ""
    if (
        here.is_fixed
        and here.upstream == ANTHROPIC
        and here.env.get("ENABLE_TOOL_SEARCH", "").lower() in ("", "false", "0")
    ):
        return WARN, "tool search is not switched on", 'Set env.ENABLE_TOOL_SEARCH to "true" in settings.json.'
    return OK, f"through the proxy to {_upstream_of(here)}", ""


def _upstream_of(here: Standing) -> str:
    record = install.read_record()
    is_the_configs = record.keep_base_url if record else not here.url
    return here.config.upstream if is_the_configs else here.upstream


def _stored_state(_: Config) -> Finding:
    def damage(db: Connection) -> dict[str, str]:
        found = {}
        for what, note in recall.all_of(db, recall.DAMAGE).items():
            at, _, how = note.decode(errors="replace").partition(" ")
            if at.isdigit() and int(at) > time.time() - 7 * database.DAY:
                found[what] = f"{how}; it was started afresh"
        texts: list[tuple[str, Any, object]] = [("habits", Habits, recall.learned(db, recall.HABITS))]
        texts += [("lessons", Lessons, text) for text in recall.all_of(db, recall.LESSONS).values()]
        for what, kind, table in (
            ("state of a session", SessionState, "session_states"),
            ("state of a conversation", Remembered, "conversations"),
        ):
            texts += [
                (what, kind, row[0])
                for row in db.execute(f"SELECT CAST(state AS BLOB) FROM {table} ORDER BY used_at DESC LIMIT 50")
            ]
        for what, kind, text in texts:
            try:
                if text is not None:
                    stored.load(kind, text)
            except stored.Damaged as error:
                found[what] = str(error)
        return found

    if found := database.read(damage):
        detail = "; ".join(f"the stored {what} was damaged ({how})" for what, how in found.items())
        return WARN, detail, "None needed: it is learned again. `cachelane doctor --forget` clears this note."
    return OK, "whole", ""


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
    if state == link.FOREIGN and Standing(config, os.getcwd()).is_fixed:
        return FAIL, "the port is taken", link.port_conflict(config.base_url)
    if state == link.FOREIGN:
        return OK, "not running; another program has its port, so the next prompt starts it on a spare one", ""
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
    return OK, "not running" + "; the next prompt starts it" * bool(record), ""


def _fallbacks(_: Config) -> Finding:
    week = database.read(lambda db: stats.summary(db, Scope(since=time.time() - 7 * database.DAY)))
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
        return WARN, "everything is off, and turns are only recorded", "Run `cachelane enable`."
    if off := database.read(lambda db: health.off(db, time.time())):
        detail = "; ".join(f"{name}: {why}" for name, why in off.items())
        return WARN, detail, "None needed. To try again at once, run `cachelane doctor --forget`."
    return (OK, "none has stood down", "") if config.may_prune else (WARN, "pruning is off", "Run `cachelane enable`.")


def _telemetry(config: Config) -> Finding:
    collector = Collector.named()
    if not collector.is_wanted(config):
        return OK, "off", ""
    if collector.obstacle:
        why, fix = collector.obstacle
        return FAIL, f"nothing is sent: {why}", fix
    daemon = link.Daemon(config)
    state, status = daemon.ask("status")
    is_running = state == link.OURS
    is_started_by_the_client = daemon.hello["detached"] if is_running else install.read_record()
    if is_started_by_the_client:
        in_settings = Collector.named(by_shell=False).exporter_variables
        if only_in_shell := ", ".join(sorted(collector.exporter_variables - in_settings)):
            detail = f"Claude Code does not pass on what is set only in the shell: {only_in_shell}"
            return FAIL, detail, "Put that under env in Claude Code's settings.json."
    if is_running and status.get("metrics_problem"):
        return FAIL, status["metrics_problem"], "Check the collector's endpoint, protocol and headers."
    return OK, "on", ""


def _upstream(config: Config) -> Finding:
    """By the daemon, if it runs, with the network settings that Claude Code would hand it here."""
    here = Standing(config, os.getcwd())
    if here.provider:
        return OK, f"not tried: Claude Code reaches {here.provider} by its own way", ""
    upstream = _upstream_of(here)
    route = Route(upstream, network.to(upstream, here.env))
    found = link.Daemon(config).ask("probe", route._asdict(), timeout=20)[1] or asyncio.run(probe(route))
    if isinstance(found, int):
        return OK, f"{upstream} answered with status {found}; no key was sent", ""
    fix = "Check the base URL and HTTPS_PROXY. For a company CA, set NODE_EXTRA_CA_CERTS to its file."
    return FAIL, f"{upstream}: {found}", fix


def forget_lessons() -> None:
    link.Daemon(configs.load_or_last_good()).ask("forget_lessons")
    writer = database.Writer()
    for prefix in recall.LESSONS, recall.DAMAGE:
        writer.write(partial(recall.forget, prefix=prefix))
    writer.close()


def run(*, probing: bool) -> list[Check]:
    try:
        config = configs.load_or_last_good()
    except CacheLaneError:
        config, probing = Config(), False  # the upstream is not known
    checks: dict[str, Callable[[Config], Finding]] = {
        "python": _python,
        "config": _config,
        "database": _database,
        "registration": _registration,
        "plugin": _plugin,
        "route": _route,
        "claude code": _client,
        "daemon": _daemon,
        "fallback rate": _fallbacks,
        "cache reads": _cache_reads,
        "mechanisms": _mechanisms,
        "stored state": _stored_state,
        "opentelemetry": _telemetry,
    } | ({"upstream": _upstream} if probing else {})
    results = []
    for name, check in checks.items():
        try:
            results.append(Check(name, *check(config)))
        except (CacheLaneError, OSError) as error:
            if str(error) not in [earlier.detail for earlier in results]:
                results.append(Check(name, FAIL, str(error), "Correct the file named, or move it away."))
    return results
