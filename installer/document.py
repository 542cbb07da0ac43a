"""One of Claude Code's JSON files, written back in the style that it was found in, under the client's own lock."""

from __future__ import annotations

import codecs
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.store import files

LOCK_WAIT_SECONDS, STALE_LOCK_SECONDS = 15, 10


class Document:
    def __init__(self, path: str) -> None:
        self.path = path
        self.raw = files.read_bytes(path)
        self.data = self._parsed()

    def _parsed(self) -> dict[str, Any]:
        return files.parse_object(self.raw, self.path) if self.raw and self.raw.strip() else {}

    @property
    def is_changed(self) -> bool:
        return self.data != self._parsed()

    def section(self, *keys: str, like: Any) -> Any:
        """The object or list at `keys`, or an empty one if it is absent."""
        value: Any = self.data
        for depth, key in enumerate(keys, 1):
            expected = type(like) if depth == len(keys) else dict
            value = value.get(key, expected())
            if not isinstance(value, expected):
                raise CacheLaneError(
                    f"{self.path}: {'.'.join(keys[:depth])} must be {'a list' if expected is list else 'an object'}"
                )
        return value

    def rendered(self) -> bytes:
        raw = self.raw or b"{}\n"
        indent = re.search(rb'\n([ \t]+)"', raw)
        try:
            text = json.dumps(
                self.data, indent=indent[1].decode() if indent else 2, ensure_ascii=False, allow_nan=False
            )
        except ValueError as error:
            raise CacheLaneError(f"{self.path} holds a number that JSON cannot express") from error
        if raw.endswith(b"\n"):
            text += "\n"
        data = text.replace("\n", "\r\n" if b"\r\n" in raw else "\n").encode(errors="backslashreplace")
        return codecs.BOM_UTF8 * raw.startswith(codecs.BOM_UTF8) + data

    def save(self) -> None:
        if self.is_changed:
            files.write_atomic(self.path, self.rendered())


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Claude Code locks a file by making a folder beside it, and takes over a lock that has gone stale."""
    lock, deadline = f"{path}.lock", time.monotonic() + LOCK_WAIT_SECONDS
    os.makedirs(os.path.dirname(path), exist_ok=True)
    while True:
        try:
            os.mkdir(lock)
            break
        except FileExistsError:
            with suppress(OSError):
                if time.time() - os.path.getmtime(lock) > STALE_LOCK_SECONDS:
                    os.rmdir(lock)
            if time.monotonic() > deadline:
                raise CacheLaneError(f"{path} is locked by Claude Code ({lock}); try again") from None
            time.sleep(0.02)
    try:
        yield
    finally:
        with suppress(OSError):
            os.rmdir(lock)


@contextmanager
def all_or_nothing(paths: list[str]) -> Iterator[None]:
    """If a write fails, puts these files back as they were, and removes the folders that were made for them."""
    before = {path: files.read_bytes(path) for path in paths}
    folders = {str(folder) for path in paths for folder in Path(path).parents if not folder.exists()}
    try:
        yield
    except OSError:
        for path, raw in before.items():
            with suppress(OSError):
                if raw != files.read_bytes(path):
                    files.remove(path) if raw is None else files.write_atomic(path, raw)
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                os.rmdir(folder)
        raise
