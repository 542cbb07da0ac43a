"""What this user's own history predicts: how long pauses last, which tools get called, and how often text is missed."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise

from cachelane.core.prompt import FIVE_MINUTES
from cachelane.planner import tuning
from cachelane.planner.tuning import HORIZON

# What a paused thread waits for.
USER = "the user"
TOOL = "a tool"
DELEGATE = "a sub-agent or an answer"
NOBODY = "nothing"
# Seconds. The stored counts are laid out by these spans, so they cannot be tuned alone.
_EDGES = 240, 540, 840, 1200, 1800, 2700, 3600, 5400, 7200, 10800, 14400, HORIZON
_SPANS = list(pairwise(_EDGES))
_PRIOR_WAITS = {USER: tuning.WAIT_FOR_USER, TOOL: tuning.WAIT_FOR_TOOL, DELEGATE: tuning.WAIT_FOR_DELEGATE}


def _prior_survival(waiting: str, seconds: float) -> float:
    median, shape, never = _PRIOR_WAITS[waiting]
    return never + (1 - never) / (1 + math.pow(seconds / median, shape))


_PRIOR_RATES = {
    waiting: [math.log(_prior_survival(waiting, a) / _prior_survival(waiting, b)) / (b - a) for a, b in _SPANS]
    for waiting in _PRIOR_WAITS
}


def _per_wait() -> dict[str, list[float]]:
    return {waiting: [0.0] * len(_SPANS) for waiting in _PRIOR_WAITS}


@dataclass(slots=True)
class Habits:
    """Per kind of wait and span of idle time: the seconds spent waiting there, and the returns that ended a wait."""

    waited: dict[str, list[float]] = field(default_factory=_per_wait)
    returns: dict[str, list[float]] = field(default_factory=_per_wait)
    pauses: list[float] = field(default_factory=lambda: [0.0] * len(_EDGES))  # of main threads, by length
    requests: float = 0
    refetches: float = 0
    late_waits: float = 0  # that passed the horizon
    late_returns: float = 0
    sessions: float = 0
    callers: dict[str, float] = field(default_factory=dict)  # the rare tools called lately, each with a weight

    def __post_init__(self) -> None:
        rows = [table.get(waiting, []) for table in (self.waited, self.returns) for waiting in _PRIOR_WAITS]
        counts = [self.requests, self.refetches, self.late_waits, self.late_returns, self.sessions, *self.pauses]
        counts += [count for row in (*rows, self.callers.values()) for count in row]
        if {len(row) for row in rows} != {len(_SPANS)} or len(self.pauses) != len(_EDGES) or min(counts) < 0:
            raise ValueError("the counts do not fit")

    def note_wait(self, waiting: str, seconds: float, *, returned: bool) -> None:
        if seconds < _EDGES[0] or waiting == NOBODY:
            return
        for span, (start, end) in enumerate(_SPANS):
            self.waited[waiting][span] += max(0, min(seconds, end) - start)
            if returned and start <= seconds < end:
                self.returns[waiting][span] += 1
        if seconds >= HORIZON and waiting == USER:
            self.late_waits += 1

    def note_request(self, pause: float) -> None:
        self.requests += 1
        if pause >= HORIZON:
            self.late_returns += 1
        if pause > FIVE_MINUTES:
            self.pauses[bisect_right(_EDGES, pause) - 1] += 1
        if self.requests > tuning.MEMORY:
            for name in "requests", "refetches", "late_waits", "late_returns", "sessions":
                setattr(self, name, getattr(self, name) / 2)
            self.callers = {tool: weight / 2 for tool, weight in self.callers.items() if weight >= 1}
            for counts in self.pauses, *self.waited.values(), *self.returns.values():
                counts[:] = [count / 2 for count in counts]

    def survival(self, waiting: str, start: float, end: float) -> float:
        """The chance that a wait which has lasted `start` seconds outlasts `end`, which may be infinite."""
        hazard = 0.0
        prior = tuning.PRIOR_RETURNS
        for span, (low, high) in enumerate(_SPANS):
            overlap = min(end, high) - (max(start, low) if span else start)
            if overlap > 0:
                exposure = self.waited[waiting][span] + prior / _PRIOR_RATES[waiting][span]
                hazard += overlap * (self.returns[waiting][span] + prior) / exposure
        if end < math.inf:
            return math.exp(-hazard)
        weight = tuning.PRIOR_LATE_WAITS
        late_returns = min(self.late_returns, self.late_waits) + tuning.LATE_RETURNS * weight
        return math.exp(-hazard) * max(0, 1 - late_returns / (self.late_waits + weight))

    def pauses_per_request(self) -> list[tuple[float, float]]:
        """Each length of pause in seconds, and how often it comes."""
        lengths = [(a + b) / 2 for a, b in _SPANS] + [2 * HORIZON]
        counts = [*tuning.PRIOR_PAUSES, *zip(lengths, self.pauses, strict=True)]
        return [(seconds, count / (self.requests + tuning.PRIOR_REQUESTS)) for seconds, count in counts if count]

    def chance_of_a_rare_call(self) -> float:
        """That a session calls a rare tool which no earlier one did."""
        return tuning.RARE_TOOL_SHARE * tuning.PRIOR_SESSIONS / (self.sessions + tuning.PRIOR_SESSIONS)

    def refetch_pressure(self) -> float:
        """Above 1 when the model asks for lost text more often than the target, which makes removing any shyer."""
        prior = tuning.PRIOR_REFETCH_REQUESTS
        target = tuning.REFETCH_TARGET
        rate = (self.refetches + target * prior) / (self.requests + prior)
        return math.pow(max(1.0, rate / target), tuning.SHYNESS)
