"""The settings: their keys, defaults and checks."""

from __future__ import annotations

import json
import re

from cachelane.core import CacheLaneError

TYPE_CHECKING = False  # typing is slow to import in a hook
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Rule = tuple[str, Callable[[Any], object]]

LOOPBACK = ("127.0.0.1", "localhost", "::1")
UPSTREAM_KEYS = ("proxy.upstream_host", "proxy.upstream_port", "proxy.upstream_ssl", "proxy.upstream_path_prefix")
SHRINKERS = ("repeats", "terminal", "identical_lines", "json_whitespace")
MODES: dict[str, dict[str, Any]] = {"on": {}, "keep": {"pruner.enabled": False}, "off": {"proxy.relay_only": True}}


def _whole(low: int, high: int) -> Rule:
    return f"a whole number from {low} to {high}", lambda value: type(value) is int and low <= value <= high


def _one_of(*choices: str) -> Rule:
    return "one of " + ", ".join(choices), lambda value: value in choices


def _text(description: str, pattern: str) -> Rule:
    return description, lambda value: isinstance(value, str) and re.fullmatch(pattern, value)


_SWITCH: Rule = "true or false", lambda value: isinstance(value, bool)
_GLOBS: Rule = (
    'a JSON list of globs, such as ["*.sql"]',
    lambda value: isinstance(value, list) and all(g and isinstance(g, str) for g in value),
)

SETTINGS: dict[str, tuple[Any, Rule]] = {
    "pruner.enabled": (True, _SWITCH),
    "pruner.k": (3, _whole(1, 1000)),
    "keepalive.policy": ("auto", _one_of("off", "static", "adaptive", "auto")),
    "keepalive.interval_seconds": (150, _whole(1, 3600)),
    "keepalive.idle_threshold_seconds": (240, _whole(1, 3600)),
    "keepalive.large_prefix_threshold_tokens": (50_000, _whole(0, 10_000_000)),
    "classification.pin": ([], _GLOBS),
    "classification.exclude": ([], _GLOBS),
    "proxy.host": ("127.0.0.1", _one_of(*LOOPBACK)),
    "proxy.port": (7332, _whole(1, 65535)),
    "proxy.upstream_host": (
        "api.anthropic.com",
        _text("a host name or address", r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,}"),
    ),
    "proxy.upstream_port": (443, _whole(1, 65535)),
    "proxy.upstream_ssl": (True, _SWITCH),
    "proxy.upstream_path_prefix": ("", _text("a URL path such as /anthropic", r"[A-Za-z0-9/._~%!$&'()*+,;=:@-]*")),
    "proxy.cache_ttl": ("auto", _one_of("auto", "5m", "1h")),
    "proxy.relay_only": (False, _SWITCH),
    "thresholds.cache_min_tokens": (1024, _whole(0, 10_000_000)),
    "compaction.at_pauses": (True, _SWITCH),
    "compaction.when_large": (True, _SWITCH),
    "tools.defer": (True, _SWITCH),
    "pace.enabled": (False, _SWITCH),
    "features.change_context": (True, _SWITCH),
    "features.auto_proxy": (True, _SWITCH),
    "compression.enabled": (True, _SWITCH),
    **{f"compression.{name}": (True, _SWITCH) for name in SHRINKERS},
    "telemetry.opt_in": (False, _SWITCH),
    "telemetry.otlp": (False, _SWITCH),
    "telemetry.endpoint": ("", _text("an http(s) URL, or empty", r"(https?://\S+)?")),
}


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


class Config:
    """Checked settings by dotted key. `stored` is the file's content, unknown keys included."""

    def __init__(self, stored: dict[str, Any] | None = None, problem: str = "") -> None:
        self.stored = stored or {}
        self.problem = problem  # why the last good copy is in use
        self.values: dict[str, Any] = {}
        self._in_mode: dict[str, Config] = {}
        for key, (default, (expected, accepts)) in SETTINGS.items():
            section, name = key.split(".")
            group = self.stored.get(section, {})
            if not isinstance(group, dict):
                raise CacheLaneError(f"{section} must be an object")
            value = self.values[key] = group.get(name, default)
            if not accepts(value):
                raise CacheLaneError(f"{key} must be {expected}, not {json.dumps(value)[:80]}")
        if self["proxy.upstream_host"] in LOOPBACK and self["proxy.upstream_port"] == self["proxy.port"]:
            raise CacheLaneError(f"the upstream {self.upstream} is CacheLane's own address")

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def changed(self, changes: dict[str, Any]) -> Config:
        return with_changes(self.stored, changes)

    def in_mode(self, mode: str) -> Config:
        """These settings, for a session in which the user typed `/cachelane MODE`."""
        if mode not in self._in_mode:
            self._in_mode[mode] = self.changed(MODES[mode]) if MODES.get(mode) else self
        return self._in_mode[mode]

    @property
    def base_url(self) -> str:
        return f"http://{_bracketed(self['proxy.host'])}:{self['proxy.port']}"

    @property
    def upstream(self) -> str:
        host, port, secure, prefix = (self[key] for key in UPSTREAM_KEYS)
        authority = _bracketed(host) + ("" if port == (443 if secure else 80) else f":{port}")
        return f"{'https' if secure else 'http'}://{authority}/{prefix.strip('/')}".rstrip("/")

    @property
    def route(self) -> dict[str, Any]:
        return {key: self[key] for key in (*UPSTREAM_KEYS, "proxy.port")}

    @property
    def may_change_context(self) -> bool:
        return bool(self["features.change_context"] and not self["proxy.relay_only"])

    @property
    def may_prune(self) -> bool:
        return bool(self.may_change_context and self["pruner.enabled"])

    @property
    def shrinkers(self) -> list[str]:
        enabled = self.may_change_context and self["compression.enabled"]
        return [name for name in SHRINKERS if enabled and self[f"compression.{name}"]]


def with_changes(stored: dict[str, Any], changes: dict[str, Any]) -> Config:
    stored = dict(stored)
    for key, value in changes.items():
        section, name = key.split(".", 1)
        stored[section] = (stored[section] if isinstance(stored.get(section), dict) else {}) | {name: value}
    return Config(stored)


def upstream_settings(url: str) -> dict[str, Any]:
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError as error:
        raise CacheLaneError(f"the upstream is not a valid URL: {error}") from error
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise CacheLaneError("the upstream must be a URL that starts with http:// or https://")
    if parts.username or parts.query:
        raise CacheLaneError("the upstream URL must not hold credentials or a query; send those as headers")
    secure = parts.scheme == "https"
    values = parts.hostname, port or (443 if secure else 80), secure, parts.path.rstrip("/")
    return dict(zip(UPSTREAM_KEYS, values, strict=True))
