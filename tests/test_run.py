import asyncio
import signal
import socket
import subprocess
import sys

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from cachelane.core.bill import DOLLARS
from cachelane.core.config import Config
from cachelane.proxy import private
from cachelane.proxy.bypass import BypassWatch
from cachelane.simulate.api import Api
from cachelane.simulate.chat import Chat
from cachelane.store.models import load_models
from tests.helpers import CACHELANE, Mock, cli, hello, post, read, totals, wait_until, write_settings

# Sends its standard input as a request, as often as it is told to, and prints each status.
CALLER = """
import os, sys, urllib.error, urllib.request
body = sys.stdin.buffer.read()
for _ in range(int(sys.argv[1])):
    try:
        with urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body) as reply:
            print(reply.read() and reply.status)
    except urllib.error.HTTPError as error:
        print(error.code, error.read())
"""


@pytest.fixture(autouse=True)
def base_url(mock, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", mock.url + "/team")


def call(*flags, times=1, body=None, **options):
    return cli("run", *flags, "--", sys.executable, "-c", CALLER, times, stdin=body or hello().body(), **options)


def test_a_command_reaches_its_own_upstream_and_the_figures_are_told(mock, home):
    assert "2 requests, paid $0." in call(times=2, env={"GITHUB_STEP_SUMMARY": str(home / "step.md")})
    assert mock.last.path == "/team/v1/messages" and "| Paid | $0." in (home / "step.md").read_text()
    paid = totals()["paid_usd"]
    assert call("--summary", "s.json") == "200\n" and read("s.json")["paid_usd"] == pytest.approx(
        totals()["paid_usd"] - paid
    )
    assert not (home / ".claude").exists()


def test_the_exit_status_passes_through_and_the_proxy_ends():
    said = cli(
        "run", "--", sys.executable, "-c", "import os; print(os.environ['ANTHROPIC_BASE_URL']); exit(7)", status=7
    )
    with pytest.raises(OSError):
        socket.create_connection(("127.0.0.1", int(said.split(":")[2].partition("/")[0])))
    assert "no reply came" in said and "cannot be run" in cli("run", "--", "no-such-program", status=127)
    assert "name the command" in cli("run", status=2) and "not an amount" in cli("run", "--budget", "-1", "x", status=2)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_passes_through(name):
    script = "import signal, time; signal.signal(2, signal.SIG_DFL); print(flush=True); time.sleep(60)"
    command = [*CACHELANE, "run", "--", sys.executable, "-c", script]
    heard = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.Signals[name], signal.SIG_DFL)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **heard) as job:
        job.stdout.readline()
        job.send_signal(signal.Signals[name])
        assert job.wait(20) == 128 + signal.Signals[name]


def test_a_spent_budget_refuses_further_requests_and_fails_the_job(mock):
    said = call("--budget", "0.01", times=3, status=3)
    assert len(mock.requests) == 1 and said.count("402") == 2 and "budget of $0.01 is spent" in said
    assert "has no price" in call("--budget", "9", times=2, body=hello(model="unheard-of").body(), status=3)


def test_a_key_is_never_moved_to_the_gateway_of_settings_that_may_not_be_loaded(mock):
    with Mock() as gateway:
        write_settings({"env": {"ANTHROPIC_BASE_URL": gateway.url, "ANTHROPIC_AUTH_TOKEN": "theirs"}})
        call(env=(key := {"ANTHROPIC_API_KEY": "made-up"}))
        assert (len(mock.requests), len(gateway.requests)) == (1, 0)
        assert "--upstream" in call("--budget", "5", env=key, status=1)
        call()  # the command may load a key of its own
        assert not gateway.requests
        call("--upstream", gateway.url)
        assert len(gateway.requests) == 1


def test_a_job_that_waits_six_minutes_in_a_tool_costs_less_than_direct(mock, monkeypatch):
    monkeypatch.setattr(private, "Clock", lambda: mock.clock)
    direct, chat = Api(mock.clock.now), Chat()

    def job(url):
        port = url.split(":")[2].partition("/")[0]
        chat.say("user", chat.text(3000))
        for wait in 360, 0:
            mock.replies.append([slow := chat.call("Bash", command="make test")])
            direct.bill(body := chat.body())
            post(int(port), body, chat.headers(), path=url.partition(f":{port}")[2] + "/v1/messages")
            chat.answer(slow, "ok")
            if wait:
                wait_until(lambda: totals()["turns"])
                mock.clock.skip(270)
                wait_until(lambda: totals()["keepalive_counts"]["pings"])
                mock.clock.skip(wait - 270)

    async def run():
        proxy = private.PrivateProxy(Config(), "", None, BypassWatch("none"))
        await asyncio.to_thread(job, await proxy.start(mock.url, {}))
        return await proxy.close()

    figures, model = asyncio.run(run()), load_models()[chat.model]
    ours, plain = (sum(DOLLARS.price(model, usage, 2e9) for usage in api.bills) for api in (mock.api, direct))
    assert ours < 0.6 * plain and figures["saved_usd"] == pytest.approx(plain - ours, rel=0.02)


def test_figures_go_to_a_collector_only_with_the_opt_in():
    with Mock() as collector:
        standard = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_RESOURCE_ATTRIBUTES": "team.id=red"}
        call(env=standard)
        assert not collector.requests
        call("--summary", "s.json", env=standard | {"CACHELANE_OTLP": "1"})
        [sent] = ExportMetricsServiceRequest.FromString(collector.last.raw).resource_metrics
    points = {metric.name: metric.sum.data_points[0] for metric in sent.scope_metrics[0].metrics}
    assert points["cachelane.cost.paid"].as_double == pytest.approx(read("s.json")["paid_usd"], abs=1e-6)
    assert {pair.key for pair in points["cachelane.cost.saved"].attributes} == {"model", "query_source", "session.id"}
    assert "team.id" in [pair.key for pair in sent.resource.attributes]


def test_a_collector_that_never_answers_holds_up_no_request(mock):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_METRIC_EXPORT_INTERVAL": "1",
        }
        variables |= {"CACHELANE_OTLP": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "1000"}  # longer than `cli` would wait
        assert call(times=20, env=variables).count("200\n") == 20


def test_a_run_inside_a_run_stays_within_the_outer_budget(mock):
    inner = *CACHELANE, "run", "--", sys.executable, "-c", CALLER, 3
    cli("run", "--budget", "0.01", "--", *inner, stdin=hello().body(), status=3)
    assert len(mock.requests) == 1
