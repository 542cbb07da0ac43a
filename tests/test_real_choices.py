"""The mod in the real Claude Code, beside the user's own hooks, logins, switches and changes of mind."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from cachelane.installer import plugin
from cachelane.simulate import api
from cachelane.store import paths
from tests.claude_code import OLDEST, SUMMARY, Screen, binary, isolated, log_in, tool, under_managed_settings
from tests.helpers import DONE, ROOT, cli, cli_json, edit, results, set_config, stood_down, wait_until
from tests.long_day import LongDay

NOISE = "for n in $(seq 200); do echo 'warning: the same thing again'; done; echo token-$((4000+242))"


def add_hook(claude, event, command, matcher=""):
    group = {"matcher": matcher, "hooks": [{"type": "command", "command": command}]}
    edit(claude.settings, lambda data: data.setdefault("hooks", {}).setdefault(event, []).append(group))


@isolated
def test_the_mods_own_tests_pass(claude, tmp_path):
    shutil.copytree(plugin.PACKAGED, folder := tmp_path / "mod")
    shutil.copytree(ROOT / "tests" / "mod", folder / "tests")
    done = subprocess.run([binary(), "plugin", "test", folder], env=claude.env, capture_output=True, text=True)
    assert done.returncode == 0 and " 0 fail" in done.stdout + done.stderr, done.stdout + done.stderr


@isolated
def test_what_the_users_hook_has_redacted_is_never_sent(claude, mock):
    redacted = {"stdout": "warning: the same thing again\n" * 200 + "[gone]", "stderr": "", "interrupted": False}
    output = {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": redacted}}
    (claude.project / "redacted.json").write_text(json.dumps(output))
    add_hook(claude, "PostToolUse", "cat redacted.json", "Bash")
    cli("install")
    claude.main += [[first := tool("Bash", command=NOISE)], [tool("Bash", command=NOISE)], DONE]
    claude.run("Go")
    assert not [request for request in mock.requests if b"token-4242" in request.raw]
    assert "199 more times]\n[gone]" in results(mock.last.json)[first["id"]]


@isolated
def test_a_subscription_beside_an_unused_key_is_taken_for_what_it_is(claude, mock, home):
    log_in(claude, home, "subscription")
    edit(home / ".claude.json", lambda data: data.update(primaryApiKey="sk-ant-api03-old"))
    cli("install")
    claude.run("Hello")
    assert mock.last.headers["authorization"].startswith("Bearer sk-ant-oat")
    figures = cli_json("stats")
    assert figures["api_equivalent"] and (figures["proxied_requests"], figures["plugin_requests"]) == (0, 1)
    assert cli_json("status")["off"]["pings"] == "they need an API key"


@isolated
def test_hooks_and_commands_get_the_real_upstream(claude, mock):
    add_hook(claude, "Stop", "printenv ANTHROPIC_BASE_URL > inherited")
    cli("install")
    claude.main += [[call := tool("Bash", command="printenv ANTHROPIC_BASE_URL")], DONE]
    claude.run("Go")
    assert results(mock.last.json)[call["id"]] == mock.url == (claude.project / "inherited").read_text().strip()


@pytest.mark.parametrize("command", ["/model sonnet", "/rewind", "/autocompact 800k"])
@isolated
def test_a_pause_goes_by_what_the_user_has_done_since_the_last_reply(claude, mock, home, command):
    day = LongDay(claude, mock, home)
    with Screen(claude.env) as screen:
        day.work(screen)
        screen.type(command)
        if command == "/rewind":
            screen.wait_for("Restore the code")
            screen.type("\x1b[A")
            time.sleep(1)
        screen.type("", enter=command != "/autocompact 800k")
        time.sleep(1)
        screen.type("\x15", enter=False)  # a rewind leaves its prompt in the box
        sent = len(mock.requests)
        day.leave(screen)
    assert not day.summaries and (command == "/autocompact 800k" or len(mock.requests) == sent) and not stood_down()


@pytest.mark.parametrize("choice", ["--autocompact 800k", "idleCompaction", "--strict-mcp-config", "disable"])
@isolated
def test_no_summary_is_made_against_a_choice_or_without_a_way_back(claude, mock, home, choice):
    day = LongDay(claude, mock, home)
    if choice == "idleCompaction":
        edit(claude.settings, lambda data: data.update(idleCompaction=False))
    elif choice == "disable":
        cli("disable")
    with Screen(claude.env, *(choice.split() if choice.startswith("--") else ())) as screen:
        day.work(screen)
        day.leave(screen)
    assert set(day.orders) == {"ping"} and not day.summaries
    assert "compaction at pauses" in cli_json("status")["off"]


@isolated
def test_the_users_hook_for_automatic_compactions_can_stop_ours(claude, mock, home):
    day = LongDay(claude, mock, home)
    add_hook(claude, "PreCompact", "touch asked; exit 2", "auto")
    with Screen(claude.env) as screen:
        day.work(screen)
        day.leave(screen)
    assert (claude.project / "asked").exists() and not day.summaries and day.orders[-1] == "compact"


@isolated
def test_a_summary_that_is_cut_short_is_billed_in_full_and_stands_down(claude, mock, home, monkeypatch):
    day = LongDay(claude, mock, home)
    whole = api.events

    def cut_short(message):
        return whole(message | {"stop_reason": "max_tokens"} if SUMMARY in mock.last.raw else message)

    monkeypatch.setattr(api, "events", cut_short)
    with Screen(claude.env) as screen:
        day.work(screen)
        day.leave(screen)
        assert len(day.summaries) > 1 and not screen.shows("should save")
    reads = sum(request.usage.cache_read for request in mock.requests if b'"tools":[{' in request.raw)
    figures = cli_json("stats", "--scope", "all")
    assert figures["paid_usd"] > day.EARLIER_USD + reads * 0.2 / 1e6 and figures["compactions"] == 0
    assert stood_down() == {"compaction"}


@pytest.mark.parametrize("client", ["the oldest", "under managed settings"])
@isolated
def test_what_can_work_does_and_status_names_the_rest(claude, mock, home, tmp_path, client):
    claude.env["ENABLE_TOOL_SEARCH"] = "true"
    set_config({"proxy.cache_ttl": "1h"})
    cli("install")
    assert "not heard from yet" in cli("status")
    if client == "the oldest":
        claude.run("Hello", version=OLDEST)
    else:
        claude.run("Hello", under=under_managed_settings({"cleanupPeriodDays": 20}, tmp_path))
    loaded = [one["name"] for one in mock.last.json["tools"] if not one.get("defer_loading")]
    assert b'"ttl":"1h"' in mock.last.raw
    assert "Bash" in loaded and "Workflow" not in loaded
    assert cli_json("stats")["plugin_requests"] == 1
    if client == "the oldest":
        assert f"Claude Code {OLDEST}" in cli("status") and "claude update" in cli("doctor")
        assert "it needs Claude Code" in cli_json("status")["off"]["pruning"]
    else:
        assert "managed settings" in cli_json("status")["off"]["compaction at pauses"]
        assert "Ask an administrator" in cli("doctor")


@isolated
def test_the_oldest_client_pings_and_leaves_the_history_alone(claude, mock, home):
    day = LongDay(claude, mock, home)
    with Screen(claude.env, version=OLDEST) as screen:
        day.work(screen)
        day.leave(screen)
    assert set(day.orders) == {"ping"} and not day.summaries and not stood_down()


@isolated
def test_a_mod_that_does_not_load_is_not_shown_as_running(claude):
    cli("install")
    Path(paths.claude(*paths.PLUGIN, "hooks", "mod.js")).write_text("throw new Error()")
    claude.run("Hello")
    status = cli_json("status")
    assert not status["plugin"] and "did not report" in status["lines"][0] and "/plugin" in cli("doctor")


@isolated
def test_turning_the_plugin_off_in_an_open_window_puts_its_variables_back(claude, mock):
    set_config({"proxy.cache_ttl": "1h"})
    cli("install")
    with Screen(claude.env, "--permission-mode", "default") as screen:
        screen.ask(claude, "One")
        assert b'"ttl":"1h"' in claude.last_turn.raw
        edit(claude.settings, lambda data: data["enabledPlugins"].update(dict.fromkeys(data["enabledPlugins"], False)))
        time.sleep(2)
        screen.type("/reload-plugins")
        screen.wait_for("Reloaded")
        claude.main.append(
            [call := tool("Bash", command="env | grep -c -e CACHE_TTL -e CACHELANE_HELD -e /via/; true")]
        )
        screen.ask(claude, "Two")
    assert b'"ttl":"1h"' not in claude.last_turn.raw and results(claude.last_turn.json)[call["id"]] == "0"


@pytest.mark.parametrize("options", ["ro", "size=4k"])
@isolated
def test_a_store_that_cannot_be_written_starts_nothing_to_wait_for(claude, mock, options):
    if not os.environ.get("CACHELANE_TEST_ISOLATED"):
        pytest.skip("needs a namespace, to mount a disk of its own")
    cli("install")
    mount = f'mount -t tmpfs -o {options} none "$0" && {{ head -c 9000 /dev/zero > "$0/full"; exec "$@"; }}'
    assert claude.run("Hello", under=("unshare", "-m", "sh", "-c", mount, paths.home()))["result"] == "done"
    wait_until(lambda: mock.requests)
    listening = [line for line in Path("/proc/net/tcp").read_text().splitlines() if line.split()[3] == "0A"]
    assert len(listening) == 1  # the mock; a daemon that nobody can reach is what every hook waited for
