import random
from itertools import groupby

import pytest

from cachelane.core.week import DAY, HOUR, WEEK
from cachelane.planner.pace import Forecast, Pace, Shares
from tests import paced_week
from tests.helpers import cli, cli_json, set_config, totals
from tests.paced_week import Subscriber
from tests.plugin_client import MODEL

AS_USUAL = False, False, "xhigh"
EVERY_STEP = True, True, "medium"


def far_behind(rig, **options):
    """With most of the limit gone early in the week, and every step taken."""
    set_config({"pace.enabled": True})
    user = Subscriber(rig, resets_at=rig.mock.clock.now() + 5 * DAY, used=80, **options)
    for _ in range(4):
        user.prompt()
    return user


def test_it_is_off_by_default_and_a_heavy_week_runs_out(rig):
    user, done = paced_week.play(rig, demand=125)
    assert set(user.steps) == {AS_USUAL}
    assert done < 0.85
    [warning] = [notice for notice in user.notices if "runs out" in notice]
    assert "`/cachelane pace`" in warning


@pytest.mark.parametrize("seed", range(3))
def test_a_heavy_week_lasts_longer_and_no_step_flaps(rig, seed):
    cli("pace", "on")
    user, done = paced_week.play(rig, demand=125, seed=seed)
    assert done > 0.9
    for step in 0, 1:
        assert len(list(groupby(steps[step] for steps in user.steps))) <= 3  # off, on, and off again at most
    announcements = [notice for notice in user.notices if notice.startswith("So that")]
    assert announcements
    assert len(announcements) == len(set(announcements))


@pytest.mark.parametrize("seed", range(3))
def test_a_light_week_is_left_alone(rig, seed):
    cli("pace", "on")
    user, done = paced_week.play(rig, demand=55, seed=seed)
    assert done == 1
    assert set(user.steps) == {AS_USUAL}
    assert not user.notices


@pytest.mark.parametrize(("at_reset", "level"), [(100, 0), (101, 1), (108, 2), (116, 3), (200, 4)])
def test_it_takes_the_mildest_steps_that_would_close_the_gap(at_reset, level):
    pace = Pace(efforts={"m": "xhigh"})
    shares = Shares(readers=0.15, output=0.4)
    for _ in range(5):
        rest = (at_reset - 40) * (1 - pace.relief(pace.level, shares))
        pace.follow([Forecast("seven_day", 40, 40 + rest, 0, WEEK)], shares, DAY, at_a_prompt=True)
    assert pace.level == level


def test_no_step_is_counted_as_a_saving(rig):
    assert far_behind(rig).prompt() == EVERY_STEP
    assert totals()["paid_usd"] > 0
    assert totals()["saved_usd"] <= 0


def test_the_steps_come_in_order_and_end_with_the_window(rig):
    user = far_behind(rig)
    assert [effort for _, _, effort in user.steps] == ["xhigh", "high", "medium", "medium"]
    assert "lower effort" in cli("limits")
    rig.sleep(5 * DAY + 1)
    user.used = 0
    user.resets_at += WEEK
    assert user.prompt() == AS_USUAL


@pytest.mark.parametrize(
    ("choice", "then"),
    [
        ({"chose_effort": True}, (True, True, "xhigh")),
        ({"quiet_choices": [True, True]}, (False, True, "medium")),
    ],
)
def test_a_later_choice_of_the_users_wins_even_after_a_restart(rig, choice, then):
    user = far_behind(rig, quiet_choices=[False, True])
    user.facts |= choice
    assert user.prompt() == then
    rig.restart()
    assert user.prompt() == then


def test_a_session_that_is_started_at_another_effort_keeps_it(rig):
    first = far_behind(rig)
    second = Subscriber(rig, first.resets_at, first.used, effort="max", session="second")
    third = Subscriber(rig, first.resets_at, first.used, session="third")
    assert [second.prompt()[2] for _ in range(2)] == ["max", "max"]
    assert third.prompt() == EVERY_STEP


@pytest.mark.parametrize("model", ["claude-opus-4-8", "claude-unheard-of"])
def test_effort_stays_where_a_change_would_break_the_cache(rig, model):
    assert far_behind(rig, model=model).prompt() == (True, True, "xhigh")


@pytest.mark.parametrize("word", ["off", "pace off", " PACE  OFF "])
def test_a_command_lifts_every_step(rig, word):
    user = far_behind(rig)
    assert user.prompt() == EVERY_STEP
    user.tell("command", word=word)
    assert user.prompt() == AS_USUAL
    assert cli_json("config")["pace.enabled"] == (word == "off")


def test_another_account_is_not_paced(rig, home):
    first = far_behind(rig)
    other = Subscriber(rig, first.resets_at, used=3, session="other", config_folder=str(home / "work"))
    assert [other.prompt(), other.prompt(), first.prompt()] == [AS_USUAL, AS_USUAL, EVERY_STEP]


