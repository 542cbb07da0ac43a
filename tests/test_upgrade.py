"""A home that 0.1.0 wrote, with a gateway and two pruned conversations, opens whole and uninstalls cleanly."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cachelane.core.config import upstream_settings
from cachelane.simulate.chat import Chat
from cachelane.store import config as configs
from cachelane.store import paths
from tests.helpers import OLDER, Rig, clearing, cli, cli_json, pruned, read, set_config, totals

STORED = Path(__file__).parent / "home_0_1_0"
GATEWAY = {"ANTHROPIC_BASE_URL": "https://gateway.example/team"}


@pytest.fixture(autouse=True)
def old_home(home):
    places = {
        "config.json": paths.own(paths.CONFIG),
        "settings.json": paths.claude("settings.json"),
        "state.json": paths.claude_state(),
        "record.json": paths.claude(*paths.INSTALL_RECORD),
    }
    for name, place in places.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        Path(place).write_text((STORED / name).read_text().replace("{HOME}", json.dumps(str(home))[1:-1]))
    with closing(sqlite3.connect(paths.own(paths.DATABASE))) as db:
        db.executescript((STORED / "cachelane.sql").read_text())
        assert db.execute("PRAGMA user_version").fetchone() == (1,)


def test_its_figures_and_settings_are_whole(home):
    figures = cli_json("stats", "--scope", "all")
    stored = {"turns": 20, "pruned_blocks": 10, "paid_usd": 0.894532, "saved_usd": 0.216651, "savings_ratio": 0.1972}
    assert figures.items() >= stored.items() and configs.load()["pruner.k"] == 4
    assert "pruned" in cli("explain", "--session-id", "edited") and "Wrote" in cli("report", "--no-open")
    cli("export", "--name", "a", "--out", home / "a.csv")
    assert cli_json("rollup", home / "a.csv")["paid_usd"] == pytest.approx(stored["paid_usd"], abs=2e-6)
    assert "was damaged" not in cli("doctor", status=1)


@pytest.mark.parametrize(("session", "model"), [("edited", "claude-opus-5-6"), ("stubbed", OLDER)])
def test_a_pruned_conversation_goes_on_as_it_was(mock, session, model):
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


@pytest.mark.parametrize("installs", [[], [[]], [["--proxy"]]])
def test_it_uninstalls_cleanly_before_or_after_it_is_moved_over(installs):
    for flags in installs:
        cli("install", *flags)
        assert (read(paths.claude("settings.json"))["env"] == GATEWAY) is (not flags)
    cli("uninstall")
    assert read(paths.claude("settings.json")) == {"theme": "dark", "env": GATEWAY}
    assert not Path(paths.claude_state()).exists() and not Path(paths.claude("hooks")).exists()
