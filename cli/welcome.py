"""Bare `cachelane`: what runs, this week's spend or limit, what was saved, and the one best next step."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from sqlite3 import Connection

from cachelane.cli import terminal, views
from cachelane.core import VERSION, words
from cachelane.store import config as configs
from cachelane.store import limits, paths, stats
from cachelane.store import scope as scopes
from cachelane.store.database import DAY
from cachelane.store.standing import NOT_INSTALLED, Standing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ENOUGH_TO_TUNE = 100  # turns in a week


def last_week(db: Connection, now: float) -> dict[str, Any]:
    return stats.summary(db, scopes.between(db, now - 7 * DAY))


def next_step(standing: Standing, week: dict[str, Any], windows: dict[str, dict[str, Any]]) -> str:
    if standing.no_plugin == NOT_INSTALLED and standing.no_proxy and not standing.has_hooks:
        return "`cachelane install` starts the saving."
    if standing.problem or (standing.no_plugin and standing.no_proxy):
        return "`cachelane doctor` names what is in the way, and the fix."
    if not standing.config.may_change_context:
        return "`cachelane enable` turns the saving back on."
    if any(window["runs_out_at"] for window in windows.values()):
        return "`cachelane limits` shows what is using up your limit."
    if not week["plugin_requests"] and not week["proxied_requests"]:
        return "work as usual in a new Claude Code window."
    if week["turns"] >= _ENOUGH_TO_TUNE and not os.path.exists(paths.claude(*paths.TUNING_RECORD)):
        return "`cachelane tune` finds settings that would save more."
    return "`cachelane limits` shows where your limit goes." if windows else "`cachelane report` shows where it went."


def _spend(week: dict[str, Any]) -> str:
    if not week["turns"]:
        return "no use"
    amounts = [f"{amount} {label}" for label, amount in words.spend(week).items()]
    return f"{' and '.join(amounts)}, in {words.counted(week['turns'], 'turn')}"


def _rows(db: Connection, standing: Standing, now: float) -> list[tuple[str, str]]:
    week = last_week(db, now)
    windows = limits.standings(limits.own_meter(db), now)
    has_worked = week["plugin_requests"] or week["proxied_requests"]
    rows = [("Running", standing.running or "nothing"), *words.limit_rows(windows, now), ("Last 7 days", _spend(week))]
    rows.append(("Saved", words.saving(week).removeprefix("saved ") if has_worked else "nothing yet"))
    return [*rows, ("Next", next_step(standing, week, windows))]


def show(_: Namespace) -> None:
    standing = Standing(configs.load_or_last_good(), os.getcwd())
    rows = views.read(lambda db: _rows(db, standing, time.time()))
    terminal.say(f"CacheLane {VERSION}", "", *terminal.table_lines(rows), "", "`cachelane --help` lists the commands.")
