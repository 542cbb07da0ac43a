"""Sends the figures to a team's OpenTelemetry collector, through the official SDK and its standard variables.

The SDK exports from a thread of its own, so a dead collector never slows a request.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from cachelane.core import VERSION
from cachelane.core.config import Config
from cachelane.core.turn import Turn
from cachelane.proxy.collector import Collector
from cachelane.proxy.logs import log
from cachelane.store.readings import Reading

_REREAD_SECONDS = 5
_FLUSH_SECONDS = 3
_COUNTERS = {
    "cost.paid": ("USD", "What was paid, at API prices"),
    "cost.baseline": ("USD", "What plain Claude Code would have been billed"),
    "cost.saved": ("USD", "The saving of the requests that saved"),
    "cost.lost": ("USD", "The extra cost of the requests that cost more, such as pings"),
    "rebuild.cost": ("USD", "What writing a cached prefix again cost, by cause"),
    "rebuild.count": ("1", "Cached prefixes that were written again, by cause"),
    "request.count": ("1", "Requests, by kind"),
}


def _query_source(turn: Turn) -> str:
    if turn.kind in ("side", "ping"):
        return "auxiliary"
    return "subagent" if turn.agent else "main"


@contextlib.contextmanager
def _in_the_environment(variables: dict[str, str]) -> Iterator[None]:
    """The SDK reads its options there as it starts."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class Metrics:
    def __init__(self) -> None:
        self._named = Collector.named()
        self._named_at = time.monotonic()
        self._collector: Collector | None = None  # unless none is wanted
        self._why_not_started = ""
        self._exporter: Any = None
        self._provider: Any = None
        self._instruments: dict[str, Any] = {}

    @property
    def problem(self) -> str:
        """Why metrics that are wanted do not arrive, if so."""
        if self._exporter and self._exporter.has_failed:
            return "the collector did not take the last export"
        return self._why_not_started

    async def follow(self, config: Config) -> None:
        """Starts, stops or moves the export, as CacheLane's and Claude Code's settings now say."""
        if time.monotonic() - self._named_at > _REREAD_SECONDS:
            self._named = Collector.named()
            self._named_at = time.monotonic()
        collector = self._named if self._named.is_wanted(config) else None
        if collector == self._collector:
            return
        self._collector = collector
        await self.close()
        self._exporter = None
        obstacle = collector.obstacle if collector else None
        self._why_not_started = obstacle[0] if obstacle else ""
        if collector and not obstacle:
            await asyncio.to_thread(self._start, collector)

    def _start(self, collector: Collector) -> None:
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # its errors can quote a header
        try:
            with _in_the_environment(collector.variables):
                self._start_provider(collector)
        except (ImportError, ValueError, OSError) as error:
            log.exception("cannot export over OTLP")
            self._why_not_started = f"the exporter could not start ({type(error).__name__})"
            return
        meter = self._provider.get_meter("cachelane", VERSION)
        instruments = {name: meter.create_counter(f"cachelane.{name}", *about) for name, about in _COUNTERS.items()}
        instruments["limit"] = meter.create_gauge("cachelane.limit.used", "%", "How much of a plan's window is used")
        self._instruments = instruments

    def _start_provider(self, collector: Collector) -> None:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
        from opentelemetry.sdk.resources import Resource

        from cachelane.proxy.exporter import Exporter

        self._exporter = Exporter(collector)
        resource = Resource.create({"service.name": "cachelane", "service.version": VERSION})
        reader = PeriodicExportingMetricReader(self._exporter)
        self._provider = MeterProvider([reader], resource, shutdown_on_exit=False)

    def count(self, turn: Turn) -> None:
        if not self._instruments or turn.kind == "fault":
            return
        labels = {"model": turn.model, "query_source": _query_source(turn)}
        if self._named.variables.get("OTEL_METRICS_INCLUDE_SESSION_ID", "").lower() not in ("false", "0"):
            labels["session.id"] = turn.session
        paid = turn.paid_usd or 0
        saved = turn.saved_usd or 0
        # A counter only rises, so a loss has one of its own.
        amounts = {
            "cost.paid": paid,
            "cost.baseline": max(0, paid + saved),
            "cost.saved": max(0, saved),
            "cost.lost": max(0, -saved),
        }
        for name, amount in amounts.items():
            self._instruments[name].add(amount, labels)
        self._instruments["request.count"].add(1, labels | {"kind": turn.kind})
        if turn.cause:
            self._instruments["rebuild.cost"].add(turn.cause_usd, labels | {"cause": turn.cause})
            self._instruments["rebuild.count"].add(1, labels | {"cause": turn.cause})

    def gauge(self, readings: list[Reading]) -> None:
        for kind, percent, _ in readings if self._instruments else ():
            self._instruments["limit"].set(percent, {"window": kind})

    async def close(self) -> None:
        provider = self._provider
        if not provider:
            return
        self._provider = None
        self._instruments = {}

        def flush() -> None:
            with contextlib.suppress(Exception):  # the SDK raises a bare one when the collector is away
                provider.shutdown(_FLUSH_SECONDS * 1000)

        flushing = threading.Thread(target=flush, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)
