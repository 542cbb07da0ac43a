"""The session's answers to the plugin, which acts from inside Claude Code. Each rests on what the client says now."""

from __future__ import annotations

import math

from cachelane.core.config import MODES
from cachelane.core.prompt import CHARS_PER_TOKEN, FIVE_MINUTES, ONE_HOUR
from cachelane.planner import events, expiry, globs, shrinkers, tuning
from cachelane.planner.accounting.observed import Role
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.choose import Option, choose
from cachelane.planner.events import Facts
from cachelane.planner.forecast.habits import DELEGATE, NOBODY, USER
from cachelane.planner.hands.history import Histories
from cachelane.planner.hands.overrides import Overrides
from cachelane.planner.hands.replies import Replies
from cachelane.planner.moves import defer
from cachelane.planner.moves.situation import COMPACT, PING
from cachelane.planner.orders import (
    AllowBrief,
    Compact,
    Defer,
    KeepWarm,
    Look,
    OfferOutput,
    Order,
    ReplaceOutput,
    Respond,
    WakeAt,
)
from cachelane.planner.pause import Cue
from cachelane.planner.state import MAIN, Thread

_HELP = (
    "/cachelane shows what runs here, and your limits. For this session, `/cachelane keep` stops pruning and "
    "summaries, `/cachelane off` stops everything, and `/cachelane on` undoes both. `/cachelane pace` slows "
    "down only as much as your plan's limit needs, and `/cachelane pace off` ends that."
)
_MODE_REPLIES = {
    "on": "CacheLane works as usual in this session.",
    "keep": "CacheLane prunes and summarises nothing in this session. `/cachelane on` undoes this.",
    "off": "CacheLane does nothing but record in this session. `/cachelane on` undoes this.",
}


