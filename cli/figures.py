"""Commands that read what was recorded."""

from __future__ import annotations

import os
from argparse import Namespace
from sqlite3 import Connection

from cachelane.cli import terminal
from cachelane.core import words
from cachelane.store import database, explain, files, paths, stats

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")


def read(query: Callable[[Connection], T]) -> T:
    files.is_free(paths.own(paths.RECORDER_LOCK), wait=3)  # a hook may still be recording the last turn
    return database.read(query)


def _scope(db: Connection, options: Namespace) -> stats.Scope:
    return stats.resolve(
        db, getattr(options, "scope", "session"), options.session_id, os.getcwd(), getattr(options, "since", 0)
    )


def print_summary(summary: dict[str, Any]) -> None:
    if not summary["turns"] and not summary["side_requests"] and not summary["fallbacks"]:
        elsewhere = (
            "" if summary["scope"] == "all" else " for this project; `cachelane stats --scope all` covers every one"
        )
        terminal.say(f"Nothing is recorded {'in that time' if summary['since'] else 'yet'}{elsewhere}.")
        return
    terminal.say(
        {"session": f"Session {summary['session_id']}", "workspace": summary["workspace"]}.get(
            summary["scope"], "All sessions"
        )
    )
    terminal.table(words.summary_rows(summary))
    if not summary["proxied_requests"] and not summary["plugin_requests"]:
        terminal.say("", "Only the hooks saw these turns. `cachelane status` says what runs here.")


def show_stats(options: Namespace) -> None:
    summary = read(lambda db: stats.summary(db, _scope(db, options)))
    (terminal.show_json if options.json else print_summary)(summary)


SESSION_HEADER = "Session", "Last turn", "Turns", "Hits", "Paid", "Saved", "Project"


def session_row(session: dict[str, Any]) -> list[str]:
    figures = [
        words.percent(session["cache_hit_ratio"]),
        words.dollars(session["paid_usd"]),
        words.dollars(session["saved_usd"]),
    ]
    project = (session["workspace"] or "") + " (API-equivalent)" * session["api_equivalent"]
    return [session["session_id"][:13], words.moment(session["last_at"]), f"{session['turns']:,}", *figures, project]


def show_sessions(options: Namespace) -> None:
    sessions = read(lambda db: stats.sessions(db, stats.Scope(), options.limit))
    if options.json:
        terminal.show_json(sessions)
    else:
        terminal.say(
            *terminal.table_lines(map(session_row, sessions), SESSION_HEADER)
            if sessions
            else ["No session is recorded yet."]
        )


def _print_plan(turn: dict[str, Any]) -> None:
    terminal.table(
        ((words.REGION_NAMES[name], f"{tokens:,}") for name, tokens in turn["regions"].items()),
        ("Part of the prompt", "Tokens"),
    )
    markers = ((marker["at"], f"{marker['tokens']:,}", marker["ttl"], marker["by"]) for marker in turn["markers"])
    terminal.table(markers, ("Marker", "Prefix", "TTL", "Set by"))
    terminal.table(turn["results"].items(), ("Tool results", "Count"))
    terminal.say(
        "", f"Left out of this request: {turn['pruned_tokens']:,} tokens pruned, {turn['shrunk_tokens']:,} shrunk."
    )
    blocks = (
        (
            block["id"],
            block["tool"],
            f"{block['tokens']:,}",
            block["state"] + ", shrunk" * block["shrunk"],
            block["path"],
        )
        for block in turn["top_blocks"]
    )
    terminal.table(blocks, ("Block", "Tool", "Tokens", "State", "Path"))


def show_turn(options: Namespace) -> None:
    top_blocks = options.top_blocks or 10 * options.json
    turn = read(lambda db: explain.turn(db, _scope(db, options), options.turn, top_blocks))
    if options.json:
        terminal.show_json(turn)
        return
    terminal.say(
        f"Turn {turn['turn']} of {turn['turns']} in the main thread of {turn['session_id']}, "
        f"{words.moment(turn['at'])}, {turn['model']}"
    )
    terminal.say(f"Paid {words.dollars(turn['paid_usd'])}, {words.gain(turn['saved_usd'] or 0)}.")
    if turn["cause"]:
        drift = f" ({turn['drift_kind']})" * bool(turn["drift_kind"])
        terminal.say(f"The cache was written again, for {words.dollars(turn['cause_usd'])}: {turn['cause']}{drift}.")
    terminal.say(*(f"This turn {decision}." for decision in turn.get("decisions", ())))
    predicted = turn.get("predicted", {})
    rows = (
        (
            words.TOKEN_NAMES[name],
            f"{predicted[name]:,}" if name in predicted else "unknown",
            f"{turn['actual'][name]:,}",
        )
        for name in stats.TOKENS[:4]
    )
    terminal.table(rows, ("Tokens", "Predicted", "Actual"))
    if predicted:
        _print_plan(turn)
    else:
        terminal.say("", "No plan is kept for this turn: the proxy did not plan it, or it is too old.")


def show_decisions(options: Namespace) -> None:
    terminal.show_json(read(lambda db: explain.recent_decisions(db, options.limit)))


def show_report(options: Namespace) -> None:
    import pathlib
    import sys
    import webbrowser

    from cachelane.cli import audit
    from cachelane.reports import page
    from cachelane.store.models import load_usable_models

    scope = read(lambda db: _scope(db, options))
    past = audit.read(read(lambda db: page.transcripts_of(db, scope)), load_usable_models(), scope.since)
    summary, report = read(lambda db: (stats.summary(db, scope), page.recorded(db, scope, past)))
    print_summary(summary)
    for table in report.tables:
        terminal.table(table.rows, table.header)
    terminal.say("", f"Wrote {(path := page.write(report, options.out))}")
    if not options.no_open and sys.stdout.isatty():
        webbrowser.open(pathlib.Path(path).as_uri())
