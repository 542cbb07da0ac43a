"""A home that an earlier release wrote, with a gateway and pruned conversations, opens whole and uninstalls cleanly."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cachelane.core.config import upstream_settings
from cachelane.planner import stored
from cachelane.planner.pause import Pause
from cachelane.planner.state import SessionState
from cachelane.simulate.chat import Chat
from cachelane.store import config as configs
from cachelane.store import database, paths, recall
from tests.helpers import OLDER, Rig, clearing, cli, cli_json, pruned, read, set_config, totals

FIRST = Path(__file__).parent / "home_0_1_0"
SECOND = Path(__file__).parent / "home_0_2_0"
GATEWAY = {"ANTHROPIC_BASE_URL": "https://gateway.example/team"}


def restore(release, home):
    places = {
        "config.json": paths.own(paths.CONFIG),
        "settings.json": paths.claude("settings.json"),
        "state.json": paths.claude_state(),
        "record.json": paths.claude(*paths.INSTALL_RECORD),
    }
    for name, place in places.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        Path(place).write_text((release / name).read_text().replace("{HOME}", json.dumps(str(home))[1:-1]))
    with closing(sqlite3.connect(paths.own(paths.DATABASE))) as db:
        db.executescript((release / "cachelane.sql").read_text())
        assert db.execute("PRAGMA user_version").fetchone() == (1 if release is FIRST else 2,)


def test_its_figures_and_settings_are_whole(home):
    restore(FIRST, home)
    figures = cli_json("stats", "--scope", "all")
    expected = {"turns": 20, "pruned_blocks": 10, "paid_usd": 0.894532, "saved_usd": 0.216651, "savings_ratio": 0.1972}
    assert figures.items() >= expected.items() and configs.load()["pruner.k"] == 4
    assert "pruned" in cli("explain", "--session-id", "edited") and "Wrote" in cli("report", "--no-open")
    cli("export", "--name", "a", "--out", home / "a.csv")
    assert cli_json("rollup", home / "a.csv")["paid_usd"] == pytest.approx(expected["paid_usd"], abs=2e-6)
    assert "was damaged" not in cli("doctor", status=1)


@pytest.mark.parametrize(("session", "model"), [("edited", "claude-opus-5-6"), ("stubbed", OLDER)])
def test_a_pruned_conversation_goes_on_as_it_was(home, mock, session, model):
    restore(FIRST, home)
    set_config(upstream_settings(mock.url) | {"pruner.k": 1000})  # so that nothing is pruned afresh
    chat = Chat(session=session, model=model)
    chat.say("user", "Please begin.")
    for _ in range(8):
        chat.answer(chat.call("Read", file_path=f"/p/f{len(chat.messages)}.py"), chat.text(300))
    chat.say("assistant", "Finished.")
    chat.say("user", "Next, please.")
    with Rig(mock) as rig:
        sent = rig.send(chat)
    assert len(pruned(sent)) == 5 and not totals()["fallbacks"]
    assert model == OLDER or "Write" in clearing(sent.json)["clear_tool_inputs"]


def test_the_second_releases_figures_export_and_states_are_whole(home):
    restore(SECOND, home)
    assert cli_json("stats", "--scope", "all").items() >= read(SECOND / "stats.json").items()
    assert cli_json("rollup", SECOND / "export.csv")["requests"] == 26
    assert cli_json("limits")["seven_day"]["used_percent"] == 12 and configs.load()["pruner.k"] == 5
    assert "was damaged" not in cli("doctor", status=1)
    states = database.read(lambda db: [recall.session_state(db, name) for name in ("plugged", "on-a-plan")])
    plugged, on_a_plan = (stored.load(SessionState, state) for state in states)
    assert plugged.threads[""].pause is Pause.OPEN and plugged.threads[""].pings == 1 and plugged.account.paid > 0.5
    assert on_a_plan.client.switches.chose_window and on_a_plan.client.compacts_at == 467_000


def test_the_hook_that_shrank_output_is_silent_and_goes_with_the_next_install(home):
    restore(SECOND, home)
    noisy = {"tool_name": "Bash", "tool_input": {"command": "make"}, "tool_response": {"stdout": "warning\n" * 200}}
    assert cli("hook", "post-tool", "--installed", stdin=noisy) == ""
    cli("install")
    assert "PostToolUse" not in read(paths.claude("settings.json"))["hooks"]


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=["0.1.0", "0.2.0"])
@pytest.mark.parametrize("installs", [[], [[]], [["--proxy"]]])
def test_it_uninstalls_cleanly_before_or_after_it_is_moved_over(home, release, installs):
    restore(release, home)
    for flags in installs:
        cli("install", *flags)
        assert (read(paths.claude("settings.json"))["env"] == GATEWAY) is (not flags)
    cli("uninstall")
    assert read(paths.claude("settings.json")) == {"theme": "dark", "env": GATEWAY}
    assert not Path(paths.claude_state()).exists() and not Path(paths.claude("hooks")).exists()
