"""The mod, inside the real Claude Code."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from cachelane.core import EXPAND_TOOL, EXPAND_TOOLS
from cachelane.store import config as configs
from cachelane.store import paths
from cachelane.store.link import Daemon
from tests.claude_code import SUMMARY, Screen, binary, isolated, log_in, tool, under_managed_settings
from tests.helpers import (
    DONE,
    ROOT,
    Mock,
    cli,
    cli_json,
    edit,
    results,
    wait_until,
)
from tests.long_day import LongDay


@pytest.mark.parametrize("provider", ["anthropic", "vertex"])
@isolated
def test_a_pause_brings_a_ping_then_a_compaction_and_nothing_is_lost(claude, mock, home, provider):
    log_in(claude, home, provider)
    day = LongDay(claude, mock, home)
    with Screen(claude.env) as screen:
        day.work(screen)
        day.hesitate(screen)
        day.leave(screen)
        screen.wait_for("compaction.at_pauses false")
        *pings, last = day.orders
        assert set(pings) == {"ping"} and last == "compact"
        assert len(
            [request for request in mock.requests if b'"max_tokens":1,' in request.raw and b"cache warm" in request.raw]
        ) == len(pings)
        [summary] = day.summaries
        assert (
            b"cachelane_expand with `search`" in summary.raw and summary.usage.cache_read > 0.9 * summary.usage.prompt
        )
        claude.main += [[search := tool(EXPAND_TOOL, search="code quartz")], [{"type": "text", "text": "Found again."}]]
        screen.type("What was the code?")
        screen.wait_for("Found again.")
        assert "QUARTZ-7071" in str(results(mock.last.json)[search["id"]]) and b"is being continued" in mock.last.raw
        sent = len(mock.requests)
        screen.type("/cachelane")
        screen.wait_for("Last 7 days")
        assert len(mock.requests) == sent
    figures = cli_json("stats", "--scope", "all")
    assert (figures["compactions"], figures["keepalive_counts"]["pings"], figures["turns"]) == (1, len(pings), 6)


@isolated
def test_a_draft_holds_the_compaction_off(claude, mock, home):
    day = LongDay(claude, mock, home)
    with Screen(claude.env) as screen:
        day.work(screen)
        screen.type("half a thought", enter=False)
        day.leave(screen)
        assert set(day.orders) == {"ping"} and not day.summaries
        screen.type(", finished")
        screen.wait_for(lambda: b"half a thought, finished" in mock.last.raw)


@isolated
def test_the_first_request_is_a_quarter_smaller_and_a_deferred_tool_still_runs(claude, mock):
    claude.env["ENABLE_TOOL_SEARCH"] = "true"  # as it is without a base URL

    def loaded(request):
        body = request.json
        return len(json.dumps(body | {"tools": [one for one in body["tools"] if not one.get("defer_loading")]}))

    claude.run("Hello")
    plain = loaded(mock.last)
    cli("install")
    claude.main += [[tool("ToolSearch", query="select:ListAgents")], [listing := tool("ListAgents")], DONE]
    sent = len(mock.requests)
    claude.run("Hello")
    assert loaded(next(request for request in mock.requests[sent:] if request.raw)) <= 0.75 * plain
    [result] = [
        b
        for m in mock.last.json["messages"]
        for b in m["content"]
        if isinstance(b, dict) and b.get("tool_use_id") == listing["id"]
    ]
    assert not result.get("is_error"), result


@isolated
def test_without_python_the_client_is_as_if_we_were_not_installed(claude):
    cli("install")
    Path(paths.claude(*paths.PLUGIN, "hooks", "command.js")).write_text(
        "export const COMMAND = ['/gone']\nexport const EVENT = []\nexport const EVENTS = []\n"
    )
    assert claude.run("Hello")["result"] == "done" and cli_json("stats")["plugin_requests"] == 0


@isolated
def test_the_plugin_and_the_marketplace_are_valid(claude):
    cli("install")
    for folder in ROOT, ROOT / "hooks" / "plugin", paths.claude(*paths.PLUGIN):
        done = subprocess.run([binary(), "plugin", "validate", folder], env=claude.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("way", ["marketplace", "managed settings"])
@isolated
def test_a_rollout_needs_no_install(claude, mock, way, tmp_path):
    claude.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), claude.env["PATH"]])
    source = tmp_path / "marketplace"
    for part in ".claude-plugin", "hooks/plugin":
        shutil.copytree(ROOT / part, source / part)
    under = ()
    if way == "marketplace":
        for words in ["marketplace", "add", source], ["install", "cachelane@cachelane"]:
            subprocess.run([binary(), "plugin", *words], env=claude.env, check=True, capture_output=True)
    else:
        managed = {
            "extraKnownMarketplaces": {"cachelane": {"source": {"source": "directory", "path": str(source)}}},
            "enabledPlugins": {"cachelane@cachelane": True},
        }
        under = under_managed_settings(managed, tmp_path)
    assert claude.run("Hello", under=under)["result"] == "done"
    assert EXPAND_TOOLS[1] in [one["name"] for one in mock.last.json["tools"]]
    wait_until(lambda: cli_json("stats")["plugin_requests"] == 1)


@isolated
def test_after_a_clear_the_new_conversation_is_planned_and_searched(claude, mock):
    cli("install")
    with Screen(claude.env) as screen:
        claude.main.append([{"type": "text", "text": "Noted once."}])
        screen.type("The password is AMBER")
        screen.wait_for("Noted once.")
        screen.type("/clear")
        claude.main.append([{"type": "text", "text": "Noted twice."}])
        screen.type("The password is JADE")
        screen.wait_for("Noted twice.")
        claude.main += [[search := tool(EXPAND_TOOL, search="password")], [{"type": "text", "text": "Searched."}]]
        screen.type("Look it up")
        screen.wait_for("Searched.")
        screen.wait_for(lambda: [session["turns"] for session in cli_json("sessions")] == [3, 1])
    [found] = {
        str(results(request.json)[search["id"]]) for request in mock.requests if search["id"].encode() in request.raw
    }
    assert "JADE" in found and "AMBER" not in found


@isolated
def test_a_window_follows_a_swap_of_gateways_and_a_port_that_is_taken_meanwhile(claude, mock):
    cli("install")
    with Mock() as second, claude.open_window() as window:
        window.ask("One")
        edit(claude.settings, lambda data: data["env"].update(ANTHROPIC_BASE_URL=second.url))
        wait_until(lambda: window.ask("Two") and second.requests)
        sent = len(mock.requests)
        window.ask("/clear")
        assert window.ask("Three")["result"] == "done" and len(mock.requests) == sent
        (link := Daemon(configs.load())).ask("stop")
        with socket.create_server(("127.0.0.1", link.port)):
            assert window.ask("Four")["result"] == "done" and b"Four" in second.last.raw


@isolated
def test_a_prompt_sent_during_a_compaction_is_answered_after_it(claude, mock, home):
    day = LongDay(claude, mock, home)
    with Screen(claude.env) as screen:
        day.work(screen)

        def slow_summary(handler):
            if SUMMARY in handler.raw:
                day.stop_hurrying()
                claude.main.append([{"type": "text", "text": "Still here."}])
                screen.type("Sent meanwhile")
                screen.type("", enter=False)
            handler.as_the_api()

        mock.default = slow_summary
        day.hurry()
        screen.wait_for("Still here.")
    assert any(b"Sent meanwhile" in request.raw and b"is being continued" in request.raw for request in mock.requests)
