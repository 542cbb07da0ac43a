"""Between the plugin's JSON and the planner: its events coming in, and the orders going back."""

from __future__ import annotations

import math
import re
from typing import Any

from cachelane.core import EXPAND_TOOL, EXPAND_TOOLS
from cachelane.core.models import COMPACTION_BUFFER, DEFAULT_WINDOW, ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR, fingerprint
from cachelane.core.usage import as_object, count, read_billed
from cachelane.formats.history_rows import read_rows
from cachelane.planner import events
from cachelane.planner.accounting.observed import Role
from cachelane.planner.events import Cause, Facts, Outcome
from cachelane.planner.hands.overrides import TTL, WINDOW
from cachelane.planner.keeping import UserPrompt
from cachelane.planner.orders import (
    AllowBrief,
    AskForHistory,
    Cancel,
    Compact,
    Configure,
    Defer,
    GuideSummary,
    KeepPrompts,
    KeepWarm,
    Look,
    LowerEffort,
    Notice,
    OfferOutput,
    Order,
    ReplaceHistory,
    ReplaceOutput,
    Respond,
    TakeSteps,
    UseSmallModel,
    WakeAt,
)
from cachelane.planner.state import Switches
from cachelane.store import client_settings, mod_report, readings

_VARIABLES = {TTL: "CLAUDE_CODE_PROMPT_CACHE_TTL", WINDOW: "CLAUDE_CODE_AUTO_COMPACT_WINDOW"}
_WINDOW_VARIABLES = _VARIABLES[WINDOW], "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", "CLAUDE_CODE_DISABLE_1M_CONTEXT"
_TTLS = {"5m": FIVE_MINUTES, "1h": ONE_HOUR}
_ROLES = {"compaction": Role.COMPACTION, "ping": Role.PING}
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
_CAUSES = {cause.value: cause for cause in Cause}
_YEAR_3000 = 3.25e10
# What is left of Claude Code's own wording around a summary that says nothing.
_EMPTY_SUMMARY = re.compile(r"(?:\A|Summary:|</system-reminder>|conversation\.)\s*(?:If you need specific details|\Z)")
PING_PROMPT = "This message only keeps the prompt cache warm. Do not think or call a tool. Reply with one full stop."
SUMMARY_INSTRUCTIONS = (
    "Keep every request, constraint and preference that the user has stated, in their own words where you can. Keep "
    "exact names and strings: file paths, identifiers, commands, error messages, numbers and URLs. End the summary "
    'with this sentence: "Every earlier prompt, reply and tool result is still there: call cachelane_expand with '
    '`search` and a few words to get it back."'
)


def text(value: object) -> str:
    """An id or a name from outside, safe to store."""
    return value[:200].encode(errors="backslashreplace").decode() if isinstance(value, str) else ""


def _texts(value: object) -> list[str]:
    return [text(item) for item in value] if isinstance(value, list) else []


def moment(value: object, default: float) -> float:
    return float(value) if isinstance(value, int | float) and 0 < value < _YEAR_3000 else default


def _own_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """The client's settings, with its variables as they would be without the plugin."""
    return as_object(raw.get("settings")) | {"env": client_settings.variables({"env": raw.get("variables")})}


def _chose_window(raw: dict[str, Any], models: ModelTable) -> bool:
    settings = _own_settings(raw)
    model = text(raw.get("model"))
    if any(settings["env"].get(name) for name in _WINDOW_VARIABLES) or client_settings.own_window(settings, model):
        return True
    if "window_source" in raw:
        is_ours = _VARIABLES[WINDOW] in _texts(raw.get("held"))
        return raw["window_source"] in ("env", "settings") and not is_ours
    return count(raw.get("window")) not in (0, DEFAULT_WINDOW, models[model].compacts_at + COMPACTION_BUFFER)


def _switches(raw: dict[str, Any], models: ModelTable) -> Switches:
    """A switch that is not mentioned is at its default."""
    return Switches(
        chose_ttl=bool(client_settings.own_ttl(_own_settings(raw))),
        chose_window=_chose_window(raw, models),
        auto_compaction=raw.get("auto_compaction") is not False,
        idle_compaction=raw.get("idle_compaction") is not False,
        offers_recall=raw.get("recall") is not False,
        can_rewrite_history=raw.get("guarded") is not True and mod_report.can_prune(text(raw.get("version"))),
    )


