"""Removes stale tool results from a request that has to be written anyway. A warm cache is never pruned: at a
twentieth of the input price, the reads saved almost never repay the rewrite.

A batch gains the tokens that it frees, each worth one write now and its reads later. It loses any cached tokens behind
it, and the price of the refetches that it is expected to cause.
"""

from __future__ import annotations

from collections import Counter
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
from cachelane.planner.moves.situation import PendingRequest
from cachelane.planner.protection import PROTECTED_TOOLS, Protection
from cachelane.planner.shrinkers import Cut
from cachelane.planner.state import Plan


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


def _batch(chosen: list[Candidate], rules: Rules | None, rates: Rates, *, loss: float, put_back: int = 0) -> Batch:
    """`put_back` tokens were pruned before, and return under these rules."""
    return Batch(
        uses=[candidate.use for candidate in chosen],
        rules=rules,
        freed=sum([candidate.freed for candidate in chosen]) - put_back,
        refetches=sum([candidate.risk for candidate in chosen]),
        returning=sum([candidate.returning for candidate in chosen]),
        gain=sum([candidate.gain(rates) for candidate in chosen]) - put_back * rates.freed - loss,
    )


class Pruner:
    def __init__(self, plan: Plan, protection: Protection, rates: Rates, room: float) -> None:
        self._layout = plan.layout
        self._prompt = plan.prompt
        self._effect = plan.effect
        self._protection = protection
        self._uses_stubs = not plan.conversation.model.checks_prefix
        self._rates = rates
        self._room = room / plan.conversation.per_text - plan.layout.edits.removed[-1]

    def _loss(self, first: int, live: list[Entry]) -> float:
        """Of the cached tokens that a change from block `first` on makes useless."""
        tokens = self._layout.tokens
        kept = tokens(max([entry.block for entry in live if entry.block < first], default=NOWHERE))
        return ((tokens(live[-1].block) if live else 0) - kept) * self._rates.rewritten

    def _referenced_tokens(self, pruned: set[str]) -> Counter[str]:
        """By target. A shrinker's reference gives its text back when its target goes."""
        tokens = Counter[str]()
        for use_id, decision in self._effect.frozen.shrunk.items():
            if use_id not in pruned:
                for start, end, note, target, _ in decision.references:
                    tokens[target] += text_tokens(end - start - len(note))
        return tokens

    def _stub_candidates(self) -> list[Candidate]:
        """The best gain per token first."""
        protection = self._protection
        pruned = {use.id for use in self._effect.pruned}
        referenced = self._referenced_tokens(pruned)
        candidates = []
        for use in self._prompt.uses:
            shrunk = self._effect.results.get(use.result)
            size = self._prompt.blocks[use.result].tokens if shrunk is None else text_tokens(len(shrunk))
            freed = size - tuning.STUB_TOKENS - referenced[use.id]
            if freed <= 0 or use.id in pruned or protection.passing_reason(use):
                continue
            if not protection.lasting_reason(use, singly=True):
                candidates.append(Candidate(use, freed, protection.risk(use)))
        return sorted(candidates, key=lambda candidate: -candidate.gain(self._rates) / candidate.freed)

    def _stub_batches(self, live: list[Entry]) -> Iterator[Batch]:
        """One for each cached prefix that could be left whole."""
        candidates = self._stub_candidates()
        for last_kept in {-1, *(max(-1, entry.block) for entry in live)}:
            chosen = []
            room = self._room
            for candidate in candidates:
                if candidate.use.result > last_kept and candidate.freed <= room and candidate.gain(self._rates) > 0:
                    chosen.append(candidate)
                    room -= candidate.freed
            yield _batch(chosen, rules=None, rates=self._rates, loss=self._loss(last_kept + 1, live))

    def _turn_of(self, use: Use) -> int:
        return self._prompt.blocks[use.call].turn

    def _up_to_best_frontier(self, candidates: list[Candidate], put_back: int) -> list[Candidate]:
        gain = 0.0
        freed = -put_back
        best_gain = 0.0
        best_count = 0
        for count, candidate in enumerate(candidates, 1):
            gain += candidate.gain(self._rates)
            freed += candidate.freed
            is_last = count == len(candidates)
            ends_a_turn = is_last or self._turn_of(candidates[count].use) != self._turn_of(candidate.use)
            if gain > best_gain and ends_a_turn and freed <= self._room:
                best_gain = gain
                best_count = count
        return candidates[:best_count]

    def _frontier_batches(self, live: list[Entry]) -> Iterator[Batch]:
        """The best frontier under today's rules, then with each tool that blocks it excluded too."""
        effect = self._effect
        rules: Rules | None = effect.frozen.rules if effect.cleared else Rules(PROTECTED_TOOLS)
        while rules:
            candidates, blocking_tool = self._frontier_candidates(rules)
            returning = [use.result for use in effect.pruned if use.tool in rules.excluded]
            put_back = sum([self._prompt.blocks[index].tokens - CLEARED_TOKENS for index in returning])
            if chosen := self._up_to_best_frontier(candidates, put_back):
                loss = self._loss(min([*returning, chosen[0].use.result]), live)
                yield _batch(chosen, rules, self._rates, loss=loss, put_back=put_back)
            rules = rules._replace(excluded=(*rules.excluded, blocking_tool)) if blocking_tool else None

    def _frontier_candidates(self, rules: Rules) -> tuple[list[Candidate], str]:
        """The whole turns that the frontier could pass, and the tool whose protected result stops it, if one does."""
        prompt = self._prompt
        protection = self._protection
        uses = [
            use
            for use in prompt.uses[self._effect.frontier :]
            if rules.clears(self._effect.interpretation, prompt, use)
        ]
        candidates: list[Candidate] = []
        for use in uses:
            must_wait = use is uses[-1] or protection.passing_reason(use)  # the API may not take `keep: 0`
            if must_wait or protection.lasting_reason(use, singly=False):
                while candidates and self._turn_of(candidates[-1].use) == self._turn_of(use):
                    candidates.pop()
                return candidates, "" if must_wait else use.tool
            freed = sum([prompt.blocks[index].tokens - CLEARED_TOKENS for index in rules.blocks(use)])
            candidates.append(Candidate(use, freed, protection.risk(use)))
        return candidates, ""

    def best(self, live: list[Entry]) -> Batch | None:
        """The best batch while these entries are live, or None if none pays."""
        batches = self._stub_batches(live) if self._uses_stubs else self._frontier_batches(live)
        worthwhile = [batch for batch in batches if batch.gain > 0 and batch.freed >= self._rates.smallest]
        return max(worthwhile, key=lambda batch: batch.gain, default=None)


