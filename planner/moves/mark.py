"""Adds cache markers for a client that sets none. A write costs more than plain input, so it needs a second request."""

from __future__ import annotations

from collections.abc import Iterator

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.prompt import FIVE_MINUTES
from cachelane.core.usage import Usage
from cachelane.planner.choose import Option
from cachelane.planner.moves.situation import PendingRequest
from cachelane.planner.state import Plan


def options(request: PendingRequest) -> Iterator[Option[Plan]]:
    """A marker after the tools and system prompt, and perhaps one at the end."""
    draft = request.draft
    plan = request.plan
    model = plan.conversation.model
    if plan.prompt.markers or not draft.may_mark:
        return
    least = max(draft.config["thresholds.cache_min_tokens"], model.min_prefix)
    markers: dict[int, int] = {}
    later = NOTHING
    covered = 0
    for end, chance in (-1, request.reuse.head), (plan.last, request.reuse.whole):
        index = plan.prompt.markable(end)
        if index is None:
            continue
        size = int(plan.layout.tokens(index) * plan.conversation.scale)
        if size < least:
            continue
        markers[index] = FIVE_MINUTES
        added = size - covered
        covered = size
        later += (Bill.of(model, Usage(cache_read=added)) - Bill.of(model, Usage(input=added))) * chance
        marked = draft.lay_out(plan.effect.frozen, markers)
        yield Option(marked, now=marked.bill, later=later)
