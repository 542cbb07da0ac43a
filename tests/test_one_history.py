"""Every view reads one ledger, which takes in the transcripts and outlives them."""

import csv
import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachelane.core.usage import read_billed
from cachelane.formats.transcript import Reader
from cachelane.history import backlog, intake, titles
from cachelane.store import breakdown, database, paths, stats, transcripts
from cachelane.store.scope import Scope
from tests.helpers import (
    CACHELANE,
    cli,
    cli_json,
    free_port,
    own_files_content,
    set_config,
    totals,
    write,
    write_settings,
)
from tests.plugin_client import Client
from tests.test_upgrade import SECOND, restore
from tests.transcripts import START, Transcript

DAY = 86400
KINDS = "day", "week", "month", "block", "session", "project", "model", "agent"


def place(session, *rest):
    return Path(paths.claude("projects", "p", *([session, "subagents", *rest] if rest else [f"{session}.jsonl"])))


def work(session, prompt="Please begin.", start=START, turns=4, **options):
    recorded = Transcript(session, start=start, **options).turn(output=prompt).turns(turns)
    recorded.turn(pause=900).write(place(session))
    return recorded


def some_history():
    work("session-0001", "Fix the SECRET-TITLE checkout", start=START - 200 * DAY, project="/work/shop")
    work("session-0002", start=START - 2 * DAY, project="/work/api", model="claude-sonnet-5-6")
    Transcript("session-0002", agent="a").turns(2).write(place("session-0002", "agent-a.jsonl"))
    place("session-0002", "agent-a.meta.json").write_text('{"agentType": "Explore"}')


def every_total(home):
    cli("export", "--name", "a", "--out", home / "a.csv")
    found = {kind: sum(row["paid_usd"] for row in cli_json("stats", "--by", kind)["rows"]) for kind in KINDS}
    found["stats"] = cli_json("stats", "--scope", "all")["paid_usd"]
    found["sessions"] = sum(session["paid_usd"] for session in cli_json("sessions"))
    found["audit"] = cli_json("audit", "--no-replay")["usd"]
    found["rollup"] = cli_json("rollup", home / "a.csv")["paid_usd"]
    assert f"${found['stats']:.2f}" in cli("report", "--no-open")
    assert found == pytest.approx(dict.fromkeys(found, found["stats"]), abs=1e-4)
    return found["stats"]


def test_every_view_agrees_on_transcripts_alone_after_more_work_and_after_their_deletion(home, rig):
    some_history()
    alone = every_total(home)
    assert alone == pytest.approx(cli_json("audit", paths.claude("projects"), "--no-replay")["usd"]) and alone > 0
    assert totals()["saved_usd"] == 0
    cli("install")
    client = Client(rig)
    recorded = work(client.session, start=time.time() - 1000)
    for record in recorded.records[2::3]:
        client.tell("reply", role="main", usage=record["message"]["usage"])
    cli("hook", "post-turn", stdin={"session_id": client.session, "transcript_path": str(place(client.session))})
    both = every_total(home)
    assert both == pytest.approx(cli_json("audit", paths.claude("projects"), "--no-replay")["usd"])
    assert totals()["plugin_requests"] == 6
    shutil.rmtree(paths.claude("projects"))
    assert every_total(home) == both > alone
    assert b"SECRET-TITLE" not in own_files_content() + (home / "a.csv").read_bytes()


def test_the_install_takes_in_the_history_and_says_three_lines():
    set_config({"proxy.port": free_port()})
    some_history()
    assert len(cli("install").splitlines()) == 3 and totals()["turns"] == 14


@pytest.mark.parametrize("shared_id", ["chatcmpl-1", "msg_01XFDUDYJgAACzvnptvVoYEL"])
@pytest.mark.parametrize("finished", [True, False], ids=["prompts", "tool steps"])
def test_replies_to_which_a_gateway_gave_one_id_count_apart(shared_id, finished):
    for session, lines in ("a", 100), ("b", 100 if len(shared_id) < 20 else 120):
        recorded = Transcript(session).turns(3, finished=finished, lines=lines, cold=True)
        for number, record in enumerate(recorded.records):
            record["uuid"] = f"{session}{number}"
            if record["type"] == "assistant":
                record["message"] |= {"id": shared_id, "stop_reason": "end_turn"}
                record["message"]["usage"]["input_tokens"] = lines
        recorded.write(place(session))
        recorded.write(place(f"copy-of-{session}"))
    assert cli_json("audit")["requests"] == 6
    os.utime(place("a"))
    assert cli_json("stats", "--scope", "all")["turns"] == 6


