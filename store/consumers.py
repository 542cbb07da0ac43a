"""What used a window of a plan's limit, in points of its meter, and what was billed beyond the limit."""

from __future__ import annotations

from sqlite3 import Row

from cachelane.core import meter as weighing
from cachelane.core.meter import Weights
from cachelane.store import readings
from cachelane.store.database import SLOT
from cachelane.store.meter import Meter, model_of
from cachelane.store.metered import WEIGHED, on_account
from cachelane.store.readings import FIVE_HOUR, SEVEN_DAY
from cachelane.store.scope import Scope

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

    Rows = list[dict[str, Any]]

MOST_ROWS = 10
MOST_TURNS = 5
_FEWEST_STRETCHES = 3  # one or two may be another machine's use
_TICK = 0.05  # points
_ROUNDING = 1.5  # points
# Points for a dollar's worth of new input, on a plan smaller than any that is known. No use is blamed for more.
_MOST_POINTS = {FIVE_HOUR: 25, SEVEN_DAY: 2.5}


def _within_the_plan(meter: Meter, start: float, end: float) -> list[tuple[float, float]]:
    spans = []
    for first, last in meter.extra_spans():
        if first < end and start < last:
            spans.append((start, max(start, first)))
            start = last
    return [span for span in (*spans, (start, end)) if span[0] < span[1]]


def _joined(scope: Scope) -> str:
    return f"{scope.slots} CROSS JOIN sessions ON id = session WHERE {on_account(':account', f'(slot + 1) * {SLOT}')}"


def use(meter: Meter, kind: str, start: float, end: float) -> list[Row]:
    """By session, model and kind of agent. Extra usage is left out."""
    sums = ", ".join(f"total({name}) AS {name}" for name in WEIGHED)
    rows: list[Row] = []
    for first, last in _within_the_plan(meter, start, end):
        scope = Scope(since=first, until=last)
        query = (
            f"SELECT session, model, agent_type, workspace, {sums} FROM {_joined(scope)} "
            "AND instr(model, :models) GROUP BY 1, 2, 3"
        )
        rows += meter.db.execute(query, scope.parameters | {"account": meter.account, "models": model_of(kind)})
    return rows


def quota_of(weights: Weights, row: Row) -> float:
    return weighing.quota(weights, row["written"], row["read"], row["spoken"])


