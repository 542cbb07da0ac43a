"""Writes turns and sessions, keeps their sums in step, and applies the retention."""

from __future__ import annotations

import json
from sqlite3 import Connection, Row

from cachelane.core.turn import Turn
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.store import meter, recall
from cachelane.store.database import DAY, SLOT, SLOT_SUMS, TOTALS

TURN_DAYS, MOST_TURNS, MOST_DETAILS = 90, 1_000_000, 10_000
_TRIM_BATCH = 5000  # rows per call, so that no writer waits long
_TWIN_SECONDS = 1800  # by which two witnesses' times for one reply can differ
_PLUGIN_SECONDS = 10  # the same for the plugin and the proxy, which both note when a request began
_FIELDS = (
    *("at", "session", "agent", "kind", "model", "message_id", "source", "cost_units", "baseline_units", "paid_usd"),
    *("saved_usd", "cause", "cause_usd", "drift_region", "drift_kind", "pruned_blocks", "shrunk_tokens", "expands"),
    *("cache_injected", "ttl_advice", "fallbacks", "agent_type", "token_usd", "compactions"),
)
_COLUMNS = (*_FIELDS, *TOKEN_CLASSES)
_INSERT = f"INSERT INTO turns ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"


def _summing(table: str, keys: dict[str, str], sums: dict[str, str], peak: str = "") -> str:
    columns, parts = [*keys, *sums], [*keys.values(), *(f":sign * ({part})" for part in sums.values())]
    updates = [f"{name} = {name} + excluded.{name}" for name in sums]
    if peak:
        columns, parts, updates = [*columns, "peak"], [*parts, peak], [*updates, "peak = max(peak, excluded.peak)"]
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(parts)} FROM turns WHERE id = :id "
        f"ON CONFLICT DO UPDATE SET {', '.join(updates)}"
    )


_TALLIES = (
    _summing("totals", {"session": "session", "day": f"CAST(at / {DAY} AS INTEGER)", "model": "model"}, TOTALS),
    _summing(
        "slots",
        {"slot": f"CAST(at / {SLOT} AS INTEGER)"}
        | {name: name for name in ("session", "model", "agent_type", "cause")},
        SLOT_SUMS,
        peak="(input + cache_write_5m + cache_write_1h + 5 * output) * token_usd",
    ),
)


def _tally(db: Connection, row: int, sign: int, *, subscription: bool) -> None:
    for statement in _TALLIES:
        db.execute(statement, {"sign": sign, "id": row})
    if subscription:
        meter.tally(db, row, sign)


def note_session(db: Connection, session: str, workspace: str, transcript: str) -> None:
    """The first workspace stands: it is where Claude Code was launched, wherever it has gone since."""
    db.execute(
        "INSERT INTO sessions (id, workspace, transcript) VALUES (?, nullif(?, ''), nullif(?, '')) ON CONFLICT (id) DO "
        "UPDATE SET workspace = coalesce(workspace, excluded.workspace), "
        "transcript = coalesce(excluded.transcript, transcript)",
        (session, workspace, transcript),
    )


def _twin(db: Connection, turn: Turn) -> Row | None:
    """Another witness's record of this reply. The plugin is told no message id, so it is matched by its counts."""
    twin: Row | None = db.execute("SELECT * FROM turns WHERE message_id = ?", (turn.message_id,)).fetchone()
    if twin or turn.kind not in ("turn", "side"):
        return twin
    # The plus keeps SQLite from walking every row that has no id.
    other = "source = 'plugin' AND +message_id IS NULL" if turn.source == "proxy" else "1"
    query = (
        f"SELECT * FROM turns WHERE session = ? AND at BETWEEN ? AND ? AND source != ? AND {other} AND kind = ? AND "
        "input = ? AND cache_read = ? AND cache_write_5m + cache_write_1h = ? ORDER BY message_id IS NOT NULL LIMIT 1"
    )
    apart = _PLUGIN_SECONDS if turn.source == "proxy" else _TWIN_SECONDS
    span, usage = (turn.at - apart, turn.at + apart), turn.usage
    counts = usage.input, usage.cache_read, usage.written
    return next(db.execute(query, (turn.session, *span, turn.source, turn.kind, *counts)), None)


