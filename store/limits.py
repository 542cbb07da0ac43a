"""Where a plan's limits stand, when the present pace will reach them, and what is left for each day."""

from __future__ import annotations

import time
from sqlite3 import Connection, Row

from cachelane.core import meter as weighing
from cachelane.core import week
from cachelane.core.week import DAY, HOUR, WEEK, Rhythm
from cachelane.store import accounts, consumers, pacing, readings
from cachelane.store.meter import LEFT_BY_A_RESET, Meter
from cachelane.store.readings import FIVE_HOUR, SEVEN_DAY, WINDOWS

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

PAST_WEEKS = 4  # that show a person's rhythm and usual week
_PACE_SECONDS = {FIVE_HOUR: HOUR, SEVEN_DAY: 3 * DAY}  # the week's pace has to span some nights
_OTHER_FIELDS = "weights", "extra_usage", "pace", "note"  # of the report, beside the windows


def own_meter(db: Connection) -> Meter:
    return Meter(db, accounts.current())


def window_start(meter: Meter, last: Row) -> float:
    """A meter can be reset early, with no change to its window. One that falls only part way has a higher limit."""
    start = float((last["resets_at"] or last["at"]) - readings.length(last["kind"]))
    first = meter.first_of_its_run(last)
    before = meter.latest(last["kind"], first["at"] - 1e-3)
    if before and first["percent"] < LEFT_BY_A_RESET * before["percent"]:
        return max(start, float(before["at"]))
    return start


def _recent_rise(meter: Meter, last: Row, start: float, now: float) -> tuple[float, float]:
    """How far the meter has risen lately, and since when."""
    kind = last["kind"]
    seconds = _PACE_SECONDS[readings.family(kind)]
    first = meter.first_of_its_run(last)
    since = now - seconds
    earlier = meter.latest(kind, since) if first["at"] <= since else None
    if earlier:
        return last["percent"] - earlier["percent"], since
    if kind == FIVE_HOUR and now - first["at"] >= seconds / 6:
        return last["percent"] - first["percent"], first["at"]
    return last["percent"], start  # too few readings, so the whole window's average stands in


def _usual_week(meter: Meter, kind: str, past: list[tuple[float, float]], start: float, used: float) -> float | None:
    """The points of this person's past weeks, on today's meter."""
    if not past or start - past[0][0] < WEEK - 2 * DAY:
        return None
    points, _ = consumers.scale(meter, kind, weighing.PUBLISHED)
    if points is None:
        seen = sum([quota for _, quota in consumers.hourly(meter, kind, weighing.PUBLISHED, start, start + WEEK)])
        points = consumers.likely_scale(kind, used, seen)
    weeks = max(1, round((start - past[0][0]) / WEEK + 0.2))
    return points and points * sum([quota for _, quota in past]) / weeks


def _risen_since(meter: Meter, rhythm: Rhythm, before: Row, morning: float, last: Row) -> float:
    """The rise up to today's first reading may be from days of use elsewhere, so it is spread over the time between."""
    for first in meter.select("*", "kind = :kind AND at > :at ORDER BY at, id LIMIT 1", kind=last["kind"], at=morning):
        todays = rhythm.share(morning, first["at"]) / rhythm.share(before["at"], first["at"])
        return float(last["percent"] - first["percent"] + todays * (first["percent"] - before["percent"]))
    return 0.0


def _used_today(meter: Meter, rhythm: Rhythm, last: Row, start: float, now: float) -> float:
    """Where the meter was not read before today, today's part of the tokens stands in."""
    morning = week.midnight(now)
    if start >= morning:
        return float(last["percent"])
    kind = last["kind"]
    first = meter.first_of_its_run(last)
    if first["at"] < morning and (before := meter.latest(kind, morning)):
        return _risen_since(meter, rhythm, before, morning, last)
    earlier, today = (
        sum([consumers.quota_of(weighing.PUBLISHED, row) for row in consumers.use(meter, kind, *span)])
        for span in ((start, morning), (morning, first["at"]))
    )
    points = consumers.likely_scale(kind, first["percent"], earlier + today) or 0
    return float(last["percent"] - first["percent"] + points * today)


