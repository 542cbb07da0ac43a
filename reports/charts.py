"""The report's charts, as shapes in a box of 1000 by 100 that the page stretches to fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cachelane.core import words

WIDTH, HEIGHT, WIDEST_BAR = 1000, 100, 50
PAUSE_SECONDS = 300
Rows = list[dict[str, Any]]


class Bar(NamedTuple):
    tip: str
    parts: Sequence[tuple[str, float]]  # colour and size, from the bottom up
    marks: Sequence[str] = ()


class Chart(NamedTuple):
    title: str
    top: str
    span: tuple[str, str]
    key: dict[str, str]  # what each colour means
    bars: Rows
    lines: Sequence[tuple[str, str]] = ()  # colour and points


def _placed(bars: list[Bar]) -> tuple[float, Rows]:
    top, step = max(sum(size for _, size in bar.parts) for bar in bars) or 1, WIDTH / len(bars)
    width, placed = min(step * 0.85, WIDEST_BAR), []
    for number, bar in enumerate(bars):
        boxes, base = [], 0.0
        for colour, size in bar.parts:
            base += size
            boxes += [(colour, round(HEIGHT * (1 - base / top), 2), round(HEIGHT * size / top, 2))] * bool(size)
        left = round(step * (number + 0.5) - width / 2, 2)
        placed.append({"tip": bar.tip, "x": left, "width": round(width, 2), "boxes": boxes, "marks": bar.marks})
    return top, placed


def days(rows: Rows, *, is_replay: bool = False) -> list[Chart]:
    """Each row has a `day`, and the dollars `paid` and `saved`."""
    bars = []
    for row in rows:
        paid, saved = max(0, row["paid"]), row["saved"]
        parts = ("read", max(0, paid + min(saved, 0))), ("saved" if saved > 0 else "loss", abs(saved))
        bars.append(Bar(f"{row['day']}: paid {words.dollars(paid)}, {words.gain(saved)}", parts))
    if not bars:
        return []
    top, placed = _placed(bars)
    key = {"read": "Would pay", "saved": "Would save"} if is_replay else {"read": "Paid", "saved": "Saved"}
    return [
        Chart("Each day of use", words.dollars(top), (rows[0]["day"], rows[-1]["day"]), key | {"loss": "Loss"}, placed)
    ]


def _turn_chart(title: str, turns: Rows, parts: list[list[tuple[str, float]]], key: dict[str, str]) -> list[Chart]:
    bars, last = [], 0.0
    for turn, sizes in zip(turns, parts, strict=True):
        pause = turn["at"] - last if last and turn["kind"] == "turn" else 0
        last = turn["at"] if turn["kind"] == "turn" else last
        marks = ["pause"] * (pause > PAUSE_SECONDS) + ["compaction"] * bool(turn["compacted"])
        notes = [
            f"{sum(size for _, size in sizes):,} tokens",
            *[f"after a pause of {words.duration(pause)}"] * (pause > PAUSE_SECONDS),
        ]
        tip = f"{words.moment(turn['at'])}: {', '.join(filter(None, [*notes, turn['cause']]))}"
        bars.append(Bar(tip, sizes, marks + ["saved"] * bool(turn["pruned_blocks"])))
    if not bars:
        return []
    top, placed = _placed(bars)
    used = {colour for bar in bars for colour in (*bar.marks, *(colour for colour, size in bar.parts if size))}
    key |= {"pause": "Pause over 5 minutes", "compaction": "Compaction", "saved": "Pruning"}
    span = words.moment(turns[0]["at"]), words.moment(turns[-1]["at"])
    return [
        Chart(title, f"{top:,} tokens", span, {colour: name for colour, name in key.items() if colour in used}, placed)
    ]


def requests(turns: Rows, which: str) -> list[Chart]:
    parts = [
        [("ping" if turn["kind"] == "ping" else "read", turn["cache_read"]), ("write", turn["written"])]
        for turn in turns
    ]
    key = {"read": "Read from the cache", "write": "Paid in full or written", "ping": "Ping"}
    return _turn_chart(f"Request by request, in the {which} session", turns, parts, key)


def context(turns: Rows) -> list[Chart]:
    key = dict(zip(("fixed", "write", "ping", "read"), words.CONTEXT_NAMES.values(), strict=True))
    parts = [list(zip(key, turn["context"], strict=True)) for turn in turns]
    return _turn_chart("What fills the context, in the costliest session", turns, parts, key)


def limits(readings: dict[str, Rows]) -> list[Chart]:
    """One line for each window, from its first reading to its last."""
    if not (times := [row["at"] for rows in readings.values() for row in rows]):
        return []
    first, last, lines = min(times), max(times), list[list[str]]()
    colours = dict(zip(words.WINDOW_NAMES, ("write", "read"), strict=True))
    for kind, rows in readings.items():
        for number, row in enumerate(rows):
            point = f"{WIDTH * (row['at'] - first) / (last - first or 1):.1f},{HEIGHT - min(100, row['percent']):.1f} "
            if row["is_first"] or not number:
                lines.append([colours[kind], point])
            lines[-1].append(point)
    key = {colour: f"{words.WINDOW_NAMES[kind].capitalize()} limit" for kind, colour in colours.items()}
    drawn = [(colour, "".join(points)) for colour, *points in lines]
    return [Chart("Your limits", "100% used", (words.moment(first), words.moment(last)), key, [], drawn)]
