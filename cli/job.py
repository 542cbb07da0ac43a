"""`cachelane run`: one command behind a private proxy. Its input, output, signals and exit status pass through."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import tempfile
from argparse import Namespace
from typing import Any

from cachelane.cli import processes, terminal
from cachelane.core import CacheLaneError, words
from cachelane.core.config import Config
from cachelane.installer import nesting
from cachelane.installer.launch import Launch
from cachelane.installer.nesting import Job
from cachelane.proxy import logs
from cachelane.proxy.bypass import DIAGNOSTICS_FILE, BypassWatch
from cachelane.proxy.private import PrivateProxy
from cachelane.store import config as configs
from cachelane.store import paths

WRONG_USAGE = 2
OVER_BUDGET = 3
CANNOT_RUN = 126
NOT_FOUND = 127
_WATCH_SECONDS = 0.05
_WENT_ROUND = "a Claude Code in this job reached the API without the proxy"


def _say(message: str) -> None:
    terminal.say(f"cachelane: {message}", file=sys.stderr)


def _cannot_run(command: list[str], error: OSError) -> int:
    _say(f"{command[0]} cannot be run: {error.strerror}")
    return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN


async def _supervise(command: list[str], env: dict[str, str], proxy: PrivateProxy, watch: BypassWatch) -> int:
    """Waits for the command. With a budget, one that goes round the proxy is ended."""
    try:
        child = processes.start(command, env)
    except OSError as error:
        return _cannot_run(command, error)
    waiting = asyncio.ensure_future(asyncio.to_thread(processes.wait, child))
    while proxy.allowance and not waiting.done():
        if watch.is_bypassed():
            proxy.allowance.close(_WENT_ROUND)
            processes.end_with_descendants(child)
            await waiting
            return OVER_BUDGET
        await asyncio.wait([waiting], timeout=_WATCH_SECONDS)
    return await waiting


async def _run(launch: Launch, command: list[str], config: Config, budget: float | None, folder: str) -> dict[str, Any]:
    diagnostics = os.path.join(folder, "diagnostics.jsonl")
    watch = BypassWatch(diagnostics)
    proxy = PrivateProxy(config, paths.project_of(os.path.realpath(os.getcwd())), budget, watch)
    url = await proxy.start(launch.upstream, launch.network)
    try:
        upstreams = nesting.upstreams_served(launch, command, config)
        command, env = launch.through(url, folder)
        pins_provider = nesting.PINNED_PROVIDER in env.keys() - os.environ.keys()
        job = Job(url, folder, upstreams, has_budget=budget is not None, pins_provider=pins_provider)
        env |= job.variables() | nesting.path_with_stand_in(folder)
        if job.has_budget or DIAGNOSTICS_FILE not in env:
            env[DIAGNOSTICS_FILE] = diagnostics
        status = await _supervise(command, env, proxy, watch)
    finally:
        figures = await proxy.close()
    figures |= {"budget_usd": budget, "went_round_proxy": watch.is_bypassed()}
    if figures["refused_requests"]:
        _say(f"refused {words.counted(figures['refused_requests'], 'request')}: {proxy.refusal}.")
    if proxy.metrics_problem:
        _say(f"metrics were not delivered: {proxy.metrics_problem}.")
    if inner_refusal := job.refusal():
        _say(f"a Claude Code in this job was not started: {inner_refusal}.")
    has_failed_budget = figures["refused_requests"] or inner_refusal or figures["went_round_proxy"]
    if not status and job.has_budget and has_failed_budget:
        status = OVER_BUDGET
    return figures | {"exit_status": status}


def _tell_what_is_missing(figures: dict[str, Any], launch: Launch) -> None:
    has_run = figures["exit_status"] not in (CANNOT_RUN, NOT_FOUND)
    if has_run and not figures["requests"] and not figures["refused_requests"]:
        _say(
            f"no reply came through the proxy: {launch.bypass}."
            if launch.bypass
            else "no reply came through the proxy."
        )
    if figures["went_round_proxy"]:
        _say(f"{_WENT_ROUND}, and is not counted. Start it as `claude`, or through `cachelane run`.")
    if figures["uncounted_requests"]:
        _say(f"the cost of {words.counted(figures['uncounted_requests'], 'request')} was not reported in full.")
    if not figures.pop("recorded"):
        _say(f"{paths.own(paths.DATABASE)} could not be written, so `stats` and `export` will lack this run.")


def _publish(figures: dict[str, Any], summary: str | None) -> None:
    rows = [*words.money_rows(figures), ("Requests", f"{figures['requests']:,}")]
    if summary:
        with open(summary, "w", encoding="utf-8") as file:
            print(json.dumps(figures, indent=2), file=file)
    elif figures["requests"]:
        _say(f"{words.counted(figures['requests'], 'request')}, paid {rows[0][1]}, {words.saving(figures)}.")
    if page := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(page, "a", encoding="utf-8") as file:
            file.write("\n| CacheLane | |\n|---|---|\n" + "".join(f"| {name} | {value} |\n" for name, value in rows))


def _run_inside_another(command: list[str]) -> int:
    env = dict(os.environ)
    job = Job.around_this_process()
    if job and nesting.is_client(command):
        try:
            command, env = nesting.within(job, command, configs.load_or_last_good())
        except CacheLaneError as error:
            if job.has_budget:
                _say(f"the budget could not be kept: {error}")
                job.note_refusal(str(error))
                return OVER_BUDGET
    try:
        return processes.become(command, env)
    except OSError as error:
        return _cannot_run(command, error)


def run(options: Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        _say("name the command, as in `cachelane run -- claude -p hello`")
        return WRONG_USAGE
    if os.environ.get(paths.UNDER_RUN):
        if options.summary or options.upstream or options.budget is not None:
            raise CacheLaneError("this is inside another `cachelane run`, whose options hold; leave these out")
        return _run_inside_another(command)
    if options.summary:
        open(options.summary, "ab").close()  # fails before anything is spent
    config = configs.load_or_last_good()
    launch = Launch(command, config, options.upstream)
    if launch.bypass and options.budget is not None:
        raise CacheLaneError(f"the budget could not be kept: {launch.bypass}")
    logs.start()
    with tempfile.TemporaryDirectory(prefix="cachelane-", ignore_cleanup_errors=True) as folder:
        figures = asyncio.run(_run(launch, command, config, options.budget, folder))
    _tell_what_is_missing(figures, launch)
    try:
        _publish(figures, options.summary)
    except OSError as error:
        _say(f"the summary could not be written: {error}")
        return int(figures["exit_status"] or 1)
    return int(figures["exit_status"])
