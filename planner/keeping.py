"""What must stay of the client's own history: the rules that came with a result, and the user's words."""

from __future__ import annotations

import re
from typing import NamedTuple

from cachelane.core.prompt import CHARS_PER_TOKEN
from cachelane.core.rows import HistoryRow
from cachelane.planner import tuning

# Reminders that say nothing about how to work, or that Claude Code repeats by itself. Any other is kept.
_PASSING = re.compile(
    r"<system-reminder>\s*(?:The (?:task tools|TodoWrite tool) ha|<new-diagnostics>|Token usage:|<total_tokens>"
    r"|Whenever you read a file|Warning: the file exists)"
)
_TYPED_IN_MID_TURN = re.compile(
    r"<system-reminder>\nThe user sent [^\n]* while you were working:\n(.*?)"
    r"(?:\n\n(?:This is how Claude Code|IMPORTANT: After completing)[^\n]*)?\s*</system-reminder>",
    re.DOTALL,
)
_OF_A_SUMMARY = re.compile(r"\s*(?:This session is being continued|<system-reminder>|<command-name>/compact<)")
# Rows in the user's name that the user did not write: reports, and what the user's own commands printed.
_ASIDE = re.compile(
    r"\s*(?:\[Request interrupted|<(?:task-notification|teammate-message|local-command-\w+|bash-std\w+)\b)"
)


def lasting_attachments(rows: list[HistoryRow]) -> dict[str, int]:
    """Each attachment that must stay in view, and the newest row that has it."""
    return {text: index for index, row in enumerate(rows) for text in row.attached if not _PASSING.match(text)}


def rows_with_rules(rows: list[HistoryRow]) -> set[int]:
    typed = {index for index, row in enumerate(rows) if any(map(_TYPED_IN_MID_TURN.match, row.attached))}
    return typed.union(lasting_attachments(rows).values())


class UserPrompt(NamedTuple):
    """One of the user's prompts. One that was typed in mid-turn has no row of its own, and so no handle."""

    handle: str
    text: str
    tokens: int
    is_aside: bool = False
    brings: int = 0  # tokens of what is attached to its row
    is_bare: bool = False  # it is kept without that


def prompts_in(rows: list[HistoryRow], tokens_per_character: float) -> list[UserPrompt]:
    prompts = []
    for row in rows:
        block = row.block
        if block.role == "user" and block.kind == "text" and not _OF_A_SUMMARY.match(block.text):
            tokens = int(len(block.text) * tokens_per_character)
            brings = int(row.brings * CHARS_PER_TOKEN * tokens_per_character)
            is_aside = bool(_ASIDE.match(block.text))
            prompts.append(UserPrompt(row.handle, block.text, tokens, is_aside=is_aside, brings=brings))
        for typed in filter(None, map(_TYPED_IN_MID_TURN.match, row.attached)):
            prompts.append(UserPrompt("", typed[1], int(len(typed[1]) * tokens_per_character)))
    return prompts


def within_budget(prompts: list[UserPrompt]) -> list[UserPrompt]:
    """In their order. What the user wrote comes first, and short before long: a long one is mostly a paste."""
    room = tuning.PROMPTS_AFTER_SUMMARY
    chosen = set()
    for number in sorted(
        range(len(prompts)), key=lambda number: (prompts[number].is_aside, prompts[number].tokens, -number)
    ):
        if prompts[number].tokens <= room:
            room -= prompts[number].tokens
            chosen.add(number)
    kept = []
    for number in sorted(chosen, reverse=True):  # what room is left goes to the newest files and images
        prompt = prompts[number]
        if prompt.brings <= room:
            room -= prompt.brings
            kept.append(prompt)
        elif prompt.text:
            kept.append(prompt._replace(is_bare=True))
    return kept[::-1]


def all_fit(prompts: list[UserPrompt]) -> bool:
    return sum(prompt.tokens for prompt in prompts if not prompt.is_aside) <= tuning.PROMPTS_AFTER_SUMMARY
