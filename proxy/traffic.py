"""Takes each Messages request through the planner, behind the one fail-open boundary."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cachelane.core.models import ModelTable
from cachelane.core.reply import Reply
from cachelane.core.turn import Turn, unaided_turn
from cachelane.core.usage import TOKEN_CLASSES, Usage
from cachelane.formats.request import Request, TooMuchToRead, parse
from cachelane.planner import explanation, outcome
from cachelane.planner.moves import ping as keepalive
from cachelane.planner.planning import Planner
from cachelane.planner.state import Plan, Traits, presume_warm
from cachelane.proxy import wire
from cachelane.proxy.clock import Clock
from cachelane.proxy.lanes import Lane, Lanes, Lineage, Login, root_of
from cachelane.proxy.logs import log
from cachelane.proxy.server import Exchange
from cachelane.proxy.storage import Storage
from cachelane.store import ledger

# More new input than this is read in a thread, so that other streams keep flowing.
INLINE_BYTES, INLINE_TOKENS = 256 << 10, 80_000


@dataclass(slots=True)
class Planned:
    lane: Lane
    lineage: Lineage
    request: Request
    plan: Plan
    record: Turn | None = None
    pinged: bool = False


@dataclass(slots=True)
class Call:
    """One client request on its way. Without `planned`, it goes out as it came."""

    exchange: Exchange
    upstream: str
    at: float
    outgoing: wire.Outgoing
    planned: Planned | None = None
    faulted: bool = False
    refusal: str | None = None  # what the API said against the planned form

    @property
    def is_changed(self) -> bool:
        return self.outgoing.body is not self.exchange.body


async def _parsed(body: bytes, previous: Request | None) -> Request:
    try:
        return parse(body, previous, INLINE_BYTES)
    except TooMuchToRead:
        return await asyncio.to_thread(parse, body, previous)


class Traffic:
    def __init__(self, planner: Planner, models: ModelTable, lanes: Lanes, storage: Storage, clock: Clock) -> None:
        self.planner, self.models, self.lanes, self.storage, self.clock = planner, models, lanes, storage, clock

    @contextmanager
    def failing_open(self, call: Call | None = None) -> Iterator[None]:
        try:
            yield
        except Exception:  # noqa: BLE001 - no fault of ours may fail a request
            log.exception("passed a request on unplanned")
            if call:
                call.faulted = True

    async def prepare(self, exchange: Exchange, upstream: str) -> Call:
        call = Call(exchange, upstream, self.clock.now(), wire.Outgoing(exchange.headers, exchange.body))
        with self.failing_open(call):
            session, agent = wire.label_of(exchange)
            if session == wire.NO_SESSION:
                recent = self.lanes.of_session(session)
                request = await _parsed(exchange.body, recent[-1].parsed if recent else None)
                lane = self.lanes.lane(session, agent, call.at, root_of(request.prompt))
            else:
                lane = self.lanes.lane(session, agent, call.at)
                request = await _parsed(exchange.body, lane.parsed)
            if "thread" not in request.fields:  # it holds only the new messages
                async with lane.lock:
                    await self._plan(call, lane, request)
        return call

    async def _plan(self, call: Call, lane: Lane, request: Request) -> None:
        prompt, traits = request.prompt, wire.traits_of(call.exchange, request)
        login = "subscription" if traits.subscription else "key"
        lineage = await self.lanes.lineage(lane, prompt, f"{call.upstream} {prompt.model} {login}", self.models)
        conversation = lineage.conversation
        presume_warm(conversation, lane.thread, prompt, call.at)
        plan = await self._made(lineage, request, traits, call.at, decide=not self.storage.problem)
        if not traits.side:
            if not await self.lanes.freeze(lineage, plan.effect.frozen, call.at):
                conversation.shrinker.restart()
                plan = await self._made(lineage, request, traits, call.at, decide=False)
            lane.lineage, lane.parsed = lineage, request
        outgoing = wire.outgoing(request, call.exchange.headers, plan)
        if not wire.path_of(call.exchange).endswith(wire.COUNT_TOKENS):
            outcome.adopt(plan)
            lane.unanswered += not traits.side
            call.planned = Planned(lane, lineage, request, plan)
        call.outgoing = outgoing

    async def _made(self, lineage: Lineage, request: Request, traits: Traits, now: float, *, decide: bool) -> Plan:
        arguments = lineage.conversation, request.prompt, traits, now
        if lineage.conversation.references.unread_tokens(request.prompt) > INLINE_TOKENS:
            return await asyncio.to_thread(self.planner.plan, *arguments, decide=decide)
        return self.planner.plan(*arguments, decide=decide)

    def refused(self, call: Call, message: str) -> None:
        """The API refused what we made of the request, so the original goes out instead."""
        call.outgoing = wire.Outgoing(call.exchange.headers, call.exchange.body)
        call.refusal, call.faulted = message, True

    def accepted(self, call: Call, reply: Reply) -> None:
        planned = call.planned
        if not planned:
            return
        with self.failing_open(call):
            lane, plan = planned.lane, planned.plan
            if call.refusal is not None:
                outcome.rejected(plan, call.refusal)
                log.warning("the API refused a planned request and took the original")
                plan = planned.plan = self.planner.untouched(plan.conversation, plan.prompt, plan.traits, plan.at)
            planned.pinged = lane.thread.pings > 0
            planned.record = outcome.accepted(self.planner.habits, lane.thread, plan)
            if not plan.traits.side:
                lane.unanswered -= 1
                lane.request, lane.reply = planned.request, reply
                login = Login(call.upstream, call.exchange.target, call.exchange.headers)
                lane.login = None if plan.traits.subscription else login
                self.schedule(lane)

    def finished(self, call: Call, reply: Reply | None) -> None:
        """`reply` is None if the API did not accept the request."""
        planned = call.planned
        if planned and not planned.record and not planned.plan.traits.side:
            planned.lane.unanswered -= 1
        record = None
        with self.failing_open(call):
            if planned and planned.record and reply:
                record = self._settle(call, planned, planned.record, reply)
        if not record and (call.faulted or (reply and reply.usage)):
            record = Turn(call.at, *wire.label_of(call.exchange), "fault")
            if reply and reply.usage:
                record.kind, record.model, record.usage = "turn", reply.model, reply.usage
                record.message_id = reply.id or None
                unaided_turn(self.models[reply.model], record)
        if record:
            record.fallbacks, record.subscription = int(call.faulted), wire.is_subscription(call.exchange)
            self.record(record)
        self.lanes.evict(self.clock.now())

    def _settle(self, call: Call, planned: Planned, record: Turn, reply: Reply) -> Turn | None:
        lane, plan = planned.lane, planned.plan
        predicted = dict(zip(TOKEN_CLASSES[:4], plan.predicted, strict=False))
        outcome.answered(self.planner.habits, lane.thread, plan, reply, record, pinged=planned.pinged)
        if call.exchange.header(b"x-claude-code-request-class") == "compaction" and reply.whole:
            lane.thread.compacted, lane.thread.may_ping = True, False  # nothing will read the old history again
        self.schedule(lane)
        self.lanes.save(planned.lineage, plan.at, with_state=planned.lineage is lane.lineage)
        if record.usage == Usage():
            return None
        if not plan.traits.side:
            record.detail = explanation.describe(self.planner, plan, predicted)
        return record

    def schedule(self, lane: Lane) -> None:
        lane.ping_due = keepalive.due(self.planner, lane.thread) if lane.login else math.inf
        if lane.ping_due == math.inf:
            lane.login = None

    def record(self, turn: Turn) -> None:
        self.storage.later(lambda db: ledger.add_turn(db, turn))
