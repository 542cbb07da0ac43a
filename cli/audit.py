"""Commands that read transcripts: `audit` and `benchmark compare`."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from cachelane.cli import figures, terminal
from cachelane.core import words
from cachelane.core.models import DEFAULT_MODEL
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.reports import audit, page
from cachelane.reports.audit_index import Options
from cachelane.simulate import sources
from cachelane.store import config as configs
from cachelane.store import paths
from cachelane.store.models import load_models

QUIET_SECONDS, MOST_ROWS = 0.5, 10
MODELLED = "Savings are replayed against a model of the API, not live bills."
_POLICY_NAMES = {
    "direct": "Direct",
    "one_hour": "1-hour setting",
    "prune_every_turn": "Prune every turn",
    "cachelane": "CacheLane",
    "clairvoyant": "Clairvoyant bound",
}


@contextmanager
def _progress(transcripts: list[Path]) -> Iterator[sources.Progress]:
    """A bar appears only on a terminal, and only once the run has taken a while."""
    started, done = time.monotonic(), 0
    update: Callable[..., None] | None = None

    def advance(size: int) -> None:
        nonlocal done, update
        done += size
        if not update and time.monotonic() - started > QUIET_SECONDS and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            update = partial(
                bar.update, bar.add_task("Reading", total=sum(path.stat().st_size for path in transcripts))
            )
        if update:
            update(completed=done)

    with ExitStack() as stack:
        yield advance


def _print_bill(result: dict[str, Any]) -> None:
    classes = (
        (name, f"{count:,}", words.dollars(result["usd_by_token_class"][name]))
        for name, count in result["tokens"].items()
    )
    terminal.table(classes, ("Token class", "Tokens", "Cost"))
    for name in "model", "project", "day":
        rows = result[f"by_{name}"]
        shown = rows[-MOST_ROWS:] if name == "day" else rows[:MOST_ROWS]
        title = name.capitalize() + f" ({MOST_ROWS} of {len(rows)})" * (len(rows) > MOST_ROWS)
        terminal.table(
            ((row[name], f"{row['requests']:,}", words.dollars(row["usd"])) for row in shown),
            (title, "Requests", "Cost"),
        )


def _print(result: dict[str, Any], report: dict[str, Any]) -> None:
    terminal.say(report["title"])
    terminal.table(report["figures"])
    _print_bill(result)
    figures.print_causes(result["rebuilds_by_cause"])
    if result["advice"]:
        terminal.say("", "Advice, best first. Each figure stands alone: they do not add up.")
    for number, advice in enumerate(result["advice"], 1):
        terminal.say(f"{number}. {advice['title']}: saves {words.dollars(advice['usd'])}", f"   {advice['setting']}")
        terminal.say(*[f"   {advice['trade_off']}"] * bool(advice["trade_off"]))
    if result["replay"]:
        terminal.say("", result["replay"]["verdict"], MODELLED)
    if proxied := result["already_proxied_requests"]:
        terminal.say(
            f"Not replayed: {words.counted(proxied, 'request')} that went through CacheLane. See `cachelane stats`."
        )
    if result["unpriced_requests"]:
        terminal.say(f"Requests left out of the dollar figures, for want of a price: {result['unpriced_requests']:,}")


def show(options: Namespace) -> None:
    transcripts = sources.find(options.paths)
    chosen = Options(not options.no_replay, options.login and options.login == "subscription", options.since)
    with _progress(transcripts) as progress:
        result = audit.run(transcripts, configs.load(), chosen, progress)
    if any(skipped := result["skipped"].values()):
        torn, unknown = map(words.counted, skipped, ("torn or malformed line", "record"))
        print(f"Skipped {torn}, and {unknown} of an unknown type.", file=sys.stderr)
    report = page.audited(result)
    written = options.html and figures.write_page(report, options.html)
    if options.json:
        terminal.show_json({key: value for key, value in result.items() if key != "timeline"})
        return
    if result["requests"]:
        _print(result, report)
    else:
        places = ", ".join(options.paths) or paths.claude("projects")
        terminal.say(f"No replies were found in {places}{' since then' * bool(options.since)}.")
    if written:
        terminal.say(f"Wrote {written}")


def show_comparison(options: Namespace) -> None:
    from cachelane.simulate import compare

    transcripts, subscription = sources.find(options.paths), options.login == "subscription"
    ttl = ONE_HOUR if (options.ttl or ("1h" if subscription else "5m")) == "1h" else FIVE_MINUTES
    profile = compare.Profile(options.model or DEFAULT_MODEL, subscription, ttl)
    with _progress(transcripts) as progress:
        result = compare.run(transcripts, configs.load(), load_models(), profile, progress)
    if options.json:
        terminal.show_json(result)
        return
    counts = f"{words.counted(result['sessions'], 'session')} and {words.counted(result['requests'], 'request')}"
    terminal.say(
        f"{counts}, main threads only, priced as {result['model']} with a {result['login']} and a {result['ttl']} cache"
    )
    rows = (
        (
            _POLICY_NAMES[name],
            words.dollars(p["input_usd"]),
            f"{p['saved_pct']}%",
            f"{p['worst_session']:.2f}x",
            p["refetches_per_100"],
        )
        for name, p in result["policies"].items()
    )
    terminal.table(rows, ("Policy", "Input bill", "Saved", "Worst session", "Refetches per 100"))
    terminal.say("", MODELLED)
