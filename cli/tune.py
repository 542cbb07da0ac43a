"""`cachelane tune`. An unchanged history is answered from the last result, before anything heavy is imported."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace

from cachelane.cli import terminal
from cachelane.core import VERSION, CacheLaneError, words
from cachelane.reports import advice_words
from cachelane.reports.precedence import Settings
from cachelane.store import config as configs
from cachelane.store import files, paths, transcripts
from cachelane.store.memo import Memo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Named = dict[str, list[str]]  # the changes that the user named, each with any items that they picked of it

WITH_ITEMS = "skills", "mcp", "agents"
NAMES = "ttl", "subagent-ttl", *WITH_ITEMS, "window", "model", "subagent-model", "effort", "suggestions"


def _worked_out(options: Namespace, settings: Settings, named: Named, *, has_plugin: bool) -> dict[str, Any]:
    from cachelane.cli import replaying
    from cachelane.reports.trials import Setup
    from cachelane.store.models import load_models

    setup = Setup.of(settings, replaying.is_subscription(options), options.model or "", has_plugin=has_plugin)
    _, _, jobs = replaying.take_in(options)
    return replaying.adviser(jobs, load_models(), setup, settings).report(named) | {"with_plugin": has_plugin}


def _has_plugin() -> bool:
    from cachelane.store.standing import Standing

    config = configs.load()
    return not Standing(config, os.getcwd()).no_plugin and not config["proxy.relay_only"]


def _stamp(sources: list[str]) -> str:
    return files.digest(repr([(path, files.stamp(path)) for path in sources]))


def _advice(options: Namespace, named: Named) -> dict[str, Any]:
    sources = [*transcripts.find(options.paths), paths.own(paths.CONFIG), paths.own(paths.MODELS)]
    settings = Settings()
    has_plugin = not options.settings_only and _has_plugin()
    question = options.paths, options.login, options.model, options.since, named, has_plugin, os.getcwd()
    stamp = repr((VERSION, question, settings.stamp, _stamp(sources)))
    with Memo("advice") as memo:
        known = memo.get("last", stamp)
    # Only the history says which projects' settings bear on the advice, so they are kept with it.
    if known and (last := json.loads(known))["stamp"] == _stamp(last["project_files"]):
        return dict(last["result"])
    result = _worked_out(options, settings, named, has_plugin=has_plugin)
    last = {"result": result, "project_files": settings.project_files_read}
    last["stamp"] = _stamp(settings.project_files_read)
    with Memo("advice") as memo:
        memo.put("last", stamp, json.dumps(last).encode())
    return result


def _outcome(result: dict[str, Any], *, is_applied: bool) -> list[str]:
    if not result["settings"]:
        if result["changes"]:
            return ["No free change would gain 1%. `--apply` writes one that is your call only if you name it."]
        return ["No change of settings would gain 1%."]
    if not result["saved_share"]:  # all that is written has only a ceiling
        return []
    total = words.worth({"saved_share": result["saved_share"], "usd": result["saved_usd"]}, result["currency"])
    if is_applied:
        return [f"What is written {total}, ceilings aside."]
    return [f"`cachelane tune --apply` writes only what costs you nothing, which {total}."]


def _print(result: dict[str, Any], *, is_applied: bool) -> None:
    counts = f"{words.counted(result['sessions'], 'session')} and {words.counted(result['requests'], 'request')}"
    if not result["enough_history"]:
        terminal.say(f"{counts} are too little history to advise from. Come back after a few days of work.")
        return
    login = "a subscription" if result["currency"] == "quota" else "an API key"
    plugin = "with" if result["with_plugin"] else "without"
    terminal.say(f"Replayed {counts} on {login} (see --login), {plugin} CacheLane's plugin.")
    terminal.say(*advice_words.lines(result), "")
    terminal.say(*_outcome(result, is_applied=is_applied), words.MODELLED)


def _is_a_change(word: str) -> bool:
    name, _, item = word.partition(":")
    return word in NAMES or (name in WITH_ITEMS and bool(item))


def _named(asked: list[str]) -> Named:
    named: Named = {}
    for word in asked:
        name, _, item = word.partition(":")
        named.setdefault(name, [])
        if name not in asked:
            named[name].append(item)
    return named


def _not_written(asked: list[str], result: dict[str, Any]) -> list[str]:
    offered = set()
    for change in result["changes"]:
        offered.add(change["name"])
        offered.update(f"{change['name']}:{item}" for item in change["items"])
    return [
        f"{word!r} is not written: with your history and your settings, it would gain nothing."
        if ":" not in word
        else f"{word!r} is not written: it is in use, is not listed, or would gain nothing."
        for word in asked
        if word not in offered
    ]


def show(options: Namespace) -> None:
    if options.undo:
        from cachelane.installer import tuning

        notes = tuning.undo()
        if options.json:
            terminal.show_json({"notes": notes})
        else:
            terminal.say(*notes)
        return
    asked = []
    for word in (word for argument in options.apply or () for word in argument.split(",")):
        if _is_a_change(word):
            asked.append(word)
        elif os.path.exists(word):  # `--apply PATH`
            options.paths.append(word)
        else:
            raise CacheLaneError(f"{word!r} is neither a file nor one of the changes: {', '.join(NAMES)}")
    asked = sorted(set(asked))
    result = _advice(options, _named(asked))
    notes = _not_written(asked, result)
    if options.apply is not None and result["settings"]:
        from cachelane.installer import tuning

        notes += tuning.apply(result["settings"])
    if options.json:
        terminal.show_json(result)
    else:
        _print(result, is_applied=options.apply is not None)
    terminal.say(*notes, file=sys.stderr if options.json else sys.stdout)
