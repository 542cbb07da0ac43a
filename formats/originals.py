"""Answers `cachelane_expand` from a conversation's own history, as an MCP tool result."""

from __future__ import annotations

import json
from collections.abc import Callable, Container
from typing import Any

from cachelane.core import OWN_TOOL_PREFIX
from cachelane.core.prompt import History, Use, as_blocks
from cachelane.planner.forecast.references import WRITING_TOOLS

MOST_LISTED = 200
RawBlock = Callable[[int], dict[str, Any]]


def text_result(text: str, *, is_error: bool = False) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def _line(history: History, use: Use) -> str:
    call = history.blocks[use.call]
    return f"{use.id}  {use.tool}  {call.path or ' '.join(call.command.split())[:100]}".rstrip()


def _mcp_part(part: dict[str, Any]) -> dict[str, Any]:
    source = part.get("source") or {}
    if part["type"] == "image" and source.get("type") == "base64":
        return {"type": "image", "data": source["data"], "mimeType": source["media_type"]}
    if part["type"] == "document" and source.get("type") == "base64":
        resource = {"uri": "cachelane:document", "mimeType": source["media_type"], "blob": source["data"]}
        return {"type": "resource", "resource": resource}
    return {"type": "text", "text": part["text"] if part["type"] == "text" else json.dumps(part)}


def _original(history: History, use: Use, raw_block: RawBlock) -> dict[str, Any]:
    content = [_mcp_part(part) for part in as_blocks(raw_block(use.result).get("content"))]
    if use.tool in WRITING_TOOLS:  # its input was cleared too
        content.insert(0, {"type": "text", "text": history.blocks[use.call].text})
    return {"content": content, "isError": False}


def _find(history: History, uses: list[Use], changed: Container[str], query: str) -> Use | None:
    """An id, else the newest use of that path or command: pruned before whole, and a file's text before an edit."""

    def rank(use: Use) -> tuple[int, bool, bool, int]:
        call = history.blocks[use.call]
        if query in (use.id, call.path, call.command.strip()):
            closeness = 2
        else:
            ends_path = call.path.replace("\\", "/").endswith("/" + query.replace("\\", "/").removeprefix("./"))
            closeness = int(ends_path or query in call.command)
        return closeness, use.id in changed, use.tool in ("Read", "Write"), use.call

    best = max(uses, key=rank, default=None)
    return best if best and rank(best)[0] else None


def expand(history: History, raw_block: RawBlock, changed: Container[str], query: str) -> dict[str, Any]:
    """`changed` holds the ids of the uses that were pruned or shrunk."""
    uses = [use for use in history.uses if not use.tool.startswith(OWN_TOOL_PREFIX) or use.id in changed]
    if query and (use := _find(history, uses, changed, query)):
        return _original(history, use, raw_block)
    lines = [_line(history, use) for use in uses if use.id in changed]
    listing = "Nothing in this conversation has been pruned."
    if lines:
        shown = f"the newest {MOST_LISTED} of {len(lines)}" if len(lines) > MOST_LISTED else "all"
        listing = "\n".join([f"Pruned or shrunk ({shown}). Pass an id as block_id:", *lines[-MOST_LISTED:]])
    return text_result(f"No tool result here matches {query!r}.\n{listing}" if query else listing, is_error=bool(query))
