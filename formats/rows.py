"""An outline of one transcript file: how its rows link up, what each holds, and where its text lies.

No text is kept, so the outline of a huge file stays small. The client only appends, so the outline only grows.
"""

from __future__ import annotations

import codecs
import json
import re
import zlib
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from cachelane.formats import transcript
from cachelane.formats.originals import Call

REJECTION = "The user doesn't want to proceed with this tool use"
USER_SAID = "the user said:"
SIDE_FILE_NOTICES = "<persisted-output>", "Error: result ("
# The client writes these in the user's name.
_CLIENT_NOTES = (
    "<bash-stdout>",
    "<bash-stderr>",
    "<command-name>",
    "<ide_",
    "<local-command-",
    "<system-reminder>",
    "<task-notification>",
    "[Request interrupted",
)
_HEAD_BYTES = 400
_USUAL_SIDE_FILE_BYTES = 100_000
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOTHING = Raw()


class Kind(StrEnum):
    PROMPT = "prompt"
    INTERJECTION = "prompt in mid-turn"
    FEEDBACK = "user's answer"
    REPLY = "reply"
    CALL = "call"
    RESULT = "result"
    FILE = "attached file"
    SUMMARY = "summary"
    NOTE = "note"


class Piece(Struct, gc=False):
    """A call, a result, or all the rest of a row."""

    kind: Kind
    size: int
    call: Call | None = None
    answers: str = ""  # the id of the call whose result this is
    may_have_side_file: bool = False


class Preserved(Struct):
    anchorUuid: str = ""
    uuids: list[str] = []


class Compaction(Struct):
    messagesSummarized: int = 0
    preservedMessages: Preserved | None = None


class Row(Struct, gc=False, eq=False):
    path: str
    number: int
    uuid: str
    origin: str  # the uuid of the row that this is a copy of, else its own
    time: str
    parent: Row | None = None
    missing_parent: str = ""  # the uuid of a parent that this file lacks
    boundary: Row | None = None  # the latest one before this row in the file
    compaction: Compaction | None = None  # on a boundary
    last_copy: int = -1  # on a boundary: the number of the last row that a prune wrote after it
    is_made_up: bool = False  # by a mod or the client, and not said by anyone
    is_sidechain: bool = False
    message_id: str = ""
    start: int = 0
    length: int = 0
    pieces: tuple[Piece, ...] = ()

    @property
    def is_from_prune(self) -> bool:
        return self.boundary is not None and self.number <= self.boundary.last_copy

    def raw(self) -> bytes:
        """The JSON of the message's content, or of the attachment."""
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.start)
            return file.read(self.length)

    def content(self) -> Any:
        try:
            return json.loads(self.raw().decode(errors="replace"))
        except (ValueError, RecursionError):
            return None


class _Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: Raw = _NOTHING


class _Origin(Struct, gc=False):
    kind: str = "human"


class _Fork(Struct, gc=False):
    sessionId: str = ""


class _Record(Struct, gc=False):
    type: str = ""
    subtype: str | None = None
    uuid: str | None = None
    parentUuid: str | UnsetType | None = UNSET
    logicalParentUuid: str | None = None
    parentLastUuid: str | None = None
    copyOf: str | None = None
    timestamp: str | None = None
    isSidechain: bool | None = None
    isMeta: bool | None = None
    isCompactSummary: bool | None = None
    rowSource: str | None = None
    origin: _Origin | str | None = None
    requestSessionId: str | None = None
    parentSessionId: str | None = None
    forkedFrom: _Fork | None = None
    compactMetadata: Compaction | None = None
    message: _Message | str | None = None
    attachment: Raw = _NOTHING


class _Attachment(Struct, gc=False):
    type: str = ""
    commandMode: str = "prompt"
    origin: _Origin | str | None = None
    isMeta: bool | None = None


class _Arguments(Struct, gc=False):
    file_path: Any = None
    notebook_path: Any = None
    path: Any = None
    command: Any = None


