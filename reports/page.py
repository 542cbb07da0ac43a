"""The report: one self-contained HTML page, from the database, from an audit or from a team's exports."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from cachelane.core import CacheLaneError, words
from cachelane.reports import audit, charts, tables
from cachelane.reports.history import History
from cachelane.store import explain, limits, paths, stats, transcripts
from cachelane.store.database import DAY, SLOT

MOST_DAYS, LIMIT_DAYS = 90, 14
_MOST_SESSIONS_READ = 50  # the costliest; reading every transcript is `audit`'s job


class Report(NamedTuple):
    title: str
    figures: list[tuple[str, str]]  # none if there is nothing to show
    charts: list[charts.Chart]
    tables: list[tables.Table]
    verdict: str = ""
    advice: Sequence[dict[str, Any]] = ()


def _rows(db: Connection, scope: stats.Scope, query: str) -> list[dict[str, Any]]:
    return [dict(row) for row in db.execute(query, scope.parameters)]


def _costliest(db: Connection, scope: stats.Scope) -> list[dict[str, Any]]:
    sums = (
        "SELECT session, sum(turns) AS turns, iif(sum(unpriced) >= sum(turns) AND NOT total(paid_usd), NULL, "
        "total(paid_usd)) AS paid_usd FROM totals WHERE day >= "
        f"CAST(:since / {DAY} AS INTEGER)"
    )
    query = (
        f"SELECT id AS session_id, workspace, transcript, last_at, turns, paid_usd FROM ({sums} AND "
        f"{scope.where()} GROUP BY 1) "
        f"JOIN sessions ON id = session WHERE last_at >= :since ORDER BY paid_usd DESC LIMIT {_MOST_SESSIONS_READ}"
    )
    return _rows(db, scope, query)


def transcripts_of(db: Connection, scope: stats.Scope) -> list[str]:
    known = [
        row["transcript"] for row in _costliest(db, scope) if row["transcript"] and os.path.isfile(row["transcript"])
    ]
    return transcripts.find(known) if known else []


def recorded(db: Connection, scope: stats.Scope, past: History) -> Report:
    title = {"all": "All sessions", "workspace": scope.workspace or "", "session": f"Session {scope.session}"}[
        scope.name
    ]
    if not (latest := stats.sessions(db, scope, 1)):
        return Report(title, [], [], [])
    slots = f"FROM slots WHERE slot >= CAST(:since / {SLOT} AS INTEGER) AND {scope.where()}"
    by_slot = f"SELECT slot, total(paid_usd) AS paid, total(saved_usd) AS saved {slots} GROUP BY 1"
    days = (
        f"SELECT date(slot * {SLOT}, 'unixepoch', 'localtime') AS day, total(paid) AS paid, total(saved) AS saved "
        f"FROM ({by_slot}) GROUP BY 1"
    )
    agents = (
        f"SELECT agent_type, sum(requests) AS requests, total(paid_usd) AS usd {slots} AND agent_type != '' GROUP "
        "BY 1 ORDER BY usd DESC"
    )
    causes = (
        "SELECT cause || iif(drift_kind = '', '', ' (' || drift_kind || ')') AS cause, count(*) AS count, "
        "total(cause_usd) AS usd "
        f"FROM turns WHERE turns.cause != '' AND at >= :since AND {scope.where()} GROUP BY 1 ORDER BY usd DESC LIMIT 50"
    )
    costliest, now = _costliest(db, scope), time.time()
    read = next((past.sessions[row["session_id"]].rows for row in costliest if row["session_id"] in past.sessions), [])
    windows = limits.standings(db, now).items()
    figures = [
        (f"{words.WINDOW_NAMES[kind].capitalize()} limit", words.limit(kind, window, now).partition(" ")[2])
        for kind, window in windows
    ]
    return Report(
        title,
        figures + words.summary_rows(stats.summary(db, scope)),
        [
            *charts.limits(
                {
                    kind: limits.history(db, kind, max(scope.since, window["read_at"] - LIMIT_DAYS * DAY))
                    for kind, window in windows
                }
            ),
            *charts.days(_rows(db, scope, days)[-MOST_DAYS:]),
            *charts.requests(explain.timeline(db, latest[0]["session_id"], audit.LONGEST_TIMELINE), "latest"),
            *charts.context(audit.timeline(read)),
        ],
        [
            tables.sessions(costliest),
            *tables.where_it_went(audit.where_it_went(past) | {"by_agent_type": _rows(db, scope, agents)}),
            tables.causes(_rows(db, scope, causes)),
        ],
    )


def audited(found: dict[str, Any]) -> Report:
    replay, figures = found["replay"], tables.audit_figures(found) if found["requests"] else []
    for name, label in (("cachelane", "CacheLane"), ("one_hour", "The 1-hour setting")) if replay else ():
        share = replay[f"{name}_saves_{'quota' if replay['currency'] == 'quota' else 'ratio'}"]
        amount = words.worth({"saved_share": share, "usd": replay[f"{name}_saves_usd"]}, replay["currency"]).partition(
            " "
        )[2]
        figures.append((f"{label} would {'save' if share >= 0 else 'add'}", amount.replace(" of your", ", of your")))
    days = [
        {"day": row["day"], "paid": (row["usd"] or 0) - row.get("saved_usd", 0), "saved": row.get("saved_usd", 0)}
        for row in found["by_day"]
    ]
    return Report(
        f"Audit of {words.counted(found['files'], 'transcript')}",
        figures,
        [
            *charts.days(days[-MOST_DAYS:], is_replay=bool(replay)),
            *charts.requests(found["timeline"], "costliest"),
            *charts.context(found["timeline"]),
        ],
        tables.of_audit(found),
        replay["verdict"] if replay else "",
        [change | {"worth": words.worth(change, found["advice_currency"])} for change in found["advice"]],
    )


def rolled_up(found: dict[str, Any]) -> Report:
    days = [
        {"day": row["day"], "paid": row["paid_usd"] or 0, "saved": row["saved_usd"] or 0} for row in found["by_day"]
    ]
    title = f"Rollup of {words.counted(found['files'], 'export')}"
    return Report(title, tables.rollup_figures(found), charts.days(days[-366:]), tables.of_rollup(found))


def write(report: Report, out: str | None) -> str:
    """Returns the page's path. By default it goes to the cache folder."""
    import jinja2

    if out and out.lower().endswith((".jsonl", ".xz", ".csv", ".ndjson")):
        raise CacheLaneError(f"{out} is the name of a transcript or an export; give the page one that ends in .html")
    loader = jinja2.FileSystemLoader(os.path.dirname(__file__))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    text = environment.get_template("page.html").render(
        report._asdict(), made=words.moment(time.time()), modelled=words.MODELLED
    )
    if not out:
        os.makedirs(paths.cache_folder(), mode=0o700, exist_ok=True)
    with open(path := os.path.abspath(out or os.path.join(paths.cache_folder(), "report.html")), "wb") as file:
        file.write(text.encode(errors="backslashreplace"))
    return path
