"""Commands that read transcripts: `audit` and `benchmark compare`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from typing import Any

from cachelane.cli import progress, replaying, terminal
from cachelane.core import words
from cachelane.core.models import DEFAULT_MODEL, ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.reports import advice_words, audit, contents, findings, tables
from cachelane.reports.precedence import Settings
from cachelane.store import config as configs
from cachelane.store import database, paths, transcripts
from cachelane.store.models import load_models

_POLICY_NAMES = {
    "direct": "Plain Claude Code",
    "one_hour": "1-hour setting",
    "best_free_setting": "Best free setting",
    "prune_every_turn": "Prune every turn",
    "cachelane": "CacheLane",
    "clairvoyant": "Pings and pruning, in hindsight",
}


def _replay(
    result: dict[str, Any], jobs: list[contents.Job], models: ModelTable, options: Namespace
) -> tuple[contents.History, dict[str, Any], dict[str, float]]:
    """Adds the replay to the result. Returns what was read, the advice as `tune` has it, and each session's saving."""
    from cachelane.reports import trials

    settings = Settings()
    setup = trials.Setup.of(settings, replaying.is_subscription(options))
    if not options.login and not setup.ttl:
        setup = setup._replace(ttl=None)
    adviser = replaying.adviser(jobs, models, setup, settings)
    advice = adviser.report(named={})
    sessions = adviser.history.sessions
    helped = trials.helped_sessions() & sessions.keys()
    fresh = [session for session in sessions if session not in helped]
    result["replay"] = adviser.replay(fresh)
    result["advice"] = advice["changes"]
    result["advice_currency"] = advice["currency"]
    result["already_proxied_requests"] = sum(sessions[session].requests for session in helped)
    return adviser.history, advice, {session: adviser.saving(session) for session in fresh}


def _print(result: dict[str, Any], sessions: list[dict[str, Any]], options: Namespace) -> None:
    if not result["requests"]:
        places = ", ".join(options.paths) or paths.claude("projects")
        terminal.say(f"No replies were found in {places}{' since then' if options.since else ''}.")
        return
    since = f", since {words.moment(options.since)}" if options.since else ""
    terminal.say(f"Audit of {words.counted(result['files'], 'transcript')}{since}")
    terminal.table(tables.audit_figures(result))
    for finding in findings.of(result)[:1]:
        terminal.say("", finding.headline)
    for table in tables.of_bill(result | {"sessions": sessions}):
        terminal.table(table.rows, table.header)


def _print_replay(result: dict[str, Any], advice: dict[str, Any]) -> None:
    terminal.say(*advice_words.lines(advice))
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
    ledger, scope, jobs = replaying.take_in(options)
    result = database.read(lambda db: audit.bill(db, scope, models), ledger)
    result |= {"replay": None, "already_proxied_requests": 0, "advice": []}
    advice = None
    if result["usd"] and not options.no_replay:
        history, advice, savings = _replay(result, jobs, models, options)
        database.read(lambda db: audit.add_savings(db, scope, result, savings), ledger)
    else:
        history = replaying.read_contents(jobs, models)
    result |= contents.where_it_went(history)
    result |= {name: history.counts[name] for name in ("files", "files_read")}
    result["skipped"] = {name: history.counts[name] for name in ("torn_lines", "unknown_records")}
    if options.json:
        terminal.show_json(result | {"rebuilds": database.read(lambda db: audit.rebuilds(db, scope), ledger)})
    else:
        _print(result, database.read(lambda db: replaying.titled(db, result["sessions"]), ledger), options)
        if advice:
            _print_replay(result, advice)
    if options.html:
        from cachelane.reports import page

        drawn = database.read(lambda db: page.session_charts(db, result, jobs, models), ledger)
        written = page.write(page.audited(result, drawn), options.html)
        terminal.say(f"Wrote {written}", file=sys.stderr if options.json else sys.stdout)


def show_comparison(options: Namespace) -> None:
    from cachelane.simulate import compare
    from cachelane.simulate.replay import Profile

    found = transcripts.find(options.paths)
    subscription = options.login == "subscription"
    ttl = ONE_HOUR if (options.ttl or ("1h" if subscription else "5m")) == "1h" else FIVE_MINUTES
    profile = Profile(subscription, ttl, model=options.model or DEFAULT_MODEL)
    with progress.bar("Reading", sum(map(os.path.getsize, found))) as advance:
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
