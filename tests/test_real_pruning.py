"""Pruning the real Claude Code's own history: what goes, what stays, and what the user sees."""

import base64
import json
import re
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from cachelane.core import EXPAND_TOOL
from cachelane.simulate.chat import Chat
from cachelane.store import paths
from tests.claude_code import OLDEST, SUMMARY, Screen, isolated, log_in, thinking, tool, under_managed_settings
from tests.helpers import DONE, cli, cli_json, read, results, stood_down, write_settings
from tests.long_day import LongDay
from tests.test_real_choices import add_hook

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
STAYS = "FIRST-PROMPT", "NESTED-RULE", "SKILL-BODY", "AGENT-REPORT", "FINAL-ANSWER", "MENTIONED-FILE", "PINNED-FILE"
ASKS_FIRST = "--permission-mode", "default"


def text(words):
    return {"type": "text", "text": words}


def logs(claude, count):
    """Replies that each print about 6,000 tokens."""
    replies = []
    for number in range(count):
        (claude.project / f"{number}.log").write_text(f"LOG-{number}-BEGINS\n{Chat(seed=number).text(400)}")
        replies.append([thinking(), text(f"REMARK-{number}."), tool("Bash", command=f"cat {number}.log")])
    return replies


def long_work(claude, first_command="true"):
    """Queues a turn that has each kind of thing which must stay, and then much that need not. Returns its prompt."""
    files = {
        "sub/CLAUDE.md": "NESTED-RULE",
        "sub/code.py": Chat().text(300),
        "notes.txt": "MENTIONED-FILE",
        "spec.txt": f"PINNED-FILE\n{Chat().text(300)}",
        ".claude/skills/mine/SKILL.md": "---\nname: mine\ndescription: Mine.\n---\nSKILL-BODY",
    }
    for name, content in files.items():
        (claude.project / name).parent.mkdir(parents=True, exist_ok=True)
        (claude.project / name).write_text(content)
    cli("pin", "spec.txt")
    settings = read(claude.settings)
    settings["permissions"]["allow"].append("Skill")
    write_settings(settings)
    claude.sub.append([text("AGENT-REPORT")])
    claude.main += [
        [thinking(), tool("Bash", command=f"{first_command}; cat sub/code.py")],
        [tool("Read", file_path=str(claude.project / name)) for name in ("sub/code.py", "spec.txt")],
        [tool("Skill", skill="mine")],
        [tool("Agent", description="look", prompt="Look", subagent_type="general-purpose", run_in_background=False)],
        *logs(claude, 22),
        [thinking(), text("FINAL-ANSWER")],
    ]
    return "FIRST-PROMPT about @notes.txt"


def go_cold(day):
    (day.home / "away").write_text("20000")
    day.mock.clock.skip(20_000)


def assert_pruned(claude, day, before, stays=STAYS):
    sent = claude.last_turn.raw.decode()
    assert len(sent) < before / 2 and not day.summaries and not stood_down()
    assert [word for word in stays if word not in sent] == []
    assert "LOG-3-BEGINS" not in sent and "REMARK-3." not in sent and '"type":"thinking"' not in sent
    assert "Bash cat 3.log" in sent


@pytest.mark.parametrize("login", ["key", "subscription", "vertex"])
@isolated
def test_a_session_that_is_resumed_cold_sends_less_than_half_and_every_word(claude, mock, home, login):
    log_in(claude, home, login)
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    claude.run(long_work(claude), *ASKS_FIRST)
    before = len(claude.last_turn.raw)
    go_cold(day)
    claude.run("SECOND-PROMPT", "--continue", *ASKS_FIRST)
    assert_pruned(claude, day, before, (*STAYS, "SECOND-PROMPT"))

    short_id = re.search(r"(\w{6}) Bash cat 3\.log", claude.last_turn.raw.decode().replace("\\n", " "))[1]
    claude.main += [[fetch := tool(EXPAND_TOOL, block_id=short_id)], DONE]
    claude.run("Show me that log", "--continue", "--fork-session", *ASKS_FIRST)
    assert "LOG-3-BEGINS" in str(results(claude.last_turn.json)[fetch["id"]])
    billed = [request.usage for request in mock.requests if b'"tools":[{' in request.raw]
    audit = cli_json("audit", "--no-replay", home / ".claude" / "projects")  # the ledger's clock was moved
    assert (audit["requests"], audit["tokens"]["cache_read"]) == (
        len(billed),
        sum(usage.cache_read for usage in billed),
    )
    figures = cli_json("stats", "--scope", "all")
    assert figures["plugin_requests"] == len(billed) and figures["pruned_blocks"] > 10 and figures["saved_share"] > 0.1


