"""What an upstream has shown about each mechanism. One set per upstream, model and kind of login.

One rule serves them all. Only evidence about the mechanism counts. Clear evidence stands it down at once, and doubtful
evidence after a few strikes in a row. Every stand-down expires, and lasts twice as long if the next try fails too.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cachelane.planner import tuning

MARKERS = "markers"
PROMOTION = "promotion"
KEEPALIVE = "keepalive"
CONTEXT_EDITING = "context editing"
REWRITING = "rewriting"
COMPACTION = "compaction"
PRUNING = "pruning"
PROBE = "probing"


@dataclass(slots=True)
class Rest:
    reason: str
    until: float
    times: int = 1  # in a row


@dataclass(slots=True)
class Lessons:
    rests: dict[str, Rest] = field(default_factory=dict)  # kept past their end, until the mechanism works again
    strikes: dict[str, int] = field(default_factory=dict)
    proven: list[str] = field(default_factory=list)

    def allows(self, mechanism: str, now: float) -> bool:
        return mechanism not in self.rests or self.rests[mechanism].until <= now

    def stand_down(self, mechanism: str, reason: str, now: float) -> None:
        if not self.allows(mechanism, now):  # a reply that was already on its way
            return
        times = self.rests[mechanism].times + 1 if mechanism in self.rests else 1
        seconds = min(tuning.FIRST_REST * 2 ** min(times - 1, 30), tuning.LONGEST_REST)
        self.rests[mechanism] = Rest(reason, now + seconds, times)
        self.strikes.pop(mechanism, None)
        self.proven = [name for name in self.proven if name != mechanism]

    def strike(self, mechanism: str, reason: str, now: float) -> None:
        """One is enough against a mechanism that is on its second chance."""
        self.strikes[mechanism] = self.strikes.get(mechanism, 0) + 1
        if self.strikes[mechanism] >= tuning.STRIKES or mechanism in self.rests:
            self.stand_down(mechanism, reason, now)

    def worked(self, mechanism: str, now: float) -> None:
        self.strikes.pop(mechanism, None)
        if self.allows(mechanism, now):
            self.rests.pop(mechanism, None)
            if mechanism not in self.proven:
                self.proven.append(mechanism)

    def missed(self, mechanism: str, now: float) -> None:
        """The cache was not read as predicted. Where a miss is a whole rewrite, an unproven mechanism gets one try."""
        reason = "the cache was not read as predicted"
        if mechanism in (KEEPALIVE, CONTEXT_EDITING, COMPACTION) and mechanism not in self.proven:
            self.stand_down(mechanism, reason, now)
        else:
            self.strike(mechanism, reason, now)

    def forget(self) -> None:
        self.rests = {}
        self.strikes = {}
