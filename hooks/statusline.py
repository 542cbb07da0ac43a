"""One line for Claude Code's status bar: the limits for a subscriber, and the dollars for a key."""

from __future__ import annotations

import sqlite3
import sys
import time

from cachelane.core import CacheLaneError, words
from cachelane.store import config as configs
from cachelane.store import database, files, limits, meter, stats
from cachelane.store.scope import Scope


def _keep(session: str, readings: list[meter.Reading], now: float) -> None:
    if database.read(lambda db: any(meter.is_news(db, reading, now, fresh=False) for reading in readings)):
        writer = database.Writer(timeout=0.2)
        try:
            writer.write(lambda db: meter.add(db, session, readings, now, fresh=False))
        except (sqlite3.Error, OSError):
            pass  # the next refresh brings it again
        finally:
            writer.close()


def line(raw: bytes, now: float) -> str:
    given = files.parse_object(raw, "the status line's input")
    session, readings = str(given.get("session_id")), meter.readings_in(given.get("rate_limits"))
    if readings:
        _keep(session, readings, now)

    def parts(db: sqlite3.Connection) -> list[str]:
        found = stats.sessions(db, Scope(session=session), 1)
        warmth = [words.warmth(found[0], now)] if found else []
        if readings or (found and found[0]["api_equivalent"]):
            windows = [words.limit(kind, window, now) for kind, window in limits.standings(db, now).items()]
            return [*(windows or ["no limit reading yet; see `cachelane limits`"]), *warmth]
        if not found:
            return ["no turns yet"]
        is_helped = found[0]["proxied_requests"] or found[0]["plugin_requests"]
        paid = f"paid {words.dollars(found[0]['paid_usd'])}"
        return [*warmth, paid, words.saving(found[0]) if is_helped else "only recording; see `cachelane status`"]

    config = configs.load_or_last_good()
    off = "disabled" if config["proxy.relay_only"] else "pruning off" * (not config.may_prune)
    return "CacheLane: " + " | ".join(filter(None, [off, *database.read(parts)]))


def main() -> int:
    try:
        print(line(b"{}" if sys.stdin.isatty() else sys.stdin.buffer.read(), time.time()))
    except CacheLaneError:
        print("CacheLane: no figures; run `cachelane doctor`")
    return 0