@pytest.mark.parametrize("login", ["key", "subscription", "vertex"])
@isolated
def test_in_the_terminal_a_resume_keeps_what_was_typed_in_mid_turn_and_shows_nothing_twice(claude, mock, home, login):
    log_in(claude, home, login)
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    (claude.project / "pixel.png").write_bytes(base64.b64decode(PIXEL))
    prompt = long_work(claude, first_command="touch begun; sleep 2")
    with Screen(claude.env, *ASKS_FIRST) as screen:
        screen.type(f"{prompt} and @pixel.png please")
        screen.wait_for((claude.project / "begun").exists)
        screen.type("TYPED-MEANWHILE")
        screen.wait_for("FINAL-ANSWER")
        time.sleep(1)
    before = len(claude.last_turn.raw)
    go_cold(day)
    with Screen(claude.env, "--continue", *ASKS_FIRST) as screen:
        screen.wait_for("FINAL-ANSWER")
        screen.ask(claude, "SECOND-PROMPT")
        screen.wait_for("CacheLane set aside")
        shown = screen.lines()
    assert_pruned(claude, day, before, (*STAYS, "TYPED-MEANWHILE", '"type":"image"'))
    assert [shown.count(word) for word in ("FINAL-ANSWER", "SECOND-PROMPT", "CacheLane set aside")] == [1, 1, 1], shown
    assert "cachelane_expand" not in shown


@isolated
def test_a_session_that_we_never_saw_is_pruned_when_the_client_says_that_it_is_cold(claude, mock, home):
    claude.run(long_work(claude), *ASKS_FIRST)
    before = len(claude.last_turn.raw)
    [transcript] = Path(paths.claude("projects")).glob("*/*.jsonl")

    def yesterday(found):
        moment = datetime.fromisoformat(found[1]) - timedelta(days=1)
        return f'"timestamp":"{moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")}"'

    transcript.write_text(re.sub(r'"timestamp":"([^"]+)"', yesterday, transcript.read_text()))
    day = LongDay(claude, mock, home, extra=0)
    claude.run("SECOND-PROMPT", "--continue", *ASKS_FIRST)
    assert_pruned(claude, day, before)


@pytest.mark.parametrize(
    "obstacle", ["the guard mod", "Python goes", "/cachelane keep", "/cachelane off", "no recall", "an older client"]
)
@isolated
def test_a_prune_that_cannot_be_made_never_becomes_a_summary(claude, mock, home, tmp_path, obstacle):
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    claude.run(long_work(claude), *ASKS_FIRST)
    if obstacle.startswith("/"):
        assert "/cachelane on" in claude.run(obstacle, "--continue")["result"]
    elif obstacle == "Python goes":
        (home / "fail").write_text("history")
    go_cold(day)
    under = under_managed_settings({"cleanupPeriodDays": 20}, tmp_path) if obstacle == "the guard mod" else ()
    options = ["--strict-mcp-config"] if obstacle == "no recall" else []
    claude.main += [[check := tool("Bash", command="env | grep -c -e AUTOCOMPACT -e CACHELANE_HELD; true")], DONE]
    version = OLDEST if obstacle == "an older client" else "latest"
    assert claude.run("Go on", "--continue", *ASKS_FIRST, *options, under=under, version=version)["result"] == "done"
    assert b"LOG-3-BEGINS" in claude.last_turn.raw and not day.summaries
    assert results(claude.last_turn.json)[check["id"]] == "0"


