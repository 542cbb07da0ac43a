"""Reads Claude Code's transcripts, from client 2.0 on, as one step per reply. It never writes them.

Most of a transcript is text that only its size is needed of, so content stays undecoded until somebody asks for it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import IO, Any

import msgspec
from msgspec import Raw, Struct

from cachelane.core.prompt import Block, read_block
from cachelane.core.usage import Billed, as_object, declined_in, read_billed, refusal_of
from cachelane.formats.listings import Listings

LONGEST_LINE = 128 << 20  # no request can be larger
BY_CHOICE, BY_SIZE, UNSAID = "manual", "auto", "unsaid"  # why a compaction was made
BY_PRUNING = "pruning"  # no summary: rows were kept
_IS_SUBSCRIPTION = {"login": True, "key": False, "token": False}
_COUNTS = "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
_COMMAND = re.compile(r"<command-name>/?([^<]{1,200})</command-name>")
_NOTHING = Raw()


class Part(Struct, gc=False):
    """A content block. The length of each `Raw` is its size in bytes."""

    type: str = ""
    id: str = ""
    name: str = ""
    tool_use_id: str = ""
    text: Raw = _NOTHING
    content: Raw = _NOTHING
    input: Raw = _NOTHING
    signature: Raw = _NOTHING
    source: Raw = _NOTHING
    trigger: Raw = _NOTHING

    def decoded(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in self.__struct_fields__)
        return {
            name: json.loads(bytes(value)) if isinstance(value, Raw) else value for name, value in values if len(value)
        }


class _Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: list[Part] | str | None = None
    usage: Raw = _NOTHING
    stop_reason: str | None = None
    stop_details: Any = None
    diagnostics: Any = None


class _Record(Struct, gc=False):
    type: str = ""
    subtype: str | None = None
    timestamp: str | None = None
    uuid: str | None = None
    sessionId: str | None = None
    cwd: str | None = None
    version: str | None = None
    isSidechain: bool | None = None
    agentId: str | None = None
    requestId: str | None = None
    requestedModel: str | None = None
    effort: Any = None
    isCompactSummary: bool | None = None
    copyOf: str | None = None  # the row that this one repeats, after a prune
    message: _Message | None = None
    data: Raw = _NOTHING


class _Progress(Struct, gc=False):
    agentId: str | None = None
    message: _Record | str | None = None


class Step(Struct, gc=False):
    """One request, and its reply as of the last snapshot."""

    message_id: str
    at: float  # when the request was sent
    first: _Record
    agent: str
    compacted: str  # why, if this is the first request after a compaction
    head: str  # changes when the tools or system prompt do
    added: list[Part]  # the content that came before the reply
    reply: list[Part]
    last: _Message
    billed: Billed

    @property
    def model(self) -> str:
        return self.last.model or ""

    @property
    def was_summarised(self) -> bool:
        return self.compacted not in ("", BY_PRUNING)

    @property
    def id(self) -> str:
        """Anthropic's ids are unique. A gateway may give every reply the same one."""
        is_unique = len(self.message_id) >= 20 and self.message_id.startswith("msg_")
        return self.message_id if is_unique else f"{self.message_id} {self.first.requestId or ''} {self.billed.context}"

    @property
    def miss_reason(self) -> str:
        """What the API said of a miss, where the client asked."""
        found = self.last.diagnostics or (self.first.message and self.first.message.diagnostics)
        return str(as_object(as_object(found).get("cache_miss_reason")).get("type") or "") if found else ""


class _Thread:
    def __init__(self) -> None:
        self.step: Step | None = None
        self.added: list[Part] = []
        self.asked_at = self.compacted = ""


_read_record, _read_progress = msgspec.json.Decoder(_Record).decode, msgspec.json.Decoder(_Progress).decode
_read_usage = msgspec.json.Decoder(dict[str, Any]).decode


def open_lines(path: str) -> IO[bytes]:
    if path.endswith(".xz"):
        import lzma

        return lzma.open(path)
    return open(path, "rb", buffering=1 << 20)


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    while line := file.readline(LONGEST_LINE):
        yield line


def agent_type(path: str) -> str:
    """Of the sub-agent whose transcript this is, if Claude Code noted it."""
    try:
        with open(path.removesuffix(".xz").removesuffix(".jsonl") + ".meta.json", "rb") as file:
            return str(json.load(file).get("agentType") or "")[:200].encode(errors="replace").decode()
    except (OSError, ValueError, AttributeError, RecursionError):
        return ""


def read_blocks(role: str, parts: list[Part]) -> list[Block]:
    """The well-formed blocks among `parts`."""
    blocks = []
    for part in parts:
        try:
            blocks.append(read_block(role, part.decoded()))
        except (KeyError, TypeError, AttributeError, RecursionError, ValueError):
            continue
    return blocks


def _parts(content: list[Part] | str | None) -> list[Part]:
    return (
        [Part("text", text=Raw(msgspec.json.encode(content)))]
        if isinstance(content, str) and content
        else content or []
    )


