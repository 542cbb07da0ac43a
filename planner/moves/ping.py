"""Decides when a paused conversation is pinged, and how much of it.

A ping is worth its price when the chance of a return before the next one, times what that return would lose without
it, is greater. The loss allows for pruning: a cold cache can be rewritten smaller. So a ping may keep only the settled
start of a conversation warm, and let the stale rest expire.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from cachelane.core.cache import Entry, look_up
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.planner.accounting import lessons
from cachelane.planner.forecast.habits import HORIZON, NOTHING
from cachelane.planner.planning import Planner
from cachelane.planner.protection import Protection
from cachelane.planner.state import Plan, Thread

LEAD = {FIVE_MINUTES: 35, ONE_HOUR: 120}  # seconds before expiry: room for a timeout and one retry
SAFETY = 2  # seconds that a ping may need to reach the API


class Ping(NamedTuple):
    plan: Plan
    deadline: float


def _targets(planner: Planner, plan: Plan, live: list[Entry]) -> list[Entry]:
    """The entries that a ping could end at: the whole request, or a whole turn at the start of it."""
    prompt, tail = plan.prompt, max(plan.markers, default=None)
    ends = {tail}
    if (
        planner.config["keepalive.policy"] != "static"
        and plan.traits.movable_markers
        and plan.conversation.lessons.allows(lessons.PARTIAL_PINGS)
        and plan.conversation.lessons.allows(lessons.MARKERS)
    ):
        ends.add(plan.anchor if plan.effect.pruned else next((e.block for e in live if e.block >= 0), None))
    return [
        entry
        for entry in live
        if entry.block in ends and (entry.block == tail or prompt.blocks[entry.block].role != "assistant")
    ]


def soonest(planner: Planner) -> float:
    """No pause shorter than this is ever pinged."""
    static = planner.config["keepalive.policy"] == "static"
    return float(planner.config["keepalive.idle_threshold_seconds"] if static else FIVE_MINUTES - LEAD[FIVE_MINUTES])


def due(planner: Planner, thread: Thread) -> float:
    """When to call `decide` next; infinity for never."""
    plan = thread.plan
    if (
        not plan
        or not thread.may_ping
        or thread.waiting == NOTHING
        or not planner.may_ping(plan.conversation, plan.traits)
    ):
        return math.inf
    live = plan.conversation.cache.live(plan.layout, plan.at)
    pending = [entry for entry in _targets(planner, plan, live) if entry.expires > thread.considered_until]
    at = min((entry.expires - LEAD[entry.ttl] for entry in pending), default=math.inf)
    if pending and planner.config["keepalive.policy"] == "static" and pending[-1].ttl == FIVE_MINUTES:
        if thread.pings:
            at = thread.pinged_at + planner.config["keepalive.interval_seconds"]
        else:
            at = plan.at + planner.config["keepalive.idle_threshold_seconds"]
    return at if at < plan.at + HORIZON else math.inf


def _ping_plan(plan: Plan, entry: Entry, live: list[Entry], now: float) -> Plan:
    markers, last = plan.markers, plan.last
    if entry.block < max(markers):
        markers = {index: ttl for index, ttl in markers.items() if index < entry.block}
        markers[entry.block] = min([entry.ttl, *markers.values()])
        last = plan.prompt.turn_end(entry.block)
    lookup = look_up(plan.prompt, live, markers)
    return replace(plan, at=now, markers=markers, live=live, lookup=lookup, last=last, batch=None, reasons=[])


def _most_valuable(
    planner: Planner, thread: Thread, plan: Plan, expiring: list[Entry], live: list[Entry]
) -> Entry | None:
    conversation, layout, terms = plan.conversation, plan.layout, planner.terms(plan)
    pruner = None
    if planner.may_prune(conversation, plan.prompt, plan.traits):
        pruner = planner.pruner(plan, Protection(plan.prompt, conversation.references, planner.config))

    def cost_of_return(entries: list[Entry]) -> float:
        batch = pruner.best(entries, terms) if pruner else None
        cold = layout.total - (layout.tokens(entries[-1].block) if entries else 0)
        return cold * (terms.write - terms.read) - (batch.gain if batch else 0)

    lasting = [entry for entry in live if entry.expires > thread.considered_until]
    unpinged, best, best_value = cost_of_return(lasting), None, 0.0
    for target in expiring:
        saved = unpinged - cost_of_return([e for e in live if e.block <= target.block or e in lasting])
        period = target.ttl - LEAD[target.ttl]
        chance = planner.habits.returns_per_ping(thread.waiting, target.expires - plan.at, period)
        if (value := chance * saved - terms.read * layout.tokens(target.block)) > best_value:
            best, best_value = target, value
    return best


def may_retry(thread: Thread, ping: Ping, now: float) -> bool:
    conversation = ping.plan.conversation
    return thread.may_ping and now < ping.deadline and conversation.account.affords(conversation.model, ping.plan.cost)


def decide(planner: Planner, thread: Thread, now: float) -> Ping | None:
    """Call when `due` says so. Each call moves `due` on, whether or not it returns a ping."""
    plan = thread.plan
    assert plan
    conversation = plan.conversation
    live = conversation.cache.live(plan.layout, now + SAFETY)  # after a sleep, nothing is left to ping
    targets = [entry for entry in _targets(planner, plan, live) if entry.expires > thread.considered_until]
    static = planner.config["keepalive.policy"] == "static"
    expiring = [entry for entry in targets if static or entry.expires - LEAD[entry.ttl] <= now + SAFETY]
    thread.considered_until = max([now + SAFETY, *(entry.expires for entry in expiring)])
    if not expiring:
        return None
    target = expiring[-1] if static else _most_valuable(planner, thread, plan, expiring, live)
    if not target:
        return None
    ping = _ping_plan(plan, target, live, now)
    if ping.lookup.hit != target.block or not conversation.account.affords(conversation.model, ping.cost):
        return None
    return Ping(ping, target.expires - SAFETY)
