"""Takes stale tool calls, their results and old thinking out of the client's own history.

What is left has to be written to the cache again. So a prune is free when the cache is cold, and otherwise has to earn
that write back through the reads that it spares.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cachelane.core.bill import Bill, Tariff
from cachelane.core.config import Config
from cachelane.core.prompt import Prompt, Use, text_tokens
from cachelane.core.rows import LISTING_ID, HistoryRow, prompt_of
from cachelane.planner import keeping, listing, tuning
from cachelane.planner.choose import Option
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.forecast.references import References
from cachelane.planner.protection import Protection
from cachelane.planner.pruning import PruneEffect


@dataclass(slots=True)
class Selection:
    kept: list[HistoryRow]
    listing: str
    listing_at: int  # its place among the kept rows
    calls: int  # that go
    kept_tokens: int  # of the rows after the conversation's opening
    unsent_tokens: int  # of the rows that have come since the last reply
    refetches: float
    returning: int


def _refetch(outlook: Outlook, size: float) -> Bill:
    return outlook.terms.request(size, read=size, output=tuning.REREAD_OUTPUT) + outlook.nuisance(1)


def _stale_uses(prompt: Prompt, protection: Protection, kept_turns: set[int], break_even: float) -> dict[Use, float]:
    """Each use that may go and is worth it, with its risk. `break_even` is the tokens that one refetch is worth."""
    stale = {}
    for use in prompt.uses:
        if prompt.blocks[use.call].turn in kept_turns or use.id.startswith(LISTING_ID):
            continue
        if protection.passing_reason(use) or protection.lasting_reason(use, singly=False):
            continue
        risk = protection.risk_without_call(use)
        if (prompt.blocks[use.call].tokens + prompt.blocks[use.result].tokens) * (1 - risk) > risk * break_even:
            stale[use] = risk
    return stale


def _thinking_and_remarks(
    prompt: Prompt, gone: set[int], answers: set[int], *, keeps_newest_thinking: bool
) -> Iterator[int]:
    """A remark goes with the calls that it announced, unless it is long enough to be a finding."""
    announces_only_gone: bool | None = None  # None until a call of this reply has been seen, from its end
    for index in range(prompt.last, 0, -1):
        block = prompt.blocks[index]
        if block.role != "assistant" or index in answers:
            announces_only_gone = None
        elif block.kind == "tool_use":
            announces_only_gone = index in gone and announces_only_gone is not False
        elif block.kind == "thinking":
            if not keeps_newest_thinking or block.turn < prompt.turn:
                yield index
        elif announces_only_gone and block.tokens < tuning.LONGEST_REMARK:
            yield index


def _place_of_listing(kept: list[HistoryRow]) -> int | None:
    """Between the latest prompt that was answered and its answer, where no call can be waiting for its result."""
    place = None
    waiting: set[str] = set()
    for index, row in enumerate(kept[:-1]):
        block = row.block
        if block.kind == "tool_use":
            waiting.add(block.ref)
        elif block.kind == "tool_result":
            waiting.discard(block.ref)
        if block.role == "user" and block.kind == "text" and kept[index + 1].block.role == "assistant" and not waiting:
            place = index + 1
    return place


def select(
    rows: list[HistoryRow], outlook: Outlook, tariff: Tariff, config: Config, scale: float, at: float
) -> Selection | None:
    """`scale` is the model's tokens for each estimated one."""
    prompt = prompt_of(rows)
    blocks = prompt.blocks
    protection = Protection(prompt, References().follow(prompt, ()), config)
    # The client may have attached a reminder to any result of the same reply, so they all stay with it.
    kept_turns = {blocks[index].turn for index in keeping.rows_with_rules(rows)}
    kept_turns |= {row.block.turn for row in rows if row.is_opaque}
    size = outlook.opening + tuning.TYPICAL_KEPT
    carried = outlook.terms.request(size, read=0) + outlook.carrying(size, min(outlook.remaining, tuning.KEPT_FOR))
    per_token = tariff.worth(carried, at) / size * scale
    if per_token <= 0:
        return None
    stale = _stale_uses(prompt, protection, kept_turns, tariff.worth(_refetch(outlook, size), at) / per_token)
    earlier = [use for use in prompt.uses if use.id.startswith(LISTING_ID)]
    gone = {index for use in stale for index in (use.call, use.result)}
    # A model with a budget for thinking wants the reply that it is continuing to begin with it.
    keeps_newest = not outlook.terms.model.checks_prefix and prompt.answers_a_call
    # A message that has no row followed these, so each ended a turn.
    answers = {index for index, row in enumerate(rows) if row.attached}
    gone |= set(_thinking_and_remarks(prompt, gone, answers, keeps_newest_thinking=keeps_newest))
    said = [blocks[index] for index in sorted(gone) if blocks[index].role == "assistant"]
    gone |= {index for use in earlier for index in (use.call, use.result)}
    kept = [row for index, row in enumerate(rows) if index not in gone]
    place = _place_of_listing(kept)
    if not stale or place is None:
        return None
    text = listing.write(said, [blocks[use.result].text for use in earlier])
    kept_tokens = text_tokens(len(text)) + sum(_tokens_with_attachments(row) for row in kept if row.block.turn)
    unsent = sum(block.tokens for block in blocks if block.turn == prompt.turn and block.role == "user")
    returning = sum(min(1, risk) * blocks[use.result].tokens for use, risk in stale.items())
    return Selection(
        kept=kept,
        listing=text,
        listing_at=place,
        calls=len(stale),
        kept_tokens=int(kept_tokens * scale),
        unsent_tokens=int(unsent * scale),
        refetches=sum(stale.values()),
        returning=int(returning * scale),
    )


def _tokens_with_attachments(row: HistoryRow) -> int:
    return row.block.tokens + row.brings + sum(text_tokens(len(text)) for text in row.attached)


def afterwards(outlook: Outlook, effect: PruneEffect, *, mid_turn: bool = False) -> Bill:
    """What a prune changes in the requests that follow it. Left alone, the same tokens would go in a later one."""
    freed = outlook.size - effect.left - effect.returning
    requests = outlook.requests_within(freed * tuning.PRUNE_HORIZON)
    spared = outlook.carrying(outlook.size, requests) - outlook.carrying(outlook.size - freed, requests)
    refetching = _refetch(outlook, effect.left) * effect.refetches + outlook.terms.request(effect.returning, read=0)
    interruption = outlook.nuisance(tuning.MID_TURN_REFETCHES if mid_turn else 0)
    return refetching + interruption - spared


def options(outlook: Outlook, effect: PruneEffect, still_cached: int, *, mid_turn: bool) -> Iterator[Option[bool]]:
    """`still_cached` is the start of the prompt that is read even after a prune."""
    if outlook.size - effect.left >= tuning.SMALLEST_PRUNE:
        terms = outlook.terms
        at_risk = terms.request(effect.left, read=effect.left, output=tuning.REREAD_OUTPUT, times=effect.refetches)
        later = afterwards(outlook, effect, mid_turn=mid_turn)
        yield Option(True, now=terms.request(effect.left, read=still_cached), later=later, at_risk=at_risk)
