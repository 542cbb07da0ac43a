"""`cachelane report`."""

from __future__ import annotations

import os
import pathlib
import sys
import time
import webbrowser
from argparse import Namespace
from sqlite3 import Connection
from typing import Any

from cachelane.cli import replaying, terminal
from cachelane.cli.stats import read_anywhere, scope_of, summary_lines
from cachelane.history import backlog
from cachelane.reports import audit, contents, page, tables
from cachelane.store import database, limits, stats
from cachelane.store.models import load_usable_models
from cachelane.store.scope import Scope


def _jobs(db: Connection, scope: Scope, found: dict[str, Any]) -> list[contents.Job]:
    """Of the costliest sessions. Reading every transcript is `audit`'s job."""
    costliest = {row["session_id"] for row in found["sessions"]}
    files = [path for path, session in backlog.paths_read(db).items() if session in costliest and os.path.isfile(path)]
    return contents.jobs(db, sorted(files), scope)


def show(options: Namespace) -> None:
    models = load_usable_models()
    scope, ledger = read_anywhere(lambda db: scope_of(db, options, "all"))
    found = database.read(lambda db: audit.bill(db, scope, models), ledger)
    jobs = database.read(lambda db: _jobs(db, scope, found), ledger)
    found |= contents.where_it_went(replaying.read_contents(jobs, models))

    def show_summary(db: Connection) -> page.Report:
        report = page.recorded(db, scope, found, page.session_charts(db, found, jobs, models))
        terminal.say(*summary_lines(stats.summary(db, scope), limits.standings(limits.own_meter(db), time.time())))
        for finding in report.findings[:1]:
            terminal.say("", finding.headline, finding.action)
        for table in (
            tables.sessions(replaying.titled(db, found["sessions"])),
            tables.causes(found["rebuilds_by_cause"]),
        ):
            terminal.table(table.rows, table.header)
        return report

    path = page.write(database.read(show_summary, ledger), options.out)
    terminal.say("", f"Wrote {path}")
    if not options.no_open and sys.stdout.isatty():
        webbrowser.open(pathlib.Path(path).as_uri())
