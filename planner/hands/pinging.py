"""The proxy's pings: when each is due, whether it is sent, and what is learned from its answer."""

from __future__ import annotations

import math

from cachelane.core.prompt import ONE_HOUR
from cachelane.core.usage import Billed, Usage
from cachelane.planner import events, expiry, tuning
from cachelane.planner.accounting import checks, lessons
from cachelane.planner.accounting.observed import Role
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.events import TIMED_OUT
from cachelane.planner.moves.situation import LAPSE
from cachelane.planner.orders import Order, Record
from cachelane.planner.pause import Cue, Pause
from cachelane.planner.state import MAIN, Ping, Plan, Thread


class ProxyPings:
    def __init__(self, bookkeeper: Bookkeeper) -> None:
        self._bookkeeper = bookkeeper
        self._view = bookkeeper.view
        self._client = bookkeeper.client

    def due(self, agent: str) -> float:
        relayed = self._view.relayed.get(agent)
        thread = self._bookkeeper.state.threads.get(agent)
        if not relayed or not thread or not relayed.plan or relayed.unanswered:
            return math.inf
        if relayed.ping:
            return math.inf if relayed.retry_at is None else relayed.retry_at
        return self._view.ping_due(thread) if self._view.may_ping(thread, thread.at) else math.inf

    def ticked(self, at: float) -> list[Order]:
        """The main thread first, then the larger before the smaller: the cap may not have room for all."""
        threads = self._bookkeeper.state.threads
        due = [agent for agent in self._view.relayed if self.due(agent) <= at]
        orders: list[Order] = []
        for agent in sorted(due, key=lambda agent: (agent != MAIN, -threads[agent].cached)):
            relayed = self._view.relayed[agent]
            retry = relayed.ping
            relayed.ping = None
            relayed.retry_at = None
            choice = self._choose_ping(threads[agent], relayed.plan, retry, at)
            if isinstance(choice, Ping):
                relayed.ping = choice
                orders.append(choice)
            else:
                threads[agent].let_lapse(is_capped=choice.is_capped)
        return orders

    def _choose_ping(self, thread: Thread, last: Plan | None, retry: Ping | None, at: float) -> Ping | expiry.Verdict:
        if not last or thread.pause is not Pause.OPEN:
            return expiry.Verdict(LAPSE)
        if not retry:
            is_quiet = at < self._client.quiet_until
            return expiry.Verdict(LAPSE) if is_quiet else expiry.at_tick(self._view, thread, last, at)
        if at >= retry.deadline or not self._view.budget(at).affords(retry.plan.bill):
            return expiry.Verdict(LAPSE)
        retry.plan.at = at
        retry.is_retry = True
        return retry

    def pinged(self, event: events.Pinged) -> list[Order]:
        plan = event.ping.plan
        relayed = self._bookkeeper.relayed(plan.agent)
        is_current = bool(relayed.plan and relayed.plan.prompt is plan.prompt)
        relayed.ping = None
        if event.usage:
            return self._enter_ping(event, event.usage, is_current=is_current)
        checks.ping_failed(
            self._bookkeeper.lessons_for(plan.prompt, plan.traits), event.status, event.message, event.at
        )
        retry_at = event.at + max(tuning.PING_RETRY, event.retry_after)
        self._client.quiet_until = max(self._client.quiet_until, event.at + min(event.retry_after, ONE_HOUR))
        may_retry = checks.is_passing(event.status) and not event.ping.is_retry and retry_at < event.ping.deadline
        if is_current and may_retry:
            relayed.ping = event.ping
            relayed.retry_at = retry_at
        elif is_current:
            self._bookkeeper.thread(plan.agent).follow(Cue.LET_GO)
        if event.status != TIMED_OUT:
            return []
        # One that timed out may well have been billed, so it is counted.
        observed = self._bookkeeper.observe_plan(plan, Role.PING, Billed(plan.predicted, plan.predicted.prompt))
        turns, _ = self._bookkeeper.ping(observed, plan.bill, expected_read=0)
        return [*map(Record, turns)]

    def _enter_ping(self, event: events.Pinged, usage: Usage, *, is_current: bool) -> list[Order]:
        plan = event.ping.plan
        thread = self._bookkeeper.thread(plan.agent)
        if is_current:
            cache = plan.conversation.cache
            cache.record(plan.layout, live=plan.live, markers=plan.markers, lookup=plan.lookup, now=plan.at)
        learned = self._bookkeeper.lessons_for(plan.prompt, plan.traits)
        if event.ping.probe and usage.written:  # which proves nothing, since only the client's documents promise it
            learned.stand_down(lessons.PROBE, "the start of a conversation had expired", event.at)
        elif event.ping.probe:
            learned.worked(lessons.KEEPALIVE, event.at)
        expected_read = thread.cached if is_current and not event.ping.probe else 0
        observed = self._bookkeeper.observe_plan(plan, Role.PING, Billed(usage, usage.prompt))
        turns, did_renew = self._bookkeeper.ping(observed, plan.bill, expected_read=expected_read)
        if expected_read and not did_renew:
            thread.follow(Cue.LET_GO)
        return [*map(Record, turns)]
