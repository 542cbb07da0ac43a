"""The report: one self-contained HTML page, from the ledger, from an audit or from a team's exports.

It is a file that may be passed on, so it holds no title and no prompt.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from cachelane.core import CacheLaneError, words
from cachelane.core.models import ModelTable
from cachelane.reports import advice_words, charts, contents, findings, tables
from cachelane.store import explain, limits, paths, stats
from cachelane.store.database import DAY
from cachelane.store.scope import Scope

LIMIT_DAYS = 14
LONGEST_TIMELINE = 400


class Report(NamedTuple):
    title: str
    figures: list[tuple[str, str]]  # none if there is nothing to show
    charts: Sequence[charts.Chart] = ()
    tables: Sequence[tables.Table] = ()
    findings: Sequence[findings.Finding] = ()
    verdict: str = ""
    advice: Sequence[dict[str, Any]] = ()
    caveats: Sequence[str] = ()


def session_charts(
    db: Connection, found: dict[str, Any], jobs: list[contents.Job], models: ModelTable
) -> list[charts.Chart]:
    """Of the costliest session."""
    if not found["sessions"]:
        return []
    costliest = found["sessions"][0]
    drawn = charts.requests(explain.timeline(db, costliest["session_id"], LONGEST_TIMELINE), costliest["short_id"])
    for job in jobs:
        if job.session == costliest["session_id"]:
            drawn += charts.context(contents.context_timeline(job, models, LONGEST_TIMELINE), costliest["short_id"])
    return drawn


def _limits_chart(db: Connection, windows: dict[str, dict[str, Any]], since: float) -> list[charts.Chart]:
    return charts.limits(
        {
            kind: limits.history(limits.own_meter(db), kind, max(since, window["read_at"] - LIMIT_DAYS * DAY))
            for kind, window in windows.items()
        }
    )


def _days(rows: list[dict[str, Any]], paid: str) -> list[dict[str, Any]]:
    return [{"day": row["day"], "paid": row[paid] or 0, "saved": row["saved_usd"] or 0} for row in rows]


def recorded(db: Connection, scope: Scope, found: dict[str, Any], of_a_session: list[charts.Chart]) -> Report:
    summary = stats.summary(db, scope)
    title = words.heading(summary)
    if not found["requests"]:
        return Report(title, [])
    now = time.time()
    windows = limits.standings(limits.own_meter(db), now)
    return Report(
        title=title,
        figures=words.limit_rows(windows, now) + words.summary_rows(summary),
        charts=[
            *_limits_chart(db, windows, scope.since),
            *charts.days(_days(found["by_day"], "usd"), at_api_prices=summary["api_equivalent"]),
            *of_a_session,
        ],
        tables=tables.of_bill(found, most_days=None),
        findings=[*findings.of_limits(windows, now), *findings.of(found, summary["saved_usd"] or 0)],
    )


def _replay_figures(replay: dict[str, Any]) -> list[tuple[str, str]]:
    figures = []
    for name, label in ("cachelane", "CacheLane"), ("one_hour", "The 1-hour setting"):
        share = replay[f"{name}_saves_{'quota' if replay['currency'] == 'quota' else 'ratio'}"]
        worth = words.worth({"saved_share": share, "usd": replay[f"{name}_saves_usd"]}, replay["currency"])
        amount = worth.partition(" ")[2].replace(" of your", ", of your")
        figures.append((f"{label} would {'save' if share >= 0 else 'add'}", amount))
    return figures


def audited(found: dict[str, Any], of_a_session: list[charts.Chart]) -> Report:
    title = f"Audit of {words.counted(found['files'], 'transcript')}"
    if not found["requests"]:
        return Report(title, [])
    replay = found["replay"]
    days = _days(found["by_day"], "usd")
    if replay:
        days = [day | {"paid": day["paid"] - day["saved"]} for day in days]
    return Report(
        title=title,
        figures=tables.audit_figures(found) + (_replay_figures(replay) if replay else []),
        charts=[
            *charts.days(days, is_replay=bool(replay), at_api_prices=bool(found["api_equivalent_usd"])),
            *of_a_session,
        ],
        tables=tables.of_bill(found, most_days=None),
        findings=findings.of(found),
        verdict=replay["verdict"] if replay else "",
        advice=[change | {"worth": advice_words.worth(change, found["advice_currency"])} for change in found["advice"]],
        caveats=advice_words.caveats(found["advice"]),
    )


def rolled_up(found: dict[str, Any]) -> Report:
    return Report(
        title=f"Rollup of {words.counted(found['files'], 'export')}",
        figures=tables.rollup_figures(found),
        charts=charts.days(_days(found["by_day"], "paid_usd")),
        tables=tables.of_rollup(found),
    )


def write(report: Report, out: str | None) -> str:
    """Returns the page's path. By default it goes to the cache folder."""
    import jinja2

    if out and out.lower().endswith((".jsonl", ".xz", ".csv", ".ndjson")):
        raise CacheLaneError(f"{out} is the name of a transcript or an export; give the page one that ends in .html")
    loader = jinja2.FileSystemLoader(os.path.dirname(__file__))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    text = environment.get_template("page.html").render(
        report._asdict(), made=words.moment(time.time()), modelled=words.MODELLED, most_rows=tables.MOST_ROWS
    )
    if not out:
        os.makedirs(paths.cache_folder(), mode=0o700, exist_ok=True)
    path = os.path.abspath(out or os.path.join(paths.cache_folder(), "report.html"))
    with open(path, "wb") as file:
        file.write(text.encode(errors="backslashreplace"))
    return path
