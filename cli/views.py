"""What every view does first: the ledger catches up with the transcripts."""

from __future__ import annotations

import gc
import sqlite3
import sys

from cachelane.cli import progress, terminal
from cachelane.core import CacheLaneError
from cachelane.history import backlog
from cachelane.store import database, files, paths, transcripts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")


def take_in(found: transcripts.Found, ledger: str = "") -> None:
    """By default into the user's own ledger."""
    unread = database.read(lambda db: backlog.of(db, found), ledger)
    if not unread:
        return
    try:
        from cachelane.history import intake

        gc.set_threshold(50_000)  # it makes many objects, and few cycles

        with progress.bar("Reading your history", backlog.bytes_in(unread)) as advance:
            intake.take_in(unread, advance, ledger)
    except KeyboardInterrupt:
        terminal.say("Stopped. The next command goes on from here.", file=sys.stderr)
        raise


def catch_up() -> transcripts.Found:
    """Returns the user's transcripts. On a full or read-only disk, what is recorded can still be shown."""
    files.is_free(paths.own(paths.RECORDER_LOCK), wait=3)  # a hook may still be recording the last turn
    found = transcripts.stamped([])
    try:
        take_in(found)
    except (CacheLaneError, OSError, sqlite3.Error) as error:
        if not isinstance(error.__cause__, sqlite3.DatabaseError):  # the view itself will name that
            terminal.say(f"cachelane: some transcripts are left out: {error}", file=sys.stderr)
    return found


def read(query: Callable[[sqlite3.Connection], T]) -> T:
    catch_up()
    return database.read(query)
