"""Relays one exchange: the request out, and the reply back chunk by chunk, as it came."""

from __future__ import annotations

import asyncio

from cachelane.formats.reply import ReplyReader
from cachelane.proxy import wire
from cachelane.proxy.logs import log
from cachelane.proxy.server import Exchange
from cachelane.proxy.traffic import Call, Traffic
from cachelane.proxy.upstream import Response, Upstream, UpstreamError

_REFUSALS = 400, 422


def reader_for(response: Response) -> ReplyReader:
    return ReplyReader(response.header("content-type"), response.header("content-encoding"))


async def read_whole(response: Response) -> ReplyReader:
    reader = reader_for(response)
    async for chunk in response.chunks():
        reader.feed(chunk)
    reader.close()
    return reader


class Relay:
    def __init__(self, exchange: Exchange, base: str, upstream: Upstream, traffic: Traffic) -> None:
        self._exchange, self._base, self._upstream, self._traffic = exchange, base, upstream, traffic
        self._started = False
        self._reader: ReplyReader | None = None

    async def run(self) -> None:
        exchange, call = self._exchange, None
        if exchange.method == b"POST" and wire.path_of(exchange).endswith((wire.MESSAGES, wire.COUNT_TOKENS)):
            call = await self._traffic.prepare(exchange, self._base)
        try:
            while not await self._attempt(call):
                pass
        except UpstreamError as error:
            log.warning("upstream %s: %s", self._base, error)
            if not self._started:
                exchange.refuse(502, f"no answer from {self._base} ({error}). `cachelane doctor --probe` may say why.")
        finally:
            if self._reader:
                self._reader.close()
            if call:  # after whatever else is ready to run: the bookkeeping is never urgent
                asyncio.get_running_loop().call_soon(self._traffic.finished, call, self._reader)

    async def _attempt(self, call: Call | None) -> bool:
        """False if the API refused our changes, and the original must be sent in their place."""
        exchange = self._exchange
        headers, body = call.outgoing if call else (exchange.headers, exchange.body)
        async with self._upstream.open(self._base, exchange.method, exchange.target, headers, body) as response:
            if call and call.is_changed and response.status in _REFUSALS:
                self._traffic.refused(call, (await read_whole(response)).error)
                return False
            exchange.start(response.status, response.headers, response.reason)
            self._started = True
            await self._stream(response, call if response.status == 200 else None)
        return True

    async def _stream(self, response: Response, call: Call | None) -> None:
        reader = None
        async for chunk in response.chunks():
            await self._exchange.write(chunk)
            if call and not reader:
                reader = self._reader = reader_for(response)
                self._traffic.accepted(call, reader)
            if reader:
                reader.feed(chunk)
        is_events = response.header("content-type").startswith("text/event-stream")
        if reader and is_events and response.ends_by_closing and not (reader.whole or reader.error):
            raise UpstreamError("the stream ended early")
        self._exchange.finish()
