"""Plain asyncio streams under httpcore. Its default, anyio, doubles the cost of relaying a chunk."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Iterable
from typing import Any

import httpcore

CONNECT_SECONDS = 30
_WRITE_BYTES = 256 << 10


class _Reader(asyncio.StreamReader):
    has_ended = False  # unlike at_eof, true even with bytes left unread

    def feed_eof(self) -> None:
        self.has_ended = True
        super().feed_eof()


class Stream(httpcore.AsyncNetworkStream):
    """It has no timeouts of its own: a client that gives up cancels its request, and TCP notices a dead peer."""

    def __init__(self, reader: _Reader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return await self._reader.read(max_bytes)
        except OSError as error:
            raise httpcore.ReadError(error) from error

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        try:
            for start in range(0, len(buffer), _WRITE_BYTES):
                if start:
                    await asyncio.sleep(0)  # other streams get their turn
                self._writer.write(buffer[start : start + _WRITE_BYTES])
                await self._writer.drain()
        except OSError as error:
            raise httpcore.WriteError(error) from error

    async def aclose(self) -> None:
        self._writer.transport.abort()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> Stream:
        try:
            await self._writer.start_tls(
                ssl_context, server_hostname=server_hostname, ssl_handshake_timeout=CONNECT_SECONDS
            )
        except OSError as error:
            await self.aclose()
            raise httpcore.ConnectError(error) from error
        return self

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":  # asked of an idle connection, to learn whether it has gone stale
            return self._reader.has_ended or self._writer.is_closing()
        return self._writer.get_extra_info(info)


class Backend(httpcore.AsyncNetworkBackend):
    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> Stream:
        loop, reader = asyncio.get_running_loop(), _Reader()
        protocol = asyncio.StreamReaderProtocol(reader)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                transport, _ = await loop.create_connection(lambda: protocol, host, port, happy_eyeballs_delay=0.25)
        except OSError as error:
            raise httpcore.ConnectError(str(error) or "timed out") from error
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return Stream(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