def stub(prompt: Prompt, use: Use) -> Decision:
    """Replaces a result, except for the reminders inside it."""
    call = prompt.blocks[use.call]
    result = prompt.blocks[use.result]
    lines = result.text.count("\n") + 1
    attachments = sum(part != "text" for part in result.parts)
    summary = f"{use.tool} {call.path or 'output'}, {lines} lines"
    if attachments:
        summary += f", {attachments} attachments"
    note = (
        f'[Pruned to save tokens: {summary}. The source is intact. cachelane_expand(block_id="{use.id}") returns it.]'
    )
    cuts: list[Cut] = []
    at = 0
    for reminder in REMINDER.finditer(result.text):
        cuts.append((at, reminder.start(), f"{note}\n" if not cuts else "\n"))
        at = reminder.end()
    cuts.append((at, len(result.text), "" if cuts else note))
    return Decision(STUB, use.id, source=sha(result.text), stages=[cuts])


def with_batch(effect: Effect, prompt: Prompt, batch: Batch) -> Frozen:
    frozen = effect.frozen
    if batch.rules is None:
        return replace(frozen, pruned=frozen.pruned | {use.id: stub(prompt, use) for use in batch.uses})
    kept = [use for use in effect.pruned if use.tool not in batch.rules.excluded]
    return replace(frozen, pruned={use.id: Decision(CLEAR, use.id) for use in kept + batch.uses}, rules=batch.rules)


def _refetch(request: PendingRequest) -> Bill:
    outlook = request.outlook
    return outlook.terms.request(outlook.size, read=outlook.size, output=tuning.REREAD_OUTPUT) + outlook.nuisance(1)


def best_batch(request: PendingRequest, live: list[Entry]) -> Batch | None:
    draft = request.draft
    outlook = request.outlook
    terms = request.outlook.terms
    if draft.plugin_prunes or draft.why_nothing_is_pruned or draft.traits.edits_its_own_context or not outlook.size:
        return None

    def per_token(bill: Bill) -> float:
        return request.tariff.worth(bill, draft.at) / outlook.size * draft.conversation.per_text

    write = terms.request(outlook.size, read=0)
    read = terms.request(outlook.size, read=outlook.size)
    rates = Rates(
        freed=per_token(write + outlook.carrying(outlook.size, outlook.gained_by_pruning)),
        rewritten=per_token(write - read),
        refetch=request.tariff.worth(_refetch(request), draft.at),
    )
    return Pruner(request.plan, draft.protection, rates, request.room).best(live) if rates.freed > 0 else None


def _is_untried(request: PendingRequest, batch: Batch) -> bool:
    """Whether the cap must have room for the edit's failure. A bold first one is tried regardless."""
    lessons = request.draft.lessons
    is_bold = batch.freed >= tuning.BOLD_FIRST_EDIT * request.plan.layout.total and CONTEXT_EDITING not in lessons.rests
    return batch.rules is not None and CONTEXT_EDITING not in lessons.proven and not is_bold


def options(request: PendingRequest) -> Iterator[Option[Plan]]:
    plan = request.plan
    if plan.is_warm or not plan.prompt.uses or not (batch := best_batch(request, plan.live)):
        return
    outlook = request.outlook
    terms = outlook.terms
    freed = batch.freed * plan.conversation.per_text
    returning = batch.returning * plan.conversation.per_text
    left = outlook.size - freed
    reason = f"pruned {len(batch.uses)} results, about {int(freed)} tokens: the prefix is being written anyway"
    pruned = request.draft.changed(plan, reason, with_batch(plan.effect, plan.prompt, batch))
    requests = outlook.gained_by_pruning
    later = outlook.carrying(left + returning, requests) - outlook.carrying(outlook.size, requests)
    later += terms.request(returning, read=0) + _refetch(request) * batch.refetches
    at_risk = NOTHING
    if _is_untried(request, batch):  # one miss, and then everything is put back
        at_risk = terms.request(left, read=0) + terms.request(outlook.size, read=0)
    yield Option(pruned, now=pruned.bill, later=later, at_risk=at_risk)
