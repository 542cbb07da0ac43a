"""`cachelane_expand`, on the transcripts that the real Claude Code writes."""

import json
import re
import sys
import time

import pytest

from cachelane.core import EXPAND_TOOL
from tests.claude_code import Screen, isolated, tool
from tests.helpers import DONE, edit, results, set_config

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
UP, DOWN, CLEAR_LINE = "\x1b[A", "\x1b[B", "\x15"
# `/compact prune` drops the calls that say "stale", and puts a made-up call in their place.
PRUNING_MOD = """
export function register(on) {
  on('session.compact', async ($, e, next) => {
    if (e.instructions !== 'prune') return next(e)
    const [first, ...kept] = e.messages.filter(row => !JSON.stringify(row).includes('stale'))
    const id = `toolu_cachelane_${e.messages.length}`
    const call = { role: 'assistant', text: '', toolUses: [{ tool_use_id: id, tool: 'EXPAND', input: {} }] }
    const results = [{ tool_use_id: id, text: 'codeword LISTING', isError: false }]
    return { messages: [first, call, { role: 'user', text: '', toolUses: [], toolResults: results }, ...kept] }
  })
}
""".replace("EXPAND", EXPAND_TOOL)


@pytest.fixture
def claude(claude, home):
    """With our MCP server and the mod above, and no proxy."""
    set_config({"features.auto_proxy": False})
    server = {"type": "stdio", "command": sys.executable, "args": ["-m", "cachelane.cli", "mcp"], "alwaysLoad": True}
    edit(home / ".claude.json", lambda data: data.update(mcpServers={"cachelane": server}))
    edit(claude.settings, lambda data: data["permissions"]["allow"].append("mcp__cachelane"))
    edit(claude.settings, lambda data: data["permissions"].update(defaultMode="default"))
    for name, text in {
        ".claude-plugin/plugin.json": '{"name": "pruner", "version": "0.1.0"}',
        "hooks/hooks.json": '{"modules": ["./mod.js"]}',
        "hooks/mod.js": PRUNING_MOD,
    }.items():
        path = home / "mod" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    claude.env["CLAUDE_CODE_PLUGIN_DIRS"] = str(home / "mod")
    return claude


def say(text):
    return [{"type": "text", "text": text}]


def answer_to(call, mock):
    request = next(request for request in mock.requests if call["id"].encode() in request.raw)
    return json.dumps(results(request.json)[call["id"]], ensure_ascii=False)


def recall(claude, send, *arguments):
    """What the model gets for each of these calls, in a turn of their own."""
    calls = [tool(EXPAND_TOOL, **given) for given in arguments]
    claude.main += [*([call] for call in calls), DONE]
    send("Look it up")
    return [answer_to(call, claude.mock) for call in calls]


class User:
    def __init__(self, claude, screen):
        self.claude = claude
        self.screen = screen
        self.turns = 0

    def send(self, prompt):
        self.turns += 1
        if self.claude.main[-1:] == [DONE]:
            self.claude.main.pop()
        self.claude.main.append(say(f"Answer {self.turns}."))
        self.screen.type(prompt)
        self.screen.wait_for(f"Answer {self.turns}.")

    def compact(self, instructions=""):
        def count():
            return sum(path.read_bytes().count(b'"compact_boundary"') for path in self.transcripts())

        before = count()
        self.screen.type(f"/compact {instructions}")
        self.screen.wait_for(lambda: count() > before)

    def transcripts(self):
        return self.claude.settings.parent.glob("projects/*/*.jsonl")

    def rewind(self, prompts, choice=0):
        self.screen.type("/rewind")
        time.sleep(1)  # a key is lost while the menu opens
        for key in [*[UP] * prompts, "\r", *[DOWN] * choice, "\r"]:
            self.screen.type(key, enter=False)
        time.sleep(1)
        self.screen.type(CLEAR_LINE, enter=False)

    def codewords(self):
        [found] = recall(self.claude, self.send, {"search": "codeword"})
        return sorted(re.findall(r"codeword ([A-Z]+)", found))


@isolated
def test_originals_outlive_prunes_a_summary_and_forks_and_copies_never_show(claude):
    dropped = tool("Bash", command="echo codeword $(echo AMBER) stale")
    parallel = tool("Bash", command="echo codeword $(echo BERYL)")
    claude.main += [[dropped, parallel], say("Noted codeword CORAL")]
    with claude.open_window() as window:
        for prompt in "First, codeword DIAMOND", "/compact prune", "Second", "/compact prune":
            session = window.ask(prompt)["session_id"]
        [listing] = recall(claude, window.ask, {})
    assert f"{dropped['id'][-6:]} Bash echo" in listing and parallel["id"][-6:] not in listing

    fork = claude.run("Third", "--resume", session, "--fork-session")["session_id"]
    claude.run("Only in the parent, codeword EMERALD", "--resume", session)
    claude.run("/compact", "--resume", fork)
    found, whole, prompts = recall(
        claude,
        lambda prompt: claude.run(prompt, "--resume", fork, "--fork-session"),
        {"search": "codeword"},
        {"block_id": dropped["id"][-6:]},
        {"prompts": True},
    )
    assert sorted(re.findall(r"codeword ([A-Z]+)", found)) == ["AMBER", "BERYL", "CORAL", "DIAMOND"]
    assert "codeword AMBER stale" in whole
    turns = re.findall(r"turn (\d), [^,]+, prompt: (\w+)", prompts)
    assert turns == [("1", "First"), ("2", "Second"), ("3", "Look"), ("4", "Third"), ("5", "Look")]