@isolated
def test_a_long_turn_and_a_long_sub_agent_are_pruned_while_warm(claude, mock, home):
    day = LongDay(claude, mock, home, extra=0)
    agent = tool(
        "Agent", description="look", prompt="THE-TASK", subagent_type="general-purpose", run_in_background=False
    )
    claude.sub += [*logs(claude, 50), [text("AGENT-REPORT")]]
    claude.main += [[agent], *logs(claude, 40), DONE]
    assert claude.run("FIRST-PROMPT", *ASKS_FIRST)["result"] == "done"
    last_of_the_agent = [request for request in mock.requests if request.headers.get("x-claude-code-agent-id")][-1]
    assert b"LOG-3-BEGINS" not in last_of_the_agent.raw and b"THE-TASK" in last_of_the_agent.raw
    assert b"LOG-3-BEGINS" not in claude.last_turn.raw and b"LOG-39-BEGINS" in claude.last_turn.raw
    assert b"AGENT-REPORT" in claude.last_turn.raw and not day.summaries


@isolated
def test_the_clients_own_compaction_is_answered_with_a_prune_and_the_users_never_is(claude, mock, home):
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    claude.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = "150000"
    assert claude.run(long_work(claude), *ASKS_FIRST)["result"] == "FINAL-ANSWER"
    assert [event["cause"] for event, answer in day.events if "messages" in answer] == ["full"] and not day.summaries
    claude.run("/compact", "--continue")
    assert len(day.summaries) == 1


@isolated
def test_the_users_prompts_follow_an_automatic_summary_word_for_word(claude, mock, home):
    day = LongDay(claude, mock, home, extra=0)
    cli("config", "set", "pruner.enabled", "false")
    claude.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = "120000"
    prompt = long_work(claude, first_command="touch begun; sleep 2")
    with Screen(claude.env, *ASKS_FIRST) as screen:
        screen.type(f"{prompt} please")
        screen.wait_for((claude.project / "begun").exists)
        screen.type("TYPED-MEANWHILE")
        screen.wait_for("FINAL-ANSWER")
    sent = claude.last_turn.raw
    assert day.summaries and b"LOG-3-BEGINS" not in sent
    assert sent.count(b"FIRST-PROMPT") == sent.count(b"TYPED-MEANWHILE") == 1


@pytest.mark.parametrize("steps_up", [2, 4], ids=["to a copy", "to an original"])
@isolated
def test_a_rewind_after_a_prune_sends_and_shows_the_conversation_as_it_was_then(claude, mock, home, steps_up):
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    prompt = long_work(claude)
    with Screen(claude.env, *ASKS_FIRST) as screen:
        screen.type(f"{prompt} please")
        screen.wait_for("FINAL-ANSWER")
        go_cold(day)
        screen.ask(claude, "SECOND-PROMPT")
        screen.ask(claude, "THIRD-PROMPT")
        screen.wait_for("CacheLane set aside")
        screen.type("/rewind")
        screen.wait_for("Restore the code")
        for _ in range(steps_up):
            screen.type("\x1b[A", enter=False)
        for _ in range(2):
            screen.type("")
            time.sleep(1)
        screen.type("\x15", enter=False)
        screen.ask(claude, "INSTEAD")
        shown = screen.lines()
    sent = json.dumps(claude.last_turn.json["messages"])
    assert [word for word in (*STAYS, "INSTEAD") if word not in sent] == [] and "SECOND-PROMPT" not in sent
    assert [shown.count(word) for word in ("FINAL-ANSWER", "SECOND-PROMPT", "THIRD-PROMPT")] == [1, 0, 0], shown


@pytest.mark.parametrize("prunable", [0, 10])
@isolated
def test_a_conversation_that_is_too_long_for_a_smaller_model_still_gets_its_summary(claude, mock, home, prunable):
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    essays = [[text(Chat(seed=number).text(2500)), tool("Bash", command="true")] for number in range(7)]
    claude.main += [*logs(claude, prunable), *essays, DONE]
    claude.run("FIRST-PROMPT", *ASKS_FIRST)
    answer = mock.default

    def refuse_a_long_one(handler):
        if len(handler.raw) < 600_000 or SUMMARY in handler.raw:
            return answer(handler)
        error = {"type": "invalid_request_error", "message": "prompt is too long: 250000 tokens > 200000 maximum"}
        return handler.reply(400, json.dumps({"type": "error", "error": error}).encode())

    mock.default = refuse_a_long_one
    assert claude.run("Go on", "--continue", "--model", "claude-sonnet-4-6", *ASKS_FIRST)["result"] == "done"
    assert len(day.summaries) == 1 and b"FIRST-PROMPT" in claude.last_turn.raw


