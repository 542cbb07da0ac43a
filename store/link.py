"""How hooks and commands find, check, start and talk to the daemon. On a hook's path, so it imports little."""

from __future__ import annotations

import _socket  # socket itself takes as long to import as the rest of a hook takes to run
import json
import os
import sys
import time

from cachelane.core import VERSION, CacheLaneError, release
from cachelane.store import files, network, paths, routes
from cachelane.store.client_settings import ANTHROPIC
from cachelane.store.client_settings import BASE_URL as BASE_URL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from cachelane.core.config import Config

CONTROL = "/_cachelane/"
OURS = "ours"
ABSENT = "absent"
FOREIGN = "foreign"
SILENT = "silent"
START_SECONDS = 8
# Windows takes two seconds to refuse a connection, even on loopback, where a listener accepts at once.
_CONNECT_SECONDS = 0.25 if sys.platform == "win32" else float("inf")
_LARGEST_HELLO = 1 << 16


class Refused(CacheLaneError):
    """Our own daemon could not do what it was asked."""


def proof(token: str, challenge: str, port: int) -> str:
    """Shows that the listener knows the token, without revealing it. The port stops a stranger relaying it."""
    return routes.sign(token, f"{port} {challenge}")


def read_token() -> str:
    return (files.read_bytes(paths.own(paths.TOKEN)) or b"").decode("latin-1").strip()


def make_token() -> str:
    """The secret that the daemon and its callers share."""
    if not ((token := read_token()).isascii() and token.isalnum()):
        paths.make_home()
        files.write_atomic(paths.own(paths.TOKEN), (token := os.urandom(16).hex()).encode())
    return token


def python_command() -> list[str]:
    """-P keeps the project's own files from shadowing a module, and -E its PYTHONPATH."""
    return [sys.executable, "-P", "-E", "-m", "cachelane.cli"]


def port_conflict(address: str) -> str:
    return (
        f"Another program is listening on {address}, where CacheLane should be, and would receive your API "
        "key. Stop that program, or move CacheLane with `cachelane config set proxy.port PORT`."
    )


def is_ours(url: str, config: Config) -> bool:
    return bool(routes.of(url)) or routes.is_plain(url, config["proxy.port"])


def upstream_of(url: str, config: Config) -> str:
    """Where a request to this base URL ends up."""
    if route := routes.of(url):
        return route[1]
    return config.upstream if routes.is_plain(url, config["proxy.port"]) else url.rstrip("/") or ANTHROPIC


def presence(session: str, config: Config) -> dict[str, Any]:
    """Tells the daemon of a session, and of the way that its process would take to its upstream."""
    url = os.environ.get(BASE_URL, "")
    upstream = upstream_of(url, config)
    route = {"upstream": upstream, "key": (routes.of(url) or ("",))[0], "network": network.to(upstream, os.environ)}
    return {"session": session, "route": route}


