"""`explain` and `debug pruner`: what was done with a turn, and why."""

from __future__ import annotations

from argparse import Namespace
from sqlite3 import Connection

from cachelane.cli import terminal, views
from cachelane.cli.stats import read_anywhere, scope_of
from cachelane.core import words
from cachelane.history import titles
from cachelane.store import explain, stats

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BLOCKS_IN_JSON = 10


def _print_plan(turn: dict[str, Any]) -> None:
    terminal.table(
        ((words.REGION_NAMES[name], f"{tokens:,}") for name, tokens in turn["regions"].items()),
        ("Part of the prompt", "Tokens"),
    )
    markers = ((marker["at"], f"{marker['tokens']:,}", marker["ttl"], marker["by"]) for marker in turn["markers"])
    terminal.table(markers, ("Marker", "Prefix", "TTL", "Set by"))
    terminal.table(turn["results"].items(), ("Tool results", "Count"))
    terminal.say(
        "", f"Left out of this request: {turn['pruned_tokens']:,} tokens pruned, {turn['shrunk_tokens']:,} shrunk."
    )
    blocks = (
        (
            block["id"],
            block["tool"],
            f"{block['tokens']:,}",
            block["state"] + (", shrunk" if block["shrunk"] else ""),
            block["path"],
        )
        for block in turn["top_blocks"]
    )
    terminal.table(blocks, ("Block", "Tool", "Tokens", "State", "Path"))


def _turn(db: Connection, options: Namespace) -> dict[str, Any]:
    top_blocks = options.top_blocks or (_BLOCKS_IN_JSON if options.json else 0)
    turn = explain.turn(db, scope_of(db, options, "session"), options.turn, top_blocks)
    [title] = titles.of_turns(stats.transcript_of(db, turn["session_id"]), [turn["at"]])
    return turn | {"title": title}


def show_turn(options: Namespace) -> None:
    turn, _ = read_anywhere(lambda db: _turn(db, options))
    if options.json:
        terminal.show_json(turn)
        return
    terminal.say(
        f"Turn {turn['turn']} of {turn['turns']} in the main thread of {turn['session_id']}, "
        f"{words.moment(turn['at'])}, {turn['model']}"
    )
    if turn["title"]:
        terminal.say(f"Working on: {turn['title']}")
    terminal.say(f"Paid {words.dollars(turn['paid_usd'])}, {words.gain(turn['saved_usd'] or 0)}.")
    if turn["cause"]:
        drift = f" ({turn['drift_kind']})" if turn["drift_kind"] else ""
        terminal.say(f"The cache was written again, for {words.dollars(turn['cause_usd'])}: {turn['cause']}{drift}.")
    terminal.say(*(f"This turn {decision}." for decision in turn.get("decisions", ())))
    predicted = turn.get("predicted", {})
    rows = (
        (
            words.TOKEN_NAMES[name],
            f"{predicted[name]:,}" if name in predicted else "unknown",
            f"{turn['actual'][name]:,}",
        )
        for name in stats.TOKENS[:4]
    )
    terminal.table(rows, ("Tokens", "Predicted", "Actual"))
    if predicted:
        _print_plan(turn)
    else:
        terminal.say("", "No plan is kept for this turn: the proxy did not plan it, or it is too old.")


def show_decisions(options: Namespace) -> None:
    terminal.show_json(views.read(lambda db: explain.recent_decisions(db, options.limit)))
