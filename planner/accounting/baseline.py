"""The one baseline: the whole bill that plain Claude Code would have run up in a thread's place.

It follows the real thread's growth, as the API reports it, in a context of its own. That context keeps what CacheLane
removed, gets no pings, and compacts when plain Claude Code would. So a prune that only postpones a compaction claims
nothing. Where CacheLane did nothing to the cache, the real usage is believed over the model.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import Billed, Usage
from cachelane.planner import tuning
from cachelane.planner.forecast.context import Context, Terms


class Seen(NamedTuple):
    """A real request, and what CacheLane had to do with it."""

    billed: Billed
    at: float
    hidden: int = 0  # tokens that plain Claude Code would send and we do not; negative for what only we send
    in_head: int = 0  # the part of those that would be among the tools
    steered: bool = False  # our pings, TTL or edits decided what it read
    unmarked: bool = False  # the client asked for no caching
    resting: bool = False


def is_hit(usage: Usage, cached: int) -> bool:
    return usage.cache_read >= 0.9 * min(cached, usage.prompt) - 1024


@dataclass(slots=True)
class Baseline:
    context: Context = field(default_factory=Context)
    real: int = 0  # the size of the real thread's last prompt
    hidden: int = 0
    output: int = 0  # of the last reply
    dropped: int = 0  # by a compaction that was presumed, should the real window prove larger
    compacted: bool = False  # the real thread was, since its last request
    alone: bool = False  # and plain Claude Code would not have been

    def catch_up(self, terms: Terms, at: float) -> Bill:
        """Plain Claude Code's idle compaction. If the real thread is as large, the client shows whether it runs."""
        due = self.context.idle_compaction_at(terms)
        if due > at or (self.real >= tuning.IDLE_COMPACTION_TOKENS and not self.compacted):
            return NOTHING
        return self.context.compact(terms, due, self.output)

    def on_compaction(self, terms: Terms, usage: Usage, at: float, *, is_ours: bool, is_forced: bool) -> Bill:
        """One that the user asked for would have happened anyway. One that the size forced, only at the same size."""
        context, ahead = self.context, self.context.size - self.real
        self.compacted, self.alone = True, is_ours or (is_forced and abs(ahead) > 0.1 * self.real)
        if self.alone:
            return self.catch_up(terms, at)
        read = usage.cache_read + ahead if context.readable(terms, at) and is_hit(usage, self.real) else 0
        return terms._replace(ttl=FIVE_MINUTES).request(usage.prompt + ahead, read, usage.output)

    def on_side_request(self, terms: Terms, seen: Seen) -> Bill:
        """A fork of the conversation would have carried the plain context. Any other costs what it cost."""
        usage, context = seen.billed.usage, self.context
        if not self.real or usage.prompt < 0.9 * self.real:
            return Bill.of(terms.model, usage)
        size, warm = usage.prompt + context.size - self.real, context.readable(terms, seen.at)
        if warm or not is_hit(usage, self.real):
            context.expires = max(context.expires, seen.at + FIVE_MINUTES)
        read = size - usage.input - usage.written if is_hit(usage, self.real) and (warm or not seen.steered) else 0
        return self._like(terms._replace(ttl=FIVE_MINUTES), usage, size, read)

    def widen(self) -> None:
        """The real thread has outgrown the window that was presumed, so plain Claude Code had not compacted either."""
        self.context.size += self.dropped
        self.context.cached += self.dropped
        self.dropped = 0

    def expected(self, terms: Terms, size: int, at: float) -> Bill:
        """Roughly what plain Claude Code pays for the request that is about to go out at this size."""
        return terms.request(size + self.context.size - self.real, self.context.readable(terms, at))

    def on_request(self, terms: Terms, seen: Seen, compacts_at: int) -> Bill:
        context, usage, real = self.context, seen.billed.usage, seen.billed.context
        bill, steered = self.catch_up(terms, seen.at), seen.steered or self.alone
        growth, hit = real + seen.hidden - self.real - self.hidden, self.real > 0 and is_hit(usage, self.real)
        if self.alone:  # what the user added cannot be told from the summary, and the rereads to come are our doing
            growth, bill = self.output - tuning.REREAD_TOKENS, bill - terms.rereads(real)
        elif self.compacted or real < 0.6 * self.real + min(0, self.hidden - seen.hidden):  # both start afresh
            growth, steered = real + seen.hidden - context.size, False
        if context.size + growth > compacts_at and context.size > self.real - 1 and real <= compacts_at:
            before = context.size + growth
            bill += context.compact(terms, seen.at, max(0, growth))
            self.dropped, growth = before - context.size, 0
        size = max(context.opening // 2, context.size + growth)
        differs = context.cached < context.size or self.alone  # it has compacted, or we have
        read = context.send(terms, size, seen.at)
        head = seen.in_head * bool(usage.cache_read)
        if not (steered or differs):  # then it would have fared as the real request did
            fresh = usage.input + usage.written + (seen.hidden - self.hidden if hit else size - real - head)
            read = size + usage.prompt - real - fresh
        elif not read and not hit:  # the start of a prompt can be warm from another session
            read = (min(usage.cache_read, tuning.HEAD) + head) * (not self.alone)
        else:
            read += usage.prompt - real
        self.real, self.hidden, self.output = real, seen.hidden, usage.output
        self.compacted, self.alone, context.resting = False, False, seen.resting
        if seen.unmarked:
            return bill + Bill.of(terms.model, usage.like(input=size, output=usage.output))
        if size == real and read == usage.cache_read and not steered:
            return bill + Bill.of(terms.model, usage)
        return bill + self._like(terms, usage, size + usage.prompt - real, read)

    @staticmethod
    def _like(terms: Terms, usage: Usage, size: int, read: int) -> Bill:
        read = max(0, min(read, size - usage.input))
        written = max(0, size - read - usage.input)
        tier = usage.like(
            read=read, written=written, long=terms.ttl == ONE_HOUR, input=usage.input, output=usage.output
        )
        return Bill.of(terms.model, tier._replace(searches=usage.searches))
