"""What a transcript shows of the things that fill every request: skills, agents, MCP servers and memory files."""

from __future__ import annotations

import json
import re
from typing import Any

from cachelane.core.usage import as_object, as_objects

SKILL, AGENT, SERVER, MEMORY = "skill", "agent", "server", "memory"
_WANTED = re.compile(
    rb'"type": ?"(?:skill_listing|agent_listing_delta|mcp_instructions_delta|deferred_tools_delta|instructions)"'
)
_ENTRY = re.compile(r"^- (\S+): (.*(?:\n(?!- \S+(?::|$)).*)*)", re.MULTILINE)


def server_of(tool: str) -> str:
    parts = tool.split("__")
    return parts[1] if len(parts) > 2 and parts[0] == "mcp" else ""


def _texts(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else []


class Listings:
    """Each thing is named by its kind, a space and its own name."""

    def __init__(self) -> None:
        self._pieces: dict[tuple[str, str], int] = {}  # a thing, and which of its pieces, to characters

    @property
    def sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for (thing, _), size in self._pieces.items():
            thing = thing[:1000].encode(errors="replace").decode()
            sizes[thing] = sizes.get(thing, 0) + size
        return sizes

    def read_attachment(self, line: bytes) -> None:
        if not _WANTED.search(line, 0, 1000):
            return
        found, pieces = as_object(json.loads(line).get("attachment")), self._pieces
        kind, names = found.get("type"), _texts(found.get("addedNames") or found.get("addedTypes"))
        if kind == "skill_listing":
            pieces |= {(f"{SKILL} {name}", ""): len(about) for name, about in _ENTRY.findall(str(found.get("content")))}
        elif kind == "instructions":
            pieces |= {
                (f"{MEMORY} {file.get('path')}", ""): len(str(file.get("content")))
                for file in as_objects(found.get("files"))
            }
        for name, text in zip(names, _texts(found.get("addedLines") or found.get("addedBlocks")), strict=False):
            if kind == "agent_listing_delta":
                pieces[f"{AGENT} {name}", ""] = len(text)
            elif server := server_of(name):  # its instructions stay in the prompt even when its tools are denied
                pieces[f"{SERVER} {server}", f"{name} listed"] = len(text) + 1

    def read_shape(self, line: bytes) -> None:
        for tool in as_objects(as_object(json.loads(line).get("shape")).get("tools")):
            if (server := server_of(name := str(tool.get("name")))) and not tool.get("defer_loading"):
                self._pieces[f"{SERVER} {server}", name] = len(json.dumps(tool, separators=(",", ":")))
