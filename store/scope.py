"""Which part of the ledger a view is about: a session, a project or all, between two times."""

from __future__ import annotations

import math
import os
from sqlite3 import Connection

from cachelane.core import CacheLaneError, words
from cachelane.store import paths, recall
from cachelane.store.database import DAY, SLOT, SLOT_SUMS, TOTALS

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from typing import Any

FOREVER = 1e12
SHORT_ID = 8  # characters, where those tell a session from every other


class UnknownSession(CacheLaneError):
    pass


class Scope:
    """One session, one workspace, or with neither, everything. `until` itself is left out."""

    def __init__(
        self, session: str | None = None, workspace: str | None = None, since: float = 0, until: float = FOREVER
    ) -> None:
        self.session = session
        self.workspace = workspace
        self.since = since
        self.until = until

    @property
    def name(self) -> str:
        if self.session is not None:
            return "session"
        return "workspace" if self.workspace else "all"

    @property
    def is_timed(self) -> bool:
        return bool(self.since) or self.until < FOREVER

    def where(self, column: str = "session") -> str:
        if self.session is not None:
            return f"{column} = :session"
        return f"{column} IN (SELECT id FROM sessions WHERE workspace = :workspace)" if self.workspace else "1"

    @property
    def parameters(self) -> dict[str, Any]:
        return vars(self)

    @property
    def turns(self) -> str:
        """A query's source of single requests."""
        return f"turns WHERE at >= :since AND at < :until AND {self.where()}"

    def _sums(self, table: str, unit: str, seconds: int, labels: str, sums: dict[str, str]) -> str:
        """Whole units of time come from the table of sums, and only the two ends from their turns."""
        first = math.ceil(self.since / seconds)
        end = math.floor(self.until / seconds)
        whole = f"SELECT {unit}, {labels}, {', '.join(sums)} FROM {table} WHERE {self.where()}"
        if not self.is_timed:
            return f"({whole})"
        single = f"SELECT CAST(at / {seconds} AS INTEGER), {labels}, {', '.join(sums.values())} FROM turns"
        head_end = min(self.until, first * seconds)
        tail_start = max(head_end, end * seconds)
        return (
            f"({whole} AND {unit} >= {first} AND {unit} < {end} "
            f"UNION ALL {single} WHERE at >= :since AND at < {head_end!r} AND {self.where()} "
            f"UNION ALL {single} WHERE at >= {tail_start!r} AND at < :until AND {self.where()})"
        )

    @property
    def totals(self) -> str:
        """A query's source of every kind of count, by session and model."""
        return self._sums("totals", unit="day", seconds=DAY, labels="session, model", sums=TOTALS)

    @property
    def slots(self) -> str:
        """A query's source of the bill, by quarter hour, session, model, kind of agent and cause of a miss."""
        labels = "session, model, agent_type, cause"
        return self._sums("slots", unit="slot", seconds=SLOT, labels=labels, sums=SLOT_SUMS)


def workspace_of(db: Connection, folder: str) -> str | None:
    """The nearest folder, at or above this one, that is the project of some session."""
    for place in os.path.realpath(folder), paths.project_of(os.path.realpath(folder)):
        while True:
            if db.execute("SELECT 1 FROM sessions WHERE workspace = ? AND last_at", (place,)).fetchone():
                return place
            parent = os.path.dirname(place)
            if parent == place:
                break
            place = parent
    return None


def session_named(db: Connection, start: str) -> str:
    query = "SELECT id FROM sessions WHERE id >= ?1 AND id < ?1 || char(1114111) ORDER BY id LIMIT 2"
    found: list[str] = [row[0] for row in db.execute(query, (start,))]
    if not found:
        raise UnknownSession(f"no session matches {start!r}; see `cachelane sessions`")
    if len(found) > 1 and found[0] != start:
        raise UnknownSession(f"several sessions match {start!r}; see `cachelane sessions`")
    return found[0]


def short_id(db: Connection, session: str) -> str:
    """The start of an id, long enough for `session_named`."""
    query = "SELECT (SELECT max(id) FROM sessions WHERE id < ?1), (SELECT min(id) FROM sessions WHERE id > ?1)"
    neighbours = db.execute(query, (session,)).fetchone()
    for length in range(SHORT_ID, len(session)):
        if not any(other and other.startswith(session[:length]) for other in neighbours):
            return session[:length]
    return session


def project_named(db: Connection, name: str) -> str:
    """By its path, or by its folder's name."""
    known: list[str] = [row[0] for row in db.execute("SELECT DISTINCT workspace FROM sessions WHERE workspace != ''")]
    if name in known:
        return name
    matches = [path for path in known if words.folder(path) == name]
    folder = os.path.realpath(os.path.expanduser(name))
    if len(matches) == 1:
        return matches[0]
    if folder in known:
        return folder
    if matches:
        raise CacheLaneError(f"several projects are named {name!r}; give one of: {', '.join(matches[:10])}")
    if os.path.isdir(folder) and (above := workspace_of(db, folder)):
        return above
    raise CacheLaneError(f"no project matches {name!r}; see `cachelane stats --by project`")


def between(db: Connection, since: float, until: float = FOREVER) -> Scope:
    """Where only the sums are left of the turns, a time moves to the edge of its day, so that every view agrees."""
    trimmed_until = recall.moment(db, recall.TRIMMED_UNTIL)
    if since <= trimmed_until:
        since = since // DAY * DAY
    if until // DAY * DAY <= trimmed_until:
        until = math.ceil(until / DAY) * DAY
    return Scope(since=since, until=until)


def resolve(db: Connection, name: str, session: str | None, folder: str, times: Scope | None = None) -> Scope:
    """By default, the latest session of the project in `folder`, or else the latest that no hook has placed."""
    scope = times or Scope()
    if session:
        scope.session = session_named(db, session)
    elif name == "workspace":
        scope.workspace = workspace_of(db, folder) or os.path.realpath(folder)
    elif name == "session":
        query = "SELECT id FROM sessions WHERE workspace IS ? AND last_at ORDER BY last_at DESC LIMIT 1"
        latest = db.execute(query, (workspace_of(db, folder),)).fetchone()
        scope.session = latest[0] if latest else ""
    return scope