def _merged(known: Row, turn: Turn) -> Turn | None:
    """What replaces `known`, or None if it stands. The plugin knows what was saved, the transcript what was paid."""
    if turn.source == "proxy":
        return turn
    if known["source"] == "proxy" or (known["source"] == "plugin" and known["message_id"]):
        return None
    if known["source"] == turn.source:
        return turn if turn.usage.output > known["output"] else None
    stored = Turn(**{name: known[name] for name in _FIELDS}, subscription=turn.subscription, warm_until=turn.warm_until)
    stored.usage = turn.usage._replace(**{name: known[name] for name in TOKEN_CLASSES})
    plugin, transcript = (turn, stored) if turn.source == "plugin" else (stored, turn)
    plugin.message_id = transcript.message_id
    if plugin.paid_usd and transcript.paid_usd:
        paid = max(plugin.paid_usd, transcript.paid_usd)  # only the transcript shows fast mode and fees
        plugin.saved_usd = (plugin.saved_usd or 0) * paid / plugin.paid_usd
        plugin.paid_usd, plugin.token_usd = paid, max(plugin.token_usd, transcript.token_usd)
    return plugin


def add_turn(db: Connection, turn: Turn) -> None:
    """A reply counts once, whoever reports it, and in whatever order."""
    known = db.execute("SELECT subscription FROM sessions WHERE id = ?", (turn.session,)).fetchone()
    subscription, twin = turn.subscription or bool(known and known[0]), _twin(db, turn)
    if twin and twin["source"] == "proxy" == turn.source:
        turn.message_id = None  # two replies really were billed; an upstream may reuse ids
    elif twin:
        if not (merged := _merged(twin, turn)):
            return
        _tally(db, twin["id"], -1, subscription=subscription)
        db.execute("DELETE FROM turns WHERE id = ?", (twin["id"],))
        turn = merged
    turn.agent_type = turn.agent_type or "sub-agent" * bool(turn.agent)
    row = db.execute(_INSERT, (*(getattr(turn, name) for name in _FIELDS), *turn.usage[:5])).lastrowid or 0
    _tally(db, row, 1, subscription=subscription)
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


def turn_before(db: Connection, session: str, agent: str, at: float) -> Row | None:
    query = "SELECT * FROM turns WHERE session = ? AND at < ? AND agent = ? AND kind = 'turn' ORDER BY at DESC LIMIT 1"
    row: Row | None = db.execute(query, (session, at, agent)).fetchone()
    return row


def trimmed_until(db: Connection) -> float:
    """Turns up to this time may be gone, and must not be recorded a second time."""
    return recall.moment(db, "trimmed_until")


def trim(db: Connection, now: float, transcript_days: float) -> None:
    """Drops old rows. The sums keep what they added up to."""
    newest = db.execute("SELECT coalesce(max(id), 0) FROM turns").fetchone()[0]
    old = db.execute("SELECT id, at FROM turns WHERE at < ? LIMIT ?", (now - TURN_DAYS * DAY, _TRIM_BATCH)).fetchall()
    old += db.execute("SELECT id, at FROM turns WHERE id <= ? LIMIT ?", (newest - MOST_TURNS, _TRIM_BATCH)).fetchall()
    if old:
        db.executemany("DELETE FROM turns WHERE id = ?", [(row["id"],) for row in old])
        db.executemany("DELETE FROM details WHERE turn = ?", [(row["id"],) for row in old])
        recall.learn(db, "trimmed_until", str(max(trimmed_until(db), *(row["at"] for row in old))))
    db.execute("DELETE FROM details WHERE turn <= ?", (newest - MOST_DETAILS,))
    db.execute("DELETE FROM readings WHERE at < ?", (now - TURN_DAYS * DAY,))
    # A conversation can be resumed for as long as Claude Code keeps its transcript.
    expired = (now - (max(transcript_days, 30) + 7) * DAY,)
    db.execute("DELETE FROM frozen WHERE conversation IN (SELECT id FROM conversations WHERE used_at < ?)", expired)
    for table, column in ("conversations", "used_at"), ("transcripts", "read_at"), ("session_states", "used_at"):
        db.execute(f"DELETE FROM {table} WHERE {column} < ?", expired)
