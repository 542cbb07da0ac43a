"""What is done with a reply, whichever hand saw it: it is entered, lessons are drawn, and its thread moves on."""

from __future__ import annotations

from collections import deque

from cachelane.core.bill import DOLLARS, Bill, in_input_tokens
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR, Prompt
from cachelane.core.turn import PRUNE, Turn
from cachelane.core.usage import Billed, Usage
from cachelane.planner import events, tuning
from cachelane.planner.accounting import entry, lessons
from cachelane.planner.accounting.baseline import is_hit
from cachelane.planner.accounting.observed import Observed, Previous, Role, Sending
from cachelane.planner.forecast.habits import DELEGATE, TOOL, USER
from cachelane.planner.moves.defer import RARE_TOOLS
from cachelane.planner.pause import Cue, Pause
from cachelane.planner.pruning import Pruning
from cachelane.planner.state import MAIN, Knowledge, Plan, Relayed, SessionState, Thread, Traits
from cachelane.planner.view import View

_SLOW_TOOLS = frozenset({"Agent", "Task", "TaskOutput", "Workflow", "AskUserQuestion", "ExitPlanMode"})
_MOST_THREADS = 500
_MOST_PROXIED_REPLIES = 256


class Bookkeeper:
    def __init__(self, identity: str, knowledge: Knowledge, state: SessionState) -> None:
        self.identity = identity
        self.knowledge = knowledge
        self.state = state
        self.client = state.client
        self.view = View(knowledge, state, {})
        self._proxied: deque[tuple[int, int, int]] = deque(maxlen=_MOST_PROXIED_REPLIES)

    def thread(self, agent: str) -> Thread:
        threads = self.state.threads
        if agent not in threads:
            if len(threads) >= _MOST_THREADS:
                self._drop_oldest_thread()
            threads[agent] = Thread(pruning=Pruning(is_fresh=agent != MAIN))
        return threads[agent]

    def _drop_oldest_thread(self) -> None:
        threads = self.state.threads
        oldest = min((name for name in threads if name != MAIN), key=lambda name: threads[name].at)
        del threads[oldest]
        self.view.relayed.pop(oldest, None)

    def relayed(self, agent: str) -> Relayed:
        return self.view.relayed.get(agent) or self.view.relayed.setdefault(agent, Relayed())

    @staticmethod
    def lessons_key(prompt: Prompt, traits: Traits) -> str:
        return f"{traits.upstream} {prompt.model} {'subscription' if traits.subscription else 'key'}"

    def lessons_for(self, prompt: Prompt, traits: Traits) -> lessons.Lessons:
        return self.knowledge.lessons_of(self.lessons_key(prompt, traits))

    def note_proxied(self, usage: Usage) -> None:
        self._proxied.append((usage.input, usage.cache_read, usage.written))

    def was_proxied(self, usage: Usage) -> bool:
        """Whether the proxy has entered this reply. The plugin is told no message id, so the counts must do."""
        return (usage.input, usage.cache_read, usage.written) in self._proxied

    def observe(self, agent: str, at: float, source: str, role: Role, billed: Billed, sent: Sending) -> Observed:
        """A record with all that the session itself knows. The hand adds what only it has seen."""
        thread = self.thread(agent)
        has_our_ttl = agent == MAIN and self.client.chosen_ttl
        return Observed(
            at=at,
            session=self.identity,
            agent=agent,
            source=source,
            role=role,
            billed=billed,
            sent=sent,
            plain=sent._replace(ttl=FIVE_MINUTES) if has_our_ttl else sent,
            previous=thread.previous,
            agent_type=thread.agent_type,
            subscription=self.client.subscription,
        )

    def observe_plan(self, plan: Plan, role: Role, billed: Billed) -> Observed:
        """The same for a request that the proxy has sent."""
        sent = Sending(plan.conversation.model, plan.ttl)
        observed = self.observe(plan.agent, plan.at, source="proxy", role=role, billed=billed, sent=sent)
        own_ttl = min(observed.plain.ttl, plan.prompt.ttl) if plan.prompt.markers else 0
        observed.plain = sent._replace(ttl=own_ttl)
        return observed

    def began(self, agent: str, at: float, sent: Sending, source: str, *, foreign: bool = False) -> Previous:
        """A request of the thread itself has reached the cache. Returns the thread as it was until then."""
        thread = self.thread(agent)
        previous = thread.previous
        if not foreign:
            self._learn_from_pause(agent, thread, at)
        if agent == MAIN and thread.waiting == DELEGATE:  # its sub-agents have reported, or were stopped
            for other in self.state.threads.values():
                other.finish()
        thread.begin(at, sent, source)
        if agent == MAIN:
            self.client.prompted = False
            self.client.known_cold = False
        return previous

    def _learn_from_pause(self, agent: str, thread: Thread, at: float) -> None:
        habits = self.knowledge.habits
        seconds = max(0, at - thread.at) if thread.requests else 0
        habits.note_wait(thread.waiting, seconds, returned=True)
        if agent == MAIN:
            habits.note_request(seconds)
            if not thread.requests:
                habits.sessions += 1

    def _enter(self, observed: Observed) -> list[Turn]:
        baseline = self.thread(observed.agent).baseline
        entered = entry.enter(observed, self.knowledge.models, baseline, self.view.compacts_at(observed.plain.model))
        self.state.account.add(entered.paid, entered.plain, observed.at)
        return entered.turns

    def side_request(self, observed: Observed) -> list[Turn]:
        return self._enter(observed)

    def turn(self, observed: Observed) -> list[Turn]:
        thread = self.thread(observed.agent)
        self._note_size(thread, observed)
        pruned_calls = thread.pruning.settle(observed.billed.context)
        observed.hidden += thread.pruning.removed
        if pruned_calls:
            observed.clue = PRUNE
            observed.is_edited = True
            thread.remarks.append(f"followed a prune of {pruned_calls:,} calls from Claude Code's own history")
        advises_long_tier = self._weigh_long_tier(thread, observed)
        turns = self._enter(observed)
        record = turns[0]
        record.pruned_blocks = pruned_calls
        record.ttl_advice = int(advises_long_tier)
        if thread.remarks:
            record.detail = {"decisions": thread.remarks}
            thread.remarks = []
        if observed.agent == MAIN:
            self._learn_from_calls(observed, record)
        if thread.at <= observed.at:  # and no later request has begun
            self._move_on(thread, observed)
            record.warm_until = thread.warm_until if thread.ttl else 0
        return turns

    def _note_size(self, thread: Thread, observed: Observed) -> None:
        presumed = self.view.compacts_at(observed.plain.model)
        self.client.largest = max(self.client.largest, observed.billed.context)
        if self.view.compacts_at(observed.plain.model) > presumed:
            thread.baseline.widen()

    def _learn_from_calls(self, observed: Observed, record: Turn) -> None:
        habits = self.knowledge.habits
        if record.expands:
            habits.refetches += 1
        for tool in RARE_TOOLS.keys() & observed.calls:
            habits.callers[tool] = 1

    @staticmethod
    def _move_on(thread: Thread, observed: Observed) -> None:
        usage = observed.billed.usage
        thread.speed_and_place = usage.like()
        thread.cached_before = observed.previous.cached
        thread.cached = observed.billed.context
        thread.size = thread.cached + usage.output
        thread.fetching = observed.is_fetch
        if not observed.is_resting:
            thread.waiting = DELEGATE if _SLOW_TOOLS.intersection(observed.calls) else TOOL
        elif observed.agent == MAIN:
            thread.waiting = USER
        else:
            thread.finish()
        if not usage.cache_read and not usage.written:
            thread.follow(Cue.LET_GO)

    @staticmethod
    def _weigh_long_tier(thread: Thread, observed: Observed) -> bool:
        """Whether this is the request at which the 1-hour setting proves worth mentioning."""
        terms = observed.plain_terms
        if thread.long_tier_gain is None or terms.ttl == ONE_HOUR:
            return False
        seconds = observed.at - thread.baseline.context.at
        size = observed.billed.context
        kept = min(size, thread.baseline.real)
        short = terms.request(size, read=kept if seconds <= FIVE_MINUTES else 0)
        long = terms._replace(ttl=ONE_HOUR).request(size, read=kept if seconds < ONE_HOUR else 0)
        gain = thread.long_tier_gain + in_input_tokens(short - long)
        is_worth_mentioning = gain > tuning.LONG_TIER_ADVICE
        thread.long_tier_gain = None if is_worth_mentioning else gain
        return is_worth_mentioning

    def compaction(self, observed: Observed) -> list[Turn]:
        thread = self.thread(observed.agent)
        is_at_a_pause = thread.pause is Pause.SUMMARISING
        observed.is_ordered = is_at_a_pause or bool(self.client.chosen_window)
        observed.is_forced = self.view.is_forced(thread, observed)
        if is_at_a_pause and not is_hit(observed.billed.usage, thread.cached):
            self.view.lessons(thread).missed(lessons.COMPACTION, observed.at)
        turns = self._enter(observed)
        turns[0].compactions = int(observed.is_ordered and not thread.compacted)
        thread.compacted = True
        thread.follow(Cue.LET_GO)  # nothing will read the old history again
        return turns

    def ping(self, observed: Observed, planned: Bill, *, expected_read: int) -> tuple[list[Turn], bool]:
        """Also says whether it renewed the cache. `expected_read` is 0 if it tells nothing of the present pause."""
        thread = self.thread(observed.agent)
        usage = observed.billed.usage
        learned = self.view.lessons(thread)
        turns = self._enter(observed)
        if not expected_read:
            return turns, False
        did_renew = usage.cache_read > 0 and is_hit(usage, expected_read)
        price = DOLLARS.price(observed.sent.model, usage, observed.at)
        if not did_renew:
            learned.missed(lessons.KEEPALIVE, observed.at)
        elif usage.output > tuning.FORK_OUTPUT and price > tuning.PING_OVERRUN * DOLLARS.worth(planned, observed.at):
            learned.stand_down(lessons.KEEPALIVE, f"a ping bought {usage.output:,} tokens of output", observed.at)
        elif observed.at > thread.at + thread.ttl:  # an earlier ping must have renewed it
            learned.worked(lessons.KEEPALIVE, observed.at)
        thread.pings += 1
        thread.pinged_at = observed.at
        thread.warm_until = max(thread.warm_until, observed.at + observed.sent.ttl)
        turns[0].warm_until = thread.warm_until
        return turns, did_renew

    def hinted(self, event: events.Hinted) -> None:
        if event.cold:
            self.client.known_cold = True
        main = self.state.threads.get(MAIN)
        if event.delegating and main and main.waiting == USER:
            main.waiting = DELEGATE

    def ended(self, at: float) -> None:
        for thread in self.state.threads.values():
            self.knowledge.habits.note_wait(thread.waiting, at - thread.at, returned=False)
            thread.finish()
        self.view.relayed.clear()
