"""The meter as a subscriber meets it: on the first day, on extra usage, with two accounts and with idle windows."""

import time

import pytest

from cachelane.core import week
from cachelane.core.week import DAY, HOUR, WEEK, Rhythm
from cachelane.store import limits
from cachelane.store.readings import Reading
from tests.helpers import cli, cli_json, write, write_settings
from tests.plugin_client import Client
from tests.transcripts import Transcript

SMALL_REPLY = {"cache_creation_input_tokens": 15_000, "output_tokens": 50}
NOW = time.time()


def reply(client, usage=SMALL_REPLY, began_at=None, **windows):
    """Each window is its percent, and in how many hours it resets."""
    client.rig.sleep(1)
    meter = [
        {"kind": kind, "percentUsed": used, "resetsAt": NOW + left * HOUR} for kind, (used, left) in windows.items()
    ]
    return client.tell("reply", role="main", usage=usage, limits=meter, began_at=began_at)


def redraw(session, used, hours=96, env=None):
    meter = {"seven_day": {"used_percentage": used, "resets_at": NOW + hours * HOUR}}
    return cli("statusline", stdin={"session_id": session, "rate_limits": meter}, env=env)


def weekly(**options):
    return cli_json("limits", **options)["seven_day"]


@pytest.mark.parametrize("kind", ["seven_day", "five_hour", "seven_day_opus"])
def test_the_first_prompt_is_not_blamed_for_what_came_before(rig, kind):
    said = reply(Client(rig, "first", login="subscription"), **{kind: (82, 3 if kind == "five_hour" else 96)})
    window = cli_json("limits")[kind]
    assert window["by_session"][0]["percent"] <= 2
    assert window["unseen_percent"] >= 80
    assert "not seen here" in said["notice"]


def test_use_from_before_the_install_is_found_in_the_transcripts(rig, home):
    earlier = Transcript("earlier", ttl="1h", start=NOW - 2 * DAY).turns(90, lines=200, cold=True)
    earlier.write(home / ".claude" / "projects" / "app" / "earlier.jsonl")
    cli("install")
    said = reply(Client(rig, "first", login="subscription"), seven_day=(82, 96))
    largest, first = weekly()["by_session"]
    assert (largest["session"], first["session"]) == ("earlier", "first")
    assert largest["percent"] > 80
    assert "earlier" in said["notice"]


@pytest.mark.parametrize("is_full_at_first", [True, False])
def test_extra_usage_is_shown_apart_in_dollars_and_announced_once(rig, is_full_at_first):
    client = Client(rig, login="subscription")
    if not is_full_at_first:
        reply(client, five_hour=(99, 2))
        reply(client, {"input_tokens": 100}, five_hour=(100, 2))
    answers = [reply(client, {"input_tokens": 250_000 + n}, five_hour=(100, 2)) for n in range(3)]
    assert ["extra usage" in said.get("notice", "") for said in answers] == [True, False, False]
    found = cli_json("limits")
    assert found["extra_usage"]["usd"] == pytest.approx(3, abs=0.01)
    assert sum(row["percent"] for row in found["five_hour"]["by_session"]) <= 2
    assert "Extra usage since" in cli("limits")
    cli("export", "--name", "a", "--out", "a.csv")
    figures = cli_json("stats", "--by", "day")
    for view in figures, *figures["rows"]:
        assert view["paid_usd"] - view["api_equivalent_usd"] == pytest.approx(3, abs=0.01)
    assert cli_json("rollup", "a.csv")["paid_usd"] == pytest.approx(3, abs=0.01)


def test_each_config_folder_shows_its_own_accounts_meter(home):
    work = {"CLAUDE_CONFIG_DIR": str(home / "work")}
    redraw("own", 92)
    assert "weekly 4%" in redraw("work", 4, hours=150, env=work)
    assert "weekly 92%" in redraw("own", 92)
    assert (weekly()["used_percent"], weekly(env=work)["used_percent"]) == (92, 4)


def test_a_meter_follows_the_login_and_not_the_folder(home):
    def log_in(account, folder=home):
        write_settings({"oauthAccount": {"accountUuid": account, "organizationUuid": "o"}}, folder / ".claude.json")

    log_in("one")
    redraw("s", 92)
    log_in("two")
    assert weekly() is None
    redraw("s", 4, hours=150)
    log_in("one", home / "work")
    assert (weekly()["used_percent"], weekly(env={"CLAUDE_CONFIG_DIR": str(home / "work")})["used_percent"]) == (4, 92)


