"""Metrics reach the collector that is named, in its protocol, or none is sent and the user is told why."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc

from cachelane.core.config import Config
from cachelane.core.turn import Turn
from cachelane.proxy import otlp
from cachelane.store.link import Daemon
from tests.helpers import Mock, cli, cli_json, hello, post, wait_until, write_settings
from tests.test_run import call

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"
OPT_IN = {"CACHELANE_OTLP": "1"}


@pytest.fixture
def collector():
    with Mock() as server:
        yield server


def job(mock, variables):
    return call(env=OPT_IN | {"ANTHROPIC_BASE_URL": mock.url} | variables)


def finding(env=None):
    checks = cli_json("doctor", status=1, env=env)["checks"]
    return next(check for check in checks if check["name"] == "opentelemetry")


@pytest.mark.parametrize(
    ("variables", "path"),
    [
        ({ENDPOINT: "{}/", PROTOCOL: "http/json"}, "/v1/metrics"),
        (
            {
                "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "{}/own",
                "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": "http/json",
                PROTOCOL: "grpc",
            },
            "/own",
        ),
    ],
)
def test_json_is_sent_as_json(mock, collector, variables, path):
    variables = {name: value.format(collector.url) for name, value in variables.items()}
    job(mock, variables | {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer made-up"})
    sent = collector.last
    assert (sent.path, sent.headers["content-type"]) == (path, "application/json")
    assert sent.headers["authorization"] == "Bearer made-up"
    metrics = json.loads(sent.raw)["resourceMetrics"][0]["scopeMetrics"][0]["metrics"]
    paid = next(metric["sum"] for metric in metrics if metric["name"] == "cachelane.cost.paid")
    assert paid["aggregationTemporality"] == 1 and paid["dataPoints"][0]["asDouble"] > 0


def test_grpc_is_sent_as_grpc(mock):
    received = []

    class Service(metrics_service_pb2_grpc.MetricsServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return metrics_service_pb2.ExportMetricsServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        job(mock, {ENDPOINT: f"http://127.0.0.1:{port}", PROTOCOL: "grpc", "no_proxy": "127.0.0.1"})
    finally:
        server.stop(0)
    assert "cachelane.cost.paid" in str(received)


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({ENDPOINT: ""}, "no collector is named"),
        ({ENDPOINT: "collector"}, "not a URL"),
        ({PROTOCOL: "thrift"}, "thrift is not an OTLP protocol"),
        ({"OTEL_METRICS_EXPORTER": "none"}, "OTEL_METRICS_EXPORTER is none"),
        ({"OTEL_SDK_DISABLED": "true"}, "OTEL_SDK_DISABLED"),
    ],
)
def test_without_a_usable_collector_nothing_is_sent_and_the_reason_is_given(mock, collector, variables, reason):
    # As the outbound proxy too, so that an export to the SDK's default address would be caught.
    variables = {ENDPOINT: collector.url, "HTTP_PROXY": collector.url} | variables
    assert reason in finding(OPT_IN | variables)["detail"]
    assert reason in job(mock, variables)
    assert not collector.requests


def test_doctor_names_what_is_set_only_in_the_shell(config, collector):
    write_settings({"env": OPT_IN})
    cli("install")
    check = finding({ENDPOINT: collector.url})
    assert check["status"] == "fail" and ENDPOINT in check["detail"]


def test_doctor_says_when_the_collector_refuses(config, collector):
    collector.default = lambda handler: handler.fail(401)
    write_settings({"env": OPT_IN | {ENDPOINT: collector.url, "OTEL_METRIC_EXPORT_INTERVAL": "50"}})
    daemon = Daemon(config)
    daemon.ensure("session", {"session": "one"})
    post(config["proxy.port"], hello().body())
    wait_until(lambda: daemon.ask("status")[1].get("metrics_problem"))
    assert "did not take" in finding()["detail"]


def test_a_collector_that_is_named_later_is_followed(collector, monkeypatch):
    monkeypatch.setattr(otlp, "_REREAD_SECONDS", -1)
    metrics = otlp.Metrics()

    async def export():
        await metrics.follow(Config())
        write_settings({"env": OPT_IN | {ENDPOINT: collector.url}})
        await metrics.follow(Config())
        metrics.count(Turn(0, "one"))
        await metrics.close()

    asyncio.run(export())
    assert b"cachelane.request.count" in collector.last.raw
