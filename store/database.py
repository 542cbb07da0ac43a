"""The SQLite file: its schema, and what happens when the file is not what we expect."""

from __future__ import annotations

import os
import sqlite3
import time

from cachelane.core import CacheLaneError
from cachelane.store import files, paths
from cachelane.store.metered import SLOT as SLOT
from cachelane.store.metered import WEIGHED

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

APPLICATION_ID = 0x434C414E  # "CLAN"; the older tool of the same name sets none
DAY = 86400
SET_ASIDE = ".set-aside-"

# Each total, and what one row of `turns` adds to it.
TOTALS = {
    "turns": "kind = 'turn'",
    "side_requests": "kind = 'side'",
    "pings": "kind = 'ping'",
    "ping_units": "(kind = 'ping') * cost_units",
    "ping_misses": "kind = 'ping' AND cache_write_5m + cache_write_1h > cache_read",
    "proxied": "source = 'proxy' AND kind != 'ping'",
    "plugged": "source = 'plugin' AND kind != 'ping'",
    "compactions": "compactions",
    "ping_reads": "(kind = 'ping') * cache_read",
    **{name: name for name in ("input", "cache_read", "cache_write_5m", "cache_write_1h", "output")},
    **{name: name for name in ("cost_units", "baseline_units")},
    "paid_usd": "coalesce(paid_usd, 0)",
    "saved_usd": "coalesce(saved_usd, 0)",
    "extra_usd": "iif(is_extra, coalesce(paid_usd, 0), 0)",  # billed beyond a plan's limit
    "unpriced": "paid_usd IS NULL",
    "cache_drift": "drift_kind != ''",
    **{
        name: name
        for name in ("pruned_blocks", "shrunk_tokens", "expands", "cache_injected", "ttl_advice", "fallbacks")
    },
}

# The same for each quarter hour, which is what local days and a plan's windows are made of.
SLOT_SUMS = {
    "requests": "kind IN ('turn', 'side')",
    **{name: TOTALS[name] for name in ("pings", "input", "cache_read", "cache_write_5m", "cache_write_1h", "output")},
    **{name: TOTALS[name] for name in ("paid_usd", "saved_usd", "extra_usd", "unpriced")},
    "rebuild_usd": "cause_usd",
    **WEIGHED,
}

