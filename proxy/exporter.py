"""Delivers metrics in the collector's own protocol. Imported only when one is named, as the SDK is an extra."""

from __future__ import annotations

import importlib
import ssl
from typing import Any

import httpx
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import Counter
from opentelemetry.sdk.metrics.export import AggregationTemporality, MetricExporter, MetricExportResult, MetricsData
from opentelemetry.util.re import parse_env_headers

from cachelane.proxy.collector import GRPC, JSON, Collector

_JSON_TIMEOUT_SECONDS = 10


class _JsonSender:
    """The SDK's own exporters speak only protobuf."""

    def __init__(self, collector: Collector) -> None:
        self._url = collector.url
        self._headers = dict(parse_env_headers(collector.option("HEADERS"), liberal=True))
        self._headers["content-type"] = "application/json"
        self._tls = httpx.create_ssl_context()
        if authority := collector.option("CERTIFICATE"):
            self._tls = ssl.create_default_context(cafile=authority)
        if certificate := collector.option("CLIENT_CERTIFICATE"):
            self._tls.load_cert_chain(certificate, collector.option("CLIENT_KEY") or None)

    def export(self, metrics: MetricsData) -> MetricExportResult:
        body = MessageToJson(encode_metrics(metrics), use_integers_for_enums=True, indent=None)
        try:
            reply = httpx.post(
                self._url, content=body, headers=self._headers, verify=self._tls, timeout=_JSON_TIMEOUT_SECONDS
            )
        except (httpx.HTTPError, ValueError):
            return MetricExportResult.FAILURE
        return MetricExportResult.SUCCESS if reply.is_success else MetricExportResult.FAILURE

    def shutdown(self) -> None:
        """It keeps no connection."""


def _sender_for(collector: Collector) -> Any:
    if collector.protocol == JSON:
        return _JsonSender(collector)
    transport = "grpc" if collector.protocol == GRPC else "http"
    module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.metric_exporter")
    return module.OTLPMetricExporter(endpoint=collector.url)


class Exporter(MetricExporter):
    def __init__(self, collector: Collector) -> None:
        is_cumulative = collector.option("TEMPORALITY_PREFERENCE").lower() == "cumulative"
        temporality = AggregationTemporality.CUMULATIVE if is_cumulative else AggregationTemporality.DELTA
        super().__init__(preferred_temporality={Counter: temporality})  # delta, as Claude Code has it
        self._sender = _sender_for(collector)
        self.has_failed = False  # the last time

    def export(self, metrics_data: MetricsData, timeout_millis: float = 0, **kwargs: Any) -> MetricExportResult:
        result: MetricExportResult = self._sender.export(metrics_data)
        self.has_failed = result is not MetricExportResult.SUCCESS
        return result

    def force_flush(self, timeout_millis: float = 0) -> bool:
        return True  # nothing is buffered here

    def shutdown(self, timeout_millis: float = 0, **kwargs: Any) -> None:
        self._sender.shutdown()
