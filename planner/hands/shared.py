"""What is done with a reply, whichever hand saw it: it is billed beside the baseline, and the thread moves on."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

from cachelane.core import EXPAND_TOOLS, OWN_TOOL_PREFIXES
from cachelane.core.bill import NOTHING, Bill
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.turn import Turn
from cachelane.core.usage import Billed, Usage
from cachelane.planner import events
from cachelane.planner.accounting import lessons
from cachelane.planner.accounting.baseline import Seen, is_hit
from cachelane.planner.events import Order, Record
from cachelane.planner.forecast.context import Terms
from cachelane.planner.forecast.habits import DELEGATE, NOBODY, TOOL, USER
from cachelane.planner.moves.defer import RARE_TOOLS
from cachelane.planner.state import MAIN, Knowledge, SessionState, Thread
from cachelane.planner.view import View

_SLOW_TOOLS = frozenset({"Agent", "Task", "TaskOutput", "Workflow", "AskUserQuestion", "ExitPlanMode"})
_MOST_THREADS = 500
_ADVICE_UNITS = 50_000  # what the 1-hour setting must have been worth before it is mentioned


class Books:
    def __init__(self, identity: str, knowledge: Knowledge, state: SessionState) -> None:
        self.identity, self.knowledge, self.state, self.client = identity, knowledge, state, state.client
        self.view = View(knowledge, state, {})
        self.proxied: deque[tuple[int, int, int]] = deque(maxlen=256)  # replies that the proxy has entered

    def thread(self, agent: str) -> Thread:
        threads = self.state.threads
        if agent not in threads and len(threads) >= _MOST_THREADS:
            oldest = min((name for name in threads if name != MAIN), key=lambda name: threads[name].at)
            del threads[oldest]
            self.view.relayed.pop(oldest, None)
        return threads.get(agent) or threads.setdefault(agent, Thread())

    def record(self, agent: str, at: float, source: str, kind: str = "turn") -> Turn:
        known = self.state.threads.get(agent)
        turn = Turn(at, self.identity, agent, kind, source=source, subscription=self.client.subscription)
        turn.agent_type = known.agent_type if known else ""
        return turn

    def enter(self, record: Turn, terms: Terms, billed: Billed, plain: Bill) -> list[Order]:
        self.state.account.add(Bill.of(terms.model, billed.usage), plain, record.at)
        record.priced(terms.model, billed.usage, plain)
        return [Record(turn) for turn in record.with_extras(billed, self.knowledge.models)]

    def began(self, agent: str, thread: Thread, at: float, ttl: int, *, foreign: bool = False) -> None:
        """A request of the thread itself has reached the cache."""
        habits, pause = self.knowledge.habits, max(0, at - thread.at) if thread.requests else 0
        if not foreign:
            habits.note_wait(thread.waiting, pause, returned=True)
            if agent == MAIN:
                habits.note_request(pause)
                habits.sessions += not thread.requests
        if agent == MAIN and thread.waiting == DELEGATE:  # its sub-agents have reported, or were stopped
            for other in self.state.threads.values():
                other.waiting, other.settled = NOBODY, True
        thread.requests, thread.at, thread.ttl, thread.warm_until = thread.requests + 1, at, ttl, at + ttl
        thread.waiting, thread.pings, thread.settled, thread.compacted = TOOL, 0, False, False
        if agent == MAIN:
            self.client.prompted = self.client.known_cold = False

    def turn(self, record: Turn, thread: Thread, terms: Terms, seen: Seen, calls: Collection[str]) -> list[Order]:
        """`terms` are plain Claude Code's. `calls` are the tools that the reply asks for."""
        usage, size, baseline, client = seen.billed.usage, seen.billed.context, thread.baseline, self.client
        before = self.view.compacts_at(terms.model)
        client.largest = max(client.largest, size)
        if (compacts_at := self.view.compacts_at(terms.model)) > before:
            baseline.widen()
        record.ttl_advice = int(self._weigh_long_tier(thread, terms, seen))
        is_fetch = bool(calls) and all(name.startswith(OWN_TOOL_PREFIXES) for name in calls)
        plain = NOTHING if is_fetch else baseline.on_request(terms, seen, compacts_at)
        record.expands = sum(name in EXPAND_TOOLS for name in calls)
        if record.agent == MAIN:
            self.knowledge.habits.refetches += bool(record.expands)
            for tool in (RARE_TOOLS.keys() & calls) - set(client.called):
                client.called.append(tool)
                self.knowledge.habits.callers[tool] = self.knowledge.habits.callers.get(tool, 0) + 1
        if thread.at <= seen.at:  # and no later request has begun
            thread.form, thread.cached, thread.size, thread.fetching = terms.form, size, size + usage.output, is_fetch
            waiting = DELEGATE if _SLOW_TOOLS.intersection(calls) else TOOL
            thread.waiting = waiting if not seen.resting else USER if record.agent == MAIN else NOBODY
            thread.settled |= thread.waiting == NOBODY or not usage.cache_read + usage.written
            record.warm_until = thread.warm_until if thread.ttl else 0
        return self.enter(record, terms, seen.billed, plain)

    @staticmethod
    def _weigh_long_tier(thread: Thread, terms: Terms, seen: Seen) -> bool:
        """Whether this is the request at which the 1-hour setting proves worth mentioning."""
        if thread.long_tier_gain is None or terms.ttl == ONE_HOUR:
            return False
        pause, size = seen.at - thread.baseline.context.at, seen.billed.context
        kept = min(size, thread.baseline.real) * (pause < ONE_HOUR)
        short, long = (
            terms.request(size, kept * (pause <= FIVE_MINUTES)),
            terms._replace(ttl=ONE_HOUR).request(size, kept),
        )
        gain = thread.long_tier_gain + short.units() - long.units()
        thread.long_tier_gain = None if gain > _ADVICE_UNITS else gain
        return gain > _ADVICE_UNITS

    def compaction(self, record: Turn, thread: Thread, terms: Terms, seen: Seen) -> list[Order]:
        client, usage = self.client, seen.billed.usage
        at_pause = record.agent == MAIN and seen.at <= client.compacting_until
        is_ours, is_forced = at_pause or bool(client.chosen_window), self.view.is_forced(thread, seen)
        if at_pause and is_hit(usage, thread.cached):
            self.view.lessons(thread).worked(lessons.COMPACTION, seen.at)
        elif at_pause:
            self.view.lessons(thread).missed(lessons.COMPACTION, seen.at)
        plain = thread.baseline.on_compaction(terms, usage, seen.at, is_ours=is_ours, is_forced=is_forced)
        record.kind, record.compactions = "side", int(is_ours)
        thread.compacted, thread.settled, thread.fetched = True, True, 0  # nothing will read the old history again
        client.compacting_until *= not at_pause
        return self.enter(record, terms, seen.billed, plain)

    def ping(self, record: Turn, thread: Thread, usage: Usage, renewal: int) -> list[Order]:
        """`renewal` is 0 for a ping that says nothing about the thread's present pause."""
        at, missed = record.at, not is_hit(usage, thread.cached) or not usage.cache_read
        if renewal and missed:
            self.view.lessons(thread).missed(lessons.KEEPALIVE, at)
        elif renewal and at > thread.at + thread.ttl:  # an earlier ping must have renewed it
            self.view.lessons(thread).worked(lessons.KEEPALIVE, at)
        if renewal:
            thread.pings, thread.pinged_at, thread.settled = thread.pings + 1, at, thread.settled or missed
            record.warm_until = thread.warm_until = max(thread.warm_until, at + renewal)
        record.kind = "ping"
        return self.enter(record, self.view.terms(thread), Billed(usage, usage.prompt), NOTHING)

    def hinted(self, event: events.Hinted) -> None:
        self.client.known_cold |= event.cold
        self.client.subscription |= event.subscription
        if event.delegating and (main := self.state.threads.get(MAIN)) and main.waiting == USER:
            main.waiting = DELEGATE

    def ended(self, at: float) -> None:
        for thread in self.state.threads.values():
            self.knowledge.habits.note_wait(thread.waiting, at - thread.at, returned=False)
            thread.waiting, thread.settled = NOBODY, True
        self.view.relayed.clear()
