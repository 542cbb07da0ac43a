"""What the moves are told when they are asked for their options."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cachelane.core.bill import NOTHING, Bill, Tariff
from cachelane.planner import tuning
from cachelane.planner.choose import Option
from cachelane.planner.draft import Draft
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.state import Plan
from cachelane.planner.unmarked import NO_REUSE, Reuse


class PendingRequest(NamedTuple):
    """A request that is about to go out, as `plan` has it so far."""

    draft: Draft
    plan: Plan
    outlook: Outlook
    tariff: Tariff
    room: float  # the tokens that may be hidden from the client's count, before its history outgrows the model
    reuse: Reuse = NO_REUSE  # for a client that marks nothing


RequestMove = Callable[[PendingRequest], Iterable[Option[Plan]]]
LAPSE = "lapse"
PING = "ping"
COMPACT = "compact"


class Expiry(NamedTuple):
    """A cache that is about to expire. Each option's `later` is what the thread's return is expected to cost."""

    outlook: Outlook
    waiting: str
    idle: float  # seconds since the last request
    left: float  # seconds until the cache expires
    ping: Bill = NOTHING
    period: float = 0  # between pings
    lasting: int = 0  # tokens that are cached for longer than the rest
    lasting_until: float = 0  # in idle seconds
    prunable: int = 0  # tokens that a cold return would not write again
    after_pruning: Bill = NOTHING  # what leaving those out changes later
    pruned_warm_return: Bill | None = None  # if a prune pays even then

    def away(self, until: float) -> float:
        """The chance that the thread has not returned by this many idle seconds."""
        return self.outlook.habits.survival(self.waiting, self.idle, until)

    def after(self, seconds: float) -> Expiry:
        return self._replace(idle=self.idle + seconds)

    @property
    def warm_return(self) -> Bill:
        return self.pruned_warm_return or self.outlook.terms.request(self.outlook.size, read=self.outlook.size)

    def lapsing(self) -> Option[str]:
        terms = self.outlook.terms
        size = self.outlook.size - self.prunable
        # The chances that the thread is still away when the cache expires, when its lasting part does, and for good.
        cold = self.away(self.idle + self.left)
        colder = min(cold, self.away(min(self.lasting_until, tuning.HORIZON))) if self.lasting else cold
        gone = self.away(math.inf)
        partly_cold_return = terms.request(size, read=self.lasting, times=cold - colder)
        cold_return = terms.request(size, read=0, times=colder - gone)
        returns = partly_cold_return + cold_return + self.after_pruning * (cold - gone) + self.warm_return * (1 - cold)
        return Option(LAPSE, later=returns)
