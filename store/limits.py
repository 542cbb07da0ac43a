"""Where a plan's limits stand, when the present pace will reach them, and what used them."""

from __future__ import annotations

import math
import os
from sqlite3 import Connection, Row

from cachelane.core import meter, words
from cachelane.core.meter import Fit
from cachelane.store import meter as readings
from cachelane.store.database import SLOT
from cachelane.store.meter import FIVE_HOUR, ON_A_PLAN, SEVEN_DAY, WEIGHED, WINDOWS

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

MOST_ROWS, MOST_TURNS = 10, 5
_PACE_SECONDS = {FIVE_HOUR: 3600, SEVEN_DAY: 3 * 86400}  # the week's pace has to span some nights
_WORTH_A_NOTICE = 25  # percent; below this a pace says little
_SPAN = "{0} >= :first AND {0} <= :last"


def _start(last: Row) -> float:
    return float((last["resets_at"] or last["at"]) - WINDOWS[last["kind"]])


def _runs_out_at(db: Connection, last: Row, now: float) -> float | None:
    kind, percent = last["kind"], last["percent"]
    since = max(_start(last), now - _PACE_SECONDS[kind])
    query = "SELECT percent, at FROM readings WHERE kind = ? AND at >= ? AND at <= ? ORDER BY at {} LIMIT 1"
    earlier = db.execute(query.format("DESC"), (kind, _start(last), since)).fetchone()
    first = db.execute(query.format("ASC"), (kind, _start(last), now)).fetchone()
    if earlier:
        rise, seconds = percent - earlier["percent"], now - since
    elif first and now - first["at"] >= _PACE_SECONDS[kind] / 6:
        rise, seconds = percent - first["percent"], now - first["at"]
    else:  # too few readings, so the whole window's average stands in
        rise, seconds = percent, now - _start(last)
    if percent >= 100:
        return float(last["at"])
    at = now + (100 - percent) * seconds / rise if rise > 0 and seconds > 0 else math.inf
    return at if at < last["resets_at"] else None


def standing(db: Connection, kind: str, now: float) -> dict[str, Any] | None:
    if not (last := readings.latest(db, kind)):
        return None
    has_reset = now >= (last["resets_at"] or last["at"] + WINDOWS[kind])
    return {
        "used_percent": 0.0 if has_reset else last["percent"],
        "read_at": last["at"],
        "resets_at": None if has_reset else last["resets_at"] or None,
        "runs_out_at": None if has_reset else _runs_out_at(db, last, max(now, last["at"])),
        "has_reset": has_reset,
    }


def standings(db: Connection, now: float) -> dict[str, dict[str, Any]]:
    """Of each window that has been read."""
    return {kind: found for kind in WINDOWS if (found := standing(db, kind, now))}


