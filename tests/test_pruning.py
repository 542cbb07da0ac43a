import json

import pytest

from cachelane.core import EXPAND_TOOL
from cachelane.planner.moves import prune as pruning
from cachelane.simulate.api import Api, Refusal, blocks_of, clear_tool_uses
from cachelane.simulate.chat import Chat
from cachelane.store import config as configs
from tests.helpers import (
    OLDER,
    clearing,
    cli,
    cli_json,
    own_files_content,
    pruned,
    results,
    set_config,
    stood_down,
    totals,
    unmarked,
)

NEWER = "claude-opus-5-6"
both_kinds = pytest.mark.parametrize("model", [NEWER, OLDER])
REMINDER = "<system-reminder>Mind the gap.</system-reminder>"


@pytest.fixture(autouse=True)
def no_pings(config):
    set_config({"keepalive.policy": "off"})


def first_ids(chat, count):
    return [block["id"] for block in blocks_of({"messages": chat.messages}, "tool_use")][:count]


def with_special(rig, model, tool, output, **arguments):
    """Three ordinary results, the special one, and eight more. Returns the chat and the special one's id."""
    earlier = rig.chat(8, session="earlier", seed=7)  # a first edit is tried only where it removes much
    rig.come_back(earlier)
    rig.work(earlier, 1)
    chat = rig.chat(3, model=model)
    chat.answer(call := chat.call(tool, **arguments), output)
    rig.work(chat, 8)
    return chat, call["id"]


@both_kinds
def test_a_warm_cache_is_left_alone_and_a_cold_one_is_pruned_once(rig, mock, model):
    chat = rig.chat(10, model=model)
    assert not any(map(pruned, mock.requests))
    cold = rig.come_back(chat)
    assert pruned(cold) == first_ids(chat, 8)
    rig.restart()
    later = rig.work(chat, 1)
    assert pruned(later) == pruned(cold) and later.usage.cache_read == cold.usage.prompt
    assert totals()["pruned_blocks"] == 8 and totals()["savings_ratio"] > 0.2


def test_on_a_checking_model_only_an_edit_is_added_after_the_clients_own(rig):
    chat = rig.chat(8)
    sent = rig.come_back(chat, headers={"anthropic-beta": "context-management-2025-06-27,other"})
    assert [edit["type"][:14] for edit in sent.json["context_management"]["edits"]] == [
        "clear_thinking",
        "clear_tool_use",
    ]
    assert unmarked(sent.json) | {"context_management": 0} == unmarked(json.loads(chat.body())) | {
        "context_management": 0
    }


def test_the_clients_own_clearing_is_never_doubled(rig):
    chat = rig.chat(8)
    rig.come_back(chat)
    own = {
        "edits": [
            {
                "type": "clear_tool_uses_20250919",
                "keep": {"type": "tool_uses", "value": 1},
                "trigger": {"type": "input_tokens", "value": 1},
            }
        ]
    }
    assert rig.send(chat, context_management=own).json["context_management"] == own and not stood_down()


def test_tiny_results_and_protected_tools_do_not_move_the_frontier(rig):
    chat = rig.chat(8)
    frontier = pruned(rig.come_back(chat))
    for tool, output in ("Bash", "ok"), ("Bash", ""), ("Edit", "ok"), ("Agent", "report " * 99), ("Bash", "é" * 24):
        chat.answer(chat.call(tool), output)
        assert pruned(rig.send(chat)) == frontier
    assert not stood_down()


def test_a_stub_says_what_it_was_and_keeps_reminders(rig, monkeypatch):
    chat, special = with_special(rig, OLDER, "Read", f"{Chat().text(300)}\n{REMINDER}", file_path="/p/special.py")
    stub = results(rig.come_back(chat).json)[special]
    assert all(part in stub for part in (special, "/p/special.py", "source is intact", "cachelane_expand", REMINDER))
    assert len(stub) < 300 and b"buffer" not in own_files_content()
    monkeypatch.setattr(pruning, "stub", None)  # as after an upgrade that words stubs otherwise
    rig.restart()
    assert results(rig.send(chat).json)[special] == stub


