"""What follows from a session's state: its terms, limits, outlook and budget. Nothing here changes anything."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cachelane.core.bill import DOLLARS, NOTHING, Bill, Tariff
from cachelane.core.models import COMPACTION_BUFFER, DEFAULT_WINDOW, LARGEST_CONTEXT, Model
from cachelane.core.prompt import FIVE_MINUTES
from cachelane.planner import tuning
from cachelane.planner.accounting.baseline import Seen
from cachelane.planner.accounting.lessons import KEEPALIVE, Lessons
from cachelane.planner.choose import Budget
from cachelane.planner.forecast.context import Terms
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.state import MAIN, Knowledge, Plan, Relayed, SessionState, Thread

_OVERSHOOT = 10_000  # tokens by which a prompt can pass the window before the client notices
_SIZES = DEFAULT_WINDOW - COMPACTION_BUFFER, LARGEST_CONTEXT - COMPACTION_BUFFER, LARGEST_CONTEXT


@dataclass(slots=True)
class View:
    knowledge: Knowledge
    state: SessionState
    relayed: dict[str, Relayed]

    @property
    def tariff(self) -> Tariff:
        return self.knowledge.quota if self.state.client.subscription else DOLLARS

    @property
    def is_active(self) -> bool:
        return not self.knowledge.config["proxy.relay_only"]

    def lessons(self, thread: Thread) -> Lessons:
        return self.knowledge.lessons_of(thread.lessons_key)

    def may_ping(self, thread: Thread, at: float) -> bool:
        is_wanted = self.is_active and self.knowledge.config["keepalive.policy"] != "off"
        return is_wanted and not self.state.client.subscription and self.lessons(thread).allows(KEEPALIVE, at)

    def compacts_at(self, model: Model) -> int:
        """The size at which plain Claude Code would, as far as its settings and its largest prompt show."""
        client = self.state.client
        if client.never_compacts:
            return model.context
        size = client.window - COMPACTION_BUFFER if client.window else model.compacts_at
        return size if client.largest <= size + _OVERSHOOT else next((s for s in _SIZES if s > client.largest), size)

    def room(self, model: Model, *, wide: bool) -> float:
        """The client compacts by the usage that it is told, so what is hidden from it must fit on top of its window."""
        client = self.state.client
        is_wide = wide or max(client.largest, client.window) > model.context
        compacts_at = _SIZES[1] if wide and model.context < LARGEST_CONTEXT else self.compacts_at(model)
        return (LARGEST_CONTEXT if is_wide else model.context) - compacts_at - tuning.CONTEXT_MARGIN

    def terms(self, thread: Thread, ttl: int = 0) -> Terms:
        return Terms(self.knowledge.models[thread.model], thread.form, ttl or thread.ttl or FIVE_MINUTES)

    def outlook(self, agent: str, thread: Thread, terms: Terms, size: int, at: float) -> Outlook:
        opening, habits = thread.baseline.context.opening or size, self.knowledge.habits
        pinged, compacts_at = self.may_ping(thread, at), self.compacts_at(terms.model)
        return Outlook(terms, habits, size, opening, thread.requests, compacts_at, agent != MAIN, pinged)

    def budget(self, at: float, plain: Bill = NOTHING) -> Budget:
        in_flight = [relayed.ping.plan.bill for relayed in self.relayed.values() if relayed.ping]
        return Budget(self.state.account, self.tariff, at, sum(in_flight, NOTHING), plain)

    def deferred(self, agent: str) -> int:
        return sum(self.state.client.deferred.values()) if agent == MAIN else 0

    def hidden(self, plan: Plan) -> int:
        """The tokens that plain Claude Code would have sent and this request does not."""
        conversation, effect = plan.conversation, plan.effect
        pruned = plan.layout.edits.removed[-1] - effect.shrunk_tokens if plan.clears or not effect.cleared else 0
        text = effect.shrunk_tokens - conversation.references.unaided.removed[-1] - plan.prompt.own_tool_tokens
        per_text = conversation.per_text
        return int(pruned * (conversation.pruned_scale or per_text) + text * per_text) + self.deferred(plan.agent)

    def is_forced(self, thread: Thread, seen: Seen) -> bool:
        """Whether the client compacted because of the conversation's size, and not because the user asked."""
        is_idle = seen.at - thread.at >= tuning.IDLE_COMPACTION_SECONDS and thread.size >= tuning.IDLE_COMPACTION_TOKENS
        return is_idle or seen.billed.context >= 0.9 * self.compacts_at(self.knowledge.models[thread.model])

    def ping_due(self, thread: Thread) -> float:
        """When the thread's pause must next be looked at; infinity for never."""
        config = self.knowledge.config
        if thread.settled or not thread.ttl:
            return math.inf
        due = thread.warm_until - tuning.PING_LEAD[thread.ttl]
        if config["keepalive.policy"] == "static" and thread.ttl == FIVE_MINUTES:
            first = thread.at + config["keepalive.idle_threshold_seconds"]
            due = thread.pinged_at + config["keepalive.interval_seconds"] if thread.pings else first
        return due if due < thread.at + tuning.HORIZON else math.inf
