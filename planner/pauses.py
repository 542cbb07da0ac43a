"""Puts the question of a pause to the moves: ping, compact, or let the cache lapse. It changes nothing."""

from __future__ import annotations

import math

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.planner import tuning
from cachelane.planner.accounting.lessons import COMPACTION, KEEPALIVE, PROBE
from cachelane.planner.choose import Option, choose
from cachelane.planner.draft import Draft
from cachelane.planner.forecast.habits import USER
from cachelane.planner.moves import compact, ping, prune
from cachelane.planner.moves.situation import PING, Pause, Request
from cachelane.planner.state import MAIN, Ping, Plan, Thread
from cachelane.planner.view import View


def may_compact(view: View, thread: Thread, at: float) -> bool:
    is_wanted = view.is_active and view.state.client.has_plugin and view.knowledge.config["compaction.at_pauses"]
    is_ready = (
        not view.state.client.never_compacts and thread.waiting == USER and thread.size >= tuning.SMALLEST_COMPACTION
    )
    return is_wanted and is_ready and view.lessons(thread).allows(COMPACTION, at)


def of(view: View, agent: str, thread: Thread, at: float) -> Pause:
    outlook = view.outlook(agent, thread, view.terms(thread), thread.size, at)
    return Pause(outlook, thread.waiting, at - thread.at, thread.warm_until - at)


def _through_the_proxy(view: View, pause: Pause, thread: Thread, plan: Plan) -> Pause:
    conversation, config = plan.conversation, view.knowledge.config
    lasting = [entry for entry in plan.live if entry.ttl == ONE_HOUR and entry.expires > thread.warm_until]
    draft = Draft(config, view.lessons(thread), plan.agent, conversation, plan.prompt, plan.traits, plan.at)
    room = view.room(conversation.model, wide=plan.traits.wide)
    batch = prune.best_batch(Request(draft, plan, pause.outlook, view.tariff, room), lasting)
    return pause._replace(
        ping=plan.bill,
        period=plan.ttl - tuning.PING_LEAD[plan.ttl],
        lasting=int(plan.layout.tokens(lasting[-1].block) * conversation.scale) if lasting else 0,
        lasting_until=lasting[-1].expires - thread.at if lasting else 0,
        prunable=int((batch.freed - batch.returning) * conversation.per_text) if batch else 0,
    )


def _decide(
    view: View, agent: str, thread: Thread, pause: Pause, at: float, at_risk: Bill, *, compact_now: bool
) -> str:
    options = list(compact.at_pause(pause)) if compact_now else []
    if agent != MAIN and (main := view.state.threads.get(MAIN)) and not main.settled:
        at_risk += view.terms(main).request(main.cached, main.cached, times=tuning.PINGS_RESERVED)
    if pause.period and view.knowledge.config["keepalive.policy"] == "static":
        options.append(Option(PING, pause.ping, pause.ping * -1, at_risk))  # asked for, so only the cap can refuse it
    elif pause.period:
        options += ping.options(pause, at_risk, may_compact=agent == MAIN and may_compact(view, thread, at))
    return choose(view.budget(at), pause.lapsing(), options).what


def _miss(view: View, thread: Thread, at: float, *, can_probe: bool) -> Bill:
    """What a ping risks if reads do not renew this upstream's cache. Anthropic says that they do, so a first try is
    made on trust where it cannot be tested for less."""
    lessons = view.lessons(thread)
    is_in_doubt = KEEPALIVE in lessons.rests or (can_probe and KEEPALIVE not in lessons.proven)
    return view.terms(thread).request(thread.cached, 0) if is_in_doubt and at > thread.at + thread.ttl else NOTHING


def at_wake(view: View, thread: Thread, at: float, *, proxied: bool, compact_now: bool) -> str:
    """The plugin's choice. Where a proxy runs, PING means that it is left to the proxy."""
    pause, relayed = of(view, MAIN, thread, at), view.relayed.get(MAIN)
    if view.may_ping(thread, at) and not proxied:
        fork = view.terms(thread).request(thread.size, thread.size, tuning.FORK_OUTPUT)
        pause = pause._replace(ping=fork, period=FIVE_MINUTES - tuning.PING_LEAD[FIVE_MINUTES])
    elif view.may_ping(thread, at) and relayed and relayed.plan and (plan := ping.whole(relayed.plan, at)):
        pause = _through_the_proxy(view, pause, thread, plan)
    return _decide(view, MAIN, thread, pause, at, _miss(view, thread, at, can_probe=False), compact_now=compact_now)


def at_tick(view: View, thread: Thread, last: Plan, at: float) -> Ping | None:
    """The proxy's choice."""
    if not view.may_ping(thread, at) or not (plan := ping.whole(last, at)):  # after a sleep, nothing is left to ping
        return None
    pause, deadline = _through_the_proxy(view, of(view, last.agent, thread, at), thread, plan), thread.warm_until
    can_probe = view.knowledge.config["keepalive.policy"] != "static"
    miss = _miss(view, thread, at, can_probe=can_probe)
    if _decide(view, last.agent, thread, pause, at, miss, compact_now=False) == PING:
        return Ping(plan, deadline - tuning.PING_TRAVEL)
    if miss.charges and can_probe and view.lessons(thread).allows(PROBE, at) and (probe := ping.probe(plan)):
        miss = view.terms(thread).request(probe.predicted.prompt - probe.layout.tokens(-1) * bool(probe.prompt.head), 0)
        if _decide(view, last.agent, thread, pause, at, miss + probe.bill, compact_now=False) == PING:
            return Ping(probe, deadline - tuning.PING_TRAVEL, probe=True)
    return None


def next_wake(view: View, thread: Thread, at: float, *, proxied: bool) -> float | None:
    if not may_compact(view, thread, at) and (proxied or not view.may_ping(thread, at)):
        return None
    due = view.ping_due(thread) - proxied * tuning.PLUGIN_HEAD_START
    return due if due < math.inf else None