@pytest.mark.parametrize(
    ("call", "definition", "is_small"),
    [
        ({"agent_type": "Explore", "source": "built-in"}, "", True),
        ({"agent_type": "Explore", "source": "built-in", "named_model": "opus"}, "", False),
        ({"agent_type": "Explore", "source": "built-in", "model_for_all": "sonnet"}, "", False),
        ({"agent_type": "general-purpose", "source": "built-in"}, "", False),
        ({}, "---\nname: scout\ntools: Read, Grep\n---\nLook.", True),
        ({}, "\ufeff---\r\nname: scout\r\ntools:\r\n  - Read\r\n---\r\nLook.", True),
        ({}, "---\nname: scout\ntools: Read\nmodel: opus\n---\nLook.", False),
        ({}, "---\nname: scout\ntools: Read, Edit\n---\nLook.", False),
        ({}, "---\nname: scout\n---\nHas every tool.", False),
        ({}, "---\nname: [scout\n---\nBroken.", False),
    ],
)
def test_only_a_reader_that_names_no_model_gets_the_small_one(rig, home, call, definition, is_small):
    (home / ".claude" / "agents").mkdir(parents=True)
    (home / ".claude" / "agents" / "scout.md").write_bytes(definition.encode())
    said = far_behind(rig).tell("spawn", **call or {"agent_type": "scout", "source": "userSettings"})
    assert ("model" in said) == is_small


def test_limits_shows_the_rise_with_and_without_a_step_once_it_can_tell(rig):
    chance = random.Random(1)
    user = Subscriber(rig, resets_at=rig.mock.clock.now() + 5 * DAY, used=40)
    for is_on in False, True:
        assert "With" not in cli("limits")
        set_config({"pace.enabled": is_on})
        for _ in range(30):
            user.prompt(chance.uniform(0.6, 1))
    effect = cli_json("limits")["pace"]["steps"]["lower_effort"]
    assert effect["without"]["percent_per_prompt"] == pytest.approx(0.8, abs=0.08)
    assert effect["with"]["percent_per_prompt"] == pytest.approx(0.8 * 0.65, abs=0.08)
    assert "Without" in cli("limits")


def test_a_switch_of_model_is_no_choice_of_effort(rig):
    user = far_behind(rig)
    for model, effort in ("claude-sonnet-5-6", "medium"), (MODEL, "xhigh"):
        user.facts["model"] = model
        user.effort = effort
        assert user.prompt() == EVERY_STEP


def test_each_window_is_told_though_a_headless_run_was_first(rig):
    job = far_behind(rig, headless=True)
    window = Subscriber(rig, job.resets_at, job.used, session="window")
    window.prompt()
    assert "effort medium in place of xhigh" in " ".join(window.notices)
    assert "runs out" in " ".join(window.notices)


def test_steps_that_return_are_announced_again(rig):
    user = far_behind(rig)
    for used in 2, 85:
        user.used = used
        user.notices.clear()
        user.prompt()
        user.prompt()
        assert ("should now last" if used == 2 else "So that your weekly limit lasts") in " ".join(user.notices)


def test_a_choice_outlasts_the_five_hour_window_while_the_week_is_short(rig):
    set_config({"pace.enabled": True})
    user = Subscriber(rig, resets_at=rig.mock.clock.now() + 5 * DAY, used=5)
    user.other_windows = [{"kind": "five_hour", "percentUsed": 90, "resetsAt": user.now + 4 * HOUR}]
    for used in 5, 5, 80, 80:
        user.used = used
        user.prompt()
    user.tell("prompt", chose_effort=True)
    user.notices.clear()
    rig.sleep(5 * HOUR)
    user.other_windows = [{"kind": "five_hour", "percentUsed": 1, "resetsAt": user.now + 5 * HOUR}]
    assert {user.prompt(), user.prompt()} == {(True, True, "xhigh")}
    assert not user.notices


@pytest.mark.parametrize(("kind", "steps"), [("seven_day_sonnet", AS_USUAL), ("seven_day_opus", EVERY_STEP)])
def test_a_limit_for_one_model_slows_only_that_model(rig, kind, steps):
    set_config({"pace.enabled": True})
    user = Subscriber(rig, resets_at=rig.mock.clock.now() + 5 * DAY, used=5)
    user.other_windows = [{"kind": kind, "percentUsed": 95, "resetsAt": user.resets_at}]
    assert [user.prompt() for _ in range(4)][-1] == steps


def test_a_reading_without_its_reset_time_changes_nothing(rig):
    user = far_behind(rig)
    user.resets_at = None
    user.used += 1
    assert {user.prompt(), user.prompt()} == {EVERY_STEP}
