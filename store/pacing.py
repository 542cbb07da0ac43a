"""Keeps the steps that `pace` has taken, and which were in force at each prompt, to show what each did."""

from __future__ import annotations

import json
from bisect import bisect_right

from cachelane.core.pace import STEPS
from cachelane.store import recall
from cachelane.store.meter import Meter
from cachelane.store.readings import WINDOWS

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

FEWEST_PROMPTS = 20
FEWEST_POINTS = 5
_LONGEST_TURN = 3600  # seconds; a later rise is not put down to the prompt
_PACE = "pace "


def save(meter: Meter, state: str) -> None:
    recall.learn(meter.db, _PACE + meter.account, state)


def stored(meter: Meter) -> bytes | None:
    return recall.learned(meter.db, _PACE + meter.account)


def in_force(meter: Meter, now: float) -> list[str]:
    try:
        state = json.loads(stored(meter) or "{}")
        return [step for step in STEPS if step in state["in_force"] and now < state["until"]]
    except (ValueError, KeyError, TypeError):
        return []


def note_prompt(meter: Meter, at: float, steps: Collection[str]) -> None:
    meter.db.execute("INSERT INTO prompts VALUES (?, ?, ?)", (meter.account, at, " ".join(steps)))


def _side(prompts: list[tuple[str, float]]) -> dict[str, Any]:
    points = sum([rise for _, rise in prompts])
    is_enough = len(prompts) >= FEWEST_PROMPTS and points >= FEWEST_POINTS
    return {"prompts": len(prompts), "percent_per_prompt": round(points / len(prompts), 3) if is_enough else None}


def effects(meter: Meter) -> dict[str, Any]:
    """The meter's rise for each prompt, with and without each step. A rise goes to the latest prompt before it."""
    kind = next((kind for kind in meter.kinds() if kind in WINDOWS), None)
    query = "SELECT at, steps FROM prompts WHERE account = ? ORDER BY at"
    prompts = meter.db.execute(query, (meter.account,)).fetchall()
    if not kind or not any(steps for _, steps in prompts):
        return {}
    times = [at for at, _ in prompts]
    rises = [0.0] * len(prompts)
    before = 0.0
    for at, percent, since in meter.select("at, percent, since", "kind = :kind ORDER BY at, id", kind=kind):
        number = bisect_right(times, at) - 1
        if since is not None and number >= 0 and at - max(times[number], since) < _LONGEST_TURN:
            rises[number] += percent - before
        before = percent
    spans = meter.extra_spans()
    counted = [
        (steps, rise)
        for (at, steps), rise in zip(prompts, rises, strict=True)
        if not any(first <= at < last for first, last in spans)
    ]
    return {
        step: {
            "window": kind,
            "with": _side([prompt for prompt in counted if step in prompt[0]]),
            "without": _side([prompt for prompt in counted if step not in prompt[0]]),
        }
        for step in STEPS
    }
