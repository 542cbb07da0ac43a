"""Finds out whether a Claude Code process of a job has reached an API without going through the job's proxy.

Every Claude Code that inherits `CLAUDE_CODE_DIAGNOSTICS_FILE` notes its first reply there, even with `--bare`: the
status and the request's id, and nothing private. A reply that the proxy did not relay came by another way.
"""

from __future__ import annotations

import json
from weakref import WeakSet

from cachelane.core.usage import as_object
from cachelane.proxy.server import Connection, Headers

DIAGNOSTICS_FILE = "CLAUDE_CODE_DIAGNOSTICS_FILE"
_STARTED = "started"
_FIRST_REPLY = "cli_api_route_observed"


class BypassWatch:
    def __init__(self, path: str) -> None:
        self._path = path
        self._bytes_read = 0
        self._relayed_ids: set[str] = set()
        # Some gateways give no ids. But each process that came our way has used a connection of its own.
        self._open_connections: WeakSet[Connection] = WeakSet()
        self._connections_without_ids = 0
        self._replies_without_ids = 0
        self._processes = 0
        self._is_bypassed = False

    def note_relayed(self, connection: Connection, headers: Headers) -> None:
        self.is_bypassed()  # or this connection could vouch for a reply that came before it
        named = {name.lower(): value.decode("latin-1") for name, value in headers}
        self._relayed_ids.update(value for name, value in named.items() if name.endswith(b"id"))
        if b"request-id" not in named and connection not in self._open_connections:
            self._open_connections.add(connection)
            self._connections_without_ids += 1

    def is_bypassed(self) -> bool:
        for line in self._new_lines():
            self._take_in(line)
        if min(self._replies_without_ids, self._processes) > self._connections_without_ids:
            self._is_bypassed = True
        return self._is_bypassed

    def _new_lines(self) -> list[bytes]:
        try:
            with open(self._path, "rb") as file:
                file.seek(self._bytes_read)
                whole, newline, _ = file.read().rpartition(b"\n")
        except OSError:  # no Claude Code has started yet
            return []
        self._bytes_read += len(whole) + len(newline)
        return whole.splitlines()

    def _take_in(self, line: bytes) -> None:
        try:
            entry = as_object(json.loads(line))
        except (ValueError, RecursionError):
            return
        if entry.get("event") == _STARTED:
            self._processes += 1
        reply = as_object(as_object(entry.get("data")).get("response"))
        if entry.get("event") != _FIRST_REPLY or reply.get("status") != 200:
            return
        request_id = reply.get("request_id")
        if request_id and not any(str(request_id) in relayed for relayed in self._relayed_ids):
            self._is_bypassed = True
        if reply.get("request_id_header") == "absent":
            self._replies_without_ids += 1
