"""Takes in what the API did with a plan: checks the prediction, learns, and bills it beside plain Claude Code."""

from __future__ import annotations

from cachelane.core import EXPAND_TOOL, OWN_TOOL_PREFIX, turn
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.reply import Reply
from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.planner.accounting import baseline, counting, drift, lessons
from cachelane.planner.forecast.habits import DELEGATE, NOTHING, TOOL, USER, Habits
from cachelane.planner.state import Plan, Thread

_SLOW_TOOLS = frozenset({"Agent", "Task", "TaskOutput", "Workflow", "AskUserQuestion", "ExitPlanMode"})
_ADVICE_UNITS = 50_000  # what the 1-hour setting must have been worth before it is mentioned


def adopt(plan: Plan) -> None:
    """Call once the plan's decisions are stored, before the request goes out."""
    conversation, prompt = plan.conversation, plan.prompt
    if not plan.traits.side:
        conversation.frozen = plan.effect.frozen
    if not plan.traits.side or prompt.extends(*conversation.sent):
        conversation.sent = prompt.tip


def _explain_rewrite(thread: Thread, plan: Plan, record: Turn) -> None:
    conversation, prompt, before = plan.conversation, plan.prompt, thread.plan
    if before and before.prompt.model != prompt.model:
        record.cause = turn.MODEL_SWITCH
    elif before and before.conversation is not conversation and (thread.compacted or prompt.last < before.prompt.last):
        record.cause = turn.COMPACTION
    elif before and (found := drift.find(before.prompt, prompt)):
        record.drift_region, record.drift_kind = found
        record.cause = turn.EDITED_HISTORY if found.region.startswith("message") else turn.CHANGED_HEAD
    elif before and not plan.is_warm and not prompt.extends(*before.prompt.tip):
        record.cause = turn.EDITED_HISTORY
    elif plan.batch and plan.batch.warm:
        record.cause = turn.PRUNE
    elif conversation.last_at and not plan.is_warm:
        if plan.at - conversation.last_at > FIVE_MINUTES:
            record.cause = turn.IDLE_EXPIRY
        elif plan.reasons:
            record.cause = turn.PRUNE


def accepted(habits: Habits, thread: Thread, plan: Plan) -> Turn:
    """Call when the API starts to answer. The cache's clock is already running, so pings may start too."""
    conversation = plan.conversation
    record = Turn(plan.at, thread.session, thread.agent, "side" if plan.traits.side else "turn", plan.prompt.model)
    conversation.cache.record(plan.layout, plan.live, plan.markers, plan.lookup, plan.at)
    if plan.traits.side:
        return record
    _explain_rewrite(thread, plan, record)
    since = thread.plan.at if thread.plan else conversation.last_at or plan.at
    habits.note_wait(thread.waiting, plan.at - since, returned=True)
    if not plan.traits.sub_agent:
        habits.note_request(plan.at - since)
    _weigh_long_tier(thread, plan, plan.at - since, record)
    conversation.last_at = plan.at
    conversation.cold_starts += record.cause == turn.IDLE_EXPIRY
    thread.plan, thread.waiting, thread.may_ping, thread.compacted = plan, TOOL, True, False
    thread.pings, thread.considered_until = 0, 0
    record.pruned_blocks = len(plan.batch.uses) if plan.batch else 0
    record.cache_injected = int(bool(plan.markers) and not plan.prompt.markers)
    return record


def _weigh_long_tier(thread: Thread, plan: Plan, pause: float, record: Turn) -> None:
    if thread.advised or plan.prompt.ttl == ONE_HOUR:
        return
    rates, total = plan.conversation.model.rates, plan.prompt.tokens(plan.last)
    before = thread.plan.prompt.tokens(thread.plan.last) if thread.plan else 0
    kept = before if thread.plan and thread.plan.conversation is plan.conversation and pause < ONE_HOUR else 0
    thread.long_tier_gain -= max(0, total - kept) * (rates.write_1h - rates.write_5m)
    thread.long_tier_gain += kept * (rates.write_5m - rates.read) * (pause > FIVE_MINUTES)
    thread.advised = thread.long_tier_gain > _ADVICE_UNITS
    record.ttl_advice = int(thread.advised)


def ended(habits: Habits, thread: Thread, now: float) -> None:
    """The thread will not be waited for any longer."""
    if thread.plan:
        habits.note_wait(thread.waiting, now - thread.plan.at, returned=False)
    thread.waiting = NOTHING


def _fell_short(plan: Plan, usage: Usage) -> bool:
    # The last request's size is known exactly. Any other prefix is an estimate.
    share = 0.9 if plan.is_warm else 0.6
    return usage.cache_read < share * plan.predicted.cache_read - plan.conversation.model.min_prefix


def _relied_on(plan: Plan, pinged: bool) -> str:
    """The mechanism that a read of the cache puts to the test."""
    if plan.lookup.hit < 0 or not plan.conversation.model.keeps_thinking:
        return ""
    if pinged:
        return lessons.KEEPALIVE
    if plan.batch:
        return lessons.WARM_PRUNING
    if plan.effect.cleared or plan.effect.results:
        return lessons.CONTEXT_EDITING if plan.effect.cleared else lessons.REWRITING
    if plan.is_promoted:
        return lessons.PROMOTION
    return lessons.MARKERS if plan.markers != plan.prompt.markers else ""


