"""Which OpenTelemetry collector the standard variables name, and why nothing can be sent if that is so."""

from __future__ import annotations

import importlib.util
import os
from typing import NamedTuple
from urllib.parse import urlsplit

from cachelane.core.config import Config
from cachelane.store import client_settings

SWITCH = "CACHELANE_OTLP"
GRPC = "grpc"
PROTOBUF = "http/protobuf"
JSON = "http/json"
_PREFIX = "OTEL_EXPORTER_OTLP_"


def _is_url(endpoint: str) -> bool:
    try:
        parts = urlsplit(endpoint)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _has_sdk() -> bool:
    try:
        return importlib.util.find_spec("opentelemetry.exporter.otlp.proto.http") is not None
    except ImportError:
        return False


class Collector(NamedTuple):
    variables: dict[str, str]
    has_headers_helper: bool

    @staticmethod
    def named(*, by_shell: bool = True) -> Collector:
        """By the user's and the managed settings, never a project's. Claude Code keeps the shell's OTEL_ variables
        from whatever it starts, so without `by_shell` this is what a daemon that it has started sees."""
        env = {name: value for name, value in os.environ.items() if by_shell or name == SWITCH}
        has_helper = False
        for scope, _, settings in client_settings.scopes(os.sep):
            if scope != client_settings.PROJECT:
                env |= client_settings.variables(settings)
                has_helper = has_helper or bool(settings.get("otelHeadersHelper"))
        ours = {name: value.strip() for name, value in env.items() if name.startswith("OTEL_") or name == SWITCH}
        return Collector({name: value for name, value in ours.items() if value}, has_helper)

    def is_wanted(self, config: Config) -> bool:
        return bool(config["telemetry.otlp"]) or client_settings.is_on(self.variables.get(SWITCH))

    def option(self, name: str) -> str:
        """The variable for metrics beats the general one."""
        return self.variables.get(f"{_PREFIX}METRICS_{name}") or self.variables.get(_PREFIX + name, "")

    @property
    def protocol(self) -> str:
        return self.option("PROTOCOL") or PROTOBUF

    @property
    def url(self) -> str:
        endpoint = self.option("ENDPOINT")
        if self.protocol == GRPC or f"{_PREFIX}METRICS_ENDPOINT" in self.variables:
            return endpoint
        return endpoint.rstrip("/") + "/v1/metrics"

    @property
    def exporter_variables(self) -> set[str]:
        """The names of those that say where metrics go, and how."""
        other_signals = f"{_PREFIX}LOGS_", f"{_PREFIX}TRACES_"
        return {name for name in self.variables if name.startswith(_PREFIX) and not name.startswith(other_signals)}

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """Why nothing is sent, and the fix."""
        exporters = self.variables.get("OTEL_METRICS_EXPORTER", "otlp")
        if not self.option("ENDPOINT"):
            return "no collector is named", f"Set {_PREFIX}ENDPOINT under env in Claude Code's settings.json."
        if self.protocol not in (GRPC, PROTOBUF, JSON):
            return f"{self.protocol} is not an OTLP protocol", f"Use {GRPC}, {PROTOBUF} or {JSON}."
        if self.protocol != GRPC and not _is_url(self.url):
            return "the collector's endpoint is not a URL", "Begin it with http:// or https://."
        if "otlp" not in map(str.strip, exporters.split(",")):
            return f"OTEL_METRICS_EXPORTER is {exporters}", "Add otlp to it."
        if self.variables.get("OTEL_SDK_DISABLED", "").lower() == "true":
            return "OTEL_SDK_DISABLED is set", "Unset it."
        if self.has_headers_helper and not self.option("HEADERS"):
            return "CacheLane does not run otelHeadersHelper", f"Set {_PREFIX}HEADERS too."
        if not _has_sdk():
            return "the OpenTelemetry SDK is not installed", "Install CacheLane with its `otel` extra."
        return None
