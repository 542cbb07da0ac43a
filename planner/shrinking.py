"""Shrinks the results that are new in a request, on models that let a proxy rewrite them."""

from __future__ import annotations

from dataclasses import replace

from cachelane.core import OWN_TOOL_PREFIX
from cachelane.core.prompt import Prompt, Use
from cachelane.planner import shrinkers
from cachelane.planner.frozen import SHRINK, Decision, Frozen, sha
from cachelane.planner.protection import Protection
from cachelane.planner.repeats import Repeats

_WAY_BACK = "; cachelane_expand returns the original"
_WRITTEN = "content:\n"


class Shrinker:
    """Keeps the index of visible text that references may point at."""

    def __init__(self) -> None:
        self._repeats, self._uses, self._tip = Repeats(), 0, (-1, 0)

    def restart(self) -> None:
        self._repeats, self._uses, self._tip = Repeats(), 0, (-1, 0)

    def shrink(self, prompt: Prompt, frozen: Frozen, fresh: int, protection: Protection, enabled: list[str]) -> Frozen:
        """`frozen`, with a decision for each result from block `fresh` on that is worth shrinking."""
        if not prompt.extends(*self._tip):
            self.restart()
        decisions = {}
        for use in sorted(prompt.uses[self._uses :], key=lambda use: use.result):
            call, result = prompt.blocks[use.call], prompt.blocks[use.result]
            if use.tool == "Write" and (written := call.text.partition(_WRITTEN)[2]):
                self._repeats.add(call, written, sha(written), [], is_result=False)
            if result.parts != ("text",) or len(result.text) > shrinkers.LONGEST_TEXT or use.id in frozen.pruned:
                continue
            decision = frozen.shrunk.get(use.id)
            if protection.chosen_by_user(call) == "excluded":
                continue
            if (
                not decision
                and use.result >= fresh
                and (decision := self._decide(prompt, use, frozen, protection, enabled))
            ):
                decisions[use.id] = decision
            text = shrinkers.apply_stages(result.text, decision.stages) if decision else result.text
            self._repeats.add(call, text, sha(result.text), decision.references if decision else [], is_result=True)
        self._uses, self._tip = len(prompt.uses), (prompt.last, prompt.blocks[-1].chain)
        return replace(frozen, shrunk=frozen.shrunk | decisions) if decisions else frozen

    def _decide(
        self, prompt: Prompt, use: Use, frozen: Frozen, protection: Protection, enabled: list[str]
    ) -> Decision | None:
        call, text = prompt.blocks[use.call], prompt.blocks[use.result].text
        if (
            use.tool.startswith(OWN_TOOL_PREFIX)
            or protection.lasting_reason(use, singly=True)
            or shrinkers.removed_by_hook(text)
        ):
            return None
        plain_output = call.command and "<system-reminder>" not in text
        stages = shrinkers.shrink(text, call.command, enabled, way_back=_WAY_BACK) if plain_output else []
        cleaned = shrinkers.apply_stages(text, stages)
        references = self._repeats.find(call, cleaned, frozen.pruned) if "repeats" in enabled else []
        return Decision(SHRINK, use.id, sha(text), stages, references) if stages or references else None
