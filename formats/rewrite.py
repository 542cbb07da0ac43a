"""Writes a changed copy of a request. Bytes outside the changed values stay exactly as they came."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from cachelane.core.prompt import ONE_HOUR
from cachelane.formats.request import Request
from cachelane.formats.spans import Scanner

Splice = tuple[int, int, bytes]
Changes = dict[str, Any]  # members to set; None removes one


def dump(value: Any) -> bytes:
    # backslashreplace turns a lone surrogate back into the escape that it came as.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _spliced(data: bytes, splices: list[Splice]) -> bytes:
    view, at = memoryview(data), 0
    pieces: list[bytes | memoryview] = []
    for start, end, replacement in sorted(splices):
        pieces += view[at:start], replacement
        at = end
    pieces.append(view[at:])
    return b"".join(pieces)


def _member_splices(data: bytes, members: Mapping[str, tuple[int, int]], changes: Changes) -> list[Splice]:
    """`members` holds the span of each value of one object, in order. At least one must remain."""
    splices, previous_end = [], data.index(b"{") + 1
    leading = True  # every member so far is being removed
    for name, (start, end) in members.items():
        removed = name in changes and changes[name] is None
        if removed and leading:
            splices.append((previous_end, end := data.index(b",", end) + 1, b""))
        elif removed:
            splices.append((previous_end, end, b""))
        elif name in changes:
            splices.append((start, end, dump(changes[name])))
        leading, previous_end = leading and removed, end
    added = [b"," + dump(k) + b":" + dump(v) for k, v in changes.items() if k not in members and v is not None]
    return [*splices, (previous_end, previous_end, b"".join(added))]


def _members(data: bytes) -> dict[str, tuple[int, int]]:
    scanner, members = Scanner(data), {}
    for name in scanner.keys():  # noqa: SIM118
        start = scanner.at
        scanner.value()
        members[name] = start, scanner.at
    return members


def _changed_object(data: bytes, changes: Changes) -> bytes:
    return _spliced(data, _member_splices(data, _members(data), changes))


def _changed_blocks(data: bytes, changes: Mapping[int, Changes]) -> bytes:
    """`data` is an array of blocks, or the string that stands for one text block."""
    if data.startswith(b'"'):
        data = b'[{"type":"text","text":' + data + b"}]"
    scanner, splices = Scanner(data), []
    for slot, _ in enumerate(scanner.items()):
        start = scanner.at
        scanner.value()
        if slot in changes:
            splices.append((start, scanner.at, _changed_object(data[start : scanner.at], changes[slot])))
    return _spliced(data, splices)


def _message_splice(request: Request, number: int, changes: dict[int, Changes]) -> Splice:
    message, origin = request.messages[number], request.fields["messages"].start
    start, end = origin + message.start, origin + message.end
    known = message.rewritten
    if not known or known[0] != changes:
        data = request.body[start:end]
        first, last = _members(data)["content"]
        known = message.rewritten = changes, data[:first] + _changed_blocks(data[first:last], changes) + data[last:]
    return start, end, known[1]


def _marker(request: Request, index: int, ttl: int | None) -> Changes | None:
    if ttl is None:
        return None
    block, marker = request.prompt.block(index), {"type": "ephemeral"}
    if index < 0 and index in request.prompt.markers:  # keep what else it says, such as its scope
        marker = request.get(block.role)[block.slot]["cache_control"]
    return marker | ({"ttl": "1h"} if ttl == ONE_HOUR else {})


def rewrite(
    request: Request, markers: Mapping[int, int], results: Mapping[int, str], fields: Changes, last: int | None = None
) -> bytes:
    """The request with these markers, result texts and top-level fields, ending with block `last` if given."""
    prompt = request.prompt
    last = prompt.last if last is None else last
    changes: dict[int, Changes] = {index: {"content": text} for index, text in results.items() if index <= last}
    for index in markers.keys() | prompt.markers.keys():
        if index <= last and markers.get(index) != prompt.markers.get(index):
            changes.setdefault(index, {})["cache_control"] = _marker(request, index, markers.get(index))
    if not changes and not fields:
        return request.body
    by_message: dict[int, dict[int, Changes]] = {}
    by_field: dict[str, dict[int, Changes]] = {}
    for index, change in changes.items():
        block = prompt.block(index)
        owner = by_field.setdefault(block.role, {}) if index < 0 else by_message.setdefault(block.message, {})
        owner[block.slot] = change
    members = {name: (field.start, field.end) for name, field in request.fields.items()}
    splices = _member_splices(request.body, members, fields)
    splices += [_message_splice(request, number, slots) for number, slots in by_message.items()]
    for name, slots in by_field.items():
        start, end = members[name]
        splices.append((start, end, _changed_blocks(request.body[start:end], slots)))
    if last < prompt.last:
        origin, kept = request.fields["messages"].start, request.messages[prompt.blocks[last].message]
        splices.append((origin + kept.end, origin + request.messages[-1].end, b""))
    return _spliced(request.body, splices)
