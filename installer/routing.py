"""Decides what an install leaves in Claude Code's variables: by default nothing, and with --proxy a fixed route.

No install changes where a key goes. A fixed route to a gateway names that gateway in the base URL itself, so a settings
file that is swapped out and in again still leads where it did.
"""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.core.config import Config, upstream_settings
from cachelane.installer.edits import Editor
from cachelane.store import client_settings, link, paths, routes
from cachelane.store import config as configs
from cachelane.store.client_settings import ANTHROPIC, BASE_URL


@dataclass
class Options:
    dry_run: bool = False
    hooks_only: bool = False
    status_line: bool = False
    keep_base_url: bool = False
    proxy: bool = False


def _environment(edit: Editor) -> dict[str, str]:
    return dict(os.environ) | client_settings.variables({"env": edit.settings.section("env", like={})})


def reclaim(edit: Editor, config: Config) -> None:
    """Makes the record say what our base URL stands in for, should it be lost, or be of another settings file."""
    url, known = str(edit.settings.section("env", like={}).get(BASE_URL)), edit.record.env.get(BASE_URL, {})
    if link.is_ours(url, config) and url not in (known.get("ours"), known.get("was")):
        upstream = link.upstream_of(url, config)
        edit.record.env[BASE_URL] = {"ours": url, "before": None if upstream == ANTHROPIC else upstream}


def _adopted(config: Config) -> list[str]:
    """0.1.0 copied a user's gateway into config.json, which does not make it their choice for any other install."""
    return [other.get("adopted") for other in config.stored.get("installs", {}).values()]


def _destination(edit: Editor, config: Config) -> str:
    """Where this Claude Code's requests are meant to end up."""
    written, known = edit.settings.section("env", like={}), edit.record.env.get(BASE_URL, {})
    url, shell = str(written.get(BASE_URL) or ""), os.environ.get(BASE_URL, "")
    if BASE_URL in written and url not in (known.get("ours"), known.get("was")):
        return url.rstrip("/") or ANTHROPIC  # the user's own
    if shell and not (url and known.get("before")) and not routes.is_plain(shell, config["proxy.port"]):
        return link.upstream_of(shell, config)
    if url:
        return link.upstream_of(url, config)
    return ANTHROPIC if config.upstream in _adopted(config) else config.upstream


def _with_a_free_port(config: Config) -> Config:
    if link.Daemon(config, installing=True).ask_at(config["proxy.port"])[0] != link.FOREIGN:
        return config
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return config.changed({"proxy.port": probe.getsockname()[1]})


def fixed_url(config: Config, upstream: str, token: str) -> str:
    is_default = upstream == ANTHROPIC == config.upstream
    return config.base_url if is_default else routes.bound(config.base_url, token, upstream)


def set_route(edit: Editor, config: Config, upstream: str, token: str) -> None:
    for name, value in client_settings.needed_beside(config.base_url, upstream, _environment(edit)).items():
        edit.set_variable(name, value)
    edit.set_variable(BASE_URL, fixed_url(config, upstream, token))


def _fix_route(edit: Editor, config: Config, upstream: str, token: str) -> tuple[Config, list[str]]:
    env = _environment(edit)
    if provider := client_settings.provider(env):
        raise CacheLaneError(
            f"Claude Code reaches {provider} without the base URL, so a proxy would see nothing. Leave out --proxy."
        )
    if upstream == ANTHROPIC and client_settings.fetches_managed_settings():
        raise CacheLaneError(
            "behind a base URL, Claude Code stops fetching your organisation's managed settings. Leave out --proxy."
        )
    try:
        Config().changed({"proxy.port": config["proxy.port"]} | upstream_settings(upstream))
    except CacheLaneError as error:
        raise CacheLaneError(f"your {BASE_URL} cannot be adopted: {error}") from error
    moved = _with_a_free_port(config)
    set_route(edit, moved, upstream, token)
    return moved, [
        *[f"Another program has port {config['proxy.port']}, so CacheLane takes {moved['proxy.port']}."]
        * (moved is not config),
        "Behind a base URL, Claude Code turns off Remote Control and does not fetch an "
        "organisation's managed settings. "
        "`claude --bare` then needs the proxy to be running: use `cachelane run`.",
    ]


def _leave_route(edit: Editor, config: Config, upstream: str) -> list[str]:
    for name in list(edit.record.env):
        if name != "CACHELANE_HOME":
            edit.restore_variable(name)
            del edit.record.env[name]
    now = _environment(edit).get(BASE_URL, "")
    if (
        upstream == ("" if routes.is_plain(now, config["proxy.port"]) else link.upstream_of(now, config))
        or upstream == ANTHROPIC
    ):
        return []
    edit.set_variable(BASE_URL, upstream)
    return [f"Only CacheLane knew of your upstream, {upstream}, so Claude Code's base URL now names it."]


def plan(edit: Editor, options: Options, token: str) -> tuple[Config, list[str]]:
    """Edits the documents in memory. Returns the config to save, and what to tell the user.

    Several Claude Code folders can share one config, so its `installs` section remembers which need the daemon.
    """
    config, record, folder = configs.load(), edit.record, os.path.realpath(paths.claude())
    reclaim(edit, config)
    record.keep_base_url = (record.keep_base_url or options.keep_base_url) and not options.proxy
    record.hooks_only, record.fixed_route, upstream = options.hooks_only, options.proxy, _destination(edit, config)
    if options.proxy:
        config, notes = _fix_route(edit, config, upstream, token)
    elif record.keep_base_url and not options.hooks_only:
        if BASE_URL in record.env:
            edit.restore_variable(BASE_URL)
        for name, value in client_settings.features_for(config.upstream, _environment(edit)).items():
            edit.set_variable(name, value)
        notes = [f"Your base URL is kept. Point its proxy at {config.base_url}, which sends on to {config.upstream}."]
    else:
        notes = _leave_route(edit, config, upstream)
    installs: dict[str, Any] = config.stored.get("installs", {})
    others = [name for name, other in installs.items() if name != folder and other["routed"] and _is_installed(name)]
    if not others and (options.hooks_only or not all(other["routed"] for other in installs.values())):
        config = config.changed({"features.auto_proxy": not options.hooks_only})
    record.route = config.route
    installs = installs | {folder: installs.get(folder, {"adopted": None}) | {"routed": not options.hooks_only}}
    return Config(config.stored | {"installs": installs}), notes


def _is_installed(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, *paths.INSTALL_RECORD))
