import asyncio
import json
import os
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from cachelane.core import EXPAND_TOOL
from cachelane.store import paths
from tests.conversations import Conversation
from tests.helpers import cli, hello, post, set_config
from tests.transcripts import Transcript

PIXEL = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}


def rpc(*messages, session=""):
    lines = [m if isinstance(m, str) else json.dumps({"jsonrpc": "2.0", **m}) for m in messages]
    output = cli("mcp", stdin="\r\n".join(lines), env={"CLAUDE_CODE_SESSION_ID": session})
    return [json.loads(line) for line in output.splitlines()]


def expand(query="", call="", session=""):
    params = {"name": "cachelane_expand", "arguments": {"block_id": query}, "_meta": {"claudecode/toolUseId": call}}
    return rpc({"id": 1, "method": "tools/call", "params": params}, session=session)[0]["result"]


@pytest.fixture
def worked(daemon, config, mock):
    """A pruned conversation whose model has just asked to expand something."""
    chat = hello()
    calls = [
        chat.call("Read", file_path="/p/ünï.py"),
        chat.call("Bash", command="make  all"),
        chat.call("Write", file_path="/p/w", content="WRITTEN"),
    ]
    for call, output in zip(
        calls, [chat.text(900) + "\ud83d", [{"type": "text", "text": chat.text(9)}, PIXEL], "ok"], strict=True
    ):
        chat.answer(call, output)
    for _ in range(5):
        chat.answer(chat.call("Bash"), chat.text(300))
    mock.replies.append([asking := chat.call(EXPAND_TOOL)])
    daemon.ask("session", {"session": chat.session, "cold": True})
    post(config["proxy.port"], chat.body(), chat.headers())
    daemon.ask("status")
    return chat, calls, asking["id"]


def test_expand_finds_a_result_by_id_path_or_command(worked):
    chat, (read, bash, write), asking = worked
    original = [{"type": "text", "text": chat.messages[2]["content"][0]["content"]}]
    assert [expand(query, asking)["content"] for query in (read["id"], "/p/ünï.py", "ünï.py")] == [original] * 3
    assert expand("make  all", asking)["content"][1] == {
        "type": "image",
        "data": "iVBORw0KGgo=",
        "mimeType": "image/png",
    }
    assert "WRITTEN" in expand(write["id"], asking)["content"][0]["text"]
    assert f"{bash['id'][-6:]} Bash make all" in expand("", asking)["content"][0]["text"]
    assert expand("no such thing", asking)["isError"]


def test_the_listing_joins_what_the_proxy_pruned_to_what_was_summarised(worked):
    chat, (read, *_), asking = worked
    recorded = Conversation(chat.session)
    summarised = recorded.call("Bash", "text", command="make old")
    recorded.summarise()
    recorded.call("Read", "text", call_id=read["id"], file_path="/p/ünï.py")
    recorded.call("Bash", "text", command="make new")
    recorded.write()
    listing = expand("", asking, session="stale")["content"][0]["text"]
    assert listing.splitlines()[1:] == [f"{summarised[-6:]} Bash make old", f"{read['id'][-6:]} Read /p/ünï.py"]


def test_expand_never_reads_another_session(worked, config, mock):
    chat, (read, *_), _ = worked
    other = hello(session="other", seed=2)
    mock.replies.append([asking := other.call(EXPAND_TOOL)])
    post(config["proxy.port"], other.body(), other.headers())
    # The server's own session id is stale, as after /clear.
    assert expand(read["id"], asking["id"], session=chat.session)["isError"]
    assert expand(read["id"], "toolu_unknown", session=chat.session)["isError"]


def test_expand_falls_back_to_the_transcript_that_holds_the_call(config):
    set_config({"features.auto_proxy": False})
    folder = Path(paths.claude("projects", "-p"))
    Transcript("stale").turn().turn(output="OLD SESSION").write(folder / "stale.jsonl")
    Transcript("now").turn().turn(output="THE ORIGINAL").turn().write(folder / "now.jsonl")
    assert expand("toolu_now_1", "toolu_now_3", "stale")["content"] == [{"type": "text", "text": "THE ORIGINAL"}]
    assert expand("toolu_stale_1", "toolu_now_3", "stale")["isError"]


def test_bad_messages_get_errors_and_the_server_goes_on(config):
    answers = rpc(
        "{torn",
        "[]",
        "",
        {"method": "notifications/initialized"},
        {"id": 1, "method": "server/discover"},
        {"id": 2, "method": "tools/call", "params": {"name": "nothing"}},
        {"id": 3, "method": "tools/call", "params": {"name": "cachelane_stats", "arguments": []}},
        {"id": "last", "method": "ping"},
    )
    assert [answer.get("error", {}).get("code") for answer in answers] == [-32700, -32600, -32601, -32602, -32602, None]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_lists_and_calls_all_four_tools(worked, mode):
    chat, (_, _, write), _ = worked
    env = os.environ | {"CLAUDE_CODE_SESSION_ID": chat.session}

    async def talk():
        async with Client(
            StdioServerParameters(command=sys.executable, args=["-m", "cachelane.cli", "mcp"], env=env), mode=mode
        ) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            return {
                name: await client.call_tool(name, {"block_id": write["id"]} if "expand" in name else {})
                for name in names
            }

    answers = asyncio.run(talk())
    texts = {
        name.removeprefix("cachelane_"): answer.content[0].text
        for name, answer in answers.items()
        if not answer.is_error
    }
    assert "WRITTEN" in texts["expand"] and json.loads(texts["health"])["running"]
    assert json.loads(texts["stats"])["pruned_blocks"] == json.loads(texts["explain"])["results"]["pruned"] > 0


def ask(session="s1", **arguments):
    params = {"name": "cachelane_expand", "arguments": arguments, "_meta": {"claudecode/toolUseId": "toolu_unwritten"}}
    return rpc({"id": 1, "method": "tools/call", "params": params}, session=session)[0]["result"]


def test_a_search_finds_what_came_before_a_compaction_in_bounded_answers(config):
    set_config({"features.auto_proxy": False})
    recorded = Transcript().turn(output="Never touch the Zürich ledger.").turn(output="row\n" * 60_000 + "needle")
    recorded.add("system", subtype="compact_boundary")
    recorded.turns(3).write(Path(paths.claude("projects", "-p", "s1.jsonl")))
    assert "Never touch the Zürich ledger." in ask(search="zürich LEDGER")["content"][0]["text"]
    found, first = (
        ask(**arguments)["content"][0]["text"] for arguments in ({"search": "needle"}, {"block_id": "toolu_s1_1"})
    )
    assert found.endswith("needle") and len(found) < 3000 and first.endswith("offset=100000.]")
    assert ask(block_id="toolu_s1_1", offset=200_000)["content"][0]["text"].endswith("needle")


def test_an_edited_file_is_flagged_first_and_a_wrong_argument_is_an_error(daemon, config, mock, home):
    (path := home / "a.py").write_text("new = 2\n")
    chat = hello()
    chat.answer(read := chat.call("Read", file_path=str(path)), "1\told = 1")
    mock.replies.append([asking := chat.call(EXPAND_TOOL)])
    post(config["proxy.port"], chat.body(), chat.headers())
    daemon.ask("status")
    warning, original = expand(read["id"], asking["id"])["content"]
    assert "edited since" in warning["text"].lower() and original["text"] == "1\told = 1"
    assert ask(id=read["id"])["isError"] and "no argument 'id'" in ask(id="x")["content"][0]["text"]
