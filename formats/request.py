"""A Messages request body, parsed without being copied.

A conversation's next request repeats nearly all of its last one, so `parse` compares bytes with the previous request
and reads only what is new.
"""

from __future__ import annotations

import bisect
import json
import math
from dataclasses import dataclass, field
from typing import Any

from cachelane.core import prompt as prompts
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR, Block, GiveWay, History, Prompt, as_blocks, go_on, read_block
from cachelane.formats.spans import Scanner

_ATTRIBUTION = "x-anthropic-billing-header"
_CACHE_KEY_FIELDS = "thinking", "tool_choice", "speed"


class TooMuchToRead(Exception):
    """The body has more new bytes than the caller allowed."""


@dataclass(slots=True)
class Field:
    start: int
    end: int
    value: Any


@dataclass(slots=True)
class Message:
    start: int  # from the start of the `messages` array, so that it holds when the array moves
    end: int
    blocks_end: int
    rewritten: tuple[object, bytes] | None = None  # the last edit of this message, and its result


@dataclass(slots=True)
class Head:
    blocks: list[Block] = field(default_factory=list)
    markers: dict[int, int] = field(default_factory=dict)
    has_hidden_marker: bool = False


@dataclass(slots=True)
class Request:
    body: bytes
    fields: dict[str, Field]
    messages: list[Message]
    head: Head
    message_markers: dict[int, int]
    first_nested_marker: float
    opening_effort: tuple[int, Any] | None = None  # the message before any reply that states an effort, and the level
    prompt: Prompt = field(init=False)

    def get(self, name: str) -> Any:
        return self.fields[name].value if name in self.fields else None

    def option(self, name: str, key: str) -> Any:
        value = self.get(name)
        return value.get(key) if isinstance(value, dict) else None

    @property
    def markers_are_movable(self) -> bool:
        """False when a marker sits where we do not manage one, or the API places the last one itself."""
        hidden = self.head.has_hidden_marker or self.first_nested_marker < math.inf
        return not hidden and not self.get("cache_control")

    @property
    def edits(self) -> list[Any]:
        return list(self.option("context_management", "edits") or [])

    @property
    def edits_its_own_context(self) -> bool:
        return "compaction" in self.fields or any(not edit["type"].startswith("clear_thinking") for edit in self.edits)

    @property
    def can_be_pinged(self) -> bool:
        """Whether the API takes this request with `max_tokens: 0`."""
        return not (
            self.option("thinking", "type") == "enabled"
            or self.option("tool_choice", "type") in ("any", "tool")
            or self.option("output_config", "format")
            or "compaction" in self.fields
        )

    def raw_block(self, index: int) -> dict[str, Any]:
        block, offset = self.prompt.blocks[index], self.fields["messages"].start
        message = self.messages[block.message]
        return as_blocks(json.loads(self.body[offset + message.start : offset + message.end])["content"])[block.slot]


def _ttl(marker: Any) -> int:
    return ONE_HOUR if marker.get("ttl") == "1h" else FIVE_MINUTES


def _read_head(tools: Any, system: Any) -> Head:
    head, marked = Head(), {}
    for role, raws in ("tools", tools or []), ("system", as_blocks(system)):
        for slot, raw in enumerate(raws):
            marker = raw.get("cache_control")
            if raw.get("defer_loading") or (not slot and raw.get("text", "").startswith(_ATTRIBUTION)):
                head.has_hidden_marker |= bool(marker)  # neither is part of the cached prefix
                continue
            block = read_block(role, raw)
            block.slot = slot
            if marker:
                marked[len(head.blocks)] = _ttl(marker)
            prompts.append(head.blocks, block)
    head.markers = {index - len(head.blocks): ttl for index, ttl in marked.items()}
    return head


def _shared_messages(body: bytes, at: int, previous: Request) -> int:
    """How many of the previous request's messages the array at `at` starts with."""
    old, messages = memoryview(previous.body)[previous.fields["messages"].start :], previous.messages

    def differs(index: int, start: int = 0) -> bool:
        return not body.startswith(old[start : messages[index].end], at + start)

    count = max(0, len(messages) - 3)  # the marker has moved on from the last few
    if count and differs(count - 1):
        return bisect.bisect_left(range(count), True, key=differs)
    while count < len(messages) and not differs(count, messages[count - 1].end if count else 0):
        count += 1
    return count


