import codecs
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from cachelane.core import config as rules
from cachelane.installer import document, edits, install
from cachelane.store import config as configs
from cachelane.store import paths
from cachelane.store.link import OURS, Daemon
from tests.helpers import cli, cli_json, edit, free_port, post, read, set_config, snapshot
from tests.transcripts import Transcript

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is missing, as it is under Wine")
FOREIGN_HOOK = {"hooks": [{"type": "command", "command": "say hello"}]}
SETTINGS = {
    "theme": "ünï",
    "hooks": {"SessionStart": [FOREIGN_HOOK]},
    "permissions": {"deny": ["Bash(rm:*)"]},
    "env": {"A": "1"},
}
STATE = {"projects": {"/p": {"n": 2**70}}, "mcpServers": {"other": {"command": "x"}}, "odd": "\ud83d"}


@pytest.fixture(autouse=True)
def own_port():
    set_config({"proxy.port": free_port()})


@pytest.fixture
def files():
    settings, state = Path(install.settings_path()), Path(paths.claude_state())
    settings.parent.mkdir()
    settings.write_bytes(json.dumps(SETTINGS, indent=2, ensure_ascii=False).encode() + b"\n")
    state.write_text(json.dumps(STATE, indent=2))
    return settings, state


def env():
    return read(install.settings_path()).get("env", {})


