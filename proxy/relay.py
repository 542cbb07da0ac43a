"""Relays one exchange: the request out, and the reply back chunk by chunk, as it came."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from cachelane.formats.reply import ReplyReader
from cachelane.planner.events import NO_ANSWER
from cachelane.proxy import wire
from cachelane.proxy.logs import log
from cachelane.proxy.route import Route, UpstreamError
from cachelane.proxy.server import Exchange
from cachelane.proxy.traffic import ClientCall, Traffic

if TYPE_CHECKING:
    from cachelane.proxy.upstream import Response, Upstream


def reader_for(response: Response) -> ReplyReader:
    return ReplyReader(response.header("content-type"), response.header("content-encoding"))


async def read_whole(response: Response) -> ReplyReader:
    reader = reader_for(response)
    async for chunk in response.chunks():
        reader.feed(chunk)
    reader.close()
    return reader


class Relay:
    def __init__(
        self, exchange: Exchange, head: wire.RequestHead, route: Route, upstream: Upstream, traffic: Traffic
    ) -> None:
        self._exchange = exchange
        self._head = head
        self._route = route
        self._upstream = upstream
        self._traffic = traffic
        self._original = wire.Outgoing(exchange.headers, exchange.body)
        self._started = False
        self._reader: ReplyReader | None = None

    async def run(self, on_headers: Callable[[Response], object]) -> None:
        exchange = self._exchange
        call = None
        if exchange.method == b"POST" and self._head.path.endswith((wire.MESSAGES, wire.COUNT_TOKENS)):
            call = await self._traffic.prepare(self._head, self._route, self._original)
        try:
            if not await self._attempt(call, on_headers):
                await self._attempt(call, on_headers)  # the original, which is never sent twice
        except UpstreamError as error:
            base = self._route.upstream
            log.warning("upstream %s: %s", base, error)
            if not self._started:
                exchange.refuse(502, f"no answer from {base} ({error}). `cachelane doctor --probe` may say why.")
        finally:
            if call:  # after whatever else is ready to run: the bookkeeping is never urgent
                asyncio.get_running_loop().call_soon(self._finish, call)

    def _finish(self, call: ClientCall) -> None:
        if (reader := self._reader) and not reader.billed:
            reader.close()
            self._traffic.accepted(call, reader)
        self._traffic.finished(call, reader)

    async def _attempt(self, call: ClientCall | None, on_headers: Callable[[Response], object]) -> bool:
        """False if the upstream did not take our changes, and the original must be sent in their place."""
        exchange = self._exchange
        traffic = self._traffic
        outgoing = call.outgoing if call else self._original
        try:
            async with self._upstream.open(self._route, exchange.method, self._head.target, *outgoing) as response:
                if call and response.status >= 400 and traffic.should_resend(call, response.status):
                    traffic.resend(call, response.status, (await read_whole(response)).error)
                    return False
                exchange.start(response.status, response.headers, response.reason)
                self._started = True
                await self._stream(response, call if response.status == 200 else None)
                on_headers(response)
        except UpstreamError:
            if self._started or not call or not traffic.should_resend(call, NO_ANSWER):
                raise
            traffic.resend(call, NO_ANSWER, "")
            return False
        return True

    async def _stream(self, response: Response, call: ClientCall | None) -> None:
        reader = reader_for(response) if call else None
        self._reader = reader
        async for chunk in response.chunks():
            await self._exchange.write(chunk)
            if call and reader:
                had_usage = reader.billed
                reader.feed(chunk)
                if not had_usage:
                    self._traffic.accepted(call, reader)
        is_events = response.header("content-type").startswith("text/event-stream")
        if reader and is_events and response.ends_by_closing and not (reader.whole or reader.error):
            raise UpstreamError("the stream ended early")
        self._exchange.finish()
