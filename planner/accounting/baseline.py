"""The one baseline: the whole bill that plain Claude Code would have run up in a thread's place.

It follows the real thread's growth, as the API reports it, in a context of its own. That context keeps what CacheLane
removed, gets no pings, and compacts when plain Claude Code would. So a prune that only postpones a compaction claims
nothing. Where CacheLane did nothing to the cache, the real usage is believed over the model.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cachelane.core.bill import NOTHING, Bill
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import Usage
from cachelane.planner import tuning
from cachelane.planner.accounting.observed import Observed
from cachelane.planner.forecast.context import Context, Terms


def is_hit(usage: Usage, cached: int) -> bool:
    return usage.cache_read >= tuning.SAME_CONVERSATION * min(cached, usage.prompt) - tuning.SIZE_SLACK


def _resized(terms: Terms, usage: Usage, size: int, read: int) -> Bill:
    """The real request, with a prompt of another size of which another part is read."""
    read = max(0, min(read, size - usage.input))
    written = max(0, size - read - usage.input)
    resized = usage.like(read=read, written=written, long=terms.ttl == ONE_HOUR, input=usage.input, output=usage.output)
    return Bill.of(terms.model, resized._replace(searches=usage.searches))


@dataclass(slots=True)
class Baseline:
    context: Context = field(default_factory=Context)
    real: int = 0  # the size of the real thread's last prompt
    hidden: int = 0
    output: int = 0  # of the last reply
    dropped: int = 0  # by a compaction that was presumed, should the real window prove larger
    compacted: bool = False  # the real thread was, since its last request
    compacted_alone: bool = False  # and plain Claude Code would not have been
    compacts_when_idle: bool = False  # the client was seen to try

    @property
    def lead(self) -> int:
        """The tokens by which plain Claude Code's context is larger than the real one."""
        return self.context.size - self.real

    def _idle_compaction(self, terms: Terms, at: float) -> Bill:
        """Plain Claude Code's own. If the real thread is as large, the client shows whether it runs."""
        due = self.context.idle_compaction_at(terms)
        would_have_shown = self.real >= tuning.IDLE_COMPACTION_TOKENS and not self.compacted
        if due > at or (would_have_shown and not self.compacts_when_idle):
            return NOTHING
        return self.context.compact(terms, due, self.output)

    def on_compaction(self, observed: Observed) -> Bill:
        """One that the user asked for would have happened anyway. One that the size forced, only at the same size."""
        terms = observed.plain_terms
        usage = observed.billed.usage
        sizes_differ = abs(self.lead) > (1 - tuning.SAME_CONVERSATION) * self.real
        self.compacted = True
        self.compacted_alone = observed.is_ordered or (observed.is_forced and sizes_differ)
        if self.compacted_alone:
            return self._idle_compaction(terms, observed.at)
        is_warm = self.context.readable(terms, observed.at) and is_hit(usage, self.real)
        read = usage.cache_read + self.lead if is_warm else 0
        return terms._replace(ttl=FIVE_MINUTES).request(usage.prompt + self.lead, read=read, output=usage.output)

    def start_afresh(self) -> None:
        """From the next request on, nothing that was saved before counts as still being saved."""
        self.compacted = True

    def on_failed_compaction(self) -> None:
        self.compacted = False
        self.compacted_alone = False

    def on_side_request(self, observed: Observed) -> Bill:
        """A fork of the conversation would have carried the plain context. Any other costs what it cost."""
        terms = observed.plain_terms
        usage = observed.billed.usage
        if not self.real or usage.prompt < tuning.SAME_CONVERSATION * self.real:
            return Bill.of(terms.model, usage)
        size = usage.prompt + self.lead
        is_warm = self.context.readable(terms, observed.at) > 0
        did_hit = is_hit(usage, self.real)
        if is_warm or not did_hit:
            self.context.expires = max(self.context.expires, observed.at + FIVE_MINUTES)
        would_hit = did_hit and (is_warm or not observed.previous.was_pinged)
        read = size - usage.input - usage.written if would_hit else 0
        return _resized(terms._replace(ttl=FIVE_MINUTES), usage, size=size, read=read)

    def widen(self) -> None:
        """The real thread has outgrown the window that was presumed, so plain Claude Code had not compacted either."""
        self.context.size += self.dropped
        self.context.cached += self.dropped
        self.dropped = 0

    def expected(self, terms: Terms, size: int, at: float) -> Bill:
        """Roughly what plain Claude Code pays for the request that is about to go out at this size."""
        return terms.request(size + self.lead, read=self.context.readable(terms, at))

    def _starts_afresh(self, observed: Observed) -> bool:
        """Whether plain Claude Code's context was cut back just as the real one was."""
        newly_hidden = max(0, observed.hidden - self.hidden)
        has_shrunk = observed.billed.context < tuning.FRESH_START * self.real - newly_hidden
        return not self.compacted_alone and (self.compacted or has_shrunk)

    def _growth(self, observed: Observed) -> int:
        whole = observed.billed.context + observed.hidden
        if self.compacted_alone:  # what the user added cannot be told from the summary, and the rereads are our doing
            return self.output - tuning.REREAD_TOKENS
        if self._starts_afresh(observed):
            return whole - self.context.size
        return whole - self.real - self.hidden

    def _read(self, observed: Observed, size: int, modelled: int, *, fares_alike: bool) -> int:
        """The tokens that plain Claude Code would have read of a prompt of this size."""
        usage = observed.billed.usage
        did_hit = self.real > 0 and is_hit(usage, self.real)
        tools = observed.hidden_tools if usage.cache_read else 0
        repeated = usage.prompt - observed.billed.context  # by a loop of server tools
        if fares_alike:
            unread = observed.hidden - self.hidden if did_hit else size - observed.billed.context - tools
            return size + repeated - usage.input - usage.written - unread
        if modelled or did_hit:
            return modelled + repeated
        if self.compacted_alone:
            return 0
        return min(usage.cache_read, tuning.HEAD) + tools  # the start of a prompt can be warm from another session

    def on_request(self, observed: Observed, compacts_at: int, *, is_steered: bool) -> Bill:
        context = self.context
        terms = observed.plain_terms
        usage = observed.billed.usage
        real = observed.billed.context
        bill = self._idle_compaction(terms, observed.at)
        growth = self._growth(observed)
        is_steered = self.compacted_alone or (is_steered and not self._starts_afresh(observed))
        if self.compacted_alone:
            bill -= terms.rereads(real)
        if context.size + growth > compacts_at >= real and self.lead >= 0:
            full_size = context.size + growth
            bill += context.compact(terms, observed.at, max(0, growth))
            self.dropped = full_size - context.size
            growth = 0
        size = max(context.opening // 2, context.size + growth)
        has_compacted = context.cached < context.size
        modelled = context.send(terms, size, observed.at)
        read = self._read(observed, size, modelled, fares_alike=not is_steered and not has_compacted)
        self._move_on(observed)
        if not observed.plain.ttl:
            return bill + Bill.of(terms.model, usage.like(input=size, output=usage.output))
        if size == real and read == usage.cache_read and not is_steered:
            return bill + Bill.of(terms.model, usage)
        return bill + _resized(terms, usage, size=size + usage.prompt - real, read=read)

    def _move_on(self, observed: Observed) -> None:
        self.real = observed.billed.context
        self.hidden = observed.hidden
        self.output = observed.billed.usage.output
        self.compacted = False
        self.compacted_alone = False
        self.context.resting = observed.is_resting
