"""Shrinks the results that are new in a request, on models that let a proxy rewrite them."""

from __future__ import annotations

from collections.abc import Iterator

from cachelane.planner.choose import Option
from cachelane.planner.moves.situation import PendingRequest
from cachelane.planner.state import Plan


def options(request: PendingRequest) -> Iterator[Option[Plan]]:
    draft = request.draft
    plan = request.plan
    prompt = plan.prompt
    conversation = plan.conversation
    if not draft.may_shrink or not (enabled := draft.config.shrinkers) or not prompt.offers_expand:
        return
    fresh = prompt.last + 1  # the first block that has never gone out
    while fresh and prompt.blocks[fresh - 1].role != "assistant":
        fresh -= 1
    if prompt.extends(*conversation.sent):
        fresh = max(fresh, conversation.sent[0] + 1)
    newest = prompt.blocks[-1].upto - (prompt.blocks[fresh - 1].upto if fresh else 0)
    if (plan.layout.edits.removed[-1] + newest) * conversation.per_text > request.room:
        enabled = []  # the results are still indexed
    before = plan.effect.frozen
    frozen = conversation.shrinker.shrink(prompt, before, fresh=fresh, protection=draft.protection, enabled=enabled)
    if frozen is not before:
        shrunk = draft.changed(plan, f"shrank {len(frozen.shrunk) - len(before.shrunk)} new results", frozen)
        shrunk.shrunk_tokens = plan.layout.total - shrunk.layout.total
        yield Option(shrunk, now=shrunk.bill)
