"""Finds where JSON values start and end, so that one can be replaced and every other byte kept."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(rb"[ \t\n\r]*")
_KEY = re.compile(rb'[ \t\n\r]*("[^"\\]*(?:\\.[^"\\]*)*")[ \t\n\r]*:[ \t\n\r]*')
_DECODER = json.JSONDecoder()
_FIRST_WINDOW = 1 << 16


class Scanner:
    """A cursor over a JSON document. Every method raises ValueError on malformed input."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at
        self._text, self._text_at = "", 0

    def skip_space(self) -> None:
        self.at = _SPACE.match(self.data, self.at).end()  # type: ignore[union-attr]

    def take(self, token: bytes) -> bool:
        self.skip_space()
        found = self.data.startswith(token, self.at)
        self.at += found
        return found

    def expect(self, token: bytes) -> None:
        if not self.take(token):
            raise ValueError(f"expected {token.decode()} at byte {self.at}")

    def keys(self) -> Iterator[str]:
        """Stops before each value of an object. The caller must move past it."""
        self.expect(b"{")
        more = not self.take(b"}")
        while more:
            match = _KEY.match(self.data, self.at)
            if not match:
                raise ValueError(f"expected a key at byte {self.at}")
            self.at = match.end()
            yield json.loads(match[1])
            more = self._continues(b"}")

    def items(self, *, resumed: bool = False) -> Iterator[None]:
        """Stops before each value of an array. With `resumed`, the cursor is just past one of them."""
        if resumed:
            more = self._continues(b"]")
        else:
            self.expect(b"[")
            more = not self.take(b"]")
        while more:
            self.skip_space()
            yield
            more = self._continues(b"]")

    def _continues(self, closer: bytes) -> bool:
        if self.take(b","):
            return True
        self.expect(closer)
        return False

    def value(self) -> Any:
        start = self.at
        # Latin-1 keeps character offsets equal to byte offsets. Only a window is decoded, and it grows on demand.
        while True:
            offset, whole = start - self._text_at, self._text_at + len(self._text) >= len(self.data)
            try:
                value, end = _DECODER.raw_decode(self._text, offset)
                if whole or end + 2 < len(self._text):  # a number may go on past the window, even after "1e+"
                    break
            except json.JSONDecodeError:
                if whole:
                    raise
            size = max(_FIRST_WINDOW, 8 * (len(self._text) - offset))
            self._text, self._text_at = str(memoryview(self.data)[start : start + size], "latin-1"), start
        self.at = self._text_at + end
        raw = self.data[start : self.at]
        return value if raw.isascii() else json.loads(raw)
