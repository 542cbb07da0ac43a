"""Plays a recorded session with the plugin and the real planner."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.models import COMPACTION_BUFFER, Model
from cachelane.core.prompt import ONE_HOUR
from cachelane.core.usage import Billed, Usage
from cachelane.planner import events, tuning
from cachelane.planner.accounting.observed import Role
from cachelane.planner.events import Cause, Facts
from cachelane.planner.forecast.context import Context, Terms
from cachelane.planner.hands.overrides import TTL, WINDOW
from cachelane.planner.moves.defer import RARE_TOOLS, SEARCH_TOOL
from cachelane.planner.orders import (
    AskForHistory,
    Compact,
    Configure,
    Defer,
    KeepWarm,
    Look,
    Order,
    ReplaceHistory,
    WakeAt,
)
from cachelane.planner.session import Session
from cachelane.planner.state import MAIN, Switches
from cachelane.simulate.outline import Outline
from cachelane.simulate.replay import AFTERWARDS, Client, Outcome, Profile, Step


class WithPlugin(Client):
    """Reports to a session as the mod does, and obeys it. A prune's size and refetches are as the planner expects."""

    can_rewrite_history = True

    def __init__(self, profile: Profile, session: Session, fixed: tuple[str, ...] = ()) -> None:
        """`fixed` are the settings that the user chose."""
        super().__init__(profile)
        self.session = session
        self._fixed = fixed
        self._wake_at = math.inf
        self._chosen: dict[str, str | int | None] = {}
        self._deferred: list[str] = []
        self._to_prune: set[str] = set()
        self._outlines = defaultdict[str, Outline](Outline)
        self._terms: dict[str, Terms] = {}  # of each thread's last request
        self._output = 0  # of the main thread's last reply

    def tell(self, event: events.Event) -> list[Order]:
        orders = self.session.handle(event)
        for order in orders:
            if isinstance(order, WakeAt):
                self._wake_at = max(order.at or math.inf, event.at + 1)
            elif isinstance(order, Configure):
                self._chosen[order.setting] = order.value
            elif isinstance(order, Defer):
                self._deferred = order.tools[:]
            elif isinstance(order, AskForHistory):
                self._to_prune.add(order.agent)
        return orders

    def report(
        self, role: Role, agent: str, model: Model, usage: Usage, at: float, calls: tuple[str, ...] = ()
    ) -> None:
        facts = Facts(selected=model.name)
        for order in self.tell(events.Replied(at, facts, role, agent, model.name, Billed(usage, usage.prompt), calls)):
            if isinstance(order, Look):
                self._consult(agent, self._terms[agent], at, Cause.LOOK)

    def play(self, steps: Sequence[Step]) -> Outcome:
        if not steps:
            return self.outcome
        switches = Switches(
            chose_ttl=TTL in self._fixed,
            chose_window=WINDOW in self._fixed,
            can_rewrite_history=self.can_rewrite_history,
        )
        facts = Facts(
            login=events.SUBSCRIPTION if self.profile.subscription else events.KEY,
            ttl=self.profile.ttl,
            compacts_at=max(0, self.profile.window - COMPACTION_BUFFER),
            switches=switches,
            model=steps[0].model.name,
        )
        self.tell(events.Started(steps[0].row.at, facts, RARE_TOOLS | {SEARCH_TOOL: 0}))
        super().play(steps)
        self.tell(events.Ended(steps[-1].row.at + AFTERWARDS))
        return self.outcome

    def ttl(self, agent: str) -> int:
        return ONE_HOUR if not agent and self._chosen.get(TTL) else super().ttl(agent)

    def is_full(self, step: Step, size: int) -> bool:
        window = self.session.state.client.chosen_window
        return super().is_full(step, size) or (bool(window) and size > window - COMPACTION_BUFFER)

    # Pauses

    def next_alarm(self) -> float:
        return self._wake_at

    def rest_until(self, until: float) -> None:
        while self.main and (at := self.next_alarm()) < until:
            super().rest_until(at)
            if at == self.next_alarm():
                self.alarm(self.main, at)
        super().rest_until(until)

    def alarm(self, terms: Terms, at: float) -> None:
        self._wake_at = math.inf
        for order in self.tell(events.Woke(at, Facts())):
            if isinstance(order, Look):
                self._consult(MAIN, terms, at, Cause.LOOK)
            elif isinstance(order, Compact):
                self.compact(MAIN, terms, at, Cause.PLUGIN, self._output)
            elif isinstance(order, KeepWarm):
                self._ping(order.agent, at)

    def _ping(self, agent: str, at: float) -> None:
        context = self.contexts[agent]
        terms = self._terms[agent]
        usage = terms.usage(context.size, context.readable(terms, at), output=1)
        self.pay(terms.model, usage, at)
        self.pinged(agent, at + terms.ttl)
        self.report(Role.PING, agent, terms.model, usage, at)

    def pinged(self, agent: str, until: float) -> None:
        self.contexts[agent].expires = max(self.contexts[agent].expires, until)
        self.outcome.pings += 1

    # Prunes and summaries

    def _consult(self, agent: str, terms: Terms, at: float, cause: Cause) -> bool:
        """Whether the history was pruned."""
        outline = self._outlines[agent]
        orders = self.tell(events.Consulted(at, Facts(model=terms.model.name), cause, agent, outline.rows()))
        for order in orders:
            if isinstance(order, ReplaceHistory):
                outline.replace(order)
                self._prune(self.contexts[agent], terms, at, order)
                return True
        return False

    def _prune(self, context: Context, terms: Terms, at: float, order: ReplaceHistory) -> None:
        effect = order.effect
        context.size = effect.left + effect.returning
        context.cached = min(context.opening, tuning.HEAD)
        context.resting = False  # so the client has no idle compaction left to make
        self.pay_bill(terms.request(effect.left, effect.left, tuning.REREAD_OUTPUT, effect.refetches), at)
        self.outcome.prunes += 1
        self.outcome.refetches += effect.refetches

    def compact(self, agent: str, terms: Terms, at: float, cause: Cause, pending: int = 0) -> Bill:
        is_ordered = cause is Cause.FULL and self.session.state.client.chosen_window
        if self._consult(agent, terms, at, Cause.PLUGIN if is_ordered else cause):
            return NOTHING
        bill = super().compact(agent, terms, at, cause, pending)
        del self._outlines[agent]
        self.report(Role.COMPACTION, agent, terms.model, bill.charges[0].usage, at)
        return bill

    # Requests

    def _tools_growth(self, step: Step) -> int:
        """The tokens by which this request of the main thread grows otherwise than recorded, because of our tools."""
        deferred = self.session.state.client.deferred
        if MAIN not in self.contexts:
            return max(-(step.growth // 2), tuning.OWN_TOOL_TOKENS - sum(deferred.values()))
        growth = 0
        for tool in set(self._deferred).intersection(step.row.calls):  # a search comes first, and loads it
            self._deferred.remove(tool)
            size = self.contexts[MAIN].size
            growth += deferred[tool]
            search = Terms(step.model, step.speed_and_place, self.ttl(MAIN)).request(size, size, tuning.REREAD_OUTPUT)
            self.pay_bill(search, step.row.at)
        return growth

    def request(self, step: Step) -> None:
        row = step.row
        growth = step.growth
        self._outlines[row.agent].add(row, step.recorded_chars_per_token)
        if row.agent == MAIN:
            if row.prompted:
                size = None if MAIN in self.contexts else 0
                self.tell(events.Prompted(row.at, Facts(model=step.model.name, size=size)))
            growth += self._tools_growth(step)
            self._output = step.output
        if row.agent in self._to_prune and not step.compacts_first:
            self._to_prune.remove(row.agent)
            if self._consult(
                row.agent, Terms(step.model, step.speed_and_place, self.ttl(row.agent)), row.at, Cause.PRUNE
            ):
                growth = 0  # what is left includes it
        super().request(step._replace(growth=growth) if growth != step.growth else step)

    def send(self, step: Step, terms: Terms, context: Context, size: int) -> Usage:
        usage = super().send(step, terms, context, size)
        self._terms[step.row.agent] = terms
        self.report(Role.TURN, step.row.agent, step.model, usage, step.row.at, step.row.calls)
        return usage
