"""Stores what the planner must find again after a restart. Each state is a text that only the planner reads."""

from __future__ import annotations

import json
from collections.abc import Iterable
from sqlite3 import Connection

FrozenRow = tuple[str, str, str, object]  # kind, tool-use id, SHA-256 of the input, and the recipe
LESSONS = "lessons "
DAMAGE = "damage "
HABITS = "habits"
TRIMMED_UNTIL = "trimmed_until"


def learned(db: Connection, key: str) -> bytes | None:
    row = db.execute("SELECT CAST(value AS BLOB) FROM learned WHERE key = ?", (key,)).fetchone()
    return row[0] if row else None


def moment(db: Connection, key: str) -> float:
    row = db.execute("SELECT CAST(value AS REAL) FROM learned WHERE key = ?", (key,)).fetchone()
    return float(row[0] or 0) if row else 0


def learn(db: Connection, key: str, value: str) -> None:
    db.execute("INSERT OR REPLACE INTO learned VALUES (?, ?)", (key, value))


def all_of(db: Connection, prefix: str) -> dict[str, bytes]:
    rows = db.execute("SELECT key, CAST(value AS BLOB) FROM learned WHERE key LIKE ?", (prefix + "%",))
    return {key.removeprefix(prefix): value or b"" for key, value in rows}


def forget(db: Connection, prefix: str) -> None:
    db.execute("DELETE FROM learned WHERE key LIKE ?", (prefix + "%",))


def save_session(db: Connection, session: str, state: str, now: float) -> None:
    db.execute("INSERT OR REPLACE INTO session_states VALUES (?, ?, ?)", (session, state, now))


def session_state(db: Connection, session: str) -> bytes | None:
    row = db.execute("SELECT CAST(state AS BLOB) FROM session_states WHERE id = ?", (session,)).fetchone()
    return row[0] if row else None


def save_state(db: Connection, conversation: int, root: int, state: str, now: float) -> None:
    db.execute("INSERT OR REPLACE INTO conversations VALUES (?, ?, ?, ?)", (conversation, root, state, now))


def state_of(db: Connection, conversation: int) -> object:
    row = db.execute("SELECT CAST(state AS BLOB) FROM conversations WHERE id = ?", (conversation,)).fetchone()
    return (row[0] or b"") if row else None


def relatives(db: Connection, root: int) -> list[tuple[int, object]]:
    """The latest conversations that began the same way, on the same model: a fork's possible parents."""
    query = "SELECT id, CAST(state AS BLOB) FROM conversations WHERE root = ? ORDER BY used_at DESC LIMIT 20"
    return [tuple(row) for row in db.execute(query, (root,))]


def frozen_rows(db: Connection, conversation: int) -> list[FrozenRow]:
    query = "SELECT kind, tool_use, source_sha256, CAST(recipe AS BLOB) FROM frozen WHERE conversation = ?"
    return [tuple(row) for row in db.execute(query, (conversation,))]


def change_frozen(db: Connection, conversation: int, gone: Iterable[tuple[str, str]], new: Iterable[FrozenRow]) -> None:
    db.executemany(
        "DELETE FROM frozen WHERE conversation = ? AND kind = ? AND tool_use = ?",
        [(conversation, *key) for key in gone],
    )
    db.executemany(
        "INSERT OR REPLACE INTO frozen VALUES (?, ?, ?, ?, ?)",
        [(conversation, *row[:3], json.dumps(row[3], separators=(",", ":"))) for row in new],
    )


def frozen_among(db: Connection, uses: list[str]) -> set[str]:
    query = "SELECT tool_use FROM frozen WHERE tool_use IN (SELECT value FROM json_each(?))"
    return {row[0] for row in db.execute(query, (json.dumps(uses),))}
