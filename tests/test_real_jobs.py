"""`run` and `tune`, with the real Claude Code and the real Agent SDK."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachelane.core.bill import DOLLARS
from cachelane.store.models import load_models
from tests.claude_code import SUMMARY, Screen, binary, isolated, tool
from tests.helpers import CACHELANE, DONE, cli, cli_json, edit, marker_ttls, read, write_settings
from tests.test_tune import wasteful_history

AGENT = """
import asyncio, sys
from claude_agent_sdk import ClaudeAgentOptions, query

async def main():
    options = ClaudeAgentOptions(cli_path=sys.argv[1], setting_sources=["project"])
    async for message in query(prompt="Hello", options=options):
        pass
    print(message.result)

asyncio.run(main())
"""


@isolated
def test_three_jobs_at_once_leave_the_settings_alone_and_roll_up_to_the_exact_total(claude, mock, home):
    before = claude.settings.read_bytes()

    def job(number):
        own = f"CACHELANE_HOME={home / str(number)}"
        assert (
            claude.run("Hello", *["--bare"] * (number % 2), under=("env", own, *CACHELANE, "run", "--"))["result"]
            == "done"
        )
        cli("export", "--name", number, "--out", f"{number}.csv", env=dict([own.split("=")]))
        return f"{number}.csv"

    with ThreadPoolExecutor(3) as pool:
        total = cli_json("rollup", *pool.map(job, range(3)))
    written = {name: sum(getattr(usage, name) for usage in mock.api.bills) for name in mock.api.bills[0]._fields[:4]}
    usage = mock.api.bills[0]._replace(**written, output=3 * (len(json.dumps(DONE, separators=",:")) // 3))
    assert total["requests"] == len(mock.api.bills) == 3 and claude.settings.read_bytes() == before
    assert total["paid_usd"] == pytest.approx(DOLLARS.price(load_models()["claude-opus-5-6"], usage, 2e9), abs=3e-6)


@pytest.mark.parametrize("named_in", ["shell", "settings"])
@isolated
def test_the_agent_sdk_goes_through(claude, mock, named_in):
    claude.settings.unlink()
    variables = {"ANTHROPIC_BASE_URL": mock.url, "ANTHROPIC_API_KEY": claude.env.pop("ANTHROPIC_API_KEY")}
    if named_in == "settings":
        write_settings({"env": variables}, claude.project / ".claude" / "settings.json")
    env = claude.env | variables if named_in == "shell" else claude.env
    assert cli(
        "run",
        *["--upstream", mock.url] * (named_in == "settings"),
        "--summary",
        "s.json",
        "--",
        sys.executable,
        "-c",
        AGENT,
        binary(),
        env=env,
    ).startswith("done")
    assert read("s.json")["requests"] == len(mock.api.bills) > 0


@isolated
def test_a_spent_budget_stops_the_client_at_once(claude, mock):
    claude.main += [[tool("Bash", command="true")], DONE]
    said = cli("run", "--budget", "0.01", "--", binary(), "-p", "Hello", env=claude.env, status=1)
    assert "budget of $0.01 is spent" in said and "refused 1 request" in said and len(mock.api.bills) == 1


def is_compacted(claude, mock):
    bill = mock.api.bill
    mock.api.bill = lambda raw: (bill(raw)[0]._replace(input=160_000 * (len(claude.main) == 2)), [])
    claude.main += [*([tool("Bash", command="true")] for _ in range(3)), DONE]
    sent = len(mock.requests)
    claude.run("Go")
    mock.api.bill, claude.main[:] = bill, []
    return any(SUMMARY in request.raw for request in mock.requests[sent:])


def is_suggested(claude, mock):
    sent = len(mock.requests)
    with Screen(claude.env) as screen:
        for word in "First", "Second", "Third":
            claude.main.append([{"type": "text", "text": f"{word} answer."}])
            screen.type("Go on")
            screen.wait_for(f"{word} answer.")
            screen.type("", enter=False)
    return any(b"SUGGESTION MODE" in request.raw for request in mock.requests[sent:])


def on_the_wire(claude, mock):
    agent = tool("Agent", description="look", prompt="Look", subagent_type="Explore", run_in_background=False)
    claude.main += [[agent], DONE]
    claude.run("Go")
    main, sub = mock.last, [request for request in mock.requests if "x-claude-code-agent-id" in request.headers][-1]
    return {
        "ttl": set(marker_ttls(main.json)) == {"1h"},
        "subagent-ttl": set(marker_ttls(sub.json)) == {"1h"},
        "skills": b"- dataviz" in main.raw and b"- dataviz: " not in main.raw,
        "mcp": b"mcp__idle__" not in main.raw,
        "agents": b"- statusline-setup" not in main.raw,
        "subagent-model": "haiku" in sub.json["model"],
        "effort": main.json["output_config"]["effort"] == "low",
        "model": "sonnet" in main.json["model"],
        "window": is_compacted(claude, mock),
        "suggestions": not is_suggested(claude, mock),
    }


@isolated
def test_every_setting_that_tune_writes_shows_on_the_wire(claude, mock, home):
    wasteful_history()
    advised = {
        change["name"]: change["settings"]
        for change in cli_json("tune", "--settings-only")["changes"]
        if change["settings"]
    }
    edit(
        home / ".claude.json",
        lambda data: data.update(
            mcpServers={"idle": {"command": sys.executable, "args": [*CACHELANE[1:], "mcp"]}},
            cachedGrowthBookFeatures={"tengu_chomp_inflection": True},
        ),
    )
    del claude.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"]  # or there are no suggestions
    assert on_the_wire(claude, mock) == dict.fromkeys(advised, False)
    cli("tune", "--settings-only", "--apply", *advised)
    assert on_the_wire(claude, mock) == dict.fromkeys(advised, True)
