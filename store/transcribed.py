"""Enters the replies that were read from transcripts. Nearly all are new, and go in many at a time."""

from __future__ import annotations

import json
from sqlite3 import Connection, Row
from typing import Any

from cachelane.core.turn import Turn
from cachelane.core.usage import TOKEN_CLASSES, Usage
from cachelane.store import ledger

FIELDS = (
    *("message_id", "at", "session", "agent", "agent_type", "kind", "model", *TOKEN_CLASSES, "searches"),
    *("cost_units", "paid_usd", "token_usd", "cause", "cause_usd"),
)
Reply = tuple[Any, ...]  # of FIELDS
_ID, _AT, _SESSION, _KIND, _INPUT, _READ, _OUTPUT, _PAID = map(
    FIELDS.index, ("message_id", "at", "session", "kind", "input", "cache_read", "output", "paid_usd")
)
_NUMBERED = {name: f"?{number}" for number, name in enumerate(FIELDS, 1)}
# Nothing is claimed as saved on a transcript's word.
_VALUES = {
    **_NUMBERED,
    "source": "'transcript'",
    "baseline_units": _NUMBERED["cost_units"],
    "saved_usd": f"0 * {_NUMBERED['paid_usd']}",
    **dict.fromkeys(("drift_region", "drift_kind"), "''"),
    **dict.fromkeys(("pruned_blocks", "shrunk_tokens", "expands", "cache_injected", "ttl_advice", "fallbacks"), "0"),
}
_INSERT = f"INSERT INTO turns ({', '.join(_VALUES)}) VALUES ({', '.join(_VALUES.values())})"
_AMONG = "IN (SELECT value FROM json_each(?))"


def witnessed(db: Connection, sessions: list[str]) -> set[str]:
    """Those among these that the proxy or the plugin has reported on."""
    query = f"SELECT session FROM totals WHERE session {_AMONG} AND (proxied OR plugged)"
    return {row[0] for row in db.execute(query, (json.dumps(sessions),))}


def _turn(reply: Reply) -> Turn:
    fields = dict(zip(FIELDS, reply, strict=True))
    usage = Usage(**{name: fields.pop(name) for name in (*TOKEN_CLASSES, "searches")})
    saved = None if fields["paid_usd"] is None else 0
    return Turn(**fields, source="transcript", usage=usage, baseline_units=fields["cost_units"], saved_usd=saved)


def _untrimmed(db: Connection, replies: list[Reply]) -> list[Reply]:
    """A reply whose row was trimmed is still in the sums."""
    until = ledger.trimmed_until(db)
    old = {reply[_SESSION] for reply in replies if reply[_AT] <= until}
    trimmed = {session for session in old if ledger.was_trimmed(db, session)}
    return [reply for reply in replies if reply[_AT] > until or reply[_SESSION] not in trimmed] if trimmed else replies


def _adopt_shorter_ids(db: Connection, replies: list[Reply]) -> None:
    """Database 2 named a gateway's reply without the last part of its present id."""
    ids = [reply[_ID] for reply in replies if " " in reply[_ID] and reply[_KIND] == "turn"]
    db.executemany(
        "UPDATE OR IGNORE turns SET message_id = ? WHERE message_id = ?",
        [(message_id, message_id.rpartition(" ")[0]) for message_id in ids],
    )


def _is_another_reply(known: Row, reply: Reply) -> bool:
    """A gateway may give every reply one id that looks like Anthropic's."""
    has_other_prompt = (known["input"], known["cache_read"]) != (reply[_INPUT], reply[_READ])
    return bool(known["session"] != reply[_SESSION] and has_other_prompt)


def _adds_to(known: Row, reply: Reply) -> bool:
    if known["source"] != "transcript":
        return known["paid_usd"] is None and reply[_PAID] is not None
    return bool(
        reply[_OUTPUT] > known["output"] or (reply[_OUTPUT], reply[_PAID]) != (known["output"], known["paid_usd"])
    )


def add(db: Connection, replies: list[Reply], witnessed_sessions: set[str]) -> None:
    replies = _untrimmed(db, replies)
    _adopt_shorter_ids(db, replies)
    query = (
        f"SELECT message_id, session, source, input, cache_read, output, paid_usd FROM turns WHERE message_id {_AMONG}"
    )
    known = {row["message_id"]: row for row in db.execute(query, (json.dumps([reply[_ID] for reply in replies]),))}
    new: dict[str, Reply] = {}
    doubtful = []
    for reply in replies:
        if reply[_ID] in known or reply[_ID] in new or reply[_SESSION] in witnessed_sessions:
            doubtful.append(reply)
        else:
            new[reply[_ID]] = reply
    first = db.execute("SELECT coalesce(max(id), 0) + 1 FROM turns").fetchone()[0]
    db.cursor().executemany(_INSERT, new.values())  # a cursor takes the text as it is, and a transcript's is clean
    ledger.count_new_turns(db, first)
    for reply in doubtful:
        turn = _turn(reply)
        row = known.get(reply[_ID]) or ledger.turn_with_id(db, reply[_ID])
        if row and _is_another_reply(row, reply):
            turn.message_id = f"{reply[_ID]} in {turn.session}"
            ledger.add_turn(db, turn)
        elif not row or _adds_to(row, reply):
            ledger.add_turn(db, turn)
