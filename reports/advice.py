"""Ranked advice from an audit. Each piece has its dollar figure and the exact setting."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from sqlite3 import Connection
from typing import Any

from cachelane.core import OWN_TOOL_PREFIX, words
from cachelane.reports.audit_index import Facts
from cachelane.reports.scan import EARLY_WINDOW

WORTH_MENTIONING = 0.005  # of the bill
WORTH_A_PROXY = 0.03  # of the input bill
_ESSENTIAL = frozenset(
    {
        "Bash",
        "Edit",
        "Read",
        "Write",
        "ToolSearch",
        "DeferredToolPlaceholder",
        "AskUserQuestion",
        "Skill",
        "SubagentHandback",
    }
)


def _advice(title: str, usd: float, setting: str, trade: str = "") -> dict[str, Any]:
    return {"title": title, "usd": round(usd, 6), "setting": setting, "trade_off": trade}


def _ttl(db: Connection) -> list[dict[str, Any]]:
    found = []
    query = "SELECT sub_agent, total(direct_usd - short_usd), total(direct_usd - long_usd) FROM counted GROUP BY 1"
    for sub_agent, short, long in db.execute(query):
        who, key = ("sub-agents", "subagentPromptCacheTtl") if sub_agent else ("the main thread", "promptCacheTtl")
        name, ttl = ("1-hour", "1h") if long > short else ("5-minute", "5m")
        found.append(_advice(f"Use the {name} cache for {who}", max(short, long), f'"{key}": "{ttl}" in settings.json'))
    return found


def _compaction(db: Connection) -> dict[str, Any]:
    return _advice(
        f"Auto-compact earlier, in a window of {EARLY_WINDOW:,} tokens",
        db.execute("SELECT total(early_compaction_usd) FROM counted").fetchone()[0],
        f'"env": {{"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "{EARLY_WINDOW}"}} in settings.json',
        "Each compaction swaps the conversation for a summary, so detail is lost and files are read again.",
    )


def _unused_tools(db: Connection, facts: Facts) -> list[dict[str, Any]]:
    costs: Counter[str] = Counter()
    for head, price in db.execute("SELECT head, total(head_usd_per_char) FROM counted GROUP BY head"):
        costs.update({name: chars * price for name, chars in facts.tools.get(head, {}).items()})
    servers: dict[str, list[str]] = {}
    for name in costs:
        if not name.startswith(OWN_TOOL_PREFIX) and re.fullmatch(r"[\w-]+", name):
            servers.setdefault(name.split("__")[1] if name.count("__") > 1 else "", []).append(name)
    unused = sorted(set(servers.pop("", [])) - facts.called - _ESSENTIAL)
    setting = '"permissions": {"deny": [' + ", ".join(f'"{name}"' for name in unused) + "]} in settings.json"
    title, trade = "Stop loading built-in tools that were never called", "Claude can no longer use them."
    return [_advice(title, sum(costs[name] for name in unused), setting, trade)] + [
        _advice(
            f"Remove the MCP server {server}, which was loaded and never called",
            sum(costs[name] for name in names),
            f"claude mcp remove {shlex.quote(server)}",
            trade,
        )
        for server, names in servers.items()
        if facts.called.isdisjoint(names)
    ]


def verdict(replay: dict[str, float]) -> str:
    direct, ours, setting = replay["direct_usd"], replay["cachelane_saves_usd"], replay["one_hour_saves_usd"]
    if max(ours, setting) <= WORTH_A_PROXY * direct:
        return "Change nothing: neither CacheLane nor the 1-hour setting would have saved you much."
    if ours - setting <= WORTH_A_PROXY * direct:
        saved = words.dollars(setting)
        return f"Claude Code's own 1-hour setting is the better advice: it would have saved {saved}, with no proxy."
    other = f"saved {words.dollars(setting)}" if setting > 0 else "saved nothing"
    return f"CacheLane would have saved {words.dollars(ours)}. The 1-hour setting alone would have {other}."


def ranked(db: Connection, facts: Facts, bill: float, replay: dict[str, float] | None) -> list[dict[str, Any]]:
    found = [_compaction(db), *_unused_tools(db, facts)]
    if replay:
        found += _ttl(db)
        if replay["cachelane_saves_usd"] > WORTH_A_PROXY * replay["direct_usd"]:
            trade = "Remote Control is off behind a proxy."
            found.append(_advice("Use CacheLane", replay["cachelane_saves_usd"], "cachelane install", trade))
    return sorted(
        (advice for advice in found if advice["usd"] > WORTH_MENTIONING * bill), key=lambda advice: -advice["usd"]
    )
