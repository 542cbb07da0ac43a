"""`pace` in the real Claude Code, on a subscription whose meter the mock plays."""

import time
from itertools import pairwise

import pytest

from tests.claude_code import STARTING_ENV, Screen, isolated, log_in, tool
from tests.helpers import DONE, Handler, cli, cli_json, wait_until

DAY = 86400


class MockMeter:
    def __init__(self, claude, home, percent):
        self.percent = percent
        self._resets_at = int(time.time() + 4 * DAY)
        log_in(claude, home, "subscription")
        claude.mock.default = self._answer
        cli("install")

    def _answer(self, handler):
        plain = handler.reply
        name = "anthropic-ratelimit-unified"
        meter = {f"{name}-status": "allowed", f"{name}-7d-reset": self._resets_at}
        meter[f"{name}-7d-utilization"] = self.percent / 100
        handler.reply = lambda status, body, headers=(): plain(status, body, dict(headers) | meter)
        try:
            Handler.as_the_api(handler)
        finally:
            del handler.reply


def stated_efforts(request):
    parts = request.json, *request.json["messages"]
    return [part["output_config"]["effort"] for part in parts if "output_config" in part]


def is_suggestion(request):
    return b"[SUGGESTION MODE" in request.raw


def model_of_explore(claude, window, **arguments):
    claude.main += [
        [tool("Agent", description="Look", prompt="Look around", subagent_type="Explore", **arguments)],
        DONE,
    ]
    since = len(claude.mock.requests)
    window.ask("Explore")
    by_agents = lambda: [one for one in claude.mock.requests[since:] if one.headers.get("x-claude-code-agent-id")]  # noqa: E731
    return wait_until(by_agents)[0].json["model"]


@isolated
def test_explore_runs_on_the_small_model_until_the_pace_recovers(claude, home):
    meter = MockMeter(claude, home, 85)
    cli("pace", "on")
    before = claude.settings.read_bytes()
    with claude.open_window() as window:
        window.ask("Hello")
        assert "haiku" in model_of_explore(claude, window, run_in_background=False)
        assert "sonnet" in model_of_explore(claude, window, model="sonnet", run_in_background=False)
        assert "opus" in claude.last_turn.json["model"]
        meter.percent = 2
        window.ask("The week was reset")
        assert "opus" in model_of_explore(claude, window, run_in_background=False)
    assert claude.settings.read_bytes() == before


@pytest.mark.parametrize("ending", ["recovery", "/effort xhigh", "/cachelane pace off"])
@isolated
def test_effort_comes_down_a_level_at_a_time_and_goes_back(claude, home, ending):
    meter = MockMeter(claude, home, 85)
    turns = []

    def ask(screen):
        screen.ask(claude, "Go on")
        turns.append(claude.last_turn)

    with Screen(claude.env, "--effort", "xhigh") as screen:
        ask(screen)
        screen.type("/cachelane pace")
        screen.wait_for("Pace is on")
        for _ in range(3):
            ask(screen)
        assert cli_json("limits")["pace"]["in_force"] == ["quiet", "small_readers", "lower_effort"]
        if ending == "recovery":
            meter.percent = 2
            ask(screen)
            turns.pop()
        else:
            screen.type(ending)
            time.sleep(1)
        ask(screen)
        shown = screen.lines()
    assert [stated_efforts(turn)[-1] for turn in turns] == ["xhigh", "high", "medium", "medium", "xhigh"]
    assert shown.count("effort high in place of xhigh") == shown.count("no prompt suggestions or recaps") == 1
    for earlier, later in pairwise(turns):
        assert later.usage.cache_read >= earlier.usage.prompt


@isolated
def test_suggestions_stop_and_come_back_and_a_recap_that_is_asked_for_is_made(claude, mock, home):
    meter = MockMeter(claude, home, 85)

    def suggests_after_a_turn(screen):
        since = len(mock.requests)
        screen.ask(claude, "Go on")
        time.sleep(2)
        return any(map(is_suggestion, mock.requests[since:]))

    with Screen(claude.env | {"CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "true"}) as screen:
        screen.ask(claude, "Hello")
        assert suggests_after_a_turn(screen)
        cli("pace", "on")
        assert not suggests_after_a_turn(screen)
        screen.type("/recap")
        wait_until(lambda: b"The user stepped away" in mock.last.raw)
        meter.percent = 2
        screen.ask(claude, "The week was reset")
        time.sleep(2)
        assert suggests_after_a_turn(screen)


@isolated
def test_a_lowered_effort_is_sent_just_as_the_users_own_command_sends_it(claude, home):
    MockMeter(claude, home, 85)

    def efforts_after(command):
        with Screen(claude.env, "--effort", "xhigh") as screen:
            screen.ask(claude, "Hello")
            screen.type(command)
            time.sleep(1)
            screen.ask(claude, "Go on")
        return stated_efforts(claude.last_turn)

    assert efforts_after("/effort high") == efforts_after("/cachelane pace") == ["high", "xhigh", "high"]


@isolated
def test_an_earlier_effort_command_does_not_end_the_step_after_a_clear(claude, home):
    MockMeter(claude, home, 85)
    with Screen(claude.env) as screen:
        for command in "/effort high", "/cachelane pace", "/clear":
            screen.type(command)
            time.sleep(1)
            screen.ask(claude, "Go on")
    assert stated_efforts(claude.last_turn)[-1] == "medium"


@pytest.mark.skipif("CACHELANE_TEST_SLOW" not in STARTING_ENV, reason="waits three minutes; set CACHELANE_TEST_SLOW")
@pytest.mark.timeout(400)
@pytest.mark.parametrize("state", ["on", "off"])
@isolated
def test_no_recap_is_made_while_the_user_is_away(claude, mock, home, state):
    MockMeter(claude, home, 85)
    cli("pace", state)
    with Screen(claude.env) as screen:
        for _ in range(4):
            screen.ask(claude, "Go on")
        screen.type("\x1b[O", enter=False)  # the terminal loses the focus
        time.sleep(190)
        assert not screen.shows("API Error")
    assert any(b"The user stepped away" in request.raw for request in mock.requests) == (state == "off")
