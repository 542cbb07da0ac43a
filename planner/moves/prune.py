"""Removes stale tool results from a request that has to be written anyway. A warm cache is never pruned: at a
twentieth of the input price, the reads saved almost never repay the rewrite.

A batch gains the tokens that it frees, each worth one write now and its reads later. It loses any cached tokens behind
it, and the price of the refetches that it is expected to cause.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.cache import NOWHERE, Entry
from cachelane.core.prompt import Prompt, Use, text_tokens
from cachelane.planner import tuning
from cachelane.planner.accounting.counting import Rules
from cachelane.planner.accounting.lessons import CONTEXT_EDITING
from cachelane.planner.choose import Option
from cachelane.planner.forecast.references import REMINDER
from cachelane.planner.frozen import CLEAR, CLEARED_TOKENS, STUB, Decision, Effect, Frozen, sha
from cachelane.planner.moves.situation import Request
from cachelane.planner.protection import PROTECTED_TOOLS, Protection
from cachelane.planner.shrinkers import Cut
from cachelane.planner.state import Plan

STUB_TOKENS = 70


class Rates(NamedTuple):
    """For sorting candidates quickly. The batch that they give is then priced as a whole."""

    freed: float  # per token
    rewritten: float  # per cached token that is lost
    refetch: float
    smallest: int = tuning.SMALLEST_BATCH


@dataclass(slots=True)
class Batch:
    uses: list[Use]
    rules: Rules | None  # None for stubs
    freed: int = 0
    refetches: float = 0
    returning: float = 0  # the tokens that those are expected to bring back
    gain: float = 0


class Candidate(NamedTuple):
    use: Use
    freed: int
    risk: float

    @property
    def returning(self) -> float:
        return min(1, self.risk) * max(0, self.freed)

    def gain(self, rates: Rates) -> float:
        return (self.freed - self.returning) * rates.freed - self.risk * rates.refetch


def _batch(chosen: list[Candidate], rules: Rules | None, rates: Rates, loss: float, back: int = 0) -> Batch:
    freed, risk = sum([c.freed for c in chosen]) - back, sum([c.risk for c in chosen])
    gain = sum([c.gain(rates) for c in chosen]) - back * rates.freed - loss
    return Batch([c.use for c in chosen], rules, freed, risk, sum([c.returning for c in chosen]), gain)


class Pruner:
    def __init__(self, plan: Plan, protection: Protection, rates: Rates, room: float) -> None:
        self._layout, self._prompt, self._effect, self._protection = plan.layout, plan.prompt, plan.effect, protection
        self._stubs, self._rates = not plan.conversation.model.checks_prefix, rates
        self._room = room / plan.conversation.per_text - plan.layout.edits.removed[-1]

    def _loss(self, first: int, live: list[Entry]) -> float:
        """Of the cached tokens that a change from block `first` on makes useless."""
        tokens = self._layout.tokens
        kept = tokens(max([entry.block for entry in live if entry.block < first], default=NOWHERE))
        return ((tokens(live[-1].block) if live else 0) - kept) * self._rates.rewritten

    def _stub_batches(self, live: list[Entry]) -> Iterator[Batch]:
        prompt, effect, protection, rates = self._prompt, self._effect, self._protection, self._rates
        pruned = {use.id for use in effect.pruned}
        pointed_at: dict[str, int] = {}  # a reference gives its text back when its target goes
        for use_id, decision in effect.frozen.shrunk.items():
            for start, end, note, target, _ in decision.references if use_id not in pruned else ():
                pointed_at[target] = pointed_at.get(target, 0) + text_tokens(end - start - len(note))
        candidates = []
        for use in prompt.uses:
            shrunk = effect.results.get(use.result)
            size = prompt.blocks[use.result].tokens if shrunk is None else text_tokens(len(shrunk))
            freed = size - STUB_TOKENS - pointed_at.get(use.id, 0)
            if freed <= 0 or use.id in pruned or protection.passing_reason(use):
                continue
            if not protection.lasting_reason(use, singly=True):
                candidates.append(Candidate(use, freed, protection.risk(use)))
        candidates.sort(key=lambda candidate: -candidate.gain(rates) / candidate.freed)
        for after in {-1, *(max(-1, entry.block) for entry in live)}:
            chosen, room = [], self._room
            for candidate in candidates:
                if candidate.use.result > after and candidate.freed <= room and candidate.gain(rates) > 0:
                    chosen.append(candidate)
                    room -= candidate.freed
            yield _batch(chosen, None, rates, self._loss(after + 1, live))

    def _frontier_batches(self, live: list[Entry]) -> Iterator[Batch]:
        """The best frontier under today's rules, then with each tool that blocks it excluded too."""
        effect, blocks = self._effect, self._prompt.blocks
        rules: Rules | None = effect.frozen.rules if effect.cleared else Rules(PROTECTED_TOOLS)
        while rules:
            candidates, blocking_tool = self._walk(rules)
            back = [use.result for use in effect.pruned if use.tool in rules.excluded]
            back_tokens = sum([blocks[index].tokens - CLEARED_TOKENS for index in back])
            gain, freed, best, count = 0.0, -back_tokens, 0.0, 0
            for number, (candidate, following) in enumerate(zip(candidates, [*candidates[1:], None], strict=False), 1):
                gain, freed = gain + candidate.gain(self._rates), freed + candidate.freed
                ends_a_turn = not following or blocks[following.use.call].turn != blocks[candidate.use.call].turn
                if gain > best and ends_a_turn and freed <= self._room:
                    best, count = gain, number
            if count:
                loss = self._loss(min([*back, candidates[0].use.result]), live)
                yield _batch(candidates[:count], rules, self._rates, loss, back_tokens)
            rules = rules._replace(excluded=(*rules.excluded, blocking_tool)) if blocking_tool else None

    def _walk(self, rules: Rules) -> tuple[list[Candidate], str]:
        prompt, protection, blocks = self._prompt, self._protection, self._prompt.blocks
        uses = [use for use in prompt.uses[self._effect.frontier :] if rules.clears(self._effect.reading, prompt, use)]
        candidates: list[Candidate] = []
        for use in uses:
            waiting = use is uses[-1] or protection.passing_reason(use)  # the API may not take `keep: 0`
            if waiting or protection.lasting_reason(use, singly=False):
                while candidates and blocks[candidates[-1].use.call].turn == blocks[use.call].turn:
                    candidates.pop()
                return candidates, "" if waiting else use.tool
            freed = sum([blocks[index].tokens - CLEARED_TOKENS for index in rules.blocks(use)])
            candidates.append(Candidate(use, freed, protection.risk(use)))
        return candidates, ""

    def best(self, live: list[Entry]) -> Batch | None:
        """The best batch while these entries are live, or None if none pays."""
        batches = self._stub_batches(live) if self._stubs else self._frontier_batches(live)
        worthwhile = [batch for batch in batches if batch.gain > 0 and batch.freed >= self._rates.smallest]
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


