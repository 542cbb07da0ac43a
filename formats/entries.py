"""What a line of rows holds, as the things that can be asked for: prompts, replies, calls, results and files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime
from hashlib import sha256
from typing import Any

from msgspec import Struct

from cachelane.core import words
from cachelane.core.prompt import as_blocks
from cachelane.core.usage import as_object, as_objects
from cachelane.formats import side_files
from cachelane.formats.ancestry import Line
from cachelane.formats.originals import MADE_UP_CALL_PREFIX, SHORT_ID_LENGTH, Call, Part, text_part
from cachelane.formats.rows import REJECTION, USER_SAID, Kind, Piece, Row

USERS_WORDS = Kind.PROMPT, Kind.INTERJECTION, Kind.FEEDBACK
_WRAPPING = re.compile(r"<system-reminder>.{0,20000}?</system-reminder>|</?command-(?:name|args)>", re.DOTALL)
_COMMAND_MESSAGE = re.compile(r"^<command-message>[^<]*</command-message>")


class Entry(Struct, gc=False, eq=False):
    kind: Kind
    turn: int
    row: Row
    piece: Piece
    call: Call | None  # of a call, and of its result
    is_in_view: bool

    @property
    def id(self) -> str:
        if self.call:
            return self.call.id
        return sha256(self.row.origin.encode()).hexdigest()[:SHORT_ID_LENGTH]

    @property
    def short_id(self) -> str:
        return self.id[-SHORT_ID_LENGTH:]

    @property
    def label(self) -> str:
        if self.kind is Kind.FILE:
            return f"{self.kind} {self.attached_path}"
        if not self.call:
            return self.kind
        if self.kind is Kind.FEEDBACK:
            return f"{self.kind} to {self.call.label}"
        return f"{self.kind} of {self.call.label}"

    @property
    def heading(self) -> str:
        try:
            when = words.moment(datetime.fromisoformat(self.row.time).timestamp())
        except (ValueError, OverflowError, OSError):
            when = "time unknown"
        return f"[{self.short_id}] turn {self.turn}, {when}, {self.label}"

    @property
    def attached_path(self) -> str:
        attachment = as_object(self.row.content())
        return str(attachment.get("filename") or attachment.get("path") or "")

    def parts(self) -> list[Part]:
        """The whole of it, as the API's content blocks."""
        content = self.row.content()
        if isinstance(content, dict):
            return _attached(content)
        blocks = as_objects(as_blocks(content))
        if not self.call:
            return [block for block in blocks if block.get("type") in ("text", "image", "document")]
        if self.kind is Kind.CALL:
            given = next((block.get("input") for block in blocks if block.get("id") == self.call.id), None)
            return [text_part("\n".join(f"{name}:\n{value}" for name, value in as_object(given).items()))]
        output = next((block.get("content") for block in blocks if block.get("tool_use_id") == self.call.id), None)
        parts = as_objects(as_blocks(output))
        if self.piece.may_have_side_file:
            return [self._from_side_file(part) for part in parts]
        return parts

    def _from_side_file(self, part: Part) -> Part:
        whole = side_files.read(str(part.get("text")), self.row)
        return part if whole is None else text_part(whole)

    def text(self) -> str:
        """What to search and quote: without the client's own wording."""
        text = "\n".join(_text_of(part) for part in self.parts())
        if self.kind is Kind.FEEDBACK and text.startswith(REJECTION):
            text = "Rejected: " + text.partition(USER_SAID)[2].lstrip()
        if self.kind in USERS_WORDS:
            text = _WRAPPING.sub("", _COMMAND_MESSAGE.sub("", text)).strip()
        return text


def _text_of(part: Part) -> str:
    if part.get("type") == "image":
        return "[image, screenshot]"
    return str(part.get("text", f"[{part.get('type')}]"))


def _base64_part(kind: str, data: Any, media_type: Any) -> Part:
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}


def _attached(attachment: dict[str, Any]) -> list[Part]:
    if "prompt" in attachment:
        return as_objects(as_blocks(attachment["prompt"]))
    content = attachment.get("content")
    if isinstance(content, str):
        return [text_part(content)]
    kind = as_object(content).get("type")
    file = as_object(as_object(content).get("file"))
    if kind == "image":
        return [_base64_part("image", file.get("base64"), file.get("type"))]
    if kind == "pdf":
        return [_base64_part("document", file.get("base64"), "application/pdf")]
    if kind == "notebook":
        return [text_part(str(cell.get("source", ""))) for cell in as_objects(file.get("cells"))]
    first = file.get("startLine")
    lines = str(file.get("content", "")).removesuffix("\n").split("\n")
    numbered = enumerate(lines, first if isinstance(first, int) else 1)
    return [text_part("\n".join(f"{number}\t{line}" for number, line in numbered))]


def of_line(line: Line) -> Iterator[Entry]:
    """Oldest first. A turn starts with each prompt."""
    calls: dict[str, Call] = {}
    answered: set[str] = set()
    turn = 0
    for row in line.rows:
        is_in_view = row.origin in line.in_view
        for piece in row.pieces:
            kind = piece.kind
            call = piece.call
            if call:
                if call.id in calls:  # a forked sub-agent repeats the call that started it
                    continue
                calls[call.id] = call
            elif piece.answers:
                call = calls.get(piece.answers) or Call(piece.answers, "a tool", "", "")
                if call.id in answered:
                    continue
                answered.add(call.id)
                if call.tool == "AskUserQuestion":
                    kind = Kind.FEEDBACK
            elif kind is Kind.PROMPT:
                turn += 1
            if call and call.id.startswith(MADE_UP_CALL_PREFIX):
                continue
            yield Entry(kind=kind, turn=turn, row=row, piece=piece, call=call, is_in_view=is_in_view)
