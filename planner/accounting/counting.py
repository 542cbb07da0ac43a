"""What the API counts toward an edit's `keep`. It is known only second-hand, so each reading is checked against
`applied_edits`, and the first that has never been wrong is used."""

from __future__ import annotations

from cachelane.core.prompt import Prompt, Use
from cachelane.planner.accounting.lessons import CONTEXT_EDITING, Lessons
from cachelane.planner.frozen import Effect, Rules

READINGS = CLEARABLE, EMPTY_TOO, EVERY_USE = (
    "counting clearable uses",
    "counting empty results too",
    "counting every use",
)


def _clears(reading: str, rules: Rules, prompt: Prompt, use: Use) -> bool:
    is_empty = not prompt.blocks[use.result].text and use.tool not in rules.excluded
    return rules.clears(prompt, use) or (reading == EMPTY_TOO and is_empty)


def _counted(reading: str, rules: Rules, prompt: Prompt, uses: list[Use]) -> list[Use]:
    return uses if reading == EVERY_USE else [use for use in uses if _clears(reading, rules, prompt, use)]


def reading_for(lessons: Lessons) -> str:
    return next(filter(lessons.allows, READINGS), CLEARABLE)


def keep(effect: Effect, prompt: Prompt, last: int, reading: str) -> int:
    """The `keep` that clears exactly up to the frontier, in a request that ends at block `last`."""
    later = [use for use in prompt.uses[effect.frontier :] if use.result <= last]
    return len(_counted(reading, effect.frozen.rules, prompt, later))


def check(effect: Effect, prompt: Prompt, used: str, reported: int, lessons: Lessons) -> bool:
    """Whether the API cleared what was planned. If not, moves on to a reading that explains it, or stands down."""
    if reported == effect.cleared and used != EMPTY_TOO:
        return True
    rules, kept = effect.frozen.rules, keep(effect, prompt, prompt.last, used)
    reason = f"the API cleared {reported} tool uses where {effect.cleared} were planned"
    for reading in filter(lessons.allows, READINGS):
        counted = _counted(reading, rules, prompt, prompt.uses)
        if reported == sum(_clears(reading, rules, prompt, use) for use in counted[: max(0, len(counted) - kept)]):
            return reading == used
        lessons.stand_down(reading, reason)
    lessons.stand_down(CONTEXT_EDITING, reason)
    return False
