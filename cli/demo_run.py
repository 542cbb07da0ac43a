"""Runs the generated session through the real proxy to the stand-in API, on loopback, in a throwaway home."""

from __future__ import annotations

import asyncio
import os
import tempfile
from typing import Any
from unittest import mock

from cachelane.core.bill import DOLLARS
from cachelane.core.config import Config, upstream_settings
from cachelane.core.usage import Usage
from cachelane.proxy.clock import Clock
from cachelane.proxy.relay import read_whole
from cachelane.proxy.route import Route
from cachelane.proxy.server import Exchange, Server
from cachelane.proxy.service import Service
from cachelane.simulate.api import Api, Json
from cachelane.simulate.chat import Chat, working_day
from cachelane.store import database, stats
from cachelane.store.models import load_models
from cachelane.store.scope import Scope

TICK_SECONDS, EVENING_SECONDS = 10, 6 * 3600


async def pass_time(service: Service, seconds: float) -> None:
    for tick in [TICK_SECONDS] * int(seconds // TICK_SECONDS) + [seconds % TICK_SECONDS]:
        service.clock.skip(tick)
        await service.send_due_pings()


async def _run() -> dict[str, Any]:
    clock, chat = Clock(), Chat()
    proxied, direct = Api(clock.now), Api(clock.now)
    reply: list[Json] = []

    async def serve(exchange: Exchange) -> None:
        status, kind, body = proxied.answer(exchange.body, lambda: reply)
        exchange.start(status, [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))])
        await exchange.write(body)
        exchange.finish()

    api = Server(serve)
    service = Service(Config(), upstream_settings(f"http://127.0.0.1:{await api.listen('127.0.0.1', 0)}"), clock)
    await service.start()
    proxy = Server(service.relay)
    route = Route(f"http://127.0.0.1:{await proxy.listen('127.0.0.1', 0)}", {})
    headers = [(name.encode(), value.encode()) for name, value in chat.headers().items()]
    for pause, reply[:] in working_day(chat):
        await pass_time(service, pause)
        direct.bill(body := chat.body())
        async with service.upstream.open(route, b"POST", b"/v1/messages", headers, body) as response:
            await read_whole(response)
    await pass_time(service, EVENING_SECONDS)  # the pings after the last request are paid for too
    await service.close()
    for server in proxy, api:
        server.stop_listening()
        await server.drained()
    model = load_models()[chat.model]
    inputs = {
        name: sum(DOLLARS.price(model, usage, clock.now()) for usage in side.bills)
        for name, side in (("direct", direct), ("cachelane", proxied))
    }
    summary = database.read(lambda db: stats.summary(db, Scope()))
    output = DOLLARS.price(model, Usage(output=summary["tokens"]["output"]), clock.now())
    return {
        "generated": True,
        "model": chat.model,
        "input_usd": inputs,
        "usd": {name: bill + output for name, bill in inputs.items()},
        "saved_ratio": 1 - inputs["cachelane"] / inputs["direct"],
        "saved_share": 1 - (inputs["cachelane"] + output) / (inputs["direct"] + output),
        "stats": summary,
    }


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, CACHELANE_HOME=home, no_proxy="*"):
        return asyncio.run(_run())
