"""`status` and `limits`. Both must feel instant, so they import little."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from sqlite3 import Connection

from cachelane.cli import terminal, welcome
from cachelane.cli.views import read
from cachelane.core import VERSION, words
from cachelane.store import config as configs
from cachelane.store import health, limits, meter
from cachelane.store.standing import NOT_INSTALLED, Standing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NO_READINGS = (
    "No limit has been read yet. Only a Claude subscription has these limits. After `cachelane install`, send one "
    "prompt in a new Claude Code window. Where the plugin cannot load, `cachelane install --statusline` reads them too."
)
_MOST_ROWS = 5


def _points(percent: float) -> str:
    return f"{percent:.1f}%"


def _window_lines(kind: str, window: dict[str, Any], now: float) -> list[str]:
    name = words.window_name(kind).capitalize()
    if window["has_reset"]:
        return [f"{name} limit: reset since it was last read, at {words.moment(window['read_at'])}."]
    said = f"{name} limit: {window['used_percent']:.0f}% used"
    said += f", resets {words.clock(window['resets_at'], now)}." if window["resets_at"] else "."
    if window["used_percent"] >= 100:
        said += " It has run out."
    elif window["runs_out_at"]:
        said += f" At this pace it runs out at {words.clock(window['runs_out_at'], now)}."
    elif window["resets_at"]:
        said += " At this pace it lasts."
    labels = {
        "session": lambda row: f"{row['session'][:8]} {os.path.basename(row['project'])}",
        "project": lambda row: row["project"] or "unknown",
        "model": lambda row: row["model"],
        "agent_type": lambda row: row["agent_type"] or "main thread",
        "token_class": lambda row: words.TOKEN_NAMES[row["token_class"]],
    }
    titles = {"agent_type": "Thread", "token_class": "Tokens"}
    rows = [
        ("" if number else titles.get(part, part.capitalize()), label(row), _points(row["percent"]))  # type: ignore[no-untyped-call]
        for part, label in labels.items()
        for number, row in enumerate(window[f"by_{part}"][:_MOST_ROWS])
    ]
    for number, turn in enumerate(window["costliest_turns"][:3]):
        about = f"{words.clock(turn['at'], now)} in {turn['session'][:8]}" + f", {turn['cause']}" * bool(turn["cause"])
        rows.append(("" if number else "Costliest turns", about, _points(turn["percent"])))
    if unseen := window["unseen_percent"]:
        rows.append(("Not seen here", "another machine, the web app, or before CacheLane ran", _points(unseen)))
    unsure = "These may include use on another machine, which takes more readings to tell apart."
    table = terminal.table_lines(rows, ("By", "What used it", "Of the limit")) if rows else []
    return [said, *(f"  {line}" for line in table), *[f"  {unsure}"] * (unseen is None)]


def _tariff(weights: dict[str, Any]) -> str:
    reads, output = weights["interval"]["cache_read"], weights["interval"]["output"]
    source = (
        f"Fitted to {words.counted(weights['stretches'], 'rise')} of your meter"
        if weights["fitted"]
        else "The published estimate, until your meter shows more"
    )
    return (
        f"{source}: beside one token of new input, a cached one counts {weights['cache_read']:.3f} "
        f"({reads[0]:.3f} to {reads[1]:.3f}), and one of output {weights['output']:.1f} ({output[0]:.1f} "
        f"to {output[1]:.1f})."
    )


def _limit_lines(report: dict[str, Any], now: float) -> list[str]:
    lines = [line for kind in meter.WINDOWS if report[kind] for line in (*_window_lines(kind, report[kind], now), "")]
    return [*lines, _tariff(report["weights"])] if lines else []


def show_limits(options: Namespace) -> None:
    now = time.time()
    report = read(lambda db: limits.report(db, now))
    lines = _limit_lines(report, now)
    if options.json:
        terminal.show_json(report | {"note": None if lines else NO_READINGS})
    else:
        terminal.say(*lines or [NO_READINGS])


def _status(db: Connection, standing: Standing, now: float) -> dict[str, Any]:
    week = welcome.last_week(db, now)
    windows = limits.standings(db, now)
    paid = " and ".join(f"{amount} {label}" for label, amount in words.spend(week).items())
    saved = f"Last 7 days: {words.counted(week['turns'], 'turn')}, {paid}, {words.saving(week)}."
    if windows:
        last = f"Limits: {'; '.join(words.limit(kind, window, now) for kind, window in windows.items())}."
    elif standing.no_plugin == NOT_INSTALLED and not standing.has_hooks:
        last = "Next: `cachelane install`."
    elif standing.has_key:
        last = "Next: `cachelane tune` finds settings that would save more."
    else:
        last = "Limits: none read yet; `cachelane limits` says how to get them."
    last = f"Problem: {standing.problem}" if standing.problem else last
    off = health.off(db, now)
    lines = [f"CacheLane {VERSION}. {standing.hands}", *standing.switches(off)]
    return {
        "lines": [*lines, saved if week["turns"] else "Last 7 days: nothing is recorded.", last],
        "plugin": not standing.no_plugin,
        "proxy": not standing.no_proxy,
        "off": off | {name: why for name, why in standing.why.items() if why},
        "saved_share": week["saved_share"],
    }


def show_status(options: Namespace) -> None:
    standing, now = Standing(configs.load_or_last_good(), os.getcwd()), time.time()
    status = read(lambda db: _status(db, standing, now))
    if options.json:
        terminal.show_json(status)
        return
    more = _limit_lines(read(lambda db: limits.report(db, now)), now) if options.limits else []
    terminal.say(*status["lines"], *[""] * bool(more), *more)
