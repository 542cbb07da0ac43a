"""`cachelane tune`. An unchanged history is answered from the last result, before anything heavy is imported."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace

from cachelane.cli import terminal
from cachelane.core import VERSION, CacheLaneError, words
from cachelane.store import client_settings, files, paths, transcripts
from cachelane.store import config as configs
from cachelane.store.memo import Memo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAMES = "ttl", "subagent-ttl", "skills", "mcp", "agents", "window", "subagent-model", "suggestions", "effort"


def _worked_out(options: Namespace, current: dict[str, Any], named: list[str], *, has_plugin: bool) -> dict[str, Any]:
    from cachelane.cli import replaying
    from cachelane.reports.trials import Setup
    from cachelane.store.models import load_models

    setup = Setup.of(current, replaying.is_subscription(options), options.model or "", has_plugin=has_plugin)
    _, _, jobs = replaying.take_in(options)
    return replaying.adviser(jobs, load_models(), setup, current).report(named)


def _advice(options: Namespace, named: list[str]) -> dict[str, Any]:
    found = transcripts.find(options.paths)
    current = client_settings.personal()
    has_plugin = False
    if not options.settings_only:
        from cachelane.store.standing import Standing

        has_plugin = not Standing(config := configs.load(), os.getcwd()).no_plugin and not config["proxy.relay_only"]
    question = repr((options.paths, options.login, options.model, options.since, named, has_plugin))
    sources = [*found, paths.own(paths.CONFIG), paths.own(paths.MODELS)]
    stamp = files.digest(repr((VERSION, current, [(path, files.stamp(path)) for path in sources])))
    with Memo("advice") as memo:
        if known := memo.get("last", stamp + question):
            return dict(json.loads(known))
    result = _worked_out(options, current, named, has_plugin=has_plugin) | {"with_plugin": has_plugin}
    with Memo("advice") as memo:
        memo.put("last", stamp + question, json.dumps(result).encode())
    return result


def _print(result: dict[str, Any], *, is_applied: bool) -> None:
    counts = f"{words.counted(result['sessions'], 'session')} and {words.counted(result['requests'], 'request')}"
    if not result["enough_history"]:
        terminal.say(f"{counts} are too little history to advise from. Come back after a few days of work.")
        return
    login, plugin = (
        "a subscription" if result["currency"] == "quota" else "an API key",
        "with" if result["with_plugin"] else "without",
    )
    terminal.say(f"Replayed {counts} on {login} (see --login), {plugin} CacheLane's plugin.")
    terminal.say(*words.change_lines(result), "")
    if result["settings"]:
        total = words.worth({"saved_share": result["saved_share"], "usd": result["saved_usd"]}, result["currency"])
        terminal.say(
            f"What is written {total}."
            if is_applied
            else f"`cachelane tune --apply` writes the first group, which {total}."
        )
    else:
        terminal.say("No free change would save you anything worth the name.")
    terminal.say(words.MODELLED)


def show(options: Namespace) -> None:
    if options.undo:
        from cachelane.installer import tuning

        notes = tuning.undo()
        terminal.show_json({"notes": notes}) if options.json else terminal.say(*notes)
        return
    named = [name for word in options.apply or () for name in word.split(",")]
    options.paths += [word for word in named if word not in NAMES and os.path.exists(word)]  # `--apply PATH`
    if unknown := [word for word in named if word not in NAMES and word not in options.paths]:
        raise CacheLaneError(f"{unknown[0]!r} is neither a file nor one of the changes: {', '.join(NAMES)}")
    result = _advice(options, named := sorted(set(named) & set(NAMES)))
    offered = {change["name"] for change in result["changes"]}
    notes = [
        f"Your history does not speak for {name!r}, so it is not written." for name in named if name not in offered
    ]
    if options.apply is not None and result["settings"]:
        from cachelane.installer import tuning

        notes += tuning.apply(result["settings"])
    if options.json:
        terminal.show_json(result)
    else:
        _print(result, is_applied=options.apply is not None)
    terminal.say(*notes, file=sys.stderr if options.json else sys.stdout)
