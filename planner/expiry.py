"""Asks the moves what to do about a cache that is about to expire: ping, compact, or let it lapse."""

from __future__ import annotations

import math
from typing import NamedTuple

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.planner import tuning
from cachelane.planner.accounting.lessons import KEEPALIVE, PROBE
from cachelane.planner.choose import Option, cheapest, choose
from cachelane.planner.draft import Draft
from cachelane.planner.forecast.habits import USER
from cachelane.planner.moves import compact, ping, prune, prune_history
from cachelane.planner.moves.situation import LAPSE, PING, Expiry, PendingRequest
from cachelane.planner.pause import Pause
from cachelane.planner.state import MAIN, Ping, Plan, Thread
from cachelane.planner.view import View


class Verdict(NamedTuple):
    what: str
    is_capped: bool = False  # a ping or a summary would have paid, but the spending cap had no room for it


def _expiry(view: View, agent: str, thread: Thread, at: float) -> Expiry:
    outlook = view.outlook(agent, thread, view.terms(thread), size=thread.size, at=at)
    expiry = Expiry(outlook, thread.waiting, idle=at - thread.at, left=thread.warm_until - at)
    effect = thread.pruning.estimate(thread.size)
    if agent != MAIN or not view.may_prune(thread, at) or thread.size - effect.left < tuning.SMALLEST_PRUNE:
        return expiry
    # Whether the cache is kept or not, the thread's return takes the cheaper of going on whole and being pruned.
    terms = outlook.terms
    budget = view.budget(at)
    afterwards = prune_history.afterwards(outlook, effect, mid_turn=thread.waiting != USER)
    still_cached = thread.pruning.still_cached(is_proxied=thread.is_proxied)
    warm = Option(None, now=terms.request(effect.left, read=still_cached), later=afterwards)
    cold = Option(None, now=terms.request(effect.left, read=0), later=afterwards)
    if budget.worth(warm) < budget.worth(Option(None, now=expiry.warm_return)):
        expiry = expiry._replace(pruned_warm_return=warm.now + afterwards)
    if budget.worth(cold) < budget.worth(Option(None, now=terms.request(thread.size, read=0))):
        expiry = expiry._replace(prunable=thread.size - effect.left, after_pruning=afterwards)
    return expiry


def plugin_ping_ttl(view: View, thread: Thread) -> int:
    """A fork's markers are always for five minutes."""
    return thread.ttl if view.state.client.has_short_pings else FIVE_MINUTES


def plugin_ping(view: View, thread: Thread) -> Bill:
    output = 1 if view.state.client.has_short_pings else tuning.FORK_OUTPUT
    return view.terms(thread).request(thread.size, read=thread.size, output=output)


def _through_the_proxy(view: View, expiry: Expiry, thread: Thread, plan: Plan) -> Expiry:
    conversation = plan.conversation
    draft = Draft(
        config=view.config,
        lessons=view.lessons(thread),
        agent=plan.agent,
        conversation=conversation,
        prompt=plan.prompt,
        traits=plan.traits,
        at=plan.at,
        plugin_prunes=view.plugin_prunes(thread, plan.at),
    )
    lasting = [entry for entry in plan.live if entry.ttl == ONE_HOUR and entry.expires > thread.warm_until]
    room = view.room(conversation.model, wide=plan.traits.wide)
    batch = prune.best_batch(PendingRequest(draft, plan, expiry.outlook, view.tariff, room=room), lasting)
    return expiry._replace(
        ping=plan.bill,
        period=plan.ttl - tuning.PING_LEAD[plan.ttl],
        lasting=int(plan.layout.tokens(lasting[-1].block) * conversation.scale) if lasting else 0,
        lasting_until=lasting[-1].expires - thread.at if lasting else 0,
        prunable=int((batch.freed - batch.returning) * conversation.per_text) if batch else expiry.prunable,
    )


