"""What really runs here, from every scope of Claude Code's settings and its provider. Quick commands import this."""

from __future__ import annotations

import os

from cachelane.core import CacheLaneError
from cachelane.store import client_settings, database, files, link, mod_report, network, paths
from cachelane.store.client_settings import BASE_URL, MANAGED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from sqlite3 import Connection
    from typing import Any

    from cachelane.core.config import Config

    Layers = list[tuple[str, str, dict[str, Any]]]

MARKETPLACE = "cachelane-local"
PLUGIN_ID = f"cachelane@{MARKETPLACE}"
NOT_INSTALLED = "it is not installed"
SILENT = "it did not report in the latest session"
GUARDED = "managed settings keep compactions from a user's plugin; an administrator can enable it there"
_GUARD_MOD = "cc-plugin-sec-default@builtin"


def _record() -> dict[str, Any]:
    return files.read_object(paths.claude(*paths.INSTALL_RECORD))


def _named_in(layers: Layers, key: str) -> tuple[str, str, Any]:
    """The scope, file and value of the strongest setting of this key, where `env.NAME` is a variable."""
    for scope, path, layer in reversed(layers):
        source = client_settings.variables(layer) if key.startswith("env.") else layer
        if (name := key.removeprefix("env.")) in source:
            return scope, path, source[name]
    return "", "", None


def _file_that_blocks_mods(layers: Layers) -> str:
    for scope, path, layer in layers:
        found: Any = layer
        for key in "pluginConfigs", _GUARD_MOD, "options", "allowManagedModsOnly":
            found = found.get(key) if isinstance(found, dict) else None
        if scope == MANAGED and found:
            return path
    return ""


def _why_no_plugin(layers: Layers, env: Mapping[str, str]) -> str:
    enabled: dict[str, tuple[Any, str, str]] = {}
    for scope, path, layer in layers:
        if isinstance(plugins := layer.get("enabledPlugins"), dict):
            enabled |= {name: (on, scope, path) for name, on in plugins.items() if name.startswith("cachelane@")}
    if not any(on for on, _, _ in enabled.values()) and "cachelane" not in env.get("CLAUDE_CODE_PLUGIN_DIRS", ""):
        off = next((f"it is turned off in {path}" for _, _, path in enabled.values()), "")
        return off or ("you installed hooks only" if _record().get("hooks_only") else NOT_INSTALLED)
    is_managed = any(on and scope == MANAGED for on, scope, _ in enabled.values())
    if not is_managed and (path := _file_that_blocks_mods(layers)):
        return f"mods cannot load, because {path} sets allowManagedModsOnly"
    for key in (
        ["disableAllHooks"] if is_managed else ["disableAllHooks", "allowManagedHooksOnly", "strictKnownMarketplaces"]
    ):
        scope, path, value = _named_in(layers, key)
        if value not in (None, False) and (scope == MANAGED or key == "disableAllHooks"):
            return f"mods cannot load, because {path} sets {key}"
    if client_settings.is_on(env.get("CLAUDE_CODE_SIMPLE")):
        return "mods cannot load, because CLAUDE_CODE_SIMPLE is set"
    is_lost = set(enabled) == {PLUGIN_ID} and not os.path.isdir(paths.claude(*paths.PLUGIN))
    return f"its folder {paths.claude(*paths.PLUGIN)} is gone" if is_lost else ""


def _last_heard(folder: str) -> tuple[dict[str, Any], float]:
    """The plugin's last report, and when a session has run without it since, if one has."""

    def read(db: Connection) -> tuple[dict[str, Any], float]:
        return mod_report.latest(db, paths.project_of(os.path.realpath(folder))), mod_report.silent_at(db)

    try:
        return database.read(read)
    except CacheLaneError:  # `doctor` names that
        return {}, 0


def _was_installed_since(at: float) -> bool:
    stamp = files.stamp(paths.claude(*paths.PLUGIN, "hooks", "command.js"))
    return bool(stamp and stamp[1] / 1e9 > at)


def _first(*reasons: tuple[object, str]) -> str:
    return next((reason for applies, reason in reasons if applies), "")


