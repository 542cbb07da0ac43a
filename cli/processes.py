"""Starts a command in this process's place or under it, and ends it with all that it has started."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK"
_FROM_KEYS = "SIGINT", "SIGQUIT", "SIGBREAK"


def _has_the_terminal() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb") as device:
            return os.tcgetpgrp(device.fileno()) == os.getpgrp()
    except OSError:
        return False


def start(command: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    """From now on, this process's signals go to the command."""
    program = shutil.which(command[0]) or command[0]
    child = subprocess.Popen([program, *command[1:]], env=env, close_fds=False)

    def forward(number: int, _: object) -> None:
        is_from_keys = signal.Signals(number).name in _FROM_KEYS and _has_the_terminal()
        if not is_from_keys:  # the terminal has sent those to the command too
            child.send_signal(number)

    for name in _SIGNALS:
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    return child


def wait(child: subprocess.Popen[bytes]) -> int:
    """The exit status, as a shell would give it."""
    status = child.wait()
    return status if status >= 0 else 128 - status


def become(command: list[str], env: dict[str, str]) -> int:
    """Returns only on Windows, where one program cannot replace another."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
        os.execvpe(command[0], command, env)
    return wait(start(command, env))


def _parents() -> dict[int, int]:
    """Each process's parent. A container may have no `ps`, and macOS has no /proc."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            after_name = path.read_bytes().rpartition(b")")[2].split()
            parents[int(path.parent.name)] = int(after_name[1])
    if not parents:
        with suppress(OSError):
            listing = subprocess.run(["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True).stdout
            parents = {int(process): int(parent) for process, parent in map(bytes.split, listing.splitlines())}
    return parents


def end_with_descendants(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is not None:
        return
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True)
        return
    parents = _parents()
    family = [child.pid]
    for member in family:
        family += [process for process, parent in parents.items() if parent == member]
    for member in family:
        with suppress(OSError):
            os.kill(member, signal.SIGTERM)
