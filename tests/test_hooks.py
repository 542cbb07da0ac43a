import json
import os
import subprocess

import pytest

from cachelane.hooks import statusline
from cachelane.store import paths
from cachelane.store.link import ABSENT, OURS, Daemon
from tests.helpers import (
    CACHELANE,
    cli,
    cli_json,
    hello,
    own_files_content,
    post,
    running,
    set_config,
    totals,
    wait_until,
)
from tests.transcripts import Transcript

EVENTS = "session-start", "pre-turn", "post-turn", "session-end", "post-tool"


@pytest.fixture
def hooks_only(config):
    set_config({"features.auto_proxy": False})


def fire(event, path="", session="s1", **fields):
    assert (
        cli("hook", event, stdin={"session_id": session, "transcript_path": str(path), "cwd": os.getcwd(), **fields})
        == ""
    )


@pytest.mark.parametrize("event", [*EVENTS, "--nonsense", ""])
def test_a_hook_exits_0_and_says_nothing_whatever_it_is_given(hooks_only, event):
    odd = {"session_id": {"a": 1}, "transcript_path": 7, "cwd": "\ud800", "tool_response": [], "background_tasks": 3}
    for stdin in b"", b"null", b"\xff\xfe{", b"[" * 9999, json.dumps(odd).encode():
        assert cli("hook", *event.split(), *["extra"] * bool(event), stdin=stdin) == ""


def test_a_hook_does_not_wait_for_input_that_never_ends(hooks_only):
    with running([*CACHELANE, "hook", "pre-turn"], stdin=subprocess.PIPE) as hook:
        assert hook.wait(30) == 0


def test_with_auto_proxy_off_nothing_starts_and_no_hook_touches_the_settings(hooks_only, config):
    for event in EVENTS:
        fire(event)
    cli("mcp")
    assert Daemon(config).ask()[0] == ABSENT and not os.path.exists(paths.claude())


def test_session_start_and_pre_turn_start_the_daemon(config):
    for event in "session-start", "pre-turn":
        fire(event)
        assert Daemon(config).ask("stop")[0] == OURS


def test_each_reply_is_recorded_once_from_its_last_snapshot_with_its_sub_agents(hooks_only, home):
    main, path = Transcript(ttl="1h").turns(3), home / "t" / "s1.jsonl"
    whole = main.bytes()
    Transcript(agent="a1").turns(2).write(home / "t" / "s1" / "subagents" / "agent-a1.jsonl")
    path.write_bytes(whole[:-50])  # the last line is still being written
    fire("post-turn", path)
    assert cli_json("stats")["tokens"]["output"] == 4 * 40 + 1
    path.write_bytes(whole)
    for _ in range(2):
        fire("post-turn", path)
    figures = cli_json("stats")
    assert (figures["turns"], figures["tokens"]["output"], figures["saved_usd"]) == (5, 200, 0)
    tokens = figures["tokens"]
    assert tokens["cache_write_1h"] == main.context
    prices = {"input": 4, "cache_read": 0.2, "cache_write_5m": 5, "cache_write_1h": 8, "output": 20}
    assert figures["paid_usd"] == pytest.approx(
        sum(tokens[name] * price for name, price in prices.items()) / 1e6, abs=1e-6
    )
    assert path.read_bytes() == whole and b"buffer" not in own_files_content()


def test_the_transcript_is_read_from_where_it_was_left(hooks_only, home):
    main = Transcript().turns(2)
    path = main.write(home / "s1.jsonl")
    fire("post-turn", path)
    assert cli_json("stats")["turns"] == 2
    path.write_bytes(main.turn().bytes().replace(b"msg_toolu_s1_1", b"msg_unseen_001"))
    fire("session-end", path)
    assert cli_json("stats")["turns"] == 3


@pytest.mark.parametrize("proxy_first", [True, False])
def test_a_reply_that_the_proxy_saw_too_counts_once(hooks_only, rig, mock, home, proxy_first):
    recorded = Transcript(session="demo").turn()
    for record in recorded.records[1:]:
        record["message"]["id"] = f"msg_{id(mock.api):012x}000001"
    steps = [rig.chat, lambda: (fire("post-turn", recorded.write(home / "demo.jsonl"), "demo"), cli("stats"))]
    for step in steps if proxy_first else steps[::-1]:
        step()
    figures = cli_json("stats")
    assert (figures["turns"], figures["proxied_requests"], figures["tokens"]["cache_write_5m"]) == (
        1,
        1,
        mock.last.usage.written,
    )


def test_the_recorder_names_a_miss_as_the_hands_do(hooks_only, home):
    recorded = Transcript().turns(3)
    fire("post-turn", recorded.write(home / "s1.jsonl"))
    fire("post-turn", recorded.turn(pause=900).write(home / "s1.jsonl"))
    assert cli_json("explain")["cause"] == "idle expiry" and cli_json("stats")["saved_usd"] == 0


def test_stats_follow_the_project_that_you_stand_in(hooks_only, home, monkeypatch):
    for session, folder, turns in ("old", "project", 1), ("new", "project", 2), ("far", "other", 4):
        monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(home / folder))
        fire(
            "post-turn", Transcript(session).turns(turns).write(home / f"{session}.jsonl"), session, cwd="/moved/since"
        )
    (home / "project" / "src").mkdir()
    monkeypatch.chdir(home / "project" / "src")
    assert [cli_json("stats", "--scope", scope)["turns"] for scope in ("session", "workspace", "all")] == [2, 3, 7]
    assert cli_json("stats", "--session-id", "fa")["turns"] == 4
    assert [session["session_id"] for session in cli_json("sessions")] == ["far", "new", "old"]
    monkeypatch.chdir(home)
    assert "Nothing is recorded yet for this project" in cli("stats")


def test_session_end_stops_the_pings(daemon, config, mock):
    set_config({"keepalive.policy": "static", "keepalive.idle_threshold_seconds": 2, "keepalive.interval_seconds": 1})
    chats = [hello(session="ended"), hello(session="open", seed=2)]
    for chat in chats:
        for _ in range(40):  # enough of a bill to afford several pings
            post(config["proxy.port"], chat.body(), chat.headers())
        if chat.session == "ended":
            daemon.ask("session_end", {"session": "ended"})
    wait_until(lambda: len(mock.pings) >= 2)
    assert {ping.headers["x-claude-code-session-id"] for ping in mock.pings} == {"open"}
    fire("session-end", session="open")
    assert daemon.ask("status")[1]["conversations"] == 0


def test_a_resume_after_the_cache_expired_is_pruned_at_once(daemon, config, mock):
    chat = hello()
    for _ in range(12):
        chat.answer(chat.call("Bash"), chat.text(300))
    fire("session-start", session=chat.session, source="resume", prompt_cache_likely_expired=True)
    post(config["proxy.port"], chat.body(), chat.headers())
    assert b"clear_tool_uses" in mock.last.raw


def test_the_status_line(rig):
    assert cli("statusline", stdin={"session_id": "demo"}) == "CacheLane: no turns yet\n"
    chat = rig.chat(8)
    assert cli("statusline", stdin={"session_id": "demo"}).startswith("CacheLane: warm, 4m left | ")
    assert "cold" in statusline.line(b'{"session_id": "demo"}', rig.mock.clock.now() + 301)
    rig.come_back(chat)
    assert f"saved ${totals()['saved_usd']:.2f}" in cli("statusline", stdin={"session_id": "demo"})
    assert "doctor" in cli("statusline", stdin="not json")
