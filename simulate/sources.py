"""Finds the transcripts that a command was pointed at, and reads one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from cachelane.core import CacheLaneError
from cachelane.core.models import ModelTable
from cachelane.formats import transcript
from cachelane.formats.transcript import Reader, Step
from cachelane.simulate import recorded

Progress = Callable[[int], object]  # told of each stretch of bytes read


def _lines(path: str, reader: Reader, progress: Progress) -> Iterator[bytes]:
    """An archive that is cut short counts as one torn line, after all that it does hold."""
    import lzma

    size, told = os.path.getsize(path), 0
    with transcript.open_lines(path) as file:
        try:
            for number, line in enumerate(transcript.lines_of(file), 1):
                yield line
                if not number % 4096:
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
        return recorded.scan(
            reader, reader.steps(_lines(path, reader, progress)), models, transcript.agent_type(path), keep
        )
    except OSError as error:
        raise CacheLaneError(f"{path} cannot be read: {error.strerror}") from error
