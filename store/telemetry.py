"""The whole of what telemetry sends, once a day, to an endpoint that the user names."""

from __future__ import annotations

from sqlite3 import Connection
from typing import Any

from cachelane.core import VERSION
from cachelane.store import recall, stats
from cachelane.store.database import DAY
from cachelane.store.scope import Scope


def payload(db: Connection, now: float) -> dict[str, Any]:
    week = stats.summary(db, Scope(since=now - 7 * DAY))
    ratios = {name: round(week[name], 2) for name in ("savings_ratio", "cache_hit_ratio", "fallback_ratio")}
    return {"version": VERSION} | ratios


def is_due(db: Connection, now: float) -> bool:
    return now - recall.moment(db, "telemetry_sent_at") > DAY


def note_sent(db: Connection, now: float) -> None:
    recall.learn(db, "telemetry_sent_at", str(now))
