"""Answers `cachelane_expand` with a tool result as it first was, in MCP's form."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.prompt import WRITING_TOOLS, as_blocks
from cachelane.core.usage import as_object, as_objects
from cachelane.formats.request import Request

SHORT_ID_LENGTH = 6
MADE_UP_CALL_PREFIX = "toolu_cachelane_"  # the call that stands in for the pruned ones
MOST_LISTED = 200
LONGEST_ANSWER = 100_000
LARGEST_COMPARED = 4 << 20
EDITED = (
    "[Edited since: {} has changed after this. What follows is the old text; read the file again before you edit it.]"
)
NOTHING_PRUNED = "Nothing here has been pruned. To find something that was said, pass `search`."
_LONGEST_COMMAND = 1000
_SHORT_INPUT = 60
_NUMBERED_LINE = re.compile(r"^ *([0-9]{1,9})[\t\u2192](.*)$", re.MULTILINE)

Part = dict[str, Any]
Result = dict[str, Any]


class Call(NamedTuple):
    id: str
    tool: str
    path: str
    command: str

    @staticmethod
    def of(call_id: str, tool: str, *, path: str, command: str) -> Call:
        return Call(call_id, tool, path, command.strip()[:_LONGEST_COMMAND])

    @property
    def is_ours(self) -> bool:
        return self.tool.startswith(OWN_TOOL_PREFIXES) or self.id.startswith(MADE_UP_CALL_PREFIX)

    @property
    def label(self) -> str:
        subject = self.path or " ".join(self.command.split())
        return f"{self.tool} {subject[:100]}".rstrip()


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def text_result(text: str, *, is_error: bool = False) -> Result:
    return {"content": [text_part(text)], "isError": is_error}


def mcp_part(part: Part) -> Part:
    source = as_object(part.get("source"))
    if source.get("type") == "base64" and "data" in source and "media_type" in source:
        if part.get("type") == "image":
            return {"type": "image", "data": source["data"], "mimeType": source["media_type"]}
        resource = {"uri": "cachelane:document", "mimeType": source["media_type"], "blob": source["data"]}
        return {"type": "resource", "resource": resource}
    text = part.get("text")
    return text_part(text if isinstance(text, str) else json.dumps(part))


def has_id(identity: str, query: str) -> bool:
    return identity == query or (len(query) >= SHORT_ID_LENGTH and identity.endswith(query))


def find(calls: Sequence[Call], changed: Container[str], query: str) -> int | None:
    """An id, else the newest use of that path or command: pruned before whole, and a file's text before an edit."""
    for number in reversed(range(len(calls))):
        if has_id(calls[number].id, query):
            return number
    ending = "/" + query.replace("\\", "/").removeprefix("./")
    command = query[:_LONGEST_COMMAND]

    def closeness(call: Call) -> int:
        if query == call.path or command == call.command:
            return 2
        if call.path.replace("\\", "/").endswith(ending) or command in call.command:
            return 1
        return 0

    def rank(number: int) -> tuple[int, bool, bool, int]:
        call = calls[number]
        return closeness(call), call.id in changed, call.tool in ("Read", "Write"), number

    return max((number for number, call in enumerate(calls) if closeness(call)), key=rank, default=None)


def with_input(call: Call, given: str, output: list[Part]) -> list[Part]:
    """The input goes first, unless a listing shows all of it."""
    is_long = len(call.command or given) > _SHORT_INPUT
    if call.tool in WRITING_TOOLS or (is_long and call.tool != "Read"):
        return [text_part(given), *output]
    return output


def original(call: Call, content: list[Part], later: Sequence[Call]) -> Result:
    parts = [mcp_part(part) for part in content] or [text_part("This call's result was empty.")]
    if call.path and any(other.path == call.path and other.tool in WRITING_TOOLS for other in later):
        return {"content": [text_part(EDITED.format(call.path)), *parts], "isError": False}
    result = {"content": parts, "isError": False}
    if call.tool == "Read":
        result["read"] = call.path
    return result


def _listing(calls: Sequence[Call]) -> str:
    if not calls:
        return NOTHING_PRUNED
    shown = f"the newest {MOST_LISTED} of {len(calls)}" if len(calls) > MOST_LISTED else "all"
    lines = [f"{call.id[-SHORT_ID_LENGTH:]} {call.label}" for call in calls[-MOST_LISTED:]]
    return "\n".join([f"Pruned or shrunk ({shown}). Pass an id as block_id:", *lines])


def of_request(request: Request, changed: Container[str], query: str) -> Result:
    """From the proxy's copy of the last request. `changed` holds the ids of the uses that it pruned or shrank."""
    blocks = request.prompt.blocks
    uses = {use.id: use for use in request.prompt.uses}
    every_call = [
        Call.of(use.id, use.tool, path=blocks[use.call].path, command=blocks[use.call].command) for use in uses.values()
    ]
    calls = [call for call in every_call if not call.is_ours or call.id in changed]
    if not query:
        listed = [call for call in calls if call.id in changed]
        return text_result(_listing(listed)) | {"changed": [call.id for call in listed]}
    number = find(calls, changed, query)
    if number is None:
        return text_result(f"No tool result here matches {query[:200]!r}.", is_error=True)
    use = uses[calls[number].id]
    output = as_objects(as_blocks(request.raw_block(use.result).get("content")))
    content = with_input(calls[number], blocks[use.call].text, output)
    return original(calls[number], content, later=calls[number + 1 :])


def checked_against_disk(result: Result) -> Result:
    """A command or the user can change a file too, which only the file itself shows."""
    path = result.pop("read", "")
    if not os.path.isfile(path) or os.path.getsize(path) > LARGEST_COMPARED:
        return result
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = file.read().split("\n")
    shown = _NUMBERED_LINE.findall("\n".join(part.get("text", "") for part in result["content"]))
    # A long line is shown cut short.
    if any(
        not 0 < int(number) <= len(lines) or lines[int(number) - 1][:500].rstrip() != text[:500].rstrip()
        for number, text in shown
    ):
        result["content"].insert(0, text_part(EDITED.format(path)))
    return result


def bounded(result: Result, offset: int) -> Result:
    texts = [part["text"] for part in result["content"] if part["type"] == "text"]
    if not offset and sum(map(len, texts)) <= LONGEST_ANSWER:
        return result
    whole = "\n".join(texts)
    end = offset + LONGEST_ANSWER
    page = whole[offset:end] or f"The text ends at {len(whole)}."
    if end < len(whole):
        page += f"\n[{len(whole) - end:,} more characters. Call again with offset={end}.]"
    paged = text_result(page, is_error=result["isError"])
    if not offset:
        paged["content"] += [part for part in result["content"] if part["type"] != "text"]
    return paged
