"""Commands that watch live traffic."""

from __future__ import annotations

import os
import random
import sys
import time
from argparse import Namespace
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

from cachelane.cli import terminal, views
from cachelane.cli.stats import session_lines
from cachelane.core import CacheLaneError, words
from cachelane.reports import experiment
from cachelane.store import config as configs
from cachelane.store import database, explain, link, stats
from cachelane.store.scope import Scope, resolve

RECENT_TURNS, RENEWAL_SECONDS = 10, 5


def _running(db: Connection) -> dict[str, Any] | None:
    """This project's latest session, or else the latest of all."""
    here = resolve(db, "session", None, os.getcwd())
    found = stats.sessions(db, here if here.session else Scope(), 1)
    return found[0] | {"recent": explain.timeline(db, found[0]["session_id"], RECENT_TURNS)} if found else None


def _session_lines(session: dict[str, Any] | None) -> list[str]:
    if not session:
        return ["No session is recorded yet."]
    turns = (
        (
            time.strftime("%H:%M:%S", time.localtime(turn["at"])),
            turn["kind"],
            f"{turn['cache_read']:,}",
            f"{turn['written']:,}",
            turn["pruned_blocks"],
            turn["cause"],
        )
        for turn in session["recent"]
    )
    return [
        f"Session {session['session_id']}  {words.warmth(session, time.time())}",
        "",
        *terminal.table_lines(words.summary_rows(session)),
        "",
        *terminal.table_lines(turns, ("Time", "Kind", "Read", "Written", "Pruned", "Miss")),
    ]


def live_report(options: Namespace) -> None:
    session = views.read(_running)
    if options.json:
        terminal.show_json(session)
    else:
        terminal.say(*_session_lines(session))


def _dashboard_lines(db: Connection) -> list[str]:
    day = Scope(since=time.time() - database.DAY)
    state = link.Daemon(configs.load_or_last_good()).ask(timeout=0.5)[0]
    sessions = stats.sessions(db, day, 5)
    return [
        f"CacheLane  proxy {'running' if state == link.OURS else 'not running'}  "
        f"last 24 hours: {words.saving(stats.summary(db, day))}",
        "",
        *_session_lines(_running(db)),
        "",
        *(session_lines(db, sessions) if sessions else []),
    ]


def dashboard(options: Namespace) -> None:
    views.catch_up()
    if options.once or not sys.stdout.isatty():
        terminal.say(*database.read(_dashboard_lines))
        return
    from rich.live import Live
    from rich.text import Text

    with suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as live:
        while True:
            lines = [*map(terminal.plain, database.read(_dashboard_lines)), "", "Ctrl-C leaves."]
            live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(1)


def _run_phases(daemon: link.Daemon, count: int, length: float) -> list[experiment.Phase]:
    """Each pair of phases comes in random order, since a session's cost per turn grows with time."""
    phases: list[experiment.Phase] = []
    order = [optimised for _ in range(0, count, 2) for optimised in random.sample([True, False], 2)]
    try:
        for number, optimised in enumerate(order[:count], 1):
            print(f"Phase {number} of {count}: optimisation {'on' if optimised else 'off'}", file=sys.stderr)
            start = time.time()
            while (left := start + length - time.time()) > 0:
                # A short lease, so that optimisation comes back by itself if this command is killed.
                daemon.ask("relay_only", {"seconds": 0 if optimised else 3 * RENEWAL_SECONDS})
                time.sleep(min(left, RENEWAL_SECONDS))
            phases.append(experiment.Phase(start, time.time(), optimised))
    except KeyboardInterrupt:
        print("Stopped early; the finished phases count.", file=sys.stderr)
    daemon.ask("relay_only", {"seconds": 0})
    return phases


def ab_test(options: Namespace) -> None:
    daemon = link.Daemon(configs.load_or_last_good())
    if daemon.ask()[0] != link.OURS:
        raise CacheLaneError("the proxy is not running; open a Claude Code window first")
    phases = _run_phases(daemon, options.phases, options.length)
    result = views.read(lambda db: experiment.compare(db, phases))
    if options.json:
        terminal.show_json(result)
        return
    terminal.say(f"Phases with traffic: {result['phases_on']} on, {result['phases_off']} off.")
    if not result["interval_95"]:
        terminal.say("That is too few to compare: each side needs at least two.")
        return
    low, high = result["interval_95"]
    terminal.say(
        f"Saved per turn: {words.percent(result['saved'])} "
        f"(95% interval {words.percent(low)} to {words.percent(high)})."
    )
    if low < 0 < high:
        terminal.say("The interval includes zero, so this run shows no difference. More or longer phases narrow it.")
