"""What follows from a session's state: its terms, limits, outlook and budget. Nothing here changes anything."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cachelane.core.bill import DOLLARS, NOTHING, Bill, Tariff
from cachelane.core.config import Config
from cachelane.core.models import COMPACTION_BUFFER, DEFAULT_WINDOW, LARGEST_CONTEXT, Model
from cachelane.core.prompt import FIVE_MINUTES
from cachelane.planner import tuning
from cachelane.planner.accounting.lessons import COMPACTION, KEEPALIVE, PRUNING, Lessons
from cachelane.planner.accounting.observed import Observed
from cachelane.planner.choose import Budget
from cachelane.planner.forecast.context import Terms
from cachelane.planner.forecast.habits import USER
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.pause import Pause
from cachelane.planner.state import MAIN, Knowledge, Plan, Relayed, SessionState, Thread

_WIDE_THRESHOLD = LARGEST_CONTEXT - COMPACTION_BUFFER
_THRESHOLDS = DEFAULT_WINDOW - COMPACTION_BUFFER, _WIDE_THRESHOLD, LARGEST_CONTEXT


@dataclass(slots=True)
class View:
    knowledge: Knowledge
    state: SessionState
    relayed: dict[str, Relayed]

    @property
    def config(self) -> Config:
        return self.knowledge.config.in_mode(self.state.client.mode)

    @property
    def tariff(self) -> Tariff:
        return self.knowledge.quota if self.state.client.subscription else DOLLARS

    @property
    def is_active(self) -> bool:
        return not self.config["proxy.relay_only"]

    def lessons(self, thread: Thread) -> Lessons:
        return self.knowledge.lessons_of(thread.lessons_key)

    def may_ping(self, thread: Thread, at: float) -> bool:
        client = self.state.client
        is_wanted = self.is_active and self.config["keepalive.policy"] != "off"
        has_key = not client.subscription and not client.login_is_unknown
        return is_wanted and has_key and self.lessons(thread).allows(KEEPALIVE, at)

    def plugin_may_ping(self, agent: str, thread: Thread, at: float) -> bool:
        if thread.is_proxied or (agent != MAIN and not self.state.client.has_short_pings):
            return False
        # Before a thread's second request, the client finds no reply to put a ping's marker on.
        can_be_marked = thread.waiting == USER or thread.cached_before > 0
        return can_be_marked and self.may_ping(thread, at)

    def plugin_prunes(self, thread: Thread, at: float) -> bool:
        """Whether pruning is the plugin's to do. It needs the client's own compaction to start it."""
        client = self.state.client
        switches = client.switches
        is_possible = switches.auto_compaction and switches.offers_recall and switches.can_rewrite_history
        return client.has_plugin and is_possible and self.config.may_prune and self.lessons(thread).allows(PRUNING, at)

    def may_prune(self, thread: Thread, at: float) -> bool:
        last = thread.pruning.last_request
        is_too_soon = last is not None and thread.requests - last < tuning.REQUESTS_BETWEEN_PRUNES
        return not is_too_soon and self.plugin_prunes(thread, at)

    def needs_a_summary(self, thread: Thread) -> bool:
        """The last resort: a large conversation whose rows were seen, and that pruning would leave nearly as large."""
        if thread.size < tuning.SMALLEST_COMPACTION or not thread.pruning.prompts_fit:
            return False
        return thread.pruning.estimate(thread.size).left > tuning.HARDLY_PRUNABLE * thread.size

    @property
    def may_summarise(self) -> bool:
        """Whether every switch, ours and Claude Code's, leaves it to us when a conversation is summarised."""
        client = self.state.client
        switches = client.switches
        is_wanted = client.has_plugin and self.config.may_prune
        is_left_to_us = switches.auto_compaction and not switches.chose_window
        return is_wanted and is_left_to_us and switches.offers_recall and switches.can_rewrite_history

    def may_summarise_at_pause(self, thread: Thread, at: float) -> bool:
        is_wanted = self.config["compaction.at_pauses"] and self.state.client.switches.idle_compaction
        is_ready = thread.waiting == USER and self.needs_a_summary(thread)
        return self.may_summarise and is_wanted and is_ready and self.lessons(thread).allows(COMPACTION, at)

    def compacts_at(self, model: Model) -> int:
        """The size at which plain Claude Code would. Without the plugin, only the largest prompt so far shows it."""
        client = self.state.client
        if not client.switches.auto_compaction:
            return max(model.context, client.largest)
        size = client.compacts_at or model.compacts_at
        if client.largest <= size + tuning.WINDOW_OVERSHOOT:
            return size
        return next((larger for larger in _THRESHOLDS if larger > client.largest), size)

    def room(self, model: Model, *, wide: bool) -> float:
        """The client compacts by the usage that it is told, so what is hidden from it must fit on top of its window."""
        client = self.state.client
        is_wide = wide or max(client.largest, client.compacts_at) > model.context
        compacts_at = _WIDE_THRESHOLD if wide and model.context < LARGEST_CONTEXT else self.compacts_at(model)
        return (LARGEST_CONTEXT if is_wide else model.context) - compacts_at - tuning.CONTEXT_MARGIN

    def terms(self, thread: Thread, ttl: int = 0) -> Terms:
        return Terms(self.knowledge.models[thread.model], thread.speed_and_place, ttl or thread.ttl or FIVE_MINUTES)

    def outlook(self, agent: str, thread: Thread, terms: Terms, size: int, at: float) -> Outlook:
        return Outlook(
            terms=terms,
            habits=self.knowledge.habits,
            size=size,
            opening=thread.baseline.context.opening or size,
            requests=thread.requests,
            compacts_at=self.compacts_at(terms.model),
            sub_agent=agent != MAIN,
            pinged=self.may_ping(thread, at),
        )

    def budget(self, at: float, plain: Bill = NOTHING) -> Budget:
        in_flight = [relayed.ping.plan.bill for relayed in self.relayed.values() if relayed.ping]
        return Budget(self.state.account, self.tariff, at, promised=sum(in_flight, NOTHING), plain=plain)

    def deferred(self, agent: str) -> int:
        return sum(self.state.client.deferred.values()) if agent == MAIN else 0

    def hidden(self, plan: Plan) -> int:
        """The tokens that plain Claude Code would have sent and this request does not."""
        conversation = plan.conversation
        effect = plan.effect
        pruned = plan.layout.edits.removed[-1] - effect.shrunk_tokens if plan.clears or not effect.cleared else 0
        text = effect.shrunk_tokens - conversation.references.to_plain.removed[-1] - plan.prompt.own_tool_tokens
        per_text = conversation.per_text
        return int(pruned * (conversation.pruned_scale or per_text) + text * per_text) + self.deferred(plan.agent)

    def is_forced(self, thread: Thread, observed: Observed) -> bool:
        """Whether the client compacted because of the conversation's size, and not because the user asked."""
        is_idle = observed.at - thread.at >= tuning.IDLE_COMPACTION_SECONDS
        if is_idle and thread.size >= tuning.IDLE_COMPACTION_TOKENS:
            return True
        return observed.billed.context >= tuning.NEARLY_FULL * self.compacts_at(self.knowledge.models[thread.model])

    def ping_period(self, thread: Thread) -> float:
        config = self.config
        if config["keepalive.policy"] == "static" and thread.ttl == FIVE_MINUTES:
            return float(config["keepalive.interval_seconds"])
        return thread.ttl - tuning.PING_LEAD[thread.ttl]

    def ping_due(self, thread: Thread) -> float:
        """When the thread's pause must next be looked at; infinity for never."""
        config = self.config
        if thread.pause is not Pause.OPEN or not thread.ttl:
            return math.inf
        due = thread.warm_until - tuning.PING_LEAD[thread.ttl]
        if config["keepalive.policy"] == "static" and thread.ttl == FIVE_MINUTES:
            first = thread.at + config["keepalive.idle_threshold_seconds"]
            due = thread.pinged_at + self.ping_period(thread) if thread.pings else first
        return due if due < thread.at + tuning.HORIZON else math.inf