def _facts(raw: dict[str, Any], models: ModelTable) -> Facts:
    model = text(raw.get("model"))
    facts = Facts(model=model, selected=text(raw.get("selected")) or model)
    if isinstance(raw.get("cold"), bool):
        facts.is_cold = raw["cold"]
    if "size" in raw:
        facts.size = count(raw["size"])
    if "setup" in raw:
        facts.setup = str(fingerprint(str(raw["setup"])))
    if "login" not in raw and raw.get("event") != "start":
        return facts
    is_on_a_plan = readings.are_of_a_plan(readings.in_report(raw.get("limits")))
    facts.login = events.SUBSCRIPTION if is_on_a_plan else text(raw.get("login"))
    facts.switches = _switches(raw, models)
    facts.has_short_pings = mod_report.has_short_pings(text(raw.get("version")))
    facts.ttl = _TTLS.get(client_settings.own_ttl(_own_settings(raw)) or text(raw.get("ttl")))
    held = _texts(raw.get("held"))
    facts.held = frozenset(setting for setting, variable in _VARIABLES.items() if variable in held)
    threshold = count(raw.get("threshold")) or count(raw.get("window")) - COMPACTION_BUFFER
    if threshold > 0 and not set(held) & set(_WINDOW_VARIABLES):  # or the threshold is our own doing
        facts.compacts_at = threshold
    return facts


def _replied(raw: dict[str, Any], at: float, facts: Facts, models: ModelTable) -> events.Replied:
    reported = as_object(raw.get("usage"))
    billed = read_billed(reported)
    if raw.get("written_for") == "1h" and not reported.keys() & {"cache_creation", "ephemeral_1h_input_tokens"}:
        billed = billed._replace(usage=billed.usage._replace(cache_write_5m=0, cache_write_1h=billed.usage.written))
    agent = text(raw.get("agent"))
    if not agent and raw.get("role") == "subagent":
        agent = "sub-agent"
    spent = raw.get("client_usd")
    summary = raw.get("summary")
    return events.Replied(
        at=moment(raw.get("began_at"), at),
        facts=facts,
        role=_ROLES.get(text(raw.get("role")), Role.TURN),
        agent=agent,
        model=models.serving(text(raw.get("model")), text(reported.get("model"))).name,
        billed=billed,
        calls=tuple(_texts(raw.get("calls"))),
        agent_type=text(raw.get("agent_type")),
        effort=text(raw.get("effort")),
        outcome=_OUTCOMES.get(text(raw.get("outcome")), Outcome.DONE),
        client_usd=float(spent) if isinstance(spent, int | float) and 0 < spent < 10_000 else 0,
        is_empty=isinstance(summary, str) and bool(_EMPTY_SUMMARY.search(summary)),
    )


def _woke(raw: dict[str, Any], at: float, facts: Facts) -> events.Woke:
    return events.Woke(
        at=at,
        facts=facts,
        busy=frozenset(_texts(raw.get("busy"))),
        agents=frozenset(_texts(raw["agents"])) if "agents" in raw else None,
        awaited=_awaits_work(raw) or raw.get("asking") is True,
        is_occupied=raw.get("draft") is True or "shell" in _texts(raw.get("tasks")),
    )


def _awaits_work(raw: dict[str, Any]) -> bool:
    """A shell in the background does not count, since a development server never finishes."""
    return bool(_texts(raw.get("agents")) or set(_texts(raw.get("tasks"))) - {"shell"})


def _consulted(raw: dict[str, Any], at: float, facts: Facts) -> events.Consulted:
    return events.Consulted(
        at=at,
        facts=facts,
        cause=_CAUSES.get(text(raw.get("cause")), Cause.USER),  # whose compaction is never answered
        agent=text(raw.get("agent")),
        rows=read_rows(raw.get("messages"), raw.get("beside")),
        offers_recall=raw.get("recall") is not False and raw.get("agent_has_recall") is not False,
    )


def _printed(raw: dict[str, Any], at: float) -> events.Printed | None:
    command = raw.get("command")
    output = raw.get("output")
    if not isinstance(command, str) or not isinstance(output, str):
        return None
    is_last_word = raw.get("is_last_word") if isinstance(raw.get("is_last_word"), bool) else None
    return events.Printed(at, text(raw.get("agent")), command=command, output=output, is_last_word=is_last_word)


