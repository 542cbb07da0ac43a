"""What an upstream has shown that it does not do. One set per upstream, model and kind of login."""

from __future__ import annotations

from dataclasses import dataclass, field

MARKERS = "markers"
PROMOTION = "promotion"
KEEPALIVE = "keepalive"
PARTIAL_PINGS = "partial pings"
CONTEXT_EDITING = "context editing"
REWRITING = "rewriting"
WARM_PRUNING = "warm pruning"

# The API may drop any entry early, so one miss proves nothing.
MISSES_TO_STAND_DOWN = 3


@dataclass
class Lessons:
    stood_down: dict[str, str] = field(default_factory=dict)  # mechanism to reason
    misses: dict[str, int] = field(default_factory=dict)  # in a row
    editing_has_worked: bool = False  # a request with a changed `keep` has read the cache

    def allows(self, mechanism: str) -> bool:
        return mechanism not in self.stood_down

    def stand_down(self, mechanism: str, reason: str) -> None:
        self.stood_down[mechanism] = reason
        self.misses.pop(mechanism, None)

    def note(self, mechanism: str, *, missed: bool) -> None:
        if not missed:
            self.misses.pop(mechanism, None)
            return
        self.misses[mechanism] = self.misses.get(mechanism, 0) + 1
        if mechanism == CONTEXT_EDITING and not self.editing_has_worked:  # undocumented, and each miss is a full write
            self.stand_down(mechanism, "the first request with a changed `keep` did not read the cache")
        elif self.misses[mechanism] >= MISSES_TO_STAND_DOWN:
            self.stand_down(mechanism, f"{MISSES_TO_STAND_DOWN} requests in a row did not read the cache as predicted")