@both_kinds
@pytest.mark.parametrize(
    ("tool", "output"),
    [
        *((tool, "text " * 999) for tool in ("Agent", "Skill", "AskUserQuestion", "ExitPlanMode")),
        ("Search", [{"type": "tool_reference", "tool_name": "X"}]),
        ("Bash", "The user doesn't want to proceed. To tell you how to proceed, the user said:\n" + "no " * 999),
    ],
    ids=range(6),
)
def test_what_is_never_pruned(rig, model, tool, output):
    chat, special = with_special(rig, model, tool, output)
    sent = rig.come_back(chat)
    assert results(sent.seen)[special] == output and len(pruned(sent)) >= 8


def test_the_edit_never_clears_the_only_copy_of_a_reminder(rig):
    chat, special = with_special(rig, NEWER, "Read", f"text\n{REMINDER}")
    assert pruned(rig.come_back(chat)) == first_ids(chat, 3)
    chat.answer(chat.call("Read"), f"more\n{REMINDER}")
    assert special in pruned(rig.come_back(chat))


@both_kinds
def test_nothing_is_pruned_without_the_way_back(rig, model):
    chat = rig.chat(8, model=model)
    chat.tools.pop()
    assert rig.come_back(chat).raw == chat.body()


@both_kinds
@pytest.mark.parametrize("how", ["path", "names", "line"])
def test_a_result_that_is_used_again_is_not_idle(rig, model, how):
    text = f"def load_user_table(): return fetchEveryRow(from_the_start)\n{Chat().text(300)}"
    chat, special = with_special(rig, model, "Read", text, file_path="/p/special.py")
    if how == "line":
        chat.answer(chat.call("Edit", file_path="/p/special.py", old_string=text.splitlines()[5]), "Edited.")
    else:
        chat.say("assistant", "See special.py." if how == "path" else "Call load_user_table, then fetchEveryRow.")
        chat.say("user", "Fine.")
    sent = rig.come_back(chat)
    assert pruned(sent) and special not in pruned(sent)


@both_kinds
@pytest.mark.parametrize("command", ["pin", "exclude"])
def test_a_glob_keeps_a_file_and_brings_it_back_if_it_was_pruned(rig, model, command):
    chat, special = with_special(rig, model, "Read", Chat().text(300), file_path="/p/docs/spec.txt")
    assert special in pruned(rig.come_back(chat))
    cli(command, "docs/**")
    assert special not in pruned(rig.work(chat, 1))
    cli(command, "--remove", "docs/**")
    assert special in pruned(rig.come_back(chat))


def test_a_pin_excludes_its_tool_when_that_beats_stopping_the_frontier(rig):
    cli("pin", "notes.txt")
    chat, special = with_special(rig, NEWER, "Bash", Chat().text(30), command="cat notes.txt")
    sent = rig.come_back(chat)
    assert "Bash" in clearing(sent.json)["exclude_tools"] and special not in pruned(sent) and len(pruned(sent)) > 3


@both_kinds
def test_an_unchanged_read_gets_its_content_back(rig, model):
    text = Chat(seed=9).text(300)
    chat, special = with_special(rig, model, "Read", text, file_path="/p/again.py")
    assert special in pruned(rig.come_back(chat))
    chat.answer(
        chat.call("Read", file_path="/p/again.py"), "File unchanged since last read. Refer to the earlier result."
    )
    assert results(rig.send(chat).seen)[special] == text == results(rig.work(chat, 1).seen)[special]


@both_kinds
def test_an_expanded_result_is_not_pruned_again_at_once_and_is_not_credited(rig, model):
    chat = rig.chat(8, model=model)
    rig.come_back(chat)
    before, expand = totals(), chat.call(EXPAND_TOOL)
    rig.send(chat, reply=[expand])
    assert totals()["baseline_cost_units"] == before["baseline_cost_units"] and totals()["expands"] == 1
    chat.answer(expand, chat.text(300))
    rig.work(chat, 6)
    assert expand["id"] not in pruned(rig.come_back(chat))


