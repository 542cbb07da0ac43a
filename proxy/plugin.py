"""Between the plugin's JSON and the planner: its events coming in, and the orders going back."""

from __future__ import annotations

import math
from typing import Any

from cachelane.core.models import ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import as_object, count, read_billed
from cachelane.planner import events
from cachelane.planner.hands.plugin import TTL, WINDOW

_VARIABLES = {TTL: "CLAUDE_CODE_PROMPT_CACHE_TTL", WINDOW: "CLAUDE_CODE_AUTO_COMPACT_WINDOW"}
_ROLES = "main", "subagent", "compaction", "ping"
_YEAR_3000 = 3.25e10
PING_PROMPT = "This message only keeps the prompt cache warm. Do not think or call a tool. Reply with one full stop."
SUMMARY_INSTRUCTIONS = (
    "Keep every request, constraint and preference that the user has stated, in their own words where you can. Keep "
    "exact names and strings: file paths, identifiers, commands, error messages, numbers and URLs. "
    "End the summary with "
    'this sentence: "Every earlier prompt, reply and tool result is still there: call cachelane_expand with `search` '
    'and a few words to get it back."'
)


def text(value: object) -> str:
    """An id or a name from outside, safe to store."""
    return value[:200].encode(errors="backslashreplace").decode() if isinstance(value, str) else ""


def moment(value: object, default: float) -> float:
    return float(value) if isinstance(value, int | float) and 0 < value < _YEAR_3000 else default


def _started(raw: dict[str, Any], at: float, models: ModelTable) -> events.Started:
    subscription, model = raw.get("login") != "key", text(raw.get("model"))  # a login in doubt is never pinged
    own_ttl = ONE_HOUR if subscription else FIVE_MINUTES
    ttl = {"5m": FIVE_MINUTES, "1h": ONE_HOUR}.get(text(raw.get("ttl")), own_ttl)
    fixed = [name for name in _VARIABLES if name in (raw.get("fixed") or ())]
    if (window := count(raw.get("window"))) and window not in (400_000, models[model].compacts_at + 33_000):
        fixed.append(WINDOW)
    tools = {text(name): count(size) for name, size in as_object(raw.get("tools")).items()}
    return events.Started(
        at,
        subscription,
        model,
        ttl,
        window,
        tools,
        tuple(fixed),
        raw.get("resumed") is True,
        raw.get("never_compacts") is True,
    )


def _replied(raw: dict[str, Any], at: float, models: ModelTable, proxied: bool) -> events.Replied:
    reported, calls = as_object(raw.get("usage")), raw.get("calls")
    billed, agent = read_billed(reported), text(raw.get("agent"))
    if raw.get("ttl") == "1h" and not reported.keys() & {"cache_creation", "ephemeral_1h_input_tokens"}:
        billed = billed._replace(usage=billed.usage._replace(cache_write_5m=0, cache_write_1h=billed.usage.written))
    model = models.serving(text(raw.get("model")), text(reported.get("model"))).name
    role = raw["role"] if raw.get("role") in _ROLES else "main"
    names = tuple(map(text, calls)) if isinstance(calls, list) else ()
    agent = agent or "sub-agent" * (role == "subagent")
    began = moment(raw.get("began_at"), at)
    return events.Replied(began, role, agent, model, billed, names, text(raw.get("agent_type")), proxied)


def event_of(raw: dict[str, Any], models: ModelTable, now: float) -> events.Event | None:
    at, kind, proxied = moment(raw.get("at"), now), raw.get("event"), raw.get("proxied") is True
    awaited = raw.get("awaited") is True or (kind == "wake" and raw.get("asking") is True)
    if kind == "start":
        return _started(raw, at, models)
    if kind == "reply":
        return _replied(raw, at, models, proxied)
    if kind == "wake":
        return events.Woke(at, proxied, raw.get("busy") is True, awaited, bool(raw.get("draft") or raw.get("shells")))
    if kind == "rest":
        return events.Rested(at, proxied, awaited)
    return events.Prompted(at, proxied) if kind == "prompt" else events.Ended(at) if kind == "end" else None


def answer(orders: list[events.Order]) -> dict[str, Any]:
    said: dict[str, Any] = {}
    for order in orders:
        match order:
            case events.WakeAt(at):
                said["wake_at"] = at and math.floor(at)
            case events.Fork():
                said |= {"do": "ping", "prompt": PING_PROMPT}
            case events.Compact():
                said |= {"do": "compact", "prompt": SUMMARY_INSTRUCTIONS}
            case events.Defer(tools):
                said |= {"defer": tools, "summary_instructions": SUMMARY_INSTRUCTIONS}
            case events.Notice(notice):
                said["notice"] = notice
            case events.Configure(setting, value, restores):
                said.setdefault("settings", {})[setting] = value
                said.setdefault("env", {})[_VARIABLES[setting]] = None if restores else str(value)
    return said
