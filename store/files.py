"""Atomic writes, and locks that end with the process that holds them."""

from __future__ import annotations

import json
import os
import sys
import time

from cachelane.core import CacheLaneError

TYPE_CHECKING = False  # typing is slow to import in a hook
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

# Windows refuses to replace or remove a file that is open, and to open one that is being replaced.
_BUSY_SECONDS = 1 if sys.platform == "win32" else 0


def _when_not_busy(action: Callable[[], T]) -> T:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return action()
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)


def read_bytes(path: str) -> bytes | None:
    try:
        with _when_not_busy(lambda: open(path, "rb")) as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_object(raw: bytes, path: str) -> dict[str, Any]:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise CacheLaneError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CacheLaneError(f"{path} must hold a JSON object")
    return value


def read_object(path: str) -> dict[str, Any]:
    """Empty for a file that is missing, unreadable or no JSON object."""
    try:
        return parse_object(read_bytes(path) or b"{}", path)
    except (CacheLaneError, OSError):
        return {}


def write_atomic(path: str, data: bytes) -> None:
    """Replace the file that `path` leads to, keeping its mode. A new file is private."""
    target = os.path.realpath(path)
    temporary = f"{target}.cachelane-{os.getpid()}.tmp"
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if sys.platform != "win32" and os.path.exists(target):  # there, a read-only copy could not be removed
            os.chmod(temporary, os.stat(target).st_mode & 0o7777)
        _when_not_busy(lambda: os.replace(temporary, target))
    finally:
        remove(temporary)


def write_json(path: str, value: object) -> None:
    write_atomic(path, json.dumps(value, indent=2).encode() + b"\n")


def remove(path: str) -> None:
    if os.path.lexists(path):
        _when_not_busy(lambda: os.unlink(path))


def stamp(path: str) -> tuple[int, int, int] | None:
    """A value that changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def lock(path: str, wait: float = 0, *, shared: bool = False) -> int | None:
    """Lock `path`. Returns the descriptor to close for release, or None if it is still held after `wait` seconds."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)  # which a read-only disk allows, if the file is there
    deadline = time.monotonic() + wait
    while True:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return descriptor
        except OSError:
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            time.sleep(0.005)


def is_free(path: str, wait: float = 0) -> bool:
    """Whether nobody holds the lock, or lets go of it within `wait` seconds."""
    if not os.path.exists(path):
        return True
    descriptor = lock(path, wait)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


def digest(text: str) -> str:
    from _blake2 import blake2s  # hashlib would load OpenSSL

    return str(blake2s(text.encode(errors="backslashreplace")).hexdigest())
