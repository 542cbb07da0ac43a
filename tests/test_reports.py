import math
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from cachelane.core.turn import Turn
from cachelane.reports import experiment
from cachelane.store import database, ledger, paths
from tests.helpers import CACHELANE, PLAN_LOGIN, cli, cli_json, hello, post, running, wait_until
from tests.test_audit import slow_day

HOSTILE = "</td><script>document.title='run'</script><img src=x>[red]\x1b[2J"


@pytest.fixture
def recorded(rig):
    chat = rig.chat(8)
    chat.answer(chat.call(HOSTILE, file_path=HOSTILE), chat.text(900))
    rig.send(chat)
    rig.wait(300)
    rig.come_back(chat)
    writer = database.Writer()
    writer.write(lambda db: ledger.note_session(db, chat.session, os.path.join(os.getcwd(), HOSTILE), ""))
    writer.close()


def test_names_stay_text_in_the_terminal_and_the_page(recorded, home):
    commands = ["sessions"], ["explain", "--top-blocks", "--session-id", "demo"], ["benchmark", "dashboard", "--once"]
    for command in commands:
        output = cli(*command)
        assert "[red]\\x1b[2J" in output and "\x1b" not in output
    assert "idle expiry" in cli("report", "--no-open", "--out", home / "r.html")
    page = (home / "r.html").read_text(encoding="utf-8")
    assert "script&gt;&lt;img" in page and not re.search(r"<script|<img|https?://", page)
    assert all(f'<rect class="{kind}"' in page for kind in ("read", "write", "ping", "saved")) and "<line" in page


def test_the_page_renders_in_a_browser_with_and_without_data(recorded, home):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("no Chromium is installed")
    cli("report", "--no-open", "--out", home / "full.html")
    cli("report", "--no-open", "--out", home / "empty.html", "--since", "2999-01-01")
    cli("audit", slow_day(project=HOSTILE).write(home / "t.jsonl"), "--html", home / "audit.html")
    for name, text in ("full", "Request by request"), ("empty", "Nothing is recorded yet"), ("audit", "Would save"):
        flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--proxy-server=127.0.0.1:9",
            f"--user-data-dir={home / 'browser'}",
        ]
        shown = subprocess.run(
            [browser, *flags, "--dump-dom", (home / f"{name}.html").as_uri()], capture_output=True, timeout=120
        ).stdout.decode()
        assert text in shown and "<title>CacheLane report</title>" in shown and "<img" not in shown


def test_every_view_is_sensible_with_no_data_and_makes_no_database():
    for command in (
        ["stats"],
        ["sessions"],
        ["report", "--no-open"],
        ["benchmark", "live-report"],
        ["benchmark", "dashboard"],
    ):
        assert "recorded yet" in cli(*command)
    assert "no turn is recorded" in cli("explain", status=1) and cli("debug", "pruner") == "[]\n"
    assert not os.path.exists(paths.home())


def test_a_subscriptions_dollars_are_labelled(rig):
    rig.chat(1, PLAN_LOGIN, ttl="1h")
    assert "On a subscription (API-equivalent)" in cli("stats") and cli_json("benchmark", "live-report")["turns"] == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Python has no pseudo-terminal on Windows")
def test_the_dashboard_is_live(rig):
    chat = rig.chat()
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows(pattern):
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 65536))
        return re.search(pattern, shown)

    with running([*CACHELANE, "benchmark", "dashboard"], stdout=terminal, env=os.environ | {"TERM": "xterm"}):
        wait_until(lambda: shows(rb"Turns +1"))
        assert not shows(rb"Turns +2")
        rig.work(chat, 1)
        wait_until(lambda: shows(rb"Turns +2"))
    os.close(screen)
    os.close(terminal)


def test_the_demo_is_labelled_touches_nothing_and_its_stats_match_its_bills(home):
    assert "generated" in cli("demo", env={"HTTP_PROXY": "http://127.0.0.1:9"})
    result = cli_json("demo")
    assert (
        result["saved_ratio"] == pytest.approx(result["stats"]["savings_ratio"], abs=0.02)
        and result["saved_ratio"] > 0.2
    )
    assert not os.path.exists(paths.home())


def test_the_ab_interval_is_over_phases_and_leaves_out_each_switch():
    writer, costs = database.Writer(), [50, 100, 60, 120, 55, 90]
    for number, cost in enumerate(costs):
        for offset, units in enumerate([9999, cost, cost]):
            writer.write(lambda db, turn=Turn(10 * number + offset, "s", cost_units=units): ledger.add_turn(db, turn))  # noqa: B008
    writer.close()
    phases = [experiment.Phase(10 * number, 10 * number + 10, number % 2 == 0) for number in range(7)]
    result = database.read(lambda db: experiment.compare(db, phases))
    assert result["saved"] == pytest.approx(1 - (math.prod(costs[::2]) / math.prod(costs[1::2])) ** (1 / 3), abs=1e-3)
    assert result["interval_95"] == pytest.approx([0.182, 0.651], abs=0.01) and result["phases_on"] == 3
    assert database.read(lambda db: experiment.compare(db, phases[:3]))["interval_95"] is None


def test_the_ab_test_really_switches_the_proxy(daemon, config, mock):
    cli("config", "set", "proxy.cache_ttl", "1h")
    done, chat = threading.Event(), hello()

    def traffic():
        while not done.is_set():
            post(config["proxy.port"], chat.body(), chat.headers())
            time.sleep(0.02)

    (thread := threading.Thread(target=traffic)).start()
    try:
        output = cli("benchmark", "ab-test", "--phases", 4, "--length", "0.5s")
    finally:
        done.set()
        thread.join()
    assert "95% interval" in output and {b'"1h"' in request.raw for request in mock.requests} == {True, False}
    post(config["proxy.port"], chat.body(), chat.headers())
    assert b'"1h"' in mock.last.raw
