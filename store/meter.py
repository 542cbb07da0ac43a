"""Stores the readings of a plan's meters, each with the tokens since the one before, and fits the account's tariff."""

from __future__ import annotations

from sqlite3 import Connection, Row

from cachelane.core import meter
from cachelane.core.meter import Fit, Stretch

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from typing import Any

FIVE_HOUR, SEVEN_DAY = "five_hour", "seven_day"
WINDOWS = {FIVE_HOUR: 5 * 3600, SEVEN_DAY: 7 * 86400}
Reading = tuple[str, float, float]  # the window's kind, the percent used, and when it resets
# What a row of `turns` weighs on the meter: its tokens, times its model's input price.
WEIGHED = {
    "written": "(input + cache_write_5m + cache_write_1h) * token_usd",
    "read": "cache_read * token_usd",
    "spoken": "output * token_usd",
}
ON_A_PLAN = "session IN (SELECT id FROM sessions WHERE subscription)"
_SAME_RESET = 600  # seconds by which a window's reset time may wander
_STALE_DROP = 5  # points; a meter that falls by less is another window's old reading, and by more was reset
_RISE, _MOST_READINGS = 5, 2500  # points in a stretch, and how many of the latest readings are fitted


def _moment(value: object) -> float:
    if isinstance(value, str):
        from datetime import datetime

        try:
            return datetime.fromisoformat(value).timestamp()
        except (ValueError, OverflowError, OSError):
            return 0
    return value / (1000 if value > 1e11 else 1) if isinstance(value, int | float) and 0 < value < 1e14 else 0


def readings_in(reported: Any) -> list[Reading]:
    """From the client's `rateLimits` list, or from the status line's `rate_limits` object."""
    if isinstance(reported, dict):
        reported = [row | {"kind": kind} for kind, row in reported.items() if isinstance(row, dict)]
    found = []
    for row in reported if isinstance(reported, list) else ():
        if isinstance(row, dict) and row.get("kind") in (FIVE_HOUR, SEVEN_DAY):
            percent = row.get("percentUsed", row.get("used_percentage"))
            if isinstance(percent, int | float) and 0 <= percent <= 1000:
                found.append((row["kind"], float(percent), _moment(row.get("resetsAt", row.get("resets_at")))))
    return found


def latest(db: Connection, kind: str) -> Row | None:
    row: Row | None = db.execute("SELECT * FROM readings WHERE kind = ? ORDER BY id DESC LIMIT 1", (kind,)).fetchone()
    return row


def _continues(last: Row, percent: float, resets_at: float, at: float) -> bool:
    if resets_at and last["resets_at"]:
        return bool(abs(resets_at - last["resets_at"]) < _SAME_RESET and percent > last["percent"] - _STALE_DROP)
    return bool(percent > last["percent"] - _STALE_DROP and at - last["at"] < WINDOWS[last["kind"]])


def is_news(db: Connection, reading: Reading, at: float, *, fresh: bool) -> bool:
    """A reply's reading is `fresh`. An idle window's status line repeats whatever it was last told."""
    kind, percent, resets_at = reading
    if 0 < resets_at < at - _SAME_RESET:
        return False
    if not (last := latest(db, kind)):
        return True
    if resets_at > last["resets_at"] + _SAME_RESET or at - last["at"] > WINDOWS[kind]:
        return True
    if 0 < resets_at < last["resets_at"] - _SAME_RESET:
        return False
    return bool(percent > last["percent"] or (fresh and percent <= last["percent"] - _STALE_DROP))


def add(db: Connection, session: str, readings: list[Reading], at: float, *, fresh: bool) -> bool:
    """Whether any of them was news."""
    db.execute(
        "INSERT INTO sessions (id, subscription) VALUES (?, 1) ON CONFLICT (id) DO UPDATE SET subscription = 1",
        (session,),
    )
    news = [reading for reading in readings if is_news(db, reading, at, fresh=fresh)]
    sums = ", ".join(f"total({part})" for part in WEIGHED.values())
    for kind, percent, resets_at in news:
        last = latest(db, kind)
        since = last["at"] if last and _continues(last, percent, resets_at, at) else None
        db.execute(
            f"INSERT INTO readings (kind, at, percent, resets_at, since, {', '.join(WEIGHED)}, requests) "
            f"SELECT ?, ?, ?, ?, ?, {sums}, count(*) FROM turns WHERE at > ?5 AND at <= ?2 AND {ON_A_PLAN}",
            (kind, max(at, since or 0), percent, resets_at, since),
        )
    return bool(news)


def recount(db: Connection, first: float, last: float) -> None:
    """Turns between these times were recorded after the readings that they led to."""
    sums = ", ".join(f"total({part})" for part in WEIGHED.values())
    db.execute(
        f"UPDATE readings SET ({', '.join(WEIGHED)}, requests) = (SELECT {sums}, count(*) FROM turns "
        f"WHERE turns.at > since AND turns.at <= readings.at AND {ON_A_PLAN}) WHERE at >= ? AND since < ?",
        (first, last),
    )


def stretches(db: Connection, kind: str) -> list[Stretch]:
    """From one tick of the meter to another, some points later, so that rounding matters little."""
    query = (
        "SELECT percent, at, since, written, read, spoken, requests FROM readings WHERE kind = ? "
        "ORDER BY id DESC LIMIT ?"
    )
    found, start, ticked, sums = [], None, False, [0.0] * 4
    for percent, at, since, *weighed in db.execute(query, (kind, _MOST_READINGS)).fetchall()[::-1]:
        if since is None or not start or not ticked or percent >= 100:
            start, ticked, sums = (percent, at), since is not None, [0.0] * 4
            continue
        sums = [a + b for a, b in zip(sums, weighed, strict=True)]
        if percent - start[0] >= (_RISE if kind == FIVE_HOUR else 2):
            found.append(Stretch(percent - start[0], sums[0], sums[1], sums[2], at - start[1], sums[3]))
            start, sums = (percent, at), [0.0] * 4
    return found


def fit(db: Connection) -> Fit:
    return meter.fit(stretches(db, FIVE_HOUR))
