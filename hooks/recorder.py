"""Records a session's identity, and each reply in its transcripts, from where the last run left off."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import IO, Any

from cachelane.core.models import ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.turn import PRUNE
from cachelane.formats import transcript
from cachelane.planner.accounting import entry
from cachelane.planner.accounting.observed import NO_PREVIOUS, Observed, Previous, Role, Sending
from cachelane.store import client_settings, database, ledger, mod_report, paths, transcripts
from cachelane.store.models import load_usable_models

BATCH_BYTES = 4 << 20  # read per transaction, so that the daemon never waits long for the database


def _whole_lines(file: IO[bytes], most: int) -> Iterator[bytes]:
    """Leaves the file after the last line given. A line that is still being written waits for the next run."""
    end = file.tell() + most
    for line in transcript.lines_of(file):
        if not line.endswith(b"\n") and len(line) < transcript.LONGEST_LINE:
            file.seek(-len(line), os.SEEK_CUR)
            return
        yield line
        if file.tell() >= end:
            return


def _observed(step: transcript.Step, session: str, models: ModelTable, previous: Previous) -> Observed:
    usage = step.billed.usage
    ttl = ONE_HOUR if usage.cache_write_1h else FIVE_MINUTES
    sent = Sending(models.serving(step.first.requestedModel or "", step.model), ttl)
    return Observed(
        at=step.at,
        session=session,
        agent=step.agent,
        source="transcript",
        role=Role.TURN,
        billed=step.billed,
        sent=sent,
        plain=sent,
        previous=previous._replace(was_compacted=step.was_summarised),
        clue=PRUNE if step.compacted else "",
        message_id=step.id,
    )


def _previous(db: Connection, session: str, step: transcript.Step) -> Previous:
    row = ledger.turn_before(db, session, step.agent, step.at)
    if not row:
        return NO_PREVIOUS
    ttl = ONE_HOUR if row["cache_write_1h"] else FIVE_MINUTES
    cached = row["cache_read"] + row["cache_write_5m"] + row["cache_write_1h"]
    return Previous(model=row["model"], ttl=ttl, cached=cached, warm_until=row["at"] + ttl)


def _position(db: Connection, path: Path) -> int:
    row = db.execute("SELECT position FROM transcripts WHERE path = ?", (str(path),)).fetchone()
    return int(row[0]) if row and row[0] <= path.stat().st_size else 0


def _record_batch(path: Path, session: str, models: ModelTable, reader: transcript.Reader, db: Connection) -> bool:
    """Whether there may be more to read."""
    start = _position(db, path)
    oldest = ledger.trimmed_until(db)
    agent_type = transcript.agent_type(str(path))
    with path.open("rb") as file:
        file.seek(start)
        for step in reader.steps(_whole_lines(file, BATCH_BYTES)):
            if step.at <= oldest:
                continue
            observed = _observed(step, session, models, _previous(db, session, step))
            observed.subscription = bool(reader.subscription)
            observed.agent_type = agent_type if step.agent else ""
            for turn in entry.enter(observed, models).turns:
                ledger.add_turn(db, turn)
        end = file.tell()
    db.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?, 0, ?)", (str(path), end, time.time()))
    return end - start >= BATCH_BYTES


def record(payload: dict[str, Any], *, with_transcript: bool) -> None:
    session, path = payload["session_id"], payload.get("transcript_path") or ""
    folder = os.environ.get("CLAUDE_PROJECT_DIR") or payload.get("cwd")
    writer = database.Writer(timeout=10)
    writer.write(
        lambda db: ledger.note_session(db, session, paths.project_of(os.path.realpath(folder)) if folder else "", path)
    )
    if with_transcript and path:
        models = load_usable_models()
        for file in filter(Path.is_file, map(Path, transcripts.with_sub_agents(path))):
            while writer.write(partial(_record_batch, file, session, models, transcript.Reader())):
                time.sleep(0.02)  # lets a waiting writer in
        writer.write(lambda db: mod_report.note_prompted(db, session, time.time()))
        writer.write(lambda db: ledger.trim(db, time.time(), client_settings.transcript_days()))
    writer.close()
