"""The report's charts, as shapes in a box of 1000 by 100 that the page stretches to fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple

from cachelane.core import words

WIDTH = 1000
HEIGHT = 100
WIDEST_BAR = 50
MOST_DAYS = 1100
MOST_TICKS = 4  # on the time axis, which must fit a phone
PAUSE_SECONDS = 300
_LIMIT_COLOURS = "write", "read", "ping", "saved", "fixed"
Rows = list[dict[str, Any]]


class Bar(NamedTuple):
    label: str  # on the time axis
    tip: str
    parts: Sequence[tuple[str, float]]  # colour and size, from the bottom up
    marks: Sequence[str] = ()


class Tick(NamedTuple):
    place: float  # percent, from the left or from the bottom
    label: str


class Chart(NamedTuple):
    title: str
    key: dict[str, str]  # what each colour means
    levels: list[Tick]
    times: list[Tick]
    tips: list[str]  # for equal strips, from left to right
    bars: Sequence[dict[str, Any]] = ()
    lines: Sequence[tuple[str, str]] = ()  # colour and points


def _levels(largest: float) -> list[float]:
    """Round numbers, from zero to the first that is not below the largest."""
    power = 10 ** math.floor(math.log10(largest / 4))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 4 * power * factor >= largest)
    return [step * number for number in range(math.ceil(largest / step) + 1)]


def _time_ticks(labels: list[str]) -> list[Tick]:
    every = math.ceil(len(labels) / MOST_TICKS)
    return [
        Tick(round(100 * (number + 0.5) / len(labels), 2), labels[number])
        for number in range(every // 2, len(labels), every)
    ]


def _placed(bar: Bar, number: int, step: float, top: float) -> dict[str, Any]:
    boxes = []
    base = 0.0
    for colour, size in bar.parts:
        base += size
        if size:
            boxes.append((colour, round(HEIGHT * (1 - base / top), 2), round(HEIGHT * size / top, 2)))
    width = min(step * 0.85, WIDEST_BAR)
    return {
        "x": round(step * (number + 0.5) - width / 2, 2),
        "width": round(width, 2),
        "boxes": boxes,
        "marks": bar.marks,
    }


def _bar_chart(title: str, bars: list[Bar], key: dict[str, str], named: Callable[[float], str]) -> list[Chart]:
    if not bars:
        return []
    levels = _levels(max(sum(size for _, size in bar.parts) for bar in bars) or 1)
    used = {colour for bar in bars for colour in (*bar.marks, *(colour for colour, size in bar.parts if size))}
    chart = Chart(
        title=title,
        key={colour: name for colour, name in key.items() if colour in used},
        levels=[Tick(round(100 * level / levels[-1], 2), named(level)) for level in levels],
        times=_time_ticks([bar.label for bar in bars]),
        tips=[bar.tip for bar in bars],
        bars=[_placed(bar, number, WIDTH / len(bars), levels[-1]) for number, bar in enumerate(bars)],
    )
    return [chart]


def _every_day(rows: Rows) -> Rows:
    known = {row["day"]: row for row in rows}
    last = date.fromisoformat(max(known))
    count = min(MOST_DAYS, (last - date.fromisoformat(min(known))).days + 1)
    days = (str(last - timedelta(back)) for back in reversed(range(count)))
    return [known.get(day) or {"day": day, "paid": 0, "saved": 0} for day in days]


def _round_dollars(amount: float) -> str:
    return f"${amount:,.0f}" if amount == round(amount) else f"${round(amount, 6):g}"


def _round_tokens(tokens: float) -> str:
    return f"{tokens / 1000:g}k" if tokens >= 1000 else f"{tokens:g}"


def days(rows: Rows, *, is_replay: bool = False, at_api_prices: bool = False) -> list[Chart]:
    """Each row has a `day`, and the dollars `paid` and `saved`."""
    key = {"read": "At API prices" if at_api_prices else "Paid", "saved": "Saved", "loss": "Loss"}
    if is_replay:
        key |= {"read": "Would pay", "saved": "Would save"}
    bars = []
    for row in _every_day(rows) if rows else ():
        paid = max(0, row["paid"])
        saved = row["saved"]
        tip = f"{row['day']}: {key['read']} {words.dollars(paid)}"
        if saved:
            tip += f", {words.gain(saved, ('would save', 'would lose') if is_replay else ('saved', 'lost'))}"
        parts = ("read", max(0, paid + min(saved, 0))), ("saved" if saved > 0 else "loss", abs(saved))
        day = date.fromisoformat(row["day"])
        bars.append(Bar(f"{day:%b} {day.day}", tip, parts))
    return _bar_chart("Each day", bars, key, _round_dollars)


def _turn_bar(turn: dict[str, Any], parts: list[tuple[str, float]], pause: float) -> Bar:
    notes = [f"{sum(size for _, size in parts):,} tokens"]
    marks = []
    if pause > PAUSE_SECONDS:
        notes.append(f"after a pause of {words.duration(pause)}")
        marks.append("pause")
    if turn["cause"]:
        notes.append(turn["cause"])
    if turn["compacted"]:
        marks.append("compaction")
    if turn["pruned_blocks"]:
        marks.append("saved")
    moment = words.moment(turn["at"])
    return Bar(moment[-5:], f"{moment}: {', '.join(notes)}", parts, marks)


def _turn_chart(title: str, turns: Rows, parts: list[list[tuple[str, float]]], key: dict[str, str]) -> list[Chart]:
    bars = []
    last = 0.0
    for turn, sizes in zip(turns, parts, strict=True):
        is_turn = turn["kind"] == "turn"
        bars.append(_turn_bar(turn, sizes, pause=turn["at"] - last if last and is_turn else 0))
        if is_turn:
            last = turn["at"]
    marks = {"pause": "Pause over 5 minutes", "compaction": "Compaction", "saved": "Pruning"}
    return _bar_chart(title, bars, key | marks, _round_tokens)


def requests(turns: Rows, session: str) -> list[Chart]:
    parts = [
        [("ping" if turn["kind"] == "ping" else "read", turn["cache_read"]), ("write", turn["written"])]
        for turn in turns
    ]
    key = {"read": "Read from the cache", "write": "Paid in full or written", "ping": "Ping"}
    return _turn_chart(f"Request by request, in tokens, in session {session}", turns, parts, key)


def context(turns: Rows, session: str) -> list[Chart]:
    key = dict(zip(("fixed", "write", "ping", "read"), words.CONTEXT_NAMES.values(), strict=True))
    parts = [list(zip(key, turn["context"], strict=True)) for turn in turns]
    return _turn_chart(f"What fills the context, in tokens, in session {session}", turns, parts, key)


def _limit_tip(readings: dict[str, Rows], at: float) -> str:
    said = []
    for kind, rows in readings.items():
        last = next((row for row in reversed(rows) if row["at"] <= at), None)
        if last:
            percent = 0 if 0 < last["resets_at"] < at else last["percent"]
            said.append(f"{words.window_name(kind)} {percent:.0f}%")
    return f"{words.moment(at)}: {', '.join(said)}"


def limits(readings: dict[str, Rows]) -> list[Chart]:
    """One line for each window, from its first reading to its last."""
    times = [row["at"] for rows in readings.values() for row in rows]
    if not times:
        return []
    first = min(times)
    length = max(times) - first or 1
    colours = {kind: _LIMIT_COLOURS[number % len(_LIMIT_COLOURS)] for number, kind in enumerate(readings)}
    lines: list[list[str]] = []
    for kind, rows in readings.items():
        for number, row in enumerate(rows):
            point = f"{WIDTH * (row['at'] - first) / length:.1f},{HEIGHT - min(100, row['percent']):.1f} "
            if row["is_first"] or not number:
                lines.append([colours[kind], point])
            lines[-1].append(point)
    strips = [first + length * (number + 1) / 100 for number in range(100)]
    chart = Chart(
        title="Your limits",
        key={colour: f"{words.window_name(kind).capitalize()} limit" for kind, colour in colours.items()},
        levels=[Tick(level, f"{level}%") for level in range(0, 101, 25)],
        times=_time_ticks([words.moment(at)[5:10] if length > 3 * 86400 else words.moment(at)[-5:] for at in strips]),
        tips=[_limit_tip(readings, at) for at in strips],
        lines=[(colour, "".join(points)) for colour, *points in lines],
    )
    return [chart]
