"""What Claude Code's own settings and variables add up to. Hooks import this module."""

from __future__ import annotations

import os
import sys

from cachelane.core import CacheLaneError
from cachelane.store import files, network, paths, policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

DEFAULT_TRANSCRIPT_DAYS = 30
_SMALLEST_WINDOW = 100_000  # tokens
BASE_URL = "ANTHROPIC_BASE_URL"
ANTHROPIC = "https://api.anthropic.com"
USER = "user"
PROJECT = "project"
MANAGED = "managed"
_PROVIDERS = {
    "MANTLE": "Bedrock Mantle",
    "ANTHROPIC_AWS": "Claude Platform on AWS",
    "BEDROCK": "Bedrock",
    "VERTEX": "Vertex",
    "FOUNDRY": "Foundry",
}
# A custom base URL turns these off.
RESTORED_FEATURES = {
    "ENABLE_TOOL_SEARCH": "true",
    "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING": "1",
    "CLAUDE_CODE_PROPAGATE_TRACEPARENT": "1",
}
HINT_HEADERS = {"CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"}  # they tell side requests from the main thread


def transcript_days() -> float:
    """How long Claude Code keeps a transcript, and so how long a session can be resumed."""
    path = paths.claude("settings.json")
    try:
        days = files.parse_object(files.read_bytes(path) or b"{}", path).get("cleanupPeriodDays")
    except (CacheLaneError, OSError):
        return float("inf")
    return days if isinstance(days, int | float) else DEFAULT_TRANSCRIPT_DAYS


def scopes(folder: str) -> list[tuple[str, str, dict[str, Any]]]:
    """Each place whose settings hold anything, weakest first: its scope, its path and its content."""
    user = paths.claude("settings.json")
    project = [os.path.join(folder, ".claude", name) for name in ("settings.json", "settings.local.json")]
    places = [(USER, user), *((PROJECT, path) for path in project if path != user)]
    own = [(scope, path, found) for scope, path in places if (found := files.read_object(path))]
    return own + [(MANAGED, place, found) for place, found in policy.in_force()]


def variables(settings: Mapping[str, Any]) -> dict[str, str]:
    env = settings.get("env")
    return {name: str(value or "") for name, value in env.items()} if isinstance(env, dict) else {}


def merged(layers: list[tuple[str, str, dict[str, Any]]]) -> dict[str, Any]:
    """Under "env", the variables as Claude Code would have them: the settings beat the shell."""
    settings: dict[str, Any] = {}
    env = dict(os.environ)
    for _, _, layer in layers:
        settings |= layer
        env |= variables(layer)
    return settings | {"env": env}


def personal() -> dict[str, Any]:
    """The settings that hold in every project, with only Claude Code's own variables."""
    settings = merged([layer for layer in scopes(os.sep) if layer[0] != PROJECT])
    ours = "CLAUDE_CODE_", "OTEL_", "CACHELANE_OTLP", "FORCE_PROMPT", "DISABLE_PROMPT", "ENABLE_PROMPT"
    is_paid = has_key(settings["env"], has_helper=bool(settings.get("apiKeyHelper")))
    return settings | {
        "has_key": is_paid,
        "env": {name: value for name, value in sorted(settings["env"].items()) if name.startswith(ours)},
    }


def is_on(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on")


def provider(env: Mapping[str, str]) -> str:
    """A cloud that Claude Code reaches without the base URL, if any."""
    return next((name for switch, name in _PROVIDERS.items() if is_on(env.get(f"CLAUDE_CODE_USE_{switch}"))), "")


def has_key(env: Mapping[str, str], *, has_helper: bool) -> bool:
    """A guess for advice, until the plugin has reported the login. No request depends on it."""
    key = env.get("ANTHROPIC_API_KEY", "")
    token = env.get("ANTHROPIC_AUTH_TOKEN", "")
    if provider(env) or token or has_helper:
        return bool(provider(env)) or not (token or key).startswith("sk-ant-oat")
    state = files.read_object(paths.claude_state())
    answers = state.get("customApiKeyResponses")
    if key and not (isinstance(answers, dict) and key[-20:] in (answers.get("rejected") or ())):
        return not key.startswith("sk-ant-oat")
    return not env.get("CLAUDE_CODE_OAUTH_TOKEN") and _has_a_stored_key(state)


def _has_a_stored_key(state: Mapping[str, Any]) -> bool:
    """That of a Console login. On macOS it is in the Keychain, and the state only shows that someone logged in."""
    if state.get("primaryApiKey"):
        return True
    if sys.platform == "darwin" and state.get("oauthAccount"):
        from cachelane.store import keychain

        return keychain.has_api_key()
    return False


def is_logged_in_to_a_plan() -> bool:
    """A guess, for transcripts that do not name their login."""
    settings = personal()
    state = files.read_object(paths.claude_state())
    has_account = "oauthAccount" in state or os.path.exists(paths.claude(".credentials.json"))
    return not settings["has_key"] and (has_account or "CLAUDE_CODE_OAUTH_TOKEN" in settings["env"])


def fetches_managed_settings() -> bool:
    return bool(policy.from_server())


def features_for(upstream: str, env: Mapping[str, str]) -> dict[str, str]:
    """The variables to set with our base URL. Behind a gateway those features were off, and it may refuse them."""
    wanted = HINT_HEADERS | (RESTORED_FEATURES if upstream == ANTHROPIC else {})
    return {name: value for name, value in wanted.items() if not env.get(name)}


def needed_beside(address: str, upstream: str, env: Mapping[str, str]) -> dict[str, str]:
    """Those variables, and any NO_PROXY that keeps requests for the proxy's address from an outbound one."""
    exempted = network.exempting(env, address)
    return features_for(upstream, env) | ({"NO_PROXY": exempted} if exempted else {})


def own_ttl(settings: Mapping[str, Any], *, sub_agents: bool = False) -> str:
    """ "5m" or "1h" if the user has chosen one. `settings` has the variables under "env"."""
    env = settings["env"]
    if is_on(env.get("FORCE_PROMPT_CACHING_5M")):
        return "5m"
    if sub_agents:
        chosen = env.get("CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL") or settings.get("subagentPromptCacheTtl")
    else:
        chosen = env.get("CLAUDE_CODE_PROMPT_CACHE_TTL") or settings.get("promptCacheTtl")
    if chosen in ("5m", "1h"):
        return str(chosen)
    return "1h" if is_on(env.get("ENABLE_PROMPT_CACHING_1H")) else ""


def own_window(settings: Mapping[str, Any], model: str = "") -> int:
    """The compaction window if the user has chosen one, else 0. Claude Code ignores a small setting."""
    per_model = settings.get("modelSettings")
    per_model = per_model.get(model) if isinstance(per_model, dict) else None
    variable = settings["env"].get("CLAUDE_CODE_AUTO_COMPACT_WINDOW", "")
    if variable.isascii() and variable.isdigit():
        return max(_SMALLEST_WINDOW, int(variable[:9]))
    size = per_model.get("autoCompactWindow") if isinstance(per_model, dict) else None
    size = size or settings.get("autoCompactWindow")
    return size if isinstance(size, int) and size >= _SMALLEST_WINDOW else 0