class Daemon:
    def __init__(self, config: Config, *, installing: bool = False) -> None:
        self.config = config
        self._installing = installing
        self.token = ""
        self.port = 0
        self.hello: dict[str, Any] = {}

    def _port_in_use(self) -> int | None:
        """The port of the daemon that holds the lock, which `proxy --port` may have moved."""
        recorded = files.read_bytes(paths.own(paths.DAEMON_PORT)) or b""
        is_port = recorded.isdigit() and len(recorded) <= 5 and int(recorded) < 1 << 16
        return int(recorded) if is_port and not files.is_free(paths.own(paths.DAEMON_LOCK)) else None

    def _exchange(self, link: _socket.socket, name: str, payload: object, token: str = "") -> Any:
        body = json.dumps(payload).encode()
        head = f"POST {CONTROL}{name} HTTP/1.1\r\nhost: localhost\r\nx-cachelane-token: {token}\r\n"
        link.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        received = bytearray()
        end = None
        deadline = time.monotonic() + (link.gettimeout() or 0)
        while end is None or len(received) < end:
            chunk = link.recv(1 << 20)
            received += chunk
            if not chunk or (not token and (len(received) > _LARGEST_HELLO or time.monotonic() > deadline)):
                raise ValueError("not an answer")
            if end is None and (start := received.find(b"\r\n\r\n") + 4) > 3:
                end = start + int(received[:start].partition(b"content-length:")[2].partition(b"\r")[0])
        if received.startswith(b"HTTP/1.1 200"):
            return json.loads(received[start:])
        if token:
            raise Refused(json.loads(received[start:])["error"]["message"])
        raise ValueError("refused")

    def ask_at(self, port: int, name: str = "", payload: object = None, timeout: float = 2) -> tuple[str, Any]:
        host = self.config["proxy.host"]
        link = _socket.socket(_socket.AF_INET6 if ":" in host else _socket.AF_INET)
        try:
            link.settimeout(min(timeout, _CONNECT_SECONDS))
            try:
                link.connect((host.encode(), port))  # a str would import the IDNA codec
            except OSError:
                return ABSENT, None
            link.settimeout(timeout)
            try:
                challenge = os.urandom(16).hex()
                hello = self._exchange(link, "hello", {"challenge": challenge, "installing": self._installing})
                # After a purge the file is gone, and windows that are still open go on with the token they know.
                token = read_token() or self.token
                if token and isinstance(hello, dict) and hello.get("proof") == proof(token, challenge, port):
                    self.hello = hello
                    self.token = token
                    self.port = port
                    return OURS, self._exchange(link, name, payload, token) if name else hello
            except (OSError, ValueError):
                pass
            return SILENT if self._port_in_use() == port else FOREIGN, None
        finally:
            link.close()

    def ask(self, name: str = "", payload: object = None, timeout: float = 2) -> tuple[str, Any]:
        """Who is listening, and the answer if it is our daemon. Nothing but a random challenge goes to anyone else."""
        return self.ask_at(self._port_in_use() or self.config["proxy.port"], name, payload or {}, timeout)

    def ensure(self, name: str = "", payload: object = None, timeout: float = 2) -> tuple[str, Any]:
        """Asks, after starting the daemon or replacing an older one if the config allows."""
        may_start = self.config["features.auto_proxy"]
        if may_start and not self._port_in_use() and (state := self.ask(timeout=0.5)[0]) != OURS:
            return self._start(state, name, payload)
        try:
            state, answer = self.ask(name, payload, timeout)
        except Refused:
            if not may_start or not self._is_outdated:
                raise
            state = OURS
            answer = None
        if may_start and state == OURS and self._is_outdated:
            self.ask("stop")
            state = ABSENT
        return self._start(state, name, payload) if may_start and state == ABSENT else (state, answer)

    @property
    def _is_outdated(self) -> bool:
        return bool(self.hello["detached"]) and release(str(self.hello["version"])) < release(VERSION)

    def _could_be_found(self, state: str) -> bool:
        """Whether a new daemon could be reached. Without a home to write in, it cannot leave a token or a port."""
        if state == ABSENT and read_token():
            return True
        try:
            paths.make_home()
            files.write_atomic(probe := paths.own(f"{paths.DAEMON_PORT}.cachelane-{os.getpid()}.tmp"), b"0")
            files.remove(probe)
        except OSError:
            return False
        return True

    def _start(self, state: str, name: str, payload: object) -> tuple[str, Any]:
        could_be_found = self._could_be_found(state)
        must_relay = state == ABSENT and is_ours(os.environ.get(BASE_URL, ""), self.config)
        if not could_be_found and not must_relay:
            return state, None
        deadline = time.monotonic() + START_SECONDS
        starting = None
        child = None
        try:
            paths.make_home()
            starting = files.lock(paths.own(paths.START_LOCK), START_SECONDS)  # many hooks at once start one daemon
        except OSError:
            pass  # a read-only home: the port then settles which of them runs
        try:
            while time.monotonic() < deadline and not (child and child.poll() is not None):
                if state == ABSENT or self._port_in_use():  # a stranger may be slow to answer
                    found = self.ask(name, payload)
                    if found[0] == OURS or (found[0] != ABSENT and not could_be_found):
                        return found
                child = child or self._spawn()
                time.sleep(0.02)
            return self.ask(name, payload)
        finally:
            if starting is not None:
                os.close(starting)

    def _spawn(self) -> Any:
        import subprocess

        # The daemon serves every window, so it must not keep one window's key or folder.
        keep = "CLAUDE_CONFIG_DIR"
        private = "ANTHROPIC_", "CLAUDE", "AWS_"
        env = {name: value for name, value in os.environ.items() if name == keep or not name.startswith(private)}
        flags = 0
        if sys.platform == "win32":
            # Not DETACHED_PROCESS: a venv's launcher would have no console to pass on, so its Python would open one.
            flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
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
