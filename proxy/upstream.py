"""Every outgoing call. The only module that knows httpx."""

from __future__ import annotations

import functools
import os
import ssl
import sys
import time
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import certifi

from cachelane.proxy.server import Headers
from cachelane.proxy.sockets import Backend

# httpx would import its own command line, and with it click and rich, wherever those are installed.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

import httpx  # noqa: E402

POOL_SECONDS = 50  # below the idle limits of common load balancers
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_OURS_TO_SET = frozenset({b"host", b"content-length", b"expect"})
_EXTRA_CA_VARIABLES = "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"


class UpstreamError(Exception):
    """The upstream could not be reached, or broke off."""


def end_to_end(headers: Headers, also_drop: frozenset[bytes] = frozenset()) -> Headers:
    listed = {
        name.strip() for key, value in headers if key.lower() == b"connection" for name in value.lower().split(b",")
    }
    dropped = _HOP_BY_HOP | listed | also_drop
    return [(key, value) for key, value in headers if key.lower() not in dropped]


@functools.cache
def _trust() -> ssl.SSLContext:
    """The system's roots, the public ones, and any extra ones: each adds to the others."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    for name in _EXTRA_CA_VARIABLES:
        if os.path.isfile(path := os.environ.get(name, "")):
            context.load_verify_locations(path)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it rejects many companies' inspection roots, which Node accepts
    return context


def _outbound_proxy(url: httpx.URL) -> httpx.Proxy | None:
    proxies = urllib.request.getproxies_environment()
    address = proxies.get(url.scheme)
    authority = f"{url.host}:{url.port or (443 if url.scheme == 'https' else 80)}"
    if not address or urllib.request.proxy_bypass_environment(authority, proxies):  # type: ignore[attr-defined]
        return None
    address = address if "://" in address else f"http://{address}"
    if not address.startswith(("http:", "https:")):
        raise UpstreamError(f"{url.scheme.upper()}_PROXY must name an HTTP proxy")
    return httpx.Proxy(address, ssl_context=_trust() if address.startswith("https:") else None)


@functools.lru_cache(maxsize=64)
def _url(base: str, target: bytes) -> httpx.URL:
    return httpx.URL(base + target.decode("latin-1"))


class Response:
    def __init__(self, response: httpx.Response) -> None:
        self.status, self._response = response.status_code, response
        self.reason: bytes = response.extensions.get("reason_phrase", b"")
        self.headers = end_to_end(response.headers.raw)

    def header(self, name: str) -> str:
        return str(self._response.headers.get(name, ""))

    @property
    def ends_by_closing(self) -> bool:
        return not self.header("content-length") and not self.header("transfer-encoding")

    def chunks(self) -> AsyncIterator[bytes]:
        """The body as it came, still compressed."""
        return self._response.aiter_raw()


class Upstream:
    """Uses httpx's transport and not its client, which would add headers and keep cookies."""

    def __init__(self) -> None:
        self._pools: dict[tuple[str, bytes], httpx.AsyncHTTPTransport] = {}
        self._active, self._used_at = 0, time.time()

    def _pool(self, url: httpx.URL) -> httpx.AsyncHTTPTransport:
        if (key := (url.scheme, url.netloc)) not in self._pools:
            self._pools[key] = transport = httpx.AsyncHTTPTransport(
                verify=_trust() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                proxy=_outbound_proxy(url),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=POOL_SECONDS),
            )
            transport._pool._network_backend = Backend()  # httpx has no argument for it
        return self._pools[key]

    def prepare(self, base: str) -> None:
        """Loads the certificates now, and not during the first request. Any fault shows again when it is sent."""
        with suppress(UpstreamError, httpx.InvalidURL, OSError):
            self._pool(httpx.URL(base))

    @asynccontextmanager
    async def open(
        self, base: str, method: bytes, target: bytes, headers: Headers, body: bytes
    ) -> AsyncIterator[Response]:
        """Sends once, and never retries. Raises UpstreamError, also while the body is being read."""
        if not self._active and time.time() - self._used_at > POOL_SECONDS:
            await self.close()  # the pool's own clock stops while the machine sleeps
        self._active += 1
        try:
            url, had_length = _url(base, target), any(key.lower() == b"content-length" for key, _ in headers)
            length = [(b"content-length", b"%d" % len(body))] if body or had_length else []
            request = httpx.Request(
                method.decode(),
                url,
                headers=[(b"host", url.netloc), *end_to_end(headers, _OURS_TO_SET), *length],
                stream=httpx.ByteStream(body),
            )
            response = await self._pool(url).handle_async_request(request)
            try:
                yield Response(response)
            finally:
                await response.aclose()
        except (httpx.TransportError, httpx.InvalidURL, ssl.SSLError) as error:
            # A protocol error may quote a header, and so a key.
            detail = f": {error}" if isinstance(error, httpx.ConnectError | httpx.ProxyError | ssl.SSLError) else ""
            raise UpstreamError(type(error).__name__ + detail) from error
        finally:
            self._active, self._used_at = self._active - 1, time.time()

    async def close(self) -> None:
        """Closes every connection. The pools stay usable."""
        for pool in list(self._pools.values()):
            await pool.aclose()
