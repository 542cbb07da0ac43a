"""`stats` and `sessions`. Both must feel instant, so they import little."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from sqlite3 import Connection

from cachelane.cli import terminal, views
from cachelane.core import CacheLaneError, words
from cachelane.history import titles
from cachelane.store import breakdown, database, limits, stats, story
from cachelane.store import scope as scopes
from cachelane.store.scope import FOREVER, Scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")
    Rows = list[dict[str, Any]]

SESSION_HEADER = "Session", "Last turn", "Turns", "Hits", "Paid", "Saved", "Project", "Title"
MOST_SESSIONS = 20
_AT_API_PRICES = "* At API prices: a subscription covered it, but for any extra usage that `cachelane limits` shows."
_MOST_ROWS = 5


def scope_of(db: Connection, options: Namespace, default: str) -> Scope:
    asked = vars(options)
    since = asked.get("since") or 0
    until = asked.get("until") or FOREVER
    if until <= since:
        raise CacheLaneError("--until must be later than --since")
    times = scopes.between(db, since, until)
    session = asked.get("session") or asked.get("session_id")
    if asked.get("project") and not session:
        times.workspace = scopes.project_named(db, options.project)
        return times
    return scopes.resolve(db, asked.get("scope") or default, session, os.getcwd(), times)


def read_anywhere(query: Callable[[Connection], T]) -> tuple[T, str]:
    """A session that the user's own ledger lacks may be from `audit PATH`. Also returns the ledger that had it."""
    try:
        return views.read(query), ""
    except scopes.UnknownSession as unknown:
        from cachelane.history import elsewhere

        for ledger in elsewhere.ledgers():
            try:
                return database.read(query, ledger), ledger
            except CacheLaneError:
                continue
        raise unknown from None


def session_names(db: Connection, session: str) -> tuple[str, str]:
    """The id to print, and the title."""
    return scopes.short_id(db, session), titles.of_session(stats.transcript_of(db, session))


def summary_lines(summary: dict[str, Any], windows: dict[str, dict[str, Any]]) -> list[str]:
    if not summary["turns"] and not summary["side_requests"] and not summary["fallbacks"]:
        when = "in that time" if summary["since"] or summary["until"] else "yet"
        elsewhere = "" if summary["scope"] == "all" else " here; `cachelane stats --scope all` covers every project"
        return [f"Nothing is recorded {when}{elsewhere}."]
    quota = words.limit_rows(windows, time.time()) if summary["api_equivalent"] else []
    lines = [words.heading(summary), "", *terminal.table_lines(quota + words.summary_rows(summary))]
    if not summary["proxied_requests"] and not summary["plugin_requests"]:
        lines += ["", "CacheLane did not work on these turns. `cachelane status` says what runs here."]
    return lines


def _marked(row: dict[str, Any], name: str) -> str:
    return words.dollars(row[name]) + ("*" if row["api_equivalent_usd"] else "")


def _label(db: Connection, by: str, row: dict[str, Any]) -> list[str]:
    if by != "session":
        return [row[by] or "unknown"]
    short_id, title = session_names(db, row["session"])
    return [short_id, words.folder(row["workspace"]), title]


def _breakdown_lines(db: Connection, by: str, rows: Rows) -> list[str]:
    shown = rows[:MOST_SESSIONS] if by == "session" else rows
    has_quota = any(row["quota_share"] for row in rows)
    header = ["Session", "Project", "Title"] if by == "session" else ["Week of" if by == "week" else by.capitalize()]
    if has_quota:
        header.append("Of this quota")
    table = []
    for row in shown:
        cells = _label(db, by, row)
        if has_quota:
            cells.append("" if row["quota_share"] is None else words.percent(row["quota_share"]))
        tokens = sum(row["tokens"].values())
        table.append(
            [*cells, f"{row['requests']:,}", f"{tokens:,}", _marked(row, "paid_usd"), _marked(row, "saved_usd")]
        )
    lines = ["", *terminal.table_lines(table, [*header, "Requests", "Tokens", "Paid", "Saved"])]
    if len(shown) < len(rows):
        lines.append(f"These are the {len(shown)} costliest of {len(rows):,}; --json has them all.")
    if has_quota:
        lines.append(_AT_API_PRICES)
    return lines


