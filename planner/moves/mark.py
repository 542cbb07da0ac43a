"""Adds cache markers for a client that sets none. A write costs more than plain input, so it needs a second request."""

from __future__ import annotations

from collections.abc import Iterator

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.prompt import FIVE_MINUTES
from cachelane.core.usage import Usage
from cachelane.planner.choose import Option
from cachelane.planner.moves.situation import Request
from cachelane.planner.state import Plan


def options(request: Request) -> Iterator[Option[Plan]]:
    """A marker after the tools and system prompt, and perhaps one at the end."""
    draft, plan, conversation = request.draft, request.plan, request.plan.conversation
    if plan.prompt.markers or not draft.may_mark:
        return
    least = max(draft.config["thresholds.cache_min_tokens"], conversation.model.min_prefix)
    base, later, covered = dict[int, int](), NOTHING, 0
    for end, chance in (-1, request.head_reuse), (plan.last, request.tail_reuse):
        index = plan.prompt.markable(end)
        if index is not None and (size := int(plan.layout.tokens(index) * conversation.scale)) >= least:
            base[index], tokens, covered = FIVE_MINUTES, size - covered, size
            read, sent = (Bill.of(conversation.model, usage) for usage in (Usage(cache_read=tokens), Usage(tokens)))
            later += (read - sent) * chance
            marked = draft.lay_out(plan.effect.frozen, base)
            yield Option(marked, marked.bill, later)