@isolated
def test_prompts_follow_a_summary_without_more_of_their_files_than_the_budget_holds(claude, mock, home):
    day = LongDay(claude, mock, home, extra=0)
    claude.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = "150000"
    with claude.open_window() as window:
        for number in range(12):
            (claude.project / f"f{number}.txt").write_text(f"FILE-{number}-BODY\n{Chat(seed=number).text(800)}")
            window.ask(f"PROMPT-{number} is about @f{number}.txt")
    sent = claude.last_turn.raw.decode()
    assert len(day.summaries) == 1 and "FILE-1-BODY" not in sent
    assert [sent.count(f"PROMPT-{number} is") for number in range(12)] == [1] * 12


@isolated
def test_an_answer_and_the_stop_hooks_instruction_that_followed_it_both_stay(claude, mock, home):
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    add_hook(claude, "Stop", "[ -e once ] && exit 0; touch once; echo STOP-$((1+1))-RULE >&2; exit 2")
    replies = logs(claude, 20)
    claude.main += [*replies[:2], [thinking(), text("FIRST-ANSWER")], *replies[2:], [text("FINAL-ANSWER")]]
    claude.run("FIRST-PROMPT", *ASKS_FIRST)
    before = len(claude.last_turn.raw)
    go_cold(day)
    claude.run("SECOND-PROMPT", "--continue", *ASKS_FIRST)
    assert_pruned(claude, day, before, ("FIRST-PROMPT", "FIRST-ANSWER", "STOP-2-RULE", "FINAL-ANSWER"))


@isolated
def test_no_hook_and_no_other_threads_command_inherits_the_lowered_threshold(claude, mock, home):
    day = LongDay(claude, mock, home, extra=0)
    note = "printenv CLAUDE_AUTOCOMPACT_PCT_OVERRIDE >> seen"
    add_hook(claude, "PostToolBatch", f"{note}; grep -q agent_id || sleep 0.1")
    claude.sub += [[tool("Bash", command=f"{note}; sleep 0.5")] for _ in range(20)]
    agent = tool("Agent", description="look", prompt="Look", subagent_type="general-purpose", run_in_background=True)
    claude.main += [[agent], *logs(claude, 30), DONE]
    claude.run("FIRST-PROMPT", *ASKS_FIRST, "--allowedTools", "Write", "Edit")
    assert any("messages" in answer for _, answer in day.events) and not day.summaries
    assert (claude.project / "seen").read_text() == ""


@isolated
def test_a_return_with_a_shell_command_is_pruned_and_a_reload_forgets_nothing(claude, mock, home):
    day = LongDay(claude, mock, home, extra=0, prunes_warm=False)
    claude.main += [*logs(claude, 20), [text("FINAL-ANSWER")]]
    with Screen(claude.env, *ASKS_FIRST) as screen:
        screen.wait_for(lambda: (home / "events.jsonl").exists())
        assert "Off:" not in cli("status")[1]
        screen.type("FIRST-PROMPT")
        screen.wait_for("FINAL-ANSWER")
        screen.wait_for(lambda: any(event["event"] == "rest" for event, _ in day.events))
        go_cold(day)
        screen.ask(claude, "!echo hello")
        assert b"LOG-3-BEGINS" not in claude.last_turn.raw
        mod = Path(paths.claude(*paths.PLUGIN, "hooks", "mod.js"))
        mod.write_text(mod.read_text() + "\n// a later release\n")
        screen.type("/reload-plugins")
        screen.wait_for("Reloaded")
        shown = screen.lines()
        assert shown.count("FINAL-ANSWER") == 1, shown
        assert "Off:" not in cli("status")[1]
