"""Joins the server, planner and store into a running proxy, and does its once-a-second chores."""

from __future__ import annotations

import asyncio
import json
import os
from contextlib import suppress
from sqlite3 import Connection
from typing import TYPE_CHECKING, Any

from cachelane.core import CacheLaneError, pace
from cachelane.core.bill import Tariff
from cachelane.core.config import Config
from cachelane.planner import events
from cachelane.planner.orders import Order, Respond
from cachelane.planner.state import Knowledge
from cachelane.proxy import otlp, pings, plugin, wire
from cachelane.proxy.clock import Clock
from cachelane.proxy.logs import log
from cachelane.proxy.metering import Metering
from cachelane.proxy.relay import Relay
from cachelane.proxy.route import UpstreamError
from cachelane.proxy.routing import Routing, Unrouted
from cachelane.proxy.server import Exchange
from cachelane.proxy.storage import Storage
from cachelane.proxy.traffic import Traffic
from cachelane.store import client_settings, files, ledger, limits, mod_report, paths, readings, telemetry
from cachelane.store import config as configs
from cachelane.store.models import load_usable_models

if TYPE_CHECKING:
    from cachelane.proxy.upstream import Response, Upstream

TRIM_SECONDS = 600


class Service:
    def __init__(self, config: Config, overrides: dict[str, Any], clock: Clock) -> None:
        """`overrides` are the settings given on the command line."""
        self.clock = clock
        self.overrides = overrides
        self.storage = Storage()
        self.routing = Routing()
        self._upstream: Upstream | None = None
        self.config_problem = config.problem
        self.relay_only_until = 0.0
        self.saved = config.changed(overrides)
        self._stamps = self._file_stamps()
        self._relaying = self.saved.changed({"proxy.relay_only": True})
        self.knowledge = Knowledge(self.saved, load_usable_models())
        self.traffic = Traffic(self.knowledge, self.storage, clock)
        self.metrics = otlp.Metrics()
        self.traffic.watchers.append(self.metrics.count)
        self._trimmed_at = clock.now() - TRIM_SECONDS + 30
        self._metering = Metering(self.storage, self.knowledge, self.metrics.gauge)

    async def start(self, *, expects_requests: bool = True) -> None:
        with suppress(CacheLaneError):  # it is tried again with the first session
            await self.traffic.memory.recall_learning()
            self.knowledge.quota = Tariff(await self.storage.read(lambda db: limits.own_meter(db).fit.weights))
        if expects_requests:
            self.upstream.prepare(self.routing.to(self.config.upstream))
            await self.upstream.close()  # makes httpx import what it imports lazily
        await self.metrics.follow(self.config)

    @property
    def upstream(self) -> Upstream:
        """Loading httpx would double the start of a daemon that only serves the plugin."""
        if not self._upstream:
            from cachelane.proxy.upstream import Upstream

            self._upstream = Upstream()
        return self._upstream

    @property
    def config(self) -> Config:
        return self.knowledge.config

    def _file_stamps(self) -> tuple[object, ...]:
        return files.stamp(paths.own(paths.CONFIG)), files.stamp(paths.own(paths.MODELS))

    def refresh(self) -> None:
        """Follows config.json and models.yaml. While either is broken or gone, what was last good stays."""
        stamps = self._file_stamps()
        if stamps != self._stamps and self.storage.enabled:
            self._stamps = stamps
            try:
                self.knowledge.models = load_usable_models() or self.knowledge.models
                config = configs.load()
                self.config_problem = ""
                if stamps[0]:
                    self.saved = config.changed(self.overrides)
                    self._relaying = self.saved.changed({"proxy.relay_only": True})
                    configs.keep_as_last_good(config)
            except (CacheLaneError, OSError) as error:
                self.config_problem = str(error)
                log.error("%s", error)
        self.knowledge.config = self._relaying if self.clock.now() < self.relay_only_until else self.saved

    async def relay(self, exchange: Exchange) -> None:
        self.refresh()
        head = wire.RequestHead(exchange.target, exchange.named)
        try:
            route, target = await self.routing.resolve(exchange.target, head.session, self.config.upstream)
        except Unrouted as refusal:
            exchange.refuse(*refusal.args)
            return
        asked_at = self.clock.now()

        def read_meter(response: Response) -> None:
            if head.is_subscription:
                given = readings.in_headers(response.headers)
                self._metering.note_headers(head.session, given, self.clock.now(), asked_at)

        await Relay(exchange, head._replace(target=target), route, self.upstream, self.traffic).run(read_meter)

    async def on_plugin_event(self, raw: dict[str, Any]) -> dict[str, Any]:
        self.refresh()
        identity = plugin.text(raw.get("session_id"))
        now = self.clock.now()
        memory = self.traffic.memory
        event = plugin.event_of(raw, self.knowledge.models, now) or await self._metering.event_of(raw, now)
        if not identity or not event:
            return {}
        if isinstance(event, events.Ended):
            memory.end(identity)
            return {}
        held = await memory.session(identity)
        if isinstance(event, events.Commanded) and event.word in pace.COMMANDS:
            orders = [await self._switch_pace(is_wanted=pace.COMMANDS[event.word])]
        else:
            orders = self.traffic.tell(held, event)
        if isinstance(event, events.Started | events.Rested):
            self._note_window(identity, raw, event)
        if isinstance(event, events.Told):
            orders += await self._metering.after(identity, held.planner, raw, event, answer=orders)
        memory.save(held)
        memory.reschedule(held)
        return plugin.answer(orders, raw.get("recall"))

    async def _switch_pace(self, *, is_wanted: bool) -> Order:
        try:
            await asyncio.to_thread(configs.change, {"pace.enabled": is_wanted})
        except (CacheLaneError, OSError) as error:
            return Respond(f"CacheLane could not change this: {error}")
        self.refresh()
        return Respond(pace.IS_ON if is_wanted else pace.IS_OFF)

    def _note_window(self, session: str, raw: dict[str, Any], event: events.Told) -> None:
        folder = raw.get("cwd")
        transcript = raw.get("transcript")
        report = plugin.report_of(raw, event.facts)
        if not report or not isinstance(folder, str) or not os.path.isabs(folder):
            return

        def note(db: Connection) -> None:
            with suppress(ValueError):  # no folder can have such a name
                project = paths.project_of(os.path.realpath(folder))
                ledger.note_session(db, session, project, transcript if isinstance(transcript, str) else "")
                mod_report.save(db, project, report, event.at)

        self.storage.later(note)

    async def send_due_pings(self) -> None:
        if self._upstream:  # or nothing was relayed
            await pings.send_due(self.traffic, self._upstream)

    async def tidy(self) -> None:
        now = self.clock.now()
        self.traffic.memory.evict()
        await self.metrics.follow(self.config)
        if self.storage.problem:
            await self.storage.retry()
        if now - self._trimmed_at > TRIM_SECONDS:
            self._trimmed_at = now
            self.storage.later(lambda db: ledger.trim(db, now, client_settings.transcript_days()))
            with suppress(CacheLaneError):
                await self._send_telemetry(now)

    async def _send_telemetry(self, now: float) -> None:
        endpoint = self.config["telemetry.endpoint"]
        if not self.config["telemetry.opt_in"] or not endpoint:
            return
        if payload := await self.storage.read(lambda db: telemetry.is_due(db, now) and telemetry.payload(db, now)):
            self.storage.later(lambda db: telemetry.note_sent(db, now))
            headers = [(b"content-type", b"application/json")]
            body = json.dumps(payload).encode()
            with suppress(UpstreamError, TimeoutError):
                async with (
                    asyncio.timeout(10),
                    self.upstream.open(self.routing.to(endpoint), b"POST", b"", headers, body),
                ):
                    pass

    async def close(self) -> None:
        await self.storage.close()
        if self._upstream:
            await self._upstream.close()
        await self.metrics.close()