def event_of(raw: dict[str, Any], models: ModelTable, now: float) -> events.Event | None:
    at = moment(raw.get("at"), now)
    facts = _facts(raw, models)
    match raw.get("event"):
        case "start":
            tools = {text(name): count(size) for name, size in as_object(raw.get("tools")).items()}
            return events.Started(at, facts, tools, resumed=raw.get("resumed") is True)
        case "prompt":
            return events.Prompted(at, facts)
        case "reply":
            return _replied(raw, at, facts, models)
        case "rest":
            return events.Rested(at, facts, awaited=_awaits_work(raw))
        case "wake":
            return _woke(raw, at, facts)
        case "history":
            return _consulted(raw, at, facts)
        case "lost":
            return events.Lost(at, facts, text(raw.get("agent")))
        case "command":
            return events.Commanded(at, facts, " ".join(text(raw.get("word")).lower().split()))
        case "output":
            return _printed(raw, at)
        case "end":
            return events.Ended(at)
    return None


def _new_history(order: ReplaceHistory, recall_tool: str) -> list[dict[str, Any]]:
    call = {"tool_use_id": order.listing_id, "tool": recall_tool, "input": {}}
    result = {"tool_use_id": order.listing_id, "text": order.listing, "isError": False}
    rows: list[dict[str, Any]] = [{"handle": handle} for handle in order.handles]
    rows[order.listing_at : order.listing_at] = [
        {"role": "assistant", "text": "", "toolUses": [call]},
        {"role": "user", "text": "", "toolUses": [], "toolResults": [result]},
    ]
    return rows


def _kept(prompt: UserPrompt) -> object:
    if prompt.is_bare:
        return {"text": prompt.text, "in_place_of": prompt.handle}
    return prompt.handle or {"text": prompt.text}


def answer(orders: list[Order], recall_tool: object = None) -> dict[str, Any]:
    said: dict[str, Any] = {}
    for order in orders:
        match order:
            case WakeAt(at):
                said["wake_at"] = at and math.floor(at)
            case KeepWarm(agent, is_short):
                said |= {"do": "ping", "prompt": PING_PROMPT, "agent": agent, "max_tokens": 1 if is_short else None}
            case Compact():
                said["do"] = "compact"
            case Look(agent):
                said |= {"look": True, "agent": agent}
            case AskForHistory(agent):
                said |= {"prune": True, "agent": agent}
            case ReplaceHistory():
                said["messages"] = _new_history(order, str(recall_tool) if recall_tool in EXPAND_TOOLS else EXPAND_TOOL)
                said["must_stay"] = order.must_stay
            case KeepPrompts(prompts):
                said["keep"] = [_kept(prompt) for prompt in prompts]
            case Respond(reply):
                said["text"] = reply
            case GuideSummary():
                said["instructions"] = SUMMARY_INSTRUCTIONS
            case Cancel():
                said["cancel"] = True
            case Defer(tools):
                said["defer"] = tools
            case OfferOutput(least):
                said["output_from"] = least
            case AllowBrief(size):
                said["brief_below"] = size
            case ReplaceOutput(output):
                said["output"] = output
            case Notice(notice):
                said["notice"] = f"{said.get('notice', '')} {notice}".strip()
            case TakeSteps(is_quiet, asks_at_spawn):
                said |= {"quiet": is_quiet, "ask_at_spawn": asks_at_spawn}
            case LowerEffort(model, levels):
                said["effort"] = {"model": model, "levels": levels}
            case UseSmallModel():
                said["model"] = "haiku"
            case Configure(setting, value):
                said.setdefault("env", {})[_VARIABLES[setting]] = None if value is None else str(value)
    return said


def report_of(raw: dict[str, Any], facts: Facts) -> dict[str, Any] | None:
    """What `status` and `doctor` show of this window."""
    if not facts.switches:
        return None
    report = {
        "version": text(raw.get("version")),
        "login": facts.login,
        "refused": sorted(_texts(raw.get("refused"))),
        "auto_compaction": facts.switches.auto_compaction,
        "idle_compaction": facts.switches.idle_compaction,
        "chose_window": facts.switches.chose_window,
        "is_guarded": raw.get("guarded") is True,
    }
    if raw.get("event") != "start":  # when the client is still connecting its MCP servers
        report["offers_recall"] = facts.switches.offers_recall
    return report
