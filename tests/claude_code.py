"""Drives the real Claude Code from npm, against a mock, in a network namespace with only loopback."""

import contextlib
import functools
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pyte
import pytest

from cachelane.formats.rewrite import dump
from cachelane.store import files, mod_report
from tests.helpers import DONE, ROOT, Handler, read, wait_until, write_settings

KEY = "sk-ant-made-up-00000000000000000000"
SUMMARY = b"CRITICAL: Respond with TEXT ONLY"
INSIDE, PREFIX = "CACHELANE_TEST_ISOLATED", Path(os.environ.get("CACHELANE_TEST_CLIENT") or ROOT / ".client")
OLDEST = mod_report.OLDEST_CLIENT
ROWS = 200
STARTING_ENV = dict(os.environ)


@functools.cache
def binary(version="latest"):
    if sys.platform == "win32":
        pytest.skip("Claude Code's Windows build does not start under Wine, so these tests were never ported to it")
    if sys.platform == "darwin" and "CI" not in os.environ:
        pytest.skip("a scratch home does not hide your login in the Keychain from Claude Code")
    prefix = PREFIX if version == "latest" else PREFIX / version
    pattern = "node_modules/@anthropic-ai/claude-code-*/claude*"
    prefix.mkdir(exist_ok=True, parents=True)
    held = files.lock(str(prefix / "fetching.lock"), 600)  # tests run side by side
    try:
        if not any(prefix.glob(pattern)):
            _fetch(version, prefix)
    finally:
        os.close(held)
    return str(min(prefix.glob(pattern), key=lambda path: len(str(path))))


def _fetch(version, prefix):
    if not (npm := shutil.which("npm")):
        pytest.skip("npm is missing, so Claude Code cannot be fetched")
    env = {name: value for name, value in STARTING_ENV.items() if not name.startswith(("ANTHROPIC", "CLAUDE"))}
    command = [npm, "install", "--ignore-scripts", "--prefix", prefix, f"@anthropic-ai/claude-code@{version}"]
    subprocess.run(command, check=True, env=env, capture_output=True)


@functools.cache
def can_isolate():
    return shutil.which("unshare") and not subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode


def raise_loopback():
    import fcntl

    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x49))  # SIOCSIFFLAGS: up, loopback, running


if os.environ.get(INSIDE):
    raise_loopback()


def isolated(test):
    """Runs the test again inside a namespace. Where there are none, the dead HTTPS_PROXY is the only fence."""

    @functools.wraps(test)
    def wrapper(**fixtures):
        binary()
        binary(OLDEST)
        if os.environ.get(INSIDE) or not can_isolate():
            return test(**fixtures)
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        command = ["unshare", "-rn", sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", name]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | {INSIDE: "1"}, capture_output=True, text=True)
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
        return None

    return wrapper


def tool(name, /, **arguments):
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": name, "input": arguments}


def thinking():
    return {"type": "thinking", "thinking": "", "signature": uuid.uuid4().hex}


VERTEX = {
    "CLAUDE_CODE_USE_VERTEX": "1",
    "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
    "CLOUD_ML_REGION": "global",
    "ANTHROPIC_VERTEX_PROJECT_ID": "p",
    "METADATA_SERVER_DETECTION": "none",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def as_vertex(handler):
    if ":streamRawPredict" in handler.path:
        model = handler.path.rpartition("/")[2].partition(":")[0]
        handler.path, handler.raw = "/v1/messages", dump(json.loads(handler.raw) | {"model": model})
    Handler.as_the_api(handler)


def log_in(claude, home, kind):
    """A "subscription", "vertex", or else the key that the client has already."""
    if kind in ("subscription", "vertex"):
        del claude.env["ANTHROPIC_API_KEY"]
    if kind == "vertex":
        claude.mock.default = as_vertex
        write_settings(read(claude.settings) | {"env": VERTEX | {"ANTHROPIC_VERTEX_BASE_URL": claude.mock.url + "/v1"}})
    if kind != "subscription":
        return
    login = {
        "accessToken": "sk-ant-oat01-made-up",
        "expiresAt": 4e12,
        "scopes": ["user:inference"],
        "subscriptionType": "max",
    }
    write_settings({"claudeAiOauth": login}, home / ".claude" / ".credentials.json")


def under_managed_settings(managed, folder):
    """The start of a command line that gives the client an /etc of its own."""
    if not os.environ.get(INSIDE):
        pytest.skip("needs a namespace, to give the client an /etc of its own")
    write_settings(managed, folder / "etc" / "claude-code" / "managed-settings.json")
    return "unshare", "-m", "sh", "-c", 'mount --bind "$0" /etc && exec "$@"', folder / "etc"


class ClaudeCode:
    """`main` and `sub` hold the model's next replies, to the main thread and to sub-agents."""

    def __init__(self, home, mock):
        self.project, self.mock, self.main, self.sub = home / "project", mock, [], []
        self.settings = home / ".claude" / "settings.json"
        self.settings.parent.mkdir(exist_ok=True)
        own = {"env": {"ANTHROPIC_BASE_URL": mock.url}, "permissions": {"allow": ["Read", "Bash", "Agent"]}}
        self.settings.write_text(json.dumps(own, indent=2))
        state = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [KEY[-20:]], "rejected": []},
            "projects": {str(self.project): {"hasTrustDialogAccepted": True}},
        }
        (home / ".claude.json").write_text(json.dumps(state))
        self.env = {name: os.environ[name] for name in ("HOME", "PATH", "HTTPS_PROXY")} | {
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "NO_PROXY": "127.0.0.1",
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "TMPDIR": str(home.parent),
            "DISABLE_AUTOUPDATER": "1",
        }
        mock.model = self._model

    def _model(self, handler):
        if SUMMARY in handler.raw:
            return [{"type": "text", "text": "<summary>Some work was done.</summary>"}]
        if b"only keeps the prompt cache warm" in handler.raw:
            return DONE
        queue = self.sub if handler.headers.get("x-claude-code-agent-id") else self.main
        reply = queue.pop(0) if queue and b'"tools":[{' in handler.raw else DONE
        return reply(handler) if callable(reply) else reply

    @property
    def last_turn(self):
        return next(request for request in reversed(self.mock.requests) if b'"tools":[{' in request.raw)

    def run(self, prompt, *arguments, under=(), version="latest"):
        command = [*under, binary(version), "-p", "--output-format", "json", *arguments]
        done = subprocess.run(command, input=prompt, env=self.env, capture_output=True, text=True, timeout=120)
        assert done.stdout.startswith("{"), done.stdout + done.stderr
        return json.loads(done.stdout)

    def open_window(self):
        return Window(self.env)


