"""One line for Claude Code's status bar: the limits for a subscriber, and the dollars for a key."""

from __future__ import annotations

import sqlite3
import sys
import time

from cachelane.core import CacheLaneError, words
from cachelane.store import config as configs
from cachelane.store import database, files, limits, pacing, readings, stats
from cachelane.store.scope import Scope


def _keep(session: str, given: list[readings.Reading], now: float) -> None:
    told = database.read(lambda db: limits.own_meter(db).last_told(session))
    if all(told.get(reading.kind) == reading.percent for reading in given):
        return
    writer = database.Writer(timeout=0.2)
    try:
        writer.write(lambda db: limits.own_meter(db).add_redrawn(session, given, now))
    except (sqlite3.Error, OSError):
        pass  # the next refresh brings it again
    finally:
        writer.close()


def _of_limits(db: sqlite3.Connection, now: float, *, is_pacing: bool) -> list[str]:
    meter = limits.own_meter(db)
    parts = [words.limit(kind, window, now) for kind, window in limits.standings(meter, now).items()]
    extra = limits.extra_usage(meter, now)
    if extra and extra["is_running"]:
        parts.append(words.extra_usage(extra))
    if is_pacing and pacing.in_force(meter, now):
        parts.append("pacing")
    return parts


def line(raw: bytes, now: float) -> str:
    given = files.parse_object(raw, "the status line's input")
    session = str(given.get("session_id"))
    reported = readings.in_report(given.get("rate_limits"))
    if reported:
        _keep(session, reported, now)
    config = configs.load_or_last_good()

    def parts(db: sqlite3.Connection) -> list[str]:
        found = stats.sessions(db, Scope(session=session), 1)
        warmth = [words.warmth(found[0], now)] if found else []
        if reported or (found and found[0]["api_equivalent"]):
            windows = _of_limits(db, now, is_pacing=config["pace.enabled"])
            return [*(windows or ["no limit reading yet; see `cachelane limits`"]), *warmth]
        if not found:
            return ["no turns yet"]
        is_helped = found[0]["proxied_requests"] or found[0]["plugin_requests"]
        paid = f"paid {words.dollars(found[0]['paid_usd'])}"
        return [*warmth, paid, words.saving(found[0]) if is_helped else "only recording; see `cachelane status`"]

    off = ""
    if not config.may_prune:
        off = "disabled" if config["proxy.relay_only"] else "pruning off"
    return "CacheLane: " + " | ".join(filter(None, [off, *database.read(parts)]))


def main() -> int:
    try:
        print(line(b"{}" if sys.stdin.isatty() else sys.stdin.buffer.read(), time.time()))
    except CacheLaneError:
        print("CacheLane: no figures; run `cachelane doctor`")
    return 0
