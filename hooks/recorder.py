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
from cachelane.core.prompt import CHARS_PER_TOKEN
from cachelane.core.turn import Turn, unaided_turn
from cachelane.formats import transcript
from cachelane.planner.shrinkers import removed_by_hook
from cachelane.store import client_settings, database, ledger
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
    usage, model = step.usage, models[step.model]
    turn = unaided_turn(model, Turn(step.at, session, step.agent, "turn", step.model, step.id, "transcript", usage))
    if carried or new:
        read = carried if usage.cache_read > usage.written else 0
        unaided = usage.plus(read=read, written=carried + new - read, long=usage.cache_write_1h > 0)
        turn.baseline_units, turn.shrunk_tokens = model.rates.of_prompt(unaided), new
        if turn.paid_usd is not None:
            turn.saved_usd = (model.dollars(unaided, step.at) or 0) - turn.paid_usd
    return turn


def _position(db: Connection, path: Path) -> tuple[int, int]:
    row = db.execute("SELECT position, carried FROM transcripts WHERE path = ?", (str(path),)).fetchone()
    return (row[0], row[1]) if row and row[0] <= path.stat().st_size else (0, 0)


def _record_batch(path: Path, session: str, models: ModelTable, reader: transcript.Reader, db: Connection) -> bool:
    """Whether there may be more to read."""
    start, carried = _position(db, path)
    oldest = ledger.trimmed_until(db)
    with path.open("rb") as file:
        file.seek(start)
        for step in reader.steps(_whole_lines(file, BATCH_BYTES)):
            results = (block.text for block, _ in transcript.read_blocks("user", step.added) if block.ref)
            new, carried = sum(map(removed_by_hook, results)) // CHARS_PER_TOKEN, carried * (not step.compacted)
            if step.at > oldest:
                turn = _turn(step, session, models, carried, new)
                turn.subscription = bool(reader.subscription)
                ledger.add_turn(db, turn)
            carried += new
        end = file.tell()
    db.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?, ?, ?)", (str(path), end, carried, time.time()))
    return end - start >= BATCH_BYTES


def record(payload: dict[str, Any], *, with_transcript: bool) -> None:
    session, path = payload["session_id"], payload.get("transcript_path") or ""
    folder = os.environ.get("CLAUDE_PROJECT_DIR") or payload.get("cwd")
    writer = database.Writer(timeout=10)
    writer.write(lambda db: ledger.note_session(db, session, os.path.realpath(folder) if folder else "", path))
    if with_transcript and path:
        models = load_usable_models()
        for file in filter(Path.is_file, transcript.with_sub_agents(Path(path))):
            while writer.write(partial(_record_batch, file, session, models, transcript.Reader())):
                time.sleep(0.02)  # lets a waiting writer in
        writer.write(lambda db: ledger.trim(db, time.time(), client_settings.transcript_days()))
    writer.close()
