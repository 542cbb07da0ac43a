"""The session's answers to the plugin, which acts from inside Claude Code. Each rests on what the client says now."""

from __future__ import annotations

import math

from cachelane.core.prompt import CHARS_PER_TOKEN, FIVE_MINUTES, ONE_HOUR
from cachelane.planner import events, expiry, globs, shrinkers, tuning
from cachelane.planner.accounting.observed import Role
from cachelane.planner.books import Books
from cachelane.planner.choose import Option, choose
from cachelane.planner.events import (
    Cancel,
    Cause,
    Compact,
    Defer,
    Facts,
    GuideSummary,
    KeepWarm,
    OfferOutput,
    Order,
    ReplaceOutput,
    WakeAt,
)
from cachelane.planner.forecast.habits import DELEGATE, NOBODY, USER
from cachelane.planner.hands.overrides import Overrides
from cachelane.planner.hands.replies import Replies
from cachelane.planner.moves import defer
from cachelane.planner.moves.situation import COMPACT, PING
from cachelane.planner.pause import Cue, Pause
from cachelane.planner.state import MAIN, Thread


class PluginHand:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._view = books.view
        self._client = books.client
        self._replies = Replies(books)
        self._overrides = Overrides(books)

    def handle(self, event: events.Told) -> list[Order]:
        self._take_in(event.facts)
        orders = self._answer(event)
        if not self._client.has_plugin:  # its start was lost
            return orders
        return [*orders, *self._overrides.withdraw(event.at), self._next_wake(event.at)]

    def _answer(self, event: events.Told) -> list[Order]:
        match event:
            case events.Replied():
                return self._replied(event)
            case events.Prompted():
                return self._prompted(event)
            case events.Rested():
                return self._rested(event)
            case events.Woke():
                return self._woke(event)
            case events.Consulted():
                return self._consulted(event)
            case events.Started():
                return self._started(event)
        return []

    def _take_in(self, facts: Facts) -> None:
        client = self._client
        if facts.login is not None:
            client.has_plugin = True
            client.subscription = facts.login == events.SUBSCRIPTION
            client.login_is_unknown = facts.login not in (events.KEY, events.SUBSCRIPTION)
        if facts.held is not None:
            self._overrides.follow(facts.held)
        if facts.ttl:
            client.ttl = facts.ttl
        if facts.switches is not None:
            client.switches = facts.switches
        if facts.compacts_at is not None:
            client.compacts_at = facts.compacts_at
            client.largest = min(client.largest, facts.compacts_at)
        if facts.has_short_pings is not None:
            client.has_short_pings = facts.has_short_pings

    def _next_wake(self, at: float) -> WakeAt:
        times = [expiry.wake_time(self._view, *named, at) for named in self._books.state.threads.items()]
        soonest = min(times, default=math.inf)
        return WakeAt(soonest if soonest < math.inf else None)

    def _offer_output(self) -> OfferOutput:
        return OfferOutput(shrinkers.LEAST_SAVING if self._view.knowledge.config.shrinkers else None)

    # The session and its turns

    def _started(self, event: events.Started) -> list[Order]:
        client = self._client
        main = self._books.thread(MAIN)
        self._overrides.follow(frozenset())
        client.has_plugin = True
        client.prompted = False
        client.ttl = event.facts.ttl or (ONE_HOUR if client.subscription else FIVE_MINUTES)
        main.follow(Cue.SUMMARY_ENDED)  # the order of a mod that has gone will never report
        if not main.requests:
            main.model = event.facts.model
            main.lessons_key = self._replies.lessons_key(main.model)
            main.ttl = client.ttl
        if defer.SEARCH_TOOL not in event.tools:
            client.deferred = {}
        elif not main.requests and not event.resumed:  # a conversation keeps the tools that it began with
            client.deferred = self._rare_tools(main, event)
        return [Defer(sorted(client.deferred)), self._offer_output(), *self._overrides.ttl_at_start()]

    def _rare_tools(self, main: Thread, event: events.Started) -> dict[str, int]:
        config = self._view.knowledge.config
        if not config.may_change_context or not config["tools.defer"]:
            return {}
        outlook = self._view.outlook(MAIN, main, self._view.terms(main), tuning.HEAD, event.at)
        budget = self._view.budget(event.at)
        chosen = {}
        for tool in sorted(defer.RARE_TOOLS.keys() & event.tools.keys()):
            size = event.tools[tool] or defer.RARE_TOOLS[tool]
            tokens = int(size / outlook.terms.model.chars_per_token)
            if choose(budget, Option(False), defer.options(outlook, tool, tokens)).what:
                chosen[tool] = tokens
        return chosen

    def _prompted(self, event: events.Prompted) -> list[Order]:
        self._client.prompted = True
        return [self._offer_output(), *self._overrides.ttl_at_prompt(event.at)]

    def _rested(self, event: events.Rested) -> list[Order]:
        main = self._books.thread(MAIN)
        self._client.prompted = False
        if main.waiting != NOBODY:
            main.waiting = DELEGATE if event.awaited else USER
        return []

    def _replied(self, event: events.Replied) -> list[Order]:
        orders = self._replies.enter(event)
        if event.role is Role.TURN and event.agent == MAIN and self._client.has_plugin:
            orders += self._overrides.window_after_reply(event.at, mid_turn=bool(event.calls))
        return orders

    def printed(self, event: events.Printed) -> list[Order]:
        """Shrinks a command's output, unless another mod would read it after us and could miss what it looks for."""
        config = self._view.knowledge.config
        protected = config["classification.pin"] + config["classification.exclude"]
        if event.is_last_word is False or globs.matches(protected, "", event.command):
            return []
        enabled = [name for name in config.shrinkers if event.is_last_word or name in shrinkers.KEEPING_LINES]
        stages = shrinkers.shrink(event.output, event.command, enabled)
        if not stages:
            return []
        text = shrinkers.apply_stages(event.output, stages)
        thread = self._books.thread(event.agent)
        tokens = (len(event.output) - len(text)) // CHARS_PER_TOKEN
        thread.shrunk += tokens
        thread.newly_shrunk += tokens
        return [ReplaceOutput(text)]

    # Compactions

    def _consulted(self, event: events.Consulted) -> list[Order]:
        thread = self._books.thread(event.agent)
        if event.cause is not Cause.PLUGIN:
            thread.follow(Cue.SUMMARY_ENDED)  # so this one is not taken for ours
        elif not self._summary_still_stands(thread, event):
            return [Cancel()]
        may_guide = self._view.knowledge.config.may_change_context and self._client.switches.offers_recall
        return [GuideSummary()] if may_guide and event.cause not in (Cause.LOOK, Cause.PRUNE) else []

    def _summary_still_stands(self, thread: Thread, event: events.Consulted) -> bool:
        """The user may have come back, or changed something, between the order and now."""
        if thread.pause is not Pause.SUMMARISING:
            return bool(self._client.chosen_window) and self._view.may_summarise
        is_idle = not self._client.prompted and self._is_as_we_left_it(thread, event.facts)
        return is_idle and self._view.may_summarise_at_pause(thread, event.at)

    # Pauses

    @staticmethod
    def _is_as_we_left_it(main: Thread, facts: Facts) -> bool:
        """Whether the conversation that the client would send now is the one whose cache we know."""
        if facts.setup != main.setup:
            return False
        if facts.size is None:
            return True
        # Some clients count the last reply in, by an estimate of their own.
        return main.cached <= facts.size <= main.cached + tuning.REPLY_ESTIMATE * (main.size - main.cached) + 1024

    def _woke(self, event: events.Woke) -> list[Order]:
        """One order at a time, the main thread's first. If another thread is due, the next wake-up follows at once."""
        threads = self._books.state.threads
        due = [
            agent
            for agent, thread in threads.items()
            if expiry.wake_time(self._view, agent, thread, event.at) <= event.at + tuning.EARLY_WAKE
        ]
        for agent in sorted(due, key=lambda agent: (agent != MAIN, -threads[agent].cached)):
            if orders := self._look_at_pause(agent, threads[agent], event):
                return orders
        return []

    def _is_stale(self, agent: str, thread: Thread, event: events.Woke) -> bool:
        if event.at + tuning.PING_TRAVEL > thread.warm_until:  # the machine slept
            return True
        if agent == MAIN:
            return not self._is_as_we_left_it(thread, event.facts)
        has_ended = event.agents is not None and agent not in event.agents
        return has_ended or thread.setup != event.facts.setup

    def _look_at_pause(self, agent: str, thread: Thread, event: events.Woke) -> list[Order]:
        view = self._view
        if (
            thread.is_proxied and agent in event.busy
        ):  # the proxy knows of that request, and its reply brings the next wake-up
            thread.left_alone_until = event.at + thread.ttl
            return []
        if agent in event.busy or self._is_stale(agent, thread, event):
            thread.follow(Cue.LET_GO)
            return []
        if event.awaited and thread.waiting == USER:
            thread.waiting = DELEGATE
        is_free = not event.is_occupied and not self._agents_are_working(event)
        compact_now = agent == MAIN and is_free and view.may_summarise_at_pause(thread, event.at)
        verdict = expiry.at_wake(view, agent, thread, event.at, compact_now=compact_now)
        if verdict.what == COMPACT:
            thread.follow(Cue.SUMMARY_ORDERED)
            return [Compact()]
        if thread.is_proxied:  # the proxy makes its own choice next, and any ping of its own moves the expiry on
            due = expiry.wake_time(view, agent, thread, event.at)
            thread.left_alone_until = max(event.at, due) + view.ping_period(thread)
            return []
        if verdict.what == PING:
            thread.follow(Cue.PING_ORDERED)
            return [KeepWarm(agent, self._client.has_short_pings)]
        thread.let_lapse(is_capped=verdict.is_capped)
        return []

    def _agents_are_working(self, event: events.Woke) -> bool:
        if event.agents is not None:
            return bool(event.agents)
        # One that has been silent for an hour was stopped in the middle of a call.
        return any(
            agent != MAIN and thread.waiting != NOBODY and event.at - thread.at < ONE_HOUR
            for agent, thread in self._books.state.threads.items()
        )
