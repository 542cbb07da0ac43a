"""Follows a conversation's own line of ancestors through Claude Code's transcripts.

A transcript is a tree, and these are its joints:

- A rewind starts a branch, and leaves the old one in the file.
- A compaction writes a boundary, which names the row before it.
- A prune writes a boundary, and then a copy of each row that it keeps. The user can rewind into those copies.
- A fork is a new file. It repeats the rows since the last boundary, and earlier ones are in its parent's file alone.
- Parallel calls branch too, and all their branches belong.
"""

from __future__ import annotations

import json
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from cachelane.formats.rows import Kind, Outline, Row

_MOST_TRIED = 200


@dataclass
class Line:
    rows: list[Row] = field(default_factory=list)  # oldest first, and each once
    in_view: set[str] = field(default_factory=set)  # the origins of the rows that the client still sends
    is_whole: bool = True


def project_folder(path: str) -> Path:
    """Of a session's transcript, or a sub-agent's."""
    for folder in Path(path).parents:
        if folder.name == "subagents":
            return folder.parent.parent
        if folder.parent.name == "projects":
            break
    return Path(path).parent


def mentions(path: Path, identifier: str) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return text.find(json.dumps(identifier).encode()) >= 0
    except (OSError, ValueError):  # an empty file cannot be mapped
        return False


def _relatives(outline: Outline) -> Iterator[Path]:
    """The files that this one may have been forked from, likeliest first."""
    folder = project_folder(outline.path)
    for session in reversed(outline.earlier_sessions):
        if session.replace("-", "").isalnum():
            yield from folder.parent.glob(f"*/{session}.jsonl")
    others = [path for path in folder.parent.glob("*/*.jsonl") if path.is_file()]
    others.sort(key=lambda path: (path.parent == folder, path.stat().st_mtime), reverse=True)
    yield from others[:_MOST_TRIED]


def _leaf(outline: Outline, call_id: str) -> Row | None:
    """The row that makes this call, else the thread's newest."""
    for row in reversed(outline.rows if call_id else ()):
        if any(piece.call and piece.call.id == call_id for piece in row.pieces):
            return row
    return next((row for row in reversed(outline.rows) if row.is_sidechain == outline.rows[0].is_sidechain), None)


def _before_boundary(boundary: Row, outline: Outline) -> Row | None:
    """After "Summarize from here" the boundary names the last row kept, and the summarised ones follow that."""
    compaction = boundary.compaction
    if not compaction or not compaction.messagesSummarized or not boundary.number:
        return boundary.parent
    following = []
    row: Row | None = outline.rows[boundary.number - 1]
    while row and row is not boundary.parent:
        following.append(row)
        row = row.parent
    if row is not boundary.parent or not following:
        return boundary.parent
    if compaction.preservedMessages and compaction.preservedMessages.anchorUuid != boundary.uuid:
        return following[0]
    return following[-compaction.messagesSummarized :][0]  # any beyond the count were rewound


def _with_parallel_calls(chain: list[Row], outlines: list[Outline]) -> list[Row]:
    members = set(chain)
    joined: dict[Row, list[Row]] = {}
    anchors: dict[Row, Row] = {}
    for outline in outlines:
        for row in outline.rows:
            parent = row.parent
            if row in members or row.is_from_prune or not parent or not (parent in members or parent in anchors):
                continue
            is_same_reply = row.message_id and row.message_id == parent.message_id
            is_result = any(piece.answers for piece in row.pieces)
            is_beside_result = parent in anchors and all(piece.kind is Kind.NOTE for piece in row.pieces)
            if is_same_reply or is_result or is_beside_result:
                anchors[row] = anchors.get(parent, parent)
                joined.setdefault(anchors[row], []).append(row)
    return [member for row in chain for member in (row, *joined.get(row, ()))]


