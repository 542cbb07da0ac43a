"""Writes turns and sessions, keeps their sums in step, and applies the retention."""

from __future__ import annotations

import json
from sqlite3 import Connection, Row

from cachelane.core.turn import Turn
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.store import metered, recall
from cachelane.store.database import DAY, SLOT, SLOT_SUMS, TOTALS

MOST_TURNS = 1_000_000
MOST_DETAILS = 10_000
READING_DAYS = 90
_TRIM_BATCH = 5000  # rows per call, so that no writer waits long
_TWIN_SECONDS = 1800  # by which two witnesses' times for one reply can differ
_PLUGIN_SECONDS = 10  # the same for the plugin and the proxy, which both note when a request began
_FIELDS = (
    *("at", "session", "agent", "kind", "model", "message_id", "source", "cost_units", "baseline_units", "paid_usd"),
    *("saved_usd", "cause", "cause_usd", "drift_region", "drift_kind", "pruned_blocks", "shrunk_tokens", "expands"),
    *("cache_injected", "ttl_advice", "fallbacks", "agent_type", "token_usd", "compactions"),
)
_COUNTS = (*TOKEN_CLASSES, "searches")
_COLUMNS = (*_FIELDS, *_COUNTS)
_INSERT = f"INSERT INTO turns ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
_SOME_TURNS = "FROM turns NOT INDEXED WHERE id BETWEEN :first AND :last"
_NO_LAST = 1 << 62


