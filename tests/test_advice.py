"""`tune` takes no ability away unasked, and promises nothing that cannot be had."""

import json
from pathlib import Path

import pytest

from cachelane.store import paths
from tests.helpers import cli, cli_json, own_files_content, read, write_settings
from tests.transcripts import Transcript

ABOUT = "Does things. " * 600
SERVERS = "claude_ai_Gmail", "my_notes"
SAVED_BY_AUTOCOMPACT = {"modelSettings": {"claude-opus-5-6": {"autoCompactWindow": 800_000}}}


def save(recorded, name=None):
    return recorded.write(Path(paths.claude("projects", "p", name or f"{recorded.session}.jsonl")))


def listing_history(about=ABOUT):
    """Slow sessions that list two each of servers, agents and skills, and use none."""
    for number in range(5):
        recorded = Transcript(f"s{number}")
        recorded.add(
            "attachment", attachment={"type": "skill_listing", "content": f"- greet: {about}\n- draw: {about}"}
        )
        agents = {"type": "agent_listing_delta", "addedTypes": ["code-critic", "poet"], "addedLines": [about] * 2}
        recorded.add("attachment", attachment=agents)
        tools = [{"name": f"mcp__{server}__find", "description": about} for server in SERVERS]
        recorded.add("api-request-shape", shapeHash="h", shape={"tools": tools})
        for _ in range(3):
            recorded.turn(pause=700).turns(6)
        save(recorded)


def long_history(**options):
    """Sessions that grow to some 340,000 tokens."""
    for number in range(5):
        save(Transcript(f"s{number}", **options).turns(125, lines=160, pause=200))


def delegating_history(model="claude-opus-5-6", **fields):
    """Its sub-agents had the 1-hour cache, so a replay with today's settings costs more than they did."""
    for number in range(5):
        own = Transcript(f"s{number}", model=model).turns(15)
        agent = Transcript(f"s{number}", model=model, agent=f"a{number}", ttl="1h").turns(12, pause=700)
        for record in own.records + agent.records:
            record.update(fields)
        save(own)
        save(agent, f"s{number}/subagents/agent-a{number}.jsonl")


def advice(*arguments, **options):
    found = cli_json("tune", "--settings-only", *arguments, **options)
    return {change["name"]: change for change in found["changes"]}


def written():
    return read(paths.claude("settings.json"))


def test_a_bare_apply_takes_no_ability_away():
    listing_history()
    offered = advice()
    cli("tune", "--apply")
    assert written() == {"promptCacheTtl": "1h"}
    assert {offered[name]["group"] for name in ("mcp", "agents", "skills")} == {"your call"}


def test_one_thing_of_a_kind_can_be_named():
    listing_history()
    shown = cli("tune", "--apply", "mcp:my_notes,agents:poet", "skills:draw", "mcp:absent")
    assert written()["permissions"] == {"deny": ["mcp__my_notes", "Agent(poet)"]}
    assert written()["skillOverrides"] == {"draw": "name-only"}
    assert "'mcp:absent' is not written" in shown


def test_what_gains_under_one_percent_is_left_out_unless_it_is_named():
    listing_history(about=ABOUT[:500])
    write_settings({"permissions": {"deny": ["Bash(rm:*)"]}})
    assert not {"mcp", "agents", "skills"} & advice().keys()
    assert 0 < advice("--apply", "mcp")["mcp"]["saved_share"] < 0.01
    assert "mcp__my_notes" in written()["permissions"]["deny"]


def says(content):
    return {"kind": "user", "message": {"role": "user", "content": content}}


def text(words):
    return [{"type": "text", "text": words}]


def calls(name, **arguments):
    call = {"type": "tool_use", "id": "toolu_1", "name": name, "input": arguments}
    usage = {"input_tokens": 0, "output_tokens": 0}  # as some gateways report it
    return {"kind": "assistant", "message": {"id": "m", "model": "claude-opus-5-6", "content": [call], "usage": usage}}


def attaches(kind, **fields):
    return {"kind": "attachment", "attachment": {"type": kind, **fields}}


LOADED = [{"type": "tool_reference", "tool_name": "mcp__my_notes__find"}]
USES = {
    "my_notes": [
        calls("mcp__my_notes__find"),
        calls("ReadMcpResourceTool", server="my.notes", uri="note://first"),
        calls("ToolSearch", query="select:mcp__my_notes__find"),
        says([{"type": "tool_result", "tool_use_id": "toolu_1", "content": LOADED}]),
        says("<command-name>/mcp__my_notes__digest</command-name>"),
        says("<command-name>/my.notes:digest (MCP)</command-name>"),
        says("See @my.notes:note://first"),
        attaches("mcp_resource", server="my.notes", uri="note://first"),
        {"kind": "tools-used", "tools": ["mcp__my_notes__digest"]},
    ],
    "claude_ai_Gmail": [calls("ListMcpResourcesTool", server="claude.ai Gmail")],
    "code-critic": [
        calls("Agent", subagent_type="Code Critic"),
        says("Ask @agent-code-critic."),
        says(text('Ask @"code-critic (agent)" too')),
        attaches("agent_mention", agentType="code-critic"),
        attaches("queued_command", commandMode="prompt", prompt="Ask @agent-code-critic"),
        {"kind": "agent-setting", "agentSetting": "code-critic"},
    ],
    "greet": [
        calls("SlashCommand", command="/greet Zoë"),
        says("/greet Zoë"),
        says(text("<command-name>greet</command-name>")),
        attaches("invoked_skills", skills=[{"name": "greet"}]),
    ],
}


