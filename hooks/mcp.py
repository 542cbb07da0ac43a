"""`cachelane mcp`: JSON-RPC over stdio, one message a line. While its window is open, it keeps the daemon alive."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cachelane.core import VERSION, CacheLaneError
from cachelane.core.config import Config
from cachelane.hooks.mcp_tools import INSTRUCTIONS, TOOLS, Tools
from cachelane.store import config as configs
from cachelane.store import paths
from cachelane.store.link import Daemon, presence

# Not 2025-03-26, which alone obliges a server to take batches.
PROTOCOL_VERSIONS = "2025-11-25", "2025-06-18", "2024-11-05"
LONGEST_MESSAGE = 4 << 20
HEARTBEAT_SECONDS = 2
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
NO_SUCH_METHOD = -32601
INVALID_PARAMS = -32602


class RpcError(Exception):
    pass


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise RpcError(INVALID_PARAMS, "expected an object")
    return value or {}


def _result(method: object, params: dict[str, Any], tools: Tools) -> dict[str, Any]:
    if method == "initialize":
        wanted = params.get("protocolVersion")
        return {
            "protocolVersion": wanted if wanted in PROTOCOL_VERSIONS else PROTOCOL_VERSIONS[0],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "cachelane", "version": VERSION},
            "instructions": INSTRUCTIONS,
        }
    if method == "ping":
        return {}
    if method == "tools/list":
        return {"tools": TOOLS}
    if method != "tools/call":
        raise RpcError(NO_SUCH_METHOD, "Method not found")  # after `server/discover`, the client goes on to initialize
    if params.get("name") not in [tool["name"] for tool in TOOLS]:
        raise RpcError(INVALID_PARAMS, "Unknown tool")
    call_id = str(_object(params.get("_meta")).get("claudecode/toolUseId") or "")
    return tools.call(params["name"], _object(params.get("arguments")), call_id)


def respond(line: bytes, tools: Tools) -> dict[str, Any] | None:
    """The answer to one line, or None for a notification."""
    identity = None
    try:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise RpcError(PARSE_ERROR, "Parse error") from error
        if not isinstance(message, dict) or not isinstance(message.get("id"), str | int | None):
            raise RpcError(INVALID_REQUEST, "Invalid request")
        if (identity := message.get("id")) is None or "method" not in message:
            return None
        result = _result(message["method"], _object(message.get("params")), tools)
        return {"jsonrpc": "2.0", "id": identity, "result": result}
    except RpcError as error:
        return {"jsonrpc": "2.0", "id": identity, "error": {"code": error.args[0], "message": error.args[1]}}


class Window:
    """This window's link to the daemon. It outlives an uninstall, so it keeps the last settings that it could read."""

    def __init__(self) -> None:
        self._daemon = Daemon(Config())

    @property
    def _has_run(self) -> bool:
        return os.path.exists(paths.own(paths.TOKEN))

    def daemon(self) -> Daemon:
        with suppress(CacheLaneError):
            if self._has_run:
                self._daemon.config = configs.load_or_last_good()
        return self._daemon

    def keep_alive(self, session: Callable[[], str]) -> None:
        while True:
            with suppress(OSError, CacheLaneError):
                daemon = self.daemon()
                # Starting a daemon after a purge would bring the folder back, and forget the user's gateway.
                ask = daemon.ensure if self._has_run else daemon.ask
                ask("window", presence(session(), daemon.config))
            time.sleep(HEARTBEAT_SECONDS)


def main() -> int:
    window = Window()
    tools = Tools(window.daemon)
    if not os.environ.get(paths.UNDER_RUN):
        threading.Thread(target=window.keep_alive, args=(tools.current_session,), daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        while line := sys.stdin.buffer.readline(LONGEST_MESSAGE):
            if line.strip() and (answer := respond(line, tools)):
                print(json.dumps(answer), flush=True)
    return 0
