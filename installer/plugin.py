"""The plugin's folder: a marketplace of one, copied from the package, whose mod runs this very Python."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from cachelane import hooks
from cachelane.installer.document import Document
from cachelane.store import files, paths
from cachelane.store.link import python_command
from cachelane.store.standing import MARKETPLACE, PLUGIN_ID

PACKAGED = Path(hooks.__file__).parent / "plugin"


def contents() -> dict[str, bytes]:
    """Each file's path, and what it should hold."""
    listing = {"name": MARKETPLACE, "owner": {"name": "CacheLane"}, "plugins": [{"name": "cachelane", "source": "./"}]}
    command = (
        f"export const COMMAND = {json.dumps(python_command())}\n"
        "export const EVENT = ['hook', 'event', '--installed']\n"
        "export const EVENTS = ['hook', 'events', '--installed']\n"
    )
    scripts = [f"hooks/{script.name}" for script in sorted(PACKAGED.glob("hooks/*.[jt]s"))]
    copied = {
        name: (PACKAGED / name).read_bytes() for name in (".claude-plugin/plugin.json", "hooks/hooks.json", *scripts)
    }
    made = {".claude-plugin/marketplace.json": json.dumps(listing).encode(), "hooks/command.js": command.encode()}
    return {paths.claude(*paths.PLUGIN, *name.split("/")): data for name, data in (copied | made).items()}


def outdated() -> dict[str, bytes]:
    return {path: data for path, data in contents().items() if files.read_bytes(path) != data}


def write() -> None:
    for path, data in outdated().items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.write_atomic(path, data)


def remove() -> None:
    """Also the entries that Claude Code has made for it in its own lists."""
    known, installed = (
        Document(paths.claude("plugins", name)) for name in ("known_marketplaces.json", "installed_plugins.json")
    )
    known.data.pop(MARKETPLACE, None)
    installed.section("plugins", like={}).pop(PLUGIN_ID, None)
    for document in known, installed:
        document.save()
    for folder in paths.claude(*paths.PLUGIN), paths.claude("plugins", "cache", MARKETPLACE):
        shutil.rmtree(folder, ignore_errors=True)