def _has_a_reply(history: History) -> bool:
    return any(block.role == "assistant" for block in history.blocks)


def _read_messages(
    scanner: Scanner, request: Request, previous: Request | None, limit: float, give_way: GiveWay
) -> History:
    origin = scanner.at
    history = History()
    shared = _shared_messages(scanner.data, origin, previous) if previous else 0
    if previous and shared:
        request.messages = previous.messages[:shared]
        count = request.messages[-1].blocks_end
        history = previous.prompt.history.first(count)
        request.message_markers = {index: ttl for index, ttl in previous.message_markers.items() if index < count}
        if previous.first_nested_marker < shared:
            request.first_nested_marker = previous.first_nested_marker
        if previous.opening_effort and previous.opening_effort[0] < shared:
            request.opening_effort = previous.opening_effort
        scanner.at += request.messages[-1].end
    if len(scanner.data) - scanner.at > limit:
        raise TooMuchToRead
    for _ in scanner.items(resumed=shared > 0):
        give_way()
        start, message = scanner.at, scanner.value()
        raws, nested = as_blocks(message["content"]), False
        for slot, raw in enumerate(raws):
            if marker := raw.get("cache_control"):
                request.message_markers[len(history.blocks) + slot] = _ttl(marker)
            inner = raw.get("content")
            nested |= isinstance(inner, list) and any(isinstance(p, dict) and p.get("cache_control") for p in inner)
        if nested:
            request.first_nested_marker = min(request.first_nested_marker, len(request.messages))
        if "output_config" in message and not request.opening_effort and not _has_a_reply(history):
            request.opening_effort = len(request.messages), message["output_config"].get("effort")
        history.add_message(len(request.messages), [read_block(message["role"], raw) for raw in raws])
        request.messages.append(Message(start - origin, scanner.at - origin, len(history.blocks)))
    return history


def _read_field(scanner: Scanner, old: Field | None, previous: Request | None) -> Any:
    if old and previous and isinstance(old.value, list | dict | str):  # these end at their own closing character
        raw = memoryview(previous.body)[old.start : old.end]
        if scanner.data.startswith(raw, scanner.at):
            scanner.at += len(raw)
            return old.value
    return scanner.value()


def parse(body: bytes, previous: Request | None = None, limit: float = math.inf, give_way: GiveWay = go_on) -> Request:
    """Raises ValueError for a body that is not a Messages request, and TooMuchToRead past `limit` new bytes."""
    try:
        return _parse(body, previous, limit, give_way)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a Messages request ({type(error).__name__})") from error


def _parse(body: bytes, previous: Request | None, limit: float, give_way: GiveWay) -> Request:
    request, scanner, history = Request(body, {}, [], Head(), {}, math.inf), Scanner(body), History()
    if not previous and len(body) > limit:
        raise TooMuchToRead
    for name in scanner.keys():  # noqa: SIM118
        if name in request.fields:
            raise ValueError("a field is repeated")
        start, value = scanner.at, None
        if name == "messages":
            history = _read_messages(scanner, request, previous, limit, give_way)
        else:
            value = _read_field(scanner, previous.fields.get(name) if previous else None, previous)
        request.fields[name] = Field(start, scanner.at, value)
    scanner.skip_space()
    if scanner.at < len(body) or not history.blocks:
        raise ValueError("no messages, or text after the end")
    if previous and all(request.get(name) is previous.get(name) for name in ("tools", "system")):
        request.head = previous.head
    else:
        request.head = _read_head(request.get("tools"), request.get("system"))
    # Where each level is stated in a message, Claude Code also moves the top-level one, and keeps the cache.
    effort = request.opening_effort[1] if request.opening_effort else request.option("output_config", "effort")
    settings = [*map(request.get, _CACHE_KEY_FIELDS), effort]
    markers = request.head.markers | request.message_markers
    prompt = Prompt(request.get("model"), prompts.fingerprint(repr(settings)), request.head.blocks, history, markers)
    if (automatic := request.get("cache_control")) and (tail := prompt.markable(prompt.last)) is not None:
        markers[tail] = _ttl(automatic)
    request.prompt = prompt
    return request
