import json
import os
import signal
import sqlite3
from contextlib import closing

import anthropic
import pytest

from cachelane.core import EXPAND_TOOL
from cachelane.simulate.api import CLEARED
from cachelane.simulate.chat import Chat
from cachelane.store import config as configs
from cachelane.store import paths
from cachelane.store.link import ABSENT, OURS, Daemon
from tests.claude_code import KEY, isolated, thinking, tool
from tests.helpers import (
    DONE,
    OLDER,
    Mock,
    cli,
    cli_json,
    edit,
    free_port,
    own_files_content,
    results,
    set_config,
    stood_down,
    unmarked,
    wait_until,
)
from tests.test_upstream import demanding_mock, secure_mock, trust, tunnel


def daemon_link():
    return Daemon(configs.load())


def text_of(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def restart_with_a_cold_cache(mock):
    link = daemon_link()
    link.ask("status")
    link.ask("stop")
    wait_until(lambda: link.ask()[0] == ABSENT)
    mock.clock.skip(7200)
    with closing(sqlite3.connect(paths.own(paths.DATABASE), timeout=10)) as db, db:
        db.execute("UPDATE conversations SET state = json_set(state, '$.cache', json('[[], [], 0]'))")


@isolated
def test_install_work_resume_two_windows_stats_uninstall(claude, mock):
    before = claude.settings.read_bytes()
    (claude.project / "notes.py").write_text("SECRET_FILE_TEXT = 1\n")
    cli("install", "--proxy")
    agent = tool(
        "Agent", description="look", prompt="Look around", subagent_type="general-purpose", run_in_background=False
    )
    claude.main += [[thinking(), tool("Read", file_path=str(claude.project / "notes.py"))], [agent], DONE]
    claude.sub += [[tool("Bash", command="echo SECRET_OUTPUT")], DONE]
    first = claude.run("SECRET_PROMPT")
    assert first["result"] == "done"
    assert claude.run("And again", "--continue")["session_id"] == first["session_id"]
    assert mock.last.usage.cache_read > 5000
    assert {request.headers["x-claude-code-request-class"] for request in mock.requests} >= {"main", "subagent"}
    assert EXPAND_TOOL in [tool["name"] for tool in mock.last.json["tools"] if not tool.get("defer_loading")]

    figures = cli_json("stats")
    assert figures["session_id"] == first["session_id"]
    assert figures["turns"] + figures["side_requests"] == figures["proxied_requests"] == len(mock.api.bills)
    assert figures["tokens"]["cache_read"] == sum(usage.cache_read for usage in mock.api.bills)
    assert figures["fallbacks"] == 0 and figures["events"]["cache_drift"] == 0
    assert cli_json("doctor")["ok"]
    assert cli_json("audit")["requests"] == figures["turns"]
    assert not [secret for secret in (b"SECRET_", KEY.encode()) if secret in own_files_content()]

    link = daemon_link()
    link.ask("stop")
    wait_until(lambda: link.ask()[0] == ABSENT)
    with claude.open_window() as second:
        with claude.open_window() as starter:
            assert starter.ask("One")["result"] == second.ask("Two")["result"] == "done"
        pid = link.ask("status")[1]["pid"]
        assert second.ask("Three")["result"] == "done"
        assert link.ask("status")[1]["pid"] == pid
        assert "Open windows keep working" in cli("uninstall", "--purge")
        assert second.ask("Four")["result"] == "done"
    wait_until(lambda: link.ask()[0] == ABSENT, 60)
    assert claude.settings.read_bytes() == before
    assert not os.path.exists(paths.home())
    assert claude.run("Direct")["result"] == "done"


@isolated
def test_a_daemon_killed_mid_turn_is_revived(claude):
    def kill_then_go_on(_):
        pid = daemon_link().ask("status")[1]["pid"]
        return [tool("Bash", command=f"kill -{signal.SIGKILL:d} {pid}")]

    cli("install", "--proxy")
    claude.main += [kill_then_go_on, DONE]
    assert claude.run("Go")["result"] == "done"
    assert not claude.main and daemon_link().ask()[0] == OURS


@pytest.mark.parametrize("model", ["claude-opus-5-6", OLDER])
@isolated
def test_a_pruned_result_is_expanded_exactly_and_the_session_compacts(claude, mock, model):
    cli("install", "--proxy")
    edit(claude.settings, lambda data: data.pop("enabledPlugins"))  # or pruning would be the plugin's to do
    words = Chat()
    reads = []
    for number in range(7):
        (path := claude.project / f"part{number}.txt").write_text(f"naïve {number}\n{words.text(600)}\n")
        reads.append(tool("Read", file_path=str(path)))
    claude.main += [*([thinking(), read] for read in reads), DONE]
    claude.run("Read them all", "--model", model)
    original = results(mock.last.json)[reads[0]["id"]]
    restart_with_a_cold_cache(mock)

    expand = tool(EXPAND_TOOL, block_id=reads[0]["id"])
    claude.main += [[expand], DONE]
    claude.run("What was in the first?", "--continue", "--model", model)
    seen = results(mock.last.seen)
    assert ("Pruned to save tokens" if model == OLDER else CLEARED) in seen[reads[0]["id"]]
    assert text_of(seen[expand["id"]]).startswith(original)  # the client may add a reminder
    assert (results(mock.last.json)[reads[0]["id"]] == original) is (model != OLDER)
    assert cli_json("stats")["expands"] == 1

    claude.run("/compact", "--continue", "--model", model)
    compaction = next(r for r in mock.requests if r.headers.get("x-claude-code-request-class") == "compaction")
    assert compaction.usage.cache_read > 20_000 and compaction.usage.written < 1000
    assert claude.run("Go on", "--continue", "--model", model)["result"] == "done"
    assert not stood_down()


@isolated
def test_noisy_output_arrives_shrunk_and_stays_so_after_a_purge(claude, mock):
    cli("install")
    noisy = tool("Bash", command=r"for n in $(seq 40); do printf '\033[32mPASSED\033[0m test_%s\n' $n; done")
    claude.main += [[thinking(), noisy], DONE]
    claude.run("Run the tests")
    sent = mock.last.json
    shrunk = text_of(results(sent)[noisy["id"]])
    assert "\x1b" not in shrunk and "PASSED test_40" in shrunk
    assert cli_json("stats")["shrunk_tokens"] > 50
    cli("uninstall", "--purge")
    claude.run("Thanks", "--continue")

    def history(body):
        blocks = [
            m["content"] if isinstance(m["content"], list) else [{"type": "text", "text": m["content"]}]
            for m in body["messages"]
        ]
        return json.dumps(unmarked(blocks[: len(sent["messages"])]), sort_keys=True)

    assert history(mock.last.json) == history(sent)


@isolated
def test_no_key_goes_to_another_program_on_the_port(claude, mock):
    cli("install", "--proxy")
    edit(claude.settings, lambda data: data.pop("enabledPlugins"))  # as where mods cannot load
    settings = json.loads(claude.settings.read_text())
    settings["env"]["ANTHROPIC_BASE_URL"] = mock.url
    claude.settings.write_text(json.dumps(settings))
    set_config({"proxy.port": mock.server_port, "proxy.upstream_port": free_port()})
    assert "Another program is listening" in json.dumps(claude.run("Hello"))
    assert mock.requests and not [r for r in mock.requests if KEY in str(r.headers) or KEY.encode() in r.raw]


@isolated
def test_hooks_alone_record_each_reply_once(claude, mock):
    cli("install", "--hooks-only")
    claude.main += [[thinking(), tool("Bash", command="true")], DONE]
    claude.run("One")
    claude.run("Two", "--continue")
    figures = cli_json("stats")
    assert (figures["turns"], figures["proxied_requests"]) == (3, 0)
    assert daemon_link().ask()[0] == ABSENT


@isolated
def test_the_sdk_gets_cache_reads_without_markers(daemon, config):
    client = anthropic.Anthropic(api_key=KEY, base_url=config.base_url)
    request = {"model": "claude-opus-5-6", "max_tokens": 100, "system": Chat().text(300)}
    messages = [{"role": "user", "content": "Hello"}]
    first = client.messages.create(messages=messages, **request)
    messages += [{"role": "assistant", "content": "done"}, {"role": "user", "content": "Again"}]
    with client.messages.stream(messages=messages, **request) as stream:
        second = stream.get_final_message()
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 4000
    wait_until(lambda: cli_json("stats")["events"]["cache_injected"] == 2)
    assert cli_json("stats")["savings_ratio"] > 0.3


@isolated
def test_an_outbound_proxy_carries_our_requests_and_never_gets_one_in_clear_text(claude, home, monkeypatch):
    with Mock() as company, secure_mock(trust(monkeypatch, home, "NODE_EXTRA_CA_CERTS")) as gateway:
        company.default = tunnel
        variables = {
            "HTTPS_PROXY": company.url,
            "NO_PROXY": "example.org",
            "NODE_EXTRA_CA_CERTS": str(home / "NODE_EXTRA_CA_CERTS"),
        }
        claude.env |= variables
        edit(claude.settings, lambda data: data["env"].update(ANTHROPIC_BASE_URL=gateway.url))
        cli("install", "--proxy", env=variables)
        assert claude.run("Hello")["result"] == "done" and cli_json("stats")["proxied_requests"] == 1
    assert {(request.method, request.path) for request in company.requests} == {("CONNECT", gateway.url[8:])}


@isolated
def test_a_gateway_that_needs_a_client_certificate(claude, home):
    gateway, variables = demanding_mock(home)
    with gateway:
        edit(claude.settings, lambda data: data["env"].update(variables, ANTHROPIC_BASE_URL=gateway.url))
        cli("install", "--proxy")
        assert claude.run("Hello")["result"] == "done" and cli_json("stats")["proxied_requests"] == 1


@isolated
def test_no_prompt_is_stranded(claude, home, mock):
    cli("install")
    for flag in "--bare", "--safe-mode":
        assert claude.run("Hello", flag)["result"] == "done" and daemon_link().ask()[0] == ABSENT
    with Mock() as stranger:  # a second home's daemon is just such a stranger
        set_config({"proxy.port": stranger.server_port})
        assert claude.run("Hello")["result"] == "done" and cli_json("stats")["plugin_requests"] == 1
    assert not [request for request in stranger.requests if KEY in str(request.headers)]
