"""What the rest of a thread is expected to cost, as Bills. Every move prices its options with this."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cachelane.core.bill import Bill, reads_per_rewrite
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.planner import tuning
from cachelane.planner.forecast.context import Terms
from cachelane.planner.forecast.habits import Habits


@dataclass(slots=True)
class Outlook:
    terms: Terms
    habits: Habits
    size: int  # of the context
    opening: int
    requests: int  # so far
    compacts_at: int
    sub_agent: bool = False
    pinged: bool = False  # whether its pauses are bridged

    @property
    def remaining(self) -> float:
        """The mean number of requests to come. Their number is taken to be exponential."""
        share = tuning.SUB_AGENT_SHARE if self.sub_agent else 1
        return (tuning.REMAINING_BASE + tuning.REMAINING_PER_REQUEST * self.requests) * share

    @property
    def after_compaction(self) -> int:
        return self.opening + tuning.SUMMARY_CONTEXT + tuning.REREAD_TOKENS

    def requests_within(self, tokens: float) -> float:
        """The requests expected before the context has grown by this much."""
        return -self.remaining * math.expm1(-max(0, tokens) / tuning.GROWTH / self.remaining)

    @property
    def until_compaction(self) -> float:
        return self.requests_within(self.compacts_at - self.size)

    @property
    def gained_by_pruning(self) -> float:
        """The requests that a pruned token is spared, less those it costs by putting off the next compaction."""
        cycle = self.compacts_at - self.after_compaction
        sooner = self.until_compaction
        return sooner - (1 - sooner / self.remaining) * (cycle / tuning.GROWTH - self.requests_within(cycle))

    def pauses(self, size: float, ttl: int) -> Bill:
        """What pauses add to each request of a context that is cached for this long."""
        terms = self.terms._replace(ttl=ttl)
        most_pings = reads_per_rewrite(terms.model, terms.usage(size, size))
        reads = 0.0
        rewrites = 0.0
        for seconds, share in () if self.sub_agent else self.habits.pauses_per_request():
            if self.pinged and seconds // ttl < most_pings and seconds < tuning.HORIZON:
                reads += share * (seconds // ttl)
            elif seconds > ttl:
                rewrites += share
        return terms.request(size, read=size, times=reads - rewrites) + terms.request(size, read=0, times=rewrites)

    def carrying(self, size: float, requests: float) -> Bill:
        """A context of this size through so many requests, with the pauses between them."""
        return (self.terms.request(size, read=size) + self.pauses(size, self.terms.ttl)) * requests

    def short_tier(self, size: float) -> Bill:
        """What these tokens will cost for being cached five minutes and not an hour."""
        return (self.pauses(size, FIVE_MINUTES) - self.pauses(size, ONE_HOUR)) * self.until_compaction

    def nuisance(self, refetches: float) -> Bill:
        """A price on the user's time and the model's attention, for round trips after lost text."""
        reads = refetches * tuning.REREAD_AVERSION * self.habits.refetch_pressure()
        return self.terms.request(self.size, read=self.size, times=reads / max(1, self.size))
