"""Reads the rows of the plugin's `history` event."""

from __future__ import annotations

import re
from typing import Any

from cachelane.core.prompt import CHARS_PER_TOKEN, IMAGE_TOKENS, Block, read_block
from cachelane.core.rows import HistoryRow
from cachelane.core.usage import as_object, as_objects, count

_REMINDER_OR_REST = re.compile(r"<system-reminder>.*?</system-reminder>|\S.*?(?=<system-reminder>|\Z)", re.DOTALL)


def _block(role: str, raw: dict[str, Any]) -> Block:
    if results := raw.get("toolResults"):
        result = results[0]
        return read_block(
            role, {"type": "tool_result", "tool_use_id": result["tool_use_id"], "content": result["text"]}
        )
    if calls := raw.get("toolUses"):
        call = calls[0]
        return read_block(
            role, {"type": "tool_use", "id": call["tool_use_id"], "name": call["tool"], "input": call["input"]}
        )
    if role == "assistant" and not raw["text"]:  # a row of thinking shows nothing
        return read_block(role, {"type": "thinking"})
    return read_block(role, {"type": "text", "text": raw["text"]})


def _row(raw: dict[str, Any], beside: dict[str, Any]) -> HistoryRow:
    if raw["role"] not in ("user", "assistant") or not isinstance(raw["handle"], str):
        raise TypeError("not a row")
    block = _block(raw["role"], raw)
    if not all(isinstance(field, str) for field in (block.text, block.ref, block.tool)):
        raise TypeError("not a row")
    parts = len(raw.get("toolUses") or ()) + len(raw.get("toolResults") or ()) + bool(raw.get("text"))
    row = HistoryRow(raw["handle"], block, is_opaque=parts > 1)
    is_result = block.kind == "tool_result"
    found = as_object(beside.get(block.ref if is_result else row.handle))
    row.attached = tuple(part for text in found.get("texts", ()) for part in _REMINDER_OR_REST.findall(text))
    media_tokens = IMAGE_TOKENS * count(found.get("media"))
    if is_result:
        row.is_opaque = row.is_opaque or found.get("differs") is True
        block.tokens += media_tokens
    else:
        row.brings = media_tokens + count(found.get("characters")) // CHARS_PER_TOKEN
    return row


def read_rows(messages: object, beside: object) -> list[HistoryRow]:
    """None at all if any is of an unknown shape, since a history that is not understood must be left whole."""
    try:
        return [_row(raw, as_object(beside)) for raw in as_objects(messages)]
    except (KeyError, IndexError, TypeError, AttributeError):
        return []