@pytest.mark.parametrize("hours", [96, 168])
@pytest.mark.parametrize("was_drawn_before", [True, False])
def test_an_idle_window_does_not_undo_a_reset(hours, was_drawn_before):
    if was_drawn_before:
        redraw("idle", 58)
    redraw("busy", 60)
    redraw("busy", 2, hours)
    assert "weekly 2%" in redraw("idle", 58)
    assert "weekly 3%" in redraw("busy", 3, hours)


def test_every_window_that_the_client_reports_is_shown(rig):
    client = Client(rig, login="subscription")
    reply(client, five_hour=(10, 3), seven_day=(20, 96), seven_day_sonnet=(30, 96), spend_limit=(40, 200))
    shown = cli("limits")
    for line in "5-hour limit: 10%", "Weekly limit: 20%", "Weekly Sonnet limit: 30%", "Spend limit: 40%":
        assert line in shown
    assert not cli_json("limits")["seven_day_sonnet"]["by_model"]
    assert "weekly Sonnet 30%" in redraw("s", 20)


def test_a_gateways_spend_limit_does_not_make_a_key_a_subscription(rig):
    reply(Client(rig), spend_limit=(40, 200))
    assert not cli_json("stats", "--scope", "all")["api_equivalent"]


def test_the_allowance_is_in_every_view_and_adds_up_to_what_is_left():
    assert "today" in redraw("s", 40)
    window = weekly()
    assert sum(day["percent"] for day in window["allowance"]) == pytest.approx(60, abs=0.3)
    assert sum(day["percent"] for day in window["allowance"][1:]) > 20
    for shown in cli("limits"), cli("status", "--limits"):
        assert "Today:" in shown
        assert "Left for each day" in shown


@pytest.mark.parametrize(("worked", "free"), [((0, 1, 2, 3, 4), 6), ((5, 6), 2)])
def test_the_allowance_goes_by_the_users_own_days(worked, free):
    monday = week.midnight(NOW, -time.localtime(NOW).tm_wday)
    days = [week.midnight(monday, day - 7 * back) for back in range(1, 5) for day in worked]
    rhythm = Rhythm((day + hour * HOUR, 1) for day in days for hour in range(9, 17))
    allowed = week.allowance(rhythm, used=0, used_today=0, now=monday, span=(monday, week.midnight(monday, 7)))
    assert sum(allowed) == pytest.approx(100)
    assert allowed[worked[0]] > 4 * allowed[free]
    assert rhythm.share(monday, monday + WEEK) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("five_hour_then", [{}, {"five_hour": {"used_percentage": 0}}])
def test_an_idle_window_whose_five_hours_have_ended_moves_no_meter(five_hour_then):
    def draw(session, weekly_percent, others):
        windows = {"seven_day": {"used_percentage": weekly_percent, "resets_at": NOW + 96 * HOUR}} | others
        return cli("statusline", stdin={"session_id": session, "rate_limits": windows})

    draw("idle", 10, {"five_hour": {"used_percentage": 30, "resets_at": NOW + 60}})
    draw("busy", 60, {"five_hour": {"used_percentage": 50, "resets_at": NOW + 5 * HOUR}})
    shown = draw("idle", 10, five_hour_then)
    assert "5-hour 50%" in shown
    assert "weekly 60%" in shown


def test_a_slow_reply_is_not_taken_for_a_reset(rig):
    slow = Client(rig, "slow", login="subscription")
    began_at = slow.now
    reply(Client(rig, "quick", login="subscription"), five_hour=(100, 2))
    reply(slow, began_at=began_at, five_hour=(94, 2))
    assert cli_json("limits")["five_hour"]["used_percent"] == 100


@pytest.mark.parametrize("full", ["seven_day_opus", "spend_limit"])
def test_another_window_that_is_full_silences_no_warning(rig, full):
    said = reply(Client(rig, login="subscription"), seven_day=(90, 120), **{full: (100, 120)})
    assert "weekly limit runs out" in said["notice"]


def test_days_of_use_elsewhere_are_not_all_put_down_to_today():
    def read(db):
        meter = limits.own_meter(db)
        meter.add("s", [Reading("seven_day", 10, NOW + 2 * DAY)], NOW - 4 * DAY)
        meter.add("s", [Reading("seven_day", 55, NOW + 2 * DAY)], NOW)

    write(read)
    assert weekly()["today_percent"] < 20
