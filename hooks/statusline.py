"""One line for Claude Code's status bar: warm or cold, time left, and saved so far."""

from __future__ import annotations

import sys
import time

from cachelane.core import CacheLaneError, words
from cachelane.store import database, files, stats


def line(raw: bytes, now: float) -> str:
    scope = stats.Scope(session=str(files.parse_object(raw, "the status line's input").get("session_id")))
    found = database.read(lambda db: stats.sessions(db, scope, 1))
    if not found:
        return "CacheLane: no turns yet"
    return "CacheLane: " + " | ".join(filter(None, [words.warmth(found[0], now), words.saving(found[0])]))


def main() -> int:
    try:
        print(line(b"{}" if sys.stdin.isatty() else sys.stdin.buffer.read(), time.time()))
    except CacheLaneError:
        print("CacheLane: no figures; run `cachelane doctor`")
    return 0
