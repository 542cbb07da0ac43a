"""What stands out in a bill, the largest first. Each finding says what to do about it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from cachelane.core import turn, words

MOST_FINDINGS = 3
_WORTH_MENTIONING = 0.01  # of the bill
_REBUILDS = {
    turn.IDLE_EXPIRY: ("after a pause", "With an API key, CacheLane keeps the cache warm through a pause."),
    turn.MODEL_SWITCH: ("after a change of model", "Switch models at the start of a session, while it is small."),
    turn.CHANGED_HEAD: ("after the tools changed", "Connect MCP servers and plugins before you start a session."),
    turn.CHANGED_SETTINGS: ("after a change of effort or speed", "Choose those at the start of a session."),
    turn.CLIENT_UPDATE: ("after Claude Code was updated", "Finish a long session before you restart for an update."),
}


class Finding(NamedTuple):
    usd: float
    headline: str
    action: str


def _amount(usd: float, found: dict[str, Any]) -> str:
    share = words.percent(usd / found["usd"])
    if found["api_equivalent_usd"]:
        return f"{share} of your use ({words.dollars(usd)} at API prices)"
    return f"{words.dollars(usd)} ({share} of the bill)"


def _costs(found: dict[str, Any]) -> Iterator[Finding]:
    for row in found["rebuilds_by_cause"]:
        if row["cause"] in _REBUILDS:
            when, action = _REBUILDS[row["cause"]]
            if row["cause"] == turn.IDLE_EXPIRY and found["api_equivalent_usd"]:
                action = "CacheLane makes that write smaller, by setting aside old tool output when you return."
            yield Finding(row["usd"], f"{_amount(row['usd'], found)} went on writing the cache again {when}.", action)
    for row in found["by_tool"][:1]:
        headline = f"{_amount(row['usd'], found)} went on carrying the output of {row['tool']} through later requests."
        yield Finding(row["usd"], headline, "CacheLane sets old output aside; so does /clear between two tasks.")
    if agents := sum(row["usd"] or 0 for row in found["by_agent_type"]):
        action = "`cachelane tune` shows the most that a smaller model for them could spare."
        yield Finding(agents, f"{_amount(agents, found)} went on sub-agents.", action)


def _savings(found: dict[str, Any], saved_usd: float) -> Iterator[Finding]:
    if saved_usd:
        share = words.percent(abs(saved_usd) / (found["usd"] + saved_usd))
        prices = " at API prices" if found["api_equivalent_usd"] else ""
        headline = f"CacheLane {words.gain(saved_usd)}{prices}, {share} of plain Claude Code's bill."
        yield Finding(abs(saved_usd), headline, "`cachelane stats --by day` has each day's figure.")


def of(found: dict[str, Any], saved_usd: float = 0) -> list[Finding]:
    if not found["usd"]:
        return []
    candidates = sorted([*_costs(found), *_savings(found, saved_usd)], reverse=True)
    return [finding for finding in candidates if finding.usd >= _WORTH_MENTIONING * found["usd"]][:MOST_FINDINGS]


def of_limits(windows: dict[str, dict[str, Any]], now: float) -> list[Finding]:
    """A limit that will not last comes before any amount of dollars."""
    return [
        Finding(
            0,
            f"At this pace your {words.window_name(kind)} limit runs out at {words.clock(window['runs_out_at'], now)}.",
            "`cachelane limits` shows what is using it.",
        )
        for kind, window in windows.items()
        if window["runs_out_at"] and window["used_percent"] < 100
    ]
