import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachelane.core import EXPAND_TOOL
from cachelane.core.config import SHRINKERS
from cachelane.core.prompt import read_block
from cachelane.planner import shrinkers
from cachelane.planner.moves.repeats import Lines, Repeats
from cachelane.simulate.chat import Chat
from tests.helpers import OLDER, cli, cli_json, own_files_content, results, set_config, totals
from tests.plugin_client import Client

NOISY = "\n".join(f"\x1b[32mPASSED\x1b[0m secret_test_{number}" for number in range(60))
PROGRESS = "".join(f"\r\x1b[KDownloading {number}% [{'#' * (number // 5):20}]" for number in range(101)) + "\nDone"
INDENTED = json.dumps([{"id": number, "name": "a  b\n"} for number in range(30)], indent=4)
FILE = Chat(seed=5).text(120)


def shrunk(text, command="make", enabled=SHRINKERS):
    return shrinkers.apply_stages(text, shrinkers.shrink(text, command, enabled))


def without_note(text):
    return text.rpartition("\n[cachelane: ")[0] if shrinkers.removed_by_hook(text) else text


def numbered(text, first=1):
    return "\n".join(f"{number}\t{line}" for number, line in enumerate(text.split("\n"), first))


def test_each_shrinker():
    assert without_note(shrunk(NOISY)) == re.sub(r"\x1b\[\d+m", "", NOISY)
    assert without_note(shrunk(PROGRESS)) == f"Downloading 100% [{'#' * 20}]\nDone"
    assert (
        without_note(shrunk("start\n" + "warning: slow\n" * 50 + "end"))
        == "start\nwarning: slow\n[cachelane: the line above, 49 more times]\nend"
    )
    assert json.loads(without_note(compact := shrunk(INDENTED, "gh api repos | jq ."))) == json.loads(INDENTED)
    assert shrinkers.removed_by_hook(compact) == len(INDENTED) - len(compact) > 500


@pytest.mark.parametrize(
    ("text", "command"),
    [
        (INDENTED, "cat package.json"),
        (INDENTED, "jq . package.json"),
        (INDENTED, "python show.py"),
        (NOISY, "cd src && sed -n 1,60p golden.txt"),
        ("    pass\n" * 90, "git show HEAD:a.py | head -90"),
        ("\r".join(f"{number},{number * 7},3" for number in range(99)), "export-csv"),
        ("line\r\nother\r\n" * 50, "make"),
        ("\x1b[1mshort\x1b[0m " + "x" * 200, "make"),
    ],
    ids=range(8),
)
def test_what_is_left_alone(text, command):
    assert shrunk(text, command) == text


def test_nothing_is_shrunk_twice_and_each_has_a_switch():
    once = shrunk(NOISY + "\nsame line again" * 40, enabled=["terminal"])
    assert "more times" not in once and shrunk(once) == once


LINES = st.lists(
    st.tuples(
        st.sampled_from(["", "a", "an ordinary line of output", "é  ü", "7\ttabbed"]), st.integers(1, 30), st.booleans()
    ),
    max_size=20,
)


@given(LINES)
def test_a_commands_output_can_be_rebuilt_from_its_replacement(runs):
    text = "\n".join(f"\x1b[31m{line}\x1b[0m" if red else line for line, count, red in runs for _ in range(count))
    rebuilt = []
    for line in without_note(shrunk(text)).split("\n"):
        again = re.fullmatch(r"\[cachelane: the line above, (\d+) more times\]", line)
        rebuilt += rebuilt[-1:] * int(again[1]) if again else [re.sub(r"\x1b\[\d+m", "", line)]
    assert rebuilt == [line for line, count, _ in runs for _ in range(count)] or not runs


