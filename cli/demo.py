"""`cachelane demo`."""

import os
from argparse import Namespace

from cachelane.cli import demo_run as run
from cachelane.cli import terminal
from cachelane.core import words
from cachelane.store import client_settings
from cachelane.store import config as configs
from cachelane.store.standing import Standing

_WITH_A_KEY = (
    "With an API key, recorded sessions saved about a third of their bill: more if long and full of pauses, and little "
    "if short."
)
_ON_A_PLAN = (
    "On a subscription, expect far less: recorded sessions saved about 7% of their quota. `cachelane limits` shows "
    "where the rest goes."
)


def _expectation() -> str:
    if Standing(configs.load_or_last_good(), os.getcwd()).has_key:
        return f"You use a key. {_WITH_A_KEY}"
    if client_settings.is_logged_in_to_a_plan():
        return f"You use a subscription. {_ON_A_PLAN}"
    return f"{_WITH_A_KEY} {_ON_A_PLAN}"


def show(options: Namespace) -> None:
    result = run.run()
    if options.json:
        terminal.show_json(result)
        return
    summary = result["stats"]
    bills = result["usd"]
    terminal.say(f"A generated session on {result['model']}, sent through the real proxy to a mock of the API.")
    terminal.table(
        [
            ("Turns", summary["turns"]),
            ("Pings", summary["keepalive_counts"]["pings"]),
            ("Pruned blocks", summary["pruned_blocks"]),
            ("Whole bill, plain Claude Code", words.dollars(bills["direct"])),
            ("Whole bill, with CacheLane", words.dollars(bills["cachelane"])),
            ("Saved", words.percent(result["saved_share"])),
        ]
    )
    terminal.say(
        "", "These figures are generated, not yours.", _expectation(), "`cachelane audit` replays your own sessions."
    )
