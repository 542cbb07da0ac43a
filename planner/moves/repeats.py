"""Finds runs of lines that a new result repeats from text that the model can still see."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import accumulate

from cachelane.core.prompt import Block

SHORTEST_RUN = 6
_LINE_BITS = 24
_NUMBERED_LINE = re.compile(r" *(\d{1,9})[\t\u2192]([^\n]*)\n")

Reference = tuple[int, int, str, str, str]  # a cut, then its target's tool-use id and SHA-256


def _windows(lines: Sequence[str | None]) -> list[int]:
    """A hash of the run that starts at each line. A text shorter than a run can only repeat as a whole."""
    if len(lines) < SHORTEST_RUN:
        return [hash(tuple(lines))]
    return list(map(hash, zip(*(lines[offset:] for offset in range(SHORTEST_RUN)), strict=False)))


class Lines:
    """A text as it is compared: without Read's line numbers, or the reminders that follow it."""

    def __init__(self, call: Block, text: str) -> None:
        self.call, self.text = call, text
        self.first, self.numbered = 1, False
        body = text.partition("<system-reminder>")[0]
        self.bare = body.split("\n")[: None if len(body) == len(text) else -1]
        if call.tool == "Read" and (found := _NUMBERED_LINE.findall(content := body.rstrip("\n") + "\n")):
            first, last = int(found[0][0]), int(found[-1][0])
            if last - first + 1 == len(found) == content.count("\n"):
                self.first, self.numbered, self.bare = first, True, [line for _, line in found]
        self.windows = _windows(self.bare)


@dataclass(slots=True)
class Source:
    use: str
    is_result: bool  # a call's input is never stubbed
    sha: str
    label: str
    lines: list[str | None]  # None where the text is itself a reference
    first: int


class Repeats:
    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._starts: dict[int, int] = {}  # a run's hash, to the newest source and line where it starts

    def add(self, text: Lines, sha: str, references: list[Reference], *, is_result: bool) -> None:
        """Offer `text` as a target, except for the parts that `references` replace."""
        lines, call = list[str | None](text.bare), text.call
        for start, end, *_ in references:
            low, high = text.text.count("\n", 0, start), text.text.count("\n", 0, end) + 1
            lines[low:high] = [None] * (high - low)
        place = f" ({call.path})" if call.path else ""
        label = f"{call.tool} {'result' if is_result else 'input'} {call.ref}{place}"
        base = len(self._sources) << _LINE_BITS
        self._sources.append(Source(call.ref, is_result, sha, label, lines, text.first))
        windows = _windows(lines) if references else text.windows
        self._starts.update(zip(windows, range(base, base + len(windows)), strict=True))

    def find(self, text: Lines, pruned: Container[str]) -> list[Reference]:
        matches = [(at, known) for at, known in enumerate(map(self._starts.get, text.windows)) if known is not None]
        offsets = [0, *accumulate([len(line) + 1 for line in text.text.split("\n")])] if matches else []
        lines, shortest, done = text.bare, min(SHORTEST_RUN, len(text.bare)), 0
        references: list[Reference] = []
        for at, known in matches:
            source, index = self._sources[known >> _LINE_BITS], known % (1 << _LINE_BITS)
            if at < done or (source.is_result and source.use in pruned):
                continue
            length, most = 0, min(len(lines) - at, len(source.lines) - index)
            while length < most and lines[at + length] == source.lines[index + length]:
                length += 1
            if length < max(1, shortest):
                continue
            # A partial run keeps its first line, which lets a reader find the place without counting.
            skip = int(length < len(lines) and not (text.numbered and source.label.startswith("Read")))
            low, count, done = source.first + index + skip, length - skip, at + length
            subject = f"lines {text.first + at + skip}-{text.first + done - 1}" if text.numbered else f"{count} lines"
            note = f"[cachelane: {subject} here are the same as lines {low}-{low + count - 1} of {source.label} above]"
            start, end = offsets[at + skip], offsets[done] - 1
            if end - start > 1.5 * len(note):
                references.append((start, end, note, source.use, source.sha))
        return references
