"""The session's answers to the proxy, which sees each request and can change it. Its pings are in `pinging.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cachelane.core import turn
from cachelane.core.bill import Bill
from cachelane.core.cache import Entry, Layout, PromptCache
from cachelane.core.prompt import FIVE_MINUTES
from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.planner import events, tuning
from cachelane.planner.accounting import checks, drift, lessons, sizes
from cachelane.planner.accounting.observed import Observed, Previous, Role, Sending
from cachelane.planner.bookkeeper import Bookkeeper
from cachelane.planner.choose import Budget, Option, choose
from cachelane.planner.draft import Draft
from cachelane.planner.forecast.context import Terms
from cachelane.planner.frozen import NOTHING_FROZEN, Frozen
from cachelane.planner.moves.situation import PendingRequest, RequestMove
from cachelane.planner.orders import Explain, Order, Record, Resend, Send
from cachelane.planner.pause import Cue
from cachelane.planner.state import MAIN, Plan, Thread
from cachelane.planner.unmarked import NO_REUSE, Write


class _Begun(NamedTuple):
    """What was true when a reply began, for when it ends."""

    previous: Previous
    before: Plan | None
    was_renewed: bool  # only pings can have kept the cache


class ProxyHand:
    def __init__(self, bookkeeper: Bookkeeper, moves: Sequence[RequestMove]) -> None:
        self._bookkeeper = bookkeeper
        self._view = bookkeeper.view
        self._client = bookkeeper.client
        self._moves = moves
        self._begun: dict[int, _Begun] = {}  # by the plan's id
        self._unmarked = bookkeeper.knowledge.unmarked

    def _lessons(self, plan: Plan) -> lessons.Lessons:
        return self._bookkeeper.lessons_for(plan.prompt, plan.traits)

    def _draft(self, event: events.Requested | Plan) -> Draft:
        return Draft(
            config=self._view.config,
            lessons=self._bookkeeper.lessons_for(event.prompt, event.traits),
            agent=event.agent,
            conversation=event.conversation,
            prompt=event.prompt,
            traits=event.traits,
            at=event.at,
            plugin_prunes=self._view.plugin_prunes(self._bookkeeper.thread(event.agent), event.at),
        )

    def _plain_terms(self, plan: Plan, speed_and_place: Usage) -> Terms:
        is_chosen = plan.agent == MAIN and self._client.chosen_ttl
        return Terms(plan.conversation.model, speed_and_place.like(), FIVE_MINUTES if is_chosen else plan.prompt.ttl)

    # A request

    def requested(self, event: events.Requested) -> Send:
        conversation = event.conversation
        prompt = event.prompt
        draft = self._draft(event)
        if event.traits.subscription:
            self._client.subscription = True
        self._presume_warm(event)
        if not prompt.markers and (shared := self._unmarked.cached_head(prompt)):
            conversation.cache.entries = shared + [entry for entry in conversation.cache.entries if entry.block >= 0]
        if event.traits.side:
            return Send(draft.lay_out(draft.standing()) if self._view.is_active else draft.untouched())
        if event.survey:
            conversation.references, conversation.shrinker = event.survey
        conversation.references = conversation.references.follow(prompt, conversation.frozen.pruned)
        if not self._view.is_active:
            return Send(draft.untouched())
        frozen = self._restored(draft)
        plan = draft.lay_out(frozen)
        if restored := len(conversation.frozen.pruned) - len(frozen.pruned):
            plan.reasons = (f"restored {restored} pruned results",)
        if event.decide:
            plan = self._improved(draft, plan)
        else:
            conversation.shrinker.restart()  # it may hold decisions that were never stored
        plan.no_pruning = "" if event.traits.foreign else draft.why_nothing_is_pruned
        return Send(plan)

    def _presume_warm(self, event: events.Requested) -> None:
        """Joining a conversation midway, take its cache to be live. The other guess could rewrite a warm prefix."""
        conversation = event.conversation
        prompt = event.prompt
        thread = self._bookkeeper.thread(event.agent)
        was_seen = conversation.last_at or self._bookkeeper.relayed(event.agent).plan or thread.compacted
        has_lapsed = thread.requests and (event.at > thread.warm_until or thread.model != prompt.model)
        if was_seen or has_lapsed or self._client.known_cold or not prompt.markers:
            return
        if (before := prompt.before_newest_turn) is not None:
            conversation.cache = PromptCache([Entry(before, Layout(prompt).key(before), prompt.ttl, event.at + 1)])

    @staticmethod
    def _restored(draft: Draft) -> Frozen:
        frozen = draft.standing()
        conversation = draft.conversation
        if not frozen.pruned:
            return frozen
        globs = draft.config["classification.pin"], draft.config["classification.exclude"]
        needed = draft.needed_back(frozen, check_globs=globs != conversation.checked_globs)
        conversation.checked_globs = None if needed else globs
        return frozen.without(needed) if needed else frozen

    def _budget(self, draft: Draft, terms: Terms, size: int) -> Budget:
        at = draft.at
        if draft.prompt.markers:
            return self._view.budget(at, plain=self._bookkeeper.thread(draft.agent).baseline.expected(terms, size, at))
        times = 1 if self._unmarked.has_bet(at) else tuning.FIRST_WRITE_GRACE
        budget = self._view.budget(at, plain=Bill.of(terms.model, terms.speed_and_place.like(input=size), times))
        return budget._replace(promised=budget.promised + self._unmarked.surcharges(at))

    def _improved(self, draft: Draft, plan: Plan) -> Plan:
        """Each move in turn may better the plan that the one before it left."""
        view = self._view
        thread = self._bookkeeper.thread(draft.agent)
        thread.lessons_key = thread.lessons_key or self._bookkeeper.lessons_key(draft.prompt, draft.traits)
        size = plan.predicted.prompt
        terms = self._plain_terms(plan, thread.speed_and_place._replace(fast=draft.traits.fast))
        budget = self._budget(draft, terms, size)
        reuse = NO_REUSE
        if not draft.prompt.markers:
            reuse = self._unmarked.reuse(draft.prompt, draft.at, last_request_at=draft.conversation.last_at)
        outlook = view.outlook(draft.agent, thread, terms._replace(ttl=plan.ttl or terms.ttl), size=size, at=draft.at)
        outlook.requests = max(outlook.requests, draft.prompt.turn)
        room = view.room(terms.model, wide=draft.traits.wide)
        chosen = Option(plan, now=plan.bill)
        for move in self._moves:
            options = move(PendingRequest(draft, chosen.what, outlook, view.tariff, room=room, reuse=reuse))
            chosen = choose(budget, Option(chosen.what, now=chosen.now), options)
        return chosen.what

    def sent(self, plan: Plan) -> None:
        conversation = plan.conversation
        prompt = plan.prompt
        if not plan.traits.side:
            conversation.frozen = plan.effect.frozen
            self._bookkeeper.relayed(plan.agent).unanswered += 1
        if not plan.traits.side or prompt.extends(*conversation.sent):
            conversation.sent = prompt.tip
        if not prompt.markers and (written := plan.predicted.written):
            model = conversation.model
            surcharge = Bill.of(model, Usage(cache_write_5m=written)) - Bill.of(model, Usage(input=written))
            write = Write(plan.at, prompt.head_key, opens_a_conversation=not conversation.last_at, surcharge=surcharge)
            self._unmarked.begin_write(id(plan), write)

    def failed(self, event: events.Failed) -> list[Order]:
        relayed = self._bookkeeper.relayed(event.plan.agent)
        relayed.failures += 1
        should_resend = checks.should_resend(self._lessons(event.plan), event.plan, event.status, relayed.failures)
        return [Resend()] if should_resend else []

    def dropped(self, plan: Plan) -> None:
        self._unmarked.end_write(id(plan))
        self._stop_waiting(plan)

    def _stop_waiting(self, plan: Plan) -> None:
        relayed = self._bookkeeper.relayed(plan.agent)
        if not plan.traits.side:
            relayed.unanswered = max(0, relayed.unanswered - 1)

    def accepted(self, event: events.Accepted) -> list[Order]:
        """The cache's clock is already running, so pings may start too. Says which plan really went out."""
        plan = event.plan
        bookkeeper = self._bookkeeper
        conversation = plan.conversation
        thread = bookkeeper.thread(plan.agent)
        relayed = self._bookkeeper.relayed(plan.agent)
        self._stop_waiting(plan)
        if event.refusal:
            self._unmarked.end_write(id(plan))
            checks.refused(self._lessons(plan), plan, *event.refusal)
            plan = self._draft(plan).untouched()
            if not plan.traits.side:  # the cache now holds the original
                conversation.frozen = NOTHING_FROZEN
                conversation.shrinker.restart()
        relayed.failures = 0
        bookkeeper.note_proxied(event.usage)
        conversation.cache.record(plan.layout, live=plan.live, markers=plan.markers, lookup=plan.lookup, now=plan.at)
        thread.agent_type = plan.traits.agent_type or thread.agent_type
        was_renewed = thread.pings > 0 and plan.at > thread.at + thread.ttl and plan.is_warm
        self._begun[id(plan)] = _Begun(previous=thread.previous, before=relayed.plan, was_renewed=was_renewed)
        if not plan.traits.side:
            self._begin_turn(plan, event.usage)
        return [Send(plan)]

    def _sending(self, plan: Plan) -> Sending:
        return Sending(self._bookkeeper.knowledge.models[plan.prompt.model], plan.ttl)

    def _begin_turn(self, plan: Plan, usage: Usage) -> None:
        thread = self._bookkeeper.thread(plan.agent)
        relayed = self._bookkeeper.relayed(plan.agent)
        if not plan.prompt.markers:
            is_bet = plan.last in plan.markers and not plan.conversation.last_at
            cached = plan.conversation.cache.entries
            self._unmarked.note_accepted(plan.prompt, plan.at, cached, is_bet=is_bet, was_read=plan.lookup.hit >= 0)
        self._bookkeeper.began(plan.agent, plan.at, self._sending(plan), "proxy", foreign=plan.traits.foreign)
        thread.lessons_key = self._bookkeeper.lessons_key(plan.prompt, plan.traits)
        thread.cached = usage.prompt
        thread.size = usage.prompt
        if not plan.traits.pingable or not usage.cache_read + usage.written:
            thread.follow(Cue.LET_GO)
        relayed.plan = plan
        plan.conversation.last_at = plan.at
        if relayed.retry_at is not None:
            relayed.ping = None
            relayed.retry_at = None

    # Its reply

    def answered(self, event: events.Answered) -> list[Order]:
        plan = event.plan
        reply = event.reply
        self._unmarked.end_write(id(plan))
        begun = self._begun.pop(id(plan))
        if not reply.billed or not reply.billed.usage.prompt:  # a refusal, perhaps, which is free
            return []
        self._bookkeeper.note_proxied(reply.billed.usage)
        plan.conversation.model = self._bookkeeper.knowledge.models.serving(plan.prompt.model, reply.model)
        observed = self._bookkeeper.observe_plan(plan, Role.SIDE if plan.traits.side else Role.TURN, reply.billed)
        observed.message_id = reply.id or None
        # The id that was asked for names the thread's model, and the reply may give another for the same one.
        is_same_model = begun.previous.model == plan.prompt.model
        observed.previous = begun.previous._replace(model=observed.sent.model.name) if is_same_model else begun.previous
        explained: list[Order] = []
        if plan.traits.compaction and reply.whole:
            observed.role = Role.COMPACTION
            turns = self._bookkeeper.compaction(observed)
        elif plan.traits.side:
            turns = self._bookkeeper.side_request(observed)
        else:
            predicted = plan.predicted
            turns = self._turn(event, begun, observed)
            explained = [Explain(turns[0], plan, predicted)]
        turns[0].fallbacks = int(event.is_fallback)
        return [*map(Record, turns), *explained]

    def _turn(self, event: events.Answered, begun: _Begun, observed: Observed) -> list[Turn]:
        plan = event.plan
        conversation = plan.conversation
        before = begun.before
        thread = self._bookkeeper.thread(plan.agent)
        is_our_miss = self._is_our_miss(event, begun, thread)
        newly_pruned = len(plan.effect.pruned) - conversation.pruned
        sizes.calibrate(plan, before, event.reply, thread)
        was_restored = bool(before and before.effect.results) and not plan.effect.results
        is_restarted = bool(before and before.conversation is not conversation and plan.last < before.prompt.last)
        found = None
        if before and before.prompt.model == plan.prompt.model:
            if is_restarted:
                observed.previous = observed.previous._replace(was_compacted=True)
            elif not observed.previous.was_compacted and not thread.pruning.pending:
                found = drift.find(before.prompt, plan.prompt)
        observed.clue = self._clue(plan, before, found, is_pruned=newly_pruned != 0)
        observed.is_edited = newly_pruned != 0 or was_restored or is_our_miss or plan.is_promoted
        observed.hidden = self._view.hidden(plan)
        observed.hidden_tools = self._view.deferred(plan.agent)
        observed.calls = list(event.reply.calls.values())
        observed.is_resting = event.reply.whole and not event.reply.calls
        turns = self._bookkeeper.turn(observed)
        record = turns[0]
        if found:
            record.drift_region = found.region
            record.drift_kind = found.kind
        record.cache_injected = int(bool(plan.markers) and not plan.prompt.markers)
        record.pruned_blocks += max(0, newly_pruned)
        by_plugin = conversation.references.hook_tokens[plan.prompt.turn]
        record.shrunk_tokens = int(conversation.per_text * (plan.shrunk_tokens + by_plugin))
        conversation.pruned = len(plan.effect.pruned)
        if not plan.traits.foreign:
            self._bookkeeper.knowledge.habits.refetches += conversation.references.take_surplus_rereads()
        return turns

    @staticmethod
    def _clue(plan: Plan, before: Plan | None, found: drift.Drift | None, *, is_pruned: bool) -> str:
        """What the proxy alone can see of why a request would miss."""
        if found:
            return turn.EDITED_HISTORY if found.region.startswith("message") else turn.CHANGED_HEAD
        if before and not plan.prompt.extends(*before.prompt.tip):
            return turn.EDITED_HISTORY
        return turn.PRUNE if is_pruned else ""

    def _is_our_miss(self, event: events.Answered, begun: _Begun, thread: Thread) -> bool:
        """Whether something that we added is to blame for a miss. The cache's model and the lessons are corrected."""
        plan = event.plan
        cache = plan.conversation.cache
        learned = self._lessons(plan)
        usage = event.reply.usage
        assert usage
        if checks.lost_its_hour(learned, plan, usage):
            until = plan.at + FIVE_MINUTES
            cache.entries = [
                entry._replace(ttl=FIVE_MINUTES, expires=min(entry.expires, until)) for entry in cache.entries
            ]
            plan.markers = dict.fromkeys(plan.markers, FIVE_MINUTES)
            if thread.at == plan.at:
                thread.ttl = FIVE_MINUTES
                thread.warm_until = until
        if checks.miscounted(learned, plan, event.reply):  # which explains any miss; what was written is not our plan
            cache.entries = [entry for entry in cache.entries if entry.block <= max(-1, plan.lookup.hit)]
            return True
        return not checks.read_as_predicted(learned, plan, usage, renewed=begun.was_renewed)

    def forgotten(self, agent: str) -> None:
        self._view.relayed.pop(agent, None)
        if agent != MAIN:
            self._bookkeeper.state.threads.pop(agent, None)
