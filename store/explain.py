"""Reads back what the planner did with a turn."""

from __future__ import annotations

import json
from sqlite3 import Connection, Row

from cachelane.core import CacheLaneError
from cachelane.store.scope import Scope
from cachelane.store.stats import TOKENS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MAIN_TURNS = "FROM turns WHERE session = :session AND kind = 'turn' AND agent = ''"


def _described(db: Connection, row: Row) -> dict[str, Any]:
    detail = db.execute("SELECT detail FROM details WHERE turn = ?", (row["id"],)).fetchone()
    columns = "at", "model", "source", "paid_usd", "saved_usd", "cause", "cause_usd", "drift_region", "drift_kind"
    facts = {"session_id": row["session"], "actual": {name: row[name] for name in TOKENS}}
    return facts | {name: row[name] for name in columns} | (json.loads(detail[0]) if detail else {})


def turn(db: Connection, scope: Scope, number: int | None, top_blocks: int) -> dict[str, Any]:
    """A turn of the session's main thread, counted from 1. By default the latest."""
    count = db.execute(f"SELECT count(*) {_MAIN_TURNS}", scope.parameters).fetchone()[0]
    if not count:
        raise CacheLaneError("no turn is recorded for this project yet; see `cachelane sessions`")
    number = count if number is None else number
    if not 1 <= number <= count:
        raise CacheLaneError(f"there is no turn {number}: this session has turns 1 to {count}")
    query = f"SELECT * {_MAIN_TURNS} ORDER BY at DESC LIMIT 1 OFFSET :back"
    described = _described(db, db.execute(query, scope.parameters | {"back": count - number}).fetchone())
    return {"turn": number, "turns": count} | described | {"top_blocks": described.get("top_blocks", [])[:top_blocks]}


def recent_decisions(db: Connection, limit: int) -> list[dict[str, Any]]:
    rows = db.execute("SELECT turns.* FROM details JOIN turns ON id = turn ORDER BY turn DESC LIMIT ?", (limit,))
    fields = "session_id", "at", "model", "decisions", "results", "pruned_tokens", "predicted", "actual"
    return [
        {name: described.get(name) for name in fields} for described in (_described(db, row) for row in rows.fetchall())
    ]


def timeline(db: Connection, session: str, limit: int) -> list[dict[str, Any]]:
    """The main thread's latest requests, oldest first."""
    query = (
        "SELECT at, kind, cache_read, input + cache_write_5m + cache_write_1h AS written, pruned_blocks, cause, "
        "cause = 'compaction' AS compacted FROM turns WHERE session = ? AND agent = '' "
        "AND kind IN ('turn', 'ping') ORDER BY at DESC LIMIT ?"
    )
    return [dict(row) for row in db.execute(query, (session, limit))][::-1]
