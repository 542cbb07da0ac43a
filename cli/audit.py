"""Commands that read transcripts: `audit` and `benchmark compare`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from cachelane.cli import progress, terminal
from cachelane.core import words
from cachelane.core.models import DEFAULT_MODEL, ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.reports import audit, history, tables
from cachelane.reports.history import History
from cachelane.simulate.sources import Progress
from cachelane.store import client_settings, paths, transcripts
from cachelane.store import config as configs
from cachelane.store.models import load_models

if TYPE_CHECKING:  # the planner is imported only for a replay
    from cachelane.reports.advice import Adviser
    from cachelane.reports.trials import Setup

_POLICY_NAMES = {
    "direct": "Plain Claude Code",
    "one_hour": "1-hour setting",
    "best_free_setting": "Best free setting",
    "prune_every_turn": "Prune every turn",
    "cachelane": "CacheLane",
    "clairvoyant": "Pings and pruning, in hindsight",
}


def is_subscription(options: Namespace) -> bool | None:
    return bool(options.login == "subscription") if options.login else None


def _reading(found: list[str]) -> AbstractContextManager[Progress]:
    return progress.bar("Reading", sum(map(os.path.getsize, found)))


def read(found: list[str], models: ModelTable, since: float) -> History:
    with _reading(found) as advance:
        past = history.read(found, models, advance, since)
    torn, unknown = past.counts["torn_lines"], past.counts["unknown_records"]
    skipped = [words.counted(torn, "torn or malformed line")] * bool(torn)
    if skipped := skipped + [f"{words.counted(unknown, 'record')} of an unknown type"] * bool(unknown):
        terminal.say(f"Skipped {', and '.join(skipped)}.", file=sys.stderr)
    return past


def adviser(past: History, models: ModelTable, setup: Setup, current: dict[str, Any]) -> Adviser:
    from cachelane.reports import advice, trials

    with progress.bar("Replaying", len(past.rows)) as advance:
        return advice.Adviser(past, trials.run(past, configs.load(), models, setup, advance), setup, current)


def _add_replay(result: dict[str, Any], past: History, models: ModelTable, options: Namespace) -> dict[str, Any]:
    """Returns the advice, as `tune` has it."""
    from cachelane.reports import trials

    current, helped = client_settings.personal(), trials.helped_sessions()
    setup = trials.Setup.of(current, is_subscription(options))
    found = adviser(past, models, setup if options.login or setup.ttl else setup._replace(ttl=None), current)
    advice, fresh = found.report(), [session for session in past.sessions if session not in helped]
    result |= {"replay": found.replay(fresh), "advice": advice["changes"], "advice_currency": advice["currency"]}
    audit.add_savings(result, past, {session: found.saving(session) for session in fresh})
    return advice


def _print_replay(result: dict[str, Any], advice: dict[str, Any]) -> None:
    from cachelane.cli import tune

    terminal.say(*tune.change_lines(advice))
    if not advice["enough_history"]:
        terminal.say("", "That is too little history to advise any setting.")
    if result["replay"]:
        terminal.say("", result["replay"]["verdict"], words.MODELLED)
    if helped := result["already_proxied_requests"]:
        terminal.say(
            f"Not replayed: {words.counted(helped, 'request')} that CacheLane worked on. See `cachelane stats`."
        )


def show(options: Namespace) -> None:
    models = load_models()
    past = read(transcripts.find(options.paths), models, options.since)
    result = audit.bill(past, models)
    if not options.json and result["requests"]:
        since = f", since {words.moment(options.since)}" * bool(options.since)
        terminal.say(f"Audit of {words.counted(result['files'], 'transcript')}{since}")
        terminal.table(tables.audit_figures(result))
        for table in tables.of_audit(result):
            terminal.table(table.rows, table.header)
        sys.stdout.flush()  # the replay takes longer
    elif not options.json:
        places = ", ".join(options.paths) or paths.claude("projects")
        terminal.say(f"No replies were found in {places}{' since then' * bool(options.since)}.")
    if result["usd"] and not options.no_replay:
        advice = _add_replay(result, past, models, options)
        if not options.json:
            _print_replay(result, advice)
    if options.html:
        from cachelane.reports import page

        written = page.write(page.audited(result), options.html)
        terminal.say(f"Wrote {written}", file=sys.stderr if options.json else sys.stdout)
    if options.json:
        terminal.show_json({key: value for key, value in result.items() if key != "timeline"})


def show_comparison(options: Namespace) -> None:
    from cachelane.simulate import compare
    from cachelane.simulate.replay import Profile

    found, subscription = transcripts.find(options.paths), options.login == "subscription"
    ttl = ONE_HOUR if (options.ttl or ("1h" if subscription else "5m")) == "1h" else FIVE_MINUTES
    profile = Profile(subscription, ttl, model=options.model or DEFAULT_MODEL)
    with _reading(found) as advance:
        result = compare.run(found, configs.load(), load_models(), profile, advance)
    if options.json:
        terminal.show_json(result)
        return
    counts = f"{words.counted(result['sessions'], 'session')} and {words.counted(result['requests'], 'request')}"
    terminal.say(f"{counts}, priced as {result['model']} with a {result['login']} and a {result['ttl']} cache")
    saved, title = ("quota_saved_pct", "Quota saved") if subscription else ("saved_pct", "Saved")
    rows = (
        (
            _POLICY_NAMES[name],
            words.dollars(p["usd"]),
            f"{p[saved]}%",
            f"{p['worst_session']:.2f}x",
            p["refetches_per_100"],
        )
        for name, p in result["policies"].items()
    )
    terminal.table(rows, ("Policy", "Whole bill", title, "Worst session", "Extra refetches per 100"))
    best = ", ".join(f"{name} = {value}" for name, value in result["best_free_setting"].items())
    terminal.say("", f"The best free setting is {best}.", words.MODELLED)
