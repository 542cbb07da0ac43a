"""Takes transcripts into a ledger, from where the last run left off. It can be stopped at any moment."""

from __future__ import annotations

import marshal
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from itertools import islice
from sqlite3 import Connection
from typing import NamedTuple

from cachelane.core import CacheLaneError
from cachelane.core.models import ModelTable
from cachelane.formats import transcript
from cachelane.history import backlog, recorded, sources, workers
from cachelane.history.backlog import Unread
from cachelane.store import accounts, client_settings, database, ledger, paths, transcribed, transcripts
from cachelane.store.meter import Meter
from cachelane.store.models import load_usable_models

JOB_BYTES = 8 << 20
HUGE_BYTES = 128 << 20  # a larger file is read a batch at a time, outside the workers
BATCH_REPLIES = 4000  # in one transaction, so that the daemon never waits long for the database
_BATCH_FILES = 200
_PAUSE_SECONDS = 0.003  # lets a waiting writer in
_ARCHIVE_RATIO = 5

_project_of = cache(paths.project_of)


class _Sighting(NamedTuple):
    """What a transcript shows of a session."""

    session: str
    folder: str
    is_main: bool
    subscription: bool | None
    has_long_cache: bool


class _Batch(NamedTuple):
    file: Unread  # with the position to go on from
    replies: bytes  # marshalled, since pickling them takes as long as storing them
    length: int
    sightings: list[_Sighting]
    is_last: bool
    problem: str = ""


def is_continued(file: Unread) -> bool:
    """Whether the file has only grown. The client rewrites one to take a row out."""
    if not file.mark:
        return False
    with transcript.open_lines(file.path) as opened:
        opened.seek(file.position)
        return bool(zlib.crc32(opened.readline(transcript.LONGEST_LINE).rstrip()) == file.mark)


def _replies(rows: list[recorded.Row], agent_type: str) -> list[transcribed.Reply]:
    return [
        (
            row.id,
            row.at,
            row.session,
            row.agent,
            agent_type if row.agent else "",
            "extra" if row.is_extra else "turn",
            row.model,
            *row.usage[:5],
            row.usage.searches,
            row.cost_units,
            row.usd,
            row.token_usd,
            row.cause,
            row.cause_usd,
        )
        for row in rows
    ]


def _sightings(scan: recorded.Scan, rows: list[recorded.Row], reader: transcript.Reader) -> list[_Sighting]:
    main = {row.session for row in rows if not row.agent}
    long = {row.session for row in rows if row.usage.cache_write_1h}
    return [
        _Sighting(
            session=session,
            folder=scan.folders.get(session, ""),
            is_main=session in main,
            subscription=reader.subscription,
            has_long_cache=session in long,
        )
        for session in dict.fromkeys(row.session for row in rows)
    ]


def _batches(file: Unread, models: ModelTable, progress: sources.Progress = int) -> Iterator[_Batch]:
    """The last reply is read again next time, since it may be unfinished, and the next one's miss is told by it."""
    try:
        start = file.position if is_continued(file) else 0
        reader = transcript.Reader(reads_listings=False)
        steps = reader.steps(sources.lines(file.path, reader, progress, start))
        scan = recorded.Scan(reader, models, sources.session_named_by(file.path), measures_context=False)
        agent_type = transcript.agent_type(file.path) or "sub-agent"
        is_last = False
        while not is_last:
            for step in islice(steps, BATCH_REPLIES):
                scan.add(step)
            rows = scan.take_rows()
            is_last = len(rows) < BATCH_REPLIES
            if is_last and reader.last_step_line and not reader.ids_repeat:
                mark = zlib.crc32(reader.last_step_line.rstrip())
                file = file._replace(position=start + reader.last_step_offset, mark=mark)
            elif is_last:
                file = file._replace(position=0, mark=0)
            yield _Batch(
                file, marshal.dumps(_replies(rows, agent_type)), len(rows), _sightings(scan, rows, reader), is_last
            )
    except FileNotFoundError:  # Claude Code has just cleaned it up
        return
    except OSError as error:
        yield _Batch(
            file, marshal.dumps([]), 0, [], is_last=False, problem=f"{file.path} cannot be read: {error.strerror}"
        )


