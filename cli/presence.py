"""`status`. It must feel instant, so it imports little."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from sqlite3 import Connection

from cachelane.cli import terminal, welcome
from cachelane.cli.views import read
from cachelane.core import VERSION, words
from cachelane.store import config as configs
from cachelane.store import health, limits
from cachelane.store.standing import NOT_INSTALLED, Standing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _status(db: Connection, standing: Standing, now: float) -> dict[str, Any]:
    week = welcome.last_week(db, now)
    windows = limits.standings(limits.own_meter(db), now)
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
    standing = Standing(configs.load_or_last_good(), os.getcwd())
    now = time.time()
    status = read(lambda db: _status(db, standing, now))
    if options.json:
        terminal.show_json(status)
        return
    terminal.say(*status["lines"])
    if options.limits:
        from cachelane.cli import limits as shown

        if more := read(lambda db: shown.lines(db, standing.config, now)):
            terminal.say("", *more)
