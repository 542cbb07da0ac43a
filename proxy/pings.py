"""Sends the pings that sessions order."""

from __future__ import annotations

import asyncio

from cachelane.planner import events
from cachelane.planner.state import Ping
from cachelane.proxy import wire
from cachelane.proxy.memory import Held
from cachelane.proxy.relay import read_whole
from cachelane.proxy.traffic import Traffic
from cachelane.proxy.upstream import Upstream, UpstreamError

TIMEOUT_SECONDS = 15


async def _send(traffic: Traffic, upstream: Upstream, held: Held, ping: Ping) -> events.Pinged:
    lane, result = traffic.memory.lanes.get((held.identity, ping.plan.agent)), events.Pinged(0, ping, events.NO_ANSWER)
    if lane and lane.login and lane.request:
        route, target, headers = lane.login
        outgoing = wire.outgoing(lane.request, headers, ping.plan, ping=True)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), upstream.open(route, b"POST", target, *outgoing) as response:
                reply, wait = await read_whole(response), response.header("retry-after")
            result.status, result.usage, result.message = response.status, reply.usage, reply.error
            result.retry_after = int(wait[:9]) if wait.isascii() and wait.isdigit() else 0
        except UpstreamError:
            pass
        except TimeoutError:
            result.status = events.TIMED_OUT
    result.at = traffic.clock.now()
    return result


async def _ping(traffic: Traffic, upstream: Upstream, held: Held, ping: Ping) -> None:
    with traffic.failing_open():
        traffic.tell(held, await _send(traffic, upstream, held, ping))
        lane = traffic.memory.lanes.get((held.identity, ping.plan.agent))
        traffic.memory.save(held, lane.lineage if lane and not lane.lock.locked() else None)
        traffic.memory.reschedule(held)


async def send_due(traffic: Traffic, upstream: Upstream) -> None:
    for _ in range(2):  # a probe is followed at once by the ping that it cleared
        now, pings = traffic.clock.now(), []
        for held in [held for held in traffic.memory.sessions.values() if held.due <= now]:
            with traffic.failing_open():
                held.due = float("inf")
                orders = held.session.handle(events.Ticked(now))
                pings += [_ping(traffic, upstream, held, order) for order in orders if isinstance(order, Ping)]
                traffic.memory.reschedule(held)
        await asyncio.gather(*pings)
