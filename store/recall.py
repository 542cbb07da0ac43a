"""Stores what the planner must find again after a restart: frozen decisions, conversation state and lessons."""

from __future__ import annotations

import json
from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any

FrozenRow = tuple[str, str, str, Any, Any]  # kind, tool-use id, SHA-256 of the input, stages, references
LESSONS = "lessons "


def learned(db: Connection, key: str) -> Any:
    row = db.execute("SELECT value FROM learned WHERE key = ?", (key,)).fetchone()
    return json.loads(row[0]) if row else None


def learn(db: Connection, key: str, value: Any) -> None:
    db.execute("INSERT OR REPLACE INTO learned VALUES (?, ?)", (key, json.dumps(value)))


def lessons(db: Connection) -> dict[str, Any]:
    rows = db.execute("SELECT key, value FROM learned WHERE key LIKE ?", (LESSONS + "%",))
    return {key.removeprefix(LESSONS): json.loads(value) for key, value in rows}


def forget_lessons(db: Connection) -> None:
    db.execute("DELETE FROM learned WHERE key LIKE ?", (LESSONS + "%",))


def save_state(db: Connection, conversation: int, root: int, state: dict[str, Any], now: float) -> None:
    db.execute("INSERT OR REPLACE INTO conversations VALUES (?, ?, ?, ?)", (conversation, root, json.dumps(state), now))


def state_of(db: Connection, conversation: int) -> Any:
    row = db.execute("SELECT state FROM conversations WHERE id = ?", (conversation,)).fetchone()
    return json.loads(row[0]) if row else None


def relatives(db: Connection, root: int) -> list[tuple[int, Any]]:
    """The latest conversations that began the same way, on the same model: a fork's possible parents."""
    rows = db.execute("SELECT id, state FROM conversations WHERE root = ? ORDER BY used_at DESC LIMIT 20", (root,))
    return [(number, json.loads(state)) for number, state in rows]


def frozen_rows(db: Connection, conversation: int) -> list[FrozenRow]:
    rows = db.execute(
        "SELECT kind, tool_use, source_sha256, recipe FROM frozen WHERE conversation = ?", (conversation,)
    )
    return [(kind, use, source, *json.loads(recipe)) for kind, use, source, recipe in rows]


def change_frozen(db: Connection, conversation: int, gone: Iterable[tuple[str, str]], new: Iterable[FrozenRow]) -> None:
    db.executemany(
        "DELETE FROM frozen WHERE conversation = ? AND kind = ? AND tool_use = ?",
        [(conversation, *key) for key in gone],
    )
    db.executemany(
        "INSERT OR REPLACE INTO frozen VALUES (?, ?, ?, ?, ?)",
        [(conversation, *row[:3], json.dumps(row[3:], separators=(",", ":"))) for row in new],
    )


def session_costs(db: Connection, session: str) -> list[tuple[str, float, float]]:
    query = "SELECT model, sum(cost_units), sum(baseline_units) FROM totals WHERE session = ? GROUP BY model"
    return [tuple(row) for row in db.execute(query, (session,))]


def frozen_among(db: Connection, uses: list[str]) -> set[str]:
    query = "SELECT tool_use FROM frozen WHERE tool_use IN (SELECT value FROM json_each(?))"
    return {row[0] for row in db.execute(query, (json.dumps(uses),))}
