"""Records a session's identity, and each reply in its transcripts, from where the last run left off."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import IO, Any

from cachelane.core.bill import Bill
from cachelane.core.models import ModelTable
from cachelane.core.prompt import CHARS_PER_TOKEN
from cachelane.core.turn import Turn
from cachelane.formats import transcript
from cachelane.planner.shrinkers import removed_by_hook
from cachelane.store import client_settings, database, ledger, paths, transcripts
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


def _turn(step: transcript.Step, session: str, models: ModelTable, carried: int, new: int) -> Turn:
    """`carried` and `new` are the tokens that the post-tool hook kept out of earlier turns, and of this one."""
    usage, model = step.billed.usage, models.serving(step.first.requestedModel or "", step.model)
    turn, plain = Turn(step.at, session, step.agent, message_id=step.id, source="transcript", shrunk_tokens=new), usage
    if carried or new:
        read = carried if usage.cache_read > usage.written else 0
        tier = "cache_write_1h" if usage.cache_write_1h else "cache_write_5m"
        plain = usage._replace(
            cache_read=usage.cache_read + read, **{tier: getattr(usage, tier) + carried + new - read}
        )
    return turn.priced(model, usage, Bill.of(model, plain))


def _position(db: Connection, path: Path) -> tuple[int, int]:
    row = db.execute("SELECT position, carried FROM transcripts WHERE path = ?", (str(path),)).fetchone()
    return (row[0], row[1]) if row and row[0] <= path.stat().st_size else (0, 0)


def _record_batch(path: Path, session: str, models: ModelTable, reader: transcript.Reader, db: Connection) -> bool:
    """Whether there may be more to read."""
    start, carried = _position(db, path)
    oldest, agent_type = ledger.trimmed_until(db), transcript.agent_type(str(path))
    with path.open("rb") as file:
        file.seek(start)
        for step in reader.steps(_whole_lines(file, BATCH_BYTES)):
            noted = [part for part in step.added if b"[cachelane: " in bytes(part.content)]
            new = sum(removed_by_hook(block.text) for block in transcript.read_blocks("user", noted)) // CHARS_PER_TOKEN
            carried *= not step.compacted
            if step.at > oldest:
                turn = _turn(step, session, models, carried, new)
                turn.subscription, turn.agent_type = bool(reader.subscription), agent_type * bool(step.agent)
                for each in turn.with_extras(step.billed, models):
                    ledger.add_turn(db, each)
            carried += new
        end = file.tell()
    db.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?, ?, ?)", (str(path), end, carried, time.time()))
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
        writer.write(lambda db: ledger.trim(db, time.time(), client_settings.transcript_days()))
    writer.close()
