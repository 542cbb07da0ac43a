"""Ties recorded turns to a plan's meter: what each weighs, whose it is, and whether it was beyond the limit."""

from __future__ import annotations

from sqlite3 import Connection

from cachelane.core.week import DAY

SLOT = 900  # every time zone's midnight falls between two quarter hours
# What a row of `turns` weighs on the meter: its tokens, times its model's input price.
WEIGHED = {
    "written": "(input + cache_write_5m + cache_write_1h) * token_usd",
    "read": "cache_read * token_usd",
    "spoken": "output * token_usd",
}
ON_A_PLAN = "session IN (SELECT id FROM sessions WHERE subscription)"


def on_account(account: str, moment: str) -> str:
    """Whether a row was on this plan, in a query that joins `sessions`. What database 2 stored names no account."""
    return f"subscription AND iif({moment} < account_since, earlier_account, sessions.account) IN ({account}, '')"


def recount(db: Connection, first: float, last: float) -> None:
    """Turns between these times were recorded after the readings that they led to."""
    sums = ", ".join(f"total({part})" for part in WEIGHED.values())
    db.execute(
        f"UPDATE readings SET ({', '.join(WEIGHED)}, requests) = (SELECT {sums}, count(*) FROM turns "
        "CROSS JOIN sessions ON sessions.id = session WHERE turns.at > since AND turns.at <= readings.at "
        f"AND instr(model, readings.models) AND {on_account('readings.account', 'turns.at')}) "
        "WHERE at >= ? AND since < ?",
        (first, last),
    )


def mark_extra_usage(db: Connection, first: float, last: float) -> None:
    """Brings the turns between these times, and their sums, into line with `extra_spans`."""
    is_extra = (
        "EXISTS (SELECT 1 FROM extra_spans CROSS JOIN sessions ON sessions.id = turns.session WHERE turns.at >= "
        f"began_at AND turns.at < ended_at AND {on_account('extra_spans.account', 'turns.at')})"
    )
    query = (
        "SELECT id, at, session, model, agent_type, cause, iif(is_extra, -1, 1) * coalesce(paid_usd, 0) AS usd "
        f"FROM turns WHERE at BETWEEN ? AND ? AND is_extra != {is_extra}"
    )
    changed = [dict(row) for row in db.execute(query, (first, last))]
    add = "SET extra_usd = extra_usd + :usd WHERE session = :session AND model = :model"
    db.executemany("UPDATE turns SET is_extra = NOT is_extra WHERE id = :id", changed)
    db.executemany(f"UPDATE totals {add} AND day = CAST(:at / {DAY} AS INTEGER)", changed)
    db.executemany(
        f"UPDATE slots {add} AND slot = CAST(:at / {SLOT} AS INTEGER) AND agent_type = :agent_type AND cause = :cause",
        changed,
    )


def note_turns(db: Connection, first: float, last: float) -> None:
    """After turns between these times were recorded or removed."""
    recount(db, first, last)
    query = "SELECT began_at, ended_at FROM extra_spans WHERE began_at <= ? AND ended_at > ?"
    for began_at, ended_at in db.execute(query, (last, first)).fetchall():
        mark_extra_usage(db, max(first, began_at), min(last, ended_at))
