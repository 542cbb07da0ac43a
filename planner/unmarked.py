"""What is known of the callers that set no cache markers, and of the writes that we have bet on for them."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.cache import Entry
from cachelane.core.prompt import FIVE_MINUTES, Prompt
from cachelane.planner import tuning

_MOST_HEADS = 1000


class Reuse(NamedTuple):
    """The chances that a request's tools and system prompt come again, and that all of it does."""

    head: float = 0
    whole: float = 0


NO_REUSE = Reuse()


class Write(NamedTuple):
    """A request that we have marked, and whose reply has not ended."""

    at: float
    head_key: int
    opens_a_conversation: bool
    surcharge: Bill  # over sending the same tokens unmarked


class _SeenHead(NamedTuple):
    at: float
    cached: list[Entry]


class UnmarkedCallers:
    def __init__(self) -> None:
        self._heads: OrderedDict[int, _SeenHead] = OrderedDict()
        self._writes: dict[int, Write] = {}
        self._bets = 0  # first requests that were marked
        self._wins = 0  # of those, how many were read again

    def cached_head(self, prompt: Prompt) -> list[Entry]:
        """All conversations with the same tools and system prompt share these entries."""
        seen = self._heads.get(prompt.head_key)
        return seen.cached if seen else []

    def _in_flight(self, at: float) -> list[Write]:
        return [write for write in self._writes.values() if at - write.at < tuning.LONGEST_REPLY]

    def has_bet(self, at: float) -> bool:
        return bool(self._bets or self._in_flight(at))

    def surcharges(self, at: float) -> Bill:
        return sum((write.surcharge for write in self._in_flight(at)), NOTHING)

    def reuse(self, prompt: Prompt, at: float, *, last_request_at: float) -> Reuse:
        in_flight = self._in_flight(at)
        if at - last_request_at < FIVE_MINUTES:
            whole = tuning.REPEATED_PREFIX_REUSE
        elif any(write.opens_a_conversation for write in in_flight):
            whole = 0  # one bet at a time, or a batch of one-off calls would lose them all at once
        else:
            whole = (self._wins + tuning.FIRST_PREFIX_REUSE) / (self._bets + 1)
        if any(write.head_key == prompt.head_key for write in in_flight):
            return Reuse(head=0, whole=whole)  # a second write of it would add nothing
        seen = self._heads.get(prompt.head_key)
        is_repeated = seen is not None and at - seen.at < FIVE_MINUTES
        return Reuse(head=tuning.REPEATED_PREFIX_REUSE if is_repeated else whole, whole=whole)

    def begin_write(self, request_id: int, write: Write) -> None:
        self._writes[request_id] = write

    def end_write(self, request_id: int) -> None:
        self._writes.pop(request_id, None)

    def note_accepted(self, prompt: Prompt, at: float, cached: list[Entry], *, is_bet: bool, was_read: bool) -> None:
        if is_bet:
            self._bets += 1
        if was_read and self._wins < self._bets:
            self._wins += 1
        # A request that was planned beside the one that wrote the head knows nothing of that entry.
        in_head = [entry for entry in cached if entry.block < 0] or self.cached_head(prompt)
        self._heads[prompt.head_key] = _SeenHead(at, in_head)
        self._heads.move_to_end(prompt.head_key)
        if len(self._heads) > _MOST_HEADS:
            self._heads.popitem(last=False)