class _Block(Struct, gc=False):
    type: str = ""
    id: str = ""
    name: str = ""
    tool_use_id: str = ""
    is_error: bool | None = None
    text: Raw = _NOTHING
    content: Raw = _NOTHING
    input: Raw = _NOTHING


_read_record = msgspec.json.Decoder(_Record).decode
_read_blocks = msgspec.json.Decoder(list[_Block]).decode
_read_attachment = msgspec.json.Decoder(_Attachment).decode
_read_arguments = msgspec.json.Decoder(_Arguments).decode


def _head(raw: Raw) -> str:
    return bytes(memoryview(raw)[:_HEAD_BYTES]).decode(errors="replace")


def _is_from_user(said: _Record | _Attachment) -> bool:
    has_other_origin = isinstance(said.origin, _Origin) and said.origin.kind != "human"
    return not said.isMeta and not has_other_origin


def _attached(raw: Raw) -> Iterator[Piece]:
    attachment = _read_attachment(raw)
    if attachment.type == "queued_command":
        is_typed = attachment.commandMode == "prompt" and _is_from_user(attachment)
        yield Piece(Kind.INTERJECTION if is_typed else Kind.NOTE, len(raw))
    elif attachment.type in ("file", "directory", "selected_lines_in_ide"):
        yield Piece(Kind.FILE, len(raw))


def _call(block: _Block) -> Piece:
    given = _read_arguments(block.input) if block.input else _Arguments()
    place = given.file_path or given.notebook_path or given.path
    call = Call.of(block.id, block.name, path=str(place or ""), command=str(given.command or ""))
    return Piece(Kind.CALL, len(block.input), call=call)


def _result(block: _Block) -> Piece:
    head = _head(block.content)
    is_rejection = block.is_error and REJECTION in head and USER_SAID in head
    may_have_side_file = any(notice in head for notice in SIDE_FILE_NOTICES)
    return Piece(
        kind=Kind.FEEDBACK if is_rejection else Kind.RESULT,
        size=_USUAL_SIDE_FILE_BYTES if may_have_side_file else len(block.content),
        answers=block.tool_use_id,
        may_have_side_file=may_have_side_file,
    )


def _kind_of_text(record: _Record, blocks: list[_Block]) -> Kind:
    if record.type == "assistant":
        return Kind.REPLY
    if record.isCompactSummary:
        return Kind.SUMMARY
    are_all_notes = all(_head(block.text).removeprefix('"').startswith(_CLIENT_NOTES) for block in blocks)
    if are_all_notes or not _is_from_user(record):
        return Kind.NOTE
    return Kind.PROMPT


def _said(record: _Record, content: Raw) -> Iterator[Piece]:
    is_string = bytes(memoryview(content)[:1]) == b'"'
    blocks = [_Block("text", text=content)] if is_string else _read_blocks(content)
    spoken = []
    has_result = False
    for block in blocks:
        if block.type == "tool_use":
            yield _call(block)
        elif block.type == "tool_result":
            has_result = True
            yield _result(block)
        elif block.type in ("text", "image", "document"):
            spoken.append(block)
    if spoken:
        kind = _kind_of_text(record, spoken)
        if has_result and kind is Kind.PROMPT:
            kind = Kind.INTERJECTION
        yield Piece(kind, sum(len(block.text) for block in spoken))


def _parse(line: bytes) -> tuple[_Record, Raw, tuple[Piece, ...]]:
    record = _read_record(line)
    if record.type == "attachment" and record.attachment:
        return record, record.attachment, tuple(_attached(record.attachment))
    if record.type in ("user", "assistant") and isinstance(record.message, _Message):
        return record, record.message.content, tuple(_said(record, record.message.content))
    return record, _NOTHING, ()


def _mended(line: bytes) -> bytes:
    """Without what msgspec refuses, and with every byte where it was."""
    if line.startswith(codecs.BOM_UTF8):
        line = line.replace(codecs.BOM_UTF8, b"   ", 1)
    valid = line.decode(errors="surrogateescape").encode(errors="replace")
    return _ESCAPED_SURROGATE.sub(rb"\\u00", valid)


