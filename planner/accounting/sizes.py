"""The proxy's sizes are estimates, and each reply corrects them.

A picture or a PDF can be billed at any size, so a request that brings one says nothing about the text beside it.
"""

from __future__ import annotations

from cachelane.core.reply import Reply
from cachelane.planner import tuning
from cachelane.planner.state import Plan, Thread

_MEDIA = frozenset({"image", "document"})


def _pruned(plan: Plan) -> int:
    return plan.layout.edits.removed[-1] - plan.effect.shrunk_tokens


def _added_text(plan: Plan, before: Plan | None) -> int | None:
    """The estimated tokens by which the history has grown, if only text was appended."""
    if not before or before.conversation is not plan.conversation or not plan.prompt.extends(*before.prompt.tip):
        return None
    added = plan.prompt.blocks[before.prompt.last + 1 :]
    if any(block.kind in _MEDIA or _MEDIA.intersection(block.parts) for block in added):
        return None
    return plan.layout.total + _pruned(plan) - before.layout.total - _pruned(before)


def _pruned_scale_by_difference(plan: Plan, before: Plan, added: int | None, growth: int) -> float:
    conversation = plan.conversation
    earlier = _pruned(before) * (conversation.pruned_scale or conversation.per_text)
    estimated = (_pruned(plan) - _pruned(before)) * conversation.per_text
    newly = estimated if added is None else added * conversation.per_text - growth
    return max(tuning.LEAST_TEXT_SCALE, (earlier + newly) / _pruned(plan))


def calibrate(plan: Plan, before: Plan | None, reply: Reply, thread: Thread) -> None:
    conversation = plan.conversation
    assert reply.billed
    growth = reply.billed.context - thread.baseline.real
    added = _added_text(plan, before)
    is_edited = len(plan.effect.pruned) != conversation.pruned
    if plan.clears and reply.whole:
        conversation.pruned_scale = max(1, reply.cleared_tokens) / max(1, _pruned(plan))
    elif before and before.conversation is conversation and is_edited and _pruned(plan) > 0 and not plan.effect.cleared:
        conversation.pruned_scale = _pruned_scale_by_difference(plan, before, added, growth)
    if added and added > 0 and not is_edited and not thread.fetching:
        scale = growth / added
        weight = added / (added + tuning.TRUSTED_TEXT)
        if tuning.LEAST_TEXT_SCALE < scale < tuning.MOST_TEXT_SCALE:
            conversation.text_scale = conversation.per_text * (1 - weight) + scale * weight
    conversation.scale = reply.billed.context / max(1, plan.layout.total)
