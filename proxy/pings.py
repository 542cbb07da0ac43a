"""Sends the pings that sessions order."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from cachelane.planner import events
from cachelane.planner.state import Ping
from cachelane.proxy import wire
from cachelane.proxy.memory import OpenSession
from cachelane.proxy.relay import read_whole
from cachelane.proxy.route import UpstreamError
from cachelane.proxy.traffic import Traffic

if TYPE_CHECKING:
    from cachelane.proxy.upstream import Upstream

TIMEOUT_SECONDS = 15


async def _send(traffic: Traffic, upstream: Upstream, session: OpenSession, ping: Ping) -> events.Pinged:
    lane = traffic.memory.lanes.get((session.identity, ping.plan.agent))
    if not lane or not lane.login or not lane.request:
        return events.Pinged(traffic.clock.now(), ping, events.NO_ANSWER)
    route, target, headers = lane.login
    outgoing = wire.outgoing(lane.request, headers, ping.plan, ping=True)
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), upstream.open(route, b"POST", target, *outgoing) as response:
            reply = await read_whole(response)
    except UpstreamError:
        return events.Pinged(traffic.clock.now(), ping, events.NO_ANSWER)
    except TimeoutError:
        return events.Pinged(traffic.clock.now(), ping, events.TIMED_OUT)
    wait = response.header("retry-after")
    return events.Pinged(
        at=traffic.clock.now(),
        ping=ping,
        status=response.status,
        usage=reply.usage,
        message=reply.error,
        retry_after=int(wait[:9]) if wait.isascii() and wait.isdigit() else 0,
    )


async def _ping(traffic: Traffic, upstream: Upstream, session: OpenSession, ping: Ping) -> None:
    with traffic.failing_open():
        traffic.tell(session, await _send(traffic, upstream, session, ping))
        lane = traffic.memory.lanes.get((session.identity, ping.plan.agent))
        traffic.memory.save(session, lane.lineage if lane and not lane.lock.locked() else None)
        traffic.memory.reschedule(session)


async def send_due(traffic: Traffic, upstream: Upstream) -> None:
    for _ in range(2):  # a probe is followed at once by the ping that it cleared
        now = traffic.clock.now()
        pings = []
        for session in [session for session in traffic.memory.sessions.values() if session.due <= now]:
            with traffic.failing_open():
                session.due = float("inf")
                orders = session.planner.handle(events.Ticked(now))
                pings += [_ping(traffic, upstream, session, order) for order in orders if isinstance(order, Ping)]
                traffic.memory.reschedule(session)
        await asyncio.gather(*pings)
