"""A proxy that serves one command, on a free port, and counts what it spends."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from typing import Any

from cachelane.core import words
from cachelane.core.config import Config
from cachelane.core.turn import Turn
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.proxy import wire
from cachelane.proxy.clock import Clock
from cachelane.proxy.server import Exchange, Server
from cachelane.proxy.service import Service
from cachelane.store import ledger, routes

_DRAIN_SECONDS = 1


class PrivateProxy:
    def __init__(self, config: Config, project: str, budget: float | None) -> None:
        self._service, self._server = Service(config, {}, Clock()), Server(self._handle)
        self._project, self._budget, self._sessions = project, budget, set[str]()
        self._service.routing.token = secrets.token_hex(16)
        self._service.traffic.name_for_others = f"run-{secrets.token_hex(6)}"
        self._service.traffic.watchers.append(self._count)
        self._tokens = dict.fromkeys(TOKEN_CLASSES, 0)
        self._paid = self._saved = 0.0
        self._requests = self._pings = self._unpriced = self._refused = 0
        self._unpriced_model, self._on_a_plan = "", False

    async def start(self, upstream: str, network: dict[str, str]) -> str:
        """Returns the base URL. Nothing is served without it."""
        routing = self._service.routing
        await self._service.start()
        routing.learn("", upstream, "", network)
        port = await self._server.listen("127.0.0.1", 0)
        self._ticking = asyncio.ensure_future(self._tick())
        return routes.bound(f"http://127.0.0.1:{port}", routing.token, upstream, network)

    def _count(self, turn: Turn) -> None:
        self._paid, self._saved = self._paid + (turn.paid_usd or 0), self._saved + (turn.saved_usd or 0)
        self._requests += turn.kind in ("turn", "side")
        self._pings += turn.kind == "ping"
        self._on_a_plan |= turn.subscription
        for name, count in zip(TOKEN_CLASSES, turn.usage, strict=False):
            self._tokens[name] += count
        if turn.paid_usd is None:
            self._unpriced, self._unpriced_model = self._unpriced + 1, turn.model
        if turn.session not in self._sessions:
            self._sessions.add(turn.session)
            self._service.storage.later(lambda db: ledger.note_session(db, turn.session, self._project, ""))

    @property
    def refusal(self) -> str:
        """Why nothing more may be spent, if so."""
        if self._budget is None:
            return ""
        if self._unpriced:
            return f"the budget cannot be kept, because {self._unpriced_model} has no price; add it to models.yaml"
        return f"the budget of {words.dollars(self._budget)} is spent ({words.dollars(self._paid)} so far)" * (
            self._paid >= self._budget
        )

    async def _handle(self, exchange: Exchange) -> None:
        is_free = exchange.method != b"POST" or wire.Head(exchange.target, {}).path.endswith(wire.COUNT_TOKENS)
        if not exchange.target.startswith(routes.VIA.encode()):
            exchange.refuse(403, "this proxy serves one command, through the base URL that it was given")
        elif self.refusal and not is_free:
            self._refused += 1
            exchange.refuse(402, self.refusal)
        else:
            await self._service.relay(exchange)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(1)
            if not self.refusal:
                self._server.spawn(self._service.send_due_pings())
            await self._service.tidy()

    async def close(self) -> dict[str, Any]:
        """Returns the figures."""
        self._ticking.cancel()
        self._server.stop_listening()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.drained(), _DRAIN_SECONDS)
        for task in (cut := list(self._server.tasks)):
            task.cancel()
        await asyncio.gather(*cut, asyncio.sleep(0), return_exceptions=True)  # what they used is still counted
        await self._service.close()
        is_priced, plain = self._unpriced < self._requests or not self._unpriced, self._paid + self._saved
        return {
            "requests": self._requests,
            "pings": self._pings,
            "tokens": self._tokens,
            "paid_usd": round(self._paid, 6) if is_priced else None,
            "saved_usd": round(self._saved, 6) if is_priced else None,
            "saved_share": round(self._saved / plain, 4) if plain else 0.0,
            "unpriced_requests": self._unpriced,
            "api_equivalent": self._on_a_plan,
            "budget_usd": self._budget,
            "refused_requests": self._refused,
            "recorded": not self._service.storage.problem,
        }