@isolated
def test_a_rewind_to_a_copy_or_to_an_original_leaves_that_branch_out(claude):
    with Screen(claude.env) as screen:
        user = User(claude, screen)
        claude.main.append([tool("Bash", command="echo codeword $(echo AMBER) stale")])
        for prompt in "Start", "codeword BERYL", "codeword CORAL":
            user.send(prompt)
        user.compact("prune")
        user.rewind(2)  # past the command, to the copy of CORAL
        assert user.codewords() == ["AMBER", "BERYL"]
        user.rewind(5)  # past that search, two copies and CORAL, to BERYL itself
        assert user.codewords() == ["AMBER"]


@pytest.mark.parametrize(("choice", "summarised"), [(1, ["BERYL", "CORAL"]), (2, ["AMBER"])], ids=["from", "up-to"])
@isolated
def test_what_a_partial_summary_took_is_still_found(claude, choice, summarised):
    with Screen(claude.env) as screen:
        user = User(claude, screen)
        for prompt in "codeword AMBER", "codeword BERYL", "codeword CORAL":
            user.send(prompt)
        user.rewind(2, choice)
        screen.wait_for(lambda: any(b"messagesSummarized" in path.read_bytes() for path in user.transcripts()))
        [listing] = recall(claude, user.send, {})
        assert re.findall(r"codeword ([A-Z]+)", listing) == summarised
        assert user.codewords() == ["AMBER", "BERYL", "CORAL"]


@isolated
def test_a_sub_agent_searches_its_own_line(claude, mock):
    search = tool(EXPAND_TOOL, search="codeword")
    claude.sub += [[tool("Bash", command="echo codeword $(echo BERYL)")], [search], DONE]
    with Screen(claude.env) as screen:
        user = User(claude, screen)
        user.send("codeword AMBER")
        arguments = {"description": "d", "prompt": "Work", "subagent_type": "general-purpose"}
        claude.main.append([tool("Agent", **arguments, run_in_background=False)])
        user.send("Delegate")
        screen.wait_for(lambda: any(search["id"].encode() in request.raw for request in mock.requests))
        assert re.findall(r"codeword ([A-Z]+)", answer_to(search, mock)) == ["BERYL"]


@isolated
def test_an_image_a_mentioned_file_and_a_side_file_come_back_in_a_fork(claude):
    notes = claude.project / "notes.txt"
    notes.write_text("The limit is 40.\n")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    large = tool("Bash", command="seq 20000; echo codeword $(echo AMBER); seq 20000")
    claude.main += [[large], DONE]
    with claude.open_window() as window:
        window.ask("See @notes.txt")
        window.ask([*say("The broken layout"), image])
        window.ask("Go on")
        session = window.ask("/compact")["session_id"]
    notes.write_text("The limit is 50.\n")

    def in_a_fork(prompt):
        claude.run(prompt, "--resume", session, "--fork-session")

    layout, file, found, output = recall(
        claude,
        in_a_fork,
        {"search": "broken layout"},
        {"block_id": "notes.txt"},
        {"search": "codeword amber"},
        {"block_id": large["id"], "offset": 100_000},
    )
    assert file.index("Edited since") < file.index("The limit is 40.")
    assert "codeword AMBER" in found and "codeword AMBER" in output
    [prompt] = recall(claude, in_a_fork, {"block_id": re.search(r"\[(\w{6})\] turn 2", layout)[1]})
    assert PNG in prompt


@isolated
def test_a_rejection_and_a_prompt_in_mid_turn_are_the_users_words(claude, home):
    def propose(handler):
        plan = home / ".claude" / re.search(r"plans/[\w-]+\.md", handler.raw.decode())[0]
        plan.parent.mkdir(exist_ok=True)
        plan.write_text("Replace the API.")
        return [tool("ExitPlanMode")]

    def be_interrupted(handler):
        screen.type("And mind the quota")
        time.sleep(0.5)
        return [tool("Bash", command="ls")]

    edit(claude.settings, lambda data: data["permissions"].update(defaultMode="plan"))
    with Screen(claude.env) as screen:
        user = User(claude, screen)
        claude.main += [propose, be_interrupted, say("Replanned.")]
        screen.type("Plan it")
        screen.wait_for("Replace the API.")
        for key in DOWN, DOWN:
            screen.type(key, enter=False)
        screen.type("No, keep the old endpoints")
        screen.wait_for("Replanned.")
        user.compact()
        said, found = recall(claude, user.send, {"prompts": True}, {"search": "Why was the plan rejected?"})
    assert "user's answer to ExitPlanMode: Rejected: No, keep the old endpoints" in said
    assert re.search(r"turn 1, [^,]+, prompt in mid-turn: And mind the quota", said)
    assert "keep the old endpoints" in found
