"""What a thread remembers of the prunes of its history, and expects of the next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cachelane.planner import tuning


class PruneEffect(NamedTuple):
    """What a prune does to a context, as found in its rows or as estimated."""

    left: int  # tokens
    refetches: float  # expected
    returning: int = 0  # the tokens that those bring back


@dataclass(slots=True)
class Pending:
    """A prune that no reply has shown yet."""

    size: int  # that the next request would have had
    kept_tokens: int
    calls: int
    returning: int


@dataclass(slots=True)
class Pruning:
    opening: int = tuning.TYPICAL_OPENING  # tokens that no row shows and no prune takes
    is_fresh: bool = False  # the next request is the conversation's first, so it shows the opening
    seen_size: int = 0  # when the rows were last seen
    seen_left: int = 0  # what a prune would have left of that
    seen_refetches: float = 0
    seen_returning: int = 0
    seen_at_request: int = -1
    is_being_weighed: bool = False  # the rows were asked for, to see whether a prune in mid-turn pays
    prompts_fit: bool = False  # all of them, after a summary
    last_request: int | None = None  # before the last prune
    pending: Pending | None = None
    removed: int = 0  # tokens, which plain Claude Code would still send

    def still_cached(self, *, is_proxied: bool) -> int:
        """After a prune of a warm history: the tools and the system prompt, and by the proxy's marker, the opening."""
        return self.opening if is_proxied else min(self.opening, tuning.HEAD)

    def estimate(self, size: int) -> PruneEffect:
        """Of a prune now, without asking for the rows."""
        if not self.seen_size or size < self.seen_size:
            left = self.opening + tuning.TYPICAL_KEPT + tuning.UNPRUNABLE_SHARE * (size - self.opening)
            return PruneEffect(int(min(size, left)), refetches=tuning.TYPICAL_REFETCHES)
        left = self.seen_left + tuning.UNPRUNABLE_SHARE * (size - self.seen_size)
        refetches = self.seen_refetches or tuning.TYPICAL_REFETCHES
        return PruneEffect(int(left), refetches=refetches, returning=self.seen_returning)

    def note_look(self, size: int, effect: PruneEffect, requests: int) -> None:
        self.seen_size = size
        self.seen_left = effect.left
        self.seen_refetches = effect.refetches
        self.seen_returning = effect.returning
        self.seen_at_request = requests

    def begin(self, size: int, effect: PruneEffect, kept_tokens: int, calls: int, requests: int) -> None:
        self.pending = Pending(size=size, kept_tokens=kept_tokens, calls=calls, returning=effect.returning)
        self.last_request = requests

    def settle(self, size: int) -> int:
        """Takes in the size of the next request. Returns the calls that went, if it shows a prune."""
        pending = self.pending
        self.pending = None
        if self.is_fresh:
            self.opening = size
            self.is_fresh = False
        if not pending or size > pending.size - tuning.SMALLEST_PRUNE / 2:  # the answer never reached the client
            return 0
        # A file that is read again cannot be told from other work, so what is expected back is never claimed.
        self.removed += pending.size - size - pending.returning
        self.opening = max(0, size - pending.kept_tokens)
        self.seen_size = size
        self.seen_left = size
        self.seen_refetches = 0
        self.seen_returning = 0
        return pending.calls
