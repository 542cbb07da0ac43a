"""Reads usage and the outcome from a private copy of a reply, in chunks of any size."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable
from typing import Any

from cachelane.core.reply import Reply
from cachelane.core.usage import count, read_usage

LARGEST_EVENT = 32 << 20
# Most events are deltas, which are never parsed.
_WANTED = re.compile(rb'"type" ?: ?"(?:message_(?:start|delta|stop)|tool_use|error)"')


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


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [_object(item) for item in value] if isinstance(value, list) else []


class ReplyReader(Reply):
    def __init__(self, content_type: str, encoding: str) -> None:
        super().__init__()
        self._streamed = content_type.startswith("text/event-stream")
        self._encoding = encoding.strip().lower()
        self._decompress: Callable[[bytes], bytes] | None = None
        self._buffer, self._failed = bytearray(), False
        self._raw_usage: dict[str, Any] = {}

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
            event = _object(json.loads(data))
        except (ValueError, RecursionError):
            return
        kind = event.get("type")
        if kind in ("message", "message_start"):
            message = _object(event.get("message", event))
            self.id, self.model = str(message.get("id") or ""), str(message.get("model") or "")
            self._update(message)
            self._note_calls(_objects(message.get("content")))
        elif kind == "message_delta":
            self._update(event)
        elif kind == "content_block_start":
            self._note_calls([_object(event.get("content_block"))])
        elif "error" in event:
            self.error = str(_object(event["error"]).get("message") or "error")
        self.whole |= kind in ("message", "message_stop")

    def _note_calls(self, blocks: list[dict[str, Any]]) -> None:
        self.calls |= {str(b.get("id")): str(b.get("name")) for b in blocks if b.get("type") == "tool_use"}

    def _update(self, event: dict[str, Any]) -> None:
        # Later figures are cumulative, and null means unchanged.
        self._raw_usage |= {key: value for key, value in _object(event.get("usage")).items() if value is not None}
        if self._raw_usage:
            self.usage = read_usage(self._raw_usage)
        for edit in _objects(_object(event.get("context_management")).get("applied_edits")):
            if "cleared_tool_uses" in edit:
                self.cleared_uses = count(edit["cleared_tool_uses"])
                self.cleared_tokens = count(edit.get("cleared_input_tokens"))