def _read_job(models: ModelTable, job: list[Unread]) -> list[_Batch]:
    return [batch for file in job for batch in _batches(file, models)]


def _weight(file: Unread) -> int:
    return int(file.size * _ARCHIVE_RATIO if file.path.endswith(".xz") else file.size - file.position)


def _jobs(unread: list[Unread]) -> list[list[Unread]]:
    jobs: list[list[Unread]] = []
    room = 0
    for file in unread:
        if room <= 0:
            jobs.append([])
            room = JOB_BYTES
        jobs[-1].append(file)
        room -= _weight(file)
    return jobs


def _store(batches: list[_Batch], db: Connection, *, account: str, is_on_a_plan: bool) -> None:
    is_on_a_plan = is_on_a_plan or Meter(db, account).is_of_a_plan
    sightings = [(batch.file.path, sighting) for batch in batches for sighting in batch.sightings]
    witnessed = transcribed.witnessed(db, [sighting.session for _, sighting in sightings])
    for path, sighting in sightings:
        is_named_after_it = sources.session_named_by(path) == sighting.session
        if sighting.is_main or not ledger.workspace_of(db, sighting.session):
            own_transcript = path if sighting.is_main and is_named_after_it else ""
            ledger.note_session(db, sighting.session, _project_of(sighting.folder), own_transcript)
        if sighting.is_main:
            ledger.suggest_transcript(db, sighting.session, path)
        ledger.suggest_account(db, sighting.session, account)
        if sighting.subscription is False:
            ledger.note_key(db, sighting.session)
        # Older transcripts do not name the login, but only a subscription gets the 1-hour cache by default.
        seems_so = is_on_a_plan and sighting.has_long_cache and sighting.session not in witnessed
        if seems_so if sighting.subscription is None else sighting.subscription:
            ledger.note_subscription(db, sighting.session)
    transcribed.add(db, [reply for batch in batches for reply in marshal.loads(batch.replies)], witnessed)
    for batch in batches:
        if batch.is_last:
            file = batch.file
            session = batch.sightings[-1].session if batch.sightings else ""
            read = os.fsencode(file.path), session, file.size, file.changed_at, file.prices, file.position, file.mark
            db.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?, ?, ?, ?, ?, ?)", read)


def _in_transactions(batches: Iterator[_Batch]) -> Iterator[list[_Batch]]:
    together: list[_Batch] = []
    replies = 0
    for batch in batches:
        together.append(batch)
        replies += batch.length
        if replies >= BATCH_REPLIES or len(together) >= _BATCH_FILES:
            yield together
            together = []
            replies = 0
    if together:
        yield together


def _read(unread: list[Unread], progress: sources.Progress, *, share: bool) -> Iterator[_Batch]:
    models = load_usable_models()
    jobs = _jobs([file for file in unread if _weight(file) < HUGE_BYTES])
    for job, batches in zip(jobs, workers.each(partial(_read_job, models), jobs, share=share), strict=True):
        yield from batches
        progress(backlog.bytes_in(job))
    for file in unread:
        if _weight(file) >= HUGE_BYTES:
            yield from _batches(file, models, progress)


def take_in(
    unread: list[Unread], progress: sources.Progress = int, ledger_path: str = "", *, share: bool = True
) -> None:
    """By default into the user's own ledger. A file that cannot be read is named once the rest are in."""
    is_on_a_plan = client_settings.is_logged_in_to_a_plan()
    account = accounts.current()
    problems = []
    with closing(database.Writer(timeout=10, path=ledger_path, is_bulk=True)) as writer:
        for batches in _in_transactions(_read(unread, progress, share=share)):
            writer.write(partial(_store, batches, account=account, is_on_a_plan=is_on_a_plan))
            problems += [batch.problem for batch in batches if batch.problem]
            time.sleep(_PAUSE_SECONDS)
    if problems:
        raise CacheLaneError(problems[0])


def catch_up(places: list[str]) -> None:
    """Quietly, in this process alone, for Claude Code's hooks and tools. With no places, all of the user's."""
    found = transcripts.stamped(places)
    if unread := database.read(lambda db: backlog.of(db, found)):
        take_in(unread, share=False)
