"""Between HTTP and the planner: what a request's headers say, and the bytes and headers that carry a plan."""

from __future__ import annotations

from typing import Any, NamedTuple

from cachelane.core.prompt import ONE_HOUR
from cachelane.core.turn import NO_SESSION as NO_SESSION
from cachelane.core.usage import as_object, count
from cachelane.formats.request import Request
from cachelane.formats.rewrite import Changes, rewrite
from cachelane.planner.state import OwnEdit, Plan, Traits
from cachelane.proxy.server import Headers

MESSAGES = b"/v1/messages"
COUNT_TOKENS = b"/v1/messages/count_tokens"
CONTEXT_EDITING_BETA = b"context-management-2025-06-27"
LONG_TTL_BETA = b"extended-cache-ttl-2025-04-11"
_CLEARING = "clear_tool_uses"
_SUMMARY_PROMPT = "CRITICAL: Respond with TEXT ONLY."
# The API runs these itself, and clearing is not fully compatible with their blocks.
_SERVER_TOOLS = (
    "advisor",
    "bash_code_execution",
    "code_execution",
    "text_editor_code_execution",
    "web_fetch",
    "web_search",
)


class Outgoing(NamedTuple):
    headers: Headers
    body: bytes


class RequestHead(NamedTuple):
    target: bytes
    named: dict[bytes, bytes]  # the headers, by lower-case name

    def header(self, name: bytes) -> str:
        return self.named.get(name, b"").decode("latin-1")

    @property
    def path(self) -> bytes:
        return self.target.partition(b"?")[0]

    @property
    def session(self) -> str:
        return self.header(b"x-claude-code-session-id")[:200] or NO_SESSION

    @property
    def agent(self) -> str:
        return self.header(b"x-claude-code-agent-id")[:200]

    @property
    def is_subscription(self) -> bool:
        return "sk-ant-oat" in self.header(b"authorization") or "oauth-" in self.header(b"anthropic-beta")


def _is_side(head: RequestHead, request: Request) -> bool:
    if head.path.endswith(COUNT_TOKENS):
        return True
    if request_class := head.header(b"x-claude-code-request-class"):
        return request_class in ("auxiliary", "compaction")
    prompt = request.prompt
    if head.session == NO_SESSION:
        return False
    if not prompt.markers:  # a title
        return bool(request.option("output_config", "format")) and not request.get("tools")
    # A fork of the conversation marks the last reply, and leaves its own question unmarked.
    marked = max(prompt.markers)
    return 0 <= marked < prompt.last and prompt.blocks[marked].role == "assistant"


def _own_edit(request: Request) -> OwnEdit | None:
    edit = next((edit for edit in request.edits if edit["type"].startswith(_CLEARING)), None)
    if not edit:
        return None
    trigger = as_object(edit.get("trigger")) or {"type": "input_tokens", "value": 100_000}
    level = count(trigger.get("value"))
    keep = count(as_object(edit.get("keep")).get("value", 3))
    at_least = count(as_object(edit.get("clear_at_least")).get("value"))
    if trigger.get("type") == "tool_uses":
        return OwnEdit(keep, after_uses=level, at_least=at_least)
    return OwnEdit(keep, after_tokens=level, at_least=at_least)


def traits_of(head: RequestHead, request: Request, upstream: str) -> Traits:
    side = _is_side(head, request)
    summarises = request.prompt.blocks[-1].text.startswith(_SUMMARY_PROMPT)
    return Traits(
        side=side,
        compaction=side and (head.header(b"x-claude-code-request-class") == "compaction" or summarises),
        subscription=head.is_subscription,
        foreign=head.session == NO_SESSION,
        movable_markers=request.markers_are_movable,
        pingable=request.can_be_pinged,
        fast=request.get("speed") == "fast",
        wide="context-1m" in head.header(b"anthropic-beta"),
        edits_its_own_context=request.edits_its_own_context,
        own_edit=_own_edit(request),
        agent_type=head.header(b"x-claude-code-agent-type")[:200],
        upstream=upstream,
    )


def _with_beta(headers: Headers, beta: bytes) -> Headers:
    places = [index for index, (name, _) in enumerate(headers) if name.lower() == b"anthropic-beta"]
    if any(beta in headers[index][1] for index in places):
        return headers
    if not places:
        return [*headers, (b"anthropic-beta", beta)]
    name, value = headers[places[0]]
    return [*headers[: places[0]], (name, value + b"," + beta if value else beta), *headers[places[0] + 1 :]]


def _edits(request: Request, plan: Plan) -> list[Any]:
    rules = plan.effect.frozen.rules
    blocks = plan.prompt.blocks
    served = {block.tool for block in blocks if block.tool and block.kind != "tool_use"}.union(_SERVER_TOOLS)
    ours: dict[str, Any] = {
        "type": f"{_CLEARING}_20250919",
        "trigger": {"type": "input_tokens", "value": 1},  # always: `keep` alone sets the frontier
        "keep": {"type": "tool_uses", "value": plan.keep},
        "exclude_tools": [*rules.excluded, *sorted(served - {use.tool for use in plan.prompt.uses})],
    }
    if rules.inputs:
        ours["clear_tool_inputs"] = rules.inputs
    return [*(edit for edit in request.edits if not edit["type"].startswith(_CLEARING)), ours]


def outgoing(request: Request, headers: Headers, plan: Plan, *, ping: bool = False) -> Outgoing:
    # `safeguards` asks for a verdict on the reply, and a ping has none.
    fields: Changes = {"max_tokens": 0, "stream": None, "safeguards": None} if ping else {}
    if plan.clears:
        fields["context_management"] = (request.get("context_management") or {}) | {"edits": _edits(request, plan)}
        headers = _with_beta(headers, CONTEXT_EDITING_BETA)
    if ONE_HOUR in plan.markers.values() and ONE_HOUR not in plan.prompt.markers.values():
        headers = _with_beta(headers, LONG_TTL_BETA)
    body = rewrite(request, markers=plan.markers, results=plan.effect.results, fields=fields, last=plan.last)
    return Outgoing(headers, body)
