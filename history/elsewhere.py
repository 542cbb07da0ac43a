"""Ledgers for transcripts that a command is pointed at. They may be anyone's, so they stay out of the user's own."""

from __future__ import annotations

import os
from contextlib import suppress

from cachelane.core import CacheLaneError
from cachelane.history import backlog
from cachelane.store import database, files, paths, transcripts

MOST_LEDGERS = 5
_PREFIX = "audit-ledger-"


def ledgers() -> list[str]:
    """The latest first."""
    folder = paths.cache_folder()
    names = os.listdir(folder) if os.path.isdir(folder) else []
    found = [os.path.join(folder, name) for name in names if name.startswith(_PREFIX) and name.endswith(".db")]
    return sorted(found, key=lambda path: (files.stamp(path) or (0, 0))[1], reverse=True)


def _remove(path: str) -> None:
    for suffix in "-wal", "-shm", "":
        with suppress(OSError):  # on Windows, while another audit has it open
            files.remove(path + suffix)


def _still_fits(path: str, found: transcripts.Found) -> bool:
    from cachelane.history import intake

    try:
        read, unread = database.read(lambda db: (backlog.paths_read(db), backlog.of(db, found)), path)
        return read.keys() <= found.keys() and all(intake.is_continued(file) for file in unread if file.path in read)
    except (CacheLaneError, OSError):
        return False


def _writable_folder() -> str:
    with suppress(OSError):
        os.makedirs(paths.cache_folder(), mode=0o700, exist_ok=True)
    if os.access(paths.cache_folder(), os.W_OK):
        return paths.cache_folder()
    import atexit
    import shutil
    import tempfile

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def ledger_for(places: list[str], found: transcripts.Found) -> str:
    """The path of a ledger that holds nothing but what these files hold now."""
    name = files.digest(repr(sorted(map(os.path.realpath, places))))[:16]
    path = os.path.join(_writable_folder(), f"{_PREFIX}{name}.db")
    if os.path.exists(path) and not _still_fits(path, found):
        _remove(path)
    for old in [other for other in ledgers() if other != path][MOST_LEDGERS - 1 :]:
        _remove(old)
    return path
