"""Writes turns and sessions, keeps the totals in step, and applies the retention."""

from __future__ import annotations

import json
from sqlite3 import Connection

from cachelane.core.turn import Turn
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.store import recall
from cachelane.store.database import DAY, TOTALS

TURN_DAYS, MOST_TURNS, MOST_DETAILS = 90, 1_000_000, 10_000
_TRIM_BATCH = 5000  # rows per call, so that no writer waits long
_FIELDS = (
    *("at", "session", "agent", "kind", "model", "message_id", "source", "cost_units", "baseline_units", "paid_usd"),
    *("saved_usd", "cause", "cause_usd", "drift_region", "drift_kind", "pruned_blocks", "shrunk_tokens", "expands"),
    *("cache_injected", "ttl_advice", "fallbacks"),
)
_COLUMNS = (*_FIELDS, *TOKEN_CLASSES)
_INSERT = f"INSERT INTO turns ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
_TALLY = f"""
    INSERT INTO totals (session, day, model, {", ".join(TOTALS)})
    SELECT session, CAST(at / {DAY} AS INTEGER), model, {", ".join(f":sign * ({part})" for part in TOTALS.values())}
    FROM turns WHERE id = :id
    ON CONFLICT (session, day, model) DO UPDATE SET {", ".join(f"{n} = {n} + excluded.{n}" for n in TOTALS)}"""


def note_session(db: Connection, session: str, workspace: str, transcript: str) -> None:
    """The first workspace stands: it is where Claude Code was launched, wherever it has gone since."""
    db.execute(
        "INSERT INTO sessions (id, workspace, transcript) VALUES (?, nullif(?, ''), nullif(?, '')) ON CONFLICT (id) DO "
        "UPDATE SET workspace = coalesce(workspace, excluded.workspace), "
        "transcript = coalesce(excluded.transcript, transcript)",
        (session, workspace, transcript),
    )


def add_turn(db: Connection, turn: Turn) -> None:
    """A reply counts once. The proxy's record of it beats the transcript's, and a later snapshot an earlier one."""
    known = db.execute("SELECT id, source, output FROM turns WHERE message_id = ?", (turn.message_id,)).fetchone()
    if known and known["source"] == "proxy" == turn.source:
        turn.message_id = None  # two replies really were billed; an upstream may reuse ids
    elif known:
        if turn.source != "proxy" and (known["source"] == "proxy" or turn.usage.output <= known["output"]):
            return
        db.execute(_TALLY, {"sign": -1, "id": known["id"]})
        db.execute("DELETE FROM turns WHERE id = ?", (known["id"],))
    row = db.execute(_INSERT, (*(getattr(turn, name) for name in _FIELDS), *turn.usage[:5])).lastrowid
    db.execute(_TALLY, {"sign": 1, "id": row})
    if turn.detail:
        db.execute("INSERT OR REPLACE INTO details VALUES (?, ?)", (row, json.dumps(turn.detail)))
    db.execute(
        "INSERT INTO sessions (id, started_at, last_at, subscription, warm_until) VALUES (:id, :at, :at, :plan, :warm) "
        "ON CONFLICT (id) DO UPDATE SET started_at = min(coalesce(started_at, :at), :at), "
        "last_at = CASE WHEN :ping THEN last_at ELSE max(coalesce(last_at, :at), :at) END, "
        "subscription = max(subscription, :plan), warm_until = max(warm_until, :warm)",
        {
            "id": turn.session,
            "at": turn.at,
            "plan": turn.subscription,
            "warm": 0 if turn.agent else turn.warm_until,
            "ping": turn.kind == "ping",
        },
    )


def trimmed_until(db: Connection) -> float:
    """Turns up to this time may be gone, and must not be recorded a second time."""
    return float(recall.learned(db, "trimmed_until") or 0)


def trim(db: Connection, now: float, transcript_days: float) -> None:
    """Drops old rows. The totals keep what they added up to."""
    newest = db.execute("SELECT coalesce(max(id), 0) FROM turns").fetchone()[0]
    old = db.execute("SELECT id, at FROM turns WHERE at < ? LIMIT ?", (now - TURN_DAYS * DAY, _TRIM_BATCH)).fetchall()
    old += db.execute("SELECT id, at FROM turns WHERE id <= ? LIMIT ?", (newest - MOST_TURNS, _TRIM_BATCH)).fetchall()
    if old:
        db.executemany("DELETE FROM turns WHERE id = ?", [(row["id"],) for row in old])
        db.executemany("DELETE FROM details WHERE turn = ?", [(row["id"],) for row in old])
        recall.learn(db, "trimmed_until", max(trimmed_until(db), *(row["at"] for row in old)))
    db.execute("DELETE FROM details WHERE turn <= ?", (newest - MOST_DETAILS,))
    # A conversation can be resumed for as long as Claude Code keeps its transcript.
    expired = (now - (max(transcript_days, 30) + 7) * DAY,)
    db.execute("DELETE FROM frozen WHERE conversation IN (SELECT id FROM conversations WHERE used_at < ?)", expired)
    db.execute("DELETE FROM conversations WHERE used_at < ?", expired)
    db.execute("DELETE FROM transcripts WHERE read_at < ?", expired)
