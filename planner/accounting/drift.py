"""Names what changed inside a prefix that was already cached. Appending, rewinding and moving markers are not drift."""

from __future__ import annotations

import re
from typing import NamedTuple

from cachelane.core.prompt import Block, Prompt

_VARYING = {
    "timestamp": re.compile(r"\d{4}-\d\d-\d\d(?:[T ][\d:.]+Z?)?|\b\d\d?:\d\d(?::\d\d)?\b|\b1\d{9}(?:\d{3}|\.\d+)?\b"),
    "random id": re.compile(r"\b[\da-fA-F]{8}(?:-[\da-fA-F]{4,12}){4}\b|(?<![\w/\\])(?=[\w]{0,64}\d)\w{8,64}\b"),
    "working directory": re.compile(r"(?<![\w/\\])(?:[A-Za-z]:|~)?(?:[/\\]+[\w.@+-]+)+"),
}


class Drift(NamedTuple):
    region: str
    kind: str


def _kind(old: Block, new: Block) -> str:
    def is_the_same_without(pattern: re.Pattern[str]) -> bool:
        return pattern.sub("", old.text) == pattern.sub("", new.text)

    if old.text == new.text:
        return ""
    return next((kind for kind, pattern in _VARYING.items() if is_the_same_without(pattern)), "")


def _first_difference(old: list[Block], new: list[Block]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a.digest != b.digest), None)


def _head_drift(old: list[Block], new: list[Block]) -> Drift | None:
    for region in "tools", "system":
        before, after = ([block for block in head if block.role == region] for head in (old, new))
        index = _first_difference(before, after)
        if index is None and len(before) == len(after):
            continue
        if sorted(block.digest for block in before) == sorted(block.digest for block in after):
            return Drift(region, "tool order" if region == "tools" else "other")
        if {block.tool for block in before} != {block.tool for block in after}:
            return Drift(region, "tool added or removed")
        kind = "" if index is None else _kind(before[index], after[index])
        return Drift(region, kind or "other")
    return None


def find(old: Prompt, new: Prompt) -> Drift | None:
    if old.head_key != new.head_key:
        return _head_drift(old.head, new.head) or Drift("settings", "thinking, effort or speed")
    if new.extends(*old.tip) or (index := _first_difference(old.blocks, new.blocks)) is None:
        return None
    kind = _kind(old.blocks[index], new.blocks[index])
    same_ending = index < old.last <= new.last and old.blocks[-1].digest == new.blocks[old.last].digest
    if same_ending or (kind and new.last > old.last):
        return Drift(f"message {new.blocks[index].message}", kind or "other")
    return None
