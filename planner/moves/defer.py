"""Leaves built-in tools that the user seldom calls behind tool search, so that no request carries them."""

from __future__ import annotations

from collections.abc import Iterator

from cachelane.planner import tuning
from cachelane.planner.choose import Option
from cachelane.planner.forecast.outlook import Outlook

# The only ones that are ever deferred, with their usual size in bytes. Everyday tools are not among them.
RARE_TOOLS = {"ListAgents": 1973, "ReportFindings": 2514, "ScheduleWakeup": 4705, "Workflow": 5773}
SEARCH_TOOL = "ToolSearch"


def options(outlook: Outlook, tool: str, tokens: int) -> Iterator[Option[bool]]:
    if tool in outlook.habits.callers:
        return
    terms = outlook.terms
    chance = outlook.habits.chance_of_a_rare_call()
    context = tuning.CONTEXT_AT_SEARCH
    carried = terms.request(tokens, read=0) + outlook.carrying(tokens, outlook.remaining)
    search = terms.request(context + tokens, read=context, output=tuning.REREAD_OUTPUT)
    yield Option(True, later=(search + carried) * chance - carried)
