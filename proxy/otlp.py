"""Sends the figures to a team's OpenTelemetry collector, through the official SDK and its standard variables.

The SDK exports from a thread of its own, so a dead collector never slows a request.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import logging
import os
import threading
from typing import Any

from cachelane.core import VERSION
from cachelane.core.config import Config
from cachelane.core.turn import Turn
from cachelane.proxy.logs import log
from cachelane.store import client_settings
from cachelane.store.meter import Reading

SWITCH = "CACHELANE_OTLP"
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


def variables() -> dict[str, str]:
    """Claude Code keeps its OTEL_ variables from hooks, so the user's and the managed settings are read for them."""
    env = client_settings.personal()["env"]
    return {name: value for name, value in env.items() if name.startswith("OTEL_") or name == SWITCH}


def is_wanted(config: Config, env: dict[str, str]) -> bool:
    return bool(config["telemetry.otlp"]) or client_settings.is_on(env.get(SWITCH))


def exporter_module(env: dict[str, str]) -> str:
    protocol = env.get("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL") or env.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    return f"opentelemetry.exporter.otlp.proto.{'grpc' if protocol == 'grpc' else 'http'}.metric_exporter"


class Metrics:
    def __init__(self) -> None:
        self._env = variables()
        self._provider: Any = None
        self._instruments: dict[str, Any] = {}
        self._is_wanted = False

    async def follow(self, config: Config) -> None:
        if (wanted := is_wanted(config, self._env)) != self._is_wanted:
            self._is_wanted = wanted
            await (asyncio.to_thread(self._start) if wanted else self.close())

    def _start(self) -> None:
        os.environ.update(self._env)
        os.environ.setdefault("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")  # as Claude Code has it
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # its errors can quote a header
        try:
            from opentelemetry.sdk.metrics import MeterProvider
            from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
            from opentelemetry.sdk.resources import Resource

            reader = PeriodicExportingMetricReader(
                importlib.import_module(exporter_module(self._env)).OTLPMetricExporter()
            )
        except (ImportError, ValueError, OSError):
            log.exception("cannot export over OTLP")
            return
        resource = Resource.create({"service.name": "cachelane", "service.version": VERSION})
        self._provider = MeterProvider([reader], resource, shutdown_on_exit=False)
        source = self._provider.get_meter("cachelane", VERSION)
        self._instruments = {
            name: source.create_counter(f"cachelane.{name}", *about) for name, about in _COUNTERS.items()
        } | {"limit": source.create_gauge("cachelane.limit.used", "%", "How much of a plan's window is used")}

    def count(self, turn: Turn) -> None:
        if not self._instruments or turn.kind == "fault":
            return
        labels = {
            "model": turn.model,
            "query_source": "auxiliary" if turn.kind in ("side", "ping") else "subagent" if turn.agent else "main",
        }
        if self._env.get("OTEL_METRICS_INCLUDE_SESSION_ID", "").lower() not in ("false", "0"):
            labels["session.id"] = turn.session
        paid, saved = turn.paid_usd or 0, turn.saved_usd or 0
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
        for name, amount in (("rebuild.cost", turn.cause_usd), ("rebuild.count", 1)) if turn.cause else ():
            self._instruments[name].add(amount, labels | {"cause": turn.cause})

    def gauge(self, readings: list[Reading]) -> None:
        for kind, percent, _ in readings if self._instruments else ():
            self._instruments["limit"].set(percent, {"window": kind})

    async def close(self) -> None:
        provider, self._provider, self._instruments = self._provider, None, {}

        def flush() -> None:
            with contextlib.suppress(Exception):  # the SDK raises a bare one when the collector is away
                provider.shutdown(_FLUSH_SECONDS * 1000)

        if provider:
            (thread := threading.Thread(target=flush, daemon=True)).start()
            await asyncio.to_thread(thread.join, _FLUSH_SECONDS)
