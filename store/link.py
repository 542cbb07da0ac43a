"""How hooks and commands find, check, start and talk to the daemon. On a hook's path, so it imports little."""

from __future__ import annotations

import _socket  # socket itself takes as long to import as the rest of a hook takes to run
import json
import os
import sys
import time

from cachelane.core import VERSION
from cachelane.store import files, paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from cachelane.core.config import Config

CONTROL = "/_cachelane/"
OURS, ABSENT, FOREIGN, SILENT = "ours", "absent", "foreign", "silent"
START_SECONDS = 8
_LARGEST_HELLO = 1 << 16


def proof(token: str, challenge: str, port: int) -> str:
    """Shows that the listener knows the token, without revealing it. The port stops a stranger relaying it."""
    from _blake2 import blake2s  # hashlib would load OpenSSL

    return str(blake2s(f"{port} {challenge}".encode(), key=token.encode()[:32]).hexdigest())


def python_command() -> list[str]:
    """-P keeps the project's own files from shadowing a module, and -E its PYTHONPATH."""
    return [sys.executable, "-P", "-E", "-m", "cachelane.cli"]


def port_conflict(config: Config) -> str:
    return (
        f"Another program is listening on {config.base_url}, where CacheLane should be, and would receive your API "
        "key. Stop that program, or move CacheLane with `cachelane config set proxy.port PORT`."
    )


def is_diverted(env: Mapping[str, str], config: Config) -> bool:
    """Claude Code sends even a loopback request to an outbound proxy, key and all, unless NO_PROXY lists it."""
    host, bypassed = config["proxy.host"], (env.get("no_proxy") or env.get("NO_PROXY") or "").replace(",", " ").split()
    has_proxy = any(env.get(name) for name in ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"))
    return has_proxy and not {"*", host, f"{host}:{config['proxy.port']}"} & set(bypassed)


def _release(version: object) -> list[int]:
    return [int(part) for part in str(version).split(".") if part.isdigit()]


class Daemon:
    def __init__(self, config: Config, *, installing: bool = False) -> None:
        self.config, self._installing, self._token = config, installing, ""
        self.hello: dict[str, Any] = {}

    def _port_in_use(self) -> int | None:
        """The port of the daemon that holds the lock, which `proxy --port` may have moved."""
        recorded = files.read_bytes(paths.own(paths.DAEMON_PORT)) or b""
        return int(recorded) if recorded.isdigit() and not files.is_free(paths.own(paths.DAEMON_LOCK)) else None

    def _exchange(self, link: _socket.socket, name: str, payload: object, token: str = "") -> Any:
        body = json.dumps(payload).encode()
        head = f"POST {CONTROL}{name} HTTP/1.1\r\nhost: localhost\r\nx-cachelane-token: {token}\r\n"
        link.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        received, end, deadline = bytearray(), None, time.monotonic() + (link.gettimeout() or 0)
        while end is None or len(received) < end:
            chunk = link.recv(1 << 20)
            received += chunk
            if not chunk or (not token and (len(received) > _LARGEST_HELLO or time.monotonic() > deadline)):
                raise ValueError("not an answer")
            if end is None and (start := received.find(b"\r\n\r\n") + 4) > 3:
                end = start + int(received[:start].partition(b"content-length:")[2].partition(b"\r")[0])
        if not received.startswith(b"HTTP/1.1 200"):
            raise ValueError("refused")
        return json.loads(received[start:])

    def _ask(self, port: int, name: str, payload: object, timeout: float) -> tuple[str, Any]:
        host = self.config["proxy.host"]
        link = _socket.socket(_socket.AF_INET6 if ":" in host else _socket.AF_INET)
        try:
            link.settimeout(timeout)
            try:
                link.connect((host.encode(), port))  # a str would import the IDNA codec
            except OSError:
                return ABSENT, None
            try:
                challenge = os.urandom(16).hex()
                hello = self._exchange(link, "hello", {"challenge": challenge, "installing": self._installing})
                # After a purge the file is gone, and windows that are still open go on with the token they know.
                token = (files.read_bytes(paths.own(paths.TOKEN)) or b"").decode() or self._token
                if token and isinstance(hello, dict) and hello.get("proof") == proof(token, challenge, port):
                    self.hello, self._token = hello, token
                    return OURS, self._exchange(link, name, payload, token) if name else hello
            except (OSError, ValueError):
                pass
            return SILENT if self._port_in_use() == port else FOREIGN, None
        finally:
            link.close()

    def ask(self, name: str = "", payload: object = None, timeout: float = 2) -> tuple[str, Any]:
        """Who is listening, and the answer if it is our daemon. Nothing but a random challenge goes to anyone else."""
        state, answer = self._ask(self.config["proxy.port"], name, payload or {}, timeout)
        if state == ABSENT and (port := self._port_in_use()):
            return self._ask(port, name, payload or {}, timeout)
        return state, answer

    def ensure(self, name: str = "", payload: object = None) -> str:
        """Asks, after starting the daemon or replacing an older one if the config allows."""
        state, _ = self.ask(name, payload)
        if not self.config["features.auto_proxy"]:
            return state
        if state == OURS and self.hello["detached"] and _release(self.hello["version"]) < _release(VERSION):
            self.ask("stop")
            state = ABSENT
        if state != ABSENT:
            return state
        paths.make_home()
        deadline = time.monotonic() + START_SECONDS
        starting = files.lock(paths.own(paths.START_LOCK), START_SECONDS)  # many hooks at once start one daemon
        try:
            state, _ = self.ask(name, payload)
            child = self._spawn() if state == ABSENT else None
            while child and state == ABSENT and child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
                state, _ = self.ask(name, payload)
            return state
        finally:
            if starting is not None:
                os.close(starting)

    def _spawn(self) -> Any:
        import subprocess

        # The daemon serves every window, so it must not keep one window's key or folder.
        keep = "CLAUDE_CONFIG_DIR"
        env = {k: v for k, v in os.environ.items() if k == keep or not k.startswith(("ANTHROPIC_", "CLAUDE"))}
        flags = 0
        if sys.platform == "win32":
            flags = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(
            [*python_command(), "proxy", "--detached"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=os.path.abspath(os.sep),
            env=env | {"CACHELANE_HOME": paths.home()},
            start_new_session=True,
            creationflags=flags,
        )