class Window:
    """A client that stays open between prompts."""

    def __init__(self, env):
        command = [binary(), "-p", "--verbose", "--input-format", "stream-json", "--output-format", "stream-json"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True)

    def ask(self, prompt):
        print(json.dumps({"type": "user", "message": {"role": "user", "content": prompt}}), file=self.process.stdin)
        self.process.stdin.flush()
        return next(event for event in map(json.loads, self.process.stdout) if event["type"] == "result")

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.process.communicate(timeout=30)


class Screen:
    """The interactive client, on a pseudo-terminal."""

    def __init__(self, env, *arguments, version="latest"):
        import fcntl
        import termios

        self._keys, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", ROWS, 250, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        self._process = subprocess.Popen(
            [binary(version), *arguments], env=env | {"TERM": "xterm"}, start_new_session=True, **streams
        )
        os.close(terminal)
        self._shown = b""
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        with contextlib.suppress(OSError):
            while chunk := os.read(self._keys, 65536):
                self._shown += chunk

    def shows(self, text):
        """Spaces are left out, since the client draws them by moving the cursor."""
        return text.replace(" ", "").encode() in re.sub(rb"\x1b\[[\d;?<>=]*[a-zA-Z]|\s", b"", self._shown)

    def lines(self):
        """What a user would see now, scrollback included."""
        time.sleep(1)
        screen = pyte.HistoryScreen(250, ROWS, history=1000)
        pyte.ByteStream(screen).feed(re.sub(rb"\x1b\[[<>=][\d;]*[a-zA-Z]", b"", self._shown))
        scrolled = ["".join(line[column].data for column in range(250)) for line in screen.history.top]
        return "\n".join(line.rstrip() for line in (*scrolled, *screen.display) if line.strip())

    def wait_for(self, condition):
        try:
            return wait_until((lambda: self.shows(condition)) if isinstance(condition, str) else condition, 60)
        except AssertionError:
            print(re.sub(rb"\x1b\[[\d;?<>=]*[a-zA-Z]", b" ", self._shown[-6000:]).decode(errors="replace"))
            raise

    def type(self, text, enter=True):
        os.write(self._keys, text.encode())
        time.sleep(0.5)  # or it is taken for a paste
        os.write(self._keys, b"\r" * enter)

    def ask(self, claude, prompt):
        """Waits for the end of the turn, whose last reply is made here."""
        answer = f"Answer{uuid.uuid4().hex[:8]}"
        claude.main.append([{"type": "text", "text": answer}])
        self.type(prompt)
        self.wait_for(answer)

    def __enter__(self):
        self.wait_for("\u276f")
        return self

    def __exit__(self, *details):
        self._process.terminate()
        self._process.wait(30)
        os.close(self._keys)
