"""Sends the pings that the planner asks for."""

from __future__ import annotations

import asyncio
import math

from cachelane.core.reply import Reply
from cachelane.planner import outcome
from cachelane.planner.moves import ping as keepalive
from cachelane.proxy import wire
from cachelane.proxy.lanes import Lane, Login
from cachelane.proxy.logs import log
from cachelane.proxy.relay import read_whole
from cachelane.proxy.traffic import Traffic
from cachelane.proxy.upstream import Upstream, UpstreamError

TIMEOUT_SECONDS, RETRY_SECONDS = 15, 2
_UNREACHABLE, _TIMED_OUT = 0, 1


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
    except UpstreamError:
        return _UNREACHABLE, Reply()
    except TimeoutError:
        return _TIMED_OUT, Reply()


async def ping(traffic: Traffic, upstream: Upstream, lane: Lane) -> None:
    thread, login, request, lineage, clock = lane.thread, lane.login, lane.request, lane.lineage, traffic.clock
    with traffic.failing_open():
        if not (login and request and lineage) or keepalive.due(traffic.planner, thread) > clock.now():
            traffic.schedule(lane)
            return
        paused = thread.plan
        if planned := keepalive.decide(traffic.planner, thread, clock.now()):
            outgoing = wire.outgoing(request, login.headers, planned.plan, ping=True)
            for is_retry in False, True:
                status, reply = await _send(upstream, login, outgoing)
                if status == _TIMED_OUT:
                    traffic.record(outcome.ping_timed_out(thread, planned.plan))
                if is_retry or not (status in (_UNREACHABLE, _TIMED_OUT, 408, 429) or status >= 500):
                    break
                await asyncio.sleep(RETRY_SECONDS)
                if thread.plan is not paused or not keepalive.may_retry(thread, planned, clock.now()):
                    break
            if status == 200 and reply.usage:
                traffic.record(outcome.pinged(thread, planned.plan, reply.usage))
            elif thread.plan is paused:
                log.warning("a ping failed with status %d", status)
                outcome.ping_refused(thread, planned.plan, status)
            traffic.lanes.save(lineage, clock.now())
        traffic.schedule(lane)
