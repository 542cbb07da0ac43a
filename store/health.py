"""What the record shows to be off, although the settings have it on. Quick commands import this module."""

from __future__ import annotations

import json
from sqlite3 import Connection

from cachelane.core import words
from cachelane.store import recall

_RECENT_SECONDS = 24 * 3600
# Each mechanism that can stand down, by the name that people know it by.
_NAMES = {
    "keepalive": "pings",
    "compaction": "compaction at pauses",
    "context editing": "pruning",
    "pruning": "pruning",
    "rewriting": "pruning",
    "promotion": "1-hour caching",
    "markers": "cache markers",
}


def off(db: Connection, now: float) -> dict[str, str]:
    """Each mechanism, and why."""
    found = {}
    query = "SELECT detail, at FROM details CROSS JOIN turns ON id = turn WHERE agent = '' ORDER BY turn DESC LIMIT 1"
    latest = db.execute(query).fetchone()
    if latest and now - latest["at"] < _RECENT_SECONDS:
        why = json.loads(latest["detail"]).get("no_pruning", "")
        if "cachelane_expand" in why:
            found["pruning"] = f"in the latest session, {why}"
    for key, text in recall.all_of(db, recall.LESSONS).items():
        try:
            for mechanism, rest in json.loads(text).get("rests", {}).items():
                if mechanism in _NAMES and rest["until"] > now:
                    again = f"it is tried again after {words.moment(rest['until'])}"
                    found[_NAMES[mechanism]] = f"{mechanism} stood down on {key}, because {rest['reason']}; {again}"
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, OSError):
            continue  # `doctor` names the damage
    if "compaction at pauses" in found:
        found["compaction when large"] = found["compaction at pauses"]
    return found


def restoring_cost(db: Connection, now: float) -> tuple[int, float]:
    """The warm conversations that are pruned, and the dollars that writing them whole again will cost."""
    from cachelane.core.bill import rewrite_price

    query = (
        "SELECT max(at), json_extract(detail, '$.pruned_tokens') AS pruned, cache_write_1h, token_usd, "
        "input + cache_read + cache_write_5m + cache_write_1h AS size FROM details JOIN turns ON turns.id = turn "
        "JOIN sessions ON sessions.id = session WHERE agent = '' AND warm_until > ? GROUP BY session"
    )
    rows = [row for row in db.execute(query, (now,)) if row["pruned"]]
    return len(rows), sum(
        rewrite_price(row["token_usd"], row["size"] + row["pruned"], long=row["cache_write_1h"] > 0) for row in rows
    )
