"""What `tune` takes the real Claude Code to do."""

import subprocess
import sys

import pytest

from tests.claude_code import isolated, log_in, tool, under_managed_settings
from tests.helpers import CACHELANE, DONE, ROOT, cli, edit, read
from tests.test_advice import advice, delegating_history, listing_history, long_history, taken_away
from tests.test_real_jobs import is_compacted


@pytest.mark.parametrize(("window", "is_installed"), [("800k", False), ("auto", False), ("800k", True)])
@isolated
def test_the_window_takes_effect_after_autocompact_and_undo_restores_it(claude, mock, window, is_installed):
    long_history()
    if is_installed:
        cli("install")
    claude.run(f"/autocompact {window}")
    before = claude.settings.read_bytes()
    assert read(claude.settings)["modelSettings"]
    cli("tune", "--settings-only", "--apply", "window")
    assert is_compacted(claude, mock)
    cli("tune", "--undo")
    assert claude.settings.read_bytes() == before and not is_compacted(claude, mock)


@pytest.mark.parametrize("login", ["key", "vertex"])
@isolated
def test_sub_agents_run_on_the_model_that_was_priced(claude, mock, home, login):
    delegating_history()
    log_in(claude, home, login)
    priced = advice("--apply", "subagent-model")["subagent-model"]["title"].split()[-1]
    agent = tool("Agent", description="look", prompt="Look", subagent_type="Explore", run_in_background=False)
    claude.main += [[agent], DONE]
    claude.run("Go")
    sent = next(request for request in mock.requests if "x-claude-code-agent-id" in request.headers)
    assert priced in (sent.json.get("model") or sent.path)


@isolated
def test_a_prompt_a_resource_a_mention_and_a_forked_skill_count_as_use(claude, home):
    server = {"command": sys.executable, "args": [str(ROOT / "tests" / "mcp_server.py")]}
    edit(home / ".claude.json", lambda data: data.update(mcpServers={"my.notes": server, "claude_ai_Gmail": server}))
    for name, front in {
        "agents/code-critic.md": "name: code-critic",
        "skills/greet/SKILL.md": "name: greet\ncontext: fork",
    }.items():
        path = home / ".claude" / name
        path.parent.mkdir(parents=True)
        path.write_text(f"---\n{front}\ndescription: Does things\n---\nDo things.")
    claude.run("/mcp__my_notes__digest")
    claude.run("Show @claude_ai_Gmail:note://first to @agent-code-critic")
    claude.run("/greet")
    listing_history()
    gone = taken_away()
    assert "poet" in gone and "draw" in gone
    assert not [name for name in ("my_notes", "Gmail", "code-critic", "greet") if name in gone]


@isolated
def test_what_managed_settings_outrank_is_not_written(claude, tmp_path):
    long_history()
    under = under_managed_settings({"model": "opus", "autoCompactWindow": 500_000}, tmp_path)
    before = claude.settings.read_bytes()
    shown = subprocess.check_output([*under, *CACHELANE, "tune", "--apply", "model", "window"], text=True)
    assert claude.settings.read_bytes() == before and shown.count("managed-settings.json") == 2
    cli("tune", "--apply", "model")
    claude.run("Hello", under=under)
    assert read(claude.settings)["model"] == "sonnet" and "opus" in claude.last_turn.json["model"]