@both_kinds
def test_side_requests_counts_and_forks_get_the_same_prefix(rig, mock, model):
    chat = rig.chat(8, model=model)
    main = rig.come_back(chat)
    turns = totals()["turns"]
    counted = rig.send(chat, path="/v1/messages/count_tokens")
    assert unmarked(counted.json) == unmarked(main.json) and totals()["turns"] == turns
    side = rig.send(chat, {"x-claude-code-request-class": "compaction"})
    chat.session = "fork"
    assert side.usage.cache_read == rig.work(chat, 1).usage.cache_read == main.usage.prompt
    rig.restart()
    assert pruned(rig.work(chat, 1)) == pruned(main)


@both_kinds
def test_a_rewind_never_leaves_the_newest_result_pruned(rig, model):
    chat = rig.chat(10, model=model)
    rig.come_back(chat)
    del chat.messages[9:]
    assert pruned(rig.send(chat)) == first_ids(chat, 3) == pruned(rig.work(chat, 1))


def test_switching_between_the_two_kinds_of_model(rig):
    chat = rig.chat(10, model=OLDER)
    stubbed = rig.come_back(chat)
    chat.model = NEWER
    switched = rig.work(chat, 1)
    assert results(switched.json) == results(json.loads(chat.body())) and pruned(switched)
    chat.model = OLDER
    back = rig.work(chat, 1)
    assert not clearing(back.json) and set(pruned(back)) >= set(pruned(stubbed))


def test_a_conversation_joined_midway_is_taken_to_be_warm(rig):
    chat = Chat()
    chat.say("user", "Hi")
    for _ in range(12):
        chat.answer(chat.call("Read"), chat.text(300))
    assert rig.send(chat).raw == chat.body()


@both_kinds
def test_disable_and_enable_act_at_once(rig, model):
    chat = rig.chat(8, model=model)
    assert pruned(rig.come_back(chat))
    assert "pruning, shrinking (`cachelane disable` is in force)" in cli("disable") and not pruned(rig.send(chat))
    cli("enable")
    assert not pruned(rig.send(chat)) and pruned(rig.come_back(chat))
    assert "On: nothing" in cli("disable", "--all") and rig.send(chat).raw == chat.body()


def test_k_follows_the_prune_command(rig):
    cli("prune", "--conservative")
    chat = rig.chat(10)
    assert pruned(rig.come_back(chat)) == first_ids(chat, 6)
    assert [cli("prune", flag) and configs.load()["pruner.k"] for flag in ("--aggressive", "--default")] == [2, 3]


class CountsEveryUse(Api):
    def clear(self, body, edit):
        later = blocks_of(body, "tool_use")[-edit["keep"]["value"] :]
        return clear_tool_uses(body, edit | {"keep": {"value": sum(call["name"] != "Agent" for call in later)}})


class NeverClears(Api):
    def clear(self, body, edit):
        return 0


class RefusesEdits(Api):
    def clear(self, body, edit):
        raise Refusal("context_management.edits.1: Extra inputs are not permitted")


class MissesOnEachEdit(Api):
    def clear(self, body, edit):
        self._caches.clear()
        return clear_tool_uses(body, edit)


@pytest.mark.parametrize("api", [NeverClears, RefusesEdits, MissesOnEachEdit])
def test_editing_stands_down_when_the_api_disagrees_and_stays_down(rig, mock, api):
    mock.api = api(mock.clock.now)
    chat = rig.chat(8)
    rig.come_back(chat)
    rig.work(chat, 4)
    assert "context editing" in stood_down()
    rig.restart()
    other = rig.chat(8, session="other")
    assert rig.come_back(other).raw == other.body()
    assert "context editing" in cli("doctor", status=1)
    cli("doctor", "--forget", status=1)
    assert not stood_down()


