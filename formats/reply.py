"""Reads usage and the outcome from a private copy of a reply, in chunks of any size."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable
from typing import Any

from cachelane.core.reply import Reply
from cachelane.core.usage import as_object, as_objects, count, declined_in, read_billed, refusal_of

LARGEST_EVENT = 32 << 20
# Most events are deltas, which are never parsed.
_WANTED = re.compile(rb'"type" ?: ?"(?:message_(?:start|delta|stop)|tool_use|fallback|error)"')


def _decompressor(encoding: str) -> Callable[[bytes], bytes]:
    if encoding in ("gzip", "x-gzip", "deflate"):
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
    if encoding == "br":
        import brotli

        return brotli.Decompressor().process  # type: ignore[no-any-return]
    if encoding == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress
    return bytes


class ReplyReader(Reply):
    def __init__(self, content_type: str, encoding: str) -> None:
        super().__init__()
        self._streamed = content_type.startswith("text/event-stream")
        self._encoding = encoding.strip().lower()
        self._decompress: Callable[[bytes], bytes] | None = None
        self._buffer, self._failed = bytearray(), False
        self._raw_usage: dict[str, Any] = {}
        self._declined: tuple[str, ...] = ()

    def feed(self, chunk: bytes) -> None:
        if self._failed:
            return
        try:
            self._decompress = self._decompress or _decompressor(self._encoding)
            data = self._decompress(chunk)
        except Exception:  # noqa: BLE001 - each codec has its own error, and none may reach the relay
            self._failed = True
            return
        self._buffer += data
        if self._streamed and b"\n" in data:
            end = self._buffer.rindex(b"\n")
            lines = self._buffer[:end]
            del self._buffer[: end + 1]
            for line in lines.split(b"\n") if _WANTED.search(lines) else ():
                if line.startswith(b"data:") and _WANTED.search(line):
                    self._read(line[5:])
        if len(self._buffer) > LARGEST_EVENT:
            self._buffer, self._failed = bytearray(), True

    def close(self) -> None:
        if not self._streamed:
            self._read(self._buffer)
        self._buffer, self._decompress = bytearray(), None

    def _read(self, data: bytearray) -> None:
        try:
            event = as_object(json.loads(data))
        except (ValueError, RecursionError):
            return
        kind = event.get("type")
        if kind in ("message", "message_start"):
            message = as_object(event.get("message", event))
            self.id, self.model = str(message.get("id") or ""), str(message.get("model") or "")
            self._note_blocks(as_objects(message.get("content")))
            self._update(message, message)
        elif kind == "message_delta":
            self._update(event, as_object(event.get("delta")))
        elif kind == "content_block_start":
            self._note_blocks([as_object(event.get("content_block"))])
        elif "error" in event:
            self.error = str(as_object(event["error"]).get("message") or "error")
        self.whole |= kind in ("message", "message_stop")

    def _note_blocks(self, blocks: list[dict[str, Any]]) -> None:
        self.calls |= {str(b.get("id")): str(b.get("name")) for b in blocks if b.get("type") == "tool_use"}
        self._declined += declined_in(blocks)

    def _update(self, event: dict[str, Any], ending: dict[str, Any]) -> None:
        refusal = refusal_of(ending.get("stop_reason"), ending.get("stop_details"))
        # Later figures are cumulative. Null means unchanged, and some gateways say that with 0.
        for key, value in as_object(event.get("usage")).items():
            is_empty = not any(value.values()) if isinstance(value, dict) else not value
            if not is_empty or key not in self._raw_usage or (key == "output_tokens" and refusal is not None):
                self._raw_usage[key] = value
        if self._raw_usage:
            self.billed = read_billed(self._raw_usage, refusal, self._declined)
        for edit in as_objects(as_object(event.get("context_management")).get("applied_edits")):
            if "cleared_tool_uses" in edit:
                self.cleared_uses = count(edit["cleared_tool_uses"])
                self.cleared_tokens = count(edit.get("cleared_input_tokens"))
