"""What a person paid and where it went, as the ledger has it. `audit` and `report` both show this."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from sqlite3 import Connection
from typing import Any

from cachelane.core.bill import SEARCH_FEE, dollars_by_class, input_token_price
from cachelane.core.models import ModelTable
from cachelane.core.usage import NO_USAGE, TOKEN_CLASSES, Usage
from cachelane.store import breakdown, ledger, stats
from cachelane.store.database import SLOT
from cachelane.store.scope import Scope, short_id

MOST_SESSIONS = 50
_TOKEN_SUMS = ", ".join(f"total({name})" for name in TOKEN_CLASSES)


def _by(db: Connection, scope: Scope, by: str, name: str = "") -> list[dict[str, Any]]:
    return [
        {name or by: row[by], "requests": row["requests"], "usd": row["paid_usd"]}
        | {"saved_usd": row["saved_usd"], "quota_share": row["quota_share"]}
        for row in breakdown.rows(db, scope, by)
    ]


def _classes(db: Connection, scope: Scope, models: ModelTable) -> tuple[dict[str, float], float]:
    """The dollars for each kind of token, and for fees."""
    usd = dict.fromkeys(TOKEN_CLASSES, 0.0)
    searches = 0
    counted = defaultdict[str, list[float]](lambda: [0] * len(TOKEN_CLASSES))

    def add(name: str, like: Usage, at: float, token_usd: float, counts: Usage) -> None:
        for kind, amount in dollars_by_class(models[name], like, at, token_usd, counts).items():
            usd[kind] += amount

    query = (
        f"SELECT model, token_usd, max(at), input + cache_read + cache_write_5m + cache_write_1h, sum(searches), "
        f"{_TOKEN_SUMS} FROM {scope.turns} AND paid_usd IS NOT NULL GROUP BY 1, 2"
    )
    for name, token_usd, at, prompt, its_searches, *counts in db.execute(query, scope.parameters):
        add(name, Usage(input=prompt), at, token_usd, Usage(*counts))
        searches += its_searches
        counted[name] = list(map(sum, zip(counted[name], counts, strict=True)))
    if ledger.trimmed_until(db):  # of those turns only the sums are left, which are taken at the usual prices
        query = f"SELECT model, {_TOKEN_SUMS} FROM {scope.totals} WHERE paid_usd GROUP BY 1"
        for name, *counts in db.execute(query, scope.parameters):
            rest = Usage(*(whole - part for whole, part in zip(counts, counted[name], strict=False)))
            add(name, NO_USAGE, math.inf, input_token_price(models[name], NO_USAGE, math.inf), rest)
    return {name: round(amount, 6) for name, amount in usd.items()}, round(SEARCH_FEE * searches, 6)


def _sessions(db: Connection, scope: Scope) -> list[dict[str, Any]]:
    return [
        {
            "session_id": row["session_id"],
            "short_id": short_id(db, row["session_id"]),
            "workspace": row["workspace"] or "",
            "last_at": row["last_at"],
            "turns": row["requests"],
            "paid_usd": row["paid_usd"],
            "saved_usd": None,
        }
        for row in breakdown.rows(db, scope, "session")[:MOST_SESSIONS]
    ]


def _rebuilds_by_cause(db: Connection, scope: Scope) -> list[dict[str, Any]]:
    query = (
        f"SELECT cause, sum(requests) AS count, round(total(rebuild_usd), 6) AS usd FROM {scope.slots} "
        "WHERE cause NOT IN ('', 'trimmed') GROUP BY 1 HAVING count ORDER BY usd DESC"
    )
    return [dict(row) for row in db.execute(query, scope.parameters)]


def rebuilds(db: Connection, scope: Scope) -> list[dict[str, Any]]:
    query = (
        f"SELECT at, session, model, cause, round(cause_usd, 6) AS usd FROM {scope.turns} AND cause != '' ORDER BY at"
    )
    return [dict(row) for row in db.execute(query, scope.parameters)]


def bill(db: Connection, scope: Scope, models: ModelTable) -> dict[str, Any]:
    summary = stats.summary(db, scope)
    by_class, fees = _classes(db, scope, models)
    agents = _by(db, scope, "agent", "agent_type")
    return {
        "requests": summary["turns"] + summary["side_requests"],
        "tokens": summary["tokens"],
        "usd": summary["paid_usd"],
        "api_equivalent_usd": summary["api_equivalent_usd"],
        "unpriced_requests": summary["unpriced_requests"],
        "usd_by_token_class": by_class,
        "fees_usd": fees,
        "by_model": _by(db, scope, "model"),
        "by_project": _by(db, scope, "project"),
        "by_day": _by(db, scope, "day"),
        "by_agent_type": [row for row in agents if row["agent_type"] != breakdown.MAIN_THREAD],
        "rebuilds_by_cause": _rebuilds_by_cause(db, scope),
        "sessions": _sessions(db, scope),
    }


def add_savings(db: Connection, scope: Scope, result: dict[str, Any], savings: dict[str, float]) -> None:
    """Each replayed session's saving is shared among its models and days by what they cost."""
    paid = f"SELECT session, slot, model, paid_usd FROM {scope.slots}"
    query = (
        f"SELECT session, workspace, slot, model, paid_usd / whole FROM ({paid}) JOIN sessions ON id = session JOIN "
        f"(SELECT session, total(paid_usd) AS whole FROM ({paid}) GROUP BY 1) USING (session) WHERE whole > 0"
    )
    sums: dict[tuple[str, str], float] = Counter()  # type: ignore[assignment]
    for session, workspace, slot, model, share in db.execute(query, scope.parameters):
        day = time.strftime("%Y-%m-%d", time.localtime(slot * SLOT))
        for key in ("project", workspace or ""), ("model", model), ("day", day):
            sums[key] += share * savings.get(session, 0)
    for name in "model", "project", "day":
        for group in result[f"by_{name}"]:
            group["saved_usd"] = round(sums[name, group[name]], 6)
    for row in result["sessions"]:
        if row["session_id"] in savings:
            row["saved_usd"] = round(savings[row["session_id"]], 6)