def _summing(table: str, keys: dict[str, str], sums: dict[str, str], peak: str = "") -> str:
    """The statement that adds some turns to a table of sums, or with a `sign` of -1 takes them out."""
    values = keys | {name: f":sign * sum({part})" for name, part in sums.items()}
    updates = [f"{name} = {name} + excluded.{name}" for name in sums]
    if peak:
        values["peak"] = f"max({peak})"
        updates.append("peak = max(peak, excluded.peak)")
    return (
        f"INSERT INTO {table} ({', '.join(values)}) SELECT {', '.join(values.values())} {_SOME_TURNS} "
        f"GROUP BY {', '.join(keys.values())} ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {', '.join(updates)}"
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
# A ping does not make a session recent.
_SPANS = (
    "INSERT INTO sessions (id, started_at, last_at) SELECT session, min(at), "
    f"coalesce(max(iif(kind = 'ping', NULL, at)), min(at)) {_SOME_TURNS} GROUP BY session "
    "ON CONFLICT (id) DO UPDATE SET started_at = min(coalesce(started_at, excluded.started_at), excluded.started_at), "
    "last_at = iif(:only_pings, last_at, max(coalesce(last_at, excluded.last_at), excluded.last_at))"
)


def count_new_turns(db: Connection, first: int, *, only_pings: bool = False) -> None:
    """Brings every sum up to date with the rows from this id on."""
    rows = {"first": first, "last": _NO_LAST}
    for statement in _TALLIES:
        db.execute(statement, rows | {"sign": 1})
    db.execute(_SPANS, rows | {"only_pings": only_pings})
    earliest, latest = db.execute(f"SELECT min(at), max(at) {_SOME_TURNS}", rows).fetchone()
    if earliest is not None:
        metered.note_turns(db, earliest, latest)


def _remove_turn(db: Connection, known: Row) -> None:
    for statement in _TALLIES:
        db.execute(statement, {"sign": -1, "first": known["id"], "last": known["id"]})
    db.execute("DELETE FROM turns WHERE id = ?", (known["id"],))
    metered.recount(db, known["at"], known["at"])


def note_session(db: Connection, session: str, workspace: str, transcript: str) -> None:
    """The first workspace stands: it is where Claude Code was launched, wherever it has gone since."""
    db.execute(
        "INSERT INTO sessions (id, workspace, transcript) VALUES (?, nullif(?, ''), nullif(?, '')) ON CONFLICT (id) DO "
        "UPDATE SET workspace = coalesce(workspace, excluded.workspace), "
        "transcript = coalesce(excluded.transcript, transcript)",
        (session, workspace, transcript),
    )


def suggest_transcript(db: Connection, session: str, transcript: str) -> None:
    db.execute("UPDATE sessions SET transcript = ? WHERE id = ? AND transcript IS NULL", (transcript, session))


def note_subscription(db: Connection, session: str) -> None:
    db.execute(
        "INSERT INTO sessions (id, subscription) VALUES (?, 1) ON CONFLICT (id) DO UPDATE SET subscription = 1",
        (session,),
    )


def note_key(db: Connection, session: str) -> None:
    db.execute("UPDATE sessions SET has_key = 1 WHERE id = ?", (session,))


def suggest_account(db: Connection, session: str, account: str) -> None:
    db.execute("UPDATE sessions SET account = ? WHERE id = ? AND account = ''", (account, session))


def workspace_of(db: Connection, session: str) -> str | None:
    row = db.execute("SELECT workspace FROM sessions WHERE id = ?", (session,)).fetchone()
    return row[0] if row else None


def turn_with_id(db: Connection, message_id: str | None) -> Row | None:
    row: Row | None = db.execute("SELECT * FROM turns WHERE message_id = ?", (message_id,)).fetchone()
    return row


def _twin(db: Connection, turn: Turn) -> Row | None:
    """Another witness's record of this reply. The plugin is told no message id, so it is matched by its counts."""
    twin = turn_with_id(db, turn.message_id)
    if twin or turn.kind not in ("turn", "side"):
        return twin
    is_from_proxy = turn.source == "proxy"
    # A gateway's id, as the proxy noted it, is not the transcript's. The plus keeps SQLite from using the ids' index.
    other = "(source = 'transcript' OR source = 'plugin' AND +message_id IS NULL)" if is_from_proxy else "source != ?7"
    query = (
        f"SELECT * FROM turns WHERE session = ?1 AND at BETWEEN ?2 AND ?3 AND kind = ?4 AND input = ?5 "
        f"AND cache_read = ?6 AND {other} AND cache_write_5m + cache_write_1h = ?8 "
        "ORDER BY message_id IS NOT NULL LIMIT 1"
    )
    apart = _PLUGIN_SECONDS if is_from_proxy else _TWIN_SECONDS
    usage = turn.usage
    when = turn.at - apart, turn.at + apart
    alike = turn.kind, usage.input, usage.cache_read, turn.source, usage.written
    return next(db.execute(query, (turn.session, *when, *alike)), None)


def _as_turn(known: Row, like: Turn) -> Turn:
    turn = Turn(**{name: known[name] for name in _FIELDS}, subscription=like.subscription, warm_until=like.warm_until)
    turn.usage = like.usage._replace(**{name: known[name] for name in _COUNTS})
    return turn


def _merged(known: Row, turn: Turn) -> Turn | None:
    """What replaces `known`, or None if it stands. The plugin knows what was saved, the transcript what was paid."""
    if turn.source == "proxy":
        return turn
    stored = _as_turn(known, turn)
    if stored.source == turn.source == "transcript":
        return _fuller(stored, turn)
    if stored.source == turn.source:
        return turn if turn.usage.output > stored.usage.output else None
    if stored.source != "transcript" and stored.paid_usd is None and turn.paid_usd is not None:
        stored.paid_usd = turn.paid_usd  # the model has got a price since
        stored.saved_usd = 0
        stored.token_usd = turn.token_usd
    elif stored.source == "proxy" or (stored.source == "plugin" and stored.message_id):
        return None
    if stored.source == "proxy":
        return stored
    plugin, transcript = (turn, stored) if turn.source == "plugin" else (stored, turn)
    plugin.message_id = transcript.message_id
    plugin.usage = plugin.usage._replace(searches=max(plugin.usage.searches, transcript.usage.searches))
    if plugin.paid_usd and transcript.paid_usd:
        paid = max(plugin.paid_usd, transcript.paid_usd)  # only the transcript shows fast mode and fees
        plugin.saved_usd = (plugin.saved_usd or 0) * paid / plugin.paid_usd
        plugin.paid_usd = paid
        plugin.token_usd = max(plugin.token_usd, transcript.token_usd)
    return plugin


def _fuller(stored: Turn, turn: Turn) -> Turn | None:
    """A later snapshot or a new price. The first record knew best whose reply it was, and what came before it."""
    if turn.usage.output < stored.usage.output:
        return None
    for name in "at", "session", "agent", "agent_type":
        setattr(turn, name, getattr(stored, name))
    if turn.cause != stored.cause:
        turn.cause = stored.cause
        turn.cause_usd = stored.cause_usd
    return turn


def add_turn(db: Connection, turn: Turn) -> None:
    """A reply counts once, whoever reports it, and in whatever order."""
    twin = _twin(db, turn)
    if twin and twin["source"] == "proxy" == turn.source:
        turn.message_id = None  # two replies really were billed; an upstream may reuse ids
    elif twin:
        merged = _merged(twin, turn)
        if not merged:
            return
        _remove_turn(db, twin)
        turn = merged
    if turn.agent and not turn.agent_type:
        turn.agent_type = "sub-agent"
    if turn.subscription:
        note_subscription(db, turn.session)
    values = [getattr(turn, name) for name in _FIELDS] + [getattr(turn.usage, name) for name in _COUNTS]
    row = db.execute(_INSERT, values).lastrowid or 0
    count_new_turns(db, row, only_pings=turn.kind == "ping")
    if turn.detail:
        db.execute("INSERT OR REPLACE INTO details VALUES (?, ?)", (row, json.dumps(turn.detail)))
    if turn.warm_until and not turn.agent:
        db.execute("UPDATE sessions SET warm_until = max(warm_until, ?) WHERE id = ?", (turn.warm_until, turn.session))


def trimmed_until(db: Connection) -> float:
    """Turns up to this time may be gone, and must not be recorded a second time."""
    return recall.moment(db, recall.TRIMMED_UNTIL)


def was_trimmed(db: Connection, session: str) -> bool:
    query = (
        "SELECT (SELECT total(turns) FROM totals WHERE session = ?1) > "
        "(SELECT count(*) FROM turns WHERE session = ?1 AND kind = 'turn')"
    )
    return bool(db.execute(query, (session,)).fetchone()[0])


def _trim_turns(db: Connection) -> None:
    newest = db.execute("SELECT coalesce(max(id), 0) FROM turns").fetchone()[0]
    excess = db.execute("SELECT count(*) FROM turns").fetchone()[0] - MOST_TURNS if newest > MOST_TURNS else 0
    old = db.execute("SELECT id, at FROM turns ORDER BY at LIMIT ?", (max(0, min(excess, _TRIM_BATCH)),)).fetchall()
    if old:
        db.executemany("DELETE FROM turns WHERE id = ?", [(row["id"],) for row in old])
        db.executemany("DELETE FROM details WHERE turn = ?", [(row["id"],) for row in old])
        recall.learn(db, recall.TRIMMED_UNTIL, str(max(trimmed_until(db), old[-1]["at"])))


def trim(db: Connection, now: float, transcript_days: float) -> None:
    """Drops old rows. The sums keep what they added up to."""
    _trim_turns(db)
    newest_to_go = "SELECT turn FROM details ORDER BY turn DESC LIMIT 1 OFFSET ?"
    db.execute(f"DELETE FROM details WHERE turn <= ({newest_to_go})", (MOST_DETAILS,))
    for table in "readings", "prompts":
        db.execute(f"DELETE FROM {table} WHERE at < ?", (now - READING_DAYS * DAY,))
    # A conversation can be resumed for as long as Claude Code keeps its transcript.
    expired = now - (max(transcript_days, 30) + 7) * DAY
    db.execute("DELETE FROM frozen WHERE conversation IN (SELECT id FROM conversations WHERE used_at < ?)", (expired,))
    for table in "conversations", "session_states":
        db.execute(f"DELETE FROM {table} WHERE used_at < ?", (expired,))
