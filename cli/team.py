"""`export` and `rollup`."""

from __future__ import annotations

import getpass
import os
import sys
from argparse import Namespace

from cachelane.cli import progress, terminal, views
from cachelane.core import CacheLaneError, words
from cachelane.formats import export as exports
from cachelane.reports import tables, team
from cachelane.store import files


def _person(given: str | None) -> str:
    try:
        name = getpass.getuser() if given is None else given.strip()
    except (KeyError, OSError):  # a container's user may have none
        name = ""
    if not name:
        raise CacheLaneError("say whose figures these are, with --name")
    return name.encode(errors="backslashreplace").decode()


def export(options: Namespace) -> None:
    as_csv = exports.is_csv(options.out)
    person = _person(options.name)
    if not os.path.isdir(folder := os.path.dirname(path := os.path.abspath(options.out))):
        raise CacheLaneError(f"{folder}: no such folder")
    if os.path.isdir(path):
        raise CacheLaneError(f"{path} is a folder")
    rows = views.read(lambda db: team.rows(db, person, options.since, hash_projects=options.hash_projects))
    files.write_atomic(path, exports.render(rows, as_csv=as_csv))
    terminal.say(f"Wrote {words.counted(len(rows), 'row')} for {person} to {path}")


def rollup(options: Namespace) -> None:
    with progress.bar("Reading", len(options.files)) as advance:
        result = team.rollup(options.files, advance)
    terminal.say(*result["notes"], file=sys.stderr)
    if options.json:
        terminal.show_json(result)
    else:
        terminal.say(*terminal.table_lines(tables.rollup_figures(result)))
        for table in tables.of_rollup(result):
            terminal.table(table.rows, table.header)
    if options.html:
        from cachelane.reports import page

        terminal.say(
            f"Wrote {page.write(page.rolled_up(result), options.html)}", file=sys.stderr if options.json else sys.stdout
        )
