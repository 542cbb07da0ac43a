"""A conversation's frozen decisions, and their effect on a prompt.

A decision holds a recipe, never text, and is applied as stored. So it gives the same bytes after a restart or an
upgrade, whatever today's code would decide.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from typing import Any

from cachelane.core.cache import NO_EDITS, Edits
from cachelane.core.prompt import BLOCK_TOKENS, Block, Prompt, Use, encode, fingerprint, text_tokens
from cachelane.planner import shrinkers
from cachelane.planner.accounting.counting import INTERPRETATIONS, Interpretation, Rules

CLEAR = "clear"
STUB = "stub"
SHRINK = "shrink"
RULES = "rules"
CLEARED_TOKENS = BLOCK_TOKENS + 8
NO_RULES = Rules()


def sha(text: str) -> str:
    return sha256(encode(text)).hexdigest()


@dataclass(frozen=True, slots=True)
class Decision:
    kind: str
    use: str
    source: str = ""  # SHA-256 of the text that the recipe applies to
    stages: Any = ()  # lists of cuts, applied in turn
    references: Any = ()  # cuts applied last, each only while its target is visible


@dataclass(frozen=True, slots=True)
class Frozen:
    """Never changed in place: a plan carries the next one, which is adopted once it is stored."""

    pruned: dict[str, Decision] = field(default_factory=dict)
    shrunk: dict[str, Decision] = field(default_factory=dict)
    rules: Rules = NO_RULES

    def without(self, uses: set[str]) -> Frozen:
        return replace(self, pruned={use: decision for use, decision in self.pruned.items() if use not in uses})

    def rows(self) -> dict[tuple[str, str], Decision]:
        rules = [Decision(RULES, "", stages=[self.rules.excluded, self.rules.inputs])] if self.pruned else []
        return {(d.kind, d.use): d for d in (*rules, *self.pruned.values(), *self.shrunk.values())}

    @staticmethod
    def of(decisions: list[Decision]) -> Frozen:
        rules = next((Rules(*map(tuple, d.stages)) for d in decisions if d.kind == RULES), NO_RULES)
        pruned = {d.use: d for d in decisions if d.kind in (CLEAR, STUB)}
        return Frozen(pruned, {d.use: d for d in decisions if d.kind == SHRINK}, rules)


NOTHING_FROZEN = Frozen()


@dataclass(frozen=True, slots=True)
class Effect:
    """What frozen decisions do to one prompt."""

    frozen: Frozen
    interpretation: Interpretation = INTERPRETATIONS[0]
    edits: Edits = NO_EDITS
    results: dict[int, str] = field(default_factory=dict)  # the new text of each rewritten result
    pruned: tuple[Use, ...] = ()
    cleared: int = 0  # how many of them the API is asked to clear
    frontier: int = 0  # uses up to and including the last pruned one
    shrunk_tokens: int = 0
    tip: tuple[int, int] = (-1, 0)  # the last block that it rests on

    def holds_for(self, prompt: Prompt, frozen: Frozen, interpretation: Interpretation, uses_seen: int) -> bool:
        return (
            frozen is self.frozen
            and interpretation == self.interpretation
            and prompt.extends(*self.tip)
            and not any(use.id in frozen.pruned or use.id in frozen.shrunk for use in prompt.uses[uses_seen:])
        )


def _rewritten(block: Block, decision: Decision | None, is_visible: Callable[[str, str], bool]) -> str | None:
    if not decision or decision.source != sha(block.text):
        return None
    cuts = [(start, end, note) for start, end, note, *target in decision.references if is_visible(*target)]
    return shrinkers.apply_stages(block.text, [*decision.stages, cuts]) if cuts or decision.stages else None


def _visibility(prompt: Prompt, pruned: Container[str]) -> Callable[[str, str], bool]:
    """Whether a use still shows the text with that hash: the client may have cleared it, or we may have."""
    uses = {use.id: use for use in prompt.uses}

    @cache
    def is_visible(target: str, digest: str) -> bool:
        if not (use := uses.get(target)):
            return False
        in_result = target not in pruned and sha(prompt.blocks[use.result].text) == digest
        return in_result or sha(prompt.blocks[use.call].text) == digest

    return is_visible


def _cleared_frontier(uses: list[Use], decisions: dict[str, Decision]) -> int:
    """How many uses there are up to the last that the API is to clear."""
    cleared = (count for count, use in enumerate(uses, 1) if use.id in decisions and decisions[use.id].kind == CLEAR)
    return max(cleared, default=0)


def effect_of(frozen: Frozen, prompt: Prompt, interpretation: Interpretation, *, may_rewrite: bool) -> Effect:
    if not frozen.pruned and not frozen.shrunk:
        return Effect(frozen, interpretation)
    blocks = prompt.blocks
    old = [use for use in prompt.uses if blocks[use.result].turn < prompt.turn]  # a rewind can make a pruned use newest
    decided = {use.id: frozen.pruned[use.id] for use in old if use.id in frozen.pruned}
    frontier = _cleared_frontier(old, decided)
    cleared = [use for use in old[:frontier] if frozen.rules.clears(interpretation, prompt, use)]
    changes = [
        (index, blocks[index].tokens - CLEARED_TOKENS, 1) for use in cleared for index in frozen.rules.blocks(use)
    ]
    stubbed = []
    results = {}
    shrunk_tokens = 0
    is_visible = _visibility(prompt, decided)
    for count, use in enumerate(prompt.uses if may_rewrite and not cleared else (), 1):
        block = blocks[use.result]
        if (text := _rewritten(block, decided.get(use.id), is_visible)) is not None:
            stubbed.append(use)
            frontier = count
        elif (text := _rewritten(block, frozen.shrunk.get(use.id), is_visible)) is not None:
            shrunk_tokens += block.tokens - text_tokens(len(text))
        else:
            continue
        results[use.result] = text
        changes.append((use.result, block.tokens - text_tokens(len(text)), fingerprint(text)))
    return Effect(
        frozen=frozen,
        interpretation=interpretation,
        edits=Edits(changes),
        results=results,
        pruned=(*cleared, *stubbed),
        cleared=len(cleared),
        frontier=frontier,
        shrunk_tokens=shrunk_tokens,
        tip=prompt.tip,
    )
