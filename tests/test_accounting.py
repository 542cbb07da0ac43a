"""Each kind of billed work, at its right price, in the right group, against the right baseline."""

import json
from datetime import UTC, datetime

import pytest

from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.simulate.chat import Chat
from cachelane.store import ledger
from tests.helpers import cli, cli_json, hello, set_config, totals, write
from tests.test_audit import slow_day
from tests.transcripts import Transcript

MILLION = 10**6


def one_reply(model, usage, **message):
    recorded = Transcript()
    recorded.add("assistant", message={"id": "msg_1", "model": model, "content": [], "usage": usage} | message)
    return recorded


ADVISED = {
    "input_tokens": 10_000,
    "output_tokens": 1000,
    "iterations": [
        {"type": "message", "input_tokens": 10_000, "output_tokens": 1000},
        {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": 100_000, "output_tokens": 2000},
    ],
}
PRICES = [
    ("claude-sonnet-5", ADVISED, 0.58),
    ("claude-opus-5", {"input_tokens": 1000, "server_tool_use": {"web_search_requests": 8}}, 0.085),
    ("claude-opus-4-6", {"input_tokens": 1000, "speed": "fast"}, 0.03),
    ("claude-opus-4-7", {"input_tokens": 1000, "speed": "fast"}, 0.03),
    ("eu.anthropic.claude-opus-4-6-v1", {"input_tokens": MILLION}, 5.5),
    ("global.anthropic.claude-opus-4-6-v1", {"input_tokens": MILLION}, 5),
    ("claude-sonnet-4-20250514", {"input_tokens": 100_000}, 0.3),
    ("claude-opus-4-1-20250805", {"input_tokens": MILLION}, 15),
    ("anthropic/claude-sonnet-4.6", {"input_tokens": MILLION}, 3),
    ("bedrock/us.anthropic.claude-sonnet-4-6", {"input_tokens": MILLION}, 3.3),
    ("vertex_ai/claude-opus-4-6", {"input_tokens": MILLION}, 5),
]


@pytest.mark.parametrize(("model", "usage", "dollars"), PRICES)
def test_the_audit_and_the_proxy_bill_alike(rig, mock, home, model, usage, dollars):
    assert cli_json("audit", one_reply(model, usage).write(home / "t.jsonl"), "--no-replay")["usd"] == pytest.approx(
        dollars
    )
    mock.script.append(
        lambda handler: handler.reply(200, json.dumps({"type": "message", "model": model, "usage": usage}).encode())
    )
    rig.send(hello(model=model), stream=False)
    assert totals()["paid_usd"] == pytest.approx(dollars)


def test_a_later_count_of_zero_wipes_nothing(rig, mock):
    counts = {"input_tokens": 7, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 50}
    events = [
        {"type": "message_start", "message": {"model": "claude-opus-5-6", "usage": counts}},
        {"type": "message_delta", "delta": {}, "usage": dict.fromkeys(counts, 0) | {"output_tokens": 3}},
        {"type": "message_stop"},
    ]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    mock.script.append(lambda handler: handler.reply(200, stream, {"content-type": "text/event-stream"}))
    rig.send(hello())
    assert list(totals()["tokens"].values()) == [7, 900, 50, 0, 3]


def test_a_reply_held_only_in_a_progress_record_counts_once(home):
    main, agent = Transcript().turns(1), Transcript(agent="a").turns(3)
    for record in agent.records:
        main.add("progress", data={"type": "agent_progress", "agentId": "a", "message": record})
    path = main.write(home / "t" / "s1.jsonl")
    assert cli_json("audit", path)["requests"] == 4
    agent.write(home / "t" / "s1" / "subagents" / "agent-a.jsonl")
    (home / "t" / "link.jsonl").hardlink_to(path)
    assert cli_json("audit", home / "t")["requests"] == 4


def test_ordinary_files_draw_no_warning(home):
    recorded = Transcript().turns(1)
    for kind in "file-history-delta", "bridge-session":
        recorded.add(kind)
    recorded.write(home / "t" / "s1.jsonl")
    (home / "t" / "journal.jsonl").write_text(
        '{"type": "started", "key": "k", "agentId": "a"}\n{"type": "result", "key": "k"}\n'
    )
    assert "Skipped" not in cli("audit", home / "t")


def test_a_repository_is_one_project(home):
    (home / "repo" / ".git").mkdir(parents=True)
    for number, place in enumerate(["", "src", ".claude/worktrees/x"]):
        Transcript(f"s{number}", project=str(home / "repo" / place)).turns(1).write(home / "t" / f"s{number}.jsonl")
    assert [row["project"] for row in cli_json("audit", home / "t")["by_project"]] == [str(home / "repo")]


def test_days_are_local(home):
    evening = datetime(2027, 1, 2, 4, tzinfo=UTC).timestamp()
    write(lambda db: ledger.add_turn(db, Turn(evening, "s", usage=Usage(1), paid_usd=1)))
    cli("report", "--no-open", "--out", home / "r.html", env={"TZ": "PST8"})
    assert "2027-01-01: Paid $1.00" in (home / "r.html").read_text(encoding="utf-8")


def test_the_share_that_is_shown_has_the_sign_of_the_dollars():
    haiku = Turn(1e9, "a", cost_units=1000, baseline_units=9000, paid_usd=0.01, saved_usd=0.01)
    opus = Turn(1e9, "b", cost_units=5000, baseline_units=4000, paid_usd=1.0, saved_usd=-0.03)
    write(lambda db: [ledger.add_turn(db, turn) for turn in (haiku, opus)])
    assert totals()["saved_share"] == pytest.approx(-0.02 / 0.99, abs=1e-4)
    assert "Lost" in (shown := cli("stats", "--scope", "all")) and "$0.02, 2.0%" in shown


@pytest.mark.parametrize(("model", "speed"), [("claude-opus-5-6", "fast"), ("claude-haiku-5-5", "standard")])
def test_the_replay_prices_as_the_bill_does(home, model, speed):
    recorded = Transcript(model=model).turns(40, lines=200)
    for record in recorded.records:
        record["message"].get("usage", {})["speed"] = speed
    result = cli_json("audit", recorded.write(home / "t.jsonl"))
    assert recorded.context > 140_000 and result["replay"]["direct_usd"] == pytest.approx(result["usd"], rel=0.02)


def test_a_change_of_model_is_not_taken_for_a_warm_cache(rig):
    chat = rig.chat(8)
    rig.restart()
    set_config({"pruner.enabled": False})
    chat.model = "claude-sonnet-5-6"
    rig.come_back(chat, after=10)
    assert totals()["saved_share"] == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("model", ["claude-opus-4-6", "claude-opus-5-6"])
@pytest.mark.parametrize("place", ["first prompt", "later prompt", "prompt after a pause", "last prompt", "result"])
def test_a_pdf_that_is_larger_than_it_looks_earns_no_credit(rig, mock, place, model):
    """The API bills 80,000 tokens for a few bytes, and they go only if the PDF itself is pruned."""
    bill = mock.api.bill
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
    was_sent = set()

    def with_a_pdf(raw):
        usage, applied = bill(raw)
        if "JVBERi0=" in str(mock.api.seen):
            conversation = mock.api.seen["system"][1]["text"]
            field = "cache_read" if usage.cache_read and conversation in was_sent else "cache_write_5m"
            was_sent.add(conversation)
            mock.api.bills[-1] = usage._replace(**{field: getattr(usage, field) + 80_000})
        elif b"JVBERi0=" in raw and applied:
            applied[0]["cleared_input_tokens"] += 80_000
        return mock.api.bills[-1], applied

    def paid(session):
        chat = Chat(session, model, seed=len(session))
        chat.say("user", *([pdf] if place == "first prompt" else []), "Read this.")
        rig.work(chat, 3, tool="Bash")
        if place == "later prompt":
            chat.say("assistant", "Done.")
            chat.say("user", pdf, "And this.")
        elif place == "result":
            chat.answer(chat.call("Bash"), [pdf])
        for pause in range(3):
            rig.work(chat, 5, lines=200, tool="Bash")
            rig.sleep(7200)
            chat.say("assistant", "Finished.")
            brings_it = (place, pause) in (("prompt after a pause", 0), ("last prompt", 2))
            chat.say("user", *([pdf] if brings_it else []), "Next, please.")
            rig.send(chat)
        return cli_json("stats", "--session-id", session)

    mock.api.bill = with_a_pdf
    ours = paid("ours")
    set_config({"proxy.relay_only": True})
    rig.sleep(7200)
    real = 1 - ours["paid_usd"] / paid("plain")["paid_usd"]
    assert real > 0.03 and ours["saved_share"] == pytest.approx(real, abs=0.02)


def test_one_short_session_is_no_ground_for_advice(home):
    path = slow_day().write(home / "t.jsonl")
    assert cli_json("audit", path)["advice"] == [] and "too little history" in cli("tune", path, "--apply")


def test_a_recorded_reason_or_an_update_explains_a_miss(home):
    recorded = Transcript().turns(3).turn(cold=True)
    for record in recorded.records[-2:]:
        record["message"]["diagnostics"] = {"cache_miss_reason": {"type": "tools_changed"}}
    recorded.turn(cold=True)
    for number, record in enumerate(recorded.records):
        record["version"] = "2.1.358" if number >= len(recorded.records) - 3 else "2.1.350"
    rebuilds = cli_json("audit", recorded.write(home / "t.jsonl"))["rebuilds"]
    assert [row["cause"] for row in rebuilds] == ["changed tools or system", "Claude Code update"]