def _decide(
    view: View, agent: str, thread: Thread, expiry: Expiry, at: float, *, at_risk: Bill, compact_now: bool = False
) -> Verdict:
    options = list(compact.at_pause(expiry)) if compact_now else []
    main = view.state.threads.get(MAIN)
    if agent != MAIN and main and main.pause is not Pause.CLOSED:
        at_risk += view.terms(main).request(main.cached, read=main.cached, times=tuning.PINGS_RESERVED)
    if expiry.period and view.config["keepalive.policy"] == "static":
        # It was asked for, so it counts as free, and only the cap can refuse it.
        options.append(Option(PING, now=expiry.ping, later=NOTHING - expiry.ping, at_risk=at_risk))
    elif expiry.period:
        may_compact = agent == MAIN and view.may_summarise_at_pause(thread, at)
        options += ping.options(expiry, at_risk, may_compact=may_compact)
    budget = view.budget(at)
    lapse = expiry.lapsing()
    chosen = choose(budget, lapse, options).what
    return Verdict(chosen, is_capped=chosen == LAPSE and cheapest(budget, lapse, options).what != LAPSE)


def _miss(view: View, thread: Thread, at: float, *, can_probe: bool) -> Bill:
    """What a ping risks if reads do not renew this upstream's cache. Anthropic says that they do, so a first try is
    made on trust where it cannot be tested for less."""
    lessons = view.lessons(thread)
    is_in_doubt = KEEPALIVE in lessons.rests or (can_probe and KEEPALIVE not in lessons.proven)
    return view.terms(thread).request(thread.cached, read=0) if is_in_doubt and at > thread.at + thread.ttl else NOTHING


def at_wake(view: View, agent: str, thread: Thread, at: float, *, compact_now: bool) -> Verdict:
    """The plugin's choice. For a thread that goes through the proxy, PING means that it is left to the proxy."""
    expiry = _expiry(view, agent, thread, at)
    relayed = view.relayed.get(agent)
    if view.plugin_may_ping(agent, thread, at):
        ttl = plugin_ping_ttl(view, thread)
        expiry = expiry._replace(ping=plugin_ping(view, thread), period=ttl - tuning.PING_LEAD[ttl])
    elif view.may_ping(thread, at) and relayed and relayed.plan and (plan := ping.whole(relayed.plan, at)):
        expiry = _through_the_proxy(view, expiry, thread, plan)
    miss = _miss(view, thread, at, can_probe=False)
    return _decide(view, agent, thread, expiry, at=at, at_risk=miss, compact_now=compact_now)


def at_tick(view: View, thread: Thread, last: Plan, at: float) -> Ping | Verdict:
    """The proxy's choice."""
    plan = ping.whole(last, at)
    if not plan or not view.may_ping(thread, at):  # after a sleep, nothing is left to ping
        return Verdict(LAPSE)
    expiry = _through_the_proxy(view, _expiry(view, last.agent, thread, at), thread, plan)
    deadline = thread.warm_until - tuning.PING_TRAVEL
    is_static = view.config["keepalive.policy"] == "static"
    probe = ping.probe(plan) if not is_static and view.lessons(thread).allows(PROBE, at) else None
    miss = _miss(view, thread, at, can_probe=probe is not None)
    verdict = _decide(view, last.agent, thread, expiry, at=at, at_risk=miss)
    if verdict.what == PING:
        return Ping(plan, deadline)
    if miss.charges and probe:
        head = probe.layout.tokens(-1) if probe.prompt.head else 0
        at_risk = view.terms(thread).request(probe.predicted.prompt - head, read=0) + probe.bill
        if _decide(view, last.agent, thread, expiry, at=at, at_risk=at_risk).what == PING:
            return Ping(probe, deadline, probe=True)
    return verdict


def _may_act_without_a_ping(view: View, main: Thread, at: float) -> bool:
    """A large conversation may need a summary, and one that waits in mid-turn brings no prompt to be pruned at."""
    if main.waiting == USER:
        return view.may_summarise and main.size >= tuning.SMALLEST_COMPACTION
    return view.may_prune(main, at)


def wake_time(view: View, agent: str, thread: Thread, at: float) -> float:
    """When the plugin must look at this thread's pause; infinity for never."""
    if agent == MAIN and view.state.client.prompted:
        return math.inf
    if view.plugin_may_ping(agent, thread, at):
        return view.ping_due(thread)
    if agent != MAIN or not (view.may_ping(thread, at) or _may_act_without_a_ping(view, thread, at)):
        return math.inf
    # Only the plugin can see that the user has switched or rewound, so it looks just before each of the proxy's pings.
    head_start = tuning.PLUGIN_HEAD_START if thread.is_proxied else 0
    return max(view.ping_due(thread) - head_start, thread.left_alone_until)
