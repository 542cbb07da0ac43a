from pathlib import Path

import pytest

from cachelane.store import paths
from tests.helpers import cli, cli_json, edit, read, write_settings
from tests.test_audit import slow_day
from tests.transcripts import Transcript

ABOUT = "Does things. " * 2000


def wasteful_history(sessions=5):
    """Slow sessions that list a skill, a server and an agent which they never use, and one of each which they do."""
    for number in range(sessions):
        recorded, folder = Transcript(f"s{number}"), Path(paths.claude("projects", "p"))
        for attachment in (
            {"type": "skill_listing", "content": f"- dataviz: {ABOUT}\n- used: {ABOUT}"},
            {
                "type": "agent_listing_delta",
                "addedTypes": ["statusline-setup", "Explore"],
                "addedLines": [ABOUT] * 2,
            },
            {"type": "instructions", "files": [{"path": "/work/app/CLAUDE.md", "content": ABOUT * 2}]},
        ):
            recorded.add("attachment", attachment=attachment)
        tools = [{"name": f"mcp__{name}__a", "description": ABOUT} for name in ("idle", "cachelane")]
        recorded.add("api-request-shape", shapeHash="h", shape={"tools": tools})
        recorded.add("user", message={"role": "user", "content": "<command-name>/used</command-name>"})
        for _ in range(18):
            recorded.turn(pause=700).turns(5, lines=160).turn(lines=160, finished=True)
        for record in recorded.records:
            if usage := record.get("message", {}).get("usage"):
                usage["output_tokens"] *= 5
        recorded.write(folder / f"s{number}.jsonl")
        slow_day(f"s{number}", agent=f"a{number}").write(folder / f"s{number}" / "subagents" / "agent-a.jsonl")


@pytest.fixture(autouse=True)
def history():
    wasteful_history()


FREE = {"promptCacheTtl": "1h", "subagentPromptCacheTtl": "1h"}


def test_changes_come_largest_first_each_with_a_saving_or_a_ceiling():
    found = cli_json("tune", "--settings-only")
    assert found["settings"] == FREE and found["saved_share"] > 0.3 and found["currency"] == "usd"
    calls = {change["name"]: change for change in found["changes"] if change["group"] == "your call"}
    assert {name for name in calls if calls[name]["saved_share"]} == {"window", "skills", "mcp", "agents"}
    ceilings = {name for name in calls if calls[name]["ceiling_share"]}
    assert ceilings == {"model", "subagent-model", "suggestions", "effort", "memory"}
    assert all(change["trade_off"] for change in calls.values())
    gains = [change["saved_share"] or change["ceiling_share"] for change in found["changes"]]
    assert gains == sorted(gains, reverse=True) and gains[-1] >= 0.01
    assert cli_json("audit")["advice"] == found["changes"] and not Path(paths.claude("settings.json")).exists()


def test_a_subscriber_is_advised_in_quota():
    shown = cli("tune", "--login", "subscription")
    assert "of your quota" in shown and "$" not in shown


def test_undo_takes_back_exactly_what_was_written_and_keeps_later_edits():
    settings = write_settings({"promptCacheTtl": "5m", "permissions": {"deny": ["Bash(rm:*)"]}})
    before = settings.read_bytes()
    cli("tune", "--apply")
    cli("tune", "--apply", "window", "suggestions", "mcp", "model")
    assert read(settings).items() >= {"promptCacheTtl": "1h", "autoCompactWindow": 200_000}.items()
    assert cli_json("tune")["settings"] == {}
    assert "promptSuggestionEnabled" in cli("tune", "--undo")
    assert settings.read_bytes() == before and "nothing" in cli("tune", "--undo")
    cli("tune", "--apply", "mcp")
    edit(settings, lambda data: (data["permissions"]["deny"].append("mine"), data.update(subagentPromptCacheTtl="5m")))
    cli("tune", "--undo")
    assert read(settings) == {
        "promptCacheTtl": "5m",
        "permissions": {"deny": ["Bash(rm:*)", "mine"]},
        "subagentPromptCacheTtl": "5m",
    }


def test_an_uninstall_and_an_undo_leave_each_other_alone(config):
    cli("tune", "--settings-only", "--apply")
    cli("install")
    cli("uninstall")
    assert read(paths.claude("settings.json")) == FREE
    cli("tune", "--undo")
    assert not Path(paths.claude("settings.json")).exists()


@pytest.mark.parametrize("first", ["install", "tune"])
@pytest.mark.parametrize("before", [None, {"theme": "dark"}])
def test_nothing_is_left_when_the_first_to_come_is_the_first_to_go(config, first, before):
    settings = Path(paths.claude("settings.json"))
    if before:
        write_settings(before)
    commands = [["install"], ["tune", "--apply", "mcp"], ["uninstall"], ["tune", "--undo"]]
    for number in (0, 1, 2, 3) if first == "install" else (1, 0, 3, 2):
        cli(*commands[number])
    assert (read(settings) if settings.exists() else None) == before


def test_a_wrong_name_or_model_is_refused():
    assert "one of the changes" in cli("tune", "--apply", "windw", status=1)
    assert "no price" in cli("tune", "--model", "x", status=1)


def test_a_changed_history_is_not_answered_from_memory():
    first = cli_json("tune")
    assert cli_json("tune") == first
    wasteful_history(6)
    assert cli_json("tune")["sessions"] == first["sessions"] + 1
