"""Shrinks the results that are new in a request, on models that let a proxy rewrite them."""

from __future__ import annotations

from dataclasses import replace

from cachelane.core import OWN_TOOL_PREFIX
from cachelane.core.prompt import Prompt, Use
from cachelane.planner import shrinkers
from cachelane.planner.frozen import SHRINK, Decision, Frozen, sha
from cachelane.planner.moves.repeats import Lines, Repeats
from cachelane.planner.protection import EXCLUDED, Protection

_WAY_BACK = "; cachelane_expand returns the original"
_WRITTEN = "content:\n"


def _may_shrink(prompt: Prompt, use: Use, protection: Protection) -> bool:
    exempt = use.tool.startswith(OWN_TOOL_PREFIX) or protection.lasting_reason(use, singly=True)
    return not exempt and not shrinkers.removed_by_hook(prompt.blocks[use.result].text)


class Shrinker:
    """Keeps the index of visible text that references may point at."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._repeats, self._uses, self._tip = Repeats(), 0, (-1, 0)

    def shrink(self, prompt: Prompt, frozen: Frozen, fresh: int, protection: Protection, enabled: list[str]) -> Frozen:
        """`frozen`, with a decision for each result from block `fresh` on that is worth shrinking."""
        if not prompt.extends(*self._tip):
            self.restart()
        decisions = {}
        for use in sorted(prompt.uses[self._uses :], key=lambda use: use.result):
            call, result = prompt.blocks[use.call], prompt.blocks[use.result]
            if protection.chosen_by_user(call) == EXCLUDED:
                continue
            if use.tool == "Write" and (written := call.text.partition(_WRITTEN)[2]):
                self._repeats.add(Lines(call, written), sha(call.text), [], is_result=False)
            if result.parts == ("text",) and shrinkers.LEAST_SAVING < len(result.text) <= shrinkers.LONGEST_TEXT:
                is_open = use.result >= fresh and use.id not in frozen.shrunk and _may_shrink(prompt, use, protection)
                if use.id not in frozen.pruned and (decision := self._take_in(prompt, use, frozen, enabled * is_open)):
                    decisions[use.id] = decision
        self._uses, self._tip = len(prompt.uses), prompt.tip
        return replace(frozen, shrunk=frozen.shrunk | decisions) if decisions else frozen

    def _take_in(self, prompt: Prompt, use: Use, frozen: Frozen, enabled: list[str]) -> Decision | None:
        """Indexes a result as the model will see it, after any of the `enabled` shrinkers."""
        call, text, known = prompt.blocks[use.call], prompt.blocks[use.result].text, frozen.shrunk.get(use.id)
        stages, references = (known.stages, known.references) if known else ([], [])
        if enabled and call.command and "<system-reminder>" not in (body := text.partition("\n<system-reminder>")[0]):
            stages = shrinkers.shrink(body, call.command, enabled, way_back=_WAY_BACK)
        lines, digest = Lines(call, shrinkers.apply_stages(text, stages)), sha(text)
        if "repeats" in enabled:
            references = self._repeats.find(lines, frozen.pruned)
        self._repeats.add(lines, digest, references, is_result=True)
        return Decision(SHRINK, use.id, digest, stages, references) if enabled and (stages or references) else None