SLICES = st.lists(st.tuples(st.integers(0, 110), st.integers(1, 60)), min_size=1, max_size=3)
NOTE = re.compile(
    r"\[cachelane: (?:lines (\d+)-\d+|\d+ lines) here are the same as lines (\d+)-(\d+) of \w+ result (\w+)"
)


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 500), SLICES), min_size=2, max_size=6))
def test_a_result_can_be_rebuilt_from_its_references_and_the_visible_context(reads):
    repeats, visible = Repeats(), {}
    for number, (is_read, first, slices) in enumerate(reads):
        content = "\n".join(line for start, size in slices for line in FILE.split("\n")[start : start + size])
        text, first = (numbered(content, first), first) if is_read else (content, 1)
        call = read_block(
            "assistant", {"type": "tool_use", "id": f"t{number}", "name": "Read" if is_read else "Bash", "input": {}}
        )
        references = repeats.find(Lines(call, text), ())
        repeats.add(Lines(call, text), "", references, is_result=True)
        rebuilt, visible[call.ref] = [], {}
        for line in shrinkers.apply(text, [reference[:3] for reference in references]).split("\n"):
            if note := NOTE.match(line):
                pointed_at = [visible[note[4]][place] for place in range(int(note[2]), int(note[3]) + 1)]
                rebuilt += numbered("\n".join(pointed_at), int(note[1])).split("\n") if note[1] else pointed_at
            else:
                visible[call.ref][first + len(rebuilt)] = line.partition("\t")[2] if is_read else line
                rebuilt.append(line)
        assert "\n".join(rebuilt) == text


def run(rig, chat, output, tool="Bash", **arguments):
    chat.answer(call := chat.call(tool, **arguments or {"command": "make"}), output)
    return call["id"], results(rig.send(chat).json)[call["id"]]


def test_a_repeat_becomes_a_reference_even_when_its_lines_have_moved(rig):
    chat = rig.chat(model=OLDER)
    first, whole = run(rig, chat, numbered(FILE), "Read", file_path="/p/a.py")
    _, again = run(rig, chat, numbered("a new first line\n" + FILE), "Read", file_path="/p/a.py")
    assert whole == numbered(FILE)
    assert again.split("\n")[1:] == [
        f"[cachelane: lines 2-121 here are the same as lines 1-120 of Read result {first} (/p/a.py) above]"
    ]
    assert totals()["shrunk_tokens"] > 1500 and totals()["savings_ratio"] > 0.1
    assert cli_json("explain")["shrunk_tokens"] > 1500


def test_a_reference_never_points_at_something_pruned(rig):
    set_config({"keepalive.policy": "off"})
    chat = rig.chat(model=OLDER)
    target, _ = run(rig, chat, FILE + "\n" + Chat(seed=6).text(900))
    rig.work(chat, 5)
    referrer, text = run(rig, chat, FILE)
    assert target in text
    sent = results(rig.come_back(chat).json)
    assert "Pruned" in sent[target] and sent[referrer] == FILE
    assert target not in run(rig, chat, Chat(seed=6).text(900))[1]


def test_what_was_first_sent_whole_stays_whole(rig):
    chat = Chat(model=OLDER)
    chat.say("user", "Hi")
    chat.answer(before_we_joined := chat.call("Bash", command="make"), NOISY)
    assert "\x1b" not in run(rig, chat, NOISY)[1]
    set_config({"compression.enabled": False})
    while_off, _ = run(rig, chat, PROGRESS)
    set_config({"compression.enabled": True})
    rig.restart()
    sent = results(rig.send(chat).json)
    assert (sent[before_we_joined["id"]], sent[while_off]) == (NOISY, PROGRESS)


def test_a_different_shrinker_leaves_the_forwarded_prefix_byte_identical(rig, mock, monkeypatch):
    chat = rig.chat(model=OLDER)
    run(rig, chat, NOISY)
    before = rig.work(chat, 1).raw
    monkeypatch.setitem(shrinkers.SHRINKERS, "terminal", (lambda text: [(0, len(text) - 9, "")], "most of it"))
    rig.restart()
    assert "most of it" in run(rig, chat, NOISY + "!")[1]
    prefix = before[: before.index(b',"cache_control"')]
    assert b"colour codes" in prefix and mock.last.raw.startswith(prefix)
    assert b"secret_test" not in own_files_content()


def test_the_proxy_shrinks_nothing_that_it_must_not(rig):
    cli("pin", "golden.log")
    assert run(rig, rig.chat(session="checking"), NOISY)[1] == NOISY
    chat = rig.chat(model=OLDER)
    assert run(rig, chat, NOISY, command="./replay golden.log")[1] == NOISY
    assert run(rig, chat, NOISY, EXPAND_TOOL, block_id="x")[1] == NOISY
    assert run(rig, chat, shrunk(NOISY))[1] == shrunk(NOISY)


