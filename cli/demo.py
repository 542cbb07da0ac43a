"""`cachelane demo`."""

from argparse import Namespace

from cachelane.cli import demo_run as run
from cachelane.cli import terminal
from cachelane.core import words


def show(options: Namespace) -> None:
    result = run.run()
    if options.json:
        terminal.show_json(result)
        return
    summary, bills = result["stats"], result["usd"]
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
    terminal.say("", "These figures are generated, not yours. `cachelane audit` replays your own transcripts.")
