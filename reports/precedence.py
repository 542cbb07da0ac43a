"""What outranks the user's settings.json, which is where `tune` writes. `tune` imports this before anything heavy."""

from __future__ import annotations

import os

from cachelane.store import client_settings, files, paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

WINDOW = "autoCompactWindow"
EFFORT = "effortLevel"
SUB_AGENT_MODEL = "CLAUDE_CODE_SUBAGENT_MODEL"
SUB_AGENT_MODEL_FORCE = "CLAUDE_CODE_SUBAGENT_MODEL_FORCE"
_NO_CACHE = "DISABLE_PROMPT_CACHING"
_ALIASES = "fable", "opus", "sonnet", "haiku"

# By the name of the change. A key wins from a project's settings or from managed ones.
_KEYS = {
    "ttl": "promptCacheTtl",
    "subagent-ttl": "subagentPromptCacheTtl",
    "window": WINDOW,
    "suggestions": "promptSuggestionEnabled",
    "model": "model",
    "effort": EFFORT,
}
# A variable wins over a key from anywhere: one of these with any value,
_VARIABLES = {
    "ttl": ("CLAUDE_CODE_PROMPT_CACHE_TTL", "CLAUDE_CODE_MESSAGES_PROMPT_CACHE_TTL"),
    "subagent-ttl": ("CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL",),
    "window": ("CLAUDE_CODE_AUTO_COMPACT_WINDOW", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"),
    "suggestions": ("CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION",),
    "model": ("ANTHROPIC_MODEL",),
    "effort": ("CLAUDE_CODE_EFFORT_LEVEL",),
}
# and one of these when it is on.
_SWITCHES = {
    "ttl": ("FORCE_PROMPT_CACHING_5M", _NO_CACHE),
    "subagent-ttl": ("FORCE_PROMPT_CACHING_5M", _NO_CACHE),
    "window": ("DISABLE_AUTO_COMPACT", "DISABLE_COMPACT", "CLAUDE_CODE_DISABLE_1M_CONTEXT"),
}
_BEARS_ON_ADVICE = (
    "CLAUDE_CODE_",
    "CLAUDE_AUTOCOMPACT",
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_",
    "DISABLE_",
    "ENABLE_PROMPT",
    "FORCE_PROMPT",
)


def section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    found = settings.get(key)
    return found if isinstance(found, dict) else {}


def per_model(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The values that `modelSettings` has for this key, by each model's name as it is written there."""
    entries = section(settings, "modelSettings")
    return {model: entries[model][key] for model in entries if key in section(entries, model)}


def project_files(folder: str) -> list[str]:
    if not os.path.isabs(folder) or "\0" in folder:  # it comes from a transcript
        return []
    found = [os.path.join(folder, ".claude", name) for name in ("settings.json", "settings.local.json")]
    return [path for path in found if path != paths.claude("settings.json")]


def _variable_against(change: str, env: Mapping[str, str], is_the_model: Callable[[str], bool]) -> str:
    switches = list(_SWITCHES.get(change, ()))
    if _NO_CACHE in switches:
        switches += [f"{_NO_CACHE}_{alias.upper()}" for alias in _ALIASES if is_the_model(alias)]
    found = [name for name in _VARIABLES.get(change, ()) if env.get(name)]
    found += [name for name in switches if client_settings.is_on(env.get(name))]
    return found[0] if found else ""


def _key_against(change: str, layer: Mapping[str, Any], is_the_model: Callable[[str], bool]) -> str:
    """`layer` outranks the user's settings."""
    env = client_settings.variables(layer)
    if change == "subagent-model":
        return next((name for name in (SUB_AGENT_MODEL, SUB_AGENT_MODEL_FORCE) if name in env), "")
    if change in ("mcp", "agents") and layer.get("allowManagedPermissionRulesOnly"):
        return "allowManagedPermissionRulesOnly"
    if change == "window" and layer.get("autoCompactEnabled") is False:
        return "autoCompactEnabled"
    key = _KEYS.get(change, "")
    if key in layer:
        return key
    for model in per_model(layer, key):
        if is_the_model(model):
            return f"modelSettings.{model}.{key}"
    return _variable_against(change, env, is_the_model)


class Settings:
    """Claude Code's settings as they are now."""

    def __init__(self) -> None:
        layers = client_settings.scopes(os.getcwd())
        personal = [layer for layer in layers if layer[0] != client_settings.PROJECT]
        self.user = files.read_object(paths.claude("settings.json"))
        self.managed = [(place, found) for scope, place, found in layers if scope == client_settings.MANAGED]
        self.personal = client_settings.personal()  # holds in every project
        self.personal["env"] = self._variables(personal)
        self.variables_here = self._variables(layers)
        # Older clients kept this switch with their state.
        older = files.read_object(paths.claude_state()).get("autoCompactEnabled")
        self.compacts = self.personal.get("autoCompactEnabled", older) is not False
        self._projects: dict[str, list[tuple[str, dict[str, Any]]]] = {}

    @staticmethod
    def _variables(layers: list[tuple[str, str, dict[str, Any]]]) -> dict[str, str]:
        env = client_settings.merged(layers)["env"]
        return {name: env[name] for name in sorted(env) if name.startswith(_BEARS_ON_ADVICE)}

    @property
    def personal_layers(self) -> list[dict[str, Any]]:
        """The weakest first."""
        return [self.user, *(layer for _, layer in self.managed)]

    @property
    def stamp(self) -> str:
        return repr((self.user, self.managed, self.personal, self.variables_here, self.compacts))

    @property
    def project_files_read(self) -> list[str]:
        return [path for folder in self._projects for path in project_files(folder)]

    def above_the_user(self, folder: str) -> list[tuple[str, dict[str, Any]]]:
        """Each place that outranks the user's settings in this folder, and its content."""
        if folder not in self._projects:
            self._projects[folder] = [(path, files.read_object(path)) for path in project_files(folder)]
        return [*self.managed, *self._projects[folder]]

    def obstacle(self, change: str, folder: str, is_the_model: Callable[[str], bool]) -> str:
        """What would keep this change from taking effect in this folder, if anything."""
        for place, layer in self.above_the_user(folder):
            if key := _key_against(change, layer, is_the_model):
                return f"{key} in {place}"
        if change == "window" and not self.compacts:
            return "autoCompactEnabled"
        variable = _variable_against(change, self.personal["env"], is_the_model)
        return f"the variable {variable}" if variable else ""
