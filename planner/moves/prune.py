"""Chooses the batch of tool results whose removal lowers the expected bill most.

A batch gains the tokens that it frees, each worth one write now and its reads later. It loses the warm tokens that
must be written again behind it, and the price of the refetches that it is expected to cause.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from cachelane.core.cache import NOWHERE, Entry, Layout
from cachelane.core.prompt import Prompt, Use, text_tokens
from cachelane.planner.forecast.references import REMINDER, WRITING_TOOLS
from cachelane.planner.frozen import CLEAR, CLEARED_TOKENS, STUB, Decision, Effect, Frozen, Rules, sha
from cachelane.planner.protection import PROTECTED_TOOLS, Protection
from cachelane.planner.shrinkers import Cut

SMALLEST_BATCH = 2000  # tokens
STUB_TOKENS = 70
FIRST_RULES = Rules(PROTECTED_TOOLS, WRITING_TOOLS)


class Terms(NamedTuple):
    """Prices in cost units: per token, except for `refetch`."""

    read: float
    write: float
    hold_if_cold: float  # what carrying a token from here on will cost
    hold_if_warm: float  # the same until the next cold start, when it could be pruned for free
    refetch: float
    smallest: int = SMALLEST_BATCH


@dataclass(slots=True)
class Batch:
    uses: list[Use]
    rules: Rules | None  # None for stubs
    freed: int
    refetches: float
    returning: float = 0
    gain: float = 0
    warm: bool = False


class Candidate(NamedTuple):
    use: Use
    first: int  # the first block that pruning it changes
    freed: int
    risk: float  # expected refetches
    returning: float  # the tokens that those are expected to bring back


class Pruner:
    def __init__(self, layout: Layout, effect: Effect, protection: Protection, *, stubs: bool) -> None:
        self._layout, self._prompt, self._effect, self._protection = layout, layout.prompt, effect, protection
        self._stubs = self._stub_candidates() if stubs else []
        self._frontiers = [] if stubs else self._frontier_candidates()

    def _stub_candidates(self) -> list[Candidate]:
        prompt, effect, protection = self._prompt, self._effect, self._protection
        pruned = {use.id for use in effect.pruned}
        pointed_at: dict[str, int] = {}  # a reference gives its text back when its target goes
        for use_id, decision in effect.frozen.shrunk.items():
            for start, end, note, target, _ in decision.references if use_id not in pruned else ():
                pointed_at[target] = pointed_at.get(target, 0) + text_tokens(end - start - len(note))
        candidates = []
        for use in prompt.uses:
            size = prompt.blocks[use.result].tokens
            if size <= STUB_TOKENS or use.id in pruned:
                continue
            if use.result in effect.results:
                size = text_tokens(len(effect.results[use.result]))
            freed = size - STUB_TOKENS - pointed_at.get(use.id, 0)
            if freed > 0 and not protection.passing_reason(use) and not protection.lasting_reason(use, singly=True):
                risk = protection.risk(use, use.result)
                candidates.append(Candidate(use, use.result, freed, risk, min(1, risk) * size))
        return sorted(candidates, key=lambda candidate: candidate.first)

    def _frontier_candidates(self) -> list[tuple[Rules, list[Candidate]]]:
        """The uses that the frontier could pass: under today's rules, then with each blocking tool excluded too."""
        rules: Rules | None = self._effect.frozen.rules if self._effect.cleared else FIRST_RULES
        options = []
        while rules:
            candidates, blocking_tool = self._walk(rules)
            options.append((rules, candidates))
            rules = replace(rules, excluded=(*rules.excluded, blocking_tool)) if blocking_tool else None
        return options

    def _walk(self, rules: Rules) -> tuple[list[Candidate], str]:
        prompt, protection, blocks = self._prompt, self._protection, self._prompt.blocks
        uses = [use for use in prompt.uses[self._effect.frontier :] if rules.clears(prompt, use)]
        candidates: list[Candidate] = []
        for use in uses:
            waiting = use is uses[-1] or protection.passing_reason(use)  # the API may not take `keep: 0`
            if waiting or protection.lasting_reason(use, singly=False):
                while candidates and blocks[candidates[-1].use.call].turn == blocks[use.call].turn:
                    candidates.pop()
                return candidates, "" if waiting else use.tool
            cleared = rules.blocks(use)
            freed = sum([blocks[index].tokens - CLEARED_TOKENS for index in cleared])
            risk = sum([protection.risk(use, index) for index in cleared])
            candidates.append(Candidate(use, cleared[0], freed, risk, min(1, risk) * max(0, freed)))
        return candidates, ""

    def _rewrite(self, first: int, live: list[Entry], terms: Terms) -> tuple[float, float, bool]:
        """For a change from block `first` on: the cost of the warm tokens lost, and the worth of a freed token."""
        tokens = self._layout.tokens
        kept = tokens(max([entry.block for entry in live if entry.block < first], default=NOWHERE))
        lost = (tokens(live[-1].block) if live else 0) - kept
        warm = lost > (self._layout.total - kept) / 2
        return (
            lost * (terms.write - terms.read),
            terms.write + (terms.hold_if_warm if warm else terms.hold_if_cold),
            warm,
        )

    def _best_frontier(self, rules: Rules, candidates: list[Candidate], live: list[Entry], terms: Terms) -> Batch:
        blocks, best = self._prompt.blocks, Batch([], rules, 0, 0)
        if not candidates:
            return best
        back = [i for use in self._effect.pruned if use.tool in rules.excluded for i in rules.blocks(use)]
        loss, worth, best.warm = self._rewrite(min([*back, *(c.first for c in candidates)]), live, terms)
        freed, risk, count = -sum([blocks[index].tokens - CLEARED_TOKENS for index in back]), 0.0, 0
        returning = 0.0
        for number, candidate in enumerate(candidates, 1):
            freed, risk, returning = freed + candidate.freed, risk + candidate.risk, returning + candidate.returning
            gain = (freed - returning) * worth - risk * terms.refetch - loss
            if gain > best.gain and (
                number == len(candidates) or blocks[candidates[number].use.call].turn != blocks[candidate.use.call].turn
            ):
                best.gain, best.freed, best.refetches, best.returning, count = gain, freed, risk, returning, number
        best.uses = [candidate.use for candidate in candidates[:count]]
        return best

    def _best_stubs(self, after: int, live: list[Entry], terms: Terms) -> Batch:
        loss, worth, warm = self._rewrite(after + 1, live, terms)
        chosen = [
            c for c in self._stubs if c.first > after and (c.freed - c.returning) * worth > c.risk * terms.refetch
        ]
        freed, risk = sum([c.freed for c in chosen]), sum([c.risk for c in chosen])
        returning = sum([c.returning for c in chosen])
        gain = (freed - returning) * worth - risk * terms.refetch - loss
        return Batch([c.use for c in chosen], None, freed, risk, returning, gain, warm)

    def best(self, live: list[Entry], terms: Terms) -> Batch | None:
        """The best batch while these entries are live, or None if none pays."""
        batches = [self._best_frontier(rules, candidates, live, terms) for rules, candidates in self._frontiers]
        if self._stubs:
            batches += [self._best_stubs(after, live, terms) for after in {-1, *(max(-1, e.block) for e in live)}]
        worthwhile = [batch for batch in batches if batch.gain > 0 and batch.freed >= terms.smallest]
        return max(worthwhile, key=lambda batch: batch.gain, default=None)


