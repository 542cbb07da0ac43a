"""What `audit`, `tune` and `report` share: reading the sessions' transcripts, and replaying them."""

from __future__ import annotations

import sys
from argparse import Namespace
from sqlite3 import Connection
from typing import TYPE_CHECKING, Any

from cachelane.cli import progress, terminal, views
from cachelane.core import words
from cachelane.core.models import ModelTable
from cachelane.history import elsewhere, titles
from cachelane.reports import contents, tables
from cachelane.store import config as configs
from cachelane.store import database, stats, transcripts
from cachelane.store import scope as scopes

if TYPE_CHECKING:  # the planner is imported only for a replay
    from cachelane.reports.advice import Adviser
    from cachelane.reports.precedence import Settings
    from cachelane.reports.trials import Setup


def is_subscription(options: Namespace) -> bool | None:
    return bool(options.login == "subscription") if options.login else None


def take_in(options: Namespace) -> tuple[str, scopes.Scope, list[contents.Job]]:
    """The ledger of the transcripts that the command is about, the time asked for, and each session's files."""
    if options.paths:
        found = transcripts.stamped(options.paths)
        ledger = elsewhere.ledger_for(options.paths, found)
        views.take_in(found, ledger)
    else:
        found = views.catch_up()
        ledger = ""
    scope = database.read(lambda db: scopes.between(db, options.since), ledger)
    return ledger, scope, database.read(lambda db: contents.jobs(db, sorted(found), scope), ledger)


def read_contents(
    jobs: list[contents.Job], models: ModelTable, replay: contents.Replay | None = None
) -> contents.History:
    with progress.bar("Replaying" if replay else "Reading", sum(job.size for job in jobs)) as advance:
        history = contents.read(jobs, models, advance, replay)
    skipped = []
    if torn := history.counts["torn_lines"]:
        skipped.append(words.counted(torn, "torn or malformed line"))
    if unknown := history.counts["unknown_records"]:
        skipped.append(f"{words.counted(unknown, 'record')} of an unknown type")
    if skipped:
        terminal.say(f"Skipped {', and '.join(skipped)}.", file=sys.stderr)
    return history


def adviser(jobs: list[contents.Job], models: ModelTable, setup: Setup, settings: Settings) -> Adviser:
    from cachelane.reports import advice, trials

    history = read_contents(jobs, models, trials.replay(configs.load(), models, setup))
    return advice.Adviser(history, trials.unpacked(history), setup, settings, models)


def titled(db: Connection, sessions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        row | {"title": titles.of_session(stats.transcript_of(db, row["session_id"]))}
        for row in sessions[: tables.MOST_ROWS]
    ]
