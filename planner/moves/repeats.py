"""Finds runs of lines that a new result repeats from text that the model can still see."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.prompt import Block, GiveWay, Prompt, Use, go_on
from cachelane.planner import shrinkers, tuning
from cachelane.planner.frozen import SHRINK, Decision, Frozen, sha
from cachelane.planner.protection import EXCLUDED, Protection

_LINES_PER_SOURCE = 1 << 24
_WAY_BACK = "; cachelane_expand returns the original"
_WRITTEN = "content:\n"
_NUMBERED_LINE = re.compile(r"^ *([0-9]{1,9})[\t\u2192]([^\n]*)\n", re.MULTILINE)

Reference = tuple[int, int, str, str, str]  # a cut, then its target's tool-use id and SHA-256


def _windows(lines: Sequence[str | None]) -> list[int]:
    """A hash of the run that starts at each line. A text shorter than a run can only repeat as a whole."""
    if len(lines) < tuning.SHORTEST_REPEAT:
        return [hash(tuple(lines))]
    return list(map(hash, zip(*(lines[offset:] for offset in range(tuning.SHORTEST_REPEAT)), strict=False)))


class Lines:
    """A text as it is compared: without Read's line numbers, or the reminders that follow it."""

    def __init__(self, call: Block, text: str) -> None:
        self.call = call
        self.text = text
        body, reminder, _ = text.partition("<system-reminder>")
        self.bare = body.split("\n")
        if reminder:
            self.bare.pop()  # the line that it starts on
        self.first = 1
        self.is_numbered = False
        if call.tool == "Read":
            self._drop_numbers(body.rstrip("\n") + "\n")
        self.windows = _windows(self.bare)

    def _drop_numbers(self, body: str) -> None:
        """Only if every line has one, and they run on."""
        found = _NUMBERED_LINE.findall(body)
        numbers = [int(number) for number, _ in found]
        if numbers and numbers == list(range(numbers[0], numbers[0] + body.count("\n"))):
            self.first = numbers[0]
            self.is_numbered = True
            self.bare = [line for _, line in found]


@dataclass(slots=True)
class Source:
    use: str
    is_result: bool  # a call's input is never stubbed
    sha: str
    label: str
    lines: list[str | None]  # None where the text is itself a reference
    first: int

    def run_length(self, start: int, lines: list[str], at: int) -> int:
        """How many lines from `start` on are the same as `lines` from `at` on."""
        longest = min(len(lines) - at, len(self.lines) - start)
        length = 0
        while length < longest and lines[at + length] == self.lines[start + length]:
            length += 1
        return length


def _note(text: Lines, at: int, source: Source, start: int, count: int) -> str:
    here = text.first + at
    there = source.first + start
    subject = f"lines {here}-{here + count - 1}" if text.is_numbered else f"{count} lines"
    return f"[cachelane: {subject} here are the same as lines {there}-{there + count - 1} of {source.label} above]"


class Repeats:
    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._starts: dict[int, int] = {}  # a run's hash, to the newest source and line where it starts, in one number

    def add(self, text: Lines, digest: str, references: list[Reference], *, is_result: bool) -> None:
        """Offer `text` as a target, except for the parts that `references` replace."""
        call = text.call
        lines = list[str | None](text.bare)
        for start, end, *_ in references:
            low = text.text.count("\n", 0, start)
            high = text.text.count("\n", 0, end) + 1
            lines[low:high] = [None] * (high - low)
        place = f" ({call.path})" if call.path else ""
        label = f"{call.tool} {'result' if is_result else 'input'} {call.ref}{place}"
        base = len(self._sources) * _LINES_PER_SOURCE
        self._sources.append(Source(call.ref, is_result, sha=digest, label=label, lines=lines, first=text.first))
        windows = _windows(lines) if references else text.windows
        self._starts.update(zip(windows, range(base, base + len(windows)), strict=True))

    def find(self, text: Lines, pruned: Container[str]) -> list[Reference]:
        matches = [(at, known) for at, known in enumerate(map(self._starts.get, text.windows)) if known is not None]
        if not matches:
            return []
        offsets = [0, *accumulate([len(line) + 1 for line in text.text.split("\n")])]
        shortest = max(1, min(tuning.SHORTEST_REPEAT, len(text.bare)))
        lines_done = 0
        references: list[Reference] = []
        for at, known in matches:
            number, source_line = divmod(known, _LINES_PER_SOURCE)
            source = self._sources[number]
            if at < lines_done or (source.is_result and source.use in pruned):
                continue
            length = source.run_length(source_line, text.bare, at)
            if length < shortest:
                continue
            lines_done = at + length
            # A partial run keeps its first line, which lets a reader find the place without counting.
            both_are_numbered = text.is_numbered and source.label.startswith("Read")
            kept = 1 if length < len(text.bare) and not both_are_numbered else 0
            note = _note(text, at + kept, source, start=source_line + kept, count=length - kept)
            start = offsets[at + kept]
            end = offsets[lines_done] - 1
            if end - start > tuning.REPEAT_OVER_NOTE * len(note):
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
        self._repeats = Repeats()
        self._uses = 0
        self._tip = (-1, 0)

    def shrink(
        self,
        prompt: Prompt,
        frozen: Frozen,
        fresh: int,
        protection: Protection,
        *,
        enabled: list[str],
        give_way: GiveWay = go_on,
    ) -> Frozen:
        """`frozen`, with a decision for each result from block `fresh` on that is worth shrinking."""
        if not prompt.extends(*self._tip):
            self.restart()
        decisions = {}
        for use in sorted(prompt.uses[self._uses :], key=lambda use: use.result):
            give_way()
            call = prompt.blocks[use.call]
            result = prompt.blocks[use.result]
            if protection.chosen_by_user(call) == EXCLUDED:
                continue
            if use.tool == "Write" and (written := call.text.partition(_WRITTEN)[2]):
                self._repeats.add(Lines(call, written), sha(call.text), [], is_result=False)
            if result.parts != ("text",) or not shrinkers.is_worth_a_look(result.text) or use.id in frozen.pruned:
                continue
            is_open = use.result >= fresh and use.id not in frozen.shrunk and _may_shrink(prompt, use, protection)
            if decision := self._take_in(prompt, use, frozen, enabled if is_open else []):
                decisions[use.id] = decision
        self._uses = len(prompt.uses)
        self._tip = prompt.tip
        return replace(frozen, shrunk=frozen.shrunk | decisions) if decisions else frozen

    def _take_in(self, prompt: Prompt, use: Use, frozen: Frozen, enabled: list[str]) -> Decision | None:
        """Indexes a result as the model will see it, after any of the `enabled` shrinkers."""
        call = prompt.blocks[use.call]
        text = prompt.blocks[use.result].text
        known = frozen.shrunk.get(use.id)
        stages = known.stages if known else []
        references = known.references if known else []
        if enabled and call.command and "<system-reminder>" not in (body := text.partition("\n<system-reminder>")[0]):
            stages = shrinkers.shrink(body, call.command, enabled, way_back=_WAY_BACK)
        lines = Lines(call, shrinkers.apply_stages(text, stages))
        digest = sha(text)
        if "repeats" in enabled and "[cachelane:" not in text:
            references = self._repeats.find(lines, frozen.pruned)
        self._repeats.add(lines, digest, references, is_result=True)
        if enabled and (stages or references):
            return Decision(SHRINK, use.id, source=digest, stages=stages, references=references)
        return None
