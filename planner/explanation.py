"""Describes a plan for `cachelane explain`: ids, tool names, paths, counts and reasons."""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Any

from cachelane.core.cache import NOWHERE
from cachelane.core.config import Config
from cachelane.core.prompt import ONE_HOUR, Use
from cachelane.core.turn import Turn
from cachelane.core.usage import TOKEN_CLASSES, Usage
from cachelane.planner.protection import Protection
from cachelane.planner.state import Plan

TOP_BLOCKS = 20


def _regions(plan: Plan) -> dict[str, int]:
    """STABLE is the tools and system prompt, SEMI the earlier turns, and VOLATILE the newest one."""
    prompt = plan.prompt
    layout = plan.layout
    earlier = prompt.before_newest_turn
    stable = layout.tokens(-1 if prompt.head else NOWHERE)
    semi = 0 if earlier is None else layout.tokens(earlier) - stable
    sizes = {"STABLE": stable, "SEMI": semi, "VOLATILE": layout.total - stable - semi}
    return {name: int(size * plan.conversation.scale) for name, size in sizes.items()}


def _markers(plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            "at": plan.prompt.head[index].role if index < 0 else f"message {plan.prompt.blocks[index].message}",
            "tokens": int(plan.layout.tokens(index) * plan.conversation.scale),
            "ttl": "1h" if ttl == ONE_HOUR else "5m",
            "by": "client" if plan.prompt.markers.get(index) == ttl else "cachelane",
        }
        for index, ttl in sorted(plan.markers.items())
    ]


def describe(config: Config, plan: Plan, predicted: Usage) -> dict[str, Any]:
    prompt = plan.prompt
    conversation = plan.conversation
    protection = Protection(prompt, conversation.references, config)
    uses_stubs = not conversation.model.checks_prefix
    pruned = {use.id for use in plan.effect.pruned}

    def state(use: Use) -> str:
        if use.id in pruned:
            return "pruned"
        reason = protection.lasting_reason(use, singly=uses_stubs) or protection.passing_reason(use)
        return "kept: " + (reason or plan.no_pruning or "pruning would not pay yet")

    def size(use: Use) -> int:
        return prompt.blocks[use.call].tokens + prompt.blocks[use.result].tokens

    def entry(use: Use) -> dict[str, Any]:
        call = prompt.blocks[use.call]
        tokens = int(size(use) * conversation.scale)
        shrunk = use.result in plan.effect.results and use.id not in pruned
        return {
            "id": use.id,
            "tool": use.tool,
            "path": call.path,
            "tokens": tokens,
            "shrunk": shrunk,
            "state": state(use),
        }

    return {
        "regions": _regions(plan),
        "markers": _markers(plan),
        "no_pruning": plan.no_pruning,
        "predicted": dict(zip(TOKEN_CLASSES[:4], predicted, strict=False)),
        "results": Counter(map(state, prompt.uses)),
        "pruned_tokens": int((plan.layout.edits.removed[-1] - plan.effect.shrunk_tokens) * conversation.scale),
        "shrunk_tokens": int(
            (plan.effect.shrunk_tokens + conversation.references.hook_tokens.total()) * conversation.scale
        ),
        "top_blocks": [entry(use) for use in heapq.nlargest(TOP_BLOCKS, prompt.uses, key=size)],
    }


def add_to(record: Turn, config: Config, plan: Plan, predicted: Usage) -> None:
    remarks = record.detail["decisions"] if record.detail else []
    record.detail = describe(config, plan, predicted) | {"decisions": [*remarks, *plan.reasons]}
