"""Joins the server, planner and store into a running proxy, and does its once-a-second chores."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.forecast.habits import Habits
from cachelane.planner.planning import Planner
from cachelane.proxy import pings
from cachelane.proxy.clock import Clock
from cachelane.proxy.lanes import Lanes
from cachelane.proxy.logs import log
from cachelane.proxy.relay import Relay
from cachelane.proxy.server import Exchange
from cachelane.proxy.storage import Storage
from cachelane.proxy.traffic import Traffic
from cachelane.proxy.upstream import Upstream, UpstreamError
from cachelane.store import client_settings, files, ledger, paths, recall, telemetry
from cachelane.store import config as configs
from cachelane.store.models import load_usable_models

TRIM_SECONDS = 600


class Service:
    def __init__(self, config: Config, overrides: dict[str, Any], clock: Clock) -> None:
        """`overrides` are the settings given on the command line."""
        self.clock, self.overrides = clock, overrides
        self.storage, self.upstream = Storage(), Upstream()
        self.config_problem = config.problem
        self.relay_only_until = 0.0
        self.saved, self._stamps = config.changed(overrides), self._file_stamps()
        self._relaying = self.saved.changed({"proxy.relay_only": True})
        self.planner = Planner(self.saved)
        self._trimmed_at = clock.now() - TRIM_SECONDS + 30

    async def start(self) -> None:
        learned = await self.storage.read(lambda db: (recall.learned(db, "habits"), recall.lessons(db)))
        habits, lessons = learned or (None, {})
        self.planner.habits = Habits(**habits or {})
        lanes = Lanes(self.storage, self.planner.habits, {key: Lessons(**value) for key, value in lessons.items()})
        self.upstream.prepare(self.config.upstream)
        await self.upstream.close()  # makes httpcore import what it imports lazily
        self.traffic = Traffic(self.planner, load_usable_models(), lanes, self.storage, self.clock)

    @property
    def config(self) -> Config:
        return self.planner.config

    def _file_stamps(self) -> tuple[object, ...]:
        return files.stamp(paths.own(paths.CONFIG)), files.stamp(paths.own(paths.MODELS))

    def refresh(self) -> None:
        """Follows config.json and models.yaml. While either is broken or gone, what was last good stays."""
        stamps = self._file_stamps()
        if stamps != self._stamps and self.storage.enabled:
            self._stamps = stamps
            self.traffic.models = load_usable_models()
            try:
                config = configs.load()
                self.saved, self.config_problem = config.changed(self.overrides) if stamps[0] else self.saved, ""
                self._relaying = self.saved.changed({"proxy.relay_only": True})
                if stamps[0]:
                    configs.keep_as_last_good(config)
            except (CacheLaneError, OSError) as error:
                self.config_problem = str(error)
                log.error("%s", error)
        self.planner.config = self._relaying if self.clock.now() < self.relay_only_until else self.saved

    async def relay(self, exchange: Exchange) -> None:
        self.refresh()
        await Relay(exchange, self.config.upstream, self.upstream, self.traffic).run()

    async def send_due_pings(self) -> None:
        await asyncio.gather(*(pings.ping(self.traffic, self.upstream, lane) for lane in pings.take_due(self.traffic)))

    async def tidy(self) -> None:
        now = self.clock.now()
        self.traffic.lanes.evict(now)
        if self.storage.problem:
            await self.storage.retry()
        if now - self._trimmed_at > TRIM_SECONDS:
            self._trimmed_at = now
            self.storage.later(lambda db: ledger.trim(db, now, client_settings.transcript_days()))
            await self._send_telemetry(now)

    async def _send_telemetry(self, now: float) -> None:
        endpoint = self.config["telemetry.endpoint"]
        if not self.config["telemetry.opt_in"] or not endpoint:
            return
        if payload := await self.storage.read(lambda db: telemetry.is_due(db, now) and telemetry.payload(db, now)):
            self.storage.later(lambda db: telemetry.note_sent(db, now))
            headers, body = [(b"content-type", b"application/json")], json.dumps(payload).encode()
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(10), self.upstream.open(endpoint, b"POST", b"", headers, body):
                    pass

    async def close(self) -> None:
        await self.storage.close()
        await self.upstream.close()
