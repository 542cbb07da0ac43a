"""The session's answers to the proxy, which sees each request and can change it, or send it again as a ping."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from cachelane.core import turn
from cachelane.core.bill import NOTHING, Bill
from cachelane.core.cache import Entry, Layout, PromptCache
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.turn import Turn
from cachelane.core.usage import Billed, Usage
from cachelane.planner import events, pauses
from cachelane.planner.accounting import causes, checks, lessons
from cachelane.planner.accounting.baseline import Seen
from cachelane.planner.choose import Option, choose
from cachelane.planner.draft import Draft
from cachelane.planner.events import TIMED_OUT, Order, Resend, Send
from cachelane.planner.forecast.context import Terms
from cachelane.planner.frozen import NOTHING_FROZEN, Frozen
from cachelane.planner.hands.shared import Books
from cachelane.planner.moves.situation import Request, RequestMove
from cachelane.planner.state import MAIN, Plan, Relayed, Thread, Traits

RETRY_SECONDS = 2
_LIKELY = 0.9  # that a prefix which has come twice comes again
_GRACE = 3  # requests' worth of the cap that a new caller gets, or its first write could never be afforded


class _Begun(NamedTuple):
    """What was true when a reply began, for when it ends."""

    record: Turn
    before: Plan | None
    pinged: bool
    renewed: bool


class ProxyHand:
    def __init__(self, books: Books, moves: Sequence[RequestMove]) -> None:
        self._books, self._view, self._client, self._moves = books, books.view, books.client, moves
        self._begun: dict[int, _Begun] = {}  # by the plan's id
        # For callers that mark nothing: when each head was last seen, and what is cached of it, which all of their
        # conversations share. Also how our markers on first requests fared.
        self._heads: OrderedDict[int, tuple[float, list[Entry]]] = OrderedDict()
        self._ventured = self._repaid = 0

    def _relayed(self, agent: str) -> Relayed:
        return self._view.relayed.get(agent) or self._view.relayed.setdefault(agent, Relayed())

    @staticmethod
    def _lessons_key(model: str, traits: Traits) -> str:
        return f"{traits.upstream} {model} {'subscription' if traits.subscription else 'key'}"

    def _lessons(self, plan: Plan) -> lessons.Lessons:
        return self._books.knowledge.lessons_of(self._lessons_key(plan.prompt.model, plan.traits))

    def _draft(self, event: events.Requested | Plan) -> Draft:
        learned = self._books.knowledge.lessons_of(self._lessons_key(event.prompt.model, event.traits))
        config = self._books.knowledge.config
        return Draft(config, learned, event.agent, event.conversation, event.prompt, event.traits, event.at)

    def _plain_terms(self, plan: Plan, form: Usage) -> Terms:
        is_chosen = plan.agent == MAIN and self._client.chosen_ttl
        return Terms(plan.conversation.model, form.like(), FIVE_MINUTES if is_chosen else plan.prompt.ttl)

    # A request

    def requested(self, event: events.Requested) -> Send:
        conversation, prompt, draft = event.conversation, event.prompt, self._draft(event)
        self._client.subscription |= event.traits.subscription
        self._presume_warm(event)
        if not prompt.markers and (shared := self._heads.get(prompt.head_key, (0, []))[1]):
            conversation.cache.entries = shared + [entry for entry in conversation.cache.entries if entry.block >= 0]
        if event.traits.side:
            return Send(draft.lay_out(draft.standing()) if self._view.is_active else draft.untouched())
        if event.survey:
            conversation.references, conversation.shrinker = event.survey
        conversation.references = conversation.references.follow(prompt, conversation.frozen.pruned)
        if not self._view.is_active:
            return Send(draft.untouched())
        plan = draft.lay_out(frozen := self._restored(draft))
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
        conversation, prompt, thread = event.conversation, event.prompt, self._books.thread(event.agent)
        was_seen = conversation.last_at or self._relayed(event.agent).plan or thread.compacted
        has_lapsed = thread.requests and (event.at > thread.warm_until or thread.model != prompt.model)
        if was_seen or has_lapsed or self._client.known_cold or not prompt.markers:
            return
        if (before := prompt.before_newest_turn) is not None:
            conversation.cache = PromptCache([Entry(before, Layout(prompt).key(before), prompt.ttl, event.at + 1)])

    @staticmethod
    def _restored(draft: Draft) -> Frozen:
        frozen, conversation = draft.standing(), draft.conversation
        if not frozen.pruned:
            return frozen
        globs = draft.config["classification.pin"], draft.config["classification.exclude"]
        needed = draft.needed_back(frozen, check_globs=globs != conversation.checked_globs)
        conversation.checked_globs = None if needed else globs
        return frozen.without(needed) if needed else frozen

    def _improved(self, draft: Draft, plan: Plan) -> Plan:
        view, thread, at, predicted = self._view, self._books.thread(draft.agent), draft.at, plan.predicted
        thread.lessons_key = thread.lessons_key or self._lessons_key(draft.prompt.model, draft.traits)
        terms = self._plain_terms(plan, thread.form._replace(fast=draft.traits.fast))
        plain = thread.baseline.expected(terms, predicted.prompt, at)
        if not draft.prompt.markers:
            plain = Bill.of(terms.model, terms.form.like(input=predicted.prompt), _GRACE if not self._ventured else 1)
        budget, reuse = view.budget(at, plain), self._chances_of_reuse(draft)
        outlook = view.outlook(draft.agent, thread, terms._replace(ttl=plan.ttl or terms.ttl), predicted.prompt, at)
        outlook.requests = max(outlook.requests, draft.prompt.turn)
        room, chosen = view.room(terms.model, wide=draft.traits.wide), Option(plan, plan.bill)
        for move in self._moves:
            options = move(Request(draft, chosen.what, outlook, view.tariff, room, *reuse))
            chosen = choose(budget, chosen._replace(later=NOTHING, at_risk=NOTHING), options)
        return chosen.what

    def _chances_of_reuse(self, draft: Draft) -> tuple[float, float]:
        if draft.prompt.markers:
            return 0, 0
        first = (self._repaid + 0.5) / (self._ventured + 1)
        tail = _LIKELY if draft.at - draft.conversation.last_at < FIVE_MINUTES else first
        return _LIKELY if draft.at - self._heads.get(draft.prompt.head_key, (0,))[0] < FIVE_MINUTES else tail, tail

    def sent(self, plan: Plan) -> None:
        conversation, prompt = plan.conversation, plan.prompt
        if not plan.traits.side:
            conversation.frozen = plan.effect.frozen
            self._relayed(plan.agent).unanswered += 1
        if not plan.traits.side or prompt.extends(*conversation.sent):
            conversation.sent = prompt.tip

    def failed(self, event: events.Failed) -> list[Order]:
        relayed = self._relayed(event.plan.agent)
        relayed.failures += 1
        return (
            [Resend()]
            if checks.should_resend(self._lessons(event.plan), event.plan, event.status, relayed.failures)
            else []
        )

    def dropped(self, plan: Plan) -> None:
        relayed = self._relayed(plan.agent)
        relayed.unanswered = max(0, relayed.unanswered - (not plan.traits.side))

    def accepted(self, event: events.Accepted) -> list[Order]:
        """The cache's clock is already running, so pings may start too. Says which plan really went out."""
        plan, books = event.plan, self._books
        conversation, thread, relayed = plan.conversation, books.thread(plan.agent), self._relayed(plan.agent)
        self.dropped(plan)
        if event.refusal:
            checks.refused(self._lessons(plan), plan, *event.refusal)
            plan = self._draft(plan).untouched()
            if not plan.traits.side:  # the cache now holds the original
                conversation.frozen = NOTHING_FROZEN
                conversation.shrinker.restart()
        relayed.failures = 0
        books.proxied.append((event.usage.input, event.usage.cache_read, event.usage.written))
        conversation.cache.record(plan.layout, plan.live, plan.markers, plan.lookup, plan.at)
        thread.agent_type = plan.traits.agent_type or thread.agent_type
        record = books.record(plan.agent, plan.at, "proxy", "side" if plan.traits.side else "turn")
        renewed = thread.pings > 0 and plan.at > thread.at + thread.ttl and plan.is_warm
        self._begun[id(plan)] = _Begun(record, relayed.plan, thread.pings > 0, renewed)
        if not plan.traits.side:
            record.cause, drift = causes.of_plan(relayed.plan, plan, compacted=thread.compacted)
            record.drift_region, record.drift_kind = drift or ("", "")
            self._note_markers(plan, record)
            books.began(plan.agent, thread, plan.at, plan.ttl, foreign=plan.traits.foreign)
            thread.model, thread.lessons_key = plan.prompt.model, self._lessons_key(plan.prompt.model, plan.traits)
            thread.cached = thread.size = event.usage.prompt
            thread.settled |= not plan.traits.pingable or not event.usage.cache_read + event.usage.written
            relayed.plan, conversation.last_at = plan, plan.at
            if relayed.retry_at is not None:
                relayed.ping = relayed.retry_at = None
        return [Send(plan)]

    def _note_markers(self, plan: Plan, record: Turn) -> None:
        if plan.prompt.markers:
            return
        record.cache_injected = int(bool(plan.markers))
        self._ventured += plan.last in plan.markers and not plan.conversation.last_at
        self._repaid += plan.lookup.hit >= 0 and self._repaid < self._ventured
        self._heads[plan.prompt.head_key] = (
            plan.at,
            [entry for entry in plan.conversation.cache.entries if entry.block < 0],
        )
        self._heads.move_to_end(plan.prompt.head_key)
        if len(self._heads) > 1000:
            self._heads.popitem(last=False)

    # Its reply

    def answered(self, event: events.Answered) -> list[Order]:
        plan, reply, books = event.plan, event.reply, self._books
        begun, thread, billed = self._begun.pop(id(plan)), books.thread(plan.agent), reply.billed
        if not billed or not billed.usage.prompt:  # a refusal, perhaps, which is free
            return []
        record, usage, conversation = begun.record, billed.usage, plan.conversation
        books.proxied.append((usage.input, usage.cache_read, usage.written))
        conversation.model = books.knowledge.models.serving(plan.prompt.model, reply.model)
        record.message_id, record.fallbacks, terms = (
            reply.id or None,
            int(event.is_fallback),
            self._plain_terms(plan, usage),
        )
        if plan.traits.compaction and reply.whole:
            return books.compaction(record, thread, terms, Seen(billed, plan.at))
        if plan.traits.side:
            plain = thread.baseline.on_side_request(terms, Seen(billed, plan.at, steered=thread.pings > 0))
            return books.enter(record, terms, billed, plain)
        predicted, missed, is_our_miss = (
            plan.predicted,
            checks.fell_short(plan, usage),
            self._check(event, begun, thread),
        )
        record.cause = record.cause or turn.UNKNOWN * missed
        is_edited = len(plan.effect.pruned) != conversation.pruned
        self._calibrate(event, billed, begun.before, thread, is_edited=is_edited)
        by_client = record.cause in (turn.MODEL_SWITCH, turn.CHANGED_HEAD, turn.EDITED_HISTORY)
        was_edited = bool(begun.before and begun.before.effect.results) and not plan.effect.results
        is_steered = begun.pinged or is_edited or was_edited or is_our_miss or plan.is_promoted or terms.ttl < plan.ttl
        resting, deferred = reply.whole and not reply.calls, self._view.deferred(plan.agent)
        seen = Seen(
            billed,
            plan.at,
            self._view.hidden(plan),
            deferred,
            is_steered and not by_client,
            not plan.prompt.markers,
            resting,
        )
        orders = books.turn(record, thread, terms, seen, list(reply.calls.values()))
        self._describe(record, plan, usage)
        conversation.pruned = len(plan.effect.pruned)
        if not plan.traits.foreign:
            books.knowledge.habits.refetches += conversation.references.take_surplus_rereads()
        return [*orders, events.Explain(record, plan, predicted)]

    def _check(self, event: events.Answered, begun: _Begun, thread: Thread) -> bool:
        """Whether something that we added is to blame for a miss."""
        plan, cache, learned, usage = (
            event.plan,
            event.plan.conversation.cache,
            self._lessons(event.plan),
            event.reply.usage,
        )
        assert usage
        if checks.lost_its_hour(learned, plan, usage):
            until = plan.at + FIVE_MINUTES
            cache.entries = [
                entry._replace(ttl=FIVE_MINUTES, expires=min(entry.expires, until)) for entry in cache.entries
            ]
            plan.markers = dict.fromkeys(plan.markers, FIVE_MINUTES)
            if thread.at == plan.at:
                thread.ttl, thread.warm_until = FIVE_MINUTES, until
        if checks.miscounted(learned, plan, event.reply):  # which explains any miss; what was written is not our plan
            cache.entries = [entry for entry in cache.entries if entry.block <= max(-1, plan.lookup.hit)]
            return True
        return not checks.read_as_predicted(learned, plan, usage, renewed=begun.renewed)

    def _calibrate(
        self, event: events.Answered, billed: Billed, before: Plan | None, thread: Thread, *, is_edited: bool
    ) -> None:
        """Sizes are estimates, and each reply corrects them."""
        plan, conversation, baseline = event.plan, event.plan.conversation, thread.baseline
        pruned = plan.layout.edits.removed[-1] - plan.effect.shrunk_tokens
        follows = before and before.conversation is conversation and plan.prompt.extends(*before.prompt.tip)
        if plan.clears and event.reply.whole:
            conversation.pruned_scale = max(1, event.reply.cleared_tokens) / max(1, pruned)
        elif before and follows and is_edited and pruned > 0 and not plan.effect.cleared:
            earlier = (before.layout.edits.removed[-1] - before.effect.shrunk_tokens) * (
                conversation.pruned_scale or conversation.per_text
            )
            added = (plan.layout.total + pruned) - (
                before.layout.total + before.layout.edits.removed[-1] - before.effect.shrunk_tokens
            )
            conversation.pruned_scale = max(
                0.5, (baseline.real + earlier + added * conversation.per_text - billed.context) / pruned
            )
        if (
            before
            and follows
            and not is_edited
            and not thread.fetching
            and (added := plan.layout.total - before.layout.total) > 0
        ):
            ratio, weight = (billed.context - baseline.real) / added, added / (added + 10_000)
            if 0.5 < ratio < 2:  # anything else is not text
                conversation.text_scale = conversation.per_text * (1 - weight) + ratio * weight
        conversation.scale = billed.context / max(1, plan.layout.total)

    @staticmethod
    def _describe(record: Turn, plan: Plan, usage: Usage) -> None:
        conversation, prompt = plan.conversation, plan.prompt
        if record.cause:
            added = conversation.per_text * (prompt.tokens(prompt.last) - prompt.tokens(prompt.before_newest_turn or 0))
            causes.note(
                record, conversation.model, record.cause, usage.written - int(added) * (record.cause != turn.COMPACTION)
            )
        record.pruned_blocks = max(0, len(plan.effect.pruned) - conversation.pruned)
        by_hook = conversation.references.hook_tokens[prompt.turn]
        record.shrunk_tokens = int(conversation.per_text * (plan.shrunk_tokens + by_hook))

    # Pings

    def due(self, agent: str) -> float:
        relayed, thread = self._view.relayed.get(agent), self._books.state.threads.get(agent)
        if not relayed or not thread or not relayed.plan or relayed.unanswered:
            return math.inf
        if relayed.ping:
            return math.inf if relayed.retry_at is None else relayed.retry_at
        return self._view.ping_due(thread) if self._view.may_ping(thread, thread.at) else math.inf

    def ticked(self, at: float) -> list[Order]:
        """The main thread first, then the larger before the smaller: the cap may not have room for all."""
        threads, orders = self._books.state.threads, list[Order]()
        due = [agent for agent in self._view.relayed if self.due(agent) <= at]
        for agent in sorted(due, key=lambda agent: (agent != MAIN, -threads[agent].cached)):
            relayed, thread = self._view.relayed[agent], threads[agent]
            ping, relayed.ping, relayed.retry_at = relayed.ping, None, None
            if not relayed.plan or (at < self._client.quiet_until and not ping) or thread.settled:
                ping = None
            elif not ping:
                ping = pauses.at_tick(self._view, thread, relayed.plan, at)
            elif at < ping.deadline and self._view.budget(at).affords(ping.plan.bill):
                ping.plan.at, ping.is_retry = at, True
            else:
                ping = None
            relayed.ping, thread.settled = ping, not ping
            orders += [ping] if ping else []
        return orders

    def pinged(self, event: events.Pinged) -> list[Order]:
        plan, books, usage = event.ping.plan, self._books, event.usage
        thread, relayed = books.thread(plan.agent), self._relayed(plan.agent)
        is_current, record = (
            bool(relayed.plan and relayed.plan.prompt is plan.prompt),
            books.record(plan.agent, plan.at, "proxy"),
        )
        relayed.ping = None
        if usage:
            if is_current:
                plan.conversation.cache.record(plan.layout, plan.live, plan.markers, plan.lookup, plan.at)
            if event.ping.probe and usage.written:  # which proves nothing, since only the client's documents promise it
                self._lessons(plan).stand_down(lessons.PROBE, "the start of a conversation had expired", event.at)
            elif event.ping.probe:
                self._lessons(plan).worked(lessons.KEEPALIVE, event.at)
            return books.ping(record, thread, usage, plan.ttl * (is_current and not event.ping.probe))
        checks.ping_failed(self._lessons(plan), event.status, event.message, event.at)
        retry_at = event.at + max(RETRY_SECONDS, event.retry_after)
        self._client.quiet_until = max(self._client.quiet_until, event.at + min(event.retry_after, ONE_HOUR))
        if (
            is_current
            and checks.is_passing(event.status)
            and not event.ping.is_retry
            and retry_at < event.ping.deadline
        ):
            relayed.ping, relayed.retry_at = event.ping, retry_at
        elif is_current:
            thread.settled = True
        # One that timed out may well have been billed, so it is counted.
        return books.ping(record, thread, plan.predicted, 0) if event.status == TIMED_OUT else []

    def forgotten(self, agent: str) -> None:
        self._view.relayed.pop(agent, None)
        if agent != MAIN:
            self._books.state.threads.pop(agent, None)
