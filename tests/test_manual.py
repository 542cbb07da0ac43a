"""The manual is true: each command in it runs, and it names every command, option and setting."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from cachelane.cli import parser
from cachelane.core.config import SETTINGS
from cachelane.store import paths
from cachelane.store.models import load_models
from tests.helpers import ROOT, cli, hello, post
from tests.test_audit import slow_day

PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SHORTER = {"ab-test": ["--length", "0.05s"], "tests.fuzz": ["-runs=100"]}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[page], re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_runs(page, daemon, config):
    cli("install")
    slow_day().write(Path(paths.claude("projects", "p", "s1.jsonl")))
    for _ in range(2):
        post(config["proxy.port"], hello().body(), hello().headers())
    for program, *arguments in commands(page):
        arguments += [extra for word in arguments for extra in SHORTER.get(word, [])]
        if program == "cachelane":
            cli(*arguments)
        elif program == ".venv/bin/python":
            if "tests.fuzz" in arguments:
                pytest.importorskip("atheris")
            if "shrinkers" in arguments and sys.platform == "win32":
                pytest.skip("that benchmark needs a POSIX shell, git and npm, which Wine lacks")
            subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)
        else:  # the first is in test_packaging.py, and the second is running this one
            assert program in ("scripts/install", "scripts/test")


def words_of(command):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield name
                yield from words_of(inner)
        elif action.help != argparse.SUPPRESS and action.dest != "help":
            yield from action.option_strings


def test_every_command_option_and_setting_is_documented():
    words = list(words_of(parser.build()))
    assert {"install", "--dry-run"} <= set(words)
    assert not [word for word in words if word not in PAGES["commands.md"]]
    assert not [key for key in SETTINGS if f"`{key}`" not in PAGES["configuration.md"]]


def test_links_lead_somewhere():
    links = [(name, target) for name, text in PAGES.items() for target in re.findall(r"\]\(([^)#:]+)[)#]", text)]
    assert links
    for name, target in links:
        assert (ROOT / ("" if name == "README.md" else "docs") / target).exists(), (name, target)


def test_the_model_example_loads():
    paths.make_home()
    Path(paths.own(paths.MODELS)).write_text(re.search(r"```yaml\n(.*?)```", PAGES["configuration.md"], re.DOTALL)[1])
    assert load_models()["team-deployment"].prices.read == pytest.approx(
        0.05 * load_models()["team-deployment"].prices.input
    )
