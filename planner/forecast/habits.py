"""What this user's own history predicts: how long pauses last, and how often pruned text is asked for again."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR

USER, TOOL, DELEGATE, NOTHING = "the user", "a tool", "a sub-agent or an answer", "nothing"
HORIZON = 6 * ONE_HOUR  # nothing is pinged, or held in memory, for longer
_EDGES = 240, 540, 840, 1200, 1800, 2700, 3600, 5400, 7200, 10800, 14400, HORIZON
_SPANS = list(pairwise(_EDGES))

# Before any history, a wait is log-logistic: its median in seconds, its shape, and the share that never ends.
_PRIOR_WAITS = {USER: (150, 0.8, 0.15), TOOL: (6, 1.1, 0.002), DELEGATE: (120, 1.3, 0.01)}
_PRIOR_RETURNS = 2  # the weight of that curve in each span, as a number of returns
# Pauses that outlast the 5-minute cache, in 40 requests of a main thread: seconds, and how many.
_PRIOR_REQUESTS, _PRIOR_PAUSES = 40, ((600, 1.0), (1800, 0.4), (7200, 0.4))
_MEMORY = 20_000  # requests; older history counts for half

REFETCH_TARGET, _REFETCH_PRIOR_REQUESTS = 0.006, 1000


def _prior_survival(waiting: str, seconds: float) -> float:
    median, shape, never = _PRIOR_WAITS[waiting]
    return never + (1 - never) / (1 + math.pow(seconds / median, shape))


_PRIOR_RATES = {
    waiting: [math.log(_prior_survival(waiting, a) / _prior_survival(waiting, b)) / (b - a) for a, b in _SPANS]
    for waiting in _PRIOR_WAITS
}


def _per_wait() -> dict[str, list[float]]:
    return {waiting: [0.0] * len(_SPANS) for waiting in _PRIOR_WAITS}


@dataclass
class Habits:
    """Per kind of wait and span of idle time: the seconds spent waiting there, and the returns that ended a wait."""

    waited: dict[str, list[float]] = field(default_factory=_per_wait)
    returns: dict[str, list[float]] = field(default_factory=_per_wait)
    pauses: list[float] = field(default_factory=lambda: [0.0] * len(_EDGES))  # of main threads, by length
    requests: float = 0
    refetches: float = 0

    def state(self) -> dict[str, Any]:
        tables = {name: {key: row[:] for key, row in getattr(self, name).items()} for name in ("waited", "returns")}
        return vars(self) | tables | {"pauses": self.pauses[:]}

    def note_wait(self, waiting: str, seconds: float, *, returned: bool) -> None:
        if seconds < _EDGES[0] or waiting == NOTHING:
            return
        for span, (start, end) in enumerate(_SPANS):
            self.waited[waiting][span] += max(0, min(seconds, end) - start)
            self.returns[waiting][span] += returned and start <= seconds < end

    def note_request(self, pause: float) -> None:
        self.requests += 1
        if pause > FIVE_MINUTES:
            self.pauses[bisect_right(_EDGES, pause) - 1] += 1
        if self.requests > _MEMORY:
            self.requests, self.refetches = self.requests / 2, self.refetches / 2
            for counts in self.pauses, *self.waited.values(), *self.returns.values():
                counts[:] = [count / 2 for count in counts]

    def _survival(self, waiting: str, start: float, end: float) -> float:
        hazard = 0.0
        for span, (low, high) in enumerate(_SPANS):
            overlap = min(end, high) - (max(start, low) if span else start)
            if overlap > 0:
                exposure = self.waited[waiting][span] + _PRIOR_RETURNS / _PRIOR_RATES[waiting][span]
                hazard += overlap * (self.returns[waiting][span] + _PRIOR_RETURNS) / exposure
        return math.exp(-hazard)

    def returns_per_ping(self, waiting: str, idle: float, period: float) -> float:
        """The best ratio of returns caught to pings sent, over runs of pings that start now."""
        best, pings, still_away = 0.0, 0.0, 1.0
        for step in range(8):
            pings += still_away
            still_away *= self._survival(waiting, idle + step * period, idle + (step + 1) * period)
            best = max(best, (1 - still_away) / pings)
        return best

    def _pauses_per_request(self) -> list[tuple[float, float]]:
        lengths = [(a + b) / 2 for a, b in _SPANS] + [2 * HORIZON]
        counts = [*_PRIOR_PAUSES, *zip(lengths, self.pauses, strict=True)]
        return [(seconds, count / (self.requests + _PRIOR_REQUESTS)) for seconds, count in counts if count]

    def short_tier_cost(self, read: float, rewrite: float, *, pings: bool) -> float:
        """What pauses add to a token's cost per request, for being cached for five minutes and not an hour."""
        return sum(
            share * (min(read * seconds / FIVE_MINUTES, rewrite) if pings else rewrite * (seconds < ONE_HOUR))
            for seconds, share in self._pauses_per_request()
        )

    def cold_starts_per_request(self) -> float:
        return sum(share for seconds, share in self._pauses_per_request() if seconds > ONE_HOUR)

    def refetch_pressure(self) -> float:
        """Above 1 when the model asks for pruned text more often than the target, which makes pruning shyer."""
        prior = _REFETCH_PRIOR_REQUESTS
        rate = (self.refetches + REFETCH_TARGET * prior) / (self.requests + prior)
        return max(0.1, (rate / REFETCH_TARGET) ** 4)
