"""Every outgoing call, by the way that its Claude Code process would have taken. Only this module knows httpcore."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import certifi
import httpcore
import truststore

from cachelane.proxy.server import Headers
from cachelane.proxy.sockets import Backend
from cachelane.store import files
from cachelane.store.network import PROXY

POOL_SECONDS = 50  # below the idle limits of common load balancers
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_OURS_TO_SET = frozenset({b"host", b"content-length", b"expect"})
_EXTRA_CA_VARIABLES = "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"
_CERT, _KEY = "CLAUDE_CODE_CLIENT_CERT", "CLAUDE_CODE_CLIENT_KEY"
_FAULTS = httpcore.NetworkError, httpcore.ProtocolError, httpcore.ProxyError, httpcore.UnsupportedProtocol, OSError


class UpstreamError(Exception):
    """The upstream could not be reached, or broke off."""


class Route(NamedTuple):
    upstream: str
    network: Mapping[str, str]


def end_to_end(headers: Headers, also_drop: frozenset[bytes] = frozenset()) -> Headers:
    listed = {
        name.strip() for key, value in headers if key.lower() == b"connection" for name in value.lower().split(b",")
    }
    dropped = _HOP_BY_HOP | listed | also_drop
    return [(key, value) for key, value in headers if key.lower() not in dropped]


def _tls(network: Mapping[str, str]) -> ssl.SSLContext:
    """The system's roots, the public ones, and any extra ones: each adds to the others."""
    stores = {name.strip() for name in network.get("CLAUDE_CODE_CERT_STORE", "").lower().split(",")}
    stores = stores & {"bundled", "system"} or {"bundled", "system"}
    context = (truststore.SSLContext if "system" in stores else ssl.SSLContext)(ssl.PROTOCOL_TLS_CLIENT)
    for path in [certifi.where()] * ("bundled" in stores) + [network.get(name) for name in _EXTRA_CA_VARIABLES]:
        with suppress(OSError):  # Claude Code goes on without a file that it cannot load
            if path:
                context.load_verify_locations(path)
    if network.get("NODE_TLS_REJECT_UNAUTHORIZED") == "0":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if _CERT in network:
        try:
            context.load_cert_chain(network[_CERT], network.get(_KEY), lambda: network.get(f"{_KEY}_PASSPHRASE", ""))
        except OSError as error:
            raise UpstreamError(f"{_CERT} and its key cannot be loaded: {error.strerror}") from error
    return context


def _proxy(network: Mapping[str, str]) -> httpcore.Proxy | None:
    if not (address := network.get(PROXY)):
        return None
    parts = urlsplit(address if "://" in address else f"http://{address}")
    if parts.scheme not in ("http", "https"):
        raise UpstreamError("HTTPS_PROXY must name an HTTP proxy")
    login = (unquote(parts.username).encode(), unquote(parts.password or "").encode()) if parts.username else None
    url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return httpcore.Proxy(url, login, ssl_context=_tls(network) if parts.scheme == "https" else None)


class Response:
    def __init__(self, response: httpcore.Response) -> None:
        self.status, self._response = response.status, response
        self.reason: bytes = response.extensions.get("reason_phrase", b"")
        self.headers = end_to_end(response.headers)
        self._named = {name.lower(): value for name, value in response.headers}

    def header(self, name: str) -> str:
        return self._named.get(name.encode(), b"").decode("latin-1")

    @property
    def ends_by_closing(self) -> bool:
        return not self.header("content-length") and not self.header("transfer-encoding")

    def chunks(self) -> AsyncIterator[bytes]:
        """The body as it came, still compressed."""
        return self._response.aiter_stream()


class Upstream:
    def __init__(self) -> None:
        self._pools: dict[object, tuple[object, httpcore.AsyncConnectionPool]] = {}
        self._active, self._used_at = 0, time.time()

    def _pool(self, route: Route) -> httpcore.AsyncConnectionPool:
        network, is_secure = route.network, route.upstream.startswith("https:")
        key, stamps = (
            (is_secure, *sorted(network.items())),
            [files.stamp(network[n]) for n in (_CERT, _KEY) if n in network],
        )
        known = self._pools.get(key)
        if not known or known[0] != stamps:  # a certificate is rotated by replacing its files
            try:
                context = _tls(network) if is_secure else None
            except UpstreamError:
                if not known:
                    raise
                return known[1]  # half of the pair is written
            pool = httpcore.AsyncConnectionPool(
                ssl_context=context,
                proxy=_proxy(network),
                max_connections=None,
                max_keepalive_connections=16,
                keepalive_expiry=POOL_SECONDS,
                network_backend=Backend(),
            )
            known = self._pools[key] = stamps, pool
        return known[1]

    def prepare(self, route: Route) -> None:
        """Loads the certificates now, and not during the first request. Any fault shows again when it is sent."""
        with suppress(UpstreamError, ValueError):
            self._pool(route)

    @asynccontextmanager
    async def open(
        self, route: Route, method: bytes, target: bytes, headers: Headers, body: bytes
    ) -> AsyncIterator[Response]:
        """Sends once, and never retries. Raises UpstreamError, also while the body is being read."""
        if not self._active and time.time() - self._used_at > POOL_SECONDS:
            await self.close()  # the pool's own clock stops while the machine sleeps
        self._active += 1
        try:
            response = await self._send(route, method, target, headers, body)
            try:
                yield Response(response)
            finally:
                await response.aclose()
        except _FAULTS as error:
            # A protocol error may quote a header, and so a key.
            detail = "" if isinstance(error, httpcore.ProtocolError) or not str(error) else f": {error}"
            raise UpstreamError(type(error).__name__ + detail) from error
        finally:
            self._active, self._used_at = self._active - 1, time.time()

    async def _send(
        self, route: Route, method: bytes, target: bytes, headers: Headers, body: bytes
    ) -> httpcore.Response:
        try:
            parts, pool = urlsplit(route.upstream), self._pool(route)
            host, authority = ((name or "").encode("idna") for name in (parts.hostname, parts.netloc))
            path = parts.path.encode() + (f"?{parts.query}".encode() if parts.query else b"") + target
            url = httpcore.URL(scheme=parts.scheme, host=host, port=parts.port, target=path or b"/")
        except ValueError as error:
            raise UpstreamError("the upstream or the outbound proxy is not a valid URL") from error
        has_length = body or any(key.lower() == b"content-length" for key, _ in headers)
        length = [(b"content-length", b"%d" % len(body))] if has_length else []
        sent = [(b"host", authority), *end_to_end(headers, _OURS_TO_SET), *length]
        return await pool.handle_async_request(httpcore.Request(method, url, headers=sent, content=body))

    async def close(self) -> None:
        """Closes every connection. The pools stay usable."""
        for _, pool in list(self._pools.values()):
            await pool.aclose()


async def probe(route: Route) -> int | str:
    """The status that the upstream answers a keyless request with, or why it does not."""
    upstream = Upstream()
    try:
        async with asyncio.timeout(15), upstream.open(route, b"HEAD", b"/api/hello", [], b"") as response:
            return response.status
    except (UpstreamError, TimeoutError) as error:
        return str(error) or "timed out"
    finally:
        await upstream.close()
