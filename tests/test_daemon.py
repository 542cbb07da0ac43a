import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from cachelane.store import config as configs
from cachelane.store import files, link, paths
from cachelane.store.link import ABSENT, FOREIGN, OURS, Daemon
from tests.helpers import (
    CACHELANE,
    ROOT,
    cli,
    free_port,
    hello,
    post,
    read,
    running,
    set_config,
    totals,
    wait_until,
)
from tests.test_relay import raw, request_bytes

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, SIGTERM gives no warning either


def pid_of(daemon):
    return daemon.ask("status")[1]["pid"]


def hold_a_stream(mock):
    release = threading.Event()

    def held(handler):
        handler.start_stream()
        handler.chunk(b"first")
        release.wait(30)
        handler.chunk(b"last")
        handler.chunk(b"")

    mock.script.append(held)
    return release


def test_a_second_proxy_says_so_and_leaves_the_first_alone(daemon):
    before = pid_of(daemon)
    assert "already running" in cli("proxy", "--port", free_port())
    assert pid_of(daemon) == before


def test_twenty_hooks_at_once_start_one_daemon(config):
    with ThreadPoolExecutor(20) as pool:
        environment = {"ANTHROPIC_BASE_URL": config.base_url}
        outputs = list(
            pool.map(lambda n: cli("hook", "session-start", stdin={"session_id": f"s{n}"}, env=environment), range(20))
        )
    assert outputs == [""] * 20 and Daemon(config).ask()[0] == OURS
    assert Path(paths.own(paths.LOG)).read_text().count("listening") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_its_files_are_private(daemon):
    assert [os.stat(path).st_mode & 0o777 for path in (paths.home(), paths.own(paths.TOKEN))] == [0o700, 0o600]


def test_control_needs_the_token(daemon, config):
    for headers in {}, {"x-cachelane-token": "guess"}:
        assert post(config["proxy.port"], b"{}", headers, "/_cachelane/stop").status == 401
    greeting = post(config["proxy.port"], b'{"challenge": "x"}', path="/_cachelane/hello").body
    assert Path(paths.own(paths.TOKEN)).read_bytes() not in greeting and daemon.ask()[0] == OURS


def test_the_daemon_keeps_no_key_from_the_window_that_started_it(config, home, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    script = f"import json, os; json.dump(dict(os.environ), open({str(home / 'env.json')!r}, 'w'))"
    monkeypatch.setattr(link, "python_command", lambda: [sys.executable, "-c", script])
    Daemon(config).ensure()
    inherited = read(home / "env.json")
    assert inherited["CACHELANE_HOME"] == paths.home()
    assert "made-up" not in inherited.values()


def test_a_stranger_on_the_port_is_named_and_told_nothing(daemon, mock):
    token = Path(paths.own(paths.TOKEN)).read_bytes()
    daemon.ask("stop")
    set_config({"proxy.port": mock.server_port, "proxy.upstream_port": free_port()})
    mock.default = lambda handler: handler.reply(200, b'{"proof": "0", "version": "9", "detached": true}')
    payload, environment = {"session_id": "PRIVATE"}, {"ANTHROPIC_BASE_URL": mock.url}
    blocked = json.loads(cli("hook", "pre-turn", stdin=payload, env=environment))
    assert blocked["decision"] == "block" and "config set proxy.port" in blocked["reason"]
    assert (
        "Another program" in json.loads(cli("hook", "session-start", stdin=payload, env=environment))["systemMessage"]
    )
    assert mock.requests
    assert not [r for r in mock.requests if b"PRIVATE" in r.raw or token in r.raw + bytes(r.headers)]
    daemon.ask("stop")  # the hooks started one on a spare port
    assert "the address is in use" in cli("proxy", status=1)


def test_a_listener_that_never_answers_does_not_hang_a_hook(config):
    with socket.create_server(("127.0.0.1", config["proxy.port"])):
        assert Daemon(config).ask(timeout=0.2)[0] == FOREIGN


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signal that asks a process to end")
def test_a_signal_lets_the_current_reply_finish(daemon, config, mock):
    release, pid = hold_a_stream(mock), pid_of(daemon)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, config["proxy.port"], hello().body())
        wait_until(lambda: mock.requests)
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: daemon.ask()[0] == ABSENT)
        release.set()
        assert reply.result().body == b"firstlast"


