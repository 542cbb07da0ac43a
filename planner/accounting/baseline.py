"""What plain Claude Code would have been billed for a request: measured where it can be, and estimated elsewhere."""

from __future__ import annotations

from cachelane.core.cache import NOWHERE, Layout, Lookup
from cachelane.core.prompt import ONE_HOUR
from cachelane.core.reply import Reply
from cachelane.core.usage import Usage
from cachelane.planner.state import Plan


def _read(plan: Plan, usage: Usage, total: float, unaided: Layout, lookup: Lookup, our_miss: bool) -> float:
    layout, scale, hit = plan.layout, plan.conversation.scale, lookup.hit
    unread = scale * (unaided.total - unaided.tokens(hit))
    if not plan.prompt.markers:
        return 0
    if hit == plan.lookup.hit and not our_miss:  # both would have fared alike, however the prediction did
        if hit < 0 or not usage.cache_read:
            return usage.cache_read
        return total - (usage.prompt - usage.cache_read) - (unread - scale * (layout.total - layout.tokens(hit)))
    read = total - unread if hit >= 0 else scale * unaided.tokens(hit)
    # A read that we did not predict, such as of another session's tools, is not our doing.
    return max(read, usage.cache_read) if plan.lookup.hit == NOWHERE else read


def unaided_usage(plan: Plan, usage: Usage, reply: Reply, *, our_miss: bool) -> Usage:
    """Also sends the request to the model of plain Claude Code's cache."""
    conversation, prompt, layout = plan.conversation, plan.prompt, plan.layout
    unaided, scale = Layout(prompt, conversation.references.unaided), conversation.scale
    lookup = conversation.unaided_cache.send(unaided, prompt.markers, plan.at)
    total = usage.prompt + scale * (unaided.total - layout.total - prompt.own_tool_tokens)
    if lookup == plan.lookup and unaided.total == layout.total and plan.markers == prompt.markers:
        return usage.plus(read=-min(usage.cache_read, usage.prompt - int(total)))
    if plan.effect.cleared and reply.whole:
        total += reply.cleared_tokens - scale * layout.edits.removed[-1]
    read = max(0, min(_read(plan, usage, total, unaided, lookup, our_miss), total))
    plain = total - read
    if prompt.markers:
        unmarked = scale * (unaided.total - unaided.tokens(lookup.short))
        plain = min(plain, usage.input if lookup.short == plan.lookup.short else unmarked)
    # Plain Claude Code would have compacted, so no credit is taken for a larger prompt than it could have sent.
    excess = max(0, total - max(conversation.model.compacts_at, usage.prompt))
    written, read = max(0, total - read - plain - max(0, excess - read)), max(0, read - excess)
    uncached = usage._replace(input=int(plain), cache_read=0, cache_write_5m=0, cache_write_1h=0)
    return uncached.plus(read=int(read), written=int(written), long=prompt.ttl == ONE_HOUR)