def test_install_is_idempotent_and_uninstall_restores_every_byte(files, home):
    before = [path.read_bytes() for path in files]
    untouched = snapshot(home)
    assert "env.ANTHROPIC_BASE_URL" in cli("install", "--proxy", "--dry-run") and snapshot(home) == untouched
    assert "Remote Control" in cli("install", "--proxy")
    installed, settings = snapshot(home), read(files[0])
    assert list(settings)[: len(SETTINGS)] == list(SETTINGS) and settings["hooks"]["SessionStart"][0] == FOREIGN_HOOK
    assert (
        settings["env"].items()
        >= {
            "ANTHROPIC_BASE_URL": configs.load().base_url,
            "ENABLE_TOOL_SEARCH": "true",
            "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        }.items()
    )
    assert settings["permissions"]["allow"] == ["mcp__cachelane"] and list(read(files[1])["mcpServers"]) == [
        "other",
        "cachelane",
    ]
    assert "Already installed" in cli("install", "--proxy") and snapshot(home) == installed
    assert cli_json("doctor")["ok"]
    cli("uninstall")
    assert [path.read_bytes() for path in files] == before and not os.path.exists(install.record_path())


def test_in_an_empty_home_a_purge_leaves_no_file(home):
    cli("install", "--statusline")
    cli("hook", "session-start", stdin={"session_id": "s"})
    cli("report", "--no-open")
    cli("hook", "session-end", stdin={"session_id": "s"})
    assert os.listdir(paths.home()) and os.listdir(paths.cache_folder())
    cli("uninstall", "--purge")
    assert snapshot(home) == {}


def test_boms_and_line_endings_are_kept(files):
    settings, _ = files
    text = json.dumps(SETTINGS, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    settings.write_bytes(original := codecs.BOM_UTF8 + text.encode())
    cli("install")
    assert "enabledPlugins" in read(settings)
    cli("uninstall")
    assert settings.read_bytes() == original


@pytest.mark.skipif(sys.platform == "win32", reason="Wine makes no symbolic links, and Windows has no file modes")
def test_symlinks_and_modes_are_kept(files, home):
    settings, _ = files
    real = settings.rename(home / "dotfiles.json")
    real.chmod(0o640)
    settings.symlink_to(real)
    cli("install")
    assert settings.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and "enabledPlugins" in read(settings)
    cli("uninstall")
    assert settings.is_symlink() and read(real) == SETTINGS


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("content", ['{"a": 1,}', "[]", '{"hooks": [], "mcpServers": 3}'])
def test_a_file_that_does_not_parse_is_refused_with_nothing_changed(files, home, which, content):
    files[which].write_text(content)
    before = snapshot(home)
    for command in "install", "uninstall":
        assert files[which].name in cli(command, status=1) and snapshot(home) == before


def test_the_users_own_choices_and_later_edits_are_kept(files):
    edit(files[0], lambda data: data.update(env={"ENABLE_TOOL_SEARCH": "auto:5"}, statusLine={"command": "mine"}))
    assert "Your own status line is kept" in cli("install", "--statusline")
    edit(files[0], lambda data: data["env"].update(ANTHROPIC_BASE_URL="https://later.example", B="2"))
    edit(files[0], lambda data: data["hooks"]["Stop"][0]["hooks"].append({"command": "beside ours"}))
    cli("uninstall")
    assert env() == {"ENABLE_TOOL_SEARCH": "auto:5", "ANTHROPIC_BASE_URL": "https://later.example", "B": "2"}
    assert read(files[0])["hooks"] == {
        "SessionStart": [FOREIGN_HOOK],
        "Stop": [{"hooks": [{"command": "beside ours"}]}],
    }
    assert read(files[0])["statusLine"] == {"command": "mine"}


def test_moved_folders_are_followed(home, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(home / "claude dir"))
    monkeypatch.setenv("CACHELANE_HOME", str(home / "lane"))
    set_config({"proxy.port": free_port()})
    cli("install")
    assert read(home / "claude dir" / ".claude.json")["mcpServers"]["cachelane"]["env"] == {
        "CACHELANE_HOME": str(home / "lane")
    }
    assert env()["CACHELANE_HOME"] == str(home / "lane") and not (home / ".claude").exists()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("action", ["install", "uninstall"])
def test_a_kill_at_any_step_can_be_finished_or_undone(files, monkeypatch, action):
    edit(files[0], lambda data: data["env"].update(ANTHROPIC_BASE_URL="https://gateway.example"))
    before = [read(path) for path in files]
    for survived in itertools.count():
        if action == "uninstall":
            install.install(install.Options(proxy=True))
        with monkeypatch.context() as patch:
            allowed, replace = iter(range(survived)), os.replace

            def dying(source, target, allowed=allowed, replace=replace):
                if next(allowed, None) is None:
                    raise Killed
                replace(source, target)

            patch.setattr(os, "replace", dying)
            try:
                install.install(install.Options(proxy=True)) if action == "install" else install.uninstall(purge=False)
                break
            except Killed:
                pass
        if env()["ANTHROPIC_BASE_URL"].startswith("http://127"):
            assert "SessionEnd" in read(files[0])["hooks"] and "/https/gateway.example/" in env()["ANTHROPIC_BASE_URL"]
        install.uninstall(purge=False)
        assert [read(path) for path in files] == before
    assert survived >= 2


def test_a_write_by_claude_code_under_its_lock_is_not_lost(files):
    os.mkdir(lock := f"{files[1]}.lock")
    installing = threading.Thread(target=install.install, args=(install.Options(),))
    installing.start()
    installing.join(0.3)
    edit(files[1], lambda data: data.update(added="meanwhile"))
    os.rmdir(lock)
    installing.join()
    assert read(files[1])["added"] == "meanwhile" and "cachelane" in read(files[1])["mcpServers"]


def test_a_stale_lock_is_taken_over(files):
    os.mkdir(lock := f"{files[1]}.lock")
    os.utime(lock, (0, os.path.getmtime(lock) - document.STALE_LOCK_SECONDS - 1))
    cli("install")
    assert not os.path.exists(lock)


def test_a_lost_record_still_frees_the_base_url(files):
    cli("install", "--proxy")
    assert "ANTHROPIC_BASE_URL" in env()
    os.unlink(install.record_path())
    cli("uninstall")
    assert "ANTHROPIC_BASE_URL" not in env() and "cachelane.cli" not in files[0].read_text(encoding="utf-8")


def bash(command):
    return subprocess.run([shutil.which("bash"), "-c", command], input="{}", capture_output=True, encoding="utf-8")


@needs_bash
def test_a_windows_interpreter_path_survives_bash(monkeypatch):
    monkeypatch.setattr(sys, "executable", "C:\\Users\\A B\\Zoë's $HOME\\python.exe")
    assert (
        bash(f"printf '%s\\n' {edits.shell_command('hook')}").stdout.split("\n")[0]
        == "C:/Users/A B/Zoë's $HOME/python.exe"
    )


@needs_bash
def test_the_hook_command_ignores_the_projects_modules_and_a_missing_program_blocks_nothing(monkeypatch):
    Path("json.py").write_text("raise SystemExit('shadowed')")
    assert bash(edits.hook_command("post-tool")).stderr == ""
    monkeypatch.setattr(sys, "executable", "/gone/python")
    runs = {name: bash(edits.hook_command(name)) for name in edits.HOOKS.values()}
    assert {run.returncode for run in runs.values()} == {0}
    assert "is gone" in json.loads(runs.pop("session-start").stdout)["systemMessage"] and not any(
        run.stdout for run in runs.values()
    )


def test_open_windows_outlast_a_purge_and_a_new_install_takes_the_daemon_back(daemon, config, mock):
    cli("install")
    assert "Open windows keep working" in cli("uninstall", "--purge")
    assert post(config["proxy.port"], b"{}", path="/v1/other").status == 200 and not os.path.exists(paths.home())
    configs.save(config)
    cli("install")
    assert Daemon(config).ask("status")[1]["pid"] == daemon.ask("status")[1]["pid"]


def test_a_daemon_that_outlived_a_purge_is_not_taken_for_a_stranger(daemon, config, monkeypatch):
    cli("uninstall", "--purge")
    monkeypatch.setitem(rules.SETTINGS, "proxy.port", (config["proxy.port"], rules.SETTINGS["proxy.port"][1]))
    install.install(install.Options())
    assert Daemon(config).ask()[0] == OURS


def test_doctor_names_a_fix_for_each_failure(files, mock):
    def failures(*flags):
        return {
            check["name"]: check["fix"]
            for check in cli_json("doctor", *flags, status=1)["checks"]
            if check["status"] == "fail"
        }

    assert failures() == {"registration": "Run `cachelane install`."}
    cli("install")
    edit(files[0], lambda data: data["env"].update(ANTHROPIC_BASE_URL=mock.url))
    assert "answered" in cli("doctor", "--probe") and "x-api-key" not in mock.last.headers
    edit(files[0], lambda data: data["env"].update(ANTHROPIC_BASE_URL=f"http://127.0.0.1:{free_port()}"))
    set_config({"features.auto_proxy": False})
    Path(paths.own(paths.DATABASE)).write_bytes(b"junk" * 999)
    Path(paths.own(paths.MODELS)).write_text("a: [")
    found = failures("--probe")
    assert found.keys() >= {"config", "database", "daemon", "upstream"} and all(found.values())


def test_doctor_warns_of_an_old_client_tool_search_and_a_cache_that_is_never_read(files, home):
    cli("install", "--proxy")
    edit(files[0], lambda data: data["env"].pop("ENABLE_TOOL_SEARCH"))
    recorded = Transcript().turns(6, cold=True)
    recorded.add("system", version="2.1.200")
    cli("hook", "post-turn", stdin={"session_id": "s1", "transcript_path": str(recorded.write(home / "s1.jsonl"))})
    cli("stats")
    statuses = {check["name"]: check["status"] for check in cli_json("doctor", status=1)["checks"]}
    assert (statuses["claude code"], statuses["route"], statuses["cache reads"]) == ("warn", "warn", "fail")


@pytest.mark.parametrize("flags", [[], ["--hooks-only"]])
def test_a_new_install_inherits_nothing_from_one_that_was_removed(files, flags):
    cli("install", *flags, env={"ANTHROPIC_BASE_URL": "https://gateway.example"})
    cli("uninstall")
    cli("install")
    assert configs.load().upstream == "https://api.anthropic.com" and configs.load()["features.auto_proxy"]


def test_a_proxy_in_front_is_remembered_so_that_an_upgrade_makes_no_loop(files):
    for flags in ["--keep-base-url"], []:
        cli("install", *flags, env={"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"})
    assert configs.load().upstream == "https://api.anthropic.com" and "ANTHROPIC_BASE_URL" not in env()


def test_a_hook_that_fires_after_a_purge_does_nothing(home):
    cli("install")
    cli("uninstall", "--purge")
    assert cli("hook", "pre-turn", "--installed", stdin={"session_id": "s"}) == "" and snapshot(home) == {}
