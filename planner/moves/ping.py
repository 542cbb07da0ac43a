"""Keeps a paused thread's cache warm with a read, while the chance of its return is worth that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cachelane.core.bill import Bill
from cachelane.core.cache import look_up
from cachelane.planner import tuning
from cachelane.planner.choose import Option
from cachelane.planner.moves import compact
from cachelane.planner.moves.situation import PING, Expiry
from cachelane.planner.state import Plan


def options(expiry: Expiry, at_risk: Bill, *, may_compact: bool) -> Iterator[Option[str]]:
    """Runs of pings that start now, and end in a lapse or a compaction."""
    expected_pings = 0.0
    still_away = 1.0
    for count in range(1, tuning.PING_RUNS[-1] + 1):
        expected_pings += still_away
        still_away = expiry.away(expiry.idle + count * expiry.period)
        if count not in tuning.PING_RUNS:
            continue
        rest_of_run = expiry.ping * (expected_pings - 1) + expiry.warm_return * (1 - still_away)
        afterwards = expiry.after(count * expiry.period)
        endings = [afterwards.lapsing()]
        if may_compact:
            endings += compact.at_pause(afterwards)
        for ending in endings:
            later = rest_of_run + (ending.now + ending.later) * still_away
            yield Option(PING, now=expiry.ping, later=later, at_risk=at_risk)


def whole(plan: Plan, now: float) -> Plan | None:
    """The last request again, if the cache still holds all of it."""
    live = plan.conversation.cache.live(plan.layout, now + tuning.PING_TRAVEL)
    lookup = look_up(plan.prompt, live, plan.markers)
    return replace(plan, at=now, live=live, lookup=lookup) if lookup.hit == max(plan.markers, default=None) else None


def probe(ping: Plan) -> Plan | None:
    """Its first turn alone. That entry is older than its TTL, so it is there only if reads have renewed it."""
    prompt = ping.prompt
    entry = next((entry for entry in ping.live if entry.block >= 0), None)
    if not entry or entry.block == ping.lookup.hit or prompt.blocks[entry.block].turn or entry.ttl != ping.ttl:
        return None
    markers = {index: ttl for index, ttl in ping.markers.items() if index < 0} | {entry.block: entry.ttl}
    lookup = look_up(prompt, ping.live, markers)
    return replace(ping, markers=markers, lookup=lookup, last=prompt.turn_end(entry.block), clears=False)
