"""Tells each session what happens to its requests, and carries out its orders, behind the one fail-open boundary."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from cachelane.core.prompt import FIVE_MINUTES
from cachelane.core.reply import Reply
from cachelane.core.turn import Turn
from cachelane.formats.request import Request, TooMuchToRead, parse
from cachelane.planner import events, explanation
from cachelane.planner.accounting import entry
from cachelane.planner.accounting.observed import Observed, Role, Sending
from cachelane.planner.draft import Survey
from cachelane.planner.orders import Explain, Order, Record, Send
from cachelane.planner.state import Knowledge, Plan
from cachelane.proxy import background, wire
from cachelane.proxy.clock import Clock
from cachelane.proxy.logs import log
from cachelane.proxy.memory import Lane, Lineage, Login, Memory, OpenSession
from cachelane.proxy.route import Route
from cachelane.proxy.storage import Storage
from cachelane.store import ledger

# More new input than this is read in a thread, so that other streams keep flowing.
INLINE_BYTES = 256 << 10
INLINE_TOKENS = 80_000


@dataclass(slots=True)
class Planned:
    lane: Lane
    lineage: Lineage
    request: Request
    plan: Plan
    is_accepted: bool = False


@dataclass(slots=True)
class ClientCall:
    """One client request on its way. Without `planned`, it goes out as it came."""

    head: wire.RequestHead
    route: Route
    at: float
    original: wire.Outgoing
    outgoing: wire.Outgoing
    planned: Planned | None = None
    faulted: bool = False
    refusal: tuple[int, str] | None = None  # what the upstream answered to the planned form

    @property
    def is_changed(self) -> bool:
        return self.outgoing.body is not self.original.body


async def _parsed(body: bytes, previous: Request | None) -> Request:
    try:
        return parse(body, previous, INLINE_BYTES)
    except TooMuchToRead:
        return await background.run(partial(parse, body, previous))


def _plan_in(orders: list[Order]) -> Plan:
    return next(order.plan for order in orders if isinstance(order, Send))


class Traffic:
    def __init__(self, knowledge: Knowledge, storage: Storage, clock: Clock) -> None:
        self.knowledge = knowledge
        self.storage = storage
        self.clock = clock
        self.memory = Memory(storage, knowledge, clock)
        self.name_for_others = wire.NO_SESSION  # the session that callers without one are recorded under
        self.watchers: list[Callable[[Turn], object]] = []  # told of each turn

    @contextmanager
    def failing_open(self, call: ClientCall | None = None) -> Iterator[None]:
        try:
            yield
        except Exception:  # noqa: BLE001 - no fault of ours may fail a request
            log.exception("passed a request on unplanned")
            if call:
                call.faulted = True

    def tell(self, session: OpenSession, event: events.Event) -> list[Order]:
        """Records what the session says to, and returns all of its orders."""
        orders = session.planner.handle(event)
        for order in orders:
            if isinstance(order, Explain):
                explanation.add_to(order.turn, self.knowledge.config, order.plan, order.predicted)
        for order in orders:
            if isinstance(order, Record):
                self.record(order.turn)
        return orders

    def record(self, turn: Turn) -> None:
        if turn.session == wire.NO_SESSION:
            turn.session = self.name_for_others
            turn.agent = ""
        self.storage.later(lambda db: ledger.add_turn(db, turn))
        for watcher in self.watchers:
            watcher(turn)

    async def prepare(self, head: wire.RequestHead, route: Route, original: wire.Outgoing) -> ClientCall:
        call = ClientCall(head, route, at=self.clock.now(), original=original, outgoing=original)
        memory = self.memory
        with self.failing_open(call):
            session = await memory.session(head.session)
            if head.session == wire.NO_SESSION:
                recent = memory.lanes_of(head.session)
                request = await _parsed(original.body, recent[-1].parsed if recent else None)
                lane = memory.lane(session, str(request.prompt.root))
            else:
                lane = memory.lane(session, head.agent)
                request = await _parsed(original.body, lane.parsed)
            if "thread" not in request.fields:  # it holds only the new messages
                async with lane.lock:
                    await self._plan(call, lane, request)
        return call

    async def _plan(self, call: ClientCall, lane: Lane, request: Request) -> None:
        prompt = request.prompt
        traits = wire.traits_of(call.head, request, call.route.upstream)
        planner = lane.session.planner
        lineage = await self.memory.lineage(lane, prompt)
        conversation = lineage.conversation
        config = self.knowledge.config
        can_store = not self.storage.problem
        event = events.Requested(call.at, lane.agent, conversation, prompt=prompt, traits=traits, decide=can_store)
        if not traits.side and conversation.references.unread_tokens(prompt) > INLINE_TOKENS:
            shrinks = not conversation.model.checks_prefix and bool(config.shrinkers)
            survey = partial(Survey.of, prompt, conversation.frozen, config, for_shrinking=shrinks)
            event.survey = await background.run(survey)
        plan = _plan_in(planner.handle(event))
        if not traits.side:
            if not await self.memory.freeze(lineage, plan.effect.frozen, call.at):
                event.decide = False
                plan = _plan_in(planner.handle(event))
            lane.lineage = lineage
            lane.parsed = request
        outgoing = wire.outgoing(request, call.original.headers, plan)
        if not call.head.path.endswith(wire.COUNT_TOKENS):
            planner.handle(events.Sent(call.at, plan))
            call.planned = Planned(lane, lineage, request, plan)
            lane.in_flight += 1
        call.outgoing = outgoing

    def should_resend(self, call: ClientCall, status: int) -> bool:
        """Whether the original should go out in place of a changed request that failed."""
        if not call.is_changed:
            return False
        with self.failing_open(call):
            if planned := call.planned:
                return bool(planned.lane.session.planner.handle(events.Failed(self.clock.now(), planned.plan, status)))
        return 400 <= status < 500 and status != 429

    @staticmethod
    def resend(call: ClientCall, status: int, message: str) -> None:
        call.outgoing = call.original
        call.refusal = (status, message)
        call.faulted = True

    def accepted(self, call: ClientCall, reply: Reply) -> None:
        """Call as soon as the reply reports usage."""
        if not (planned := call.planned) or not reply.usage:
            return
        with self.failing_open(call):
            lane = planned.lane
            event = events.Accepted(call.at, planned.plan, reply.usage, refusal=call.refusal)
            if call.refusal:
                log.warning("the upstream failed a planned request with %d, and took the original", call.refusal[0])
            planned.plan = _plan_in(lane.session.planner.handle(event))
            planned.is_accepted = True
            if not planned.plan.traits.side:
                lane.request = planned.request
                lane.plan = planned.plan
                lane.reply = reply
                login = Login(call.route, call.head.target, call.original.headers)
                lane.login = None if call.head.is_subscription else login
                self.memory.reschedule(lane.session, lane)

    def finished(self, call: ClientCall, reply: Reply | None) -> None:
        """`reply` is None if the API did not accept the request."""
        is_recorded = False
        if planned := call.planned:
            lane = planned.lane
            now = self.clock.now()
            lane.in_flight -= 1
            with self.failing_open(call):
                if reply and planned.is_accepted:
                    answered = events.Answered(now, planned.plan, reply, is_fallback=call.faulted)
                    is_recorded = bool(self.tell(lane.session, answered))
                    self.memory.save(lane.session, planned.lineage if planned.lineage is lane.lineage else None)
                else:
                    lane.session.planner.handle(events.Dropped(now, planned.plan))
                self.memory.reschedule(lane.session, lane)
        if not is_recorded and (call.faulted or (reply and reply.usage and any(reply.usage))):
            self._record_unplanned(call, reply)
        self.memory.evict()

    def _record_unplanned(self, call: ClientCall, reply: Reply | None) -> None:
        head = call.head
        turns = [Turn(call.at, head.session, head.agent, kind="fault", subscription=head.is_subscription)]
        if reply and reply.billed:
            sent = Sending(self.knowledge.models[reply.model], FIVE_MINUTES)
            observed = Observed(
                at=call.at,
                session=head.session,
                agent=head.agent,
                source="proxy",
                role=Role.TURN,
                billed=reply.billed,
                sent=sent,
                plain=sent,
                message_id=reply.id or None,
                subscription=head.is_subscription,
            )
            turns = entry.enter(observed, self.knowledge.models).turns
        turns[0].fallbacks = int(call.faulted)
        for turn in turns:
            self.record(turn)