class Ancestry:
    """Keeps the outlines of the files on the last line that it followed."""

    def __init__(self) -> None:
        self._kept: dict[str, Outline] = {}
        self._used: dict[str, Outline] = {}
        self._homes: dict[str, str | None] = {}  # the file that holds each missing parent, if any does

    def follow(self, path: str, call_id: str = "") -> Line:
        self._kept = self._used
        self._used = {}
        self._used[path] = self._outline(path)
        line = Line()
        chain, seen_count = self._walk(_leaf(self._used[path], call_id), line)
        self._kept = {}
        outlines = list(self._used.values())
        line.in_view.update(row.origin for row in _with_parallel_calls(chain[:seen_count], outlines))
        by_origin: dict[str, Row] = {}
        for row in _with_parallel_calls(chain[::-1], outlines):
            by_origin.setdefault(row.origin, row)
        line.rows = list(by_origin.values())
        return line

    def _outline(self, path: str) -> Outline:
        outline = self._used.get(path)
        if not outline:
            outline = self._kept.get(path) or Outline(path)
            outline.refresh()
        return outline

    def _walk(self, row: Row | None, line: Line) -> tuple[list[Row], int | None]:
        """The rows from this one back, and how many of them come before a boundary is met."""
        chain: list[Row] = []
        visited: set[Row] = set()
        seen_count = None
        while row and row not in visited:
            visited.add(row)
            boundary = row.boundary if row.is_from_prune else row
            if not boundary or not boundary.compaction:
                chain.append(row)
                row = self._elsewhere(row, line) if row.missing_parent else row.parent
                continue
            written = self._used[row.path].rows[boundary.number + 1 : row.number + 1]
            # They stand in for their originals if those are gone.
            chain += [copy for copy in reversed(written) if copy.origin != copy.uuid]
            if seen_count is None:
                seen_count = len(chain)
                if preserved := boundary.compaction.preservedMessages:
                    line.in_view.update(preserved.uuids)
            row = self._across(boundary, row, line)
        return chain, seen_count

    def _across(self, boundary: Row, row: Row, line: Line) -> Row | None:
        """Where the line goes on before a boundary. `row` is that boundary, or the last of its copies on the line."""
        if boundary.missing_parent:
            # Only the file that was forked from shows whether later copies were rewound.
            found = self._elsewhere(boundary, line)
            return found and self._used[found.path].by_uuid.get(row.uuid, found)
        outline = self._used[row.path]
        rewound = outline.rows[row.number + 1 : boundary.last_copy + 1]
        if not rewound:
            return _before_boundary(boundary, outline)
        if rewound[0].origin != rewound[0].uuid:
            original = self._original(rewound[0], line)
            return original and original.parent
        kept = outline.rows[boundary.number + 1 : row.number + 1]
        last_kept = next((copy for copy in reversed(kept) if copy.origin != copy.uuid), None)
        return last_kept and self._original(last_kept, line)

    def _original(self, copy: Row, line: Line) -> Row | None:
        outline = self._used[copy.path]
        tried = set()
        while copy.origin not in outline.by_uuid:
            tried.add(outline.path)
            first = outline.rows[0]
            earlier = self._elsewhere(first, line) if first.missing_parent else None
            if not earlier or earlier.path in tried:
                return None
            outline = self._used[earlier.path]
        return outline.by_uuid[copy.origin]

    def _elsewhere(self, first: Row, line: Line) -> Row | None:
        """The parent of a file's first row."""
        wanted = first.missing_parent
        home = self._homes.get(wanted)
        if wanted not in self._homes or (home and not Path(home).is_file()):
            home = self._homes[wanted] = self._find_home(first)
        if home:
            self._used[home] = self._outline(home)
            if found := self._used[home].by_uuid.get(wanted):
                return found
        line.is_whole = False
        return None

    def _find_home(self, first: Row) -> str | None:
        for path in _relatives(self._used[first.path]):
            if str(path) != first.path and mentions(path, first.missing_parent):
                outline = self._outline(str(path))
                if first.missing_parent in outline.by_uuid:  # another fork only mentions it
                    self._used[outline.path] = outline
                    return outline.path
        return None