def _leniently(line: bytes) -> _Record:
    """For a byte-order mark, half a surrogate pair, or a kind of record whose fields mean something else."""
    raw = json.loads(line)
    if raw.get("type") not in ("user", "assistant", "progress", "system"):
        return _Record(str(raw.get("type")).encode(errors="replace").decode())
    raw = raw if raw["type"] != "system" else {name: value for name, value in raw.items() if name != "message"}
    return _read_record(json.dumps(raw, ensure_ascii=False).encode(errors="replace"))


class Reader:
    """Counts what it cannot use: `torn` lines that are no record, and `unknown` records that may hold a bill."""

    def __init__(self) -> None:
        self.records = self.torn = self.unknown = 0
        self.subscription: bool | None = None
        self.listings = Listings()
        self._head = ""
        self._threads: dict[str, _Thread] = {}

    def steps(self, lines: Iterable[bytes]) -> Iterator[Step]:
        """A reply that is written again later, as a resume can do, comes again with the same id."""
        for line in lines:
            try:
                try:
                    record = _read_record(line)
                except (msgspec.DecodeError, UnicodeError):
                    record = _leniently(line)
                finished = self._read(record, line, (record.agentId or "sidechain") if record.isSidechain else "")
                self.records += 1
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
                self.torn += bool(line.strip())
                continue
            if finished:
                yield finished
        yield from (thread.step for thread in self._threads.values() if thread.step)

    def _thread(self, agent: str) -> _Thread:
        return self._threads.get(agent) or self._threads.setdefault(agent, _Thread())

    def _read(self, record: _Record, line: bytes, agent: str) -> Step | None:
        kind = record.type
        if record.copyOf:
            self._thread(agent).compacted = BY_PRUNING
            return None
        if kind == "assistant":
            return self._read_reply(record, record.message, agent)  # type: ignore[arg-type]
        if kind == "user":
            thread, content = self._thread(agent), record.message.content  # type: ignore[union-attr]
            thread.added += () if record.isCompactSummary and thread.compacted else _parts(content)
            thread.asked_at = record.timestamp or ""
            if isinstance(content, str) and "<command-name>" in content:
                self.listings.used.update(f"skill {name}" for name in _COMMAND.findall(content))
        elif kind == "progress":
            return (
                self._read_progress(record, line) if b'"agent_progress"' in line or b'"input_tokens"' in line else None
            )
        elif record.subtype == "compact_boundary":
            trigger, thread = as_object(json.loads(line).get("compactMetadata")).get("trigger"), self._thread(agent)
            thread.added, thread.compacted = [], trigger if trigger in (BY_CHOICE, BY_SIZE) else UNSAID
        elif kind == "attachment":
            self.listings.read_attachment(line)
        elif kind == "api-request":
            self._head = str(json.loads(line).get("shapeHash") or "")
        elif kind == "api-request-shape":
            self.listings.read_shape(line)
        elif kind == "api-request-route":
            self.subscription = _IS_SUBSCRIPTION.get(json.loads(line).get("credential", ""))
        else:
            self.unknown += b'"input_tokens"' in line and b'"msg_' in line
        return None

    def _read_progress(self, record: _Record, line: bytes) -> Step | None:
        """Some clients kept a sub-agent's messages only inside its parent's progress records."""
        progress = _read_progress(record.data)
        if not isinstance(inner := progress.message, _Record) or inner.type not in ("user", "assistant"):
            return None
        for name in "timestamp", "sessionId", "cwd", "version", "uuid":
            setattr(inner, name, getattr(inner, name) or getattr(record, name))
        return self._read(inner, line, progress.agentId or "sidechain")

    def _read_reply(self, record: _Record, message: _Message, agent: str) -> Step | None:
        if message.model == "<synthetic>":  # an error that the client wrote as a reply
            return None
        thread, identity, parts = self._thread(agent), message.id or record.uuid or "", _parts(message.content)
        step = finished = thread.step
        if step and (
            step.message_id != identity or record.requestId not in (None, step.first.requestId or record.requestId)
        ):
            step = None
        if step and message.usage == step.last.usage and message.stop_reason != "refusal":
            step.reply += parts
            return None
        billed = self._billed(message, [*step.reply, *parts] if step else parts)
        if thread.compacted and not step and not any(billed.usage) and message.stop_reason != "refusal":
            return None  # a copy, from a client that does not mark them
        if step and (not thread.added or billed.context == step.billed.context or step.id == identity):
            step.reply += parts
            if billed.usage.output >= step.billed.usage.output or message.stop_reason == "refusal":
                step.last, step.billed = message, billed
            return None
        at = datetime.fromisoformat(thread.asked_at or record.timestamp).timestamp()  # type: ignore[arg-type]
        thread.step = Step(
            identity, at, record, agent, thread.compacted, self._head, thread.added, parts, message, billed
        )
        thread.added, thread.asked_at, thread.compacted = [], "", ""
        return finished

    @staticmethod
    def _billed(message: _Message, reply: list[Part]) -> Billed:
        usage = _read_usage(message.usage)
        for name in _COUNTS:
            if type(usage.get(name) or 0) is not int or not message.model:
                raise TypeError("a token count is not a whole number, or the model is missing")
        declined = (
            declined_in([part.decoded() for part in reply if part.type == "fallback"])
            if len(usage.get("iterations") or ()) > 1
            else ()
        )
        return read_billed(usage, refusal_of(message.stop_reason, message.stop_details), declined)
