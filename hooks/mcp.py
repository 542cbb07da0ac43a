"""`cachelane mcp`: JSON-RPC over stdio, one message a line. While its window is open, it keeps the daemon alive."""

from __future__ import annotations

import json
import os
import sys
import threading
from contextlib import suppress
from functools import cache

from cachelane.core import VERSION
from cachelane.hooks.mcp_listing import INSTRUCTIONS, TOOLS
from cachelane.hooks.window import Window
from cachelane.store import paths

TYPE_CHECKING = False  # typing is slow to import, and Claude Code's start waits for this server
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from cachelane.hooks.mcp_tools import Tools

# Not 2025-03-26, which alone obliges a server to take batches.
PROTOCOL_VERSIONS = "2025-11-25", "2025-06-18", "2024-11-05"
LONGEST_MESSAGE = 4 << 20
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


def _result(method: object, params: dict[str, Any], tools: Callable[[], Tools]) -> dict[str, Any]:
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
    return tools().call(params["name"], _object(params.get("arguments")), call_id)


def respond(line: bytes, tools: Callable[[], Tools]) -> dict[str, Any] | None:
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


def main() -> int:
    window = Window()

    @cache
    def tools() -> Tools:
        from cachelane.hooks.mcp_tools import Tools

        return Tools(window)

    if not os.environ.get(paths.UNDER_RUN):
        threading.Thread(target=window.keep_alive, daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        while line := sys.stdin.buffer.readline(LONGEST_MESSAGE):
            if line.strip() and (answer := respond(line, tools)):
                print(json.dumps(answer), flush=True)
    return 0
