"""The bill in rows: by time, session, project, model or kind of agent. The rows of any one kind add up to the total."""

from __future__ import annotations

import time
from sqlite3 import Connection

from cachelane.core import meter as weighing
from cachelane.store import limits
from cachelane.store.database import DAY, SLOT
from cachelane.store.metered import ON_A_PLAN, WEIGHED
from cachelane.store.readings import FIVE_HOUR, WINDOWS
from cachelane.store.scope import Scope
from cachelane.store.stats import TOKENS

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

TIMES = "day", "week", "month", "block"
MAIN_THREAD = "main"
_HOUR = 3600
_KEYS = {"session": "session", "project": "session", "model": "model", "agent": "agent_type"}
_SUMS = "requests", "pings", "unpriced", *TOKENS, "paid_usd", "saved_usd"
_SUMS_ON_A_PLAN = "paid_usd", "extra_usd", *WEIGHED


def _day(slot: int) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(max(0, slot) * SLOT))


def _monday(slot: int) -> str:
    local = time.localtime(max(0, slot) * SLOT)
    noon = max(0, slot) * SLOT + (12 - local.tm_hour) * _HOUR
    return _day((noon - local.tm_wday * DAY) // SLOT)


def _blocks(db: Connection) -> dict[int, int]:
    """When each quarter hour's 5-hour window began: as the meter said, or else on the hour before its first request."""
    length = WINDOWS[FIVE_HOUR]
    rest = "kind = :kind AND resets_at ORDER BY 1 DESC"
    resets = limits.own_meter(db).select(f"DISTINCT round(resets_at / {SLOT})", rest, kind=FIVE_HOUR)
    known_ends = [int(row[0]) * SLOT for row in resets]
    starts = {}
    start = end = 0
    for (slot,) in db.execute("SELECT DISTINCT slot FROM slots ORDER BY slot").fetchall():
        at = slot * SLOT
        while known_ends and known_ends[-1] <= at:
            known_ends.pop()
        if known_ends and known_ends[-1] - length <= at:
            start = known_ends[-1] - length
        elif at >= end:
            start = max(end, at // _HOUR * _HOUR)
        end = start + length
        starts[slot] = start
    return starts


def _labeller(db: Connection, by: str) -> Callable[[Any], Any]:
    if by == "block":
        return _blocks(db).__getitem__
    if by == "project":
        projects = dict(map(tuple, db.execute("SELECT id, workspace FROM sessions")))
        return lambda session: projects.get(session) or ""
    labellers: dict[str, Callable[[Any], Any]] = {
        "day": _day,
        "week": _monday,
        "month": lambda slot: _day(slot)[:7],
        "agent": lambda agent_type: agent_type or MAIN_THREAD,
    }
    return labellers.get(by, str)


def _summed(
    db: Connection, scope: Scope, by: str, label_of: Callable[[Any], Any], names: Sequence[str], only: str = "1"
) -> dict[Any, dict[str, float]]:
    key = _KEYS.get(by, "slot")
    query = f"SELECT {key}, {', '.join(f'total({name})' for name in names)} FROM {scope.slots} WHERE {only} GROUP BY 1"
    groups: dict[Any, list[Any]] = {}
    for row in db.execute(query, scope.parameters):
        groups.setdefault(label_of(row[0]), []).append(row[1:])
    return {label: dict(zip(names, map(sum, zip(*rows, strict=True)), strict=True)) for label, rows in groups.items()}


def _row(by: str, label: Any, sums: dict[str, float]) -> dict[str, Any]:
    is_priced = not sums["unpriced"] or sums["unpriced"] < sums["requests"] + sums["pings"]
    named = {by: label}
    if by == "block":
        named = {by: time.strftime("%Y-%m-%d %H:%M", time.localtime(label)), "starts_at": label}
        named["ends_at"] = label + WINDOWS[FIVE_HOUR]
    elif by == "session":
        named["session_id"] = label
    return named | {
        "requests": int(sums["requests"]),
        "tokens": {name: int(sums[name]) for name in TOKENS},
        "paid_usd": round(sums["paid_usd"], 6) + 0 if is_priced else None,
        "saved_usd": round(sums["saved_usd"], 6) + 0 if is_priced else None,
        "unpriced_requests": int(sums["unpriced"]),
        "api_equivalent_usd": 0.0,
        "quota_share": None,
    }


def _add_quota(db: Connection, scope: Scope, by: str, label_of: Callable[[Any], Any], rows: dict[Any, Any]) -> None:
    on_a_plan = _summed(db, scope, by, label_of, _SUMS_ON_A_PLAN, ON_A_PLAN)
    weights = limits.own_meter(db).fit.weights
    quotas = {label: weighing.quota(weights, *(sums[name] for name in WEIGHED)) for label, sums in on_a_plan.items()}
    whole = sum(quotas.values()) or 1
    for label in on_a_plan.keys() & rows.keys():
        rows[label]["api_equivalent_usd"] = round(on_a_plan[label]["paid_usd"] - on_a_plan[label]["extra_usd"], 6) + 0
        rows[label]["quota_share"] = round(quotas[label] / whole, 4)


def rows(db: Connection, scope: Scope, by: str) -> list[dict[str, Any]]:
    """Times in their order, and anything else with the costliest first."""
    label_of = _labeller(db, by)
    found = {
        label: _row(by, label, sums)
        for label, sums in sorted(_summed(db, scope, by, label_of, _SUMS).items())
        if sums["requests"] or sums["pings"] or round(sums["paid_usd"], 6)
    }
    if db.execute("SELECT 1 FROM sessions WHERE subscription LIMIT 1").fetchone():
        _add_quota(db, scope, by, label_of, found)
    if by == "session":
        for session, workspace, last_at in db.execute("SELECT id, workspace, last_at FROM sessions"):
            if session in found:
                found[session] |= {"workspace": workspace, "last_at": last_at}
    if by in TIMES:
        return list(found.values())
    return sorted(found.values(), key=lambda row: -(row["paid_usd"] or 0))
