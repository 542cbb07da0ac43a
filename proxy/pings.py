"""Sends the pings that the planner asks for."""

from __future__ import annotations

import asyncio
import math

from cachelane.core.reply import Reply
from cachelane.planner import keepalive, outcome
from cachelane.proxy import wire
from cachelane.proxy.lanes import Lane, Login
from cachelane.proxy.logs import log
from cachelane.proxy.relay import read_whole
from cachelane.proxy.traffic import Traffic
from cachelane.proxy.upstream import Upstream, UpstreamError

TIMEOUT_SECONDS, RETRY_SECONDS = 15, 2
_NO_ANSWER = 0


def take_due(traffic: Traffic) -> list[Lane]:
    now = traffic.clock.now()
    due = [lane for lane in traffic.lanes.held.values() if lane.ping_due <= now and not lane.unanswered]
    for lane in due:
        lane.ping_due = math.inf
    return due


async def _send(upstream: Upstream, login: Login, outgoing: wire.Outgoing) -> tuple[int, Reply]:
    try:
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            upstream.open(login.upstream, b"POST", login.target, *outgoing) as response,
        ):
            return response.status, await read_whole(response)
    except (UpstreamError, TimeoutError):
        return _NO_ANSWER, Reply()


async def ping(traffic: Traffic, upstream: Upstream, lane: Lane) -> None:
    thread, login, request, lineage, clock = lane.thread, lane.login, lane.request, lane.lineage, traffic.clock
    with traffic.failing_open():
        if not (login and request and lineage) or keepalive.due(traffic.planner, thread) > clock.now():
            traffic.schedule(lane)
            return
        paused = thread.plan
        if planned := keepalive.decide(traffic.planner, thread, clock.now()):
            outgoing = wire.outgoing(request, login.headers, planned.plan, ping=True)
            status, reply = await _send(upstream, login, outgoing)
            if status in (_NO_ANSWER, 408, 429) or status >= 500:
                await asyncio.sleep(RETRY_SECONDS)
                if thread.plan is paused and thread.may_ping and clock.now() < planned.deadline:
                    status, reply = await _send(upstream, login, outgoing)
            if status == 200 and reply.usage:
                traffic.record(outcome.pinged(thread, planned.plan, reply.usage))
            elif thread.plan is paused:
                log.warning("a ping failed with status %d", status)
                outcome.ping_refused(thread, planned.plan, status)
            traffic.lanes.save(lineage, clock.now())
        traffic.schedule(lane)
