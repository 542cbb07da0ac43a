"""Finds the transcripts that a command was pointed at, and reads one."""

from __future__ import annotations

import lzma
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from cachelane.core import CacheLaneError
from cachelane.formats import transcript
from cachelane.formats.transcript import SUFFIXES, Reader, Step
from cachelane.store import paths

Progress = Callable[[int], object]  # told of each stretch of bytes read


def find(places: list[str]) -> list[Path]:
    """By default, all of this user's."""
    found: set[Path] = set()
    for place in places or [paths.claude("projects")]:
        if os.path.isdir(place):
            found |= {
                path.resolve() for suffix in SUFFIXES for path in Path(place).rglob(f"*{suffix}") if path.is_file()
            }
        elif os.path.isfile(place):
            found.update(transcript.with_sub_agents(Path(place).resolve()))
        elif places:
            raise CacheLaneError(f"{place}: no such file or folder")
    return sorted(found)


def steps(path: Path, reader: Reader, progress: Progress) -> Iterator[Step]:
    """An archive that is cut short counts as one torn line, after all that it does hold."""
    size, told = path.stat().st_size, 0

    def lines() -> Iterator[bytes]:
        nonlocal told
        with transcript.open_lines(path) as file:
            try:
                for number, line in enumerate(transcript.lines_of(file)):
                    yield line
                    if not number % 4096:
                        reached = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                        progress(reached - told)
                        told = reached
            except (EOFError, lzma.LZMAError):
                reader.torn += 1

    yield from reader.steps(lines())
    progress(size - told)
