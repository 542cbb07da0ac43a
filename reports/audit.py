"""What a person paid, what was wasted and why, and what would have saved it, from their transcripts alone."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.reports import advice
from cachelane.reports.audit_index import Index, Options
from cachelane.reports.page import LONGEST_TIMELINE, MOST_SESSIONS
from cachelane.simulate import sources

_SAVED = "total(direct_usd - cachelane_usd)"


def _rows(db: Connection, query: str) -> list[dict[str, Any]]:
    return [
        {key: round(v, 6) if isinstance(v := row[key], float) else v for key in dict(row)} for row in db.execute(query)
    ]


def _by(db: Connection, name: str, expression: str, order: str, replay: bool) -> list[dict[str, Any]]:
    saved = f", {_SAVED} AS saved_usd" * replay
    return _rows(
        db,
        f"SELECT {expression} AS {name}, count(*) AS requests, sum(usd) AS usd{saved} "
        f"FROM counted GROUP BY 1 ORDER BY {order}",
    )


def _replay(db: Connection) -> dict[str, Any]:
    query = f"total(direct_usd) AS direct_usd, {_SAVED} AS cachelane_saves_usd, "
    query += (
        "total(iif(sub_agent, 0, direct_usd - long_usd)) AS one_hour_saves_usd"  # the setting is for the main thread
    )
    figures = _rows(db, f"SELECT {query} FROM counted")[0]
    for name in "cachelane", "one_hour":
        figures[f"{name}_saves_ratio"] = round(figures[f"{name}_saves_usd"] / (figures["direct_usd"] or 1), 4)
    return figures | {"verdict": advice.verdict(figures)}


def _sessions(db: Connection, replay: bool) -> list[dict[str, Any]]:
    saved = _SAVED if replay else "NULL"
    fields = "session AS session_id, min(project) AS workspace, max(at) AS last_at, count(*) AS turns, "
    fields += f"sum(usd) AS paid_usd, {saved} AS saved_usd"
    return _rows(db, f"SELECT {fields} FROM counted GROUP BY session ORDER BY paid_usd DESC LIMIT {MOST_SESSIONS}")


def _timeline(db: Connection, session: str) -> list[dict[str, Any]]:
    query = (
        "SELECT at, 'turn' AS kind, cache_read, input + cache_write_5m + cache_write_1h AS written, pings, "
        "pruned AS pruned_blocks, cause FROM counted WHERE session = ? AND NOT sub_agent ORDER BY at DESC LIMIT ?"
    )
    return [dict(row) for row in db.execute(query, (session, LONGEST_TIMELINE))][::-1]


def run(transcripts: list[Path], config: Config, options: Options, progress: sources.Progress) -> dict[str, Any]:
    index = Index()
    with closing(index.db) as db:
        index.add(transcripts, config, options, progress)
        index.select(options.since)
        counts = index.facts.counts
        if counts["torn_lines"] and not counts["records"]:
            raise CacheLaneError(
                "this is not a Claude Code transcript: no line holds a record, as one JSON object in UTF-8"
            )
        sums = ", ".join(
            f"coalesce(sum({name}), 0) AS {name}, total({name}_usd) AS {name}_usd" for name in TOKEN_CLASSES
        )
        totals = _rows(
            db, f"SELECT count(*) AS requests, count(usd) AS priced, total(usd) AS usd, {sums} FROM counted"
        )[0]
        replay = (
            _replay(db)
            if options.replay and totals["priced"] and counts["already_proxied"] < totals["requests"]
            else None
        )
        sessions = _sessions(db, bool(replay))
        return {
            "requests": totals["requests"],
            "tokens": {name: totals[name] for name in TOKEN_CLASSES},
            "usd": totals["usd"] if totals["priced"] or not totals["requests"] else None,
            "unpriced_requests": totals["requests"] - totals["priced"],
            "usd_by_token_class": {name: totals[f"{name}_usd"] for name in TOKEN_CLASSES},
            "by_model": _by(db, "model", "model", "usd DESC", bool(replay)),
            "by_project": _by(db, "project", "project", "usd DESC", bool(replay)),
            "by_day": _by(db, "day", "date(at, 'unixepoch', 'localtime')", "day", bool(replay)),
            "rebuilds_by_cause": _rows(
                db,
                "SELECT cause, count(*) AS count, total(cause_usd) AS usd FROM counted "
                "WHERE cause != '' GROUP BY 1 ORDER BY usd DESC",
            ),
            "rebuilds": _rows(
                db, "SELECT at, session, model, cause, cause_usd AS usd FROM counted WHERE cause != '' ORDER BY at"
            ),
            "replay": replay,
            "already_proxied_requests": counts["already_proxied"],
            "advice": advice.ranked(db, index.facts, totals["usd"], replay),
            "sessions": sessions,
            "timeline": _timeline(db, sessions[0]["session_id"]) if sessions else [],
            "files": counts["files"],
            "files_read": counts["files_read"],
            "skipped": {name: counts[name] for name in ("torn_lines", "unknown_records")},
        }
