"""Which account Claude Code is logged in to. Each has its own meter. The status line imports this module."""

from __future__ import annotations

import os

from cachelane.store import files

_RECORD_BYTES = 4096
_NAMING_FIELDS = b'"accountUuid"', b'"organizationUuid"'  # one person has a limit in each organisation


def _ids(state: bytes) -> list[bytes]:
    """The file can hold megabytes of other things, so it is searched and not parsed."""
    start = state.find(b'"oauthAccount"')
    record = state[start : start + _RECORD_BYTES] if start >= 0 else b""
    return [record.partition(field)[2].split(b'"', 2)[1] for field in _NAMING_FIELDS if field + b":" in record]


def config_folder() -> str:
    """Empty for Claude Code's usual one."""
    chosen = os.environ.get("CLAUDE_CONFIG_DIR")
    return os.path.abspath(chosen) if chosen else ""


def state_file(folder: str) -> str:
    return os.path.join(folder or os.path.expanduser("~"), ".claude.json")


def of(folder: str) -> str:
    """A hash of the account's id, or of the folder where Claude Code notes none."""
    try:
        ids = _ids(files.read_bytes(state_file(folder)) or b"")
    except (OSError, IndexError):
        ids = []
    return files.digest(repr(ids) if ids else os.path.realpath(folder or os.path.expanduser("~/.claude")))[:16]


def current() -> str:
    return of(config_folder())
