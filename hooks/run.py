"""`cachelane hook EVENT`. It always exits 0, adds nothing to the prompt, decides no permission, and never hangs."""

from __future__ import annotations

import _thread
import json
import os
import sys
import time

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.store import config as configs
from cachelane.store import files, paths

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from cachelane.store.link import Daemon

INPUT_SECONDS = 3
HOOK_SECONDS = 12
RECORDER_SECONDS = 120
LARGEST_INPUT = 64 << 20
RECORD = "record"  # what a hook asks of the process that it leaves behind
_INPUT = "the hook's input"


class _Watchdog:
    def __init__(self, seconds: float) -> None:
        self.allow(seconds)
        _thread.start_new_thread(self._watch, ())

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def _watch(self) -> None:
        while (left := self._deadline - time.monotonic()) > 0:
            time.sleep(left)
        os._exit(0)


def _danger(daemon: Daemon, state: str, url: str) -> str:
    """Why a request to this base URL of ours must not go out, if so."""
    from cachelane.store import link, network

    port = network.host_and_port(url)[1]
    if (state if port == daemon.port else daemon.ask_at(port)[0]) == link.FOREIGN:
        return f"CacheLane: {link.port_conflict(url.split('/')[2])}"
    if network.outbound_proxy(os.environ, url):
        return "CacheLane: your outbound proxy would get this request in clear text. Run `cachelane install` again."
    return ""


def _tell_daemon(event: str, payload: dict[str, Any], config: Config) -> dict[str, Any] | None:
    from cachelane.store import link

    daemon = link.Daemon(config)
    session = str(payload.get("session_id") or "")
    if event == "session-end":
        daemon.ask("session_end", {"session": session}, timeout=1)
        return None
    if event == "post-turn":
        running = [task for task in payload.get("background_tasks") or [] if task.get("status") == "running"]
        delegating = any(task.get("type") != "shell" for task in running)  # a dev server never finishes
        daemon.ask("session", {"session": session, "delegating": delegating}, timeout=1)
        return None
    is_cold = payload.get("prompt_cache_likely_expired") is True
    state, _ = daemon.ensure("session", link.presence(session, config) | {"cold": is_cold})
    if not link.is_ours(url := os.environ.get(link.BASE_URL, ""), config):
        return None
    if danger := _danger(daemon, state, url):
        # Stopping the prompt is the only way to keep the key from going there.
        return {"decision": "block", "reason": danger} if event == "pre-turn" else {"systemMessage": danger}
    problem = "CacheLane's proxy is not running. `cachelane doctor` says why, and how to fix it."
    return {"systemMessage": problem} if state == link.ABSENT else None


def _record(event: str, payload: dict[str, Any]) -> None:
    from cachelane.hooks import recorder

    recorder.record(payload, with_transcript=event in ("post-turn", "session-end"))


def _have_recorded(event: str, raw: bytes) -> None:
    """By a new process, so that Claude Code does not wait. Not by a bare fork, after which macOS's SQLite can crash."""
    from cachelane.store import link

    paths.make_home()
    held = files.lock(paths.own(paths.RECORDER_LOCK), 0.2, shared=True)  # `stats` waits for it
    if sys.platform == "win32":  # where a lock cannot be handed on
        _record(event, files.parse_object(raw, _INPUT))
    else:
        if held is not None:
            os.set_inheritable(held, True)
        _leave_running([*link.python_command(), "hook", RECORD, event], raw)


if sys.platform != "win32":

    def _leave_running(command: list[str], stdin: bytes) -> None:
        """subprocess is slow to import."""
        reading, writing = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, reading, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        os.posix_spawn(command[0], command, os.environ, file_actions=streams, setpgroup=0)
        os.close(reading)
        with open(writing, "wb") as pipe:
            pipe.write(stdin)


def _say(output: dict[str, Any] | None) -> None:
    if output:
        print(json.dumps(output), flush=True)


def _run(event: str, watchdog: _Watchdog) -> None:
    if event not in ("session-start", "pre-turn", "post-turn", "session-end"):
        return
    raw = sys.stdin.buffer.read(LARGEST_INPUT)
    watchdog.allow(HOOK_SECONDS)
    payload = files.parse_object(raw, _INPUT)
    try:
        config = configs.load_or_last_good()
    except CacheLaneError as error:
        _say({"systemMessage": f"CacheLane cannot start: {error}"} if event == "session-start" else None)
        return
    try:  # noqa: SIM105 - contextlib is slow to import
        _say(_tell_daemon(event, payload, config))
    except CacheLaneError:  # the daemon has logged it, and the turn can still be recorded
        pass
    _have_recorded(event, raw)


def _was_purged() -> bool:
    """An open window can go on firing its hooks after an uninstall. They must not bring CacheLane's folder back."""
    if os.path.exists(paths.own(paths.CONFIG)):
        return False
    return b"cachelane.cli hook" not in (files.read_bytes(paths.claude("settings.json")) or b"")


def _answer_the_plugin(watchdog: _Watchdog, *, is_wanted: bool) -> None:
    """Whatever goes wrong, the answer is one JSON object, and leaves the client as if we were not installed."""
    from cachelane.hooks import event

    answer = event.STEP_ASIDE
    try:
        raw = sys.stdin.buffer.read(LARGEST_INPUT)
        watchdog.allow(HOOK_SECONDS)
        if is_wanted:
            answer = event.answer(files.parse_object(raw, "the event"), configs.load_or_last_good())
    finally:
        print(json.dumps(answer), flush=True)


def main(arguments: list[str]) -> NoReturn:
    try:
        # Under `cachelane run`, a private proxy does everything.
        is_wanted = not os.environ.get(paths.UNDER_RUN) and ("--installed" not in arguments or not _was_purged())
        if arguments[0] == "event":
            _answer_the_plugin(_Watchdog(INPUT_SECONDS), is_wanted=is_wanted)
        elif arguments[0] == RECORD:
            _Watchdog(RECORDER_SECONDS)
            _record(arguments[1], files.parse_object(sys.stdin.buffer.read(LARGEST_INPUT), _INPUT))
        elif is_wanted:
            _run(arguments[0], _Watchdog(INPUT_SECONDS))
    finally:
        os._exit(0)
