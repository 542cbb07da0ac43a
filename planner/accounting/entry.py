"""The one way in for a reply: it is priced beside plain Claude Code, and any miss is named."""

from __future__ import annotations

from typing import NamedTuple

from cachelane.core import EXPAND_TOOLS
from cachelane.core.bill import DOLLARS, NOTHING, Bill, rebuild
from cachelane.core.models import ModelTable
from cachelane.core.turn import Turn
from cachelane.planner.accounting import causes
from cachelane.planner.accounting.baseline import Baseline
from cachelane.planner.accounting.observed import Observed, Role


class Entered(NamedTuple):
    turns: list[Turn]  # the reply's own, and then one for each piece of work that was billed beside it
    paid: Bill
    plain: Bill


def _is_steered(observed: Observed, cause: str) -> bool:
    """Whether our pings, TTL or edits decided what the request read."""
    previous = observed.previous
    has_our_ttl = observed.sent.ttl > observed.plain.ttl or previous.ttl > observed.sent.ttl
    return (previous.was_pinged or has_our_ttl or observed.is_edited) and cause not in causes.BY_THE_CLIENT


def _plain_bill(observed: Observed, cause: str, baseline: Baseline, compacts_at: int) -> Bill:
    if observed.role is Role.PING or observed.is_fetch:
        return NOTHING
    if observed.role is Role.COMPACTION:
        return baseline.on_compaction(observed)
    if observed.role is Role.SIDE:
        return baseline.on_side_request(observed)
    return baseline.on_request(observed, compacts_at, is_steered=_is_steered(observed, cause))


def enter(observed: Observed, models: ModelTable, baseline: Baseline | None = None, compacts_at: int = 0) -> Entered:
    """Without a baseline, CacheLane had no hand in the thread, and plain Claude Code would have paid the same."""
    model = observed.sent.model
    usage = observed.billed.usage
    miss = causes.NO_MISS
    if observed.role is Role.TURN:
        miss = causes.name(observed.previous, observed.sent, usage, at=observed.at, clue=observed.clue)
    paid = Bill.of(model, usage)
    plain = _plain_bill(observed, miss.cause, baseline, compacts_at) if baseline else paid
    turn = Turn(
        at=observed.at,
        session=observed.session,
        agent=observed.agent,
        kind=Role.SIDE.value if observed.role is Role.COMPACTION else observed.role.value,
        message_id=observed.message_id,
        source=observed.source,
        agent_type=observed.agent_type,
        subscription=observed.subscription,
        expands=sum(name in EXPAND_TOOLS for name in observed.calls),
        cause=miss.cause,
    )
    turn.set_prices(model, usage, plain)
    if miss.cause and model.prices:
        turn.cause_usd = DOLLARS.worth(rebuild(model, usage, miss.tokens), observed.at)
    return Entered(turn.with_extras(observed.billed, models), paid, plain)
