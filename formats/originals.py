"""Answers `cachelane_expand` with a tool result as it first was, in MCP's form."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.prompt import WRITING_TOOLS, as_blocks
from cachelane.formats.request import Request

MOST_LISTED, LONGEST_ANSWER, LARGEST_COMPARED = 200, 100_000, 4 << 20
EDITED = (
    "[Edited since: {} has changed after this. What follows is the old text; read the file again before you edit it.]"
)
Result = dict[str, Any]
_NUMBERED_LINE = re.compile(r"^ *([0-9]{1,9})[\t\u2192](.*)$", re.MULTILINE)


class Call(NamedTuple):
    id: str
    tool: str
    path: str
    command: str


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def text_result(text: str, *, is_error: bool = False) -> Result:
    return {"content": [text_part(text)], "isError": is_error}


def mcp_part(part: dict[str, Any]) -> dict[str, Any]:
    source = part.get("source") or {}
    if part["type"] == "image" and source.get("type") == "base64":
        return {"type": "image", "data": source["data"], "mimeType": source["media_type"]}
    if part["type"] == "document" and source.get("type") == "base64":
        resource = {"uri": "cachelane:document", "mimeType": source["media_type"], "blob": source["data"]}
        return {"type": "resource", "resource": resource}
    return text_part(part["text"] if part["type"] == "text" else json.dumps(part))


def _find(calls: Sequence[Call], changed: Container[str], query: str) -> int | None:
    """An id, else the newest use of that path or command: pruned before whole, and a file's text before an edit."""

    def rank(number: int) -> tuple[int, bool, bool, int]:
        call = calls[number]
        if query in (call.id, call.path, call.command.strip()):
            closeness = 2
        else:
            ends_path = call.path.replace("\\", "/").endswith("/" + query.replace("\\", "/").removeprefix("./"))
            closeness = int(ends_path or query in call.command)
        return closeness, call.id in changed, call.tool in ("Read", "Write"), number

    best = max(range(len(calls)), key=rank, default=None)
    return best if best is not None and rank(best)[0] else None


def expand(
    calls: Sequence[Call], content_of: Callable[[Call], list[dict[str, Any]]], changed: Container[str], query: str
) -> Result:
    """`changed` holds the ids of the uses that were pruned or shrunk."""
    calls = [call for call in calls if not call.tool.startswith(OWN_TOOL_PREFIXES) or call.id in changed]
    if query and (number := _find(calls, changed, query)) is not None:
        call, content = calls[number], list(map(mcp_part, content_of(calls[number])))
        if call.path and any(later.path == call.path and later.tool in WRITING_TOOLS for later in calls[number + 1 :]):
            return {"content": [text_part(EDITED.format(call.path)), *content], "isError": False}
        return {"content": content, "isError": False} | ({"read": call.path} if call.tool == "Read" else {})
    lines = [
        f"{c.id}  {c.tool}  {c.path or ' '.join(c.command.split())[:100]}".rstrip() for c in calls if c.id in changed
    ]
    listing = "No result here has been pruned. To find something from before a summary, pass `search`."
    if lines:
        shown = f"the newest {MOST_LISTED} of {len(lines)}" if len(lines) > MOST_LISTED else "all"
        listing = "\n".join([f"Pruned or shrunk ({shown}). Pass an id as block_id:", *lines[-MOST_LISTED:]])
    return text_result(f"No tool result here matches {query!r}.\n{listing}" if query else listing, is_error=bool(query))


def of_request(request: Request, changed: Container[str], query: str) -> Result:
    blocks, uses = request.prompt.blocks, {use.id: use for use in request.prompt.uses}

    def content_of(call: Call) -> list[dict[str, Any]]:
        given = [text_part(blocks[uses[call.id].call].text)] * (call.tool in WRITING_TOOLS)
        return given + as_blocks(request.raw_block(uses[call.id].result).get("content"))

    calls = [Call(use.id, use.tool, blocks[use.call].path, blocks[use.call].command) for use in uses.values()]
    return expand(calls, content_of, changed, query)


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
    whole, end = "\n".join(texts), offset + LONGEST_ANSWER
    more = f"\n[{len(whole) - end:,} more characters. Call again with offset={end}.]" * (end < len(whole))
    return text_result(whole[offset:end] + more or f"The text ends at {len(whole)}.", is_error=result["isError"])
