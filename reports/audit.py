"""What a person paid and where it went, from their transcripts alone."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from functools import cache
from typing import Any

from cachelane.core.bill import SEARCH_FEE, dollars_by_class
from cachelane.core.models import ModelTable
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.reports.grouping import grouped
from cachelane.reports.history import History
from cachelane.simulate.recorded import Row
from cachelane.store import paths
from cachelane.store.database import SLOT

LONGEST_TIMELINE, MOST_SESSIONS, MOST_TOOLS = 400, 50, 20
CONTEXT_PARTS = "fixed_prefix", "tool_results", "thinking", "rest"


def _usd(rows: list[Row]) -> float | None:
    priced = [row.usd for row in rows if row.usd is not None]
    return round(sum(priced), 6) if priced or not rows else None


def _requests(rows: list[Row]) -> int:
    return len([row for row in rows if row.context])


def _by(name: str, groups: dict[str, list[Row]]) -> list[dict[str, Any]]:
    found = [{name: label, "requests": _requests(rows), "usd": _usd(rows)} for label, rows in groups.items()]
    return sorted(found, key=lambda row: row["day"] if name == "day" else -(row["usd"] or 0))


def context_of(row: Row) -> tuple[int, int, int, int]:
    """The tokens of each of CONTEXT_PARTS. Only the whole is reported, so the parts are estimates."""
    fixed = min(row.opening, row.context)
    share = min(1, (row.context - fixed) / (row.results + row.thinking or 1))
    results, thinking = int(row.results * share), int(row.thinking * share)
    return fixed, results, thinking, row.context - fixed - results - thinking


def _classes(rows: list[Row], models: ModelTable) -> tuple[dict[str, int], dict[str, float]]:
    tokens = {name: sum([row.usage[number] for row in rows]) for number, name in enumerate(TOKEN_CLASSES)}
    priced = ((models[row.model], row.usage, row.at) for row in rows if row.usd is not None)
    return tokens, {name: round(usd, 6) for name, usd in dollars_by_class(priced).items()}


def _tools(rows: list[Row]) -> list[dict[str, Any]]:
    results = defaultdict(list)
    for row in rows:
        for result in row.new_results:
            results[result[0]].append(result)
    found = [
        {
            "tool": tool,
            "calls": len(each),
            "tokens": sum([one[1] for one in each]),
            "usd": round(sum([one[2] for one in each]), 6),
        }
        for tool, each in results.items()
    ]
    return sorted(found, key=lambda row: (-row["usd"], -row["tokens"]))[:MOST_TOOLS]  # type: ignore[operator]


def context_shares(rows: list[Row]) -> dict[str, float]:
    """Of all the tokens that were sent, request after request."""
    sums = [sum(part) for part in zip((0, 0, 0, 0), *map(context_of, rows), strict=True)]
    return {name: round(part / (sum(sums) or 1), 4) for name, part in zip(CONTEXT_PARTS, sums, strict=True)}


def timeline(rows: list[Row]) -> list[dict[str, Any]]:
    return [
        {"at": row.at, "id": row.id, "kind": "turn", "cache_read": row.usage.cache_read, "cause": row.cause}
        | {
            "written": row.usage.input + row.usage.written,
            "pruned_blocks": 0,
            "compacted": bool(row.compacted),
            "context": context_of(row),
        }
        for row in [row for row in rows if row.context and not row.agent][-LONGEST_TIMELINE:]
    ]


class Labels:
    """The project and the local day of a reply."""

    def __init__(self, history: History) -> None:
        project_of = cache(paths.project_of)
        self.projects = {session: project_of(past.folder) for session, past in history.sessions.items()}
        self._day = cache(lambda slot: time.strftime("%Y-%m-%d", time.localtime(slot * SLOT)))

    def day(self, row: Row) -> str:
        return self._day(max(0, row.at // SLOT))


def where_it_went(history: History) -> dict[str, Any]:
    agents = grouped(
        (row for row in history.rows if row.agent), lambda row: history.agent_types.get(row.agent, "sub-agent")
    )
    return {
        "by_agent_type": _by("agent_type", agents),
        "by_tool": _tools(history.rows),
        "context": context_shares(history.rows),
    }


def bill(history: History, models: ModelTable) -> dict[str, Any]:
    rows, labels, counts = history.rows, Labels(history), history.counts
    tokens, usd = _classes(rows, models)
    rebuilds, cost = [row for row in rows if row.cause], Counter[str]()
    for row in rebuilds:
        cost[row.cause] += row.cause_usd  # type: ignore[assignment]
    times = Counter(row.cause for row in rebuilds)
    sessions = [
        {"session_id": session, "workspace": labels.projects[session], "last_at": past.rows[-1].at}
        | {"turns": _requests(past.rows), "paid_usd": _usd(past.rows), "saved_usd": None}
        for session, past in history.sessions.items()
    ]
    sessions = sorted(sessions, key=lambda session: -(session["paid_usd"] or 0))[:MOST_SESSIONS]  # type: ignore[operator]
    return {
        "requests": _requests(rows),
        "tokens": tokens,
        "usd": _usd(rows),
        "unpriced_requests": len([row for row in rows if row.usd is None]),
        "usd_by_token_class": usd,
        "fees_usd": round(SEARCH_FEE * sum([row.usage.searches for row in rows if row.usd]), 6),
        "by_model": _by("model", grouped(rows, lambda row: row.model)),
        "by_project": _by("project", grouped(rows, lambda row: labels.projects[row.session])),
        "by_day": _by("day", grouped(rows, labels.day)),
        **where_it_went(history),
        "rebuilds_by_cause": [
            {"cause": cause, "count": times[cause], "usd": round(usd, 6)} for cause, usd in cost.most_common()
        ],
        "rebuilds": [
            {
                "at": row.at,
                "session": row.session,
                "model": row.model,
                "cause": row.cause,
                "usd": round(row.cause_usd, 6),
            }
            for row in rebuilds
        ],
        "replay": None,
        "already_proxied_requests": 0,
        "advice": [],
        "sessions": sessions,
        "timeline": timeline(history.sessions[sessions[0]["session_id"]].rows) if sessions else [],  # type: ignore[index]
        "files": counts["files"],
        "files_read": counts["files_read"],
        "skipped": {name: counts[name] for name in ("torn_lines", "unknown_records")},
    }


def add_savings(result: dict[str, Any], history: History, savings: dict[str, float]) -> None:
    """Each replayed session's saving is shared among its models and days by what they cost."""
    labels, sums = Labels(history), defaultdict[tuple[str, str], float](float)
    for session, past in history.sessions.items():
        if session not in savings:
            result["already_proxied_requests"] += _requests(past.rows)
            continue
        rate = savings[session] / (_usd(past.rows) or math.inf)
        sums["project", labels.projects[session]] += savings[session]
        for row in past.rows:
            sums["model", row.model] += rate * (row.usd or 0)
            sums["day", labels.day(row)] += rate * (row.usd or 0)
    for name in "model", "project", "day":
        for group in result[f"by_{name}"]:
            group["saved_usd"] = round(sums[name, group[name]], 6)
    for row in result["sessions"]:
        row["saved_usd"] = round(savings[row["session_id"]], 6) if row["session_id"] in savings else None
