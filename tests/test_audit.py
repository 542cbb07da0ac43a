import codecs
import lzma
from pathlib import Path

import pytest

from cachelane.history import workers
from cachelane.store import paths
from tests.helpers import cli, cli_json, own_files_content, write_settings
from tests.transcripts import START, Transcript


def audit(*arguments):
    return cli_json("audit", *arguments)


def slow_day(session="s1", **options):
    recorded = Transcript(session, **options)
    for _ in range(6):
        recorded.turn(pause=700).turns(6, lines=200)
    return recorded


def test_each_reply_counts_once_from_its_last_snapshot_across_files():
    folder, first = Path(paths.claude("projects", "-work-app")), Transcript().turns(3)
    first.write(folder / "s1.jsonl")
    (folder / "cut.jsonl").write_bytes(b"".join(first.bytes().splitlines(keepends=True)[:-1]))
    first.turn().write(folder / "fork.jsonl")
    agent = Transcript(agent="a", ttl="1h", model="claude-haiku-4-5", project="/work/b").turns(2)
    agent.write(folder / "s1" / "subagents" / "agent-a.jsonl")
    result = audit()
    assert result["requests"] == 6
    assert result["tokens"] | {"cache_read": 0} == {
        "input": 12,
        "cache_read": 0,
        "cache_write_5m": first.context,
        "cache_write_1h": agent.context,
        "output": 240,
    }
    for split in "by_model", "by_project", "by_day":
        assert sum(row["usd"] for row in result[split]) == pytest.approx(result["usd"], abs=1e-5)
    assert audit(folder / "s1.jsonl")["requests"] == 5 and audit("--since", "1d")["requests"] == 0
    assert b"buffer" not in own_files_content()


def test_a_file_as_people_save_it_gives_the_same_result(home):
    data = slow_day().bytes()
    forms = {
        "a.jsonl": data,
        "b é.jsonl": codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n").rstrip(),
        "c.jsonl.xz": lzma.compress(data),
    }
    for name, content in forms.items():
        (home / name).write_bytes(content)
    plain, *others = (audit(home / name) for name in forms)
    assert others == [plain] * 2 and plain["skipped"] == {"torn_lines": 0, "unknown_records": 0}


def test_torn_lines_and_unknown_records_are_skipped_and_counted(home):
    junk = b'{"type": "from-the-future", "id": "msg_9", "input_tokens": 5}\n'
    junk += b'[1]\n{"type": "assistant", "message": 3}\n\xff\n{"type": "us'
    (path := home / "t.jsonl").write_bytes(Transcript().turns(2).bytes() + junk)
    assert (audit(path)["requests"], audit(path)["skipped"]) == (2, {"torn_lines": 4, "unknown_records": 1})
    assert "Skipped 4 torn" in cli("audit", path, "--json")
    path.write_text("Dear diary\n")
    assert "not a Claude Code transcript" in cli("audit", path, status=1)
    assert "no such file" in cli("audit", home / "absent", status=1)
    assert "No replies were found" in cli("audit")


def test_a_second_run_reads_only_what_changed(home):
    folder = home / "t"
    slow_day("a").write(folder / "a.jsonl")
    growing = slow_day("b")
    growing.write(folder / "b.jsonl")
    first, second = audit(folder), audit(folder)
    assert (first.pop("files_read"), second.pop("files_read")) == (2, 0) and first == second
    growing.turn().write(folder / "b.jsonl")
    assert (third := audit(folder))["files_read"] == 1 and third["requests"] == first["requests"] + 1
    for index in Path(paths.cache_folder()).glob("audit-*.db"):
        index.write_bytes(b"damaged" * 999)
    assert audit(folder) == third | {"files_read": 2}


def test_each_rebuild_has_its_cause_and_price(home):
    recorded = Transcript().turns(3)
    before = recorded.context
    recorded.turn(pause=400)
    recorded.model = "claude-sonnet-5-6"
    recorded.turn(cold=True).turn(cold=True)
    recorded.add("api-request", shapeHash="new tools")
    recorded.turn(cold=True)
    recorded.context //= 2
    recorded.turn(cold=True)
    recorded.add("system", subtype="compact_boundary")
    rebuilds = audit(recorded.turn(cold=True).write(home / "t.jsonl"))["rebuilds"]
    assert [row["cause"] for row in rebuilds] == [
        "idle expiry",
        "model switch",
        "unknown",
        "changed tools or system",
        "edited history",
        "compaction",
    ]
    assert rebuilds[0]["usd"] == pytest.approx(before * (5 - 0.2) / 1e6, abs=1e-6)


def test_the_verdict_is_plain_about_what_is_best(home):
    slow, quick = slow_day().write(home / "slow.jsonl"), Transcript().turns(8, lines=3).write(home / "quick.jsonl")
    result = audit(slow)
    assert result["replay"]["cachelane_saves_usd"] > result["replay"]["one_hour_saves_usd"] > 0
    cli("config", "set", "tools.defer", "false")
    assert "Change nothing" in cli("audit", quick) and audit(quick, "--no-replay")["replay"] is None
    chatty = Transcript().turns(12, pause=3000, output="Yes.").write(home / "chatty.jsonl")
    assert "1-hour setting is the better advice" in cli("audit", chatty)


def test_compare_sets_the_policies_side_by_side(home):
    recorded = slow_day(start=START)
    path = recorded.write(home / "t.jsonl")
    policies = cli_json("benchmark", "compare", path)["policies"]
    bills = {name: policy["input_usd"] for name, policy in policies.items()}
    recorded_bill = audit(path)
    assert bills["direct"] == pytest.approx(
        recorded_bill["usd"] - recorded_bill["usd_by_token_class"]["output"], rel=0.03
    )
    assert bills["clairvoyant"] < bills["cachelane"] < bills["one_hour"] < bills["direct"]
    assert "Prune every turn" in cli("benchmark", "compare", path, "--login", "subscription")
    assert "no price" in cli("benchmark", "compare", path, "--model", "x", status=1)


@pytest.mark.parametrize(("credential", "login"), [("login", "subscription"), ("key", "key"), ("token", "key")])
def test_the_login_is_read_from_the_transcript(home, credential, login):
    write_settings({"promptCacheTtl": "1h"})
    recorded = Transcript(ttl="1h")
    recorded.add("api-request-route", credential=credential)
    path = recorded.turns(30).turn(pause=4000).write(home / "t.jsonl")
    replays = {name: audit(path, "--login", name)["replay"] for name in ("key", "subscription")}
    assert audit(path)["replay"] == replays[login] and replays["key"] != replays["subscription"]


def test_a_session_that_went_through_the_proxy_is_not_replayed(rig, home):
    rig.chat(session="s1")
    result = audit(slow_day().write(home / "t.jsonl"))
    assert result["replay"] is None and result["already_proxied_requests"] == result["requests"]


def test_the_bound_holds_across_a_rewind(home):
    recorded = Transcript().turns(10)
    recorded.context -= 9000
    policies = cli_json("benchmark", "compare", recorded.turns(3).write(home / "t.jsonl"))["policies"]
    assert policies["clairvoyant"]["saved_pct"] > 0 and policies["cachelane"]["worst_session"] <= 1.10


def test_work_that_is_shared_out_comes_back_whole_and_an_error_is_raised(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    assert list(workers.each(abs, range(-100, 0), share=True)) == list(range(100, 0, -1))
    with pytest.raises(ValueError, match="'x'"):
        list(workers.each(int, ["x", "1", "2"], share=True))