def _refetch(request: Request) -> Bill:
    outlook = request.outlook
    return outlook.terms.request(outlook.size, outlook.size, tuning.REREAD_OUTPUT) + outlook.nuisance(1)


def best_batch(request: Request, live: list[Entry]) -> Batch | None:
    draft, outlook, terms = request.draft, request.outlook, request.outlook.terms
    if draft.plugin_prunes or draft.why_nothing_is_pruned or draft.traits.edits_its_own_context or not outlook.size:
        return None

    def per_token(bill: Bill) -> float:
        return request.tariff.worth(bill, draft.at) / outlook.size * draft.conversation.per_text

    size, write = outlook.size, terms.request(outlook.size, 0)
    freed = per_token(write + outlook.carrying(size, outlook.gained_by_pruning))
    rates = Rates(
        freed, per_token(write - terms.request(size, size)), request.tariff.worth(_refetch(request), draft.at)
    )
    return Pruner(request.plan, draft.protection, rates, request.room).best(live) if freed > 0 else None


def options(request: Request) -> Iterator[Option[Plan]]:
    draft, plan, outlook, terms = request.draft, request.plan, request.outlook, request.outlook.terms
    if plan.is_warm or not plan.prompt.uses or not (batch := best_batch(request, plan.live)):
        return
    scale, size, requests = plan.conversation.per_text, outlook.size, outlook.gained_by_pruning
    reason = (
        f"pruned {len(batch.uses)} results, about {int(batch.freed * scale)} tokens: the prefix is being written anyway"
    )
    pruned, left = draft.changed(plan, reason, with_batch(plan.effect, plan.prompt, batch)), size - batch.freed * scale
    later = outlook.carrying(left + batch.returning * scale, requests) - outlook.carrying(size, requests)
    later += terms.request(batch.returning * scale, 0) + _refetch(request) * batch.refetches
    at_risk = NOTHING
    is_bold = batch.freed >= tuning.BOLD_FIRST_EDIT * plan.layout.total and CONTEXT_EDITING not in draft.lessons.rests
    if batch.rules and CONTEXT_EDITING not in draft.lessons.proven and not is_bold:
        at_risk = terms.request(left, 0) + terms.request(size, 0)  # one miss, and then everything is put back
    yield Option(pruned, pruned.bill, later, at_risk)