def _place_of(content: Raw, line: bytes) -> int:
    """Looking for a long needle is slow, so its head is tried first."""
    start = line.find(memoryview(content)[:24])
    return start if line.startswith(content, start) else line.find(content)


class Outline:
    def __init__(self, path: str) -> None:
        self.path = path
        self._clear()

    def _clear(self) -> None:
        self.rows: list[Row] = []
        self.by_uuid: dict[str, Row] = {}
        self.earlier_sessions: dict[str, None] = {}  # those that its rows say they came from
        self._by_fingerprint: dict[int, Row] = {}
        self._boundary: Row | None = None
        self._inherited = ""
        self._end = 0
        self._last_line = b""

    def refresh(self) -> None:
        with transcript.open_lines(self.path) as file:
            file.seek(self._end - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # the client rewrites a file to take a row out
                self._clear()
                file.seek(0)
            for line in transcript.lines_of(file):
                was_read = self._read(line)
                if not was_read and not line.endswith(b"\n"):  # still being written
                    break
                self._end += len(line)
                self._last_line = line

    def _read(self, line: bytes) -> bool:
        try:
            try:
                record, content, pieces = _parse(line)
            except ValueError:
                line = _mended(line)
                record, content, pieces = _parse(line)
        except (ValueError, RecursionError):
            return False
        if session := record.requestSessionId or record.parentSessionId:
            self.earlier_sessions[session] = None
        elif record.forkedFrom:
            self.earlier_sessions[record.forkedFrom.sessionId] = None
        if record.type == "fork-context-ref":
            self._inherited = record.parentLastUuid or ""
        elif record.uuid or pieces or record.subtype == "compact_boundary":
            self._add(record, line, content, pieces)
        return True

    def _add(self, record: _Record, line: bytes, content: Raw, pieces: tuple[Piece, ...]) -> None:
        uuid = record.uuid or f"{self.path} {len(self.rows)}"
        row = Row(
            path=self.path,
            number=len(self.rows),
            uuid=uuid,
            origin=record.copyOf or uuid,
            time=record.timestamp or "",
            is_made_up=record.rowSource == "hook",
            is_sidechain=bool(record.isSidechain),
            pieces=pieces,
        )
        if isinstance(record.message, _Message):
            row.message_id = record.message.id or ""
            if record.message.model == "<synthetic>":
                row.is_made_up = True
        if record.subtype == "compact_boundary":
            row.compaction = record.compactMetadata or Compaction()
            self._boundary = row
        else:
            row.boundary = self._boundary
        if pieces:
            row.start = self._end + _place_of(content, line)
            row.length = len(content)
            self._recognise_copy(row, content)
        self._link(row, record)
        self._extend_prune(row)
        self.rows.append(row)
        self.by_uuid[uuid] = row

    def _recognise_copy(self, row: Row, content: Raw) -> None:
        """Where the client does not mark a copy, it still keeps the time and the content."""
        first = self._by_fingerprint.setdefault(hash((row.time, row.message_id, zlib.crc32(content))), row)
        if row.time and row.origin == row.uuid and first.boundary is not row.boundary:
            row.origin = first.origin

    def _link(self, row: Row, record: _Record) -> None:
        """A parent always comes earlier in the file, so no walk can go round in a circle."""
        named = record.logicalParentUuid or record.parentUuid
        if named and named in self.by_uuid:
            row.parent = self.by_uuid[named]
        elif not self.rows:
            row.missing_parent = named or self._inherited
        elif named is not None or row.compaction:  # its parent's line is torn, or it has no such field
            earlier = (other for other in reversed(self.rows) if other.is_sidechain == row.is_sidechain)
            row.parent = next(earlier, None)

    def _extend_prune(self, row: Row) -> None:
        if not row.boundary:
            return
        follows_directly = row.number == max(row.boundary.number, row.boundary.last_copy) + 1
        if row.origin != row.uuid or (row.is_made_up and follows_directly):
            row.boundary.last_copy = row.number
