"""Enters what the plugin reports of a reply, a ping or a compaction, and learns from how each order ended."""

from __future__ import annotations

from cachelane.core import words
from cachelane.core.bill import DOLLARS, output_price
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.turn import Turn
from cachelane.core.usage import NO_USAGE, Billed, Usage
from cachelane.planner import expiry, tuning
from cachelane.planner.accounting import lessons
from cachelane.planner.accounting.baseline import is_hit
from cachelane.planner.accounting.observed import Observed, Role, Sending
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.events import Outcome, Replied
from cachelane.planner.forecast.habits import USER
from cachelane.planner.moves import compact
from cachelane.planner.orders import Cancel, Notice, Order, Record
from cachelane.planner.pause import Cue, Pause
from cachelane.planner.state import MAIN, Thread


def _records(turns: list[Turn]) -> list[Order]:
    return [Record(turn) for turn in turns]


def _ttl_of(usage: Usage, thread: Thread) -> int:
    if usage.written:
        return ONE_HOUR if usage.cache_write_1h else FIVE_MINUTES
    return thread.ttl or FIVE_MINUTES


class Replies:
    def __init__(self, bookkeeper: Bookkeeper) -> None:
        self._bookkeeper = bookkeeper
        self._view = bookkeeper.view
        self._client = bookkeeper.client

    def lessons_key(self, model: str) -> str:
        return f"plugin {model} {'subscription' if self._client.subscription else 'key'}"

    def enter(self, event: Replied) -> list[Order]:
        thread = self._bookkeeper.thread(event.agent)
        thread.agent_type = event.agent_type or thread.agent_type
        if event.role is Role.PING:
            return self._ping(event, thread)
        if event.role is Role.COMPACTION:
            return self._compaction(event, thread)
        thread.setup = event.facts.setup
        thread.selected = event.facts.selected
        usage = event.billed.usage
        return self._turn(event, thread) if usage.prompt and not self._bookkeeper.was_proxied(usage) else []

    def _observe(self, event: Replied, thread: Thread, usage: Usage, ttl: int) -> Observed:
        sent = Sending(self._bookkeeper.knowledge.models[event.model or thread.model], ttl, event.effort)
        billed = event.billed if usage is event.billed.usage else Billed(usage, usage.prompt)
        return self._bookkeeper.observe(
            event.agent, event.at, source="plugin", role=event.role, billed=billed, sent=sent
        )

    def _turn(self, event: Replied, thread: Thread) -> list[Order]:
        usage = event.billed.usage
        observed = self._observe(event, thread, usage, _ttl_of(usage, thread))
        if event.agent == MAIN and not self._client.chosen_ttl:
            self._client.ttl = observed.sent.ttl
        if thread.fetching:
            thread.fetched += max(0, event.billed.context - thread.cached)
        only_pings_kept_it = thread.pings and thread.at + thread.ttl < event.at < thread.warm_until
        if only_pings_kept_it and not thread.compacted and is_hit(usage, thread.cached):
            self._view.lessons(thread).worked(lessons.KEEPALIVE, event.at)
        self._bookkeeper.began(event.agent, event.at, observed.sent, "plugin")
        thread.lessons_key = self.lessons_key(thread.model)
        own_tools = tuning.OWN_TOOL_TOKENS if self._client.has_plugin and self._client.switches.offers_recall else 0
        observed.hidden_tools = self._view.deferred(event.agent)
        observed.hidden = observed.hidden_tools + thread.shrunk - thread.fetched - own_tools
        observed.calls = event.calls
        observed.is_resting = not event.calls
        turns = self._bookkeeper.turn(observed)
        turns[0].shrunk_tokens = thread.newly_shrunk
        thread.newly_shrunk = 0
        return _records(turns)

    @staticmethod
    def _usage_of_a_fork(event: Replied, thread: Thread) -> Usage:
        """The client counts a fork from the stream's last event, where some upstreams give only the output."""
        usage = event.billed.usage
        if usage.prompt or not (usage.output or event.client_usd):
            return usage
        if event.at < thread.warm_until:
            return thread.speed_and_place.like(read=thread.size, output=usage.output)
        return thread.speed_and_place.like(written=thread.size, output=usage.output)

    def _ping(self, event: Replied, thread: Thread) -> list[Order]:
        usage = self._usage_of_a_fork(event, thread)
        if not usage.prompt:
            thread.follow(Cue.PING_WAS_IN_VAIN)
            if event.outcome is Outcome.FAILED:
                self._view.lessons(thread).strike(lessons.KEEPALIVE, "Claude Code could not send a ping", event.at)
            return []
        # In mid-turn the client marks a ping at its last whole exchange, which the request before the last had cached.
        expected_read = thread.cached if thread.waiting == USER else thread.cached_before
        observed = self._observe(event, thread, usage, expiry.plugin_ping_ttl(self._view, thread))
        planned = expiry.plugin_ping(self._view, thread)
        is_current = thread.pause is Pause.PINGING
        turns, did_renew = self._bookkeeper.ping(observed, planned, expected_read=expected_read if is_current else 0)
        thread.follow(Cue.PING_RENEWED if did_renew else Cue.PING_WAS_IN_VAIN)
        return _records(turns)

    def _with_retries(self, event: Replied, thread: Thread, usage: Usage) -> Usage:
        """A summary that is cut short is tried again, and only the client's own total shows it. Output stands in."""
        model = self._bookkeeper.knowledge.models[event.model or thread.model]
        reported = DOLLARS.price(model, usage, event.at)
        if not model.prices or event.client_usd <= tuning.UNREPORTED_RETRY * reported:
            return usage
        one_token = output_price(model, usage._replace(output=1), event.at)
        unreported = round((event.client_usd - reported) / one_token) if one_token else 0
        return usage._replace(output=usage.output + unreported)

    def _compaction(self, event: Replied, thread: Thread) -> list[Order]:
        is_at_a_pause = thread.pause is Pause.SUMMARISING
        is_ordered = is_at_a_pause or bool(self._client.chosen_window)
        is_useless = is_ordered and event.is_empty
        usage = NO_USAGE if thread.is_proxied else self._usage_of_a_fork(event, thread)
        turns: list[Turn] = []
        if usage.prompt:
            ttl = self._client.ttl if event.agent == MAIN else thread.ttl
            turns = self._bookkeeper.compaction(
                self._observe(event, thread, self._with_retries(event, thread, usage), ttl)
            )
        thread.follow(Cue.SUMMARY_ENDED)
        if event.outcome is Outcome.DONE and not is_useless:
            thread.compacted = True
            thread.follow(Cue.LET_GO)
            if not is_ordered:
                return _records(turns)
            self._view.lessons(thread).worked(lessons.COMPACTION, event.at)
            return [*_records(turns), self._notice(thread, event.at, is_at_a_pause=is_at_a_pause)]
        self._undo_compaction(thread, turns)
        if is_ordered:
            self._learn_from_failure(event, thread)
        return [*_records(turns), Cancel()] if is_useless else _records(turns)

    @staticmethod
    def _undo_compaction(thread: Thread, turns: list[Turn]) -> None:
        """It was billed, but the history stands."""
        thread.compacted = False
        thread.baseline.on_failed_compaction()
        for turn in turns:
            turn.compactions = 0

    def _learn_from_failure(self, event: Replied, thread: Thread) -> None:
        learned = self._view.lessons(thread)
        if event.is_empty:
            learned.stand_down(lessons.COMPACTION, "a summary came back empty", event.at)
        elif event.outcome is Outcome.FAILED and (event.client_usd or event.billed.usage.output):
            learned.stand_down(lessons.COMPACTION, "a summary was paid for and failed", event.at)
        elif event.outcome is Outcome.FAILED:
            learned.strike(lessons.COMPACTION, "Claude Code could not make a summary", event.at)
        elif self._client.chosen_window:  # or the client would be asked again before every request
            learned.stand_down(lessons.COMPACTION, "a hook stopped a summary", event.at)

    def _notice(self, thread: Thread, at: float, *, is_at_a_pause: bool) -> Notice:
        outlook = self._view.outlook(MAIN, thread, self._view.terms(thread), size=thread.size, at=at)
        text = f"CacheLane had this conversation ({thread.size:,} tokens) summarised"
        if is_at_a_pause:
            text += " before its cache expired"
        saving = DOLLARS.worth(compact.expected_saving(outlook, cold=is_at_a_pause), at)
        if outlook.terms.model.prices and saving > 0:
            text += f", which should save about {words.dollars(saving)}"
            if self._client.subscription:
                text += " at API prices"
        switch = "compaction.at_pauses" if is_at_a_pause else "compaction.when_large"
        return Notice(f"{text}. Claude can still look up any detail. To stop this: cachelane config set {switch} false")