def _weekly_outlook(meter: Meter, last: Row, start: float, now: float) -> dict[str, Any]:
    kind = last["kind"]
    used = last["percent"]
    end = last["resets_at"]
    past = consumers.hourly(meter, kind, weighing.PUBLISHED, start - PAST_WEEKS * WEEK, start)
    rhythm = Rhythm(past)
    rise, since = _recent_rise(meter, last, start, now)
    rate = week.weekly_rate(rise, rhythm.share(since, now), _usual_week(meter, kind, past, start, used))
    today = _used_today(meter, rhythm, last, start, now)
    days = [
        {"day": time.strftime("%Y-%m-%d", time.localtime(week.midnight(now, number))), "percent": round(points, 1)}
        for number, points in enumerate(week.allowance(rhythm, used, today, now, (start, end)))
    ]
    return {
        "forecast_percent": round(used + rate * rhythm.share(now, end), 1),
        "runs_out_at": rhythm.reaches((100 - used) / rate, now, end) if rate > 0 else None,
        "today_percent": round(today, 1),
        "allowance": days,
    }


def _short_outlook(meter: Meter, last: Row, start: float, now: float) -> dict[str, Any]:
    rise, since = _recent_rise(meter, last, start, now)
    rate = rise / (now - since) if now > since else 0
    forecast = last["percent"] + rate * (last["resets_at"] - now)
    runs_out_at = now + (100 - last["percent"]) / rate if rate > 0 and forecast > 100 else None
    return {"forecast_percent": round(forecast, 1), "runs_out_at": runs_out_at}


def standing(meter: Meter, kind: str, now: float) -> dict[str, Any] | None:
    last = meter.latest(kind)
    if not last:
        return None
    now = max(now, last["at"])
    has_reset = now >= (last["resets_at"] or last["at"] + readings.length(kind))
    found = {
        "used_percent": 0.0 if has_reset else last["percent"],
        "read_at": last["at"],
        "starts_at": None if has_reset else window_start(meter, last),
        "resets_at": None if has_reset else last["resets_at"] or None,
        "has_reset": has_reset,
        "forecast_percent": None,
        "runs_out_at": None,
    }
    family = readings.family(kind)
    if not has_reset and last["percent"] >= 100:
        found["runs_out_at"] = last["at"]
    elif found["resets_at"] and family and found["starts_at"] <= now:
        outlook = _weekly_outlook if family == SEVEN_DAY else _short_outlook
        found |= outlook(meter, last, found["starts_at"], now)
    return found


def standings(meter: Meter, now: float) -> dict[str, dict[str, Any]]:
    """Of each window that has been read. One of a model is dropped once it has lapsed."""
    found = {kind: window for kind in meter.kinds() if (window := standing(meter, kind, now))}
    return {kind: window for kind, window in found.items() if kind in WINDOWS or not window["has_reset"]}


def with_consumers(meter: Meter, kind: str, window: dict[str, Any], now: float) -> dict[str, Any]:
    end = max(now, window["read_at"]) + 1
    is_explained = window["starts_at"] is not None and readings.family(kind)
    return window | consumers.of(meter, kind, window["used_percent"], window["starts_at"] if is_explained else end, end)


def extra_usage(meter: Meter, now: float) -> dict[str, Any] | None:
    return consumers.extra_usage(meter, now - WEEK, now)


def report(meter: Meter, now: float) -> dict[str, Any]:
    fit = meter.fit
    weights = {
        "cache_read": round(fit.weights.read, 4),
        "cache_write": 1,
        "output": round(fit.weights.output, 2),
        "interval": {
            "cache_read": [round(fit.low.read, 4), round(fit.high.read, 4)],
            "output": [round(fit.low.output, 4), round(fit.high.output, 4)],
        },
        "fitted": fit.is_learned,
        "stretches": fit.stretches,
    }
    windows = {kind: with_consumers(meter, kind, window, now) for kind, window in standings(meter, now).items()}
    pace = {"in_force": pacing.in_force(meter, now), "steps": pacing.effects(meter)}
    return dict.fromkeys(WINDOWS) | windows | {"weights": weights, "extra_usage": extra_usage(meter, now), "pace": pace}


def windows_in(found: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Of a report."""
    return {kind: window for kind, window in found.items() if window and kind not in _OTHER_FIELDS}


def history(meter: Meter, kind: str, since: float) -> list[dict[str, Any]]:
    columns = "at, percent, resets_at, since IS NULL AS is_first"
    return [
        dict(row)
        for row in meter.select(columns, "kind = :kind AND at >= :since ORDER BY at, id", kind=kind, since=since)
    ]