def taken_away():
    """Everything that naming all three kinds writes."""
    cli("tune", "--apply", "mcp", "agents", "skills")
    return json.dumps(written())


@pytest.mark.parametrize(("name", "use"), [(name, use) for name in USES for use in USES[name]])
def test_use_of_any_kind_counts_also_in_a_sub_agent(name, use):
    listing_history()
    agent = Transcript("s0", agent="a").turn()
    agent.add(**use)
    save(agent, "s0/subagents/agent-a.jsonl")
    gone = taken_away()
    assert {one for one in USES if one in gone} == USES.keys() - {name}


def test_a_server_that_only_started_late_is_not_in_use():
    listing_history()
    late = Transcript("late")
    late.add(**attaches("deferred_tools_record", entries=[{"name": "mcp__my_notes__find"}]))
    save(late.turn())
    assert "my_notes" in taken_away()


def test_a_sub_agents_meta_file_counts_as_use():
    listing_history()
    path = save(Transcript("s0", agent="a").turn(), "s0/subagents/agent-a.jsonl")
    path.with_suffix(".meta.json").write_text('{"agentType": "code-critic"}')
    gone = taken_away()
    assert "poet" in gone and "code-critic" not in gone


def test_what_only_looks_like_a_mention_is_not_kept_on_disk():
    listing_history()
    recorded = Transcript("private").turn()
    recorded.add(**says("/hunter2 for root@secrethost:/srv"))
    save(recorded)
    cli("tune")
    assert b"hunter2" not in own_files_content() and b"secrethost" not in own_files_content()


@pytest.mark.parametrize("model", [(), ("--model", "claude-fable-5-1")])
def test_no_figure_is_above_what_the_work_cost(model):
    delegating_history()
    paid = sum(row["usd"] for row in cli_json("audit", "--no-replay")["by_agent_type"])
    change = advice(*model, env={"CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL": "5m"})["subagent-model"]
    assert 0.9 * paid < (change["usd"] or change["ceiling_usd"]) <= paid + 1e-6


def test_a_repriced_figure_is_a_ceiling_wherever_it_is_shown(home):
    delegating_history()
    shown = cli("tune") + cli("audit", "--html", home / "page.html")
    page = (home / "page.html").read_text(encoding="utf-8")
    assert shown.count("haiku-5-5: at most $") == 2 and shown.count("not a saving") == 2
    assert "haiku-5-5</b>: at most $" in page and "not a saving" in page
    free = cli_json("tune")["saved_share"]
    applied = cli_json("tune", "--apply", "subagent-model", "model", "effort")
    assert applied["saved_share"] == free
    for change in applied["changes"]:
        if change["name"] in ("subagent-model", "model", "effort"):
            assert change["saved_share"] is None and change["usd"] is None
            assert 0 < change["ceiling_share"] <= change["share_at_stake"] <= 1
    assert not {"subagent-model", "model"} & advice().keys()


def test_a_subscriber_sees_a_ceiling_as_a_share_of_quota():
    delegating_history()
    shown = cli("tune", "--login", "subscription")
    assert "in place of claude-opus-5-6: at most 50.0% of your quota" in shown and "$" not in shown


@pytest.mark.parametrize(
    ("env", "haiku", "price"),
    [
        ({"CLAUDE_CODE_USE_VERTEX": "1"}, "claude-haiku-4-5", 1),
        ({"CLAUDE_CODE_USE_FOUNDRY": "1"}, "claude-haiku-4-5", 1),
        ({"CLAUDE_CODE_USE_MANTLE": "1"}, "claude-haiku-4-5", 1),
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, "claude-haiku-4-5", 1.1),
        ({"ANTHROPIC_DEFAULT_HAIKU_MODEL": "claude-haiku-4-5@20251001"}, "claude-haiku-4-5", 1),
        (
            {"CLAUDE_CODE_USE_VERTEX": "1", "ANTHROPIC_DEFAULT_HAIKU_MODEL": "claude-sonnet-4-6"},
            "claude-sonnet-4-6",
            3,
        ),
    ],
)
def test_haiku_is_priced_as_what_it_means_here(env, haiku, price):
    delegating_history("claude-opus-4-6")  # at $5, and with the same tokens as these
    paid = sum(row["usd"] for row in cli_json("audit", "--no-replay")["by_agent_type"])
    in_the_shell = advice(env=env)["subagent-model"]
    assert (in_the_shell["usd"] or in_the_shell["ceiling_usd"]) == pytest.approx(paid * (1 - price / 5), rel=1e-3)
    write_settings({"env": env})
    assert advice()["subagent-model"] == in_the_shell and in_the_shell["title"].endswith(haiku)


