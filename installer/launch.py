"""Points one command at a proxy, with no edit to any file of the user's, and never changes where its key goes."""

from __future__ import annotations

import json
import os
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.core.config import Config, upstream_settings
from cachelane.store import client_settings, files, link, network, paths
from cachelane.store.client_settings import BASE_URL, MANAGED, USER

_OWN_FLAG = "--settings"


def _option(command: list[str], name: str) -> tuple[str | None, list[str]]:
    """The option's value, and the command without it."""
    for at, word in enumerate(command):
        if word == "--":
            break
        if word.startswith(f"{name}="):
            return word.partition("=")[2], command[:at] + command[at + 1 :]
        if word == name and command[at + 1 :]:
            return command[at + 1], command[:at] + command[at + 2 :]
    return None, command


def _source(scope: str, path: str) -> str:
    return USER if scope == USER else "local" if path.endswith(".local.json") else scope


class Launch:
    """A settings file's base URL beats the environment's. Claude Code's own command line shows which files it loads;
    of any other command, such as an SDK's, that is unknown."""

    def __init__(self, command: list[str], config: Config, chosen: str | None) -> None:
        self._command, self._given = command, dict[str, Any]()
        self._is_client = os.path.splitext(os.path.basename(command[0]))[0] == "claude"
        layers = self._layers() if self._is_client else client_settings.scopes(os.getcwd())
        named = [(scope, path) for scope, path, layer in layers if BASE_URL in client_settings.variables(layer)]
        self._env: dict[str, str] = client_settings.merged(layers)["env"]
        self.upstream, in_shell = (link.upstream_of(env.get(BASE_URL, ""), config) for env in (self._env, os.environ))
        self._overrides, self.bypass = bool(named), ""  # why requests may not come our way
        is_unsure = not self._is_client and chosen is None and self.upstream != in_shell
        if provider := client_settings.provider(self._env):
            self.bypass = f"Claude Code reaches {provider} without a base URL"
        elif named and named[-1][0] == MANAGED:
            self.bypass = f"your organisation sets the base URL, in {named[-1][1]}"
        elif is_unsure:
            self.bypass = (
                f"{named[-1][1]} names another base URL, which wins if the command loads that file; "
                "--upstream URL settles it"
            )
        if self.bypass:
            self.upstream, self._env, self._overrides = in_shell, dict(os.environ), False
        self.upstream = (self.upstream if chosen is None else chosen).rstrip("/")
        upstream_settings(self.upstream)
        if self.upstream != link.upstream_of(self._env.get(BASE_URL, ""), config) and not self._is_client:
            self._env = dict(os.environ)  # the settings' credentials are for their own upstream
        self.network = network.to(self.upstream, self._env)

    def _layers(self) -> list[tuple[str, str, dict[str, Any]]]:
        sources, given = (_option(self._command, name)[0] for name in ("--setting-sources", _OWN_FLAG))
        if given is not None:
            raw = given.encode(errors="surrogateescape") if given.lstrip().startswith("{") else files.read_bytes(given)
            if raw is None:
                raise CacheLaneError(f"{given}: no such file")
            self._given = files.parse_object(raw, _OWN_FLAG)
        found = client_settings.scopes(os.getcwd())
        own = [layer for layer in found if layer[0] != MANAGED and (sources is None or _source(*layer[:2]) in sources)]
        return [*own, ("flag", _OWN_FLAG, self._given), *(layer for layer in found if layer[0] == MANAGED)]

    def through(self, url: str, scratch: str) -> tuple[list[str], dict[str, str]]:
        """The command and its environment. `scratch` is a private folder that lasts as long as the command."""
        ours = client_settings.needed_beside(url, self.upstream, self._env)
        ours |= {BASE_URL: url, paths.UNDER_RUN: "1"}
        if self._is_client and (self._overrides or "NO_PROXY" in ours):
            path = os.path.join(scratch, "settings.json")
            files.write_atomic(
                path, json.dumps(self._given | {"env": client_settings.variables(self._given) | ours}).encode()
            )
            program, *arguments = _option(self._command, _OWN_FLAG)[1]
            return [program, _OWN_FLAG, path, *arguments], dict(os.environ) | ours
        if self._overrides:  # Claude Code then takes its provider's variables from the environment alone
            kept = {name: value for name, value in self._env.items() if name.startswith("ANTHROPIC_")}
            ours = kept | ours | {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"}
        return self._command, dict(os.environ) | ours
