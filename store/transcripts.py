"""Finds Claude Code's transcripts on the disk. Quick commands import this module."""

from __future__ import annotations

import os

from cachelane.core import CacheLaneError
from cachelane.store import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

SUFFIXES = ".jsonl", ".jsonl.xz"


def stem(path: str) -> str:
    return path.removesuffix(".xz").removesuffix(".jsonl")


def _under(folder: str) -> Iterator[str]:
    """Also behind links, which may lead in a circle."""
    seen = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        for name in sorted(names):
            if name.endswith(SUFFIXES) and os.path.isfile(path := os.path.join(real, name)):
                yield os.path.realpath(path) if os.path.islink(path) else path


def with_sub_agents(path: str) -> list[str]:
    return [path, *_under(os.path.join(stem(path), "subagents"))]


def family(path: str) -> str:
    """The same for a session's own transcript and for its sub-agents'."""
    return stem(path).partition(f"{os.sep}subagents{os.sep}")[0]


def find(places: list[str]) -> list[str]:
    """By default, all of this user's."""
    found: set[str] = set()
    for place in places or [paths.claude("projects")]:
        if os.path.isdir(place):
            found.update(_under(place))
        elif os.path.isfile(place):
            found.update(map(os.path.realpath, with_sub_agents(place)))
        elif places:
            raise CacheLaneError(f"{place}: no such file or folder")
    return sorted(found)