def test_a_cloud_that_only_the_transcripts_show_is_priced_too():
    delegating_history()
    for path in Path(paths.claude("projects")).rglob("*.jsonl"):
        path.write_bytes(path.read_bytes().replace(b'"msg_', b'"msg_vrtx_'))
    assert advice()["subagent-model"] == advice(env={"CLAUDE_CODE_USE_VERTEX": "1"})["subagent-model"]
    assert advice()["subagent-model"]["title"].endswith("claude-haiku-4-5")


@pytest.mark.parametrize("haiku", ["our-deployment", "claude-opus-5-6", "claude-fable-5-2"])
def test_a_haiku_that_is_not_known_to_be_cheaper_is_not_advised(haiku):
    delegating_history()
    assert "subagent-model" not in advice(env={"ANTHROPIC_DEFAULT_HAIKU_MODEL": haiku})


@pytest.mark.parametrize(
    ("model", "fields", "settings", "advised"),
    [
        ("claude-opus-5-6", {}, {}, {"claude-opus-5-6": "low"}),
        ("claude-opus-5-6", {"effort": "xhigh"}, {}, {"claude-opus-5-6": "medium"}),
        ("claude-opus-5-6", {}, {"modelSettings": {"opus": {"effortLevel": "low"}}}, {}),
        ("claude-opus-5-6", {}, {"maxEffortLevel": "low"}, {}),
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", {}, {}, {"claude-opus-4-5": "medium"}),
        ("claude-opus-4-8", {}, {"effortLevel": "low"}, {}),
        ("claude-sonnet-4-5", {}, {}, {}),
    ],
)
def test_effort_comes_down_from_where_it_is(model, fields, settings, advised):
    delegating_history(model, **fields)
    write_settings(settings)
    found = cli_json("tune", "--apply", "effort")["settings"].get("modelSettings", {})
    assert {name: entry["effortLevel"] for name, entry in found.items()} == advised


@pytest.mark.parametrize("is_pinned", [False, True])
def test_effort_follows_a_change_of_model_only_if_that_is_made(is_pinned):
    delegating_history()
    cli("tune", "--apply", "model", "effort", env={"ANTHROPIC_MODEL": "opus"} if is_pinned else {})
    assert ("model" in written()) == ("claude-sonnet-5-6" in written()["modelSettings"]) == (not is_pinned)


def test_the_window_replaces_larger_ones_that_autocompact_saved_and_undo_puts_them_back():
    long_history()
    saved = {
        "claude-opus-5-6": {"autoCompactWindow": 800_000, "effortLevel": "high"},
        "sonnet": {"autoCompactWindow": "auto"},
        "claude-fable-5-2": {"autoCompactWindow": 120_000},
    }
    settings = write_settings({"autoCompactWindow": 150_000, "modelSettings": saved})
    before = settings.read_bytes()
    cli("tune", "--apply", "window")
    assert [entry["autoCompactWindow"] for entry in written()["modelSettings"].values()] == [200_000, 200_000, 120_000]
    assert written()["autoCompactWindow"] == 150_000 and "window" not in advice()
    cli("tune", "--undo")
    assert settings.read_bytes() == before


@pytest.mark.parametrize("name", ["claude-opus-5-6", "opus", "claude-opus-5-6[1m]"])
def test_a_window_that_is_small_already_saves_nothing(name):
    long_history()
    write_settings({"modelSettings": {name: {"autoCompactWindow": 150_000}}})
    assert "window" not in advice()


@pytest.mark.parametrize(
    ("name", "settings", "obstacle"),
    [
        ("window", {"env": {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "800000"}}, "CLAUDE_CODE_AUTO_COMPACT_WINDOW"),
        ("window", {"env": {"DISABLE_AUTO_COMPACT": "1"}}, "DISABLE_AUTO_COMPACT"),
        ("window", {"autoCompactEnabled": False}, "autoCompactEnabled"),
        ("model", {"env": {"ANTHROPIC_MODEL": "opus"}}, "ANTHROPIC_MODEL"),
        ("model", {"availableModels": ["opus"]}, "availableModels"),
        ("effort", {"env": {"CLAUDE_CODE_EFFORT_LEVEL": "high"}}, "CLAUDE_CODE_EFFORT_LEVEL"),
    ],
)
def test_what_would_be_outranked_is_not_written_and_the_reason_is_given(name, settings, obstacle):
    long_history()
    write_settings(settings)
    shown = cli("tune", "--apply", name)
    assert written() == settings and obstacle in shown


@pytest.mark.parametrize("pinned", [{"autoCompactWindow": 600_000}, SAVED_BY_AUTOCOMPACT])
def test_sessions_in_a_project_with_its_own_setting_gain_nothing(home, pinned):
    long_history()
    others = advice()["window"]["usd"]
    save(Transcript("pinned", project=str(home / "shop")).turns(125, lines=160, pause=200))
    assert advice()["window"]["usd"] > others
    path = write_settings(pinned, home / "shop" / ".claude" / "settings.local.json")
    assert advice()["window"]["usd"] == pytest.approx(others)
    assert str(path) in cli("tune", "--apply", "window") and written()["autoCompactWindow"] == 200_000