# A release that changes the schema appends a script here. The file's version is the number applied.
MIGRATIONS = [
    """
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY, workspace TEXT, transcript TEXT, started_at REAL, last_at REAL,
        subscription INTEGER NOT NULL DEFAULT 0, warm_until REAL NOT NULL DEFAULT 0);
    CREATE INDEX sessions_by_time ON sessions (last_at);
    CREATE INDEX sessions_by_workspace ON sessions (workspace, last_at);
    CREATE TABLE turns (
        id INTEGER PRIMARY KEY, at REAL, session TEXT, agent TEXT, kind TEXT, model TEXT, message_id TEXT UNIQUE,
        source TEXT, input INTEGER, cache_read INTEGER, cache_write_5m INTEGER, cache_write_1h INTEGER, output INTEGER,
        cost_units REAL, baseline_units REAL, paid_usd REAL, saved_usd REAL, cause TEXT, cause_usd REAL,
        drift_region TEXT, drift_kind TEXT, pruned_blocks INTEGER, shrunk_tokens INTEGER, expands INTEGER,
        cache_injected INTEGER, ttl_advice INTEGER, fallbacks INTEGER);
    CREATE INDEX turns_by_session ON turns (session, at);
    CREATE INDEX turns_by_time ON turns (at);
    CREATE INDEX turns_with_cause ON turns (at) WHERE cause != '';
    CREATE TABLE details (turn INTEGER PRIMARY KEY, detail TEXT);
    CREATE TABLE totals (
        session TEXT, day INTEGER, model TEXT, turns, side_requests, pings, ping_units, ping_misses, proxied,
        ping_reads, input, cache_read, cache_write_5m, cache_write_1h, output, cost_units, baseline_units, paid_usd,
        saved_usd, unpriced, cache_drift, pruned_blocks, shrunk_tokens, expands, cache_injected, ttl_advice, fallbacks,
        PRIMARY KEY (session, day, model)) WITHOUT ROWID;
    CREATE TABLE conversations (id INTEGER PRIMARY KEY, root INTEGER, state TEXT, used_at REAL);
    CREATE INDEX conversations_by_root ON conversations (root, used_at);
    CREATE TABLE frozen (
        conversation INTEGER, kind TEXT, tool_use TEXT, source_sha256 TEXT, recipe TEXT,
        PRIMARY KEY (conversation, kind, tool_use)) WITHOUT ROWID;
    CREATE TABLE learned (key TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE transcripts (path TEXT PRIMARY KEY, position INTEGER, carried INTEGER, read_at REAL);
    """,
    """
    ALTER TABLE turns ADD COLUMN agent_type TEXT NOT NULL DEFAULT '';
    ALTER TABLE turns ADD COLUMN token_usd REAL NOT NULL DEFAULT 0;
    ALTER TABLE turns ADD COLUMN compactions INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE totals ADD COLUMN plugged NOT NULL DEFAULT 0;
    ALTER TABLE totals ADD COLUMN compactions NOT NULL DEFAULT 0;
    UPDATE turns SET agent_type = iif(agent = '', '', 'sub-agent'),
        token_usd = coalesce(paid_usd / (cost_units + 5 * output), 0);
    CREATE TABLE session_states (id TEXT PRIMARY KEY, state TEXT, used_at REAL);
    CREATE TABLE readings (
        id INTEGER PRIMARY KEY, kind TEXT, at REAL, percent REAL, resets_at REAL, since REAL, written REAL, read REAL,
        spoken REAL, requests INTEGER, noticed INTEGER NOT NULL DEFAULT 0);
    CREATE INDEX readings_by_kind ON readings (kind);
    CREATE INDEX readings_by_time ON readings (at);
    CREATE TABLE slots (
        slot INTEGER, session TEXT, model TEXT, agent_type TEXT, cause TEXT, requests, pings, input, cache_read,
        cache_write_5m, cache_write_1h, output, paid_usd, saved_usd, unpriced, rebuild_usd, written, read, spoken, peak,
        PRIMARY KEY (slot, session, model, agent_type, cause)) WITHOUT ROWID;
    INSERT INTO slots SELECT CAST(at / 900 AS INTEGER), session, model, agent_type, cause,
        sum(kind IN ('turn', 'side')), sum(kind = 'ping'), sum(input), sum(cache_read), sum(cache_write_5m),
        sum(cache_write_1h), sum(output), total(paid_usd), total(saved_usd), sum(paid_usd IS NULL), total(cause_usd),
        total((input + cache_write_5m + cache_write_1h) * token_usd), total(cache_read * token_usd),
        total(output * token_usd), max((input + cache_write_5m + cache_write_1h + 5 * output) * token_usd)
        FROM turns GROUP BY 1, 2, 3, 4, 5;
    -- Turns that were trimmed are left only in their day's totals, and are put at its noon.
    INSERT INTO slots SELECT day * 96 + 48, session, model, '', 'trimmed', sum(n), sum(pings), sum(input),
        sum(cache_read), sum(cache_write_5m), sum(cache_write_1h), sum(output), total(paid_usd), total(saved_usd),
        sum(unpriced), 0, 0, 0, 0, 0 FROM (
            SELECT day, session, model, turns + side_requests AS n, pings, input, cache_read, cache_write_5m,
                cache_write_1h, output, paid_usd, saved_usd, unpriced FROM totals
            UNION ALL SELECT slot / 96, session, model, -requests, -pings, -input, -cache_read, -cache_write_5m,
                -cache_write_1h, -output, -paid_usd, -saved_usd, -unpriced FROM slots)
        GROUP BY day, session, model HAVING sum(n) + sum(pings) > 0
    """,
    # Every transcript is read again, which counts no reply twice.
    """
    ALTER TABLE turns ADD COLUMN searches INTEGER NOT NULL DEFAULT 0;
    DROP TABLE transcripts;
    CREATE TABLE transcripts (
        path BLOB PRIMARY KEY, session TEXT, size INTEGER, changed_at INTEGER, prices INTEGER, position INTEGER,
        mark INTEGER) WITHOUT ROWID
    """,
    # What was stored before names no account, and goes to the first one whose meter is read.
    """
    ALTER TABLE sessions ADD COLUMN account TEXT NOT NULL DEFAULT '';
    ALTER TABLE sessions ADD COLUMN earlier_account TEXT NOT NULL DEFAULT '';
    ALTER TABLE sessions ADD COLUMN account_since REAL NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN has_key INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN last_readings TEXT;
    ALTER TABLE readings ADD COLUMN account TEXT NOT NULL DEFAULT '';
    ALTER TABLE readings ADD COLUMN told_by TEXT;
    ALTER TABLE readings ADD COLUMN models TEXT NOT NULL DEFAULT '';
    DROP INDEX readings_by_kind;
    CREATE INDEX readings_by_account ON readings (account, kind, at);
    ALTER TABLE turns ADD COLUMN is_extra INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE totals ADD COLUMN extra_usd NOT NULL DEFAULT 0;
    ALTER TABLE slots ADD COLUMN extra_usd NOT NULL DEFAULT 0;
    CREATE TABLE extra_spans (account TEXT, began_at REAL, ended_at REAL);
    CREATE TABLE prompts (account TEXT, at REAL, steps TEXT)
    """,
]


def _storable(value: Any) -> Any:
    """SQLite refuses half a surrogate pair, which JSON and file names can both hold."""
    if type(value) is str and not value.isascii():
        return value.encode(errors="backslashreplace").decode()
    return value


def _storable_row(values: Any) -> Any:
    if isinstance(values, dict):
        return {name: _storable(value) for name, value in values.items()}
    return list(map(_storable, values))


class _Connection(sqlite3.Connection):
    """Takes any text. A registered adapter would too, but it makes binding every value three times as slow."""

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return super().execute(sql, _storable_row(parameters))

    def executemany(self, sql: str, rows: Any, /) -> sqlite3.Cursor:
        return super().executemany(sql, map(_storable_row, rows))


