"""What really runs here, from every scope of Claude Code's settings and its provider. Quick commands import this."""

from __future__ import annotations

import os

from cachelane.core import CacheLaneError
from cachelane.store import client_settings, files, link, network, paths
from cachelane.store.client_settings import ANTHROPIC, BASE_URL, MANAGED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from cachelane.core.config import Config

    Layers = list[tuple[str, str, dict[str, Any]]]

MARKETPLACE = "cachelane-local"
PLUGIN_ID = f"cachelane@{MARKETPLACE}"
NOT_INSTALLED = "it is not installed"


def _record() -> dict[str, Any]:
    return client_settings.read(paths.claude(*paths.INSTALL_RECORD))


def _named_in(layers: Layers, key: str) -> tuple[str, str, Any]:
    """The scope, file and value of the strongest setting of this key, where `env.NAME` is a variable."""
    for scope, path, layer in reversed(layers):
        source = client_settings.variables(layer) if key.startswith("env.") else layer
        if (name := key.removeprefix("env.")) in source:
            return scope, path, source[name]
    return "", "", None


def why_unrouted(layers: Layers, env: Mapping[str, str], config: Config, upstream: str, *, has_key: bool) -> str:
    """Why the plugin does not point a process with these variables at the proxy, if so."""
    scope, path, _ = _named_in(layers, f"env.{BASE_URL}")
    is_plain = upstream.startswith(("http://", "https://")) and upstream.isascii() and not set(upstream) & set("@?#~ ")
    reasons = (
        (f"Claude Code reaches {client_settings.provider(env)} by its own way", client_settings.provider(env)),
        ("no API key is set, and a subscription login never passes through CacheLane", not has_key),
        ("features.plugin_uses_proxy is off", not config["features.plugin_uses_proxy"]),
        ("another proxy sits in front of CacheLane", _record().get("keep_base_url")),
        (f"your organisation sets the base URL, in {path}", scope == MANAGED),
        (
            "behind it, Claude Code would stop fetching your organisation's managed settings",
            upstream == ANTHROPIC and client_settings.fetches_managed_settings(),
        ),
        ("the base URL is not a plain http(s) address", not is_plain or env.get("ANTHROPIC_UNIX_SOCKET")),
    )
    return next((reason for reason, applies in reasons if applies), "")


def _why_no_plugin(layers: Layers, env: Mapping[str, str]) -> str:
    enabled: dict[str, tuple[Any, str, str]] = {}
    for scope, path, layer in layers:
        if isinstance(plugins := layer.get("enabledPlugins"), dict):
            enabled |= {name: (on, scope, path) for name, on in plugins.items() if name.startswith("cachelane@")}
    if not any(on for on, _, _ in enabled.values()) and "cachelane" not in env.get("CLAUDE_CODE_PLUGIN_DIRS", ""):
        off = next((f"it is turned off in {path}" for _, _, path in enabled.values()), "")
        return off or ("you installed hooks only" if _record().get("hooks_only") else NOT_INSTALLED)
    is_managed = any(on and scope == MANAGED for on, scope, _ in enabled.values())
    for key in (
        "disableAllHooks",
        *["allowManagedModsOnly", "allowManagedHooksOnly", "strictKnownMarketplaces"] * (not is_managed),
    ):
        scope, path, value = _named_in(layers, key)
        if value not in (None, False) and (scope == MANAGED or key == "disableAllHooks"):
            return f"mods cannot load, because {path} sets {key}"
    if client_settings.is_on(env.get("CLAUDE_CODE_SIMPLE")):
        return "mods cannot load, because CLAUDE_CODE_SIMPLE is set"
    is_lost = set(enabled) == {PLUGIN_ID} and not os.path.isdir(paths.claude(*paths.PLUGIN))
    return f"its folder {paths.claude(*paths.PLUGIN)} is gone" * is_lost


class Standing:
    """`no_plugin` and `no_proxy` say why that hand does not run, and are empty if it does."""

    def __init__(self, config: Config, folder: str, layers: Layers | None = None) -> None:
        layers = client_settings.scopes(folder) if layers is None else layers
        settings, self.config = client_settings.merged(layers), config
        env = self.env = settings["env"]
        self.url, self.provider = env.get(BASE_URL, ""), client_settings.provider(env)
        self.upstream, self.is_fixed = link.upstream_of(self.url, config), link.is_ours(self.url, config)
        self.has_key = client_settings.has_key(env, has_helper=bool(settings.get("apiKeyHelper")), interactive=True)
        self.has_hooks = not settings.get("disableAllHooks") and any(
            "cachelane.cli hook" in str(layer.get("hooks")) for _, _, layer in layers
        )
        self.no_plugin = _why_no_plugin(layers, env)
        self.no_proxy = why_unrouted(layers, env, config, self.upstream, has_key=self.has_key)
        if not self.provider and (self.is_fixed or _record().get("keep_base_url")):
            is_diverted = self.is_fixed and self.no_plugin and network.outbound_proxy(env, self.url)
            self.no_proxy = "Claude Code would send its requests to your outbound proxy instead" * bool(is_diverted)
        elif self.no_plugin and not self.provider:
            _, path, own = _named_in(layers, f"env.{BASE_URL}")
            self.no_proxy = (
                f"{path} sets another base URL"
                if own is not None and _record().get("fixed_route")
                else "nothing points Claude Code at it"
            )
        self.why = self._why_off(settings)

    def _why_off(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """For each mechanism, why it is off; empty if it is on."""
        config, plugin, proxy = (
            self.config,
            self.no_plugin and "it needs the plugin",
            self.no_proxy and "it needs the proxy",
        )

        def switch(key: str) -> str:
            return f"{key} is off" * (config[key] in (False, "off"))

        by_hand = "auto-compact is off" * (settings.get("autoCompactEnabled") is False)
        why = {
            "pings": "they need an API key" * (not self.has_key)
            or switch("keepalive.policy")
            or (plugin and proxy and "it needs the plugin or the proxy"),
            "compaction at pauses": switch("compaction.at_pauses") or plugin or by_hand,
            "deferred tools": switch("tools.defer") or plugin,
            "pruning": switch("pruner.enabled") or proxy,
            "shrinking": switch("compression.enabled") or "it needs the hooks" * (not self.has_hooks),
        }
        return dict.fromkeys(why, "`cachelane disable --all` is in force") if config["proxy.relay_only"] else why

    @property
    def problem(self) -> str:
        """A file of settings that is being ignored."""
        try:
            files.parse_object(files.read_bytes(path := paths.claude("settings.json")) or b"{}", path)
        except (CacheLaneError, OSError) as error:
            return str(error)
        return self.config.problem

    @property
    def hands(self) -> str:
        to = f"the proxy (to {self.upstream if not _record().get('keep_base_url') else self.config.upstream})"
        running = ["the plugin"] * (not self.no_plugin) + [to] * (not self.no_proxy) + ["the hooks"] * self.has_hooks
        missing = [f" No {name}: {why}." for name, why in (("plugin", self.no_plugin), ("proxy", self.no_proxy)) if why]
        return f"Runs here: {', '.join(running)}.{''.join(missing)}" if running else f"Nothing runs here.{missing[0]}"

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
