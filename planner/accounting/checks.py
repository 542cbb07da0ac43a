"""Checks each thing that was added to a request against what came back, and draws the lesson."""

from __future__ import annotations

import re

from cachelane.core.reply import Reply
from cachelane.core.usage import Usage
from cachelane.planner import tuning
from cachelane.planner.accounting import counting
from cachelane.planner.accounting.lessons import CONTEXT_EDITING, KEEPALIVE, MARKERS, PROMOTION, REWRITING, Lessons
from cachelane.planner.events import NO_ANSWER, TIMED_OUT
from cachelane.planner.state import Plan

_BUSY = 408, 429, 529
_ABOUT_THE_ACCOUNT = re.compile(r"limit|credit|billing|quota|budget|overloaded", re.IGNORECASE)


def is_passing(status: int) -> bool:
    return status in (NO_ANSWER, TIMED_OUT, *_BUSY) or status >= 500


def _is_evidence(status: int, message: str) -> bool:
    return status not in (200, 401, 402) and not is_passing(status) and not _ABOUT_THE_ACCOUNT.search(message)


def addition(plan: Plan, message: str = "") -> str:
    """The likeliest to be at fault among the things that the plan adds."""
    about_markers = plan.markers != plan.prompt.markers and ("cache_control" in message or "ttl" in message)
    if (plan.clears or plan.effect.results) and not about_markers:
        return CONTEXT_EDITING if plan.clears else REWRITING
    if plan.is_promoted:
        return PROMOTION
    return MARKERS if plan.markers != plan.prompt.markers else ""


def should_resend(lessons: Lessons, plan: Plan, status: int, failures: int) -> bool:
    """The client retries a passing error itself. Only if it lasts, or may well be our doing, does the original go."""
    may_be_ours = status >= 500 and status not in _BUSY and addition(plan) not in lessons.proven
    return not is_passing(status) or may_be_ours or failures > 1


def refused(lessons: Lessons, plan: Plan, status: int, message: str) -> None:
    """The upstream failed the planned request, and then took the original."""
    mechanism = addition(plan, message)
    reason = f"the upstream answered it with {status or 'nothing'}"
    if _is_evidence(status, message):
        lessons.stand_down(mechanism, reason, plan.at)
    else:
        lessons.strike(mechanism, reason, plan.at)


def ping_failed(lessons: Lessons, status: int, message: str, now: float) -> None:
    """Nothing shows that the API would have taken an ordinary request, so only a complaint about the ping is clear."""
    if not _is_evidence(status, message):
        return
    reason = "the API refused a ping"
    if "max_tokens" in message:
        lessons.stand_down(KEEPALIVE, reason, now)
    else:
        lessons.strike(KEEPALIVE, reason, now)


def fell_short(plan: Plan, usage: Usage) -> bool:
    share = tuning.KNOWN_PREFIX_READ if plan.is_warm else tuning.ESTIMATED_PREFIX_READ
    return usage.cache_read < share * plan.predicted.cache_read - plan.conversation.model.min_prefix


def lost_its_hour(lessons: Lessons, plan: Plan, usage: Usage) -> bool:
    if not plan.is_promoted or plan.lookup.long == plan.lookup.hit or not usage.written or usage.cache_write_1h:
        return False
    lessons.stand_down(PROMOTION, "the upstream cached for five minutes what was marked for an hour", plan.at)
    return True


def miscounted(lessons: Lessons, plan: Plan, reply: Reply) -> bool:
    if not plan.clears or not reply.whole or reply.cleared_uses == plan.effect.cleared:
        return False
    counting.learn(
        plan.effect.frozen.rules, plan.prompt, keep=plan.keep, reported=reply.cleared_uses, lessons=lessons, now=plan.at
    )
    return True


def read_as_predicted(lessons: Lessons, plan: Plan, usage: Usage, *, renewed: bool) -> bool:
    """`renewed` says that only pings can have kept the cache. False if a mechanism of ours is to blame for a miss."""
    prompt = plan.prompt
    mechanism = KEEPALIVE if renewed else addition(plan)
    if mechanism == MARKERS and not prompt.markers and not usage.written + usage.cache_read:
        lessons.strike(MARKERS, "the upstream cached nothing", plan.at)
    if not mechanism or plan.lookup.hit < 0 or not plan.conversation.model.keeps_thinking:
        return True
    if fell_short(plan, usage):
        lessons.missed(mechanism, plan.at)
        return False
    rules = plan.effect.frozen.rules
    interpretation = plan.effect.interpretation
    keep_changed = prompt.answers_a_call and rules.clears(interpretation, prompt, prompt.uses[-1])
    if mechanism != CONTEXT_EDITING or keep_changed:
        lessons.worked(mechanism, plan.at)
    return True
