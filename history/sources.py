"""Reads one transcript from the disk."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import islice

from cachelane.core import CacheLaneError
from cachelane.core.models import ModelTable
from cachelane.formats import transcript
from cachelane.formats.transcript import Reader, Step
from cachelane.history import recorded
from cachelane.store import transcripts

_LINES_BETWEEN_REPORTS = 4096
Progress = Callable[[int], object]  # told of each stretch of bytes read


def session_named_by(path: str) -> str:
    return os.path.basename(transcripts.family(path)).encode(errors="backslashreplace").decode()


def lines(path: str, reader: Reader, progress: Progress, start: int = 0) -> Iterator[bytes]:
    """An archive that is cut short counts as one torn line, after all that it does hold."""
    import lzma

    size = os.path.getsize(path)
    told = start
    with transcript.open_lines(path) as file:
        try:
            file.seek(start)
            while True:
                position = file.tell()
                yield from islice(transcript.lines_of(file), _LINES_BETWEEN_REPORTS)
                if file.tell() == position:
                    break
                reached = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                progress(reached - told)
                told = reached
        except (EOFError, lzma.LZMAError):
            reader.torn += 1
    progress(size - told)


def read(
    path: str, models: ModelTable, progress: Progress = int, keep: Callable[[str, Step], object] | None = None
) -> recorded.Recorded:
    reader = Reader()
    try:
        steps = reader.steps(lines(path, reader, progress))
        return recorded.scan(reader, steps, models, session_named_by(path), keep)
    except OSError as error:
        raise CacheLaneError(f"{path} cannot be read: {error.strerror}") from error
