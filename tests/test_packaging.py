"""Each way of installing that the README names gives a working command, outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from cachelane.store import paths
from tests.claude_code import STARTING_ENV
from tests.helpers import ROOT, free_port, set_config, snapshot
from tests.test_audit import slow_day

PROGRAMS = "Scripts" if sys.platform == "win32" else "bin"
PLUGIN = ROOT / "hooks" / "plugin"
FIRST_COMMANDS = {  # and something that each must say
    "doctor": "registration",
    "demo": "generated",
    "audit": "$",
    "tune": "42 requests",
    "status": "the plugin",
    "limits": "limit",
    "report --no-open": ".html",
    "uninstall --purge": "Deleted",
}
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is missing, as it is under Wine")


@pytest.fixture
def reaches_packages():
    """The scratch home, with this machine's own way to its package index."""
    set_config({"proxy.port": free_port()})
    env = {name: value for name, value in os.environ.items() if "PROXY" not in name}
    env |= {name: value for name, value in STARTING_ENV.items() if "PROXY" in name.upper()}
    if "HOME" in STARTING_ENV:
        env.setdefault("PIP_CONFIG_FILE", os.path.join(STARTING_ENV["HOME"], ".config", "pip", "pip.conf"))
    return env


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout, without what building and testing leave in it."""
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().splitlines()]
    return shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".git", *ignored))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_first_commands(environment, folder_of_command):
    [packaged] = environment.glob("**/site-packages/cachelane/hooks/plugin")
    assert {path.relative_to(packaged) for path in snapshot(packaged)} == {
        path.relative_to(PLUGIN) for path in snapshot(PLUGIN)
    }
    slow_day().write(Path(paths.claude("projects", "p", "s1.jsonl")))
    for command, expected in FIRST_COMMANDS.items():
        assert expected in run(folder_of_command / "cachelane", *command.split()), command


def install_with_pip(requirement, environment, env):
    venv.create(environment, with_pip=True, symlinks=sys.platform != "win32")
    run(environment / PROGRAMS / "python", "-m", "pip", "install", requirement, env=env)
    run(environment / PROGRAMS / "cachelane", "install")


def test_the_install_script(home, reaches_packages):
    run(sys.executable, ROOT / "scripts" / "install", env=reaches_packages)
    check_first_commands(home / ".local" / "share" / "cachelane" / "venv", home / ".local" / "bin")


def test_a_wheel(home, source, reaches_packages):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", home, source, env=reaches_packages)
    shutil.rmtree(source)
    [wheel] = home.glob("*.whl")
    install_with_pip(wheel, home / "venv", reaches_packages)
    check_first_commands(home / "venv", home / "venv" / PROGRAMS)


@needs_git
def test_a_git_url(home, source, reaches_packages):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "commit", "-m", "All", cwd=source)
    install_with_pip(f"git+{source.as_uri()}", home / "venv", reaches_packages)
    check_first_commands(home / "venv", home / "venv" / PROGRAMS)
