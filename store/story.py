"""One session from start to end: its requests, pauses, prunes and costliest turns."""

from __future__ import annotations

from sqlite3 import Connection

from cachelane.store.scope import Scope

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

    Rows = list[dict[str, Any]]

PAUSE_SECONDS = 300
MOST_COSTLIEST = 5
_PRUNE = "prune"  # the cause of a miss
_REQUEST_KINDS = "('turn', 'side', 'ping')"


def _requests(db: Connection, scope: Scope) -> Rows:
    """Those of the main thread have their number, as `explain` takes it."""
    query = (
        "SELECT at, kind, agent, agent_type, model, cache_read, input + cache_write_5m + cache_write_1h AS written, "
        "output, paid_usd, saved_usd, cause, cause_usd, pruned_blocks FROM turns "
        f"WHERE session = :session AND kind IN {_REQUEST_KINDS} ORDER BY at"
    )
    requests: Rows = [dict(row, turn=None) for row in db.execute(query, scope.parameters)]
    main = (request for request in requests if request["kind"] == "turn" and not request["agent"])
    for number, request in enumerate(main, 1):
        request["turn"] = number
    return [request for request in requests if scope.since <= request["at"] < scope.until]


def _named(request: dict[str, Any]) -> dict[str, Any]:
    return {name: request[name] for name in ("turn", "at", "kind", "agent_type")}


def _pauses(requests: Rows) -> Rows:
    pauses = []
    last_at = None
    pings = 0
    for request in requests:
        if request["kind"] == "ping" and not request["agent"]:
            pings += 1
        if not request["turn"]:
            continue
        if last_at is not None and request["at"] - last_at > PAUSE_SECONDS:
            seconds = request["at"] - last_at
            pauses.append(_named(request) | {"seconds": seconds, "pings": pings, "rebuild_usd": request["cause_usd"]})
        last_at = request["at"]
        pings = 0
    return pauses


def _prunes(requests: Rows) -> Rows:
    prunes = []
    sizes: dict[str, int] = {}
    for request in requests:
        if request["kind"] != "turn":
            continue
        size = request["cache_read"] + request["written"]
        if request["pruned_blocks"] or request["cause"] == _PRUNE:
            prunes.append(_named(request) | {"tokens_before": sizes.get(request["agent"], 0), "tokens_after": size})
        sizes[request["agent"]] = size
    return prunes


def of(db: Connection, scope: Scope) -> dict[str, Any]:
    requests = _requests(db, scope)
    costliest = sorted(requests, key=lambda request: -(request["paid_usd"] or 0))[:MOST_COSTLIEST]
    return {
        "requests": requests,
        "pauses": _pauses(requests),
        "prunes": _prunes(requests),
        "costliest_turns": [dict(request) for request in costliest],
    }
