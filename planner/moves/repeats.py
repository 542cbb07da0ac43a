"""Finds runs of lines that a new result repeats from text that the model can still see."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.prompt import Block, Prompt, Use
from cachelane.planner import shrinkers
from cachelane.planner.frozen import SHRINK, Decision, Frozen, sha
from cachelane.planner.protection import EXCLUDED, Protection

SHORTEST_RUN = 6
_LINE_BITS = 24
_WAY_BACK = "; cachelane_expand returns the original"
_WRITTEN = "content:\n"
_NUMBERED_LINE = re.compile(r"^ *([0-9]{1,9})[\t\u2192]([^\n]*)\n", re.MULTILINE)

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
            first, is_whole = int(found[0][0]), len(found) == content.count("\n")
            if is_whole and [int(number) for number, _ in found] == list(range(first, first + len(found))):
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

    def add(self, text: Lines, digest: str, references: list[Reference], *, is_result: bool) -> None:
        """Offer `text` as a target, except for the parts that `references` replace."""
        lines, call = list[str | None](text.bare), text.call
        for start, end, *_ in references:
            low, high = text.text.count("\n", 0, start), text.text.count("\n", 0, end) + 1
            lines[low:high] = [None] * (high - low)
        place = f" ({call.path})" if call.path else ""
        label = f"{call.tool} {'result' if is_result else 'input'} {call.ref}{place}"
        base = len(self._sources) << _LINE_BITS
        self._sources.append(Source(call.ref, is_result, digest, label, lines, text.first))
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


def _may_shrink(prompt: Prompt, use: Use, protection: Protection) -> bool:
    exempt = use.tool.startswith(OWN_TOOL_PREFIXES) or protection.lasting_reason(use, singly=True)
    return not exempt and not shrinkers.removed_by_hook(prompt.blocks[use.result].text)


class Shrinker:
    """Keeps the index of visible text that references may point at."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._repeats, self._uses, self._tip = Repeats(), 0, (-1, 0)

    def shrink(self, prompt: Prompt, frozen: Frozen, fresh: int, protection: Protection, enabled: list[str]) -> Frozen:
        """`frozen`, with a decision for each result from block `fresh` on that is worth shrinking."""
        if not prompt.extends(*self._tip):
            self.restart()
        decisions = {}
        for use in sorted(prompt.uses[self._uses :], key=lambda use: use.result):
            call, result = prompt.blocks[use.call], prompt.blocks[use.result]
            if protection.chosen_by_user(call) == EXCLUDED:
                continue
            if use.tool == "Write" and (written := call.text.partition(_WRITTEN)[2]):
                self._repeats.add(Lines(call, written), sha(call.text), [], is_result=False)
            if result.parts == ("text",) and shrinkers.LEAST_SAVING < len(result.text) <= shrinkers.LONGEST_TEXT:
                is_open = use.result >= fresh and use.id not in frozen.shrunk and _may_shrink(prompt, use, protection)
                if use.id not in frozen.pruned and (decision := self._take_in(prompt, use, frozen, enabled * is_open)):
                    decisions[use.id] = decision
        self._uses, self._tip = len(prompt.uses), prompt.tip
        return replace(frozen, shrunk=frozen.shrunk | decisions) if decisions else frozen

    def _take_in(self, prompt: Prompt, use: Use, frozen: Frozen, enabled: list[str]) -> Decision | None:
        """Indexes a result as the model will see it, after any of the `enabled` shrinkers."""
        call, text, known = prompt.blocks[use.call], prompt.blocks[use.result].text, frozen.shrunk.get(use.id)
        stages, references = (known.stages, known.references) if known else ([], [])
        if enabled and call.command and "<system-reminder>" not in (body := text.partition("\n<system-reminder>")[0]):
            stages = shrinkers.shrink(body, call.command, enabled, way_back=_WAY_BACK)
        lines, digest = Lines(call, shrinkers.apply_stages(text, stages)), sha(text)
        if "repeats" in enabled and "[cachelane:" not in text:
            references = self._repeats.find(lines, frozen.pruned)
        self._repeats.add(lines, digest, references, is_result=True)
        return Decision(SHRINK, use.id, digest, stages, references) if enabled and (stages or references) else None
