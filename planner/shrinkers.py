"""Shrinkers that need nothing but the text.

A shrinker returns cuts, not text. Cuts hold only positions and CacheLane's own notes, so they can be stored, and give
the same result in any later release.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable

from cachelane.planner import tuning

Cut = tuple[int, int, str]  # replace text[start:end] with a note

_COLOUR = r"\x1b\[(?:[\d;:]*m|[012]?K|\?25[hl])"
_ERASE = r"\r\x1b\[[02]?K|\x1b\[2K\r"
_HOOK_NOTE = r"\[cachelane: (\d{1,7}) characters of [a-z, ]+ removed\]\s*$"
# Their output may be a file's own text, which an Edit has to quote exactly.
_SHOWS_FILES = r"(?:^|[\s;&|(`/])(?:cat|bat|nl|sed|awk|less|more|e?grep|rg|ag|diff|show|blame|Get-Content|type)(?:\s|$)"
_SHOWS_FILE_ENDS = r"(?:^|[;&(`\n])\s*(?:head|tail|jq|yq)\s"
_FILTER = r"(?<!\|)\|\s*(?:e?grep|rg|sed|awk|cat|head|tail|jq)\s"
_PRINTS_JSON = r"(?:^|[\s;&|(/])(?:curl|gh|aws|az|gcloud|kubectl|docker|podman|terraform|npm|pnpm|pip3?|cargo)\s|--json"


def apply(text: str, cuts: Iterable[Cut]) -> str:
    pieces = []
    at = 0
    for start, end, note in cuts:
        pieces += [text[at:start], note]
        at = end
    return "".join(pieces) + text[at:]


def terminal(text: str) -> list[Cut]:
    """Colour codes, and text that the program erases. A bare carriage return may end a row, so it erases nothing."""
    cuts: list[Cut] = []
    at = 0
    for line in text.split("\n") if "\x1b" in text else ():
        # Any other code may move the cursor, and then what is erased is not certain.
        is_plain = "\x1b" not in re.sub(_COLOUR, "", line)
        erased = max((found.end() for found in re.finditer(_ERASE, line)), default=0) if is_plain else 0
        if erased:
            cuts.append((at, at + erased, ""))
        cuts += [(at + code.start(), at + code.end(), "") for code in re.compile(_COLOUR).finditer(line, erased)]
        at += len(line) + 1
    return cuts


def identical_lines(text: str) -> list[Cut]:
    cuts: list[Cut] = []
    lines = text.split("\n")
    first = 0
    at = 0
    for index in range(1, len(lines) + 1):
        if index == len(lines) or lines[index] != lines[first]:
            width = len(lines[first]) + 1
            repeats = index - first - 1
            if repeats:
                note = f"[cachelane: the line above, {repeats} more times]"
                if repeats * width > tuning.IDENTICAL_OVER_NOTE * len(note):
                    cuts.append((at + width, at + (repeats + 1) * width - 1, note))
            first = index
            at += (repeats + 1) * width
    return cuts


def json_whitespace(text: str) -> list[Cut]:
    """Indentation, when the whole output is one JSON value."""
    if not text.lstrip().startswith(("{", "[")):
        return []
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return []
    # A JSON string holds no raw newline, so this never reaches inside one.
    return [(gap.start(), gap.end(), "") for gap in re.finditer(r"\r?\n[ \t\r\n]*", text.rstrip(" \t\r\n"))]


SHRINKERS: dict[str, tuple[Callable[[str], list[Cut]], str]] = {
    "terminal": (terminal, "colour codes and redraws"),
    "json_whitespace": (json_whitespace, "indentation"),
    "identical_lines": (identical_lines, "repeated lines"),
}


KEEPING_LINES = "terminal", "identical_lines"  # each line that they leave stands as it did


def _may_show_a_file(command: str) -> bool:
    sources = re.sub(_FILTER, " ", command)
    return bool(re.search(_SHOWS_FILES, sources) or re.search(_SHOWS_FILE_ENDS, sources))


def is_worth_a_look(text: str) -> bool:
    return tuning.LEAST_SAVING < len(text) <= tuning.LONGEST_SHRUNK


def shrink(text: str, command: str, enabled: Iterable[str], *, way_back: str = "") -> list[list[Cut]]:
    """Stages of cuts for a command's output, ending with a note. Empty unless the whole is worth it."""
    if not is_worth_a_look(text) or "[cachelane:" in text:  # it could pass for one of our notes
        return []
    stages = []
    removed = []
    current = text
    for name, (shrinker, description) in SHRINKERS.items():
        cuts = shrinker(current) if name in enabled and "[cachelane:" not in current else []
        if cuts and (name != "json_whitespace" or re.search(_PRINTS_JSON, command)):
            stages.append(cuts)
            removed.append(description)
            current = apply(current, cuts)
    if not stages or _may_show_a_file(command):
        return []
    note = f"\n[cachelane: {len(text) - len(current)} characters of {', '.join(removed)} removed{way_back}]"
    if len(text) - len(current) - len(note) < tuning.LEAST_SAVING:
        return []
    return [*stages, [(len(current), len(current), note)]]


def apply_stages(text: str, stages: Iterable[Iterable[Cut]]) -> str:
    for cuts in stages:
        text = apply(text, cuts)
    return text


def removed_by_hook(text: str) -> int:
    """The net characters that the plugin took from this result. Its note is its record."""
    start = text.rfind("\n[cachelane: ")
    note = re.match(_HOOK_NOTE, text[start + 1 :].partition("\n")[0]) if start >= 0 else None
    return max(0, int(note[1]) - len(note[0]) - 1) if note else 0
