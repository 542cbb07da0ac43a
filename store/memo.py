"""Results that are slow to work out, kept in the cache folder with a stamp of what they came from."""

from __future__ import annotations

import os
import sqlite3
from contextlib import suppress

from cachelane.store import database, files, paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_SCHEMA = (
    "PRAGMA synchronous=OFF; CREATE TABLE IF NOT EXISTS memo (key TEXT PRIMARY KEY, stamp TEXT, value "
    "BLOB); BEGIN IMMEDIATE"
)


def _open(path: str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=0.2, isolation_level=None)
    try:
        db.executescript(_SCHEMA)
    except sqlite3.Error:
        db.close()  # or Windows would not let the file be removed
        raise
    return db


class Memo:
    """It only saves time. Where it cannot be used, a temporary one takes its place."""

    def __init__(self, name: str) -> None:
        path = os.path.join(paths.cache_folder(), f"audit-{name}.db")
        try:
            os.makedirs(paths.cache_folder(), mode=0o700, exist_ok=True)
            self._db = _open(path)
        except (OSError, sqlite3.Error) as error:
            if isinstance(error, sqlite3.DatabaseError) and database.is_damage(error):
                files.remove(path)
            self._db = _open("")

    def __enter__(self) -> Memo:
        return self

    def __exit__(self, *details: object) -> None:
        with suppress(sqlite3.Error):
            self._db.execute("COMMIT")
        self._db.close()

    def get(self, key: str, stamp: str) -> bytes | None:
        with suppress(sqlite3.Error):
            for (value,) in self._db.execute(
                "SELECT value FROM memo WHERE key = ? AND stamp = ?", (os.fsencode(key), files.digest(stamp))
            ).fetchall():
                return bytes(value)
        return None

    def put(self, key: str, stamp: str, value: bytes) -> bytes:
        with suppress(sqlite3.Error):
            self._db.execute(
                "INSERT OR REPLACE INTO memo VALUES (?, ?, ?)", (os.fsencode(key), files.digest(stamp), value)
            )
        return value

    def keep_only(self, is_wanted: Callable[[str], bool]) -> None:
        with suppress(sqlite3.Error):
            gone = [
                row for row in self._db.execute("SELECT key FROM memo").fetchall() if not is_wanted(os.fsdecode(row[0]))
            ]
            self._db.executemany("DELETE FROM memo WHERE key = ?", gone)
