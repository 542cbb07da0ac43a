"""One thread of Claude Code, reduced to sizes and times: what it sends, what it reads, and when it compacts.

The baseline follows one of these beside each real thread, and the simulator plays its client with them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cachelane.core.bill import Bill
from cachelane.core.models import Model
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import Usage
from cachelane.planner import tuning


class Terms(NamedTuple):
    """What a request is billed under: its model, its speed and place, and its TTL."""

    model: Model
    speed_and_place: Usage
    ttl: int

    def usage(self, size: float, read: float, output: int = 0) -> Usage:
        read = max(0, min(read, size))
        return self.speed_and_place.like(
            read=read, written=max(0, size - read), long=self.ttl == ONE_HOUR, output=output
        )

    def request(self, size: float, read: float, output: int = 0, times: float = 1) -> Bill:
        return Bill.of(self.model, self.usage(size, read, output), times)

    def summary(self, size: float, read: float) -> Bill:
        """A compaction's own request, which always carries 5-minute markers."""
        return self._replace(ttl=FIVE_MINUTES).request(size, read=read, output=tuning.SUMMARY_OUTPUT)

    def rereads(self, size: float) -> Bill:
        """The round trips after a compaction. What they bring back is billed with the context."""
        return self.request(size, read=size, output=tuning.REREAD_OUTPUT, times=tuning.REREADS)


@dataclass(slots=True)
class Context:
    size: int = 0  # of the last prompt, or of what a compaction left
    opening: int = 0  # what every new context starts with
    cached: int = 0
    expires: float = 0
    at: float = 0  # of the last request
    model: str = ""
    resting: bool = False  # the last reply ended a turn

    @property
    def after_compaction(self) -> int:
        return self.opening + tuning.SUMMARY_CONTEXT + tuning.REREAD_TOKENS

    def readable(self, terms: Terms, at: float) -> int:
        return self.cached if at <= self.expires and terms.model.name == self.model else 0

    def send(self, terms: Terms, size: int, at: float) -> int:
        """Returns how much of the prompt is read."""
        read = min(size, self.readable(terms, at))
        self.opening = self.opening or min(size, tuning.LARGEST_OPENING)
        self.size = self.cached = size
        self.expires = at + terms.ttl
        self.at = at
        self.model = terms.model.name
        return read

    def compact(self, terms: Terms, at: float, pending: int = 0) -> Bill:
        """`pending` tokens have come since the last request, and go into the summary."""
        bill = terms.summary(self.size + pending, read=self.readable(terms, at)) + terms.rereads(self.after_compaction)
        self.size = self.after_compaction
        self.cached = min(self.opening, tuning.HEAD)
        self.expires = max(self.expires, at + FIVE_MINUTES)
        self.model = terms.model.name
        return bill

    def idle_compaction_at(self, terms: Terms) -> float:
        is_due = self.resting and terms.ttl == ONE_HOUR and self.size >= tuning.IDLE_COMPACTION_TOKENS
        return self.at + tuning.IDLE_COMPACTION_SECONDS if is_due else float("inf")