def test_a_gateways_replies_that_differ_in_nothing_but_their_rows_count_apart():
    for session in "ab":
        recorded = Transcript(session)
        for number in range(3):
            recorded.add("user", message={"role": "user", "content": "Again"})
            reply = {"id": "1", "model": "claude-opus-5-6", "content": "Yes", "usage": {"input_tokens": 9}}
            recorded.add("assistant", message=reply, uuid=f"{session}{number}")
        recorded.write(place(session))
    assert cli_json("stats", "--scope", "all")["turns"] == 6


@settings(max_examples=25)
@given(st.lists(st.floats(0, 1), max_size=6), st.booleans())
def test_a_transcript_that_is_caught_up_with_at_any_byte_gives_the_same_ledger(cuts, is_rewritten):
    data = Transcript().turns(3, lines=5).turn(pause=900, lines=5).turns(2, lines=5).bytes()
    found = []
    for stops in [1], [*sorted(cuts), 1]:
        shutil.rmtree(paths.home(), ignore_errors=True)
        place("s1").parent.mkdir(parents=True, exist_ok=True)
        for stop in stops:
            dropped = b'{"type": "taken-out"}\n' if is_rewritten and stop < 1 else b""
            place("s1").write_bytes(dropped + data[: int(stop * len(data))])
            intake.catch_up([])
        causes = database.read(lambda db: [row[0] for row in db.execute("SELECT cause FROM turns ORDER BY at")])
        found.append((totals(), causes))
    assert found[0] == found[1] and found[0][1].count("idle expiry") == 1


def test_a_reply_stays_with_its_own_session_and_not_a_fork_of_it():
    recorded = work("the-first-parent")
    os.utime(place("the-first-parent"), (START, START))
    recorded.turn()
    place("fork").write_bytes(recorded.bytes().replace(b'"the-first-parent"', b'"fork"'))
    rows = cli_json("stats", "--by", "session")["rows"]
    assert {row["session"]: row["requests"] for row in rows} == {"the-first-parent": 6, "fork": 1}


def test_an_intake_that_is_stopped_goes_on_from_there(monkeypatch):
    for number in range(6):
        work(f"s{number}")
    monkeypatch.setattr(intake, "BATCH_REPLIES", 4)
    monkeypatch.setattr(intake, "JOB_BYTES", 1)
    found = transcripts.stamped([])
    told = []

    def stop_at_the_third(size):
        told.append(size)
        if len(told) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        intake.take_in(database.read(lambda db: backlog.of(db, found)), stop_at_the_third)
    assert 0 < totals()["turns"] < 36 and len(database.read(lambda db: backlog.of(db, found))) < 6
    assert cli_json("stats", "--scope", "all")["turns"] == 36


def test_a_huge_transcript_is_taken_in_by_batches(monkeypatch):
    work("s1", turns=20)
    monkeypatch.setattr(intake, "HUGE_BYTES", 1)
    monkeypatch.setattr(intake, "BATCH_REPLIES", 2)
    intake.catch_up([])
    assert totals()["turns"] == 22 and not database.read(lambda db: backlog.of(db, transcripts.stamped([])))


def test_two_views_at_once_count_nothing_twice():
    for number in range(20):
        work(f"s{number}")
    command = [*CACHELANE, "stats", "--scope", "all", "--json"]
    views = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert [json.loads(view.communicate(timeout=120)[0])["turns"] for view in views] == [120] * 3


def test_a_model_that_gets_a_price_is_priced_from_then_on_and_back():
    work("s1", model="team-deployment")
    assert cli_json("stats", "--scope", "all")["paid_usd"] is None
    prices = "{input: 1, output: 5, write_5m: 1.25, write_1h: 2, read: 0.1}"
    Path(paths.own(paths.MODELS)).write_text(f"team-deployment: {{prices: {prices}}}")
    found = cli_json("stats", "--scope", "all")
    assert found["paid_usd"] > 0 and (found["turns"], found["unpriced_requests"]) == (6, 0)


