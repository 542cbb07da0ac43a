import itertools
import json
import os
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.proxy import memory
from cachelane.store import config as configs
from cachelane.store import database, ledger, paths, recall, stats
from cachelane.store.scope import Scope
from tests.helpers import OLDER, clearing, cli, cli_json, set_config, totals, write

DAY = 86400


@pytest.fixture
def path(config):
    set_config({"keepalive.policy": "off"})
    return Path(paths.own(paths.DATABASE))


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def set_aside(path):
    return list(path.parent.glob(f"{path.name}{database.SET_ASIDE}*"))


def recover(rig):
    rig.loop.run_until_complete(rig.service.tidy())


def test_a_locked_database_delays_the_record_and_the_prune_but_no_request(path, rig):
    chat = rig.chat(8)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert not clearing(rig.come_back(chat).json)  # a decision that cannot be stored is not made
        rig.work(chat, 2)
    recover(rig)
    rig.restart()
    assert totals()["turns"] == 12 and not clearing(rig.work(chat, 1).json)


def test_frozen_decisions_hold_after_a_restart_with_the_database_locked(path, rig):
    chat = rig.chat(8, model=OLDER)
    cold = rig.come_back(chat)
    rig.restart()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert rig.work(chat, 1).usage.cache_read == cold.usage.prompt


@pytest.mark.parametrize("setting", ["query_only=1", "max_page_count=1"])
def test_a_read_only_database_or_a_full_disk_fails_no_request(path, rig, monkeypatch, setting):
    chat, connect = rig.chat(), database._connect
    with monkeypatch.context() as patch:
        patch.setattr(
            database, "_connect", lambda *arguments: connect(*arguments).execute(f"PRAGMA {setting}").connection
        )
        rig.restart()
        rig.work(chat, 12)
        assert rig.service.storage.problem
    recover(rig)
    assert totals()["turns"] == 13 and not set_aside(path)


@pytest.mark.parametrize("keep", [0, 4096])
def test_a_damaged_database_is_set_aside_never_deleted(path, rig, keep):
    chat = rig.chat(2)
    rig._stop()
    damaged = path.read_bytes()[:keep] + b"\xa5" * (path.stat().st_size - keep)
    path.write_bytes(damaged)
    assert "set aside" in cli("stats", status=1)
    rig.__enter__()
    rig.work(chat, 2)
    assert totals()["turns"] == 2 and damaged in [file.read_bytes() for file in set_aside(path)]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file be deleted")
def test_a_database_deleted_while_open_is_made_again_and_decisions_outlast_it(path, rig):
    chat = rig.chat(8)
    cold = rig.come_back(chat)
    path.unlink()
    warm = rig.work(chat, 1)
    assert warm.usage.cache_read == cold.usage.prompt and totals()["turns"] == 1


def test_a_newer_releases_database_is_left_alone(path, rig):
    chat = rig.chat()
    run_sql(path, "PRAGMA user_version = 99")
    rig.work(chat, 2)
    assert "newer CacheLane" in cli("stats", status=1) and not set_aside(path)
    run_sql(path, f"PRAGMA user_version = {len(database.MIGRATIONS)}")
    assert totals()["turns"] == 1


def test_a_later_migration_keeps_what_was_stored(path, rig, monkeypatch):
    chat = rig.chat(2)
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, "ALTER TABLE turns ADD COLUMN later"])
    rig.restart()
    rig.work(chat, 1)
    assert totals()["turns"] == 4 and database.read(lambda db: db.execute("SELECT later FROM turns").fetchall())


def test_the_older_tools_config_loads_and_its_database_is_never_overwritten(path, rig):
    older = configs.load().stored | {
        "version": 1,
        "logging": {"level": "info"},
        "pruner": {"k": 5, "mode": "conservative"},
    }
    Path(paths.own(paths.CONFIG)).write_text(json.dumps(older))
    run_sql(path, "CREATE TABLE turns (id, blob); INSERT INTO turns VALUES (1, 'theirs')")
    theirs = path.read_bytes()
    cli("config", "set", "pruner.enabled", "true")
    assert configs.load()["pruner.k"] == 5 and configs.load().stored["logging"] == {"level": "info"}
    assert cli_json("stats")["turns"] == 0 and path.read_bytes() == theirs
    rig.chat()
    rig.restart()  # which closes the database, as a daemon does for a purge
    [aside] = set_aside(path)
    assert totals()["turns"] == 1 and aside.name in cli("uninstall", "--purge")
    assert os.listdir(paths.home()) == [aside.name] and aside.read_bytes() == theirs


def test_a_purge_leaves_the_older_tools_database_in_place(path):
    run_sql(path, "CREATE TABLE turns (id)")
    assert "older tool" in cli("uninstall", "--purge") and os.listdir(paths.home()) == [path.name]


def add_turns(times):
    writer = database.Writer()
    turns = [Turn(at, "s", model="m\ud800", usage=Usage(input=10), cost_units=10, baseline_units=20) for at in times]
    writer.write(lambda db: [ledger.add_turn(db, turn) for turn in turns])
    return writer


def test_since_is_exact_across_whole_and_partial_days():
    times = [1_800_000_000 + hour * 3600 for hour in range(100)]
    add_turns(times).close()
    for since in 0, times[7] + 1, times[40], times[40] // DAY * DAY, times[-1] + 1:
        counted = database.read(lambda db, since=since: stats.summary(db, Scope(since=since)))["turns"]
        assert counted == sum(at >= since for at in times)


def test_retention_drops_rows_and_keeps_the_totals(monkeypatch):
    now = time.time()
    writer, before = add_turns([now - 100 * DAY, *[now] * 9]), totals()
    for key, age in (1, 36), (2, 38), (3, 400):
        writer.write(lambda db, key=key: recall.change_frozen(db, key, [], [("shrink", "t", "", [])]))
        writer.write(lambda db, key=key, age=age: recall.save_state(db, key, 0, "{}", now - age * DAY))
    monkeypatch.setattr(ledger, "MOST_TURNS", 5)
    for transcript_days, conversations in (365, [1, 2]), (30, [1]):
        writer.write(lambda db, days=transcript_days: ledger.trim(db, now, days))
        assert [
            row[0] for row in writer.write(lambda db: db.execute("SELECT conversation FROM frozen").fetchall())
        ] == conversations
    assert writer.write(lambda db: db.execute("SELECT count(*) FROM turns").fetchone()[0]) == 5 and totals() == before
    writer.close()


def test_memory_is_capped_and_an_evicted_conversation_comes_back_unchanged(path, rig, monkeypatch):
    chat = rig.chat(8, model=OLDER)
    cold = rig.come_back(chat)
    monkeypatch.setattr(memory, "MOST_BODY_BYTES", 100_000)
    for number in range(6):
        rig.chat(1, session=f"other{number}", model="claude-sonnet-5-6")
    held = rig.service.traffic.memory.lanes
    assert sum(lane.body_bytes for lane in held.values()) <= 100_000 and ("demo", "") not in held
    assert rig.work(chat, 1).usage.cache_read == cold.usage.prompt


@pytest.mark.parametrize("sources", list(itertools.permutations(["proxy", "plugin", "transcript"])))
def test_a_reply_counts_once_in_whatever_order_its_witnesses_come(sources):
    for source in sources:
        turn = Turn(1e9, "s", source=source, message_id=None if source == "plugin" else "m", usage=Usage(5), paid_usd=1)
        write(lambda db, turn=turn: ledger.add_turn(db, turn))
    assert (totals()["turns"], totals()["paid_usd"], totals()["proxied_requests"]) == (1, 1, 1)
