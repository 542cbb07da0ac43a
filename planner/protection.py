"""What may never be pruned, and how likely the rest is to be needed again."""

from __future__ import annotations

import math
import re
from functools import cached_property

from cachelane.core import EXPAND_TOOLS
from cachelane.core.config import Config
from cachelane.core.prompt import WRITING_TOOLS, Block, Prompt, Use
from cachelane.planner import globs, tuning
from cachelane.planner.forecast.references import References

# Skills, tool references, the user's answers, plans and sub-agents' reports.
PROTECTED_TOOLS = (
    *("Agent", "AgentOutputTool", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "SendMessage"),
    *("Skill", "SlashCommand", "Task", "TaskOutput", "ToolSearch", "Workflow"),
)
_USER_SPOKE = "the user said:"
_INSTRUCTION_FILE = re.compile(r"\b(?:CLAUDE|CLAUDE\.local|AGENTS)\.md$|\.claude[/\\].*SKILL\.md$")
_PLAN_FILE = re.compile(r"\.claude[/\\]plans[/\\]")

NEWEST = "newest turn"
IN_USE = "in use"
EXCLUDED = "excluded"


class Protection:
    def __init__(self, prompt: Prompt, references: References, config: Config) -> None:
        self._prompt = prompt
        self._references = references
        lists = (config["classification.exclude"], EXCLUDED), (config["classification.pin"], "pinned")
        self._globs = [(chosen, reason) for chosen, reason in lists if chosen]
        self._reminders = set(references.reminders.values())
        self._patience = config["pruner.k"]

    def chosen_by_user(self, call: Block) -> str:
        for chosen, reason in self._globs:
            if globs.matches(chosen, call.path, call.command):
                return reason
        return ""

    def _guides(self, use: Use, call: Block) -> bool:
        """Whether the model follows this file. One that it edits is its work, and ExitPlanMode repeats a plan."""
        if _PLAN_FILE.search(call.path):
            return call.turn > self._references.last_plan_turn
        is_read = use.tool == "Read" and call.path not in self._references.edited
        return is_read and bool(_INSTRUCTION_FILE.search(call.path))

    def lasting_reason(self, use: Use, *, singly: bool) -> str:
        """Why this result is never pruned, if so. `singly` is true for stubs, which pick results one by one."""
        call = self._prompt.blocks[use.call]
        result = self._prompt.blocks[use.result]
        if use.tool in PROTECTED_TOOLS or "tool_reference" in result.parts:
            return "protected tool"
        if _USER_SPOKE in result.text[: tuning.ANSWER_OPENING]:
            return "the user's answer"
        if call.path.endswith(".md") and self._guides(use, call):
            return "instructions or a plan"
        if use.id in self._reminders and not singly:  # a stub keeps the reminder itself
            return "holds a reminder"
        return self.chosen_by_user(call)

    def idle_turns(self, use: Use) -> int:
        return self._prompt.turn - self._references.used.get(use.id, self._prompt.blocks[use.call].turn)

    def passing_reason(self, use: Use) -> str:
        """Why this result is not eligible yet, if so."""
        if self._prompt.blocks[use.result].turn == self._prompt.turn:
            return NEWEST
        patience = self._patience * (tuning.EXPANDED_PATIENCE if use.tool in EXPAND_TOOLS else 1)
        return IN_USE if self.idle_turns(use) < patience else ""

    def _risk(self, use: Use, chance: float, tokens: float) -> float:
        call = self._prompt.blocks[use.call]
        idle = self._prompt.turn - max(call.turn, self._references.touched.get(call.path, 0))
        return chance * math.sqrt(tokens / tuning.RISK_TOKENS) * math.exp(-idle / tuning.FADING_TURNS)

    def risk(self, use: Use) -> float:
        """The expected number of refetches if this result is pruned."""
        chance = tuning.READ_RISK if use.tool in ("Read", *EXPAND_TOOLS) else tuning.OTHER_RISK
        return self._risk(use, chance, self._prompt.blocks[use.result].tokens)

    def risk_without_call(self, use: Use) -> float:
        """The same if its call goes too. What the model wrote to a file is then out of its view as well."""
        if use.tool not in ("Read", *WRITING_TOOLS):
            return self.risk(use)
        holder = self._prompt.blocks[use.result if use.tool == "Read" else use.call]
        chance = tuning.WRITE_RISK if use.tool == "Write" else tuning.READ_RISK
        return self._risk(use, chance, holder.tokens * self._unrepeated.get(use.id, 1))

    @cached_property
    def _unrepeated(self) -> dict[str, float]:
        return self._references.unrepeated_shares()
