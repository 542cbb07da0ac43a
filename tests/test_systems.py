"""What differs on Windows, on macOS and with an old SQLite."""

import contextlib
import getpass
import json
import os
import plistlib
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cachelane.hooks.window import Window
from cachelane.installer import doctor
from cachelane.installer.launch import Launch
from cachelane.store import client_settings, files, keychain, paths, policy
from cachelane.store.link import Daemon
from tests import old_sqlite
from tests.helpers import cli, cli_json, hello, post, set_config, totals, write, write_settings
from tests.transcripts import Transcript

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="tests what only Windows has")
not_windows = pytest.mark.skipif(sys.platform == "win32", reason="tests what only macOS and Linux have")
URL = client_settings.BASE_URL
GATEWAY = "https://gateway.example"


def end_of_a_turn(home, turns):
    return {"session_id": "s1", "transcript_path": str(Transcript().turns(turns).write(home / "s1.jsonl"))}


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("micromamba"), reason="needs Linux and micromamba, for an old SQLite"
)
def test_the_oldest_sqlite_records_turns_and_limits(config, home, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", old_sqlite.preload())
    loaded = subprocess.check_output([sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"], text=True)
    assert loaded.strip() == old_sqlite.VERSION
    cli("install")
    cli("hook", "session-start", stdin={"session_id": "s1"})
    cli("hook", "post-turn", stdin=end_of_a_turn(home, 2))
    post(config["proxy.port"], hello().body(), hello().headers())
    five_hours = {"used_percentage": 42, "resets_at": time.time() + 3600}
    cli("statusline", stdin={"session_id": "s1", "rate_limits": {"five_hour": five_hours}})
    assert Daemon(config).ask("status")[1]["database_problem"] == ""
    assert cli_json("stats", "--scope", "all")["turns"] == 3
    assert cli_json("limits")["five_hour"]["used_percent"] == 42


def test_doctor_names_a_sqlite_that_is_too_old(config, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    status, detail, fix = doctor._database(config)
    assert status == doctor.FAIL
    assert "SQLite 3.31.1" in detail
    assert "3.34" in fix


def test_a_pipe_gets_utf_8_whatever_the_code_page():
    legacy = {"PYTHONIOENCODING": "cp1252"}
    cli("pin", "果园/é.md")
    assert cli("pin", "--list", env=legacy) == "果园/é.md\n"
    assert "果园" in cli("audit", "果园", env=legacy, status=1)


def test_the_daemon_gets_a_hidden_console_on_windows(config, monkeypatch):
    no_window, detached = 0x0800_0000, 0x8
    started = {}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(subprocess, "CREATE_NO_WINDOW", no_window, raising=False)
        patch.setattr(subprocess, "DETACHED_PROCESS", detached, raising=False)
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
        patch.setattr(subprocess, "Popen", lambda command, **options: started.update(options))
        Daemon(config)._spawn()
    assert started["creationflags"] & (no_window | detached) == no_window


def test_a_file_is_replaced_though_another_process_is_reading_it(home):
    path = home / "settings.json"
    path.write_bytes(b"old")
    reads = "import sys, time; file = open(sys.argv[1]); print(flush=True); time.sleep(0.2)"
    with subprocess.Popen([sys.executable, "-c", reads, path], stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline()
        files.write_atomic(str(path), b"new")
    assert path.read_bytes() == b"new"


def test_the_session_is_followed_past_a_clear_though_a_launcher_is_our_parent(monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "first")
    write_settings({"sessionId": "another-window"}, paths.claude("sessions", "0.json"))
    note = write_settings({"sessionId": "first"}, paths.claude("sessions", f"{os.getppid() + 1}.json"))
    window = Window()
    assert window.current_session() == "first"
    write_settings({"sessionId": "after-clear"}, note)
    assert window.current_session() == "after-clear"


@not_windows
def test_a_hook_neither_forks_nor_waits_for_the_database(config, home):
    set_config({"features.auto_proxy": False})
    write(lambda db: None)
    without_fork = "import os; del os.fork; from cachelane.hooks import run; run.main(['post-turn'])"
    payload = json.dumps(end_of_a_turn(home, 2) | {"last_assistant_message": "longer than a pipe " * 99_999})
    with contextlib.closing(sqlite3.connect(paths.own(paths.DATABASE))) as db:
        db.execute("BEGIN IMMEDIATE")
        subprocess.run([sys.executable, "-c", without_fork], input=payload.encode(), capture_output=True, check=True)
        assert totals()["turns"] == 0
    assert files.is_free(paths.own(paths.RECORDER_LOCK), wait=30)
    assert totals()["turns"] == 2


@pytest.fixture
def managed(home, monkeypatch):
    """Moves each place of an organisation's settings into the scratch home."""
    monkeypatch.setattr(policy, "FOLDER", str(home / "managed"))
    monkeypatch.setattr(policy, "PROFILES", str(home / "profiles"))
    monkeypatch.setattr(policy, "REGISTRY_KEY", rf"SOFTWARE\CacheLane test {os.getpid()}")
    return home / "managed" / "managed-settings.json"


def write_profile(content, *folders):
    path = Path(policy.PROFILES, *folders, "com.anthropic.claudecode.plist")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else plistlib.dumps(content, fmt=plistlib.FMT_BINARY))
    return path


def settings_in_force():
    return client_settings.merged(client_settings.scopes(os.getcwd()))


@not_windows
def test_a_base_url_in_a_device_profile_is_not_taken_for_ours_to_change(managed, config):
    profile = write_profile({"env": {URL: GATEWAY}})
    assert str(profile) in Launch(["claude"], config, None).bypass


@not_windows
def test_a_users_profile_hides_the_devices(managed):
    write_profile({"model": "device", "env": {URL: GATEWAY}})
    write_profile({"model": "user"}, getpass.getuser())
    assert settings_in_force()["model"] == "user"
    assert URL not in settings_in_force()["env"]


@not_windows
@pytest.mark.parametrize("content", [b"", b"<plist><dict><key>", b"bplist00", ["a list"], {"model": b"not JSON"}])
def test_a_profile_that_cannot_be_used_gives_way_to_the_file(managed, content):
    write_profile(content)
    write_settings({"model": "file"}, managed)
    assert settings_in_force()["model"] == "file"


@pytest.mark.parametrize(("combining", "is_merged"), [({}, False), ({"managedSourcesBehavior": "merge"}, True)])
def test_an_outranked_source_gives_only_its_variables_unless_a_merge_is_asked_for(managed, combining, is_merged):
    write_settings({"disableAllHooks": True, "env": {URL: GATEWAY}}, managed)
    write_settings({"model": "server"} | combining, paths.claude("remote-settings.json"))
    settings = settings_in_force()
    assert (settings["model"], settings["env"][URL]) == ("server", GATEWAY)
    assert ("disableAllHooks" in settings) is is_merged


@contextlib.contextmanager
def in_registry(hive_name, text):
    import winreg

    hive = getattr(winreg, hive_name)
    try:
        key = winreg.CreateKey(hive, policy.REGISTRY_KEY)
    except PermissionError:
        pytest.skip("only an administrator can write the machine's policy")
    try:
        with key:
            winreg.SetValueEx(key, "Settings", 0, winreg.REG_SZ, text)
        yield
    finally:
        winreg.DeleteKey(hive, policy.REGISTRY_KEY)


@windows_only
def test_the_machines_registry_beats_the_file_which_beats_the_users_registry(managed):
    with in_registry("HKEY_CURRENT_USER", '{"model": "user"}'):
        assert settings_in_force()["model"] == "user"
        write_settings({"model": "file"}, managed)
        with in_registry("HKEY_LOCAL_MACHINE", "not JSON"):
            assert settings_in_force()["model"] == "file"
        with in_registry("HKEY_LOCAL_MACHINE", '{"model": "果园"}'):
            assert settings_in_force()["model"] == "果园"


@not_windows
@pytest.mark.parametrize(("status", "has_key"), [(0, True), (44, False)])
def test_a_key_in_the_keychain_counts_and_its_secret_is_never_asked_for(home, monkeypatch, status, has_key):
    security = home / "security"
    security.write_text(f'#!/bin/sh\necho "$@" > asked\nexit {status}\n')
    security.chmod(0o700)
    write_settings({"oauthAccount": {"accountUuid": "made-up"}}, paths.claude_state())
    monkeypatch.setattr(keychain, "SECURITY", str(security))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert client_settings.has_key({}, has_helper=False) is has_key
    assert Path("asked").read_text() == "find-generic-password -s Claude Code\n"
