"""The audit's index: a row per reply of each transcript, so that a second run reads only what changed."""

from __future__ import annotations

import json
import os
import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachelane.core import VERSION, CacheLaneError, database, files, paths
from cachelane.core.config import Config
from cachelane.core.models import load_models
from cachelane.core.prompt import fingerprint
from cachelane.core.transcript import Reader
from cachelane.planner.habits import Habits
from cachelane.planner.planning import Planner
from cachelane.reports import scan, sources

_SCHEMA = f"""
    PRAGMA synchronous=OFF;
    CREATE TABLE IF NOT EXISTS files (id INTEGER PRIMARY KEY, path TEXT UNIQUE, stamp TEXT, facts TEXT, habits TEXT);
    CREATE TABLE IF NOT EXISTS replies (file INTEGER, {", ".join(scan.COLUMNS)});
    CREATE INDEX IF NOT EXISTS replies_by_file ON replies (file);
    CREATE TEMP TABLE chosen (file INTEGER PRIMARY KEY);
    BEGIN IMMEDIATE;
"""


@dataclass
class Options:
    replay: bool = True
    subscription: bool | None = None  # None to judge each transcript's login
    since: float = 0


@dataclass
class Facts:
    """What the transcripts say besides their replies."""

    counts: Counter[str] = field(default_factory=Counter)
    tools: dict[str, dict[str, int]] = field(default_factory=dict)
    called: set[str] = field(default_factory=set)


def _connect() -> sqlite3.Connection:
    """The index only saves time. Where it cannot be used, a temporary one takes its place."""
    path = os.path.join(paths.cache_folder(), f"audit-{fingerprint(_SCHEMA) % 10**8}.db")
    try:
        os.makedirs(paths.cache_folder(), mode=0o700, exist_ok=True)
        return sqlite3.connect(path, timeout=1, isolation_level=None).executescript(_SCHEMA).connection
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, sqlite3.DatabaseError) and database.is_damage(error):
            files.remove(path)
        return sqlite3.connect("", isolation_level=None).executescript(_SCHEMA).connection


class Index:
    def __init__(self, config: Config, options: Options) -> None:
        self._config, self._options, self._models = config, options, load_models()
        self._signature = [
            VERSION,
            files.stamp(paths.own(paths.MODELS)),
            options.subscription,
            fingerprint(repr(config.values)),
        ]
        self._habits = json.dumps(Habits().state())  # carried from each transcript to the next
        self.db, self.facts = _connect(), Facts()
        self.db.row_factory = sqlite3.Row

    def _scan(self, path: Path, number: int, progress: sources.Progress) -> dict[str, Any]:
        reader, planner = Reader(), Planner(self._config, Habits(**json.loads(self._habits)))
        scanner = scan.Scan(reader, self._models, planner if self._options.replay else None, self._options.subscription)
        rows = scanner.rows(sources.steps(path, reader, progress))
        self.db.executemany(f"INSERT INTO replies VALUES ({number}{', ?' * len(scan.COLUMNS)})", rows)
        if self._options.replay:
            self._habits = json.dumps(planner.habits.state())
        counts = {"records": reader.records, "torn_lines": reader.torn, "unknown_records": reader.unknown}
        return {
            "counts": counts,
            "tools": reader.tools,
            "called": sorted(scanner.called),
            "replayed": self._options.replay,
        }

    def add(self, path: Path, progress: sources.Progress) -> None:
        stamp = json.dumps([files.stamp(str(path)), self._signature])
        row = self.db.execute("SELECT * FROM files WHERE path = ?", (str(path),)).fetchone()
        facts = json.loads(row["facts"]) if row and row["stamp"] == stamp else None
        if facts and facts["replayed"] >= self._options.replay:
            number, self._habits = row["id"], row["habits"]
            progress(path.stat().st_size)
        else:
            number = (
                row["id"] if row else self.db.execute("INSERT INTO files (path) VALUES (?)", (str(path),)).lastrowid
            )
            self.db.execute("DELETE FROM replies WHERE file = ?", (number,))
            try:
                facts = self._scan(path, number or 0, progress)
            except OSError as error:
                raise CacheLaneError(f"{path} cannot be read: {error.strerror}") from error
            values = stamp, json.dumps(facts), self._habits, number
            self.db.execute("UPDATE files SET stamp = ?, facts = ?, habits = ? WHERE id = ?", values)
            self.facts.counts["files_read"] += 1
        self.db.execute("INSERT OR IGNORE INTO chosen VALUES (?)", (number,))
        self.facts.counts.update(facts["counts"], files=1)
        self.facts.tools |= facts["tools"]
        self.facts.called.update(facts["called"])

    def select(self) -> None:
        """Makes the table `counted`: each reply once, from its fullest snapshot."""
        for number, path in self.db.execute("SELECT id, path FROM files WHERE id NOT IN chosen").fetchall():
            if not os.path.exists(path):
                self.db.execute("DELETE FROM replies WHERE file = ?", (number,))
                self.db.execute("DELETE FROM files WHERE id = ?", (number,))
        self.db.execute("COMMIT")
        self.db.execute(
            "CREATE TEMP TABLE counted AS SELECT *, max(2 * output + (short_usd > 0)), input_usd + cache_read_usd + "
            "cache_write_5m_usd + cache_write_1h_usd + output_usd AS usd, "
            "iif(long_ttl, long_usd, short_usd) AS direct_usd "
            "FROM replies WHERE file IN chosen AND at >= ? GROUP BY id",
            (self._options.since,),
        )
