"""The way that Claude Code would take to an upstream, worked out from its variables. Hooks import this module."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_PROXY_VARIABLES = "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"
TLS_VARIABLES = (
    *("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CLAUDE_CODE_CERT_STORE"),
    *("CLAUDE_CODE_CLIENT_CERT", "CLAUDE_CODE_CLIENT_KEY", "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE"),
    "NODE_TLS_REJECT_UNAUTHORIZED",
)
_NOT_PATHS = "CLAUDE_CODE_CERT_STORE", "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", "NODE_TLS_REJECT_UNAUTHORIZED"
PROXY = "proxy"


def host_and_port(url: str) -> tuple[str, int]:
    scheme, _, rest = url.lower().partition("://")
    authority = rest.partition("/")[0].rpartition("@")[2]
    host, _, port = authority.rpartition(":")
    if not host or not port.isdigit():
        host = authority
        port = "443" if scheme == "https" else "80"
    return host.strip("[]"), int(port)


def _excludes(entry: str, host: str, port: int) -> bool:
    if "/" in entry:
        import ipaddress

        try:
            return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    name = entry.removesuffix(f":{port}").removeprefix("*").removeprefix(".").strip("[]")
    return entry == "*" or (bool(name) and (host == name or host.endswith(f".{name}")))


def outbound_proxy(env: Mapping[str, str], url: str) -> str:
    """Claude Code uses one proxy for every scheme, loopback included, and honours both spellings of NO_PROXY."""
    proxy = next(filter(None, map(env.get, _PROXY_VARIABLES)), "")
    entries = f"{env.get('no_proxy', '')} {env.get('NO_PROXY', '')}".lower().replace(",", " ").split()
    return "" if not proxy or any(_excludes(entry, *host_and_port(url)) for entry in entries) else proxy


def to(upstream: str, env: Mapping[str, str]) -> dict[str, str]:
    """It can hold a proxy's password or a key's passphrase, so it is never stored."""
    import os

    found = {name: env[name] for name in TLS_VARIABLES if env.get(name)}
    found = {name: value if name in _NOT_PATHS else os.path.abspath(value) for name, value in found.items()}
    if proxy := outbound_proxy(env, upstream):
        found[PROXY] = proxy
    return found


def exempting(env: Mapping[str, str], url: str) -> str | None:
    """The NO_PROXY that keeps requests for our own address from an outbound proxy, or None if none is needed."""
    if not outbound_proxy(env, url):
        return None
    return ",".join(filter(None, [env.get("NO_PROXY"), url.split("/")[2]]))
