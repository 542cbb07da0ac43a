"""The audit's index: a row per reply of each transcript, so that a second run reads only what changed."""

from __future__ import annotations

import gc
import json
import os
import signal
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachelane.core import VERSION, CacheLaneError
from cachelane.core.config import Config
from cachelane.core.models import ModelTable
from cachelane.core.prompt import fingerprint
from cachelane.formats.transcript import Reader
from cachelane.planner.planning import Planner
from cachelane.reports import scan
from cachelane.simulate import sources
from cachelane.store import database, files, paths
from cachelane.store.models import load_models

MOST_WORKERS, WORTH_SHARING_BYTES, HUGE_BYTES = 4, 4 << 20, 64 << 20
_SCHEMA = f"""
    PRAGMA synchronous=OFF;
    CREATE TABLE IF NOT EXISTS files (id INTEGER PRIMARY KEY, path TEXT UNIQUE, stamp TEXT, facts TEXT);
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


def _proxied_sessions() -> list[str]:
    query = "SELECT DISTINCT session FROM totals WHERE proxied"
    try:
        return database.read(lambda db: [row[0] for row in db.execute(query)])
    except CacheLaneError:  # an audit needs nothing installed
        return []


@dataclass
class Job:
    """The scan of one transcript. It depends on no other, so it can run in any process and be kept."""

    path: Path
    config: Config
    models: ModelTable
    options: Options
    facts: dict[str, Any] = field(default_factory=dict)  # complete once the rows are read

    def rows(self, progress: sources.Progress) -> Iterator[scan.Row]:
        reader, replay = Reader(), self.options.replay
        scanner = scan.Scan(reader, self.models, Planner(self.config) if replay else None, self.options.subscription)
        try:
            yield from scanner.rows(sources.steps(self.path, reader, progress))
        except OSError as error:
            raise CacheLaneError(f"{self.path} cannot be read: {error.strerror}") from error
        counts = {"records": reader.records, "torn_lines": reader.torn, "unknown_records": reader.unknown}
        self.facts |= {"counts": counts, "tools": reader.tools, "called": sorted(scanner.called), "replayed": replay}

    def run(self) -> tuple[Path, list[scan.Row], dict[str, Any]]:
        return self.path, list(self.rows(int)), self.facts


def _results(jobs: list[Job], progress: sources.Progress) -> Iterator[tuple[Path, Iterable[scan.Row], dict[str, Any]]]:
    """Ordinary transcripts are shared among processes. A huge one streams through this one, to keep memory flat."""
    sizes = {job.path: job.path.stat().st_size for job in jobs}
    shared = sorted((job for job in jobs if sizes[job.path] < HUGE_BYTES), key=lambda job: -sizes[job.path])
    workers = min(MOST_WORKERS, os.cpu_count() or 1, len(shared))
    if workers > 1 and sum(sizes[job.path] for job in shared) > WORTH_SHARING_BYTES:
        import multiprocessing

        jobs = [job for job in jobs if sizes[job.path] >= HUGE_BYTES]
        with multiprocessing.Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
            for result in pool.imap(Job.run, shared):
                progress(sizes[result[0]])
                yield result
    for job in jobs:
        yield job.path, job.rows(progress), job.facts


class Index:
    def __init__(self) -> None:
        self.db, self.facts = _connect(), Facts()
        self.db.row_factory = sqlite3.Row

    def _choose(self, number: int, facts: dict[str, Any]) -> None:
        self.db.execute("INSERT INTO chosen VALUES (?)", (number,))
        self.facts.counts.update(facts["counts"], files=1)
        self.facts.tools |= facts["tools"]
        self.facts.called.update(facts["called"])

    def add(self, transcripts: list[Path], config: Config, options: Options, progress: sources.Progress) -> None:
        gc.set_threshold(50_000)  # a scan makes millions of short-lived objects, and no cycles
        models, stale = load_models(), {}
        settings = VERSION, files.stamp(paths.own(paths.MODELS)), options.subscription, fingerprint(repr(config.values))
        for path in transcripts:
            stamp = json.dumps([files.stamp(str(path)), settings])
            self.db.execute("INSERT OR IGNORE INTO files (path) VALUES (?)", (str(path),))
            row = self.db.execute("SELECT * FROM files WHERE path = ?", (str(path),)).fetchone()
            if row["stamp"] == stamp and (facts := json.loads(row["facts"]))["replayed"] >= options.replay:
                self._choose(row["id"], facts)
                progress(path.stat().st_size)
            else:
                stale[path] = row["id"], stamp
        for path, rows, facts in _results([Job(path, config, models, options) for path in stale], progress):
            number, stamp = stale[path]
            self.db.execute("DELETE FROM replies WHERE file = ?", (number,))
            self.db.executemany(f"INSERT INTO replies VALUES ({number}{', ?' * len(scan.COLUMNS)})", rows)
            self.db.execute("UPDATE files SET stamp = ?, facts = ? WHERE id = ?", (stamp, json.dumps(facts), number))
            self._choose(number, facts)
        self.facts.counts["files_read"] = len(stale)

    def select(self, since: float) -> None:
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
            (since,),
        )
        # Their recorded usage is already pruned and kept warm, so it is no baseline.
        replayed = "short_usd = 0, long_usd = 0, direct_usd = 0, cachelane_usd = 0, pings = 0, pruned = 0"
        query = f"UPDATE counted SET {replayed} WHERE session IN (SELECT value FROM json_each(?))"
        self.facts.counts["already_proxied"] = self.db.execute(query, (json.dumps(_proxied_sessions()),)).rowcount
