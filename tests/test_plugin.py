"""The planner's answers to the plugin's events."""

import json

import pytest

from tests.helpers import cli, cli_json, set_config, totals

MODEL = "claude-opus-5-6"
TOOLS = {"Bash": 4000, "Read": 2000, "Agent": 5000, "ToolSearch": 1400, "Workflow": 5773, "ScheduleWakeup": 4705}


class Client:
    """Stands in for Claude Code and the mod."""

    def __init__(self, rig, session="s", login="key", **start):
        self.rig, self.session, self.size, self.answer, self.done = rig, session, 0, {}, []
        self.tier = "ephemeral_1h_input_tokens" if login == "subscription" else "ephemeral_5m_input_tokens"
        self.tell("start", **{"login": login, "model": MODEL, "tools": TOOLS, "window": 400_000} | start)

    def tell(self, event, **fields):
        said = self.rig.event(event, self.session, **fields)
        self.answer |= said
        return said

    def reply(self, role="main", grow=0, output=300, **fields):
        usage = {"cache_read_input_tokens": self.size, "cache_creation": {self.tier: grow}, "output_tokens": output}
        self.size += grow
        return self.tell("reply", role=role, model=MODEL, usage=usage, **fields)

    def work(self, size, turns=100, last_calls=()):
        self.tell("prompt")
        step = (size - self.size - 20_000) // turns
        for turn in range(turns):
            self.rig.sleep(5)
            self.reply(grow=step + 20_000 * (not turn), calls=["Bash"] if turn < turns - 1 else list(last_calls))
        return self

    def pause(self, **surroundings):
        """Obeys until the planner lets go. Returns what was done."""
        while wake_at := self.answer.pop("wake_at", None):
            self.rig.sleep(wake_at - self.rig.mock.clock.now())
            if order := self.tell("wake", **surroundings).get("do"):
                self.done.append(order)
                self.reply("ping" if order == "ping" else "compaction", output=20 if order == "ping" else 8000)
        return self.done


def test_a_long_pause_brings_pings_and_then_a_compaction_with_its_notice(rig):
    client = Client(rig)
    client.tell("reply", role="subagent", model=MODEL, usage={"input_tokens": 10**6})  # so that the cap has room
    client.work(150_000, turns=2)
    *pings, last = client.pause()
    assert pings and set(pings) == {"ping"} and last == "compact"
    assert all(part in client.answer["notice"] for part in ("150,300 tokens", "save about $", "compaction.at_pauses"))
    assert "cachelane_expand" in client.answer["prompt"] and -0.10 < totals()["saved_share"] < 0


@pytest.mark.parametrize(
    ("size", "calls", "surroundings", "changes"),
    [
        (95_000, (), {}, {}),
        (150_000, ["Bash"], {}, {}),
        (150_000, ["AskUserQuestion"], {}, {}),
        *((150_000, (), {name: True}, {}) for name in ("draft", "awaited", "asking", "shells")),
        (150_000, (), {}, {"compaction.at_pauses": False}),
    ],
)
def test_what_holds_a_compaction_off(rig, size, calls, surroundings, changes):
    set_config(changes)
    assert set(Client(rig).work(size, last_calls=calls).pause(**surroundings)) == {"ping"}


def test_a_subscription_is_compacted_and_never_pinged(rig):
    assert Client(rig, login="subscription", ttl="1h").work(160_000, turns=200).pause() == ["compact"]


def test_where_a_proxy_runs_the_plugin_never_pings(rig):
    assert "ping" not in Client(rig).work(150_000).pause(proxied=True)


def test_a_prompt_cancels_the_wake_up_and_a_late_one_does_nothing(rig):
    client = Client(rig).work(150_000)
    rig.sleep(1000)
    assert client.tell("wake").get("do") is None and client.tell("prompt")["wake_at"] is None


def test_only_rare_tools_are_deferred_and_one_that_this_user_calls_is_not(rig):
    assert Client(rig).answer["defer"] == ["ScheduleWakeup", "Workflow"]
    for number in range(8):
        Client(rig, f"s{number}").work(30_000, turns=2, last_calls=["Workflow"])
    assert Client(rig, "later").answer["defer"] == ["ScheduleWakeup"]
    assert Client(rig, "no search", tools={"Workflow": 5773}).answer["defer"] == []


@pytest.mark.parametrize(
    ("start", "is_chosen"), [({}, True), ({"fixed": ["autoCompactWindow"]}, False), ({"window": 500_000}, False)]
)
def test_the_window_is_chosen_unless_the_user_has_set_it(rig, start, is_chosen):
    assert ("autoCompactWindow" in Client(rig, **start).work(330_000).answer.get("settings", {})) is is_chosen


def test_a_reply_that_both_hands_see_counts_once(rig, mock):
    Client(rig, "demo")
    rig.chat()
    usage = {"cache_creation_input_tokens": mock.last.usage.written, "output_tokens": 1}
    rig.event("reply", role="main", model=MODEL, usage=usage, proxied=True)
    assert totals()["turns"] == 1


@pytest.mark.parametrize(
    "raw", [b"", b"[]", b"\xff", b'{"event": "reply", "session_id": "s", "usage": 3}', b'{"event": "later"}']
)
def test_any_input_gets_a_harmless_answer(config, raw):
    assert not json.loads(cli("hook", "event", stdin=raw)).keys() - {"wake_at", "step_aside"}


def test_the_hook_carries_an_event_to_the_daemon(config):
    event = {"event": "reply", "session_id": "s", "role": "main", "model": MODEL, "usage": {"input_tokens": 1000}}
    cli("hook", "event", stdin=event)
    cli("doctor", status=1)  # waits for the daemon's writes
    assert cli_json("stats", "--scope", "all")["paid_usd"] == 0.004


@pytest.mark.parametrize(("output", "goes_on"), [(0, False), (9, True)])
def test_a_ping_without_counts_is_never_ordered_again_at_once(rig, output, goes_on):
    client = Client(rig).work(90_000)
    rig.sleep(265)
    assert client.tell("wake")["do"] == "ping"
    assert client.tell("reply", role="subagent", model=MODEL, usage={"input_tokens": 9})["wake_at"] is None
    wake_at = client.tell("reply", role="ping", model=MODEL, usage={"output_tokens": output})["wake_at"]
    assert wake_at == (pytest.approx(rig.mock.clock.now() + 265, abs=5) if goes_on else None)


def test_disabling_gives_the_client_its_own_ttl_back(rig):
    set_config({"proxy.cache_ttl": "1h"})
    client = Client(rig)
    assert client.answer["env"] == {"CLAUDE_CODE_PROMPT_CACHE_TTL": "1h"}
    cli("disable", "--all")
    assert client.reply(grow=9000)["env"] == {"CLAUDE_CODE_PROMPT_CACHE_TTL": None}
