"""`cachelane hook event`: takes one of the plugin's events to the daemon, and brings its answer back.

Only this process can see the client's variables, so it adds what they say, and works out the client's base URL.
"""

from __future__ import annotations

import os

from cachelane.core import CacheLaneError
from cachelane.store import client_settings, link, network, paths, routes, standing
from cachelane.store.client_settings import ANTHROPIC, BASE_URL

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

    from cachelane.core.config import Config

STEP_ASIDE: dict[str, Any] = {"step_aside": True}
_OVERRIDES = "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", "CLAUDE_CODE_DISABLE_1M_CONTEXT"


def _has_key(event: dict[str, Any]) -> bool:
    return client_settings.has_key(
        os.environ, has_helper=bool(event.get("has_helper")), interactive=bool(event.get("interactive"))
    )


def _facts(event: dict[str, Any]) -> dict[str, Any]:
    """What the mod's `start` leaves to us. `settings` are the client's own, without their variables."""
    env, settings = os.environ, event["settings"] | {"env": os.environ}
    ttl, window = client_settings.own_ttl(settings), client_settings.own_window(settings, event.get("model", ""))
    is_manual = settings.get("autoCompactEnabled") is False or any(
        client_settings.is_on(env.get(name)) for name in ("DISABLE_AUTO_COMPACT", "DISABLE_COMPACT")
    )
    fixed = ["promptCacheTtl"] * bool(ttl) + ["autoCompactWindow"] * bool(
        window or is_manual or any(map(env.get, _OVERRIDES))
    )
    place = {
        "project": paths.project_of(os.path.realpath(event["cwd"])),
        "transcript": str(event.get("transcript") or ""),
    }
    login = "key" if _has_key(event) else "subscription"
    return {"login": login, "ttl": ttl, "window": window, "fixed": fixed, "never_compacts": is_manual, "place": place}


def _direct(upstream: str) -> dict[str, str | None]:
    return {BASE_URL: None if upstream == ANTHROPIC else upstream}


def stepping_aside() -> dict[str, Any]:
    """The answer when nothing else can be given: a process that we pointed at the proxy goes back to its upstream."""
    route = routes.of(os.environ.get(BASE_URL, ""))
    return STEP_ASIDE | ({"env": _direct(route[1])} if route and not os.environ.get(paths.UNDER_RUN) else {})


def _route(daemon: link.Daemon, config: Config, event: dict[str, Any], login: str) -> dict[str, str | None]:
    """The variables that point this process at the proxy, or away from it. The base URL comes last."""
    env, url = os.environ, os.environ.get(BASE_URL, "")
    upstream, route = link.upstream_of(url, config), routes.of(url)
    is_fixed = link.is_ours(url, config) and not (route and "." in route[0])  # by `install --proxy`
    if is_fixed and network.host_and_port(url)[1] == daemon.port and not network.outbound_proxy(env, url):
        return {}
    if standing.why_unrouted(
        client_settings.scopes(str(event.get("cwd") or os.getcwd())),
        env,
        config,
        upstream,
        has_key=login == "key" and _has_key(event),
    ):
        return _direct(upstream) if link.is_ours(url, config) else {}
    address = config.changed({"proxy.port": daemon.port}).base_url
    wanted = routes.bound(address, daemon.token, upstream, network.to(upstream, env))
    return {**client_settings.needed_beside(address, upstream, env), BASE_URL: wanted}


def answer(event: dict[str, Any], config: Config) -> dict[str, Any]:
    url, daemon, kind = os.environ.get(BASE_URL, ""), link.Daemon(config), event.get("event")
    is_the_mod = "cwd" in event
    if is_the_mod:
        event = event | {"proxied": link.is_ours(url, config)} | (_facts(event) if kind == "start" else {})
    payload = link.presence(str(event.get("session_id") or ""), config) | {"event": event}
    try:
        state, said = (daemon.ask if kind == "end" else daemon.ensure)("event", payload)
    except CacheLaneError:  # the daemon could not read its store, but it still relays
        return {}
    if state != link.OURS:
        return STEP_ASIDE | (
            {"env": _direct(link.upstream_of(url, config))} if is_the_mod and link.is_ours(url, config) else {}
        )
    login, said = said.pop("login", ""), dict(said)
    if is_the_mod and not login and kind != "end":  # its start was lost, so it will send that again
        return STEP_ASIDE
    if is_the_mod and (kind in ("start", "prompt") or (login == "subscription" and event["proxied"])):
        route = _route(daemon, config, event, login)
        said |= {"env": said.get("env", {}) | route, "routed": link.is_ours(route.get(BASE_URL) or "", config)}
    return dict(said)