class NewerDatabase(CacheLaneError):
    pass


class ForeignDatabase(sqlite3.DatabaseError):
    pass


def _version(db: sqlite3.Connection, path: str) -> int:
    identity, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and identity != APPLICATION_ID:
        raise ForeignDatabase(f"{path} belongs to the older tool of the same name")
    if tables and version > len(MIGRATIONS):
        raise NewerDatabase(f"{path} was written by a newer CacheLane. Upgrade this one; the file is left as it is.")
    return int(version) if tables else 0


def _migrate(db: sqlite3.Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        stamp = f"PRAGMA application_id={APPLICATION_ID}; PRAGMA user_version={number}"
        try:
            db.executescript(f"BEGIN IMMEDIATE; {script}; {stamp}; COMMIT")
        except sqlite3.OperationalError:
            db.rollback()
            if db.execute("PRAGMA user_version").fetchone()[0] < number:  # or else another process got there first
                raise


def is_damage(error: sqlite3.DatabaseError) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, ForeignDatabase) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _connect(path: str, timeout: float = 2) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False, factory=_Connection)
    db.row_factory = sqlite3.Row
    return db


def is_foreign() -> bool:
    path = paths.own(paths.DATABASE)
    if not os.path.exists(path):
        return False
    db = _connect(path)
    try:
        _version(db, path)
    except (sqlite3.DatabaseError, NewerDatabase) as error:
        return isinstance(error, ForeignDatabase)
    finally:
        db.close()
    return False


def _open_to_read(path: str) -> sqlite3.Connection:
    """An empty database if nothing is recorded yet, and a copy in memory if an old one cannot be migrated in place."""
    memory = _connect(":memory:")
    if os.path.exists(path):
        db = _connect(path)
        try:
            if version := _version(db, path):
                _migrate(db, version)
                return db
        except ForeignDatabase:
            pass
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY:
                db.close()
                raise
            db.backup(memory)
        except BaseException:
            db.close()
            raise
        db.close()
    _migrate(memory, _version(memory, path))
    return memory


def read(query: Callable[[sqlite3.Connection], T], path: str = "") -> T:
    """By default from the user's own ledger."""
    path = path or paths.own(paths.DATABASE)
    try:
        db = _open_to_read(path)
        try:
            db.execute("PRAGMA query_only=1")
            return query(db)
        finally:
            db.close()
    except sqlite3.DatabaseError as error:
        remedy = " It will be set aside when the next turn is recorded." if is_damage(error) else ""
        raise CacheLaneError(f"{path} cannot be read: {error}.{remedy}") from error


class Writer:
    """A connection for writing, which outlasts the file being deleted, replaced or damaged."""

    def __init__(self, timeout: float = 1, path: str = "", *, is_bulk: bool = False) -> None:
        self._is_bulk = is_bulk
        self._path = path or paths.own(paths.DATABASE)
        self._timeout = timeout
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None

    def _current_inode(self) -> int | None:
        stamp = files.stamp(self._path)
        return stamp[0] if stamp else None

    def _under_lock(self, action: Callable[[], None]) -> None:
        folder = os.path.dirname(self._path)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        held = files.lock(os.path.join(folder, paths.DATABASE_LOCK), self._timeout)
        if held is None:
            raise sqlite3.OperationalError("database is locked")
        try:
            action()
        finally:
            os.close(held)

    def _open(self) -> None:
        if not os.path.exists(self._path):
            for suffix in "-wal", "-shm":  # left by a deleted database
                files.remove(self._path + suffix)
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        self._inode = self._current_inode()
        db = _connect(self._path, self._timeout)
        try:
            version = _version(db, self._path)
            db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA journal_size_limit=8388608")
            if self._is_bulk:  # the index of ids is changed all over, so it is kept in memory and copied seldom
                db.executescript("PRAGMA cache_size=-32000; PRAGMA wal_autocheckpoint=8000; PRAGMA temp_store=MEMORY")
            _migrate(db, version)
        except BaseException:
            db.close()
            raise
        self._db = db

    def _set_aside(self) -> None:
        if self._inode != self._current_inode():
            return  # another process got there first
        aside = f"{self._path}{SET_ASIDE}{time.time_ns()}"
        for suffix in "-wal", "-shm", "":
            if os.path.exists(self._path + suffix):
                os.rename(self._path + suffix, aside + suffix)

    def _transact(self, change: Callable[[sqlite3.Connection], T]) -> T:
        if not self._db or self._inode != self._current_inode():
            self.close()
            self._under_lock(self._open)
        assert self._db
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            _version(self._db, self._path)  # a newer release may have migrated it meanwhile
            return change(self._db)

    def write(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `change` in one transaction. A damaged or foreign file is set aside, never deleted."""
        try:
            return self._transact(change)
        except sqlite3.DatabaseError as error:
            self.close()
            if not is_damage(error):
                raise
        self._under_lock(self._set_aside)
        return self._transact(change)

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None