def _used(db: Connection, start: float, end: float) -> list[Row]:
    """Whole quarter hours come from their sums, and only the first one from its turns."""
    first, names = math.ceil(start / SLOT), "session, model, agent_type"
    slots = f"SELECT {names}, {', '.join(WEIGHED)} FROM slots WHERE {_SPAN.format('slot')}"
    turns = f"SELECT {names}, {', '.join(WEIGHED.values())} FROM turns WHERE at >= :start AND at < :first * {SLOT}"
    sums = ", ".join(f"total({name}) AS {name}" for name in WEIGHED)
    query = (
        f"SELECT {names}, workspace, {sums} FROM ({slots} UNION ALL {turns}) JOIN sessions ON id = session "
        f"WHERE subscription GROUP BY {names}"
    )
    return db.execute(query, {"start": start, "first": first, "last": end // SLOT}).fetchall()


def _costliest(db: Connection, fit: Fit, start: float, end: float) -> list[Row]:
    peaks = f"SELECT slot, session FROM slots WHERE {_SPAN.format('slot')} AND {ON_A_PLAN} ORDER BY peak DESC LIMIT 20"
    quota = f"{WEIGHED['written']} + :read * {WEIGHED['read']} + :output * {WEIGHED['spoken']}"
    query = (
        f"SELECT at, turns.session, model, agent_type, cause, {quota} AS quota FROM (SELECT DISTINCT * "
        f"FROM ({peaks})) AS p "
        f"CROSS JOIN turns ON turns.session = p.session AND at >= max(:start, slot * {SLOT}) AND at < "
        f"(slot + 1) * {SLOT} "
        f"ORDER BY quota DESC LIMIT {MOST_TURNS}"
    )
    span = {"start": start, "first": start // SLOT, "last": end // SLOT}
    return db.execute(query, span | fit.weights._asdict()).fetchall()


def _unseen(db: Connection, kind: str, fit: Fit, used: float, seen: float) -> float | None:
    """Points of the meter that our tokens do not explain; None while its scale is unknown."""
    scale, slack = (
        (fit.scale, fit.slack) if kind == FIVE_HOUR else meter.scale(fit.weights, readings.stretches(db, kind))
    )
    if not seen or scale is None:
        return None if seen else used
    missing = used - scale * seen
    return float(missing) if missing > 1.5 + slack * scale * seen else 0.0


def window(db: Connection, kind: str, fit: Fit, now: float) -> dict[str, Any] | None:
    """Each `percent` is points of the meter, so that a list and the unseen use add up to `used_percent`."""
    found, last = standing(db, kind, now), readings.latest(db, kind)
    if not found or not last:
        return None
    end, weights = max(now, last["at"]), fit.weights
    rows = [] if found["has_reset"] else _used(db, _start(last), end)
    quotas = [meter.quota(weights, row["written"], row["read"], row["spoken"]) for row in rows]
    unseen = _unseen(db, kind, fit, found["used_percent"], sum(quotas))
    points = (found["used_percent"] - (unseen or 0)) / (sum(quotas) or math.inf)

    def ranked(name: str, parts: list[tuple[str, float]]) -> list[dict[str, Any]]:
        sums: dict[str, float] = {}
        for label, quota in parts:
            sums[label] = sums.get(label, 0) + quota
        top = sorted(sums.items(), key=lambda item: -item[1])[:MOST_ROWS]
        return [{name: label, "percent": round(points * quota, 2)} for label, quota in top if quota]

    columns = {"session": "session", "project": "workspace", "model": "model", "agent_type": "agent_type"}
    for name, column in columns.items():
        found[f"by_{name}"] = ranked(
            name, [(row[column] or "", quota) for row, quota in zip(rows, quotas, strict=True)]
        )
    projects = {row["session"]: row["workspace"] or "" for row in rows}
    for row in found["by_session"]:
        row["project"] = projects[row["session"]]
    classes = ("cache_write", "written", 1), ("cache_read", "read", weights.read), ("output", "spoken", weights.output)
    parts = [(name, row[column] * weight) for name, column, weight in classes for row in rows]
    turns = _costliest(db, fit, _start(last), end) if rows else []
    return found | {
        "unseen_percent": unseen and round(unseen, 2),
        "by_token_class": ranked("token_class", parts),
        "costliest_turns": [
            dict(zip(row.keys()[:-1], row, strict=False)) | {"percent": round(points * row["quota"], 2)}
            for row in turns
        ],
    }


def report(db: Connection, now: float) -> dict[str, Any]:
    fit = readings.fit(db)
    weights = {"cache_read": round(fit.weights.read, 4), "cache_write": 1, "output": round(fit.weights.output, 2)}
    names = {"cache_read": "read", "output": "output"}
    interval = {name: [round(getattr(side, field), 4) for side in (fit.low, fit.high)] for name, field in names.items()}
    learned = {"interval": interval, "fitted": fit.is_learned, "stretches": fit.stretches}
    return {kind: window(db, kind, fit, now) for kind in WINDOWS} | {"weights": weights | learned}


def _main_consumer(found: dict[str, Any]) -> str:
    if (found["unseen_percent"] or 0) > found["used_percent"] / 2 or not found["by_session"]:
        return "use that CacheLane did not see, such as another machine or the web app"
    agents = [row for row in found["by_agent_type"] if row["agent_type"]]
    if agents and agents[0]["percent"] > found["used_percent"] / 2:
        return f"{agents[0]['agent_type']} sub-agents ({agents[0]['percent']:.0f} points)"
    top = found["by_session"][0]
    place = f" in {os.path.basename(top['project'])}" if top["project"] else ""
    return f"session {top['session'][:8]}{place}, on {found['by_model'][0]['model']} ({top['percent']:.0f} points)"


def take_notice(db: Connection, now: float) -> str:
    """A warning that the pace will hit a limit, once for each window."""
    for kind in WINDOWS:
        found, last = standing(db, kind, now), readings.latest(db, kind)
        if not (last and found and found["runs_out_at"] and _WORTH_A_NOTICE <= found["used_percent"] < 100):
            continue
        if db.execute("SELECT 1 FROM readings WHERE kind = ? AND at >= ? AND noticed", (kind, _start(last))).fetchone():
            continue
        db.execute("UPDATE readings SET noticed = 1 WHERE id = ?", (last["id"],))
        consumer = _main_consumer(window(db, kind, readings.fit(db), now) or {})
        return (
            f"CacheLane: at this pace your {words.window_name(kind)} limit runs out at "
            f"{words.clock(found['runs_out_at'], now)}, "
            f"before it resets at {words.clock(found['resets_at'], now)}. The largest user is {consumer}. "
            "/cachelane shows more."
        )
    return ""


def history(db: Connection, kind: str, since: float) -> list[dict[str, Any]]:
    query = (
        "SELECT at, percent, resets_at, since IS NULL AS is_first FROM readings WHERE kind = ? AND at >= ? ORDER BY id"
    )
    return [dict(row) for row in db.execute(query, (kind, since))]
