"""Commands that show and change config.json. The daemon follows the file, so each takes effect at once."""

from __future__ import annotations

import difflib
import json
import os
import time
from argparse import Namespace
from typing import Any

from cachelane.cli import terminal
from cachelane.core import CacheLaneError, words
from cachelane.core import pace as pacing
from cachelane.core.config import SETTINGS, Config, upstream_settings
from cachelane.store import config as configs
from cachelane.store import database, health, link, paths, telemetry
from cachelane.store.standing import Standing


def show(options: Namespace) -> None:
    config = configs.load()
    payload = database.read(lambda db: telemetry.payload(db, time.time()))
    if options.json:
        terminal.show_json(config.values | {"telemetry_payload": payload})
        return
    terminal.say(f"Settings from {paths.own(paths.CONFIG)}")
    terminal.table((key, json.dumps(value, ensure_ascii=False)) for key, value in config.values.items())
    sending = config["telemetry.opt_in"] and config["telemetry.endpoint"]
    state = (
        f"Telemetry sends this to {sending} once a day:"
        if sending
        else "Telemetry is off. With opt_in and an endpoint, it would send only:"
    )
    terminal.say("", state, json.dumps(payload))


def _parsed(key: str, text: str) -> Any:
    if key not in SETTINGS:
        close = difflib.get_close_matches(key, SETTINGS, 1)
        raise CacheLaneError(
            f"there is no setting {key!r}; " + (f"did you mean {close[0]}?" if close else "see `cachelane config`")
        )
    if isinstance(SETTINGS[key][0], str):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text  # the setting's own check says what it expects


def _last_good() -> Config:
    try:
        return configs.load_or_last_good()
    except CacheLaneError:  # `config set` is how a bad value is corrected
        return Config()


def change(options: Namespace) -> None:
    key = options.key
    changes = upstream_settings(options.value) if key == "proxy.upstream" else {key: _parsed(key, options.value)}
    before, moves = _last_good(), key in ("proxy.host", "proxy.port")
    if moves and link.Daemon(moved := before.changed(changes)).ask_at(moved["proxy.port"])[0] == link.FOREIGN:
        raise CacheLaneError(link.port_conflict(moved.base_url))
    if is_upstream := key.startswith("proxy.upstream"):  # from now on it is the user's choice, not an adopted one
        changes |= {
            f"installs.{name}": other | {"adopted": None} for name, other in before.stored.get("installs", {}).items()
        }
    config = configs.change(changes)
    terminal.say(*(f"{name} = {json.dumps(config[name], ensure_ascii=False)}" for name in changes if name in SETTINGS))
    if moves or is_upstream:
        from cachelane.installer import install

        link.Daemon(config).ask("status")  # it opens the new address before any window is sent there
        terminal.say(*install.follow(before, config))


def keepalive(options: Namespace) -> None:
    config = configs.change({"keepalive.policy": options.policy}) if options.policy else configs.load()
    terminal.say(f"Keepalive is {config['keepalive.policy']}.")


def pace(options: Namespace) -> None:
    config = configs.change({"pace.enabled": options.state == "on"}) if options.state else configs.load()
    if config["pace.enabled"]:
        terminal.say(pacing.IS_ON)
    else:
        terminal.say(
            pacing.IS_OFF if options.state else "Pace is off. `cachelane pace on` makes a plan's limit last longer."
        )


def prune(options: Namespace) -> None:
    config = configs.change({"pruner.k": options.k}) if options.k else configs.load()
    terminal.say(f"A result may be pruned after {config['pruner.k']} idle turns, once that pays.")
    if not config.may_prune:
        terminal.say("Pruning is off until `cachelane enable`.")


def globs(options: Namespace) -> None:
    chosen: list[str] = configs.load()[options.key]
    glob = options.glob and os.path.expanduser(options.glob)
    if options.remove and glob not in chosen:
        raise CacheLaneError(f"{glob!r} is not in the list" if glob else "name the glob to remove")
    if options.remove:
        chosen = configs.change({options.key: [other for other in chosen if other != glob]})[options.key]
    elif glob is not None and glob not in chosen:
        chosen = configs.change({options.key: [*chosen, glob]})[options.key]
    terminal.say(*chosen or ["The list is empty."])


def _say_what_is_on(config: Config) -> None:
    standing = Standing(config, os.getcwd())
    terminal.say(standing.hands, *standing.switches())


def disable(options: Namespace) -> None:
    _say_what_is_on(
        configs.change(
            {"proxy.relay_only": True} if options.all else {"pruner.enabled": False, "features.change_context": False}
        )
    )
    count, cost = database.read(lambda db: health.restoring_cost(db, time.time()))
    if count:
        terminal.say(
            f"What was pruned from {words.counted(count, 'warm conversation')} comes back, and caching it again costs "
            f"about {words.dollars(cost)}."
        )
    terminal.say("`cachelane enable` undoes this.")


def enable(_: Namespace) -> None:
    _say_what_is_on(
        configs.change({"proxy.relay_only": False, "pruner.enabled": True, "features.change_context": True})
    )
