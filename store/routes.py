"""Base URLs that name their own upstream, so that a key only ever goes where its settings or process meant it to.

    http://127.0.0.1:7332/via/KEY/https/gateway.example/team/~

KEY is signed with the daemon's token, so that nobody else can send the daemon to a host of their choosing. After a
dot, it can name the network settings of the process that made it. Hooks import this module.
"""

from __future__ import annotations

from _blake2 import blake2s  # hashlib would load OpenSSL

VIA = "/via/"
END = "/~"
_LOOPBACK = "http://127.0.0.1:", "http://localhost:", "http://[::1]:"


def sign(token: str, text: str) -> str:
    return str(blake2s(text.encode(errors="replace"), key=token.encode()[:32]).hexdigest())


def signature(token: str, upstream: str) -> str:
    return sign(token, f"route {upstream}")[:24]


def network_id(token: str, network: dict[str, str]) -> str:
    return sign(token, f"network {sorted(network.items())}")[:8] if network else "direct"


def bound(base_url: str, token: str, upstream: str, network: dict[str, str] | None = None) -> str:
    key = signature(token, upstream) + ("" if network is None else f".{network_id(token, network)}")
    return f"{base_url}{VIA}{key}/{upstream.replace('://', '/', 1)}{END}"


def split(target: str) -> tuple[str, str, str] | None:
    """A request's target as its key, its upstream and the rest, or None if it names no upstream."""
    route, found, rest = f"{target}/".partition(f"{END}/")
    parts = route.removeprefix(VIA).split("/", 2)
    if not found or not target.startswith(VIA) or len(parts) < 3 or parts[1] not in ("http", "https"):
        return None
    key, scheme, address = parts
    return key, f"{scheme}://{address}", f"/{rest}"[:-1]


def of(url: str) -> tuple[str, str] | None:
    """The key and the upstream of a base URL that `bound` made."""
    path = "/" + url.rstrip("/").split("/", 3)[-1]
    if not url.startswith(_LOOPBACK) or not (parts := split(path)):
        return None
    key, upstream, rest = parts
    return None if rest else (key, upstream)


def is_plain(url: str, port: int) -> bool:
    """Whether it is the proxy's bare address, which leads to the upstream in config.json."""
    return url.rstrip("/") in [f"{prefix}{port}" for prefix in _LOOPBACK]
