"""The planner's answers to the plugin's events."""

import json
import random

import pytest

from cachelane.planner.pause import Cue, Pause, after
from tests.helpers import cli, cli_json, set_config, stood_down, totals
from tests.plugin_client import MODEL, TTL_VARIABLE, Client

OTHER_MODEL = "claude-sonnet-5-6"
LARGE = 240_000
WINDOW_VARIABLE = "CLAUDE_CODE_AUTO_COMPACT_WINDOW"
AGAINST_ANY_SUMMARY = [
    {"window": 800_000, "window_source": "settings"},
    {"settings": {"modelSettings": {model: {"autoCompactWindow": 800_000} for model in (MODEL, OTHER_MODEL)}}},
    {"variables": {WINDOW_VARIABLE: "800000"}},
    {"variables": {"CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "95"}},
    {"auto_compaction": False},
    {"recall": False},
    {"guarded": True},
    {"version": "2.1.322"},
]


@pytest.fixture(autouse=True)
def summaries_only_at_pauses(config):
    set_config({"compaction.when_large": False})


def test_a_long_pause_ends_in_a_summary_with_its_notice(rig):
    client = Client(rig).work(LARGE)
    assert client.pause()[-1] == "compact" and not client.cold_orders
    assert all(part in client.answer["notice"] for part in ("240,300 tokens", "save about $", "compaction.at_pauses"))
    assert "cachelane_expand" in client.answer["instructions"] and -0.10 < totals()["saved_share"] < 0


@pytest.mark.parametrize(
    ("size", "calls", "surroundings"),
    [
        (195_000, (), {}),
        (LARGE, ["Bash"], {}),
        (LARGE, ["AskUserQuestion"], {}),
        (LARGE, (), {"draft": True}),
        (LARGE, (), {"asking": True}),
        (LARGE, (), {"tasks": ["shell"]}),
        (LARGE, (), {"tasks": ["workflow"]}),
        (LARGE, (), {"agents": ["a1"]}),
    ],
)
def test_what_holds_a_summary_off(rig, size, calls, surroundings):
    assert set(Client(rig).work(size, last_calls=calls).pause(**surroundings)) == {"ping"}


@pytest.mark.parametrize("switch", [*AGAINST_ANY_SUMMARY, {"idle_compaction": False}])
def test_a_switch_that_is_set_during_the_pause_holds(rig, switch):
    client = Client(rig).work(LARGE)
    client.facts |= switch
    assert set(client.pause()) == {"ping"}


@pytest.mark.parametrize(
    "command", ["disable", "config set pruner.enabled false", "config set compaction.at_pauses false"]
)
def test_our_own_switches_hold(rig, command):
    client = Client(rig).work(LARGE)
    cli(*command.split())
    assert set(client.pause()) == {"ping"}


def test_disable_stops_all_that_changes_the_context_and_enable_keeps_the_users_choices(rig):
    cli("disable")
    answer = Client(rig).answer
    assert answer["defer"] == [] and answer["output_from"] is None
    assert "instructions" not in rig.event("history", "s", cause="user")
    cli("enable")
    assert Client(rig, "later").answer["defer"] and cli_json("config")["compaction.when_large"] is False


@pytest.mark.parametrize("switch", [{}, *AGAINST_ANY_SUMMARY])
def test_the_window_is_narrowed_unless_a_switch_is_against_it(rig, switch):
    set_config({"compaction.when_large": True})
    client = Client(rig, **switch).work(150_000)
    client.pause(300)  # in which its rows are seen
    client.work(360_000)
    assert (WINDOW_VARIABLE in client.env) is (not switch)
    client.facts["settings"] = {"autoCompactWindow": 800_000}
    client.tell("prompt")
    assert WINDOW_VARIABLE not in client.env


@pytest.mark.parametrize("change", [{"model": OTHER_MODEL}, {"setup": "another window"}, {"size": 11_000}, {"size": 0}])
def test_nothing_is_ordered_for_a_conversation_that_is_not_the_cached_one(rig, change):
    client = Client(rig).work(LARGE)
    client.facts |= change
    assert client.pause() == [] and not stood_down()
    assert Client(rig, "unchanged").work(LARGE).pause()


def test_the_proxy_stops_pinging_once_the_plugin_has_seen_a_switch(rig, mock):
    client = Client(rig, "demo")
    rig.chat(30)
    usage = mock.last.usage
    client.size = usage.prompt
    client.tell(
        "reply",
        role="main",
        usage={"cache_read_input_tokens": usage.cache_read, "cache_creation_input_tokens": usage.written},
    )
    client.tell("rest")
    assert client.pause(256) == []
    rig.wait(20)
    assert len(mock.pings) == 1 and totals()["turns"] == 31
    client.facts["model"] = OTHER_MODEL
    assert client.pause(255) == []
    rig.wait(600)
    assert len(mock.pings) == 1


@pytest.mark.parametrize(("login", "orders"), [("subscription", {"compact"}), ("unknown", {"compact"})])
def test_only_a_key_is_pinged_with(rig, login, orders):
    client = Client(rig).work(LARGE, turns=200)
    client.facts["login"] = login
    assert set(client.pause(draft=True)) == set()
    assert set(client.work(LARGE + 1000, turns=2).pause()) == orders


def test_a_prompt_cancels_the_wake_up_and_a_late_one_does_nothing(rig):
    client = Client(rig).work(LARGE)
    assert client.answer["wake_at"]
    assert client.tell("prompt")["wake_at"] is None
    assert client.tell("rest")["wake_at"]
    rig.sleep(1000)
    assert client.tell("wake").get("do") is None


def test_a_summary_that_fails_is_billed_with_its_retries_and_not_tried_again(rig):
    client = Client(rig).work(LARGE)
    client.failure = "failed"
    assert client.pause() == ["compact"] and "notice" not in client.answer
    assert totals()["paid_usd"] == pytest.approx(client.paid, abs=1e-4) and totals()["compactions"] == 0
    assert "compact" not in client.work(LARGE + 9000, turns=2).pause() and stood_down() == {"compaction"}


def test_after_a_skipped_summary_the_users_own_is_not_ours(rig):
    client = Client(rig).work(LARGE)
    client.failure = "skipped"
    assert client.pause() == ["compact"]
    client.summarise("user")
    assert totals()["compactions"] == 0 and "notice" not in client.answer and not stood_down()


@pytest.mark.parametrize("summary", ["", "It ran out of context.\nSummary:\n\nIf you need specific details, read"])
def test_an_empty_summary_is_thrown_away(rig, summary):
    client = Client(rig).work(LARGE)
    assert client.first_order()["do"] == "compact"
    said = client.tell("reply", role="compaction", usage={"cache_read_input_tokens": LARGE}, summary=summary)
    assert said["cancel"] and "notice" not in said and stood_down() == {"compaction"}


def test_a_summary_is_called_off_if_the_user_comes_back_before_it_starts(rig):
    client = Client(rig).work(LARGE)
    assert client.first_order()["do"] == "compact"
    client.tell("prompt")
    assert client.tell("history", cause="plugin")["cancel"]


def test_a_ping_that_buys_output_stands_down(rig):
    assert Client(rig).work(90_000).pause(ping_output=1500) == ["ping"] and stood_down() == {"keepalive"}


@pytest.mark.parametrize(("version", "max_tokens"), [("2.1.358", 1), ("2.1.340", 1), ("2.1.322", None)])
def test_a_ping_asks_for_one_token_where_the_client_can(rig, version, max_tokens):
    client = Client(rig, version=version).work(90_000)
    assert client.first_order().items() >= {"do": "ping", "max_tokens": max_tokens}.items()


@pytest.mark.parametrize(("running", "pinged"), [(["a1"], ["", "a1"]), ([], [""])])
def test_a_waiting_sub_agent_is_pinged_after_the_main_thread(rig, running, pinged):
    client = Client(rig).work(90_000, last_calls=["Agent"])
    for read in 0, 60_000:
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": 60_000}
        client.tell("reply", role="subagent", agent="a1", usage=usage, calls=["Bash"])
    rig.sleep(265)
    answers = [client.tell("wake", agents=running) for _ in range(4)]
    assert [answer["agent"] for answer in answers if "do" in answer] == pinged


@pytest.mark.parametrize(("output", "goes_on"), [(0, False), (9, True)])
def test_a_ping_without_counts_is_never_ordered_again_at_once(rig, output, goes_on):
    client = Client(rig).work(90_000)
    assert client.first_order()["do"] == "ping"
    assert client.tell("reply", role="subagent", usage={"input_tokens": 9})["wake_at"] is None
    wake_at = client.tell("reply", role="ping", usage={"output_tokens": output})["wake_at"]
    assert wake_at == (pytest.approx(client.now + 265, abs=5) if goes_on else None)


def test_an_order_that_reports_late_leaves_the_next_pause_open():
    for ordered, ended in (Cue.PING_ORDERED, Cue.PING_WAS_IN_VAIN), (Cue.SUMMARY_ORDERED, Cue.SUMMARY_ENDED):
        out = after(Pause.OPEN, ordered)
        assert after(out, ended) is Pause.CLOSED
        assert after(after(out, Cue.REQUEST_BEGAN), ended) is Pause.OPEN


def test_where_the_cap_stops_a_ping_explain_says_so(rig):
    client = Client(rig).work(90_000, turns=1)
    assert set(client.pause(3000)) == {"ping"}
    client.work(91_000, turns=1)
    assert "would have passed the cap" in cli("explain", "--session-id", "s")


def test_a_rare_tool_that_was_called_once_stays_loaded(rig):
    for number in range(30):
        assert Client(rig, f"s{number}").work(30_000, turns=2).answer["defer"] == ["ScheduleWakeup", "Workflow"]
    Client(rig).work(30_000, turns=2, last_calls=["Workflow"])
    assert Client(rig, "later").answer["defer"] == ["ScheduleWakeup"]
    assert Client(rig, "no search", tools={"Workflow": 5773}).answer["defer"] == []


@pytest.mark.parametrize(("threshold", "is_promoted"), [(50_000, True), (200_000, False)])
def test_only_a_large_conversation_is_cached_for_an_hour(rig, threshold, is_promoted):
    set_config({"keepalive.large_prefix_threshold_tokens": threshold})
    client = Client(rig).work(80_000)
    for _ in range(80):
        rig.sleep(3000)
        client.work(client.size + 100, turns=1)
    assert (client.ttl == "1h") is is_promoted


@pytest.mark.parametrize("change", ["disable --all", "the user's own TTL"])
def test_the_client_gets_its_own_ttl_back(rig, change):
    set_config({"proxy.cache_ttl": "1h"})
    client = Client(rig)
    assert client.env == {TTL_VARIABLE: "1h"}
    if change == "disable --all":
        cli(*change.split())
    else:
        client.facts["settings"] = {"promptCacheTtl": "5m"}
    assert client.tell("prompt")["env"] == {TTL_VARIABLE: None}


@pytest.mark.parametrize("raw", [b"", b"[]", b"\xff", b'{"event": "later"}'])
def test_input_that_is_no_event_brings_no_order(raw):
    assert json.loads(cli("hook", "event", stdin=raw)) in ({}, {"step_aside": True})


@pytest.mark.parametrize(("token", "is_a_plan"), [("sk-ant-oat01-x", True), ("gateway", False)])
def test_the_hook_carries_an_event_to_the_daemon_and_knows_a_plans_token(token, is_a_plan):
    event = {"event": "reply", "session_id": "s", "login": "key", "model": MODEL, "usage": {"input_tokens": 1000}}
    cli("hook", "event", stdin=event, env={"ANTHROPIC_AUTH_TOKEN": token})
    cli("doctor", status=1)  # waits for the daemon's writes
    figures = cli_json("stats", "--scope", "all")
    assert (figures["paid_usd"], figures["api_equivalent"]) == (0.004, is_a_plan)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_what_users_do_is_never_cold_never_overruled_and_billed_in_full(rig, seed):
    chance = random.Random(seed)
    client = Client(rig, is_prunable=seed % 2)
    ordered = []
    for _ in range(40):
        client.work(min(360_000, client.size + chance.choice([21_000, 60_000, 200_000])), turns=chance.choice([2, 12]))
        client.pause(chance.choice([1, 100, 400]))
        switch = {}
        match chance.randrange(7):
            case 0:
                client.facts["model"] = chance.choice([MODEL, OTHER_MODEL])
            case 1:
                client.size = chance.randrange(20_000, client.size)
            case 2:
                switch = chance.choice([*AGAINST_ANY_SUMMARY, {"idle_compaction": False}])
            case 3:
                client.failure = chance.choice(["failed", "skipped"])
            case 4:
                client.summarise("user")
        before = client.facts
        client.facts = before | switch
        ordered += client.pause(chance.choice([200, 900, 5000, 40_000]))
        assert not switch or "compact" not in client.done
        client.facts = before
        client.failure = None
    assert client.prunes if client.is_prunable else "compact" in ordered
    assert "ping" in ordered and not client.cold_orders
    assert totals()["paid_usd"] == pytest.approx(client.paid, abs=1e-3)