def test_it_gives_way_to_a_newer_version_without_cutting_a_reply(daemon, config, mock, monkeypatch):
    release, old = hold_a_stream(mock), pid_of(daemon)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, config["proxy.port"], hello().body())
        wait_until(lambda: mock.requests)
        for version, replaced in ("0.0.1", False), ("999.0.0", True):
            monkeypatch.setattr(link, "VERSION", version)
            assert daemon.ensure()[0] == OURS and (pid_of(daemon) != old) is replaced
        release.set()
        assert reply.result().body == b"firstlast"


def test_killed_mid_stream_the_reply_is_cut_and_the_next_hook_recovers(daemon, config, mock):
    release, pid = hold_a_stream(mock), pid_of(daemon)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(raw, config["proxy.port"], request_bytes(hello()))
        wait_until(lambda: mock.requests)
        os.kill(pid, KILL)
        assert not reply.result().endswith(b"0\r\n\r\n")
    release.set()
    wait_until(lambda: daemon.ask()[0] == ABSENT)
    cli("hook", "pre-turn", stdin={"session_id": "s"})
    assert post(config["proxy.port"], hello().body()).status == 200


def test_killed_mid_write_the_store_stays_whole(daemon):
    def hammer():
        chat = hello()
        with pytest.raises(Exception):  # noqa: B017 - whichever way the connection dies
            while True:
                post(daemon.port, chat.body(), chat.headers())  # a spare one, if the last was not freed in time

    for round_ in range(1, 4):
        pid = pid_of(daemon)
        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(hammer) for _ in range(3)]
            try:
                wait_until(lambda round_=round_: totals()["turns"] > 15 * round_)
            finally:
                os.kill(pid, KILL)  # nothing else ends the workers
        assert all(worker.result() is None for worker in workers)
        wait_until(lambda: daemon.ensure()[0] == OURS)
    with closing(sqlite3.connect(paths.own(paths.DATABASE))) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        assert db.execute("SELECT count(*) FROM turns").fetchone() == (totals()["turns"],)


def test_it_exits_when_no_client_is_left(config):
    script = (
        "from cachelane.proxy import daemon; daemon.GRACE_SECONDS = 1; daemon.run({}, detached=True, on_ready=print)"
    )
    with running([sys.executable, "-uc", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        link = Daemon(config)
        link.ask("session", {"session": "s"})
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2.5)
        link.ask("session_end", {"session": "s"})
        assert process.wait(15) == 0


def test_the_mcp_server_revives_it(daemon):
    old = pid_of(daemon)
    with running([*CACHELANE, "mcp"], stdin=subprocess.PIPE):
        daemon.ask("stop")
        assert wait_until(lambda: daemon.ask("status")[1])["pid"] != old


def test_a_new_port_opens_at_once_and_the_old_one_stays(daemon, config):
    cli("config", "set", "proxy.port", port := free_port())
    assert [post(p, hello().body()).status for p in (port, config["proxy.port"])] == [200, 200]


def test_a_lock_is_held_until_its_process_ends(home):
    holds = "import sys; from cachelane.store import files; print(files.lock(sys.argv[1]), flush=True); input()"
    lock = str(home / "lock")
    with running([sys.executable, "-c", holds, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip().isdigit()
        assert not files.is_free(lock)
    assert files.is_free(lock, wait=15)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file be deleted")
def test_it_is_still_known_after_its_folder_is_deleted(daemon, config, mock):
    shutil.rmtree(paths.home())
    assert Daemon(config).ask()[0] == OURS and configs.load().upstream == mock.url


def test_it_goes_on_relaying_after_its_package_is_removed(config, mock, tmp_path):
    package = tmp_path / "site" / "cachelane"
    for marker in ROOT.glob("*/py.typed"):
        shutil.copytree(marker.parent, package / marker.parent.name)
    (package / "__init__.py").touch()
    with running([*CACHELANE, "proxy"], cwd=package.parent, stdout=subprocess.PIPE) as process:
        assert b"listening" in process.stdout.readline()
        shutil.rmtree(package)
        set_config({"pruner.k": 4})  # makes it look for the model table again
        assert post(config["proxy.port"], hello().body(), hello().headers()).status == 200
        assert wait_until(lambda: totals()["turns"]) == 1 and totals()["fallbacks"] == 0


def test_a_port_that_was_taken_is_claimed_once_it_is_free(config):
    link = Daemon(config)
    with socket.create_server(("127.0.0.1", config["proxy.port"])):
        assert link.ensure("session", {"session": "s"})[0] == OURS
        assert link.ask("status")[1]["port"] != config["proxy.port"]
    wait_until(lambda: link.ask("status")[1]["port"] == config["proxy.port"])
