"""Which transcripts hold something that a ledger lacks. Every view asks, so this module imports little."""

from __future__ import annotations

import os
import zlib
from collections import namedtuple
from sqlite3 import Connection

import cachelane.store
from cachelane.store import files, paths, transcripts

# `position` is where to go on reading, if the line there still has the checksum `mark`.
Unread = namedtuple("Unread", ("path", "size", "changed_at", "prices", "position", "mark"))


def _prices() -> int:
    """Changes with the model table, after which every transcript is priced again."""
    shipped = os.path.join(os.path.dirname(cachelane.store.__file__), "models.yaml")
    return zlib.crc32(b"".join(files.read_bytes(path) or b"" for path in (shipped, paths.own(paths.MODELS))))


def of(db: Connection, found: transcripts.Found) -> list[Unread]:
    """The oldest first, so that a reply belongs to the session that got it, and not to a later fork."""
    prices = _prices()
    query = "SELECT path, size, changed_at, position, mark FROM transcripts WHERE prices = ?"
    known = {os.fsdecode(row[0]): row for row in db.execute(query, (prices,))}
    unread = []
    for path, (size, changed_at) in found.items():
        row = known.get(path)
        if not row:
            unread.append(Unread(path, size, changed_at, prices, position=0, mark=0))
        elif row["size"] != size or row["changed_at"] != changed_at:
            unread.append(Unread(path, size, changed_at, prices, position=row["position"], mark=row["mark"]))
    return sorted(unread, key=lambda file: (file.changed_at, file.path))


def bytes_in(unread: list[Unread]) -> int:
    return sum(max(0, file.size - file.position) for file in unread)


def paths_read(db: Connection) -> dict[str, str]:
    """Each transcript that the ledger has taken in, and its session."""
    return {os.fsdecode(path): session for path, session in db.execute("SELECT path, session FROM transcripts")}
