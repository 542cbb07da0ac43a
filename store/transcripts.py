"""Finds Claude Code's transcripts on the disk. Quick commands import this module."""

from __future__ import annotations

import os

from cachelane.core import CacheLaneError
from cachelane.store import paths

SUFFIXES = ".jsonl", ".jsonl.xz"
Found = dict[str, tuple[int, int]]  # each file's size, and when it last changed, in nanoseconds


def stem(path: str) -> str:
    return path.removesuffix(".xz").removesuffix(".jsonl")


def _add_file(found: Found, path: str) -> None:
    status = os.stat(path)
    found[path] = status.st_size, status.st_mtime_ns


def _add_folder(found: Found, folder: str) -> None:
    """Also behind links, which may lead in a circle."""
    seen = set()
    folders = [os.path.realpath(folder)]
    while folders:
        place = folders.pop()
        if place in seen:
            continue
        seen.add(place)
        try:
            entries = list(os.scandir(place))
        except OSError:
            continue
        for entry in entries:
            try:
                if entry.is_dir():
                    folders.append(_behind(entry))
                elif entry.name.endswith(SUFFIXES) and entry.is_file():
                    _add_file(found, _behind(entry))
            except OSError:  # it has just been cleaned up
                continue


def _behind(entry: os.DirEntry[str]) -> str:
    return os.path.realpath(entry.path) if entry.is_symlink() else entry.path


def with_sub_agents(path: str) -> list[str]:
    found: Found = {}
    _add_folder(found, os.path.join(stem(path), "subagents"))
    return [path, *sorted(found)]


def family(path: str) -> str:
    """The same for a session's own transcript and for its sub-agents'."""
    return stem(path).partition(f"{os.sep}subagents{os.sep}")[0]


def stamped(places: list[str]) -> Found:
    """By default, all of this user's."""
    found: Found = {}
    for place in places or [paths.claude("projects")]:
        if os.path.isdir(place):
            _add_folder(found, place)
        elif os.path.isfile(place):
            _add_file(found, os.path.realpath(place))
            _add_folder(found, os.path.join(stem(place), "subagents"))
        elif places:
            raise CacheLaneError(f"{place}: no such file or folder")
    return found


def find(places: list[str]) -> list[str]:
    return sorted(stamped(places))
