"""Reads Claude Code's transcripts, from client 2.0 on, as one step per reply. It never writes them.

Most of a transcript is text that only its size is needed of, so content stays undecoded until somebody asks for it.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import IO, Annotated, Any, Literal

import msgspec
from msgspec import Raw, Struct

from cachelane.core.prompt import Block, read_block
from cachelane.core.usage import MOST_TOKENS, Billed, Usage, as_object, declined_in, read_billed, refusal_of
from cachelane.formats import uses
from cachelane.formats.listings import AGENT, SKILL, Listings

LONGEST_LINE = 128 << 20  # no request can be larger
BY_CHOICE, BY_SIZE, UNSAID = "manual", "auto", "unsaid"  # why a compaction was made
BY_PRUNING = "pruning"  # no summary: rows were kept
_IS_SUBSCRIPTION = {"login": True, "key": False, "token": False}
_COUNTS = "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
_NOTHING = Raw()
_YEAR_3000 = 3.25e10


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
    attributionSkill: Any = None
    attributionAgent: Any = None
    isCompactSummary: bool | None = None
    copyOf: str | None = None  # the row that this one repeats, after a prune
    message: _Message | None = None
    data: Raw = _NOTHING


_Count = Annotated[int, msgspec.Meta(ge=0, lt=MOST_TOKENS)]


class _Tiers(Struct, gc=False):
    ephemeral_5m_input_tokens: _Count = 0
    ephemeral_1h_input_tokens: _Count = 0


class _ServerTools(Struct, gc=False):
    web_search_requests: _Count = 0


class _Attempt(Struct, gc=False):
    type: Literal["message"]


class _UsualUsage(Struct, gc=False):
    """The form that nearly every reply's usage has. It is read four times as fast as a form that is not known."""

    cache_creation: _Tiers
    input_tokens: _Count = 0
    cache_read_input_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    output_tokens: _Count = 0
    speed: str | None = None
    inference_geo: str | None = None
    server_tool_use: _ServerTools | None = None
    iterations: Annotated[list[_Attempt], msgspec.Meta(max_length=1)] | None = None

    def billed(self) -> Billed:
        long = self.cache_creation.ephemeral_1h_input_tokens
        short = max(self.cache_creation.ephemeral_5m_input_tokens, self.cache_creation_input_tokens - long)
        counts = self.input_tokens, self.cache_read_input_tokens, short, long, self.output_tokens
        searches = self.server_tool_use.web_search_requests if self.server_tool_use else 0
        usage = Usage._make((*counts, self.speed == "fast", self.inference_geo == "us", searches))
        return Billed(usage, self.input_tokens + self.cache_read_input_tokens + short + long)


class _Progress(Struct, gc=False):
    agentId: str | None = None
    message: _Record | str | None = None


def _looks_unique(message_id: str) -> bool:
    return len(message_id) >= 20 and message_id.startswith("msg_")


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
    shares_its_id: bool = False

    @property
    def model(self) -> str:
        return self.last.model or ""

    @property
    def was_summarised(self) -> bool:
        return self.compacted not in ("", BY_PRUNING)

    @property
    def id(self) -> str:
        """Anthropic's ids are unique. A gateway may give every reply the same one."""
        if _looks_unique(self.message_id) and not self.shares_its_id:
            return self.message_id
        first = self.first
        row = first.uuid or f"{first.sessionId}@{first.timestamp}"
        return f"{self.message_id} {first.requestId or ''} {self.billed.context} {row}"

    @property
    def miss_reason(self) -> str:
        """What the API said of a miss, where the client asked."""
        found = self.last.diagnostics or (self.first.message and self.first.message.diagnostics)
        return str(as_object(as_object(found).get("cache_miss_reason")).get("type") or "") if found else ""


class _Thread:
    def __init__(self) -> None:
        self.step: Step | None = None
        self.added: list[Part] = []
        self.asked_at = ""
        self.compacted = ""


_read_record = msgspec.json.Decoder(_Record).decode
_read_progress = msgspec.json.Decoder(_Progress).decode
_read_usual_usage = msgspec.json.Decoder(_UsualUsage).decode
_read_usage = msgspec.json.Decoder(dict[str, Any]).decode


def open_lines(path: str) -> IO[bytes]:
    if path.endswith(".xz"):
        import lzma

        return lzma.open(path)
    return open(path, "rb", buffering=1 << 18)


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.readline, LONGEST_LINE), b"")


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
    if type(content) is list:
        return content
    return [Part("text", text=Raw(msgspec.json.encode(content)))] if content else []


def _leniently(line: bytes) -> _Record:
    """For a byte-order mark, half a surrogate pair, or a kind of record whose fields mean something else."""
    raw = json.loads(line)
    if raw.get("type") not in ("user", "assistant", "progress", "system"):
        return _Record(str(raw.get("type")).encode(errors="replace").decode())
    raw = raw if raw["type"] != "system" else {name: value for name, value in raw.items() if name != "message"}
    return _read_record(json.dumps(raw, ensure_ascii=False).encode(errors="replace"))


