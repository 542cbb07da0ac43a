"""CacheLane's edits to Claude Code's settings and state, and their undoing. Nothing here touches a file."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from cachelane.installer.document import Document
from cachelane.store.link import python_command

BASE_URL = "ANTHROPIC_BASE_URL"
# A custom base URL turns these off. The hint headers also tell side requests from the main thread.
RESTORED_FEATURES = {
    "ENABLE_TOOL_SEARCH": "true",
    "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING": "1",
    "CLAUDE_CODE_PROPAGATE_TRACEPARENT": "1",
}
HINT_HEADERS = {"CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"}
HOOKS = {
    "SessionStart": "session-start",
    "UserPromptSubmit": "pre-turn",
    "Stop": "post-turn",
    "SessionEnd": "session-end",
    "PostToolUse": "post-tool",
}
ALLOW_RULE = "mcp__cachelane"
HOOK_TIMEOUT_SECONDS = 15
_OURS = re.compile(r" -m cachelane\.cli (hook|statusline)\b")
_GONE = (
    "CacheLane's program is gone, but Claude Code is still set up for it. Install it again and run "
    "cachelane uninstall, or remove its hooks and env.ANTHROPIC_BASE_URL from settings.json."
)


@dataclass
class Record:
    """What the installer changed, as stored in hooks/cachelane.json."""

    format: int = 1
    env: dict[str, dict[str, Any]] = field(default_factory=dict)  # each variable's "ours" and "before"
    created: list[list[str]] = field(default_factory=list)  # the file and keys of each container that we made
    allow_rule: bool = False
    hooks_only: bool = False
    keep_base_url: bool = False
    route: dict[str, Any] = field(default_factory=dict)  # the port and upstream, should CacheLane's folder be lost


def shell_command(*arguments: str) -> str:
    """Forward slashes, because Git Bash eats backslashes."""
    python, *options = python_command()
    return shlex.join([python.replace("\\", "/") if re.match(r"\w:\\|\\\\", python) else python, *options, *arguments])


def hook_command(name: str) -> str:
    """A missing program never blocks a prompt, and is named once per session."""
    otherwise = f"echo {shlex.quote(json.dumps({'systemMessage': _GONE}))}" if name == "session-start" else "true"
    return f"{shell_command('hook', name, '--installed')} || {otherwise}"


def is_ours(entry: object) -> bool:
    return isinstance(entry, dict) and bool(_OURS.search(str(entry.get("command"))))


def our_hooks(settings: Document, event: str) -> list[dict[str, Any]]:
    groups = [group for group in settings.section("hooks", event, like=[]) if isinstance(group, dict)]
    return [
        hook for group in groups if isinstance(group.get("hooks"), list) for hook in group["hooks"] if is_ours(hook)
    ]


class Editor:
    def __init__(self, settings: Document, state: Document, record: Record) -> None:
        self.settings, self.state, self.record = settings, state, record
        self._documents = {"settings": settings, "state": state}

    def _container(self, file: str, *keys: str, like: Any) -> Any:
        document = self._documents[file]
        document.section(*keys, like=like)
        self._note_created([file], document.raw is None)
        value: Any = document.data
        for depth, key in enumerate(keys, 1):
            self._note_created([file, *keys[:depth]], key not in value)
            value = value.setdefault(key, like if depth == len(keys) else {})
        return value

    def _note_created(self, place: list[str], created: bool) -> None:
        if created and place not in self.record.created:
            self.record.created.append(place)

    def set_variable(self, name: str, value: str) -> None:
        env = self._container("settings", "env", like={})
        known = self.record.env.get(name)
        # "was" lets an install that is killed between the record and the settings be undone too.
        ours_already = known and env.get(name) in (known["ours"], known.get("was", known["ours"]))
        if env.get(name) != value or known:
            before = known["before"] if known and ours_already else env.get(name)
            was = {"was": env[name]} if ours_already and env.get(name, value) not in (value, before) else {}
            self.record.env[name] = {"ours": value, "before": None if before == value else before} | was
            env[name] = value

    def restore_variable(self, name: str) -> None:
        """Leaves alone a value that the user has changed since."""
        env, known = self.settings.section("env", like={}), self.record.env[name]
        if name in env and env[name] in (known["ours"], known.get("was")):
            if known["before"] is None:
                del env[name]
            else:
                env[name] = known["before"]

    def add_hooks(self) -> None:
        for event, name in HOOKS.items():
            groups = self._container("settings", "hooks", event, like=[])
            ours = our_hooks(self.settings, event)
            for hook in ours:
                hook["command"] = hook_command(name)
            if not ours:
                hook = {"type": "command", "command": hook_command(name), "timeout": HOOK_TIMEOUT_SECONDS}
                groups.append(({"matcher": "Bash"} if event == "PostToolUse" else {}) | {"hooks": [hook]})

    def add_server(self, env: dict[str, str]) -> None:
        python, *options = python_command()
        servers = self._container("state", "mcpServers", like={})
        servers["cachelane"] = {"type": "stdio", "command": python, "args": [*options, "mcp"], "env": env}
        if ALLOW_RULE not in (rules := self._container("settings", "permissions", "allow", like=[])):
            rules.append(ALLOW_RULE)
            self.record.allow_rule = True

    def add_status_line(self) -> bool:
        if "statusLine" not in self.settings.data:
            self.settings.data["statusLine"] = {"type": "command", "command": shell_command("statusline")}
        elif is_ours(self.settings.data["statusLine"]):
            self.settings.data["statusLine"]["command"] = shell_command("statusline")
        return is_ours(self.settings.data["statusLine"])

    def _remove_hooks(self) -> None:
        for event, groups in self.settings.section("hooks", like={}).items():
            if isinstance(groups, list) and our_hooks(self.settings, event):
                for group in groups[:]:
                    hooks = group.get("hooks") if isinstance(group, dict) else None
                    if isinstance(hooks, list) and any(map(is_ours, hooks)):
                        hooks[:] = [hook for hook in hooks if not is_ours(hook)]
                        if not hooks:
                            groups.remove(group)

    def remove_all(self) -> None:
        for name in self.record.env:
            self.restore_variable(name)
        self._remove_hooks()
        if is_ours(self.settings.data.get("statusLine")):
            del self.settings.data["statusLine"]
        if self.record.allow_rule and ALLOW_RULE in (rules := self.settings.section("permissions", "allow", like=[])):
            rules.remove(ALLOW_RULE)
        servers = self.state.section("mcpServers", like={})
        if "cachelane.cli" in str(servers.get("cachelane")):
            del servers["cachelane"]
        for file, *keys in sorted(self.record.created, key=len, reverse=True):
            parent = self._documents[file].section(*keys[:-1], like={})
            if keys and parent.get(keys[-1]) in ({}, []):
                del parent[keys[-1]]


def differences(edit: Editor) -> list[str]:
    """Names each changed setting. Values that are not ours may be secret, so none is shown."""
    lines = []
    for document in edit.settings, edit.state:
        before = Document(document.path).data
        for name, value in document.data.items():
            old = before[name] if isinstance(before.get(name), dict) else {}
            if value != before.get(name):
                lines += [f"  {name}.{key}" for key in {**old, **value} if value.get(key) != old.get(key)]
    return lines
