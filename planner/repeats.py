"""Finds runs of lines that a new result repeats from text that the model can still see."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import accumulate

from cachelane.core.prompt import Block

SHORTEST_RUN = 8
_WINDOW = 3  # lines that must agree before a run is followed
_CANDIDATES = 4
_NUMBER = re.compile(r" *(\d{1,9})[\t\u2192]")

Reference = tuple[int, int, str, str, str]  # a cut, then its target's tool-use id and SHA-256


@dataclass(slots=True)
class Source:
    """A text that later results may point at, without Read's line numbers."""

    use: str
    sha: str
    label: str
    is_result: bool  # a call's input is never stubbed
    lines: list[str | None]  # None where the text is itself a reference
    first_number: int


def _unnumbered(lines: list[str]) -> tuple[list[str], int, int]:
    """The lines without their numbers, the first number, and how many lines count up from it."""
    start = _NUMBER.match(lines[0])
    if not start:
        return lines, 1, 0
    first, bare = int(start[1]), list[str]()
    for line in lines:
        number = _NUMBER.match(line)
        if not number or int(number[1]) != first + len(bare):
            break
        bare.append(line[number.end() :])
    return bare, first, len(bare)


def _own_lines(call: Block, text: str) -> tuple[list[str], list[str], int, bool]:
    """Lines as shown and as compared. Reminders, and whatever follows a file's text, are left out of the second."""
    shown = text.split("\n")
    if call.tool == "Read":
        bare, first, numbered = _unnumbered(shown)
        if numbered:
            return shown, bare, first, True
    return shown, text.partition("<system-reminder>")[0].split("\n"), 1, False


class Repeats:
    def __init__(self) -> None:
        self._starts: dict[int, list[tuple[Source, int]]] = {}

    def add(self, call: Block, text: str, sha: str, references: list[Reference], *, is_result: bool) -> None:
        """Offer `text` as a target, except for the parts that `references` replace."""
        shown, bare, first, _ = _own_lines(call, text)
        lines: list[str | None] = list(bare)
        for start, end, *_ in references:
            low, high = text.count("\n", 0, start), text.count("\n", 0, end) + 1
            lines[low:high] = [None] * (high - low)
        label = f"{call.tool} {'result' if is_result else 'input'} {call.ref}" + (
            f" ({call.path})" if call.path else ""
        )
        source = Source(call.ref, sha, label, is_result, lines, first)
        windows = zip(lines, lines[1:], lines[2:], strict=False) if len(shown) >= SHORTEST_RUN else [tuple(lines)]
        for index, window in enumerate(windows):
            known = self._starts.setdefault(hash(window), [])
            known[_CANDIDATES - 1 :] = []
            known.insert(0, (source, index))

    def find(self, call: Block, text: str, pruned: Container[str]) -> list[Reference]:
        shown, lines, first, numbered = _own_lines(call, text)
        offsets = [0, *accumulate(len(line) + 1 for line in shown)]
        whole = len(shown) < SHORTEST_RUN
        references: list[Reference] = []
        at = 0
        while at < len(lines):
            length, source, index = self._longest(lines, at, whole, lambda s: not s.is_result or s.use not in pruned)
            if not source or length < (len(shown) if whole else SHORTEST_RUN):
                at += len(lines) if whole else 1
                continue
            skip = 0 if whole else 1  # the run's first line stays, which lets a reader find the place
            low, count = source.first_number + index + skip, length - skip
            subject = f"lines {first + at + skip}-{first + at + length - 1}" if numbered else f"{count} lines"
            note = f"[cachelane: {subject} here are the same as lines {low}-{low + count - 1} of {source.label} above]"
            start, end = offsets[at + skip], offsets[at + length] - 1
            if end - start > 1.5 * len(note):
                references.append((start, end, note, source.use if source.is_result else "", source.sha))
            at += length
        return references

    def _longest(
        self, lines: list[str], at: int, whole: bool, visible: Callable[[Source], bool]
    ) -> tuple[int, Source | None, int]:
        best: tuple[int, Source | None, int] = 0, None, 0
        for source, index in self._starts.get(hash(tuple(lines if whole else lines[at : at + _WINDOW])), ()):
            length, most = 0, min(len(lines) - at, len(source.lines) - index) if visible(source) else 0
            while length < most and lines[at + length] == source.lines[index + length]:
                length += 1
            if length > best[0]:
                best = length, source, index
        return best
