"""What a session or a turn was about, in the user's words. They are read from the transcript, and never stored."""

from __future__ import annotations

import json
import os
import re

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import IO, Any

LONGEST = 48  # characters
_TAIL_BYTES = 128 << 10  # the client repeats a session's title near the end of its transcript
_HEAD_BYTES = 4 << 20
_LONGEST_LINE = 32 << 20
_TITLE_FIELDS = {"custom-title": "customTitle", "ai-title": "aiTitle", "summary": "summary"}  # the best first
_MAY_BE_A_TITLE = re.compile(rb'"type": ?"(?:custom-title|ai-title|summary)"')
_COMMAND = re.compile(r"<command-name>([^<]*)</command-name>(?:.*?<command-args>(.*?)</command-args>)?", re.DOTALL)
_NOT_TYPED = re.compile(r"\s*(?:<[a-z]+[-_][\w-]+>|\[Request interrupted|Caveat: )")
_NO_TITLE_COMMANDS = "/clear", "/model", "/effort", "/login", "/resume"


def _open(path: str) -> IO[bytes]:
    if path.endswith(".xz"):
        import lzma

        return lzma.open(path)
    return open(path, "rb")


def _lines(file: IO[bytes], most: float) -> Iterator[bytes]:
    while most > 0 and (line := file.readline(_LONGEST_LINE)):
        most -= len(line)
        yield line


def _records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict):
            yield record


def _short(text: str) -> str:
    line = " ".join(text[:1000].split())
    return line if len(line) <= LONGEST else line[: LONGEST - 1].rstrip() + "\u2026"


def _may_be_a_prompt(line: bytes) -> bool:
    return b'"user"' in line and b'"tool_use_id"' not in line


def _typed(record: dict[str, Any]) -> str:
    """What the user typed, if this record is a prompt of the main thread."""
    message = record.get("message")
    is_the_clients = any(record.get(name) for name in ("isMeta", "isSidechain", "isCompactSummary", "copyOf"))
    if record.get("type") != "user" or is_the_clients or not isinstance(message, dict):
        return ""
    content = message.get("content")
    blocks = content if isinstance(content, list) else [{"text": content}]
    for text in (block.get("text") for block in blocks if isinstance(block, dict)):
        if not isinstance(text, str) or not text.strip():
            continue
        if command := _COMMAND.search(text, 0, 2000):
            return "" if command[1] in _NO_TITLE_COMMANDS else f"{command[1]} {command[2] or ''}"
        if not _NOT_TYPED.match(text):
            return text
    return ""


def _title_among(lines: Iterable[bytes]) -> str:
    records = list(_records(line for line in lines if _MAY_BE_A_TITLE.search(line, 0, 200)))
    for kind, field in _TITLE_FIELDS.items():
        for record in reversed(records):
            if record.get("type") == kind and isinstance(record.get(field), str):
                return str(record[field])
    return ""


def _unreadable() -> tuple[type[Exception], ...]:
    import lzma

    return OSError, EOFError, lzma.LZMAError


def of_session(path: str | None) -> str:
    """The name that the user or Claude Code gave it, or else its first prompt. Empty if the transcript is gone."""
    if not path or not os.path.isfile(path):
        return ""
    try:
        with _open(path) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            title = _title_among(file.read().splitlines())
            file.seek(0)
            title = title or _title_among(_lines(file, _TAIL_BYTES))
            file.seek(0)
            prompts = map(_typed, _records(filter(_may_be_a_prompt, _lines(file, _HEAD_BYTES))))
            return _short(title or next(filter(None, prompts), ""))
    except _unreadable():
        return ""


def of_turns(path: str | None, times: list[float]) -> list[str]:
    """For each time, the prompt that the model was working on."""
    from datetime import datetime

    if not path or not times or not os.path.isfile(path):
        return [""] * len(times)
    prompts = []
    try:
        with _open(path) as file:
            for record in _records(filter(_may_be_a_prompt, _lines(file, float("inf")))):
                if text := _typed(record):
                    try:
                        prompts.append((datetime.fromisoformat(record["timestamp"]).timestamp(), _short(text)))
                    except (KeyError, TypeError, ValueError, OverflowError):
                        continue
    except _unreadable():
        return [""] * len(times)
    from bisect import bisect_right

    prompts = [(float("-inf"), ""), *sorted(prompts)]
    return [prompts[bisect_right(prompts, at + 0.5, key=lambda prompt: prompt[0]) - 1][1] for at in times]
