"""The definitions of the user's own sub-agents, as far as `pace` needs them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from cachelane.core.pace import READ_ONLY_AGENTS

_READING_TOOLS = {"Read", "Grep", "Glob", "LS", "LSP", "NotebookRead", "WebFetch", "WebSearch"}
_LONGEST_HEAD = 64 << 10


def _definitions(folder: str) -> Iterator[dict[str, Any]]:
    for path in sorted(Path(folder, "agents").rglob("*.md")):
        try:
            with path.open(encoding="utf-8-sig") as file:
                before, _, rest = file.read(_LONGEST_HEAD).partition("---")
            fields = None if before.strip() else yaml.safe_load(rest.partition("\n---")[0])
        except (OSError, ValueError, yaml.YAMLError):
            continue
        if isinstance(fields, dict):
            yield fields


def only_reads_on_any_model(name: str, source: str, project: str, config_folder: str) -> bool:
    """Whether the agent can change nothing and names no model. One whose definition is not found is left alone."""
    if source == "built-in":
        return name in READ_ONLY_AGENTS
    folders = {
        "projectSettings": os.path.join(project, ".claude"),
        "userSettings": config_folder or os.path.expanduser("~/.claude"),
    }
    for fields in _definitions(folders[source]) if source in folders else ():
        if fields.get("name") == name:
            listed = fields.get("tools") or ""
            tools = {str(tool).strip() for tool in (listed if isinstance(listed, list) else str(listed).split(","))}
            return not fields.get("model") and tools <= _READING_TOOLS
    return False
