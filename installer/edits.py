"""CacheLane's edits to Claude Code's settings and state, and their undoing. Nothing here touches a file."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from cachelane.installer.document import Document
from cachelane.store import paths
from cachelane.store.link import python_command
from cachelane.store.standing import MARKETPLACE, PLUGIN_ID

HOOKS = {
    "SessionStart": "session-start",
    "UserPromptSubmit": "pre-turn",
    "Stop": "post-turn",
    "SessionEnd": "session-end",
}
ALLOW_RULE = "mcp__cachelane"
HOOK_TIMEOUT_SECONDS = 15
STATUS_REFRESH_SECONDS = 30  # or its countdown would stand still while the user is idle
_WORD = r"""(?:'[^']*'|"'"|[\w@%+=:,./-])+"""
# The whole command, since one that only includes ours is the user's own.
_OURS = re.compile(
    rf"{_WORD} -P -E -m cachelane\.cli (?:statusline|hook [\w-]+ --installed \|\| (?:true|echo {_WORD}))"
)
_GONE = (
    "CacheLane's program is gone, but Claude Code is still set up for it. Install it again and run "
    "cachelane uninstall, or remove the entries that name cachelane from settings.json."
)


@dataclass
class Record:
    """What the installer changed, as stored in hooks/cachelane.json. `tune` keeps one of its own."""

    format: int = 2
    env: dict[str, dict[str, Any]] = field(default_factory=dict)  # each variable's "ours" and "before"
    created: list[list[str]] = field(default_factory=list)  # the file and keys of each container that we made
    allow_rule: bool = False
    hooks_only: bool = False
    keep_base_url: bool = False
    fixed_route: bool = False
    values: list[dict[str, Any]] = field(default_factory=list)  # each setting's "keys", "ours" and any "before"
    items: list[dict[str, Any]] = field(default_factory=list)  # each list's "keys", and the "item" that we added
    route: dict[str, Any] = field(default_factory=dict)  # the port and upstream, should CacheLane's folder be lost


def shell_command(*arguments: str) -> str:
    """Forward slashes, because Git Bash eats backslashes."""
    python, *options = python_command()
    return shlex.join([python.replace("\\", "/") if re.match(r"\w:\\|\\\\", python) else python, *options, *arguments])


def hook_command(name: str) -> str:
    """A missing program never blocks a prompt, and is named once per session."""
    otherwise = f"echo {shlex.quote(json.dumps({'systemMessage': _GONE}))}" if name == "session-start" else "true"
    return f"{shell_command('hook', name, '--installed')} || {otherwise}"


def hook_group(event: str) -> dict[str, Any]:
    hook = {"type": "command", "command": hook_command(HOOKS[event]), "timeout": HOOK_TIMEOUT_SECONDS}
    return {"hooks": [hook]}


def is_ours(entry: object) -> bool:
    return isinstance(entry, dict) and bool(_OURS.fullmatch(str(entry.get("command"))))


def is_our_server(entry: object) -> bool:
    return isinstance(entry, dict) and entry.get("args") == [*python_command()[1:], "mcp"]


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
        self._remove_hooks(keep=HOOKS)  # such as an earlier release's
        for event, name in HOOKS.items():
            groups = self._container("settings", "hooks", event, like=[])
            ours = our_hooks(self.settings, event)
            for hook in ours:
                hook["command"] = hook_command(name)
            if not ours:
                groups.append(hook_group(event))

    def add_server(self, env: dict[str, str]) -> bool:
        """False if the name is another server's."""
        python, *options = python_command()
        servers = self._container("state", "mcpServers", like={})
        if not is_our_server(servers.setdefault("cachelane", {"args": [*options, "mcp"]})):
            return False
        # `alwaysLoad` has the client wait for it. A conversation that began without expand could never be pruned.
        servers["cachelane"] = {
            "type": "stdio",
            "command": python,
            "args": [*options, "mcp"],
            "env": env,
            "alwaysLoad": True,
        }
        if ALLOW_RULE not in (rules := self._container("settings", "permissions", "allow", like=[])):
            rules.append(ALLOW_RULE)
            self.record.allow_rule = True
        return True

    def add_status_line(self) -> bool:
        line = self.settings.data.setdefault("statusLine", {"type": "command", "command": shell_command("statusline")})
        if is_ours(line):
            line["command"] = shell_command("statusline")
            line.setdefault("refreshInterval", STATUS_REFRESH_SECONDS)
        return is_ours(line)

    def add_plugin(self) -> bool:
        """False if the user has it from a marketplace already."""
        if any(
            on and name.startswith("cachelane@") and name != PLUGIN_ID
            for name, on in self.settings.section("enabledPlugins", like={}).items()
        ):
            return False
        source = {"source": "directory", "path": paths.claude(*paths.PLUGIN)}
        self._container("settings", "extraKnownMarketplaces", like={})[MARKETPLACE] = {"source": source}
        self._container("settings", "enabledPlugins", like={})[PLUGIN_ID] = True
        return True

    def remove_plugin(self) -> None:
        self.settings.section("extraKnownMarketplaces", like={}).pop(MARKETPLACE, None)
        self.settings.section("enabledPlugins", like={}).pop(PLUGIN_ID, None)

    def merge(self, settings: dict[str, Any], *within: str) -> None:
        """Sets each value and adds to each list, in a way that `remove_values` can take back."""
        for key, value in settings.items():
            keys = [*within, key]
            if isinstance(value, dict):
                self.merge(value, *keys)
            elif isinstance(value, list):
                present = self._container("settings", *keys, like=[])
                added = [item for item in value if item not in present]
                present += added
                self.record.items += [{"keys": keys, "item": item} for item in added]
            elif (parent := self._container("settings", *within, like={})).get(key) != value:
                self.record.values.append(
                    {"keys": keys, "ours": value} | ({"before": parent[key]} if key in parent else {})
                )
                parent[key] = value

    def remove_values(self) -> None:
        """Leaves alone whatever the user has changed since."""
        for known in reversed(self.record.values):
            *within, key = known["keys"]
            if (parent := self.settings.section(*within, like={})).get(key) == known["ours"]:
                if "before" in known:
                    parent[key] = known["before"]
                else:
                    del parent[key]
        for known in self.record.items:
            if known["item"] in (present := self.settings.section(*known["keys"], like=[])):
                present.remove(known["item"])
        self.remove_empty_containers()

    def _remove_hooks(self, keep: Container[str] = ()) -> None:
        for event, groups in self.settings.section("hooks", like={}).items():
            if event not in keep and isinstance(groups, list) and our_hooks(self.settings, event):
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
        if is_our_server(servers.get("cachelane")):
            del servers["cachelane"]
        self.remove_plugin()
        self.remove_empty_containers()

    def remove_empty_containers(self) -> None:
        for file, *keys in sorted(self.record.created, key=len, reverse=True):
            parent = self._documents[file].section(*keys[:-1], like={})
            if keys and parent.get(keys[-1]) in ({}, []):
                del parent[keys[-1]]


def differences(edit: Editor) -> list[str]:
    """Names each changed setting. Values that are not ours may be secret, so none is shown."""
    lines = []
    for document in edit.settings, edit.state:
        before = Document(document.path).data
        for name in before | document.data:
            old, new = (side.get(name, {}) for side in (before, document.data))
            if isinstance(old, dict) and isinstance(new, dict):
                lines += [f"  {name}.{key}" for key in old | new if new.get(key) != old.get(key)]
            elif old != new:
                lines.append(f"  {name}")
    return lines