def hourly(meter: Meter, kind: str, weights: Weights, start: float, end: float) -> list[tuple[float, float]]:
    """The start of each hour with use, and its quota."""
    query = (
        f"SELECT slot / 4 * 3600, total(written + :read * read + :output * spoken) FROM slots "
        f"CROSS JOIN sessions ON id = session WHERE slot >= :first AND slot < :last AND instr(model, :models) "
        f"AND {on_account(':account', f'slot * {SLOT}')} GROUP BY 1"
    )
    span = {"first": start // SLOT, "last": end // SLOT, "account": meter.account, "models": model_of(kind)}
    return [tuple(row) for row in meter.db.execute(query, span | weights._asdict())]


def scale(meter: Meter, kind: str, weights: Weights) -> tuple[float | None, float]:
    """Points for a unit of quota, and the relative doubt in that. None while there is too little to go by."""
    for points in 0, _TICK:
        stretches = [stretch for stretch in meter.stretches(kind, points) if stretch.written]
        if len(stretches) >= _FEWEST_STRETCHES:
            return weighing.scale(weights, stretches)
    return None, 0


def likely_scale(kind: str, used: float, seen: float) -> float | None:
    """Before `scale` is known: as if all the use were ours, as far as that is possible."""
    return min(used / seen, _MOST_POINTS[readings.family(kind)]) if seen else None


def _unseen(meter: Meter, kind: str, used: float, seen: float) -> float | None:
    """Points of the meter that our tokens do not explain; None if they may all be ours, for all that is known."""
    if not seen:
        return used
    points, slack = scale(meter, kind, meter.fit.weights)
    if points is None:
        missing = used - _MOST_POINTS[readings.family(kind)] * seen
        return missing if missing > _ROUNDING else None
    missing = used - points * seen
    return missing if missing > _ROUNDING + slack * points * seen else 0.0


def _costliest(meter: Meter, kind: str, start: float, end: float) -> list[Row]:
    """Only the quarter hours with the largest requests are looked into."""
    quota = f"{WEIGHED['written']} + :read * {WEIGHED['read']} + :output * {WEIGHED['spoken']}"
    peaks = (
        f"SELECT slot, session FROM slots CROSS JOIN sessions ON id = session WHERE slot >= :first AND slot <= :last "
        f"AND instr(model, :models) AND {on_account(':account', f'slot * {SLOT}')} ORDER BY peak DESC LIMIT 20"
    )
    query = (
        f"SELECT at, turns.session, model, agent_type, cause, {quota} AS quota FROM (SELECT DISTINCT * FROM ({peaks})) "
        f"AS peak CROSS JOIN turns ON turns.session = peak.session AND at >= max(:start, slot * {SLOT}) "
        f"AND at < min(:end, (slot + 1) * {SLOT}) AND instr(model, :models) ORDER BY quota DESC LIMIT {MOST_TURNS}"
    )
    fixed = meter.fit.weights._asdict() | {"account": meter.account, "models": model_of(kind)}
    rows: list[Row] = []
    for first, last in _within_the_plan(meter, start, end):
        rows += meter.db.execute(
            query, fixed | {"start": first, "end": last, "first": first // SLOT, "last": last // SLOT}
        )
    return sorted(rows, key=lambda row: -row["quota"])[:MOST_TURNS]


def _ranked(name: str, parts: list[tuple[str, float]]) -> Rows:
    sums: dict[str, float] = {}
    for label, points in parts:
        sums[label] = sums.get(label, 0) + points
    top = sorted(sums.items(), key=lambda item: -item[1])[:MOST_ROWS]
    return [{name: label, "percent": round(points, 2)} for label, points in top if points]


def of(meter: Meter, kind: str, used: float, start: float, end: float) -> dict[str, Any]:
    """Each `percent` is points of the meter, so that a list and the unseen use add up to `used`."""
    weights = meter.fit.weights
    rows = use(meter, kind, start, end)
    seen = sum([quota_of(weights, row) for row in rows])
    unseen = _unseen(meter, kind, used, seen)
    points = (used - (unseen or 0)) / seen if seen else 0
    found: dict[str, Any] = {"unseen_percent": unseen and round(unseen, 2)}
    columns = {"session": "session", "project": "workspace", "model": "model", "agent_type": "agent_type"}
    for name, column in columns.items():
        found[f"by_{name}"] = _ranked(name, [(row[column] or "", points * quota_of(weights, row)) for row in rows])
    projects = {row["session"]: row["workspace"] or "" for row in rows}
    for ranked in found["by_session"]:
        ranked["project"] = projects[ranked["session"]]
    classes = ("cache_write", "written", 1), ("cache_read", "read", weights.read), ("output", "spoken", weights.output)
    parts = [(name, points * row[column] * weight) for name, column, weight in classes for row in rows]
    found["by_token_class"] = _ranked("token_class", parts)
    found["costliest_turns"] = [
        dict(zip(row.keys()[:-1], row, strict=False)) | {"percent": round(points * row["quota"], 2)}
        for row in (_costliest(meter, kind, start, end) if rows else ())
    ]
    return found


def extra_usage(meter: Meter, since: float, now: float) -> dict[str, Any] | None:
    """What was billed beyond the plan, at API prices."""
    found = {"usd": 0.0, "requests": 0, "since": 0.0, "is_running": False}
    for first, last in meter.extra_spans():
        if last <= since:
            continue
        scope = Scope(since=max(first, since), until=last)
        query = f"SELECT total(paid_usd), total(requests) FROM {_joined(scope)}"
        usd, requests = meter.db.execute(query, scope.parameters | {"account": meter.account}).fetchone()
        if requests:
            found["usd"] = round(found["usd"] + usd, 6)
            found["requests"] += int(requests)
            found["since"] = found["since"] or scope.since
            found["is_running"] = now < last
    return found if found["requests"] else None
