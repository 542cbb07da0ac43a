import random
import time

import pytest

from cachelane.core.bill import Bill
from cachelane.core.models import DEFAULT_MODEL
from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.store import ledger
from cachelane.store.limits import own_meter
from cachelane.store.models import load_models
from cachelane.store.readings import Reading
from tests.helpers import PLAN_LOGIN, cli, cli_json, write
from tests.plugin_client import Client

HOUR = 3600


def eight_windows(seed, read_weight, unseen=0.0, limits=(1,) * 8):
    """Three sessions at once on a meter that is rounded to a whole percent. Returns the true use of the last window."""
    chance, model, start = random.Random(seed), load_models()[DEFAULT_MODEL], time.time() - 39 * HOUR

    def fill(db):
        for window in range(8):
            opened, used, sizes = start + 5 * HOUR * window, 0.0, [0, 0, 0]
            for step in range(300):
                at, who = opened + 45 * step, chance.randrange(3)
                if chance.random() < 0.02 or sizes[who] > 360_000:
                    sizes[who] = 0
                grown = chance.randint(200, 6000) if sizes[who] else chance.randint(20_000, 150_000)
                usage = Usage(0, sizes[who], 0, grown, chance.randint(50, 1500))
                sizes[who] += grown
                rise = (grown + read_weight * usage.cache_read + 5 * usage.output) / 90_000 / limits[window]
                used += rise + (chance.random() < 0.05) * chance.expovariate(1) * 20 * 0.2 * unseen / (1 - unseen)
                turn = Turn(at, f"s{who}", "a" * (who == 2), subscription=True, agent_type="Explore" * (who == 2))
                turn.set_prices(model, usage, Bill.of(model, usage))
                ledger.add_turn(db, turn)
                own_meter(db).add(turn.session, [Reading("five_hour", round(used), opened + 5 * HOUR)], at)
        return used

    return write(fill)


@pytest.mark.parametrize(("seed", "weight"), list(enumerate([0, 0.011, 0.04, 0.07, 0.1])))
def test_the_read_weight_is_learned_from_rounded_readings(seed, weight):
    used, found = eight_windows(seed, weight), cli_json("limits")
    assert found["weights"]["cache_read"] == pytest.approx(weight, abs=0.01) and found["weights"]["cache_write"] == 1
    window = found["five_hour"]
    assert window["used_percent"] == round(used) and not window["unseen_percent"]
    for part in "session", "model", "agent_type", "token_class":
        assert sum(row["percent"] for row in window[f"by_{part}"]) == pytest.approx(round(used), abs=0.1)


@pytest.mark.parametrize(("seed", "weight"), list(enumerate([0, 0.02, 0.05, 0.08, 0.1])))
def test_with_a_fifth_unseen_the_interval_covers_the_truth(seed, weight):
    eight_windows(seed, weight, unseen=0.2)
    found = cli_json("limits")
    low, high = found["weights"]["interval"]["cache_read"]
    assert low <= weight <= high < low + 0.15


def test_the_planner_takes_the_learned_tariff_and_people_get_plain_words(rig, home):
    eight_windows(1, 0.08)
    rig.restart()
    assert rig.service.knowledge.quota.weights.read == pytest.approx(0.08, abs=0.01)
    shown = cli("limits") + cli("status", "--limits") + cli("report", "--no-open", "--out", home / "r.html")
    page = (home / "r.html").read_text(encoding="utf-8")
    assert "Explore" in shown and "Cache reads" in shown and "<polyline" in page and "cache_" not in shown + page


def test_with_no_readings_it_says_how_to_get_them():
    assert "cachelane install" in cli("limits") and cli_json("limits")["five_hour"] is None


def test_one_notice_names_the_main_consumer_when_the_pace_will_hit_the_limit(rig):
    client, notices = Client(rig, login="subscription"), []
    resets = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 4 * HOUR))
    for percent in range(1, 60):
        rig.sleep(30)
        limits = [{"kind": "five_hour", "percentUsed": percent, "resetsAt": resets}]
        usage = {"cache_creation_input_tokens": 2000 + percent}
        said = client.tell("reply", role="subagent", agent="a", agent_type="Explore", usage=usage, limits=limits)
        notices += [said["notice"]] if "notice" in said else []
    assert len(notices) == 1 and "5-hour limit runs out" in notices[0] and "Explore" in notices[0]


def test_the_status_line_reads_and_shows_the_limits():
    windows = {"five_hour": (42, HOUR), "seven_day": (9.5, 50 * HOUR)}
    given = {kind: {"used_percentage": used, "resets_at": time.time() + left} for kind, (used, left) in windows.items()}
    line = cli("statusline", stdin={"session_id": "s", "rate_limits": given})
    assert "5-hour 42%" in line and "$" not in line and cli_json("limits")["seven_day"]["used_percent"] == 9.5
    assert "another machine" in cli("limits")


def test_reply_headers_are_read(rig, mock):
    meters = {
        "anthropic-ratelimit-unified-5h-utilization": "0.37",
        "anthropic-ratelimit-unified-5h-reset": int(time.time() + HOUR),
    }
    mock.script.append(lambda handler: handler.reply(200, b"{}", meters))
    rig.chat(headers=PLAN_LOGIN)
    assert cli_json("limits")["five_hour"]["used_percent"] == 37


def test_a_rise_that_our_tokens_do_not_explain_is_shown_as_unseen():
    used, window = eight_windows(0, 0.02), cli_json("limits")["five_hour"]
    write(
        lambda db: own_meter(db).add("s0", [Reading("five_hour", round(used) + 15, window["resets_at"])], time.time())
    )
    assert cli_json("limits")["five_hour"]["unseen_percent"] == pytest.approx(15, abs=3)


@pytest.mark.parametrize("weight", [0.011, 0.07])
@pytest.mark.parametrize("limits", [(1, 1, 1, 1, 2, 2, 2, 2), (1.5, 1.5, 1.5, 1, 1, 1, 1, 1), (1, 2, 2, 1, 1, 2, 1, 2)])
def test_the_fit_survives_a_change_of_the_limit(weight, limits):
    eight_windows(3, weight, limits=limits)
    found = cli_json("limits")
    assert found["weights"]["cache_read"] == pytest.approx(weight, abs=0.012)
    assert found["weights"]["fitted"]
    assert not found["five_hour"]["unseen_percent"]
