"""`cachelane limits`: where each limit stands, what used it, what is left for each day, and what `pace` did."""

from __future__ import annotations

import time
from argparse import Namespace
from sqlite3 import Connection

from cachelane.cli import terminal
from cachelane.cli.views import read
from cachelane.core import words
from cachelane.core.config import Config
from cachelane.core.pace import STEP_NAMES
from cachelane.history import titles
from cachelane.store import config as configs
from cachelane.store import limits, notices, readings, stats
from cachelane.store.scope import short_id

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NO_READINGS = (
    "No limit has been read yet. Only a Claude subscription has these limits. After `cachelane install`, send one "
    "prompt in a new Claude Code window. Where the plugin cannot load, `cachelane install --statusline` reads them too."
)
_MOST_ROWS = 5
_MOST_TURNS = 3
_PARTS = {"session": "Session", "project": "Project", "model": "Model", "agent_type": "Thread", "token_class": "Tokens"}


def _points(percent: float) -> str:
    return f"{percent:.1f}%"


def _headline(kind: str, window: dict[str, Any], now: float) -> str:
    title = words.window_title(kind)
    if window["has_reset"]:
        return f"{title}: reset since it was last read, at {words.moment(window['read_at'])}."
    said = f"{title}: {window['used_percent']:.0f}% used"
    said += f", resets {words.clock(window['resets_at'], now)}." if window["resets_at"] else "."
    if window["used_percent"] >= 100:
        return f"{said} It has run out."
    if window["runs_out_at"]:
        return f"{said} At this pace it runs out at {words.clock(window['runs_out_at'], now)}."
    if window["forecast_percent"] is not None:
        return f"{said} At this pace it lasts, and ends at {window['forecast_percent']:.0f}%."
    return said


def _allowance(window: dict[str, Any]) -> list[str]:
    if not window.get("allowance"):
        return []
    today, *later = window["allowance"]
    spare = today["percent"] - window["today_percent"]
    comparison = f"{spare:.1f}% is left" if spare >= 0 else f"that is {-spare:.1f}% over"
    said = [f"Today: {_points(window['today_percent'])} used of {_points(today['percent'])}; {comparison}."]
    if later:
        days = [f"{_weekday(day['day'])} {day['percent']:.0f}%" for day in later]
        said.append(f"Left for each day, by your usual hours: {', '.join(days)}.")
    return said


def _weekday(day: str) -> str:
    year, month, date = map(int, day.split("-"))
    return time.strftime("%a", time.localtime(time.mktime((year, month, date, 12, 0, 0, 0, 0, -1))))


def _label(db: Connection, part: str, row: dict[str, Any]) -> str:
    name: str = row[part]
    if part == "session":
        title = titles.of_session(stats.transcript_of(db, name))
        return " ".join(filter(None, [short_id(db, name), words.folder(row["project"]), title]))
    if part == "token_class":
        return words.TOKEN_NAMES[name]
    return name or ("main thread" if part == "agent_type" else "unknown")


def _consumers(db: Connection, window: dict[str, Any], now: float) -> list[str]:
    rows = [
        ("" if number else title, _label(db, part, row), _points(row["percent"]))
        for part, title in _PARTS.items()
        for number, row in enumerate(window[f"by_{part}"][:_MOST_ROWS])
    ]
    for number, turn in enumerate(window["costliest_turns"][:_MOST_TURNS]):
        about = f"{words.clock(turn['at'], now)} in {short_id(db, turn['session'])}"
        if turn["cause"]:
            about += f", {turn['cause']}"
        rows.append(("" if number else "Costliest turns", about, _points(turn["percent"])))
    if not rows and not window["unseen_percent"]:
        return []
    if window["unseen_percent"]:
        unseen = "another machine, the web app, or deleted transcripts"
        rows.append(("Not seen here", unseen, _points(window["unseen_percent"])))
    table = terminal.table_lines(rows, ("By", "What used it", "Of the limit"))
    if window["unseen_percent"] is None:
        return [*table, "These may include use on another machine, which takes more readings to tell apart."]
    return table


def _window(db: Connection, kind: str, window: dict[str, Any], now: float) -> list[str]:
    details = _allowance(window)
    if readings.family(kind):
        details += _consumers(db, window, now)
    return [_headline(kind, window, now), *(f"  {line}" for line in details), ""]


def _extra_usage(extra: dict[str, Any] | None, now: float) -> list[str]:
    if not extra:
        return []
    spent = f"{words.dollars(extra['usd'])} at API prices, for {words.counted(extra['requests'], 'request')}"
    return [f"Extra usage since {words.clock(extra['since'], now)}: {spent}.", ""]


def _per_prompt(side: dict[str, Any]) -> str:
    return f"{side['percent_per_prompt']:.2f}% ({words.counted(side['prompts'], 'prompt')})"


def _pace(pace: dict[str, Any]) -> list[str]:
    said = []
    if pace["in_force"]:
        said.append(f"Pace, for now: {'; '.join(STEP_NAMES[step] for step in pace['in_force'])}.")
    told = {
        step: effect
        for step, effect in pace["steps"].items()
        if effect["with"]["percent_per_prompt"] is not None and effect["without"]["percent_per_prompt"] is not None
    }
    if told:
        window = words.window_name(next(iter(told.values()))["window"])
        rows = [(STEP_NAMES[step], _per_prompt(one["with"]), _per_prompt(one["without"])) for step, one in told.items()]
        said.append(f"The {window} meter's rise for each prompt. Your work differed too, so this is no saving.")
        said += [f"  {line}" for line in terminal.table_lines(rows, ("Step", "With", "Without"))]
    return [*said, ""] if said else []


def _tariff(weights: dict[str, Any]) -> str:
    reads = weights["interval"]["cache_read"]
    output = weights["interval"]["output"]
    source = "The published estimate, until your meter shows more"
    if weights["fitted"]:
        source = f"Fitted to {words.counted(weights['stretches'], 'rise')} of your meter"
    return (
        f"{source}: beside one token of new input, a cached one counts {weights['cache_read']:.3f} "
        f"({reads[0]:.3f} to {reads[1]:.3f}), and one of output {weights['output']:.1f} ({output[0]:.1f} "
        f"to {output[1]:.1f})."
    )


def _report(db: Connection, config: Config, now: float) -> dict[str, Any]:
    report = limits.report(limits.own_meter(db), now)
    report["pace"]["enabled"] = config["pace.enabled"]
    if not config["pace.enabled"]:
        report["pace"]["in_force"] = []
    return report | {"note": None if limits.windows_in(report) else NO_READINGS}


def lines(db: Connection, config: Config, now: float) -> list[str]:
    """Empty without a reading."""
    report = _report(db, config, now)
    windows = limits.windows_in(report)
    if not windows:
        return []
    said = [line for kind, window in windows.items() for line in _window(db, kind, window, now)]
    said += _extra_usage(report["extra_usage"], now)
    if short := next((window for window in windows.values() if window["runs_out_at"]), None):
        said += [notices.remedy(short, is_pacing=config["pace.enabled"]), ""]
    return [*said, *_pace(report["pace"]), _tariff(report["weights"])]


def show(options: Namespace) -> None:
    now = time.time()
    config = configs.load_or_last_good()
    if options.json:
        terminal.show_json(read(lambda db: _report(db, config, now)))
    else:
        terminal.say(*read(lambda db: lines(db, config, now)) or [NO_READINGS])
