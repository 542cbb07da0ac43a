"""The report: its figures from the database or from an audit, and the one self-contained HTML page for both."""

from __future__ import annotations

import os
import time
from sqlite3 import Connection
from typing import Any

from cachelane.core import words
from cachelane.store import stats
from cachelane.store.database import DAY

LONGEST_TIMELINE, MOST_SESSIONS, MOST_DAYS = 400, 50, 90


def _grouped(db: Connection, scope: stats.Scope, columns: str, condition: str) -> list[dict[str, Any]]:
    query = f"SELECT {columns}, count(*) AS count, total(cause_usd) AS usd FROM turns WHERE cause != '' AND {condition}"
    query += f" AND at >= :since AND {scope.where()} GROUP BY {columns} ORDER BY usd DESC LIMIT 50"
    return [dict(row) for row in db.execute(query, scope.parameters)]


def timeline(db: Connection, session: str, limit: int = LONGEST_TIMELINE) -> list[dict[str, Any]]:
    query = (
        "SELECT at, kind, cache_read, input + cache_write_5m + cache_write_1h AS written, 0 AS pings, "
        "pruned_blocks, cause FROM turns WHERE session = ? AND agent = '' "
        "AND kind IN ('turn', 'ping') ORDER BY at DESC LIMIT ?"
    )
    return [dict(row) for row in db.execute(query, (session, limit))][::-1]


def recorded(db: Connection, scope: stats.Scope) -> dict[str, Any]:
    sessions, summary = stats.sessions(db, scope, MOST_SESSIONS), stats.summary(db, scope)
    days = (
        f"SELECT date(day * {DAY}, 'unixepoch') AS day, total(paid_usd) AS paid, total(saved_usd) AS saved "
        f"FROM totals WHERE day >= CAST(:since / {DAY} AS INTEGER) AND {scope.where()} "
        f"GROUP BY 1 ORDER BY 1 DESC LIMIT {MOST_DAYS}"
    )
    return {
        "title": {"all": "All sessions", "workspace": scope.workspace, "session": f"Session {scope.session}"}[
            scope.name
        ],
        "is_replay": False,
        "is_empty": not sessions,
        "figures": words.summary_rows(summary),
        "days": [dict(row) for row in db.execute(days, scope.parameters)][::-1],
        "timeline": timeline(db, sessions[0]["session_id"]) if sessions else [],
        "causes": _grouped(db, scope, "cause", "1"),
        "drift": _grouped(db, scope, "drift_region, drift_kind", "drift_kind != ''"),
        "sessions": sessions,
        "advice": [],
    }


def audited(audit: dict[str, Any]) -> dict[str, Any]:
    replay = audit["replay"]
    figures = [("Requests", f"{audit['requests']:,}"), ("Paid, at API prices", words.dollars(audit["usd"]))]
    figures.append(
        ("Spent on cache rebuilds", words.dollars(sum(cause["usd"] for cause in audit["rebuilds_by_cause"])))
    )
    for name, label in (("cachelane", "CacheLane"), ("one_hour", "The 1-hour setting")) if replay else ():
        share = words.percent(replay[f"{name}_saves_ratio"])
        figures.append(
            (f"{label} would save", f"{words.dollars(replay[f'{name}_saves_usd'])}, {share} of the input bill")
        )
    days = [
        {"day": d["day"], "paid": (d["usd"] or 0) - d.get("saved_usd", 0), "saved": d.get("saved_usd", 0)}
        for d in audit["by_day"]
    ]
    return {
        "title": f"Audit of {words.counted(audit['files'], 'transcript')}",
        "is_replay": True,
        "is_empty": not audit["requests"],
        "verdict": replay["verdict"] if replay else "",
        "figures": figures,
        "days": days[-MOST_DAYS:],
        "causes": audit["rebuilds_by_cause"],
        "drift": [],
        **{name: audit[name] for name in ("timeline", "sessions", "advice")},
    }


def html(report: dict[str, Any]) -> bytes:
    import jinja2

    loader = jinja2.FileSystemLoader(os.path.dirname(__file__))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"dollars": words.dollars, "moment": words.moment}
    return environment.get_template("page.html").render(report, now=time.time()).encode(errors="backslashreplace")