class Standing:
    """`no_plugin` and `no_proxy` say why that hand does not run, and are empty if it does.

    The settings say what should run. Once the plugin has reported, its word counts instead.
    """

    def __init__(self, config: Config, folder: str) -> None:
        layers = client_settings.scopes(folder)
        settings = client_settings.merged(layers)
        self.config = config
        self.env = settings["env"]
        self.url = self.env.get(BASE_URL, "")
        self.provider = client_settings.provider(self.env)
        self.upstream = link.upstream_of(self.url, config)
        self.is_fixed = link.is_ours(self.url, config)
        self.report, silent_at = _last_heard(folder)
        if self.report:
            self.has_key = self.report.get("login") == "key"
        else:
            self.has_key = client_settings.has_key(self.env, has_helper=bool(settings.get("apiKeyHelper")))
        self.has_hooks = not settings.get("disableAllHooks") and any(
            "cachelane.cli hook" in str(layer.get("hooks")) for _, _, layer in layers
        )
        self.no_plugin = _why_no_plugin(layers, self.env) or (
            SILENT if silent_at and not _was_installed_since(silent_at) else ""
        )
        self.no_proxy = self._why_no_proxy(layers)
        self.why = self._why_off()

    def _why_no_proxy(self, layers: Layers) -> str:
        if self.provider:
            return f"Claude Code reaches {self.provider} by its own way"
        if self.is_fixed and network.outbound_proxy(self.env, self.url):
            return "Claude Code would send its requests to your outbound proxy instead"
        if self.is_fixed or _record().get("keep_base_url"):
            return ""
        _, path, own = _named_in(layers, f"env.{BASE_URL}")
        if own is not None and _record().get("fixed_route"):
            return f"{path} sets another base URL"
        return "only `install --proxy` and `run` use it"

    def _switch(self, key: str) -> tuple[bool, str]:
        return self.config[key] in (False, "off"), f"{key} is off"

    def _why_off(self) -> dict[str, str]:
        """For each mechanism, why it is off; empty if it is on."""
        said = self.report.get
        needs_plugin = self.no_plugin, "it needs the plugin"
        needs_either = self.no_plugin and self.no_proxy, "it needs the plugin or the proxy"
        disabled = not self.config["features.change_context"], "`cachelane disable` is in force"
        against_the_plugins_pruning = (
            needs_plugin,
            (said("is_guarded"), GUARDED),
            (not mod_report.can_prune(str(said("version", ""))), f"it needs Claude Code {mod_report.PRUNES_FROM}"),
            (said("offers_recall") is False, "the model is not offered cachelane_expand"),
            (said("auto_compaction") is False, "auto-compact is off"),
        )
        against_pruning = disabled, self._switch("pruner.enabled")
        against_summaries = (
            *against_pruning,
            *against_the_plugins_pruning,
            (said("chose_window"), "you have set the compaction window"),
        )
        why = {
            "pings": _first((not self.has_key, "they need an API key"), self._switch("keepalive.policy"), needs_either),
            "compaction at pauses": _first(
                self._switch("compaction.at_pauses"),
                *against_summaries,
                (said("idle_compaction") is False, "idleCompaction is off"),
            ),
            "compaction when large": _first(self._switch("compaction.when_large"), *against_summaries),
            "deferred tools": _first(disabled, self._switch("tools.defer"), needs_plugin),
            "pruning": _first(*against_pruning, *(against_the_plugins_pruning if self.no_proxy else ())),
            "shrinking": _first(disabled, self._switch("compression.enabled"), needs_plugin),
        }
        if refused := said("refused"):
            why["1-hour caching"] = f"Claude Code refused to set {', '.join(map(str, refused))}"
        if self.config["proxy.relay_only"]:
            return dict.fromkeys(why, "`cachelane disable --all` is in force")
        return why

    @property
    def problem(self) -> str:
        """A file of settings that is being ignored."""
        try:
            files.parse_object(files.read_bytes(path := paths.claude("settings.json")) or b"{}", path)
        except (CacheLaneError, OSError) as error:
            return str(error)
        return self.config.problem

    @property
    def running(self) -> str:
        running = []
        if not self.no_plugin and self.report:
            running.append(f"the plugin (in Claude Code {self.report.get('version') or 'of unknown version'})")
        elif not self.no_plugin:
            running.append("the plugin (not heard from yet)")
        if not self.no_proxy:
            upstream = self.config.upstream if _record().get("keep_base_url") else self.upstream
            running.append(f"the proxy (to {upstream})")
        if self.has_hooks:
            running.append("the hooks")
        return ", ".join(running)

    @property
    def hands(self) -> str:
        missing = []
        if self.no_plugin == SILENT:
            missing.append(f" No plugin: {SILENT}; `cachelane doctor` names the fix.")
        elif self.no_plugin:
            missing.append(f" No plugin: {self.no_plugin}.")
        if self.no_proxy:
            missing.append(f" No proxy: {self.no_proxy}.")
        return f"Runs here: {self.running}.{''.join(missing)}" if self.running else f"Nothing runs here.{missing[0]}"

    def switches(self, also_off: Mapping[str, str] | None = None) -> list[str]:
        """Two lines: what is on, and what is off and why."""
        why = {name: reason or (also_off or {}).get(name, "") for name, reason in self.why.items()}
        why |= {name: reason for name, reason in (also_off or {}).items() if name not in why}
        by_reason: dict[str, list[str]] = {}
        for name, reason in why.items():
            by_reason.setdefault(reason, []).append(name)
        on = ", ".join(by_reason.pop("", ["nothing"]))
        return [
            f"On: {on}.",
            f"Off: {'; '.join(', '.join(names) + f' ({reason})' for reason, names in by_reason.items()) or 'nothing'}.",
        ]
