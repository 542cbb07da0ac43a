"""The loopback HTTP/1.1 server: one object per connection, one per exchange."""

from __future__ import annotations

import asyncio
import io
import json
import socket
import struct
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Protocol, cast

import h11

from cachelane.proxy.logs import log

LARGEST_BODY = 128 << 20  # the API's own limit
LARGEST_HEAD = 256 << 10
IDLE_SECONDS = 600  # longer than any client keeps a connection, so that we never close one as it is reused
LINGER_SECONDS = 10
_LOOPBACK_NAMES = b"127.0.0.1", b"localhost", b"[::1]"
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    413: "request_too_large",
}

Headers = list[tuple[bytes, bytes]]


class Observer(Protocol):
    """Is shown a relayed reply as it is sent."""

    def start(self, status: int, headers: Headers) -> None: ...

    def write(self, chunk: bytes) -> None: ...

    def finish(self) -> None: ...


class Exchange:
    def __init__(self, connection: Connection, head: h11.Request) -> None:
        self.connection = connection
        self.method = head.method
        self.target = head.target
        self.port = connection.port
        self.headers: Headers = list(head.headers.raw_items())
        self.named = dict(head.headers)  # by lower-case name
        self.body = b""
        self.observer: Observer | None = None

    def start(self, status: int, headers: Headers, reason: bytes = b"") -> None:
        if self.observer:
            self.observer.start(status, headers)
        self.connection.send(h11.Response(status_code=status, headers=headers, reason=reason))

    async def write(self, chunk: bytes) -> None:
        if self.observer:
            self.observer.write(chunk)
        self.connection.send(h11.Data(data=chunk))
        await self.connection.writable.wait()

    def finish(self) -> None:
        """An exchange that returns without calling this is cut off, so the client sees that it broke."""
        if self.observer:
            self.observer.finish()
        self.connection.send(h11.EndOfMessage())

    def answer(self, status: int, value: object) -> None:
        self.connection.answer(status, value, with_body=self.method != b"HEAD")

    def refuse(self, status: int, message: str) -> None:
        self.answer(status, _error(status, message))


def _error(status: int, message: str) -> object:
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": f"CacheLane: {message}"},
    }


def _objection(exchange: Exchange) -> tuple[int, str] | None:
    host = exchange.named.get(b"host", b"").lower()
    if host not in _LOOPBACK_NAMES and host.rpartition(b":")[0] not in _LOOPBACK_NAMES:
        return 403, "only requests addressed to 127.0.0.1 or localhost are served"
    if b"origin" in exchange.named:
        return 403, "requests from a browser are not served"
    if not exchange.target.startswith(b"/"):
        return 400, "this is a base URL, not an HTTP proxy"
    if int(exchange.named.get(b"content-length", 0)) > LARGEST_BODY:
        return 413, "the request is over the API's limit of 128 MB"
    return None


class Connection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=LARGEST_HEAD)
        self._exchange: Exchange | None = None
        self._body = io.BytesIO()
        self._discarding = False
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.writable = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.port: int = transport.get_extra_info("sockname")[1]
        self.writable.set()
        self._server.connections.add(self)
        self._close_after(IDLE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._close_after(None)
        if self._task:
            self._task.cancel()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def data_received(self, data: bytes) -> None:
        if not self._discarding:
            self._http.receive_data(data)
            self._advance()

    @property
    def is_busy(self) -> bool:
        return self._task is not None

    def close_if_idle(self) -> None:
        if not self._exchange and self._http.their_http_version:  # a fresh connection's request is on its way
            self._transport.close()
        elif not self._exchange:
            self._close_after(1)

    def send(self, *events: h11.Event) -> None:
        data = b"".join([self._http.send(event) or b"" for event in events])
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def answer(self, status: int, value: object, *, with_body: bool = True) -> None:
        body = json.dumps(value).encode()
        headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
        if status == HTTPStatus.PAYMENT_REQUIRED:
            headers.append(("x-should-retry", "false"))
        if self._discarding:
            headers.append(("connection", "close"))
        head = h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase)
        content = [h11.Data(data=body)] if with_body else []
        self.send(head, *content, h11.EndOfMessage())

    def _close_after(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._transport.close) if seconds else None

    def _refuse(self, status: int, message: str) -> None:
        """Closing while the client still sends would reset the connection before it reads why."""
        self._discarding = True
        self._body = io.BytesIO()
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            with_body = not self._exchange or self._exchange.method != b"HEAD"
            self.answer(status, _error(status, message), with_body=with_body)
        self._close_after(LINGER_SECONDS)

    def _advance(self) -> None:
        while not self._discarding:
            if self._task:  # a pipelined request waits its turn
                if self._http.trailing_data[0]:
                    self._transport.pause_reading()
                return
            try:
                event = self._http.next_event()
            except h11.RemoteProtocolError as error:
                self._refuse(error.error_status_hint, "the request is not valid HTTP")
                return
            if isinstance(event, h11.Request):
                self._begin(event)
            elif isinstance(event, h11.Data):
                self._body.write(event.data)
                if self._body.tell() > LARGEST_BODY:
                    self._refuse(413, "the request is over the API's limit of 128 MB")
            elif isinstance(event, h11.EndOfMessage) and self._exchange:
                self._close_after(None)
                self._exchange.body = self._body.getvalue()
                self._body = io.BytesIO()
                self._task = self._server.spawn(self._serve(self._exchange))
            else:
                return

    def _begin(self, head: h11.Request) -> None:
        self._exchange = Exchange(self, head)
        self._close_after(IDLE_SECONDS)
        if objection := _objection(self._exchange):
            self._refuse(*objection)
        elif self._http.they_are_waiting_for_100_continue:
            self.send(h11.InformationalResponse(status_code=100, headers=[]))

    async def _serve(self, exchange: Exchange) -> None:
        try:
            await self._server.handler(exchange)
        finally:
            self._task = None
            self._exchange = None
            self._end_exchange(exchange)

    def _end_exchange(self, exchange: Exchange) -> None:
        if self._transport.is_closing():
            return
        if self._http.our_state is h11.SEND_RESPONSE:
            exchange.refuse(502, "internal error; see cachelane.log")
        if self._http.our_state is h11.SEND_BODY and self._http.their_http_version == b"1.0":
            # Without chunks, an orderly close would pass for the end of the reply.
            self._transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE or self._server.draining:
            self._transport.close()
            return
        self._http.start_next_cycle()
        self._close_after(IDLE_SECONDS)
        self._transport.resume_reading()
        self._advance()


class Server:
    def __init__(self, handler: Callable[[Exchange], Awaitable[None]]) -> None:
        self.handler = handler
        self.connections: set[Connection] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self.listeners: dict[tuple[str, int], asyncio.Server] = {}
        self.draining = False

    async def listen(self, host: str, port: int) -> int:
        loop = asyncio.get_running_loop()
        listener = await loop.create_server(lambda: Connection(self), host, port, backlog=512)
        port = int(listener.sockets[0].getsockname()[1])
        self.listeners[host, port] = listener
        return port

    def spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self.tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("unexpected error", exc_info=error)

    @property
    def is_answering(self) -> bool:
        return any(connection.is_busy for connection in self.connections)

    def stop_listening(self) -> None:
        self.draining = True
        for listener in self.listeners.values():
            listener.close()
        for connection in list(self.connections):
            connection.close_if_idle()

    async def drained(self) -> None:
        while self.connections or self.tasks:
            await asyncio.sleep(0.02)
