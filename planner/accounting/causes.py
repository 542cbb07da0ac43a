"""Why a cached prefix had to be written again, and what that cost."""

from __future__ import annotations

from cachelane.core import turn
from cachelane.core.bill import DOLLARS, rebuild
from cachelane.core.models import Model
from cachelane.core.prompt import FIVE_MINUTES
from cachelane.core.turn import Turn
from cachelane.planner.accounting import drift
from cachelane.planner.state import Plan


def note(record: Turn, model: Model, cause: str, tokens: int) -> None:
    record.cause = cause
    record.cause_usd = DOLLARS.worth(rebuild(model, record.usage, tokens), record.at) if model.prices else 0


def of_plan(before: Plan | None, plan: Plan, *, compacted: bool) -> tuple[str, drift.Drift | None]:
    """What the proxy can see before any usage is known."""
    conversation, prompt = plan.conversation, plan.prompt
    if before:
        if before.prompt.model != prompt.model:
            return turn.MODEL_SWITCH, None
        if before.conversation is not conversation and (compacted or prompt.last < before.prompt.last):
            return turn.COMPACTION, None
        if found := drift.find(before.prompt, prompt):
            return turn.EDITED_HISTORY if found.region.startswith("message") else turn.CHANGED_HEAD, found
        if not plan.is_warm and not prompt.extends(*before.prompt.tip):
            return turn.EDITED_HISTORY, None
    if conversation.last_at and not plan.is_warm and plan.markers:
        if plan.at - conversation.last_at > FIVE_MINUTES:
            return turn.IDLE_EXPIRY, None
        if len(plan.effect.pruned) != conversation.pruned:
            return turn.PRUNE, None
    return "", None
