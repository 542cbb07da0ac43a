"""Totals and session lists. They read the running totals, so their speed does not depend on the number of turns."""

from __future__ import annotations

from sqlite3 import Connection

from cachelane.store.database import TOTALS
from cachelane.store.metered import ON_A_PLAN
from cachelane.store.scope import FOREVER, Scope

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from typing import Any

TOKENS = "input", "cache_read", "cache_write_5m", "cache_write_1h", "output"


def _sums(db: Connection, scope: Scope) -> dict[str, float]:
    parts = {name: name for name in TOTALS}
    # Looking up one session's login is quicker than listing every subscriber's session.
    is_on_a_plan = ON_A_PLAN if scope.session is None else "(SELECT subscription FROM sessions WHERE id = :session)"
    parts["on_a_plan"] = is_on_a_plan
    parts["api_equivalent_usd"] = f"iif({is_on_a_plan}, paid_usd - extra_usd, 0)"
    query = f"SELECT {', '.join(f'total({part})' for part in parts.values())} FROM {scope.totals}"
    return dict(zip(parts, db.execute(query, scope.parameters).fetchone(), strict=True))


def _ratio(part: float, whole: float) -> float:
    return round(part / whole, 4) if whole else 0.0


def summary(db: Connection, scope: Scope) -> dict[str, Any]:
    sums = _sums(db, scope)
    requests = sums["turns"] + sums["side_requests"]
    priced = not sums["unpriced"] or sums["unpriced"] < requests + sums["pings"]
    prompt = sum(sums[name] for name in TOKENS[:4]) - sums["ping_reads"]
    return {
        "scope": scope.name,
        "session_id": scope.session or None,
        "workspace": scope.workspace,
        "since": scope.since or None,
        "until": scope.until if scope.until < FOREVER else None,
        "turns": int(sums["turns"]),
        "side_requests": int(sums["side_requests"]),
        "proxied_requests": int(sums["proxied"]),
        "plugin_requests": int(sums["plugged"]),
        "tokens": {name: int(sums[name]) for name in TOKENS},
        "cache_hit_ratio": _ratio(sums["cache_read"] - sums["ping_reads"], prompt),
        "effective_cost_units": round(sums["cost_units"], 1),
        "baseline_cost_units": round(sums["baseline_units"], 1),
        "savings_ratio": _ratio(sums["baseline_units"] - sums["cost_units"], sums["baseline_units"]),
        "saved_share": _ratio(sums["saved_usd"], sums["paid_usd"] + sums["saved_usd"]) if priced else None,
        "paid_usd": round(sums["paid_usd"], 6) if priced else None,
        "saved_usd": round(sums["saved_usd"], 6) if priced else None,
        "unpriced_requests": int(sums["unpriced"]),
        "api_equivalent": bool(sums["on_a_plan"]),
        "api_equivalent_usd": round(sums["api_equivalent_usd"], 6),
        "keepalive_counts": {"pings": int(sums["pings"]), "misses": int(sums["ping_misses"])},
        "keepalive_cost_units": round(sums["ping_units"], 1),
        **{name: int(sums[name]) for name in ("pruned_blocks", "shrunk_tokens", "expands", "compactions", "fallbacks")},
        "fallback_ratio": _ratio(sums["fallbacks"], max(sums["proxied"], sums["fallbacks"])),
        "events": {name: int(sums[name]) for name in ("cache_injected", "cache_drift", "ttl_advice")},
    }


def sessions(db: Connection, scope: Scope, limit: int) -> list[dict[str, Any]]:
    """The latest sessions, newest first."""
    query = (
        f"SELECT * FROM sessions WHERE last_at >= :since AND started_at < :until AND {scope.where('id')} "
        "ORDER BY last_at DESC LIMIT :limit"
    )
    return [
        summary(db, Scope(session=row["id"]))
        | {name: row[name] for name in ("workspace", "started_at", "last_at", "warm_until")}
        for row in db.execute(query, scope.parameters | {"limit": limit}).fetchall()
    ]


def transcript_of(db: Connection, session: str) -> str | None:
    row = db.execute("SELECT transcript FROM sessions WHERE id = ?", (session,)).fetchone()
    return row[0] if row else None
