import ast
import subprocess
import sys

import pytest

from cachelane.formats.request import parse
from tests.helpers import ROOT

BELOW_THE_TOP = {"core", "formats", "store", "planner"}
MAY_IMPORT = {
    "core": set(),
    "planner": {"core"},
    "formats": {"core"},
    "store": {"core"},
    "history": BELOW_THE_TOP,
    "simulate": BELOW_THE_TOP | {"history"},
    "proxy": BELOW_THE_TOP,
    "hooks": BELOW_THE_TOP | {"history"},
    "reports": BELOW_THE_TOP | {"history", "simulate"},
    "installer": BELOW_THE_TOP | {"hooks", "proxy"},
}


def imports(folder):
    modules = list((ROOT / folder).rglob("*.py"))
    assert modules
    for path in modules:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    used = {name.split(".")[1] for name in imports(layer) if name.startswith("cachelane.")}
    assert used - {layer} <= MAY_IMPORT[layer]


def test_the_planner_does_no_io():
    forbidden = {
        "asyncio",
        "database",
        "datetime",
        "files",
        "ledger",
        "os",
        "random",
        "recall",
        "socket",
        "sqlite3",
        "time",
    }
    assert not {part for name in imports("planner") for part in name.split(".")} & forbidden


def test_quick_paths_import_nothing_heavy():
    modules = (
        "hooks.run",
        "hooks.statusline",
        "store.link",
        "cli.stats",
        "cli.explain",
        "cli.parser",
        "cli.presence",
        "cli.tune",
        "hooks.event",
    )
    script = f"import sys; before = set(sys.modules); import {', '.join('cachelane.' + m for m in modules)}; "
    loaded = subprocess.check_output([sys.executable, "-c", script + "print(*set(sys.modules) - before)"], text=True)
    assert not set(loaded.split()) & {
        "asyncio",
        "dataclasses",
        "httpx",
        "msgspec",
        "pathlib",
        "rich",
        "typing",
        "yaml",
    }


def test_the_keys_of_stored_conversations_never_change():
    body = b'{"model":"m","messages":[{"role":"user","content":"Hello"},{"role":"assistant","content":"Hi"}]}'
    assert parse(body).prompt.root == 8948043958338103485
