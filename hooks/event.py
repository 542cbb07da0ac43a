"""`cachelane hook event`: takes one of the plugin's events to the daemon, and brings its answer back."""

from __future__ import annotations

import os

from cachelane.core import CacheLaneError
from cachelane.store import accounts, link

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

    from cachelane.core.config import Config

STEP_ASIDE: dict[str, Any] = {"step_aside": True}


def _has_a_plans_token() -> bool:
    """Behind a base URL, the client takes such a token for a gateway's key. It must never be used for a ping."""
    return any(
        os.environ.get(name, "").startswith("sk-ant-oat") for name in ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY")
    )


def answer(event: dict[str, Any], config: Config) -> dict[str, Any]:
    if "login" in event and _has_a_plans_token():
        event["login"] = "subscription"
    event["config_folder"] = accounts.config_folder()
    daemon = link.Daemon(config)
    ask = daemon.ask if event.get("event") == "end" else daemon.ensure
    try:
        state, said = ask("event", link.presence(str(event.get("session_id") or ""), config) | {"event": event})
    except CacheLaneError:  # the daemon could not read its store
        return STEP_ASIDE
    return dict(said) if state == link.OURS else STEP_ASIDE
