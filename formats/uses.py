"""Which skills, agents and MCP servers a transcript shows in use. Any sign counts: a wrong "never" costs an ability."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cachelane.core.prompt import fingerprint
from cachelane.core.usage import as_object, as_objects
from cachelane.formats.listings import AGENT, SERVER, SKILL, server_of

if TYPE_CHECKING:
    from cachelane.formats.transcript import Part

# Not `deferred_tools_record`, which is also written for a server that merely starts late.
_ATTACHMENT = re.compile(rb'"type": ?"(?:agent_mention|mcp_resource|invoked_skills|queued_command)"')
_COMMAND = re.compile(r"(?:<command-name>/?|\A\s*/)([^<\s]{1,200})")
_AGENT_MENTION = re.compile(r'@(?:agent-([\w:.-]{1,200})|"([^"\n]{1,200}) \(agent\)")')
_RESOURCE_MENTION = re.compile(r'@(?:"([^"\n]{1,200}?)|([\w.:-]{1,200}?)):[\w+.-]{1,50}:/|@([\w.-]{1,200}):\S')
_LOADED_TOOL = re.compile(rb'"tool_name": ?"([^"]+)"')
_TOOL_NAME = re.compile(r"mcp__[\w-]+")


def mark(kind: str, name: object) -> int:
    """Claude Code spells one name in several ways, as `claude.ai Gmail` and `claude_ai_Gmail`.

    It is a hash, because a name may be a word from a prompt, and marks are kept on disk.
    """
    letters = re.sub(r"[\W_]", "", str(name)).casefold()
    return fingerprint(f"{kind} {letters}")


class Uses:
    def __init__(self) -> None:
        self.marks: set[int] = set()

    def read_parts(self, parts: Iterable[Part], *, is_reply: bool) -> None:
        for part in parts:
            if part.name:
                self._note_call(part)
            elif len(part.text) and not is_reply:
                self._note_prompt(str(json.loads(bytes(part.text).decode(errors="replace"))))
            elif b"tool_reference" in bytes(memoryview(part.content)[:200]):
                for tool in _LOADED_TOOL.findall(bytes(part.content)):
                    self._note_tool(tool.decode(errors="replace"))

    def read_record(self, kind: str, line: bytes) -> None:
        """One that holds no message."""
        if kind == "agent-setting":
            self.note(AGENT, json.loads(line).get("agentSetting"))
        elif kind == "tools-used":
            for tool in _TOOL_NAME.findall(line.decode(errors="replace")):
                self._note_tool(tool)
        elif kind == "attachment" and _ATTACHMENT.search(line, 0, 1000):
            self._note_attachment(as_object(json.loads(line).get("attachment")))

    def _note_attachment(self, found: dict[str, Any]) -> None:
        if found.get("commandMode") == "prompt":  # typed while the model was working
            self._note_prompt(str(found.get("prompt")))
        self.note(AGENT, found.get("agentType"))
        self.note(SERVER, found.get("server"))
        for skill in as_objects(found.get("skills")):
            self.note(SKILL, skill.get("name"))

    def note(self, kind: str, name: Any) -> None:
        if name:
            self.marks.add(mark(kind, name))

    def _note_tool(self, tool: str) -> None:
        self.note(SERVER, server_of(tool))

    def _note_call(self, call: Part) -> None:
        self._note_tool(call.name)
        if call.name in ("Skill", "SlashCommand"):
            arguments = _arguments(call)
            command = str(arguments.get("skill") or arguments.get("command"))
            self._note_command(command.strip().partition(" ")[0].lstrip("/"))
        elif call.name in ("Agent", "Task"):
            self.note(AGENT, _arguments(call).get("subagent_type"))
        elif call.name == "ToolSearch":
            for tool in _TOOL_NAME.findall(str(_arguments(call).get("query"))):
                self._note_tool(tool + "__")  # a search may name only the server
        elif "McpResource" in call.name:
            self.note(SERVER, _arguments(call).get("server"))

    def _note_command(self, command: str) -> None:
        """A server's prompt is `/mcp__server__prompt`, or `/server:prompt`."""
        self.note(SKILL, command)
        self._note_tool(command)
        self.note(SERVER, command.rpartition(":")[0])

    def _note_prompt(self, text: str) -> None:
        if "<command-name>" in text or text.lstrip().startswith("/"):
            for command in _COMMAND.findall(text):
                self._note_command(command)
        if "@" in text:
            for spellings in _AGENT_MENTION.findall(text):
                self.note(AGENT, "".join(spellings))
            for spellings in _RESOURCE_MENTION.findall(text):
                self.note(SERVER, "".join(spellings))


def _arguments(call: Part) -> dict[str, Any]:
    return as_object(call.decoded().get("input"))
