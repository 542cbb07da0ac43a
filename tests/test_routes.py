"""Where a key goes after an install, and what the commands say about it."""

import os
import shutil
import sys

import pytest

from cachelane.store import config as configs
from cachelane.store import link, paths, policy
from cachelane.store.standing import Standing
from tests.helpers import Mock, cli, cli_json, edit, free_port, hello, post, read, set_config, snapshot, write_settings

URL, KEY = "ANTHROPIC_BASE_URL", {"ANTHROPIC_API_KEY": "made-up"}
GATEWAY = "https://gateway.example:8443/team/anthropic"


@pytest.fixture(autouse=True)
def own_port():
    set_config({"proxy.port": free_port()})


def env():
    return read(paths.claude("settings.json")).get("env", {})


def leads_to():
    return link.upstream_of(env().get(URL, ""), configs.load())


def send_by(url, token="made-up"):
    port, _, path = url.removeprefix("http://127.0.0.1:").partition("/")
    return post(
        int(port), hello().body(), {"authorization": f"Bearer {token}"}, path=f"/{path}".rstrip("/") + "/v1/messages"
    )


def test_the_default_install_leaves_no_base_url_and_uninstall_is_exact(home):
    settings = write_settings({"theme": "dark"})
    before, said = settings.read_bytes(), cli("install", env=KEY)
    assert URL not in env()
    assert "a summary is the last resort" in said
    assert said.splitlines()[-1].startswith("Next:")
    cli("uninstall", "--purge")
    assert snapshot(home) == {settings: before}


@pytest.mark.parametrize("source", ["settings", "shell"])
def test_a_fixed_route_names_its_gateway_and_is_undone(monkeypatch, source):
    write_settings({"env": {URL: GATEWAY} if source == "settings" else {}})
    if source == "shell":
        monkeypatch.setenv(URL, GATEWAY + "/")
    before = env()
    for _ in range(2):
        cli("install", "--proxy")
        assert leads_to() == GATEWAY and "ENABLE_TOOL_SEARCH" not in env()
    cli("config", "set", "proxy.port", port := free_port())
    assert env()[URL].startswith(f"http://127.0.0.1:{port}/") and leads_to() == GATEWAY
    shutil.rmtree(paths.home())
    assert leads_to() == GATEWAY
    cli("uninstall")
    assert env() == before


def test_settings_that_are_swapped_back_still_lead_to_their_own_gateway():
    with Mock() as first, Mock() as second:
        settings = write_settings({"env": {URL: first.url}})
        cli("install", "--proxy")
        kept = settings.read_bytes()
        write_settings({"env": {URL: second.url}})
        cli("install", "--proxy")
        settings.write_bytes(kept)
        cli("hook", "session-start", stdin={"session_id": "s"})
        assert send_by(env()[URL], "for-the-first").status == 200
        assert (len(first.requests), second.requests) == (1, [])
        forged = env()[URL].replace(f":{first.server_port}", f":{second.server_port}")
        assert send_by(forged).status == 403 and not second.requests


def test_a_fixed_route_is_refused_where_it_would_drop_an_organisations_settings():
    write_settings({"permissions": {}}, paths.claude("remote-settings.json"))
    assert "managed settings" in cli("install", "--proxy", status=1)


def test_a_loop_and_credentials_in_the_url_are_refused_and_a_taken_port_is_avoided(mock):
    assert "own address" in cli("config", "set", "proxy.upstream", configs.load().base_url, status=1)
    assert "hunter2" not in cli("install", "--proxy", status=1, env={URL: "https://me:hunter2@gateway.example"})
    set_config({"proxy.port": mock.server_port})
    assert "Another program" in cli("install", "--proxy") and env()[URL] != mock.url


def test_changing_between_the_kinds_of_install():
    settings = write_settings({"env": {"A": "1"}})
    for flags, fixed, plugged in (
        ([], 0, 1),
        (["--proxy"], 1, 1),
        (["--hooks-only"], 0, 0),
        (["--proxy"], 1, 1),
        ([], 0, 1),
    ):
        cli("install", *flags)
        assert (URL in env(), "enabledPlugins" in read(settings)) == (fixed, plugged)
    cli("uninstall")
    assert read(settings) == {"env": {"A": "1"}}


@pytest.mark.parametrize(
    "line",
    [
        "cachelane statusline; my-line",
        "python -m cachelane.cli statusline; my-line",
        "a; python -m cachelane.cli statusline",
    ],
)
def test_a_status_line_that_only_mentions_us_is_not_ours(line):
    settings = write_settings(theirs := {"statusLine": {"type": "command", "command": line}})
    cli("install", "--statusline")
    assert read(settings)["statusLine"] == theirs["statusLine"]
    cli("uninstall")
    assert read(settings) == theirs


def test_the_status_line_refreshes_while_idle():
    cli("install", "--statusline")
    assert read(paths.claude("settings.json"))["statusLine"]["refreshInterval"] > 0


@pytest.fixture
def unwritable_settings(home):
    settings = write_settings({})
    if sys.platform == "win32":
        with settings.open():  # by an editor, say
            yield
    else:
        settings.unlink()
        settings.symlink_to(home / "a disk that is not mounted" / "settings.json")
        yield


def test_a_failed_install_changes_nothing_and_gives_the_lines(home, unwritable_settings):
    before, said = snapshot(home), cli("install", status=1)
    assert snapshot(home) == before and '"SessionStart": [' in said and "by hand" in said


@pytest.mark.parametrize(
    ("switch", "name"),
    [("MANTLE", "Bedrock Mantle"), ("ANTHROPIC_AWS", "Claude Platform on AWS"), ("FOUNDRY", "Foundry")],
)
def test_a_provider_that_ignores_the_base_url_is_named(switch, name):
    write_settings({"env": {f"CLAUDE_CODE_USE_{switch}": "1"}})
    assert name in cli("install", "--proxy", status=1)
    cli("install")
    for command in "doctor", "enable", "status":
        assert name in cli(command)


def test_a_base_url_in_another_scope_is_named(home, monkeypatch):
    cli("install", "--proxy")
    own = write_settings({"env": {URL: GATEWAY}}, home / "project" / ".claude" / "settings.json")
    edit(paths.claude("settings.json"), lambda data: data.pop("enabledPlugins"))
    assert str(own) in cli("doctor", status=1) and "pruning, shrinking (it needs the plugin)" in cli("enable")
    managed = write_settings({"env": {URL: GATEWAY} | KEY}, home / "managed" / "managed-settings.json")
    monkeypatch.setattr(policy, "FOLDER", str(managed.parent))
    assert str(managed) in Standing(configs.load(), os.getcwd()).no_proxy


def test_hooks_only_claims_nothing_else():
    cli("install", "--hooks-only")
    assert "On: nothing." in cli("enable", env=KEY) and len(cli("status").splitlines()) == 5


def test_doctor_names_what_keeps_mods_from_loading():
    cli("install")
    guard = {"cc-plugin-sec-default@builtin": {"options": {"allowManagedModsOnly": True}}}
    write_settings({"pluginConfigs": guard}, paths.claude("remote-settings.json"))
    [check] = [check for check in cli_json("doctor", status=1)["checks"] if check["status"] == "fail"]
    assert "allowManagedModsOnly" in check["detail"] and "install --proxy" in check["fix"]
