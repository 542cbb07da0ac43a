"""What an install adds to the real Claude Code's start, and to each of its tool steps."""

import os
import time
from pathlib import Path
from statistics import median

from cachelane.store import config as configs
from cachelane.store.link import OURS, Daemon
from tests.claude_code import INSIDE, ClaudeCode, can_isolate, tool
from tests.helpers import DONE, Mock, cli, free_port, set_config, wait_until

ROUNDS = 9
STEPS = 30
INSIDE_A_NAMESPACE = INSIDE in os.environ  # before the environment is cleared


def _timed(claude):
    """Seconds until the first request, and from each request to the next."""
    notes = claude.project / "notes.txt"
    notes.write_text("a line\n" * 50 + str(time.time()))
    claude.main += [*([tool("Read", file_path=str(notes), offset=step + 1)] for step in range(STEPS)), DONE]
    since = len(claude.mock.requests)
    began = time.time()
    claude.run("Read it")
    times = [request.at for request in claude.mock.requests[since:] if b'"tools":[{' in request.raw]
    assert len(times) == STEPS + 1
    return times[0] - began, (times[-1] - times[0]) / STEPS


def _stop_the_daemon():
    daemon = Daemon(configs.load())
    daemon.ask("stop")
    wait_until(lambda: daemon.ask()[0] != OURS)


def added_time():
    """Medians of alternating runs of `claude -p`: plain, as the first window, and beside another window."""
    if can_isolate() and not INSIDE_A_NAMESPACE:
        return f"run it as: {INSIDE}=1 unshare -rn python -m benchmarks client"
    home = Path.home()
    (home / "project").mkdir()
    os.chdir(home / "project")
    set_config({"proxy.port": free_port()})
    runs = {"plain": [], "first_window": [], "later_window": []}
    with Mock() as mock:
        claude = ClaudeCode(home, mock)
        _timed(claude)
        for _ in range(ROUNDS):
            runs["plain"].append(_timed(claude))
            cli("install")
            _stop_the_daemon()
            runs["first_window"].append(_timed(claude))
            runs["later_window"].append(_timed(claude))
            _stop_the_daemon()
            cli("uninstall")
    os.chdir(home.parent)
    return {
        name: {"start_ms": round(1000 * median(starts)), "step_ms": round(1000 * median(steps), 1)}
        for name, (starts, steps) in ((name, zip(*timings, strict=True)) for name, timings in runs.items())
    }