def test_the_rows_of_any_span_add_up_to_its_total():
    chance = random.Random(1)
    for number in range(5):
        recorded = Transcript(f"s{number}", start=START - 40 * DAY)
        for _ in range(30):
            recorded.turn(pause=chance.choice([5, 700, 20_000, 3 * DAY]), lines=2)
        recorded.write(place(f"s{number}"))
    intake.catch_up([])
    times = database.read(lambda db: [row[0] for row in db.execute("SELECT at FROM turns")])
    for _ in range(30):
        since = chance.choice(times) + chance.choice([0, 1, -300])
        scope = Scope(since=since, until=since + chance.choice([1, 600, 4000, DAY, 9 * DAY]))
        expected = sum(scope.since <= at < scope.until for at in times)
        with closing(sqlite3.connect(paths.own(paths.DATABASE))) as db:
            assert stats.summary(db, scope)["turns"] == expected
            assert {sum(row["requests"] for row in breakdown.rows(db, scope, kind)) for kind in KINDS} == {expected}


def test_weeks_begin_on_monday_blocks_on_the_hour_and_until_takes_in_its_day():
    for number, when in enumerate(["2026-03-01 10:40", "2026-03-01 14:30", "2026-03-01 15:05", "2026-03-02 09:00"]):
        Transcript(f"s{number}", start=datetime.fromisoformat(when).timestamp()).turn().write(place(f"s{number}"))

    def counts(kind, *options):
        return {row[kind]: row["requests"] for row in cli_json("stats", "--by", kind, *options)["rows"]}

    assert counts("week") == {"2026-02-23": 3, "2026-03-02": 1}
    assert list(counts("block").values()) == [2, 1, 1] and counts("month") == {"2026-03": 4}
    assert counts("day", "--until", "2026-03-01") == {"2026-03-01": 3}
    assert "later than" in cli("stats", "--since", "2026-03-02", "--until", "2026-02-01", status=1)


def test_a_project_is_taken_by_its_name_or_its_path():
    some_history()
    assert cli_json("stats", "--project", "shop") == cli_json("stats", "--project", "/work/shop")
    assert [row["agent"] for row in cli_json("stats", "--project", "api", "--by", "agent")["rows"]] == [
        "main",
        "Explore",
    ]
    assert "no project matches" in cli("stats", "--project", "absent", status=1)
    work("session-0003", project="/other/shop")
    assert "/other/shop" in cli("sessions", "--project", "shop", status=1)


def test_any_id_that_is_printed_opens_its_session(home):
    some_history()
    elsewhere = Transcript("session-9999-elsewhere").turns(3).write(home / "theirs.jsonl")
    views = ["sessions"], ["stats", "--by", "session"], ["audit", "--no-replay"], ["audit", elsewhere]
    printed = {word for view in views for word in re.findall(r"^session-\S*", cli(*view), re.MULTILINE)}
    assert len(printed) == 3
    for short in printed:
        assert "Costliest turns" in cli("stats", short) and "Turn 1 of" in cli("explain", short, "--turn", "1")
    assert cli_json("stats", "--scope", "all")["turns"] == 14
    opened = cli_json("sessions", "session-0001")
    assert opened == cli_json("stats", "--session-id", "session-0001") and len(opened["requests"]) == 6
    [pause] = opened["pauses"]
    assert (pause["turn"], pause["seconds"]) == (6, 900) and pause["rebuild_usd"] > 0
    assert opened["costliest_turns"][0]["title"] == opened["title"] == "Fix the SECRET-TITLE checkout"


def test_a_title_is_the_users_own_then_the_clients_then_the_first_prompt():
    recorded = Transcript()
    for text in "<command-name>/clear</command-name>", "<local-command-stdout></local-command-stdout>":
        recorded.add("user", message={"role": "user", "content": text})
    recorded.turn(output="First\n\x1b[2J prompt " + "long " * 40, finished=True).turn(output="Second")
    path = str(recorded.write(place("s1")))
    assert titles.of_session(path).startswith("First") and len(titles.of_session(path)) <= titles.LONGEST
    assert "First \\x1b[2J" in cli("sessions") and titles.of_turns(path, [0, recorded.at]) == ["", "Second"]
    for kind, field in ("ai-title", "aiTitle"), ("custom-title", "customTitle"):
        recorded.records.insert(0, {"type": kind, field: f"By {kind}"})
        assert titles.of_session(str(recorded.write(place("s1")))) == f"By {kind}"