def _learn(plan: Plan, reply: Reply, mechanism: str, *, missed: bool) -> None:
    prompt, effect, cache, learned = plan.prompt, plan.effect, plan.conversation.cache, plan.conversation.lessons
    if effect.cleared and reply.whole and not counting.check(effect, prompt, plan.reading, reply.cleared_uses, learned):
        # Another set was cleared. That explains any miss, and what was written is not what we planned.
        cache.entries = [entry for entry in cache.entries if entry.block <= max(-1, plan.lookup.hit)]
    elif mechanism and not plan.traits.side:
        learned.note(mechanism, missed=missed)
        if mechanism == lessons.CONTEXT_EDITING and not missed and prompt.answers_a_call:
            learned.editing_has_worked |= effect.frozen.rules.clears(prompt, prompt.uses[-1])


def _bill(plan: Plan, record: Turn, usage: Usage, unaided: Usage | None) -> None:
    """Without `unaided`, plain Claude Code would not have sent this request at all."""
    model = plan.conversation.model
    record.usage, record.paid_usd = usage, model.dollars(usage, plan.at)
    record.cost_units = model.rates.of_prompt(usage) + (0 if unaided else usage.output * model.rates.output)
    record.baseline_units = model.rates.of_prompt(unaided) if unaided else 0
    baseline_usd = model.dollars(unaided or Usage(), plan.at)
    record.saved_usd = None if baseline_usd is None or record.paid_usd is None else baseline_usd - record.paid_usd
    plan.conversation.account.add(model, record.cost_units, record.baseline_units)


def _waiting_for(reply: Reply, plan: Plan) -> str:
    if reply.calls or not reply.whole:
        return DELEGATE if _SLOW_TOOLS & set(reply.calls.values()) else TOOL
    return NOTHING if plan.traits.sub_agent else USER


def answered(habits: Habits, thread: Thread, plan: Plan, reply: Reply, record: Turn, *, pinged: bool) -> None:
    """Completes `record`. `pinged` says whether pings came between the last request and this one."""
    conversation, prompt, usage = plan.conversation, plan.prompt, reply.usage
    if thread.plan is plan:
        thread.waiting = _waiting_for(reply, plan)
        thread.may_ping &= bool(usage and usage.cache_read + usage.written)  # an upstream may have no cache
    if not usage or not usage.prompt:
        return
    missed, mechanism = _fell_short(plan, usage), _relied_on(plan, pinged)
    _learn(plan, reply, mechanism, missed=missed)
    if missed and not record.cause and not plan.traits.side:
        record.cause = turn.UNKNOWN
    scale = usage.prompt / max(1, plan.layout.total)
    if record.cause:
        added = prompt.tokens(prompt.last) - prompt.tokens(prompt.before_newest_turn or 0)
        rewritten = usage.written - (0 if record.cause == turn.COMPACTION else int(scale * added))
        record.cause_usd = conversation.model.rebuild_dollars(usage, max(0, rewritten), plan.at)
    conversation.scale, record.message_id = scale, reply.id or None
    if reply.calls and all(name.startswith(OWN_TOOL_PREFIX) for name in reply.calls.values()):
        _bill(plan, record, usage, None)
    else:
        _bill(plan, record, usage, baseline.unaided_usage(plan, usage, reply, our_miss=missed and bool(mechanism)))
    record.expands = list(reply.calls.values()).count(EXPAND_TOOL)
    habits.refetches += bool(record.expands) and not plan.traits.sub_agent
    if thread.plan is plan:
        habits.refetches += conversation.references.take_surplus_rereads()
        by_hook = conversation.references.hook_tokens
        record.shrunk_tokens = int(scale * (plan.shrunk_tokens + by_hook[prompt.turn]))
        record.warm_until = plan.at + plan.ttl


def pinged(thread: Thread, ping: Plan, usage: Usage) -> Turn:
    conversation = ping.conversation
    record = Turn(ping.at, thread.session, thread.agent, "ping", ping.prompt.model)
    _bill(ping, record, usage, None)
    missed = usage.written > 0.1 * usage.prompt or not usage.cache_read
    # A ping inside the request's own TTL shows that the prefix is right, not that pings renew it.
    if missed or thread.pings:
        conversation.lessons.note(lessons.KEEPALIVE if ping.is_whole else lessons.PARTIAL_PINGS, missed=missed)
    if thread.plan and thread.plan.prompt is ping.prompt:
        conversation.cache.record(ping.layout, ping.live, ping.markers, ping.lookup, ping.at)
        thread.pings, thread.pinged_at, thread.may_ping = thread.pings + 1, ping.at, not missed
        record.warm_until = ping.at + ping.ttl if ping.is_whole else 0
    return record


def ping_timed_out(thread: Thread, ping: Plan) -> Turn:
    """It may well have been billed, so it is counted."""
    record = Turn(ping.at, thread.session, thread.agent, "ping", ping.prompt.model)
    _bill(ping, record, ping.predicted, None)
    ping.conversation.lessons.note(lessons.KEEPALIVE, missed=True)
    return record


def ping_refused(thread: Thread, ping: Plan, status: int) -> None:
    thread.may_ping = False
    if status == 400:
        mechanism = lessons.KEEPALIVE if ping.is_whole else lessons.PARTIAL_PINGS
        ping.conversation.lessons.stand_down(mechanism, "the API refused a ping")


def rejected(plan: Plan, message: str) -> None:
    """Call when the API refused the planned request and then took the original."""
    about_markers = plan.markers != plan.prompt.markers and ("cache_control" in message or "ttl" in message)
    if about_markers or not (plan.effect.cleared or plan.effect.results):
        mechanism = lessons.PROMOTION if plan.is_promoted else lessons.MARKERS
    else:
        mechanism = lessons.CONTEXT_EDITING if plan.effect.cleared else lessons.REWRITING
    plan.conversation.lessons.stand_down(mechanism, "the API refused it")