def test_another_way_of_counting_is_learned(rig, mock):
    mock.api = CountsEveryUse(mock.clock.now)
    chat = rig.chat(8)
    frontier = pruned(rig.come_back(chat))
    set_config({"pruner.k": 1000})  # so that nothing is pruned afresh
    for _ in range(3):
        chat.answer(chat.call("Agent"), "report")
        sent = rig.send(chat)
    assert pruned(sent) == frontier and "context editing" not in stood_down()


def test_explain_and_debug_say_what_was_done_and_why(rig):
    chat, special = with_special(rig, NEWER, "Agent", "report " * 9000)
    rig.come_back(chat)
    turn = cli_json("explain")
    assert turn["results"] == {"pruned": 9, "kept: protected tool": 1, "kept: in use": 2}
    assert turn["top_blocks"][0]["id"] == special and turn["cause"] == "idle expiry"
    assert sum(turn["regions"].values()) == pytest.approx(sum(turn["predicted"].values()), rel=0.05)
    assert "being written anyway" in cli("explain", "--top-blocks") and "Turn 2 of" in cli("explain", "--turn", 2)
    assert "no turn 99" in cli("explain", "--turn", 99, status=1)
    assert [d["decisions"] for d in json.loads(cli("debug", "pruner", "--limit", 2))] == [turn["decisions"], []]


def test_a_rewind_to_a_prompt_never_sends_keep_0(rig):
    chat = rig.chat(6)
    rig.come_back(chat, after=1)
    rewound = chat.messages[:]
    rig.work(chat, 8)
    rig.come_back(chat)
    rig.work(chat, 5)
    chat.messages[:] = [*rewound[:-1], {"role": "user", "content": [{"type": "text", "text": "Otherwise."}]}]
    assert clearing(rig.send(chat).json)["keep"]["value"] == 1


@both_kinds
@pytest.mark.parametrize(("tool", "path"), [("Read", "/p/AGENTS.md"), ("Write", "/h/.claude/plans/p.md")])
def test_a_file_that_the_model_follows_is_kept(rig, model, tool, path):
    chat, special = with_special(rig, model, tool, Chat().text(99), file_path=path)
    assert pruned(sent := rig.come_back(chat)) and special not in pruned(sent)


def test_reading_a_pruned_file_again_is_a_refetch_and_earns_no_credit(rig):
    text = Chat(seed=3).text(900)
    chat, _ = with_special(rig, NEWER, "Read", text, file_path="/p/again.py")
    rig.come_back(chat)
    chat.answer(chat.call("Read", file_path="/p/again.py"), text)
    rig.send(chat)
    assert cli_json("explain")["saved_usd"] < 0 and rig.service.knowledge.habits.refetches > 0.5


def test_no_saving_is_claimed_beyond_the_size_at_which_the_client_would_compact(rig):
    chat = rig.chat(model="claude-sonnet-4-5")
    for _ in range(5):
        rig.work(chat, 5, lines=1000)
        rig.come_back(chat)
    turn = cli_json("explain")
    assert turn["pruned_tokens"] > 250_000 and turn["saved_usd"] + turn["paid_usd"] < 167_000 * 3.75e-6


@pytest.mark.parametrize("turns_back", [1, 4, 15])
def test_a_rewind_reads_the_warm_cache_and_claims_nothing(rig, turns_back):
    chat = rig.chat(25)
    rig.restart()
    del chat.messages[-2 * turns_back :]
    assert rig.come_back(chat, after=40).raw == chat.body()
    turn = cli_json("explain")
    assert (
        turn["cause"] == ""
        and abs(turn["saved_usd"]) < 0.001
        and turn["predicted"] == pytest.approx({k: turn["actual"][k] for k in turn["predicted"]}, abs=9)
    )


def test_once_editing_has_worked_one_miss_does_not_end_it(rig, mock):
    chat = rig.chat(8)
    rig.come_back(chat)
    rig.work(chat, 1)
    mock.api = Api(mock.clock.now)
    assert pruned(rig.work(chat, 2)) and not stood_down()
