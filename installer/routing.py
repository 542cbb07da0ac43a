"""Decides where an install sends Claude Code's requests: through the proxy or not, and on to which upstream."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.core.config import Config, upstream_settings
from cachelane.installer import edits
from cachelane.installer.document import Document
from cachelane.installer.edits import BASE_URL, Editor, Record
from cachelane.store import config as configs
from cachelane.store import files, link, paths

ANTHROPIC = Config().upstream
_PLATFORMS = "Bedrock", "Vertex", "Foundry"


@dataclass
class Options:
    dry_run: bool = False
    hooks_only: bool = False
    status_line: bool = False
    keep_base_url: bool = False


def environment(settings: Document) -> dict[str, str]:
    """As Claude Code would see it: the settings beat the shell."""
    return dict(os.environ) | {name: str(value or "") for name, value in settings.section("env", like={}).items()}


def is_own_address(url: str, config: Config, record: Record) -> bool:
    known = record.env.get(BASE_URL, {})
    own = re.fullmatch(rf"http://(?:127\.0\.0\.1|localhost|\[::1\]):{config['proxy.port']}/?", url)
    return bool(own) or url in (known.get("ours"), known.get("was"))


def _users_base_url(edit: Editor, config: Config) -> str:
    candidates = [environment(edit.settings).get(BASE_URL, ""), edit.record.env.get(BASE_URL, {}).get("before")]
    candidates += [os.environ.get(BASE_URL)] * bool(candidates[0])  # unless the settings blank it out
    urls = [url for url in candidates if url and not is_own_address(url, config, edit.record)]
    return "" if edit.record.keep_base_url or not urls else str(urls[0])


def _why_hooks_only(edit: Editor, upstream: str) -> str:
    for platform in _PLATFORMS:
        if environment(edit.settings).get(f"CLAUDE_CODE_USE_{platform.upper()}", "").lower() not in ("", "0", "false"):
            return f"Claude Code reaches {platform} without the base URL, so a proxy would see nothing"
    managed = (files.read_bytes(paths.claude("remote-settings.json")) or b"").strip() not in (b"", b"{}")
    if managed and upstream == ANTHROPIC:
        return "behind a base URL, Claude Code stops fetching your organisation's managed settings"
    return ""


def _upstream(url: str, config: Config, installs: dict[str, Any], *, is_new: bool) -> Config:
    """The user's base URL. Without one, what they configured, but never a gateway that another install adopted."""
    if not url and not (is_new and config.upstream in [other["adopted"] for other in installs.values()]):
        return config
    try:
        return config.changed(upstream_settings(url or ANTHROPIC))
    except CacheLaneError as error:
        raise CacheLaneError(f"your {BASE_URL} cannot be adopted: {error}") from error


def _route(edit: Editor, config: Config) -> list[str]:
    env = environment(edit.settings)
    # Behind a gateway those features were off already, and it may not take them.
    for name, value in (edits.HINT_HEADERS | (edits.RESTORED_FEATURES if config.upstream == ANTHROPIC else {})).items():
        if not env.get(name):
            edit.set_variable(name, value)
    if edit.record.keep_base_url:
        return [f"Your base URL is kept. Point its proxy at {config.base_url}, which sends on to {config.upstream}."]
    if link.is_diverted(env, config):
        for name in [name for name in ("NO_PROXY", "no_proxy") if env.get(name)] or ["NO_PROXY"]:
            edit.set_variable(name, ",".join(filter(None, [env.get(name), config["proxy.host"]])))
    edit.set_variable(BASE_URL, config.base_url)
    return [
        f"Claude Code's requests go through {config.base_url} to {config.upstream}.",
        "Behind any base URL, Claude Code turns off Remote Control and does not fetch an organisation's managed "
        "settings. `cachelane install --hooks-only` keeps both, and records without saving much.",
    ]


def plan(edit: Editor, options: Options) -> tuple[Config, list[str]]:
    """Edits the documents in memory. Returns the config to save, and what to tell the user.

    Several Claude Code folders can share one config, so its `installs` section remembers what each one set.
    """
    config, record, folder = configs.load(), edit.record, os.path.realpath(paths.claude())
    installs: dict[str, Any] = config.stored.get("installs", {})
    others = [name for name, other in installs.items() if name != folder and other["routed"] and _is_installed(name)]
    record.keep_base_url |= options.keep_base_url
    url = "" if options.hooks_only else _users_base_url(edit, config)
    wanted = config if options.hooks_only else _upstream(url, config, installs, is_new=not _is_installed(folder))
    reason = "you asked for it" if options.hooks_only else _why_hooks_only(edit, wanted.upstream)
    record.hooks_only = bool(reason)
    if reason:
        for name in record.env:
            edit.restore_variable(name)
        notes = [f"Hooks only, because {reason}. Turns are recorded and command output is tidied, with no proxy."]
    elif others and wanted.upstream != config.upstream:
        raise CacheLaneError(
            f"the Claude Code in {others[0]} uses this proxy to reach {config.upstream}, and this one needs "
            f"{wanted.upstream}. Give this one its own: set CACHELANE_HOME, and a proxy.port there."
        )
    elif not options.dry_run and link.Daemon(config, installing=True).ask()[0] == link.FOREIGN:
        raise CacheLaneError(link.port_conflict(config))
    else:
        config, notes = wanted, _route(edit, wanted)
    if not others and (reason or not all(other["routed"] for other in installs.values())):
        config = config.changed({"features.auto_proxy": not reason})
    record.route = config.route
    adopted = config.upstream if url and not reason else installs.get(folder, {}).get("adopted")
    installs = installs | {folder: {"routed": not reason, "adopted": adopted if adopted == config.upstream else None}}
    return Config(config.stored | {"installs": installs}), notes


def _is_installed(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, *paths.INSTALL_RECORD))
