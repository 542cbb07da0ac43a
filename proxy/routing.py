"""Finds the upstream and the network settings that a request is bound to."""

from __future__ import annotations

import asyncio
import hmac
import os
from collections import OrderedDict

from cachelane.proxy.upstream import Route
from cachelane.store import network, routes

_MOST_KNOWN = 1000
_POLL_SECONDS = 0.05
_WAIT_SECONDS = 5  # after a restart, each window tells of its network again within a few seconds


class Unrouted(Exception):
    """The status to answer with, and why."""


class Routing:
    """Network settings can hold passwords, so they are kept in memory alone."""

    def __init__(self) -> None:
        self.token = ""
        self._networks: OrderedDict[tuple[str, str], dict[str, str]] = OrderedDict()  # by upstream, and id or session
        self._vouched: set[tuple[str, str]] = set()  # keys that an earlier token signed

    def learn(self, session: str, upstream: str, key: str, network: dict[str, str]) -> None:
        """Call only for what a holder of the token says."""
        signature, _, network_id = key.partition(".")
        for name in routes.network_id(self.token, network), network_id, session, "":
            self._networks[upstream, name] = network
            self._networks.move_to_end((upstream, name))
        while len(self._networks) > _MOST_KNOWN:
            self._networks.popitem(last=False)
        if key:
            self._vouched.add((signature, upstream))

    def to(self, upstream: str, session: str = "") -> Route:
        """By the session's own settings, else by those of the latest window, else by this process's."""
        known = self._networks.get((upstream, session), self._networks.get((upstream, "")))
        return Route(upstream, network.to(upstream, os.environ) if known is None else known)

    async def resolve(self, target: bytes, session: str, default: str) -> tuple[Route, bytes]:
        """The route, and the target without it."""
        if not target.startswith(routes.VIA.encode()):
            return self.to(default, session), target
        key, upstream, rest = routes.split(target.decode("latin-1")) or ("", "", "")
        signature, _, network_id = key.partition(".")
        if not self._is_ours(signature, upstream):
            raise Unrouted(403, "this base URL was not made by this installation; run `cachelane install` again")
        if not network_id:
            route = self.to(upstream, session)
        elif network_id == "direct":
            route = Route(upstream, {})
        else:
            route = Route(upstream, await self._network_once_known(upstream, network_id))
        return route, rest.encode("latin-1")

    def _is_ours(self, signature: str, upstream: str) -> bool:
        if self.token and hmac.compare_digest(signature.encode(), routes.signature(self.token, upstream).encode()):
            return True
        return (signature, upstream) in self._vouched

    async def _network_once_known(self, upstream: str, network_id: str) -> dict[str, str]:
        for _ in range(round(_WAIT_SECONDS / _POLL_SECONDS)):
            if (upstream, network_id) in self._networks:
                return self._networks[upstream, network_id]
            await asyncio.sleep(_POLL_SECONDS)
        raise Unrouted(503, "the proxy has restarted, and has not yet been told this window's network settings")
