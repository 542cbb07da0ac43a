import json
from datetime import timedelta

import pytest
from freezegun import freeze_time

from cachelane.planner import stored
from cachelane.planner.forecast.habits import DELEGATE, TOOL, USER, Habits
from cachelane.proxy import pings
from cachelane.proxy.clock import Clock
from cachelane.simulate.chat import Chat
from tests.helpers import PLAN_LOGIN, Rig, marker_ttls, set_config, stood_down, totals


@pytest.fixture
def frozen(mock, config):
    """The rig, with the real clock class on freezegun's time."""
    with freeze_time("2027-01-04 09:00:00", real_asyncio=True, ignore=[]) as time, Rig(mock) as rig:
        mock.clock = rig.service.clock = rig.service.traffic.clock = Clock()

        def pass_seconds(seconds):
            for _ in range(seconds // 5):
                time.tick(timedelta(seconds=5))
                rig.wait(0)

        rig.pass_seconds, rig.time = pass_seconds, time
        yield rig


def ping_times(mock, since):
    return [round(ping.at - since) for ping in mock.pings]


def test_a_ping_is_the_last_request_with_no_output_sent_before_expiry(frozen, mock):
    set_config({"pruner.enabled": False, "keepalive.policy": "adaptive"})
    chat = frozen.chat(20)
    last = mock.last
    frozen.pass_seconds(600)
    assert ping_times(mock, last.at) == [265, 530, 530]
    assert mock.pings[1].usage.prompt < last.usage.prompt / 10  # once, a small one tests that reads renew the cache
    expected = {key: value for key, value in last.json.items() if key != "stream"} | {"max_tokens": 0}
    assert mock.last.json == expected and mock.last.headers["x-api-key"] == "made-up-key"
    assert frozen.come_back(chat, after=0).usage.cache_read == last.usage.prompt
    assert totals()["keepalive_counts"] == {"pings": 3, "misses": 0} and totals()["savings_ratio"] > 0.2


def test_the_static_policy_uses_the_configured_times(frozen, mock):
    set_config(
        {"keepalive.policy": "static", "keepalive.idle_threshold_seconds": 200, "keepalive.interval_seconds": 100}
    )
    frozen.work(frozen.chat(20), 100, lines=1)  # a bill large enough for the cap to cover a ping that misses
    start = mock.last.at
    frozen.pass_seconds(450)
    assert ping_times(mock, start) == [200, 300, 400]


def test_no_ping_goes_out_after_a_sleep(frozen, mock):
    chat = frozen.chat(20)
    frozen.time.tick(timedelta(seconds=299))
    frozen.pass_seconds(1000)
    assert not mock.pings
    frozen.work(chat, 1)
    frozen.pass_seconds(300)
    assert mock.pings


def test_the_clock_follows_a_jump_forward_and_ignores_one_back(monkeypatch):
    wall = [1000.0]
    monkeypatch.setattr("time.time", lambda: wall[0])
    clock = Clock()
    wall[0] = 5000
    assert clock.now() == pytest.approx(5000, abs=1)
    wall[0] = 0
    assert clock.now() == pytest.approx(5000, abs=1)


def slow_rhythm(rig, chat):
    for _ in range(8):
        rig.time.tick(timedelta(minutes=40))
        rig.come_back(chat, after=0)


def test_a_large_prefix_is_promoted_only_while_it_is_written_anyway(frozen, mock):
    set_config({"pruner.enabled": False})
    chat = frozen.chat(20)
    assert mock.last.usage.prompt > 50_000
    assert not any(request.usage.cache_write_1h for request in mock.requests)
    slow_rhythm(frozen, chat)
    assert marker_ttls(mock.last.json) == ["1h"] * 3
    assert "extended-cache-ttl" in mock.last.headers["anthropic-beta"]
    assert mock.last.usage.cache_read > 50_000  # after 40 minutes, with no ping
    assert totals()["savings_ratio"] > 0


@pytest.mark.parametrize(("turns", "policy"), [(3, "auto"), (20, "adaptive")])
def test_no_promotion_below_the_threshold_or_outside_auto(frozen, mock, turns, policy):
    set_config({"pruner.enabled": False, "keepalive.policy": policy})
    slow_rhythm(frozen, frozen.chat(turns))
    assert not any(request.usage.cache_write_1h for request in mock.requests)


@pytest.mark.parametrize(("client", "forced", "sent"), [("5m", "1h", "1h"), ("1h", "5m", "1h"), ("1h", "auto", "1h")])
def test_a_tier_can_be_forced_but_the_clients_is_never_shortened(rig, mock, client, forced, sent):
    set_config({"proxy.cache_ttl": forced})
    rig.chat(2, ttl=client)
    assert marker_ttls(mock.last.json) == [sent] * 3


@pytest.mark.parametrize(
    ("headers", "fields"),
    [
        (PLAN_LOGIN, {}),
        ({"x-claude-code-agent-id": "finished"}, {}),
        ({"x-claude-code-request-class": "compaction"}, {}),
        ({}, {"thinking": {"type": "enabled", "budget_tokens": 2000}}),
    ],
)
def test_what_is_never_pinged(rig, mock, headers, fields):
    chat = rig.chat(20, headers if "x-claude-code-request-class" not in headers else ())
    rig.send(chat, headers, **fields)
    assert headers is not PLAN_LOGIN or not any(lane.login for lane in rig.service.traffic.memory.lanes.values())
    rig.wait(4000)
    assert not mock.pings
    rig.chat(20, session="ordinary", seed=2)
    rig.wait(300)
    assert mock.pings


def test_off_means_off_even_for_a_ping_that_was_due(rig, mock):
    rig.chat(20)
    rig.wait(300)
    assert len(mock.pings) == 1
    set_config({"keepalive.policy": "off"})
    rig.wait(1000)
    assert len(mock.pings) == 1


def test_a_sub_agent_that_waits_for_its_tool_is_pinged(rig, mock):
    agent = {"x-claude-code-agent-id": "busy"}
    chat = rig.chat(20, agent)
    rig.send(chat, agent, reply=[chat.call("Bash", command="make")])
    rig.wait(280)
    assert len(mock.pings) == 1


@pytest.mark.parametrize(("status", "sent"), [(400, 1), (401, 1), (429, 2), (529, 2)])
def test_a_refused_ping_ends_the_pause_and_a_passing_failure_is_retried_once(rig, mock, status, sent):
    rig.chat(20)
    mock.default = lambda handler: handler.fail(status, "max_tokens: must be at least 1")
    rig.wait(3000)
    assert len(mock.pings) == sent and bool(stood_down()) is (status == 400)


def test_a_ping_that_times_out_is_retried_in_time(rig, mock, monkeypatch):
    monkeypatch.setattr(pings, "TIMEOUT_SECONDS", 0.5)
    rig.chat(20)
    mock.script.append(lambda handler: handler.connection.recv(1))
    rig.wait(290)
    assert len(mock.pings) == 2 and totals()["keepalive_counts"] == {"pings": 2, "misses": 0}


def test_no_ping_follows_one_that_missed(rig, mock):
    rig.chat(20)
    mock.api = type(mock.api)(mock.clock.now)
    rig.wait(3000)
    assert totals()["keepalive_counts"] == {"pings": 1, "misses": 1}


@pytest.mark.parametrize("policy", ["static", "auto"])
@pytest.mark.parametrize("turns", [0, 3, 30])
def test_a_session_that_never_returns_stays_under_the_cap_and_shows_its_loss(rig, policy, turns):
    set_config({"keepalive.policy": policy})
    rig.chat(turns)
    rig.wait(7 * 3600)
    assert -0.10 <= totals()["savings_ratio"] < 0 and totals()["saved_usd"] < 0
    rig.loop.run_until_complete(rig.service.tidy())
    assert not rig.service.traffic.memory.lanes


def test_the_chance_of_a_return_follows_the_wait_and_the_users_history():
    habits = Habits()
    chance = {waiting: 1 - habits.survival(waiting, 900, 1165) for waiting in (USER, TOOL, DELEGATE)}
    assert chance[USER] < min(chance[TOOL], chance[DELEGATE])
    leaver, returner = Habits(), Habits()
    for _ in range(30):
        leaver.note_wait(USER, 20_000, returned=False)
        returner.note_wait(USER, 1100, returned=True)
    returner = stored.load(Habits, stored.dump(returner).encode())
    assert 1 - leaver.survival(USER, 900, 1165) < chance[USER] < 1 - returner.survival(USER, 900, 1165)


def test_a_fresh_install_bridges_twelve_minutes(rig, mock):
    chat = Chat()
    chat.say("user", "Please begin.")
    for _ in range(30):  # a conversation that is joined midway has no first turn in the cache to probe with
        chat.answer(chat.call("Skill"), chat.text(300))
    rig.work(chat, 70, lines=1)
    chat.say("assistant", "Done.")
    chat.say("user", "Thanks.")
    rig.send(chat)
    rig.wait(720)
    usage = rig.come_back(chat, after=0).usage
    assert len(mock.pings) == 2 and usage.cache_read > 140_000 and usage.written < 100


def test_a_ping_that_a_gateway_answers_in_full_stands_down(rig, mock):
    def takes_zero_for_unset(handler):
        usage = {"cache_read_input_tokens": mock.api.bills[-1].prompt, "output_tokens": 1500}
        handler.reply(200, json.dumps({"type": "message", "model": "claude-opus-5-6", "usage": usage}).encode())

    rig.chat(30)
    mock.default = takes_zero_for_unset
    rig.wait(3000)
    assert len(mock.pings) == 1 and stood_down() == {"keepalive"}
