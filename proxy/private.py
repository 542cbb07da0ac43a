"""A proxy that serves one command, on a free port, and counts what it spends."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from typing import Any

from cachelane.core.bill import DOLLARS
from cachelane.core.config import Config
from cachelane.core.turn import Turn
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.formats.reply import ReplyReader
from cachelane.proxy import wire
from cachelane.proxy.allowance import Allowance, Ceiling, ceiling_of
from cachelane.proxy.bypass import BypassWatch
from cachelane.proxy.clock import Clock
from cachelane.proxy.server import Exchange, Headers, Server
from cachelane.proxy.service import Service
from cachelane.store import ledger, routes

_DRAIN_SECONDS = 1
_FREE_POSTS = wire.COUNT_TOKENS, b"/v1/files", b"/v1/skills", b"/versions", b"/cancel"


class _Totals:
    def __init__(self) -> None:
        self.tokens = dict.fromkeys(TOKEN_CLASSES, 0)
        self.paid = 0.0
        self.saved = 0.0
        self.requests = 0
        self.pings = 0
        self.unpriced = 0
        self.uncounted = 0  # calls that were relayed, and whose cost no reply gave in full
        self.refused = 0
        self.is_on_a_plan = False

    def add(self, turn: Turn) -> None:
        self.paid += turn.paid_usd or 0
        self.saved += turn.saved_usd or 0
        if turn.kind in ("turn", "side"):
            self.requests += 1
        if turn.kind == "ping":
            self.pings += 1
        if turn.paid_usd is None:
            self.unpriced += 1
        if turn.subscription:
            self.is_on_a_plan = True
        for name, count in zip(TOKEN_CLASSES, turn.usage, strict=False):
            self.tokens[name] += count

    def figures(self) -> dict[str, Any]:
        is_priced = self.unpriced < self.requests or not self.unpriced
        plain = self.paid + self.saved
        return {
            "requests": self.requests,
            "pings": self.pings,
            "tokens": self.tokens,
            "paid_usd": round(self.paid, 6) if is_priced else None,
            "saved_usd": round(self.saved, 6) if is_priced else None,
            "saved_share": round(self.saved / plain, 4) if plain else 0.0,
            "unpriced_requests": self.unpriced,
            "uncounted_requests": self.uncounted,
            "api_equivalent": self.is_on_a_plan,
            "api_equivalent_usd": round(self.paid, 6) if self.is_on_a_plan else 0.0,
            "refused_requests": self.refused,
        }


class _Receipt:
    """Reads the reply to one call as the command receives it."""

    def __init__(self, exchange: Exchange, watch: BypassWatch) -> None:
        self._connection = exchange.connection
        self._watch = watch
        self.status = 0
        self.reader = ReplyReader("", "")
        self.received_bytes = 0
        self.has_ended = False

    def start(self, status: int, headers: Headers) -> None:
        self.status = status
        named = {name.lower(): value.decode("latin-1") for name, value in headers}
        self.reader = ReplyReader(named.get(b"content-type", ""), named.get(b"content-encoding", ""))
        if status == 200:
            self._watch.note_relayed(self._connection, headers)

    def write(self, chunk: bytes) -> None:
        self.received_bytes += len(chunk)
        self.reader.feed(chunk)

    def finish(self) -> None:
        self.has_ended = True


class PrivateProxy:
    def __init__(self, config: Config, project: str, budget: float | None, watch: BypassWatch) -> None:
        self._service = Service(config, {}, Clock())
        self._service.routing.token = secrets.token_hex(16)
        self._service.traffic.name_for_others = f"run-{secrets.token_hex(6)}"
        self._service.traffic.watchers.append(self._count)
        self._server = Server(self._handle)
        self._project = project
        self._watch = watch
        self._sessions: set[str] = set()
        self._totals = _Totals()
        self.allowance = None if budget is None else Allowance(budget)
        self.refusal = ""  # why the last refused request was

    async def start(self, upstream: str, network: dict[str, str]) -> str:
        """Returns the base URL. Nothing is served without it."""
        routing = self._service.routing
        await self._service.start()
        routing.learn(session="", upstream=upstream, key="", network=network)
        port = await self._server.listen("127.0.0.1", 0)
        self._ticking = asyncio.ensure_future(self._tick())
        return routes.bound(f"http://127.0.0.1:{port}", routing.token, upstream, network)

    def _count(self, turn: Turn) -> None:
        self._totals.add(turn)
        if self.allowance and turn.paid_usd is None:
            self.allowance.close(f"{turn.model} has no price; add it to models.yaml")
        elif self.allowance:
            self.allowance.spend(turn.paid_usd or 0)
        if turn.session not in self._sessions:
            self._sessions.add(turn.session)
            self._service.storage.later(lambda db: ledger.note_session(db, turn.session, self._project, ""))

    def _refuse(self, exchange: Exchange, why: str) -> None:
        self._totals.refused += 1
        self.refusal = why
        exchange.refuse(402, why)

    async def _handle(self, exchange: Exchange) -> None:
        path = wire.RequestHead(exchange.target, {}).path
        if not path.startswith(routes.VIA.encode()):
            exchange.refuse(403, "this proxy serves one command, through the base URL that it was given")
        elif exchange.method != b"POST" or path.endswith(_FREE_POSTS):
            await self._service.relay(exchange)
        elif path.endswith(wire.MESSAGES):
            await self._relay_message(exchange)
        elif self.allowance:
            endpoint = path.decode("latin-1").rpartition(routes.END)[2]
            self._refuse(exchange, f"what a call to {endpoint} costs cannot be counted against the budget")
        else:
            self._totals.uncounted += 1
            await self._service.relay(exchange)

    async def _relay_message(self, exchange: Exchange) -> None:
        if not self.allowance:
            await self._relay_and_read(exchange, None)
            return
        ceiling = ceiling_of(exchange.body, self._service.knowledge.models)
        most = ceiling.dollars(self._service.clock.now())
        if not await self.allowance.hold(most):
            self._refuse(exchange, self.allowance.refusal)
            return
        try:
            await self._relay_and_read(exchange, ceiling)
        finally:
            # The relay has put its bookkeeping on the loop already, so the call is paid for before this runs.
            asyncio.get_running_loop().call_soon(self.allowance.release, most)

    async def _relay_and_read(self, exchange: Exchange, ceiling: Ceiling | None) -> None:
        receipt = _Receipt(exchange, self._watch)
        exchange.observer = receipt
        began_at = self._service.clock.now()
        was_abandoned = True
        try:
            await self._service.relay(exchange)
            was_abandoned = False
        finally:
            receipt.reader.close()
            may_be_billed = receipt.status == 200 or (was_abandoned and not receipt.status)
            if may_be_billed and not (receipt.reader.billed and receipt.reader.whole):
                self._charge_unreported(receipt, ceiling, began_at)

    def _charge_unreported(self, receipt: _Receipt, ceiling: Ceiling | None, began_at: float) -> None:
        self._totals.uncounted += 1
        if not self.allowance or not ceiling:
            return
        now = self._service.clock.now()
        reader = receipt.reader
        if receipt.has_ended and not reader.billed and not reader.error:
            self.allowance.close("a reply did not say what it cost")
            return
        self.allowance.spend(
            ceiling.unreported_dollars(
                reader.usage, received_bytes=receipt.received_bytes, seconds=now - began_at, at=now
            )
        )

    def _price_of_due_pings(self) -> float:
        now = self._service.clock.now()
        lanes = self._service.traffic.memory.lanes.values()
        plans = [lane.plan for lane in lanes if lane.plan and lane.session.planner.due_for(lane.agent) <= now]
        reads = [(plan.conversation.model, plan.predicted.like(read=plan.predicted.prompt)) for plan in plans]
        return sum(DOLLARS.price(model, usage, now) for model, usage in reads)

    async def _send_due_pings(self) -> None:
        if not self.allowance:
            await self._service.send_due_pings()
        elif self.allowance.hold_if_it_fits(price := self._price_of_due_pings()):
            try:
                await self._service.send_due_pings()
            finally:
                self.allowance.release(price)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._server.spawn(self._send_due_pings())
            await self._service.tidy()

    async def close(self) -> dict[str, Any]:
        """Returns the figures."""
        self._ticking.cancel()
        self._server.stop_listening()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.drained(), _DRAIN_SECONDS)
        unfinished = list(self._server.tasks)
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, asyncio.sleep(0), return_exceptions=True)  # what they used is still counted
        await self._service.close()
        return self._totals.figures() | {"recorded": not self._service.storage.problem}

    @property
    def metrics_problem(self) -> str:
        return self._service.metrics.problem