def stub(prompt: Prompt, use: Use) -> Decision:
    """Replaces a result, except for the reminders inside it."""
    call, result = prompt.blocks[use.call], prompt.blocks[use.result]
    lines, others = result.text.count("\n") + 1, sum(part != "text" for part in result.parts)
    summary = f"{use.tool} {call.path or 'output'}, {lines} lines" + (f", {others} attachments" if others else "")
    note = (
        f'[Pruned to save tokens: {summary}. The source is intact. cachelane_expand(block_id="{use.id}") returns it.]'
    )
    cuts, at = list[Cut](), 0
    for reminder in REMINDER.finditer(result.text):
        cuts.append((at, reminder.start(), f"{note}\n" if not cuts else "\n"))
        at = reminder.end()
    cuts.append((at, len(result.text), "" if cuts else note))
    return Decision(STUB, use.id, sha(result.text), [cuts])


def with_batch(effect: Effect, prompt: Prompt, batch: Batch) -> Frozen:
    frozen = effect.frozen
    if batch.rules is None:
        return replace(frozen, pruned=frozen.pruned | {use.id: stub(prompt, use) for use in batch.uses})
    kept = [use for use in effect.pruned if use.tool not in batch.rules.excluded]
    return replace(frozen, pruned={use.id: Decision(CLEAR, use.id) for use in kept + batch.uses}, rules=batch.rules)
