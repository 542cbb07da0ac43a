"""What the API counts toward an edit's `keep`. It is known only second-hand, so each interpretation is checked
against `applied_edits`, and the first that has not been wrong lately is used."""

from __future__ import annotations

from typing import NamedTuple

from cachelane.core.prompt import Prompt, Use, encode
from cachelane.planner.accounting.lessons import CONTEXT_EDITING, Lessons

SHORT_RESULT = 46  # the API neither clears nor counts a result this short


class Interpretation(NamedTuple):
    name: str
    in_bytes: bool = False
    skips_empty: bool = False
    counts_every_use: bool = False

    def is_short(self, prompt: Prompt, use: Use) -> bool:
        result = prompt.blocks[use.result]
        if len(result.text) > SHORT_RESULT or not set(result.parts) <= {"text"}:
            return False
        if not result.text:
            return self.skips_empty
        return not self.in_bytes or len(encode(result.text)) <= SHORT_RESULT


INTERPRETATIONS = (
    Interpretation("counting characters"),
    Interpretation("counting bytes", in_bytes=True),
    Interpretation("counting no empty result", skips_empty=True),
    Interpretation("counting bytes, and no empty result", in_bytes=True, skips_empty=True),
    Interpretation("counting every use", counts_every_use=True),
    Interpretation("counting every use, and bytes", in_bytes=True, counts_every_use=True),
)


class Rules(NamedTuple):
    """Which tools the API's edit skips, and whose inputs it empties too."""

    excluded: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()  # only in conversations that 0.1.0 pruned

    def clears(self, interpretation: Interpretation, prompt: Prompt, use: Use) -> bool:
        return use.tool not in self.excluded and (use.tool in self.inputs or not interpretation.is_short(prompt, use))

    def blocks(self, use: Use) -> tuple[int, ...]:
        return (use.call, use.result) if use.tool in self.inputs else (use.result,)

    def counted(self, interpretation: Interpretation, prompt: Prompt, uses: list[Use]) -> list[Use]:
        if interpretation.counts_every_use:
            return uses
        return [use for use in uses if self.clears(interpretation, prompt, use)]

    def cleared(self, interpretation: Interpretation, prompt: Prompt, keep: int) -> int:
        counted = self.counted(interpretation, prompt, prompt.uses)
        return sum(self.clears(interpretation, prompt, use) for use in counted[: max(0, len(counted) - keep)])


def interpretation_for(lessons: Lessons, now: float) -> Interpretation:
    """One that has explained a reply is kept: the others' stand-downs expire, and trying them again gains nothing."""
    allowed = [interpretation for interpretation in INTERPRETATIONS if lessons.allows(interpretation.name, now)]
    return next(
        (interpretation for interpretation in allowed if interpretation.name in lessons.proven),
        (allowed or INTERPRETATIONS)[0],
    )


def learn(rules: Rules, prompt: Prompt, *, keep: int, reported: int, lessons: Lessons, now: float) -> None:
    """After a miscount, moves on to an interpretation that explains it. If none does, editing stands down."""
    reason = f"the API cleared {reported} tool uses, which was not what was planned"
    fitting = [
        interpretation for interpretation in INTERPRETATIONS if rules.cleared(interpretation, prompt, keep) == reported
    ]
    for interpretation in INTERPRETATIONS:
        if interpretation not in fitting:
            lessons.stand_down(interpretation.name, reason, now)
    if fitting := [interpretation for interpretation in fitting if lessons.allows(interpretation.name, now)]:
        lessons.worked(fitting[0].name, now)
    else:
        lessons.stand_down(CONTEXT_EDITING, reason, now)