class Reader:
    """Counts what it cannot use: `torn` lines that are no record, and `unknown` records that may hold a bill."""

    def __init__(self, *, reads_listings: bool = True) -> None:
        self.records = 0
        self.torn = 0
        self.unknown = 0
        self.ids_repeat = False  # although they look like Anthropic's
        self.last_step_line = b""  # with which the latest reply begins
        self.last_step_offset = 0
        self._offset = 0
        self._reads_listings = reads_listings
        self.subscription: bool | None = None
        self.listings = Listings()
        self.uses = uses.Uses()
        self._head = ""
        self._threads = defaultdict[str, _Thread](_Thread)

    def steps(self, lines: Iterable[bytes]) -> Iterator[Step]:
        """A reply that is written again later, as a resume can do, comes again with the same id."""
        for line in lines:
            self._offset += len(line)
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

    def _read(self, record: _Record, line: bytes, agent: str) -> Step | None:
        kind = record.type
        if self._reads_listings:
            self._read_uses(record, line)
        if record.copyOf:
            self._threads[agent].compacted = BY_PRUNING
            return None
        if kind == "assistant":
            return self._read_reply(record, record.message, agent, line)  # type: ignore[arg-type]
        if kind == "user":
            thread = self._threads[agent]
            content = record.message.content  # type: ignore[union-attr]
            if not (record.isCompactSummary and thread.compacted):
                thread.added += _parts(content)
            thread.asked_at = record.timestamp or ""
        elif kind == "progress":
            return (
                self._read_progress(record, line) if b'"agent_progress"' in line or b'"input_tokens"' in line else None
            )
        elif record.subtype == "compact_boundary":
            trigger = as_object(json.loads(line).get("compactMetadata")).get("trigger")
            thread = self._threads[agent]
            thread.added = []
            thread.compacted = trigger if trigger in (BY_CHOICE, BY_SIZE) else UNSAID
        elif kind == "attachment":
            if self._reads_listings:
                self.listings.read_attachment(line)
        elif kind == "api-request":
            self._head = str(json.loads(line).get("shapeHash") or "")
        elif kind == "api-request-shape":
            if self._reads_listings:
                self.listings.read_shape(line)
        elif kind == "api-request-route":
            self.subscription = _IS_SUBSCRIPTION.get(json.loads(line).get("credential", ""))
        else:
            self.unknown += b'"input_tokens"' in line and b'"msg_' in line
        return None

    def _read_uses(self, record: _Record, line: bytes) -> None:
        if record.message:
            self.uses.read_parts(_parts(record.message.content), is_reply=record.type == "assistant")
            self.uses.note(SKILL, record.attributionSkill)
            self.uses.note(AGENT, record.attributionAgent)
        else:
            self.uses.read_record(record.type, line)

    def _read_progress(self, record: _Record, line: bytes) -> Step | None:
        """Some clients kept a sub-agent's messages only inside its parent's progress records."""
        progress = _read_progress(record.data)
        if not isinstance(inner := progress.message, _Record) or inner.type not in ("user", "assistant"):
            return None
        for name in "timestamp", "sessionId", "cwd", "version", "uuid":
            setattr(inner, name, getattr(inner, name) or getattr(record, name))
        return self._read(inner, line, progress.agentId or "sidechain")

    def _is_a_new_reply(self, thread: _Thread, step: Step, record: _Record, message: _Message) -> bool:
        """Given that it has the last one's id. Only the results of its own calls can come between a reply's lines."""
        if record.requestId and step.first.requestId:
            return record.requestId != step.first.requestId
        if not thread.added:
            return False
        has_other_size = read_billed(_read_usage(message.usage)).context != step.billed.context
        if _looks_unique(step.message_id) and not self.ids_repeat:
            self.ids_repeat = has_other_size and step.last.stop_reason is not None
            return self.ids_repeat
        only_calls = all(part.type == "tool_use" for part in _parts(message.content))
        return has_other_size or not only_calls or not all(part.tool_use_id for part in thread.added)

    def _read_reply(self, record: _Record, message: _Message, agent: str, line: bytes) -> Step | None:
        if message.model == "<synthetic>":  # an error that the client wrote as a reply
            return None
        thread = self._threads[agent]
        identity = message.id or record.uuid or ""
        parts = _parts(message.content)
        step = thread.step
        is_refusal = message.stop_reason == "refusal"
        if step and step.message_id == identity and not self._is_a_new_reply(thread, step, record, message):
            if is_refusal or message.usage != step.last.usage:
                billed = self._billed(message, [*step.reply, *parts])
                if is_refusal or billed.usage.output >= step.billed.usage.output:
                    step.last = message
                    step.billed = billed
            step.reply += parts
            return None
        billed = self._billed(message, parts)
        if thread.compacted and not any(billed.usage) and not is_refusal:
            return None  # a copy, from a client that does not mark them
        at = datetime.fromisoformat(thread.asked_at or record.timestamp).timestamp()  # type: ignore[arg-type]
        if not 0 <= at < _YEAR_3000:
            raise ValueError("no such time")
        thread.step = Step(
            message_id=identity,
            at=at,
            first=record,
            agent=agent,
            compacted=thread.compacted,
            head=self._head,
            added=thread.added,
            reply=parts,
            last=message,
            billed=billed,
            shares_its_id=self.ids_repeat,
        )
        thread.added = []
        thread.asked_at = ""
        thread.compacted = ""
        self.last_step_line = line
        self.last_step_offset = self._offset - len(line)
        return step

    @staticmethod
    def _billed(message: _Message, reply: list[Part]) -> Billed:
        if message.model and message.stop_reason != "refusal":
            try:
                return _read_usual_usage(message.usage).billed()
            except msgspec.ValidationError:
                pass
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
