"""Reads the output that Claude Code kept in a file, because it was too large for the conversation.

A tool's output can imitate the notice that names such a file. So the notice gives only a session and a name, and the
session must be one whose transcript holds that very result.
"""

from __future__ import annotations

import re
from pathlib import Path

from cachelane.formats import ancestry
from cachelane.formats.rows import SIDE_FILE_NOTICES, Row

LARGEST = 64 << 20  # the client keeps no more
_NAMED = re.compile(r"saved to[^\n]{0,4096}[/\\]([\w-]{1,99})[/\\]tool-results[/\\]([\w-][\w.-]{0,199}(?<!\.))")


def _folders(session: str, row: Row) -> list[Path]:
    project = ancestry.project_folder(row.path)
    if Path(row.path).is_relative_to(project / session) or Path(row.path).stem == session:
        return [project / session]
    transcripts = project.parent.glob(f"*/{session}.jsonl")
    return [path.with_suffix("") for path in transcripts if ancestry.mentions(path, row.origin)]


def read(notice: str, row: Row) -> str | None:
    named = _NAMED.search(notice[:5000]) if notice.startswith(SIDE_FILE_NOTICES) else None
    if not named:
        return None
    for folder in _folders(named[1], row):
        path = folder.parent.resolve() / folder.name / "tool-results" / named[2]
        try:
            if path.is_file() and path.resolve() == path:  # not a link out of the folder
                with path.open("rb") as file:
                    data = file.read(LARGEST)
                return None if b"\0" in data[:1000] else data.decode(errors="replace")
        except OSError:
            continue
    return None