def test_what_a_subscription_covered_is_never_summed_as_paid(home):
    work("by-key")
    recorded = Transcript("by-plan", ttl="1h")
    recorded.add("api-request-route", credential="login")
    recorded.turns(3).write(place("by-plan"))
    paid, covered = (cli_json("stats", session)["paid_usd"] for session in ("by-key", "by-plan"))
    assert cli_json("stats", "--scope", "all")["api_equivalent_usd"] == covered
    cli("export", "--name", "a", "--out", home / "a.csv")
    with open(home / "a.csv", encoding="utf-8-sig") as file:
        assert {row["session"]: row["api_equivalent"] for row in csv.DictReader(file)} == {
            "by-key": "0",
            "by-plan": "1",
        }
    found = cli_json("rollup", home / "a.csv")
    assert (found["paid_usd"], found["api_equivalent_usd"]) == pytest.approx((paid, covered), abs=1e-5)
    for view in ["stats", "--scope", "all"], ["rollup", home / "a.csv"], ["audit"]:
        assert re.search(rf"Paid +\${paid:.2f}\n", cli(*view))
    assert "Of this quota" in cli("stats", "--by", "model")


def test_an_older_transcript_is_taken_for_a_subscriptions_only_on_a_machine_that_has_one():
    work("first", ttl="1h")
    assert not cli_json("stats", "first")["api_equivalent"]
    write_settings({"oauthAccount": {"accountUuid": "made-up"}}, Path(paths.claude_state()))
    work("second", ttl="1h")
    assert cli_json("stats", "second")["api_equivalent"]


def test_what_an_earlier_release_recorded_or_trimmed_is_not_counted_again(home):
    restore(SECOND, home)
    recorded = Transcript("gateway").turn()
    for record in recorded.records[1:]:
        record["message"]["id"] = "one"
    recorded.write(place("gateway"))
    work("old", start=START - 300 * DAY)
    before = cli_json("stats", "--scope", "all")

    def as_database_2_had_it(db):
        db.execute("UPDATE turns SET message_id = ? WHERE session = 'gateway'", (f"one  {recorded.context + 2}",))
        db.execute("DELETE FROM turns WHERE session = 'old'")
        db.execute("INSERT INTO learned VALUES ('trimmed_until', ?)", (str(time.time() - 90 * DAY),))
        db.execute("DELETE FROM transcripts")

    write(as_database_2_had_it)
    assert cli_json("stats", "--scope", "all") == before
    audit = cli_json("audit", "--no-replay", "--since", "400d")
    assert sum(audit["usd_by_token_class"].values()) == pytest.approx(audit["usd"], abs=1e-4)


def test_the_first_screen_names_one_next_step_and_the_help_puts_everyday_commands_first(config):
    work("s1", start=time.time() - DAY)
    first = cli()
    assert f"${totals()['paid_usd']:.2f} paid" in first and "`cachelane install`" in first
    cli("install")
    assert "work as usual" in cli() and "the plugin" in cli()
    everyday, _, rest = cli("--help").partition("More commands")
    assert re.findall(r"^  (\w+)", everyday, re.MULTILINE) == ["install", "stats", "limits", "tune", "report", "doctor"]
    assert "rollup" in rest


def test_the_report_leads_with_a_finding_and_has_every_day(home):
    some_history()
    cli("report", "--no-open", "--out", home / "r.html")
    page = (home / "r.html").read_text(encoding="utf-8")
    assert re.search(r"<h2>(.*?)</h2>", page)[1].endswith("writing the cache again after a pause.")
    assert len(re.findall(r'aria-label="\d{4}-\d\d-\d\d: ', page)) in (201, 202) and "SECRET-TITLE" not in page


COUNTS = st.one_of(st.integers(0, 10**6), st.sampled_from([0, -1, 10**11]))
TIERS = st.dictionaries(st.sampled_from(["ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens"]), COUNTS, min_size=1)
ATTEMPTS = st.fixed_dictionaries({"type": st.sampled_from(["message", "compaction"]), "input_tokens": COUNTS})


@given(
    st.fixed_dictionaries(
        {"cache_creation": TIERS},
        optional={
            **dict.fromkeys(("input_tokens", "output_tokens"), COUNTS),
            **dict.fromkeys(("cache_read_input_tokens", "cache_creation_input_tokens"), COUNTS),
            "speed": st.sampled_from(["fast", "standard", None]),
            "inference_geo": st.sampled_from(["us", ""]),
            "server_tool_use": st.fixed_dictionaries({"web_search_requests": COUNTS}),
            "iterations": st.lists(ATTEMPTS, max_size=2),
        },
    )
)
def test_a_transcripts_usage_is_billed_as_the_proxy_would_bill_it(usage):
    recorded = Transcript()
    recorded.add("assistant", message={"id": "1", "model": "m", "content": [], "usage": usage})
    [step] = Reader().steps([recorded.bytes()])
    assert step.billed == read_billed(usage)
