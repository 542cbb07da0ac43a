"""`cachelane run`: one command behind a private proxy. Its input, output, signals and exit status pass through."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from typing import Any

from cachelane.cli import terminal
from cachelane.core import CacheLaneError, words
from cachelane.installer.launch import Launch
from cachelane.proxy import logs
from cachelane.proxy.private import PrivateProxy
from cachelane.store import config as configs
from cachelane.store import paths

WRONG_USAGE, OVER_BUDGET, CANNOT_RUN, NOT_FOUND = 2, 3, 126, 127
_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK"


def _say(message: str) -> None:
    terminal.say(f"cachelane: {message}", file=sys.stderr)


def _has_the_terminal() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb") as device:
            return os.tcgetpgrp(device.fileno()) == os.getpgrp()
    except OSError:
        return False


async def _wait_for(command: list[str], env: dict[str, str]) -> int:
    try:
        child = subprocess.Popen([shutil.which(command[0]) or command[0], *command[1:]], env=env, close_fds=False)
    except OSError as error:
        _say(f"{command[0]} cannot be run: {error.strerror}")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN

    def forward(number: int, _: object) -> None:
        is_from_keys = signal.Signals(number).name in ("SIGINT", "SIGQUIT", "SIGBREAK") and _has_the_terminal()
        if not is_from_keys:  # the terminal has sent those to the command too
            child.send_signal(number)

    for number in filter(None, (getattr(signal, name, None) for name in _SIGNALS)):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    status = await asyncio.to_thread(child.wait)
    return status if status >= 0 else 128 - status


async def _run(launch: Launch, proxy: PrivateProxy) -> dict[str, Any]:
    url = await proxy.start(launch.upstream, launch.network)
    try:
        with tempfile.TemporaryDirectory(prefix="cachelane-") as scratch:
            status = await _wait_for(*launch.through(url, scratch))
    finally:
        figures = await proxy.close()
    return figures | {"exit_status": status or OVER_BUDGET * bool(figures["refused_requests"])}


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


def run(options: Namespace) -> int:
    if not (command := options.command[options.command[:1] == ["--"] :]):
        _say("name the command, as in `cachelane run -- claude -p hello`")
        return WRONG_USAGE
    if os.environ.get(paths.UNDER_RUN):
        if options.summary or options.upstream or options.budget is not None:
            raise CacheLaneError("this is inside another `cachelane run`, whose options hold; leave these out")
        return asyncio.run(_wait_for(command, dict(os.environ)))
    if options.summary:
        open(options.summary, "ab").close()  # fails before anything is spent
    launch = Launch(command, config := configs.load_or_last_good(), options.upstream)
    if launch.bypass and options.budget is not None:
        raise CacheLaneError(f"the budget could not be kept: {launch.bypass}")
    logs.start()
    proxy = PrivateProxy(config, paths.project_of(os.path.realpath(os.getcwd())), options.budget)
    figures = asyncio.run(_run(launch, proxy))
    if figures["refused_requests"]:
        _say(f"refused {words.counted(figures['refused_requests'], 'request')}: {proxy.refusal}.")
    elif not figures["requests"] and figures["exit_status"] not in (CANNOT_RUN, NOT_FOUND):
        _say(f"no reply came through the proxy{': ' * bool(launch.bypass)}{launch.bypass}.")
    if not figures.pop("recorded"):
        _say(f"{paths.own(paths.DATABASE)} could not be written, so `stats` and `export` will lack this run.")
    try:
        _publish(figures, options.summary)
    except OSError as error:
        _say(f"the summary could not be written: {error}")
        return int(figures["exit_status"] or 1)
    return int(figures["exit_status"])
