"""Compares phases of live traffic with and without optimisation."""

from __future__ import annotations

import math
import statistics
from sqlite3 import Connection
from typing import Any, NamedTuple

# Student's t for a two-sided 95% interval, by degrees of freedom. Between entries, the wider one is used.
_T_95 = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.14, 20: 2.09, 30: 2.05}


class Phase(NamedTuple):
    start: float
    end: float
    optimised: bool


def _cost_per_turn(db: Connection, phase: Phase) -> float | None:
    """A thread's first turn in a phase is left out: it pays for the switch, not for the phase."""
    rows = db.execute(
        "SELECT session, agent, kind, cost_units FROM turns WHERE source = 'proxy' AND at >= ? AND at < ? ORDER BY at",
        phase[:2],
    )
    switched, units, turns = set(), 0.0, 0
    for session, agent, kind, cost in rows:
        if (session, agent) in switched:
            units, turns = units + cost, turns + (kind == "turn")
        elif kind == "turn":
            switched.add((session, agent))
    return units / turns if turns and units else None


def compare(db: Connection, phases: list[Phase]) -> dict[str, Any]:
    """The phase is the unit, since turns within one are far from independent. Costs compare as ratios, so in logs."""
    costs = [(phase.optimised, _cost_per_turn(db, phase)) for phase in phases]
    on, off = ([math.log(cost) for optimised, cost in costs if cost and optimised is arm] for arm in (True, False))
    result: dict[str, Any] = {"phases_on": len(on), "phases_off": len(off), "saved": None, "interval_95": None}
    if on and off:
        difference = statistics.mean(on) - statistics.mean(off)
        result["saved"] = round(1 - math.exp(difference), 4)
    if len(on) > 1 and len(off) > 1:
        error = math.sqrt(statistics.variance(on) / len(on) + statistics.variance(off) / len(off))
        margin = error * _T_95[max(freedom for freedom in _T_95 if freedom < min(len(on), len(off)))]
        result["interval_95"] = [round(1 - math.exp(difference + side), 4) for side in (margin, -margin)]
    return result
