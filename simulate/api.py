"""A stand-in for the Messages API, which bills by the cache model and applies context edits."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from cachelane.core.cache import MAX_MARKERS, Layout, PromptCache
from cachelane.core.prompt import as_blocks
from cachelane.core.usage import Usage
from cachelane.formats.request import parse
from cachelane.formats.rewrite import dump

Json = dict[str, Any]
CLEARED = "[Tool result cleared]"


class Refusal(Exception):
    """The API answers 400 with this message."""


def blocks_of(body: Json, kind: str) -> list[Json]:
    return [block for message in body["messages"] for block in as_blocks(message["content"]) if block["type"] == kind]


def clear_tool_uses(body: Json, edit: Json, length: Callable[[str], int] = len) -> int:
    """Edits `body` in place, and returns how many uses it cleared."""
    results = {block["tool_use_id"]: block for block in blocks_of(body, "tool_result")}
    inputs = edit.get("clear_tool_inputs") or []

    def counts(call: Json) -> bool:
        parts = as_blocks(results[call["id"]].get("content"))
        tiny = 0 < sum(length(part["text"]) if "text" in part else 99 for part in parts) <= 46
        return call["name"] not in edit.get("exclude_tools", []) and (call["name"] in inputs or not tiny)

    counted = [call for call in blocks_of(body, "tool_use") if counts(call)]
    old = counted[: max(0, len(counted) - edit["keep"]["value"])]
    for call in old:
        results[call["id"]]["content"] = CLEARED
        if call["name"] in inputs:
            call["input"] = {}
    return len(old)


def events(message: Json) -> bytes:
    stream: list[Json] = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(message["content"]):
        fields = {key: value for key, value in block.items() if key not in ("type", "id", "name", "input")}
        deltas = [{"type": f"{key}_delta", key: value} for key, value in fields.items()]
        empty: Json = dict.fromkeys(fields, "")
        if "input" in block:
            deltas, empty = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}], {"input": {}}
        stream.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        stream += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        stream.append({"type": "content_block_stop", "index": index})
    ending = {
        "delta": {"stop_reason": message["stop_reason"]},
        "usage": {"output_tokens": message["usage"]["output_tokens"]},
    }
    stream += [
        {"type": "message_delta", "context_management": message["context_management"]} | ending,
        {"type": "message_stop"},
    ]
    return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), dump(event)) for event in stream)


class Api:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._caches = now, dict[object, PromptCache]()
        self.bills: list[Usage] = []
        self.seen: Json = {}  # the last request as the model read it, after any edit

    def clear(self, body: Json, edit: Json) -> int:
        return clear_tool_uses(body, edit)

    def bill(self, raw: bytes) -> tuple[Usage, list[Json]]:
        body, sent = json.loads(raw), parse(raw)
        ttls = [ttl for _, ttl in sorted(sent.prompt.markers.items())]
        if len(ttls) > MAX_MARKERS or ttls != sorted(ttls, reverse=True):
            raise Refusal("cache_control: too many markers, or a ttl='1h' block after a ttl='5m' block")
        if body.get("max_tokens") == 0 and (body.get("stream") or not sent.can_be_pinged):
            raise Refusal("max_tokens: 0 is not supported with this request")
        edits = [edit for edit in sent.edits if edit["type"].startswith("clear_tool_uses")]
        cleared = sum(self.clear(body, edit) for edit in edits)
        layout, self.seen = Layout(parse(dump(body)).prompt if cleared else sent.prompt), body
        cache = self._caches.setdefault((body["model"], layout.prompt.head_key), PromptCache())
        self.bills.append(cache.send(layout, layout.prompt.markers, self._now()).usage(layout))
        freed = Layout(sent.prompt).total - layout.total
        return self.bills[-1], [
            {"type": e["type"], "cleared_tool_uses": cleared, "cleared_input_tokens": freed} for e in edits
        ]

    def answer(self, raw: bytes, reply: Callable[[], list[Json]]) -> tuple[int, str, bytes]:
        """The status, content type and body. `reply` gives what the model says, unless this is a ping."""
        try:
            usage, applied = self.bill(raw)
        except Refusal as refusal:
            return (
                400,
                "application/json",
                dump({"type": "error", "error": {"type": "invalid_request_error", "message": str(refusal)}}),
            )
        body, number = self.seen, len(self.bills)
        content = reply() if body["max_tokens"] else []
        message = {
            "id": f"msg_{id(self):012x}{number:06}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn",
            "usage": {
                "input_tokens": usage.input,
                "cache_read_input_tokens": usage.cache_read,
                "cache_creation_input_tokens": usage.written,
                "cache_creation": {
                    "ephemeral_5m_input_tokens": usage.cache_write_5m,
                    "ephemeral_1h_input_tokens": usage.cache_write_1h,
                },
                "output_tokens": len(dump(content)) // 3 if content else 0,
            },
            "context_management": {"applied_edits": applied},
        }
        return (
            (200, "text/event-stream", events(message))
            if body.get("stream")
            else (200, "application/json", dump(message))
        )
