"""Between HTTP and the planner: what a request's headers say, and the bytes and headers that carry a plan."""

from __future__ import annotations

from typing import NamedTuple

from cachelane.core.prompt import ONE_HOUR
from cachelane.formats.request import Request
from cachelane.formats.rewrite import Changes, rewrite
from cachelane.planner.accounting import counting
from cachelane.planner.state import Plan, Traits
from cachelane.proxy.server import Exchange, Headers

MESSAGES, COUNT_TOKENS = b"/v1/messages", b"/v1/messages/count_tokens"
CONTEXT_EDITING_BETA, LONG_TTL_BETA = b"context-management-2025-06-27", b"extended-cache-ttl-2025-04-11"
NO_SESSION = "no-session"


class Outgoing(NamedTuple):
    headers: Headers
    body: bytes


def path_of(exchange: Exchange) -> bytes:
    return exchange.target.partition(b"?")[0]


def label_of(exchange: Exchange) -> tuple[str, str]:
    session = exchange.header(b"x-claude-code-session-id")[:200] or NO_SESSION
    return session, exchange.header(b"x-claude-code-agent-id")[:200]


def is_subscription(exchange: Exchange) -> bool:
    return "sk-ant-oat" in exchange.header(b"authorization") or "oauth-" in exchange.header(b"anthropic-beta")


def _is_side(exchange: Exchange, request: Request) -> bool:
    if path_of(exchange).endswith(COUNT_TOKENS):
        return True
    if request_class := exchange.header(b"x-claude-code-request-class"):
        return request_class in ("auxiliary", "compaction")
    prompt = request.prompt
    if label_of(exchange)[0] == NO_SESSION:
        return False
    if not prompt.markers:  # a title
        return bool(request.option("output_config", "format")) and not request.get("tools")
    # A fork of the conversation marks the last reply, and leaves its own question unmarked.
    marked = max(prompt.markers)
    return 0 <= marked < prompt.last and prompt.blocks[marked].role == "assistant"


def traits_of(exchange: Exchange, request: Request) -> Traits:
    return Traits(
        side=_is_side(exchange, request),
        subscription=is_subscription(exchange),
        sub_agent=bool(label_of(exchange)[1]),
        movable_markers=request.markers_are_movable,
        pingable=request.can_be_pinged,
        edits_its_own_context=request.edits_its_own_context,
    )


def _with_beta(headers: Headers, beta: bytes) -> Headers:
    places = [index for index, (name, _) in enumerate(headers) if name.lower() == b"anthropic-beta"]
    if any(beta in headers[index][1] for index in places):
        return headers
    if not places:
        return [*headers, (b"anthropic-beta", beta)]
    name, value = headers[places[0]]
    return [*headers[: places[0]], (name, value + b"," + beta if value else beta), *headers[places[0] + 1 :]]


def _clearing(plan: Plan) -> dict[str, object]:
    keep = counting.keep(plan.effect, plan.prompt, plan.last, plan.reading)
    return {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "input_tokens", "value": 1},  # always: `keep` alone sets the frontier
        "keep": {"type": "tool_uses", "value": keep},
        "exclude_tools": plan.effect.frozen.rules.excluded,
        "clear_tool_inputs": plan.effect.frozen.rules.inputs,
    }


def outgoing(request: Request, headers: Headers, plan: Plan, *, ping: bool = False) -> Outgoing:
    # `safeguards` asks for a verdict on the reply, and a ping has none.
    fields: Changes = {"max_tokens": 0, "stream": None, "safeguards": None} if ping else {}
    if plan.effect.cleared:
        own = request.get("context_management") or {}
        fields["context_management"] = own | {"edits": [*request.edits, _clearing(plan)]}
        headers = _with_beta(headers, CONTEXT_EDITING_BETA)
    if ONE_HOUR in plan.markers.values() and ONE_HOUR not in plan.prompt.markers.values():
        headers = _with_beta(headers, LONG_TTL_BETA)
    return Outgoing(headers, rewrite(request, plan.markers, plan.effect.results, fields, plan.last))
