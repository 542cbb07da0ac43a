"""Totals and session lists. They read the running totals, so their speed does not depend on the number of turns."""

from __future__ import annotations

import math
import os
from sqlite3 import Connection

from cachelane.core import CacheLaneError
from cachelane.store import paths
from cachelane.store.database import DAY, TOTALS

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from typing import Any

TOKENS = "input", "cache_read", "cache_write_5m", "cache_write_1h", "output"


class Scope:
    """One session, one workspace, or with neither, everything."""

    def __init__(self, session: str | None = None, workspace: str | None = None, since: float = 0) -> None:
        self.session, self.workspace, self.since = session, workspace, since

    @property
    def name(self) -> str:
        return "session" if self.session is not None else "workspace" if self.workspace else "all"

    def where(self, column: str = "session") -> str:
        if self.session is not None:
            return f"{column} = :session"
        return f"{column} IN (SELECT id FROM sessions WHERE workspace = :workspace)" if self.workspace else "1"

    @property
    def parameters(self) -> dict[str, Any]:
        first_whole_day = math.ceil(self.since / DAY)
        return vars(self) | {"day": first_whole_day, "day_start": first_whole_day * DAY}


def workspace_of(db: Connection, folder: str) -> str | None:
    """The nearest folder, at or above this one, that is the project of some session."""
    for place in os.path.realpath(folder), paths.project_of(os.path.realpath(folder)):
        while True:
            if db.execute("SELECT 1 FROM sessions WHERE workspace = ? AND last_at", (place,)).fetchone():
                return place
            if place == (place := os.path.dirname(place)):
                break
    return None


def resolve(db: Connection, name: str, session: str | None, folder: str, since: float = 0) -> Scope:
    """By default, the latest session of the project in `folder`, or else the latest that no hook has placed."""
    if session:
        exact = db.execute("SELECT id FROM sessions WHERE id = ?", (session,)).fetchall()
        found = exact or db.execute("SELECT id FROM sessions WHERE instr(id, ?) = 1 LIMIT 2", (session,)).fetchall()
        if len(found) != 1:
            raise CacheLaneError(
                f"{'several sessions match' if found else 'no session matches'} {session!r}; see `cachelane sessions`"
            )
        return Scope(session=found[0][0], since=since)
    if name == "all":
        return Scope(since=since)
    workspace = workspace_of(db, folder)
    if name == "workspace":
        return Scope(workspace=workspace or os.path.realpath(folder), since=since)
    query = "SELECT id FROM sessions WHERE workspace IS ? AND last_at ORDER BY last_at DESC LIMIT 1"
    latest = db.execute(query, (workspace,)).fetchone()
    return Scope(session=latest[0] if latest else "", since=since)


def _sums(db: Connection, scope: Scope) -> dict[str, float]:
    whole_days = f"SELECT {', '.join(f'total({name})' for name in TOTALS)} FROM totals WHERE day >= :day"
    first_day = f"SELECT {', '.join(f'total({part})' for part in TOTALS.values())} FROM turns"
    first_day += " WHERE at >= :since AND at < :day_start"
    rows = [
        db.execute(f"{query} AND {scope.where()}", scope.parameters).fetchone() for query in (whole_days, first_day)
    ]
    return {name: a + b for name, a, b in zip(TOTALS, *rows, strict=True)}


def _ratio(part: float, whole: float) -> float:
    return round(part / whole, 4) if whole else 0.0


def summary(db: Connection, scope: Scope) -> dict[str, Any]:
    sums = _sums(db, scope)
    requests = sums["turns"] + sums["side_requests"]
    priced = not sums["unpriced"] or sums["unpriced"] < requests + sums["pings"]
    prompt = sum(sums[name] for name in TOKENS[:4]) - sums["ping_reads"]
    on_a_plan = f"SELECT 1 FROM sessions WHERE subscription AND last_at >= :since AND {scope.where('id')} LIMIT 1"
    return {
        "scope": scope.name,
        "session_id": scope.session or None,
        "workspace": scope.workspace,
        "since": scope.since or None,
        "turns": int(sums["turns"]),
        "side_requests": int(sums["side_requests"]),
        "proxied_requests": int(sums["proxied"]),
        "plugin_requests": int(sums["plugged"]),
        "tokens": {name: int(sums[name]) for name in TOKENS},
        "cache_hit_ratio": _ratio(sums["cache_read"] - sums["ping_reads"], prompt),
        "effective_cost_units": round(sums["cost_units"], 1),
        "baseline_cost_units": round(sums["baseline_units"], 1),
        "savings_ratio": _ratio(sums["baseline_units"] - sums["cost_units"], sums["baseline_units"]),
        "saved_share": _ratio(sums["saved_usd"], sums["paid_usd"] + sums["saved_usd"]) if priced else None,
        "paid_usd": round(sums["paid_usd"], 6) if priced else None,
        "saved_usd": round(sums["saved_usd"], 6) if priced else None,
        "unpriced_requests": int(sums["unpriced"]),
        "api_equivalent": bool(db.execute(on_a_plan, scope.parameters).fetchone()),
        "keepalive_counts": {"pings": int(sums["pings"]), "misses": int(sums["ping_misses"])},
        "keepalive_cost_units": round(sums["ping_units"], 1),
        **{name: int(sums[name]) for name in ("pruned_blocks", "shrunk_tokens", "expands", "compactions", "fallbacks")},
        "fallback_ratio": _ratio(sums["fallbacks"], max(sums["proxied"], sums["fallbacks"])),
        "events": {name: int(sums[name]) for name in ("cache_injected", "cache_drift", "ttl_advice")},
    }


def sessions(db: Connection, scope: Scope, limit: int) -> list[dict[str, Any]]:
    """The latest sessions, newest first."""
    query = f"SELECT * FROM sessions WHERE last_at >= :since AND {scope.where('id')} ORDER BY last_at DESC LIMIT :limit"
    return [
        summary(db, Scope(session=row["id"]))
        | {name: row[name] for name in ("workspace", "started_at", "last_at", "warm_until")}
        for row in db.execute(query, scope.parameters | {"limit": limit}).fetchall()
    ]