def _told(db: Connection, scope: Scope) -> dict[str, Any]:
    """One session's story, with its titles."""
    told = story.of(db, scope)
    transcript = stats.transcript_of(db, scope.session or "")
    costliest = told["costliest_turns"]
    for turn, title in zip(costliest, titles.of_turns(transcript, [turn["at"] for turn in costliest]), strict=True):
        turn["title"] = title
    return told | {"title": titles.of_session(transcript)}


def _story_lines(told: dict[str, Any]) -> list[str]:
    def number(row: dict[str, Any]) -> str:
        return str(row["turn"] or row["agent_type"] or row["kind"])

    def when(row: dict[str, Any]) -> tuple[str, str]:
        return number(row), words.moment(row["at"])

    pauses = sorted(told["pauses"], key=lambda row: (-row["rebuild_usd"], -row["seconds"]))
    sections = {
        ("Latest turns", "Time", "Read", "Written", "Output", "Cost", "Cache miss"): [
            (
                *when(row),
                *(f"{row[name]:,}" for name in ("cache_read", "written", "output")),
                words.dollars(row["paid_usd"]),
                row["cause"],
            )
            for row in told["requests"][-_MOST_ROWS:]
        ],
        (f"Pauses ({len(pauses):,})", "Back at", "Away", "Pings", "Cache written again"): [
            (*when(row), words.duration(row["seconds"]), row["pings"], words.dollars(row["rebuild_usd"]))
            for row in pauses[:_MOST_ROWS]
        ],
        (f"Prunes ({len(told['prunes']):,})", "Time", "Tokens before", "Tokens after"): [
            (*when(row), f"{row['tokens_before']:,}", f"{row['tokens_after']:,}")
            for row in told["prunes"][-_MOST_ROWS:]
        ],
        ("Costliest turns", "Time", "Cost", "Cache miss", "Working on"): [
            (*when(row), words.dollars(row["paid_usd"]), row["cause"], row["title"]) for row in told["costliest_turns"]
        ],
    }
    return [line for header, rows in sections.items() if rows for line in ("", *terminal.table_lines(rows, header))]


def _stats(db: Connection, options: Namespace) -> tuple[dict[str, Any], list[str]]:
    asked = vars(options)
    by = asked.get("by")
    scope = scope_of(db, options, "all" if by else "session")
    is_widened = scope.session == "" and not options.json and not asked.get("scope")
    if is_widened:
        scope.session = None
    found = stats.summary(db, scope)
    if by:
        found |= {"by": by, "rows": breakdown.rows(db, scope, by)}
    is_opened = bool(scope.session) and not by and bool(asked.get("session") or asked.get("session_id"))
    if is_opened:
        found |= _told(db, scope)
    if options.json:
        return found, []
    if scope.session and not is_opened:
        found["title"] = session_names(db, scope.session)[1]
    lines = summary_lines(found, limits.standings(limits.own_meter(db), time.time()) if found["api_equivalent"] else {})
    if is_widened and found["turns"]:
        lines.insert(0, "Nothing is recorded yet for this project.")
    if found.get("rows"):
        lines += _breakdown_lines(db, str(by), found["rows"])
    if is_opened:
        lines += _story_lines(found)
    return found, lines


def show_stats(options: Namespace) -> None:
    (found, lines), _ = read_anywhere(lambda db: _stats(db, options))
    if options.json:
        terminal.show_json(found)
    else:
        terminal.say(*lines)


def session_lines(db: Connection, sessions: Rows) -> list[str]:
    table = []
    for session in sessions:
        short_id, title = session_names(db, session["session_id"])
        counts = f"{session['turns']:,}", words.percent(session["cache_hit_ratio"])
        money = _marked(session, "paid_usd"), _marked(session, "saved_usd")
        project = words.folder(session["workspace"])
        table.append([short_id, words.moment(session["last_at"]), *counts, *money, project, title])
    lines = terminal.table_lines(table, SESSION_HEADER)
    if any(session["api_equivalent_usd"] for session in sessions):
        lines.append(_AT_API_PRICES)
    return lines


def _show_list(db: Connection, options: Namespace) -> None:
    sessions = stats.sessions(db, scope_of(db, options, "all"), options.limit)
    if options.json:
        terminal.show_json([session | {"title": session_names(db, session["session_id"])[1]} for session in sessions])
    elif sessions:
        terminal.say(*session_lines(db, sessions), "", "`cachelane sessions ID` opens one.")
    else:
        terminal.say("No session is recorded yet.")


def show_sessions(options: Namespace) -> None:
    if options.session:
        show_stats(options)
    else:
        views.read(lambda db: _show_list(db, options))
