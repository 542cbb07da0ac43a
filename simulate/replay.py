"""Plays a recorded session as today's Claude Code would send it.

The record gives the times, how much each request added, and what each reply said. Everything else is played anew: what
is read and written, and when the client compacts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cachelane.core.bill import DOLLARS, QUOTA, Bill, output_price
from cachelane.core.models import COMPACTION_BUFFER, Model, ModelTable
from cachelane.core.prompt import FIVE_MINUTES
from cachelane.core.usage import NO_USAGE, Usage
from cachelane.formats.transcript import BY_CHOICE, UNSAID
from cachelane.history.recorded import Row
from cachelane.planner import tuning
from cachelane.planner.events import Cause
from cachelane.planner.forecast.context import Context, Terms
from cachelane.planner.state import MAIN

_BY_CHOICE_BELOW = 150_000  # a smaller context was compacted because the user asked, unless the record says otherwise
_FAMILIES = {"sonnet": "claude-sonnet-5-6", "haiku": "claude-haiku-4-5"}
AFTERWARDS = 2 * tuning.HORIZON  # a transcript does not say when its window closed, so it is taken to stay open


class Profile(NamedTuple):
    """A login, and Claude Code's settings."""

    subscription: bool
    ttl: int
    sub_agent_ttl: int = FIVE_MINUTES
    window: int = 0  # 0 for the model's own
    model: str = ""  # in place of the recorded one
    sub_agent_model: str = ""


class Step(NamedTuple):
    """A recorded request, in the tokens of the model that it is played on."""

    row: Row
    model: Model
    speed_and_place: Usage
    growth: int
    output: int
    compacts_first: bool
    compacts_at: int
    recorded_chars_per_token: float


def script(rows: Sequence[Row], models: ModelTable, profile: Profile) -> list[Step]:
    steps, last, largest = [], dict[str, Step](), dict[str, int]()
    rows = [row for row in rows if row.context and row.usage.prompt]
    main = next((row.model for row in rows if not row.agent), "")
    for row in rows:
        largest[row.model] = max(largest.get(row.model, 0), row.context)
    for row in rows:
        name, before = profile.model or row.model, last.get(row.agent)
        if row.agent:  # one that ran on a smaller model than its parent does so again
            smaller = next(
                (new for family, new in _FAMILIES.items() if family in row.model and family not in main), name
            )
            name = profile.sub_agent_model or (smaller if profile.model else name)
        model, usage = models[name], row.usage
        scale = models[row.model].chars_per_token / model.chars_per_token
        output = usage.output if usage.output > row.said / 4 else row.said  # some hold only the stream's first count
        growth = row.context - (before.row.context if before else 0)
        if before and row.compacted:
            growth = int(before.output / scale) + row.added
        by_choice = row.compacted == BY_CHOICE or (
            row.compacted == UNSAID and before and before.row.context < _BY_CHOICE_BELOW
        )
        is_wide = not profile.model and largest[row.model] > model.context  # it was run with the 1M context
        compacts_at = models[f"{name}[1m]"].compacts_at if is_wide else model.compacts_at
        speed_and_place = usage.like() if usage.fast or usage.us_only else NO_USAGE
        step = Step(
            row=row,
            model=model,
            speed_and_place=speed_and_place,
            growth=int(growth * scale),
            output=int(output * scale),
            compacts_first=bool(before and by_choice),
            compacts_at=compacts_at,
            recorded_chars_per_token=models[row.model].chars_per_token,
        )
        steps.append(step)
        last[row.agent] = step
    return steps


@dataclass(slots=True)
class Outcome:
    usd: float = 0
    quota: float = 0
    output_usd: float = 0
    head_usd: float = 0  # what one token at the start of every prompt of the main thread costs
    head_quota: float = 0
    pings: int = 0
    compactions: int = 0
    prunes: int = 0
    refetches: float = 0


class Client:
    """Plain Claude Code."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.outcome = profile, Outcome()
        self.contexts: dict[str, Context] = {}
        self.main: Terms | None = None  # of the main thread's last request

    def play(self, steps: Sequence[Step]) -> Outcome:
        for step in steps:
            self.rest_until(step.row.at)
            self.request(step)
        if steps:
            self.rest_until(steps[-1].row.at + AFTERWARDS)
        return self.outcome

    def pay(self, model: Model, usage: Usage, at: float, times: float = 1) -> None:
        outcome = self.outcome
        outcome.usd += times * DOLLARS.price(model, usage, at)
        outcome.quota += times * QUOTA.price(model, usage, at)
        outcome.output_usd += times * output_price(model, usage, at)

    def pay_bill(self, bill: Bill, at: float) -> None:
        for model, usage, times in bill.charges:
            self.pay(model, usage, at, times)

    def rest_until(self, until: float) -> None:
        if self.main and (at := self.contexts[MAIN].idle_compaction_at(self.main)) < until:
            self.compact(MAIN, self.main, at, Cause.IDLE)

    def compact(self, agent: str, terms: Terms, at: float, cause: Cause, pending: int = 0) -> Bill:
        """`pending` tokens have come since the last request."""
        bill = self.contexts[agent].compact(terms, at, pending)
        self.pay_bill(bill, at)
        self.outcome.compactions += 1
        self.outcome.refetches += tuning.REREADS
        return bill

    def ttl(self, agent: str) -> int:
        return self.profile.sub_agent_ttl if agent else self.profile.ttl

    def is_full(self, step: Step, size: int) -> bool:
        own = step.compacts_at + COMPACTION_BUFFER
        window = min(self.profile.window, max(own, step.model.context)) or own
        return size > window - COMPACTION_BUFFER

    def request(self, step: Step) -> None:
        row, growth = step.row, step.growth
        context = self.contexts.get(row.agent) or self.contexts.setdefault(row.agent, Context())
        terms = Terms(step.model, step.speed_and_place, self.ttl(row.agent))
        if context.size and (step.compacts_first or self.is_full(step, context.size + growth)):
            self.compact(row.agent, terms, row.at, Cause.USER if step.compacts_first else Cause.FULL, max(0, growth))
            growth = 0
        self.send(step, terms, context, max(context.opening, context.size + growth))
        context.resting = not row.calls
        if not row.agent:
            self.main = terms

    def send(self, step: Step, terms: Terms, context: Context, size: int) -> Usage:
        usage = terms.usage(size, context.send(terms, size, step.row.at), step.output)
        self.pay(step.model, usage, step.row.at)
        return usage


class Measured(Client):
    """Also finds what each token of the fixed prefix costs."""

    def send(self, step: Step, terms: Terms, context: Context, size: int) -> Usage:
        usage = super().send(step, terms, context, size)
        if not step.row.agent:
            token, at = terms.usage(1, bool(usage.cache_read)), step.row.at
            self.outcome.head_usd += DOLLARS.price(step.model, token, at)
            self.outcome.head_quota += QUOTA.price(step.model, token, at)
        return usage