class PluginHand:
    def __init__(self, bookkeeper: Bookkeeper) -> None:
        self._bookkeeper = bookkeeper
        self._view = bookkeeper.view
        self._client = bookkeeper.client
        self._replies = Replies(bookkeeper)
        self._overrides = Overrides(bookkeeper)
        self._histories = Histories(bookkeeper)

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
                main = self._bookkeeper.thread(MAIN)
                return self._histories.consulted(event, is_as_we_left_it=self._is_as_we_left_it(main, event.facts))
            case events.Lost():
                self._histories.note_loss(event.agent, event.at)
            case events.Commanded():
                return self._commanded(event)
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
        times = [expiry.wake_time(self._view, *named, at) for named in self._bookkeeper.state.threads.items()]
        soonest = min(times, default=math.inf)
        return WakeAt(soonest if soonest < math.inf else None)

    def _offer_output(self) -> OfferOutput:
        return OfferOutput(tuning.LEAST_SAVING if self._view.config.shrinkers else None)

    # The session and its turns

    def _started(self, event: events.Started) -> list[Order]:
        client = self._client
        main = self._bookkeeper.thread(MAIN)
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
        brief = AllowBrief(tuning.SMALLEST_COMPACTION)  # from there, a reply can narrow the window
        return [Defer(sorted(client.deferred)), brief, self._offer_output(), *self._overrides.ttl_at_start()]

    def _rare_tools(self, main: Thread, event: events.Started) -> dict[str, int]:
        config = self._view.config
        if not config.may_change_context or not config["tools.defer"]:
            return {}
        outlook = self._view.outlook(MAIN, main, self._view.terms(main), size=tuning.HEAD, at=event.at)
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
        self._histories.notice_other_history(event.facts)
        prune = self._histories.before_request(MAIN, event.facts, event.at, mid_turn=False)
        return [self._offer_output(), *prune, *self._overrides.ttl_at_prompt(event.at, will_prune=bool(prune))]

    def _commanded(self, event: events.Commanded) -> list[Order]:
        if event.word not in MODES:
            return [Respond(_HELP)]
        self._client.mode = event.word
        reply = _MODE_REPLIES[event.word]
        if event.word == "off" and self._client.deferred:
            reply += " Rare tools stay behind tool search, since bringing them back would break the cache."
        return [Respond(reply), self._offer_output()]

    def _rested(self, event: events.Rested) -> list[Order]:
        main = self._bookkeeper.thread(MAIN)
        self._client.prompted = False
        if main.waiting != NOBODY:
            main.waiting = DELEGATE if event.awaited else USER
        return []

    def _replied(self, event: events.Replied) -> list[Order]:
        orders = self._replies.enter(event)
        if event.role is not Role.TURN or not self._client.has_plugin:
            return orders
        if event.agent == MAIN:
            orders += self._overrides.window_after_reply(event.at, mid_turn=bool(event.calls))
        if event.calls:
            orders += self._histories.while_tools_run(event.agent, event.facts, event.at)
        return orders

    def printed(self, event: events.Printed) -> list[Order]:
        """Shrinks a command's output, unless another mod would read it after us and could miss what it looks for."""
        config = self._view.config
        protected = config["classification.pin"] + config["classification.exclude"]
        if event.is_last_word is False or globs.matches(protected, "", event.command):
            return []
        enabled = [name for name in config.shrinkers if event.is_last_word or name in shrinkers.KEEPING_LINES]
        stages = shrinkers.shrink(event.output, event.command, enabled)
        if not stages:
            return []
        text = shrinkers.apply_stages(event.output, stages)
        thread = self._bookkeeper.thread(event.agent)
        tokens = (len(event.output) - len(text)) // CHARS_PER_TOKEN
        thread.shrunk += tokens
        thread.newly_shrunk += tokens
        return [ReplaceOutput(text)]

    # Pauses

    @staticmethod
    def _is_as_we_left_it(main: Thread, facts: Facts) -> bool:
        """Whether the conversation that the client would send now is the one whose cache we know."""
        return facts.setup == main.setup and (facts.size is None or main.has_size(facts.size))

    def _woke(self, event: events.Woke) -> list[Order]:
        """One order at a time, the main thread's first. If another thread is due, the next wake-up follows at once."""
        threads = self._bookkeeper.state.threads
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
        if thread.is_proxied and agent in event.busy:
            # The proxy knows of that request, and its reply brings the next wake-up.
            thread.left_alone_until = event.at + thread.ttl
            return []
        if agent in event.busy or self._is_stale(agent, thread, event):
            thread.follow(Cue.LET_GO)
            return []
        if event.awaited and thread.waiting == USER:
            thread.waiting = DELEGATE
        if agent == MAIN and self._needs_a_look(thread, event.at):
            thread.pruning.seen_at_request = thread.requests  # even if the look fails
            return [Look()]
        is_free = not event.is_occupied and not self._agents_are_working(event)
        compact_now = agent == MAIN and is_free and view.may_summarise_at_pause(thread, event.at)
        verdict = expiry.at_wake(view, agent, thread, event.at, compact_now=compact_now)
        if verdict.what == COMPACT:
            thread.follow(Cue.SUMMARY_ORDERED)
            return [Compact()]
        if thread.is_proxied:  # the proxy makes its own choice next, and any ping of its own moves the expiry on
            due = expiry.wake_time(view, agent, thread, event.at)
            thread.left_alone_until = max(event.at, due) + view.ping_period(thread)
        elif verdict.what == PING:
            thread.follow(Cue.PING_ORDERED)
            return [KeepWarm(agent, self._client.has_short_pings)]
        else:
            thread.let_lapse(is_capped=verdict.is_capped)
        if verdict.what == PING or agent != MAIN or thread.waiting == USER:
            return []
        return self._histories.before_request(MAIN, event.facts, event.at, mid_turn=True, cold=True)

    def _needs_a_look(self, main: Thread, at: float) -> bool:
        """Pings and summaries are priced against a prune, so its rows are seen once in a pause."""
        is_large = main.size - main.pruning.opening >= tuning.SMALLEST_PRUNE
        return is_large and main.pruning.seen_at_request != main.requests and self._view.may_prune(main, at)

    def _agents_are_working(self, event: events.Woke) -> bool:
        if event.agents is not None:
            return bool(event.agents)
        # One that has been silent for an hour was stopped in the middle of a call.
        return any(
            agent != MAIN and thread.waiting != NOBODY and event.at - thread.at < ONE_HOUR
            for agent, thread in self._bookkeeper.state.threads.items()
        )