def printed(rig, output, command="make", is_last_word=True):
    return rig.event("output", command=command, output=output, is_last_word=is_last_word).get("output")


def test_the_plugin_shrinks_a_commands_output_and_obeys_the_switches(rig):
    assert printed(rig, NOISY) == shrunk(NOISY) and printed(rig, "quiet") is None
    cli("exclude", "*.log")
    assert printed(rig, NOISY, "./replay out/a.log") is None
    switches = {"compression.terminal": False, "compression.enabled": False, "features.change_context": False}
    for key, off in (switches | {"proxy.relay_only": True}).items():
        set_config({key: off})
        assert printed(rig, NOISY) is None
        set_config({key: not off})


def test_output_that_another_mod_will_read_keeps_its_lines(rig):
    indented = json.dumps({f"key {number}": ["value"] for number in range(40)}, indent=4)
    assert printed(rig, indented, "kubectl get secret") and printed(rig, NOISY, is_last_word=None)
    assert printed(rig, indented, "kubectl get secret", is_last_word=None) is None
    assert printed(rig, NOISY, is_last_word=False) is None


def test_what_the_plugin_keeps_out_is_counted_as_saved(rig):
    client = Client(rig, "demo", tools={}, recall=False).work(30_000, turns=1)
    tokens = (len(NOISY) - len(printed(rig, NOISY))) // 3
    client.work(32_000, turns=2)
    assert totals()["shrunk_tokens"] == tokens
    assert totals()["saved_usd"] == pytest.approx(tokens * (5 + 0.2) / 1e6, abs=1e-6)


def test_a_reference_gives_way_when_the_client_clears_its_target(rig):
    chat = rig.chat(model=OLDER)
    run(rig, chat, FILE)
    referrer, text = run(rig, chat, FILE)
    chat.messages[2]["content"][0]["content"] = "[Old tool result content cleared]"
    assert text != FILE == results(rig.send(chat).json)[referrer]


def test_a_file_that_the_model_wrote_is_not_sent_again_when_it_is_read(rig):
    chat = rig.chat(model=OLDER)
    write, _ = run(rig, chat, "Written.", "Write", file_path="/p/a.py", content=FILE)
    assert f"of Write input {write}" in run(rig, chat, numbered(FILE), "Read", file_path="/p/a.py")[1]


def test_what_the_hook_removed_counts_once_across_a_model_switch(rig):
    chat = rig.chat()
    run(rig, chat, shrunk(NOISY))
    once, chat.model = totals()["shrunk_tokens"], "claude-sonnet-5-6"
    rig.work(chat, 1)
    assert totals()["shrunk_tokens"] == once > 100


@pytest.mark.parametrize("command", ["iconv -f latin1 a.csv", "unzip -p a.zip", "curl example.test/a.csv"])
def test_rows_that_end_in_a_carriage_return_all_survive(command):
    rows = "date,amount\r" + "".join(f"1/{day}/2027,185.50\r" for day in range(1, 31))
    assert shrunk(rows, command) == rows


def visible(text):
    """What a reader can know: the lines without colour codes or erased text, with each repeat written out."""
    lines = []
    for line in without_note(text).split("\n"):
        if repeats := re.fullmatch(r"\[cachelane: the line above, (\d+) more times\]", line):
            lines += lines[-1:] * int(repeats[1])
        else:
            lines.append(re.sub(r"\x1b\[\d+m", "", line).rpartition("\r\x1b[K")[2])
    return lines


PIECES = [
    "\r",
    "\n",
    "\r\n",
    "\x1b[31m",
    "\x1b[0m",
    "\r\x1b[K",
    "\b",
    "50%",
    "1/5/2027,185.50",
    " ",
    "é" * 30,
    "[==>  ]",
]


@settings(max_examples=500)
@given(st.lists(st.tuples(st.lists(st.sampled_from(PIECES), max_size=6), st.integers(1, 30)), max_size=8))
def test_the_visible_content_of_any_output_survives(runs):
    text = "".join("".join(pieces) * times for pieces, times in runs)
    assert visible(shrunk(text)) == visible(text)


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers()), min_size=5), st.sampled_from([2, 8, "\t"]))
def test_any_json_survives(value, indent):
    text = shrunk(json.dumps(value, indent=indent, ensure_ascii=False), "curl x", ["json_whitespace"])
    assert json.loads(without_note(text)) == value
