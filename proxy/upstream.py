"""Every outgoing call, by the way that its Claude Code process would have taken. It uses httpx's transport alone."""

from __future__ import annotations

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import certifi
import httpx
import truststore

from cachelane.proxy.server import Headers
from cachelane.store import files
from cachelane.store.network import PROXY

CONNECT_SECONDS = 30
POOL_SECONDS = 50  # below the idle limits of common load balancers
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_OURS_TO_SET = frozenset({b"host", b"content-length", b"expect"})
_EXTRA_CA_VARIABLES = "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"
_CERT_STORES = {"bundled", "system"}
_CERT = "CLAUDE_CODE_CLIENT_CERT"
_KEY = "CLAUDE_CODE_CLIENT_KEY"
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=POOL_SECONDS)
_NOTICE_DEAD_PEERS = socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1
_WRITE_BYTES = 256 << 10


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
    chosen = {name.strip() for name in network.get("CLAUDE_CODE_CERT_STORE", "").lower().split(",")}
    stores = chosen & _CERT_STORES or _CERT_STORES
    context = (truststore.SSLContext if "system" in stores else ssl.SSLContext)(ssl.PROTOCOL_TLS_CLIENT)
    authorities = [network[name] for name in _EXTRA_CA_VARIABLES if name in network]
    if "bundled" in stores:
        authorities.append(certifi.where())
    for path in authorities:
        with suppress(OSError):  # Claude Code goes on without a file that it cannot load
            context.load_verify_locations(path)
    if network.get("NODE_TLS_REJECT_UNAUTHORIZED") == "0":
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if _CERT in network:
        try:
            context.load_cert_chain(network[_CERT], network.get(_KEY), lambda: network.get(f"{_KEY}_PASSPHRASE", ""))
        except OSError as error:
            raise UpstreamError(f"{_CERT} and its key cannot be loaded: {error.strerror}") from error
    return context


def _proxy(network: Mapping[str, str]) -> httpx.Proxy | None:
    if not (address := network.get(PROXY)):
        return None
    url = address if "://" in address else f"http://{address}"
    scheme = urlsplit(url).scheme
    if scheme not in ("http", "https"):
        raise UpstreamError("HTTPS_PROXY must name an HTTP proxy")
    return httpx.Proxy(url, ssl_context=_tls(network) if scheme == "https" else None)


class _ExactURL(httpx.URL):
    """httpx would tidy the path and the query, and its `target` extension also replaces that of a proxy's CONNECT."""

    def __init__(self, upstream: str, target: bytes) -> None:
        super().__init__(upstream)
        parts = urlsplit(upstream)
        base = f"{parts.path}?{parts.query}" if parts.query else parts.path
        self._target = base.encode() + target or b"/"

    @property
    def raw_path(self) -> bytes:
        return self._target


class _Body(httpx.AsyncByteStream):
    """In pieces, so that other streams keep flowing while a large one is encrypted and sent."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for start in range(0, len(self._body), _WRITE_BYTES):
            yield self._body[start : start + _WRITE_BYTES]


def _request(upstream: str, method: bytes, target: bytes, headers: Headers, body: bytes) -> httpx.Request:
    url = _ExactURL(upstream, target)
    sent = [(b"host", url.netloc), *end_to_end(headers, _OURS_TO_SET)]
    if body or any(name.lower() == b"content-length" for name, _ in headers):
        sent.append((b"content-length", b"%d" % len(body)))
    # Given a stream, httpx adds no header. A client that gives up cancels its request, so reads need no timeout.
    timeouts = {"connect": CONNECT_SECONDS}
    request = httpx.Request(method.decode(), url, headers=sent, stream=_Body(body), extensions={"timeout": timeouts})
    request.url = url
    return request


class Response:
    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self.status = response.status_code
        self.reason: bytes = response.extensions.get("reason_phrase", b"")
        self.headers = end_to_end(response.headers.raw)
        self._named = {name.lower(): value for name, value in response.headers.raw}

    def header(self, name: str) -> str:
        return self._named.get(name.encode(), b"").decode("latin-1")

    @property
    def ends_by_closing(self) -> bool:
        return not self.header("content-length") and not self.header("transfer-encoding")

    def chunks(self) -> AsyncIterator[bytes]:
        """The body as it came, still compressed."""
        return aiter(cast(httpx.AsyncByteStream, self._response.stream))


class _Pool(NamedTuple):
    transport: httpx.AsyncHTTPTransport
    certificate_stamps: list[object]  # a client certificate is rotated by replacing its files


class Upstream:
    def __init__(self) -> None:
        self._pools: dict[object, _Pool] = {}
        self._open_calls = 0
        self._used_at = time.time()

    def _transport(self, route: Route) -> httpx.AsyncHTTPTransport:
        network = route.network
        is_secure = route.upstream.startswith("https:")
        key = is_secure, *sorted(network.items())
        stamps: list[object] = [files.stamp(network[name]) for name in (_CERT, _KEY) if name in network]
        pool = self._pools.get(key)
        if pool and pool.certificate_stamps == stamps:
            return pool.transport
        try:
            # Plain HTTP needs no roots, which are slow to load.
            context = _tls(network) if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        except UpstreamError:
            if not pool:
                raise
            return pool.transport  # half of the pair is written
        transport = httpx.AsyncHTTPTransport(
            verify=context, proxy=_proxy(network), limits=_LIMITS, socket_options=[_NOTICE_DEAD_PEERS]
        )
        self._pools[key] = _Pool(transport, stamps)
        return transport

    def prepare(self, route: Route) -> None:
        """Loads the certificates now, and not during the first request. Any fault shows again when it is sent."""
        with suppress(UpstreamError, ValueError, httpx.InvalidURL):
            self._transport(route)

    @asynccontextmanager
    async def open(
        self, route: Route, method: bytes, target: bytes, headers: Headers, body: bytes
    ) -> AsyncIterator[Response]:
        """Sends once, and never retries. Raises UpstreamError, also while the body is being read."""
        if not self._open_calls and time.time() - self._used_at > POOL_SECONDS:
            await self.close()  # the pool's own clock stops while the machine sleeps
        try:
            transport = self._transport(route)
            request = _request(route.upstream, method, target, headers=headers, body=body)
        except (ValueError, httpx.InvalidURL) as error:
            raise UpstreamError("the upstream or the outbound proxy is not a valid URL") from error
        self._open_calls += 1
        try:
            response = await transport.handle_async_request(request)
            try:
                yield Response(response)
            finally:
                await response.aclose()
        except (httpx.TransportError, OSError) as error:
            # A protocol error may quote a header, and so a key.
            detail = "" if isinstance(error, httpx.ProtocolError) or not str(error) else f": {error}"
            raise UpstreamError(type(error).__name__ + detail) from error
        finally:
            self._open_calls -= 1
            self._used_at = time.time()

    async def close(self) -> None:
        """Closes every connection. The pools stay usable."""
        for pool in list(self._pools.values()):
            await pool.transport.aclose()


async def probe(route: Route) -> int | str:
    """The status that the upstream answers a keyless request with, or why it does not."""
    upstream = Upstream()
    try:
        async with asyncio.timeout(15), upstream.open(route, b"HEAD", b"/api/hello", headers=[], body=b"") as response:
            return response.status
    except (UpstreamError, TimeoutError) as error:
        return str(error) or "timed out"
    finally:
        await upstream.close()
