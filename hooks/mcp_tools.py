"""The four MCP tools."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.core.prompt import History
from cachelane.formats import originals, transcript
from cachelane.store import database, explain, paths, recall, stats
from cachelane.store.link import OURS, Daemon

INSTRUCTIONS = (
    "Old tool results may be cleared to save tokens; their sources are intact. To see one again, call "
    "cachelane_expand rather than re-running a command that has side effects."
)
_READ_ONLY = {"annotations": {"readOnlyHint": True}}
_RECENT_TRANSCRIPTS = 8


def _tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties},
    } | _READ_ONLY


TOOLS = [
    _tool(
        "cachelane_expand",
        "Returns a cleared or pruned tool result, whole. With no argument, lists them.",
        block_id={"type": "string", "description": "Its tool-use id, or the file path or command that produced it"},
    )
    # Always loaded, because the API's placeholder cannot name it. Large, so that a result is never cut to a preview.
    | {"_meta": {"anthropic/alwaysLoad": True, "anthropic/maxResultSizeChars": 500_000}},
    _tool(
        "cachelane_stats",
        "What CacheLane has saved.",
        scope={"type": "string", "enum": ["session", "workspace", "all"]},
    ),
    _tool("cachelane_explain", "What CacheLane did with a turn, and why.", turn={"type": "integer"}),
    _tool("cachelane_health", "Whether CacheLane's proxy is running, and any problem that it has."),
]


class Tools:
    def __init__(self, daemon: Callable[[], Daemon]) -> None:
        self._daemon = daemon
        self.session = os.environ.get("CLAUDE_CODE_SESSION_ID", "")

    def call(self, name: str, arguments: dict[str, Any], call_id: str) -> dict[str, Any]:
        try:
            if name == "cachelane_expand":
                query = next((str(arguments[key]) for key in ("block_id", "path", "command") if arguments.get(key)), "")
                return self._expand(query.strip(), call_id)
            return originals.text_result(json.dumps(self._figures(name, arguments, call_id), indent=1))
        except (CacheLaneError, OSError) as error:
            return originals.text_result(str(error), is_error=True)

    def _figures(self, name: str, arguments: dict[str, Any], call_id: str) -> object:
        if name == "cachelane_health":
            state, status = self._daemon().ask("status")
            return {"running": state == OURS, **(status or {})}
        session = self._daemon().ask("caller", {"call": call_id})[1] or self.session

        def scope(db: Connection) -> stats.Scope:
            kind = arguments.get("scope") or "session"
            if kind not in ("session", "workspace", "all"):
                raise CacheLaneError("scope must be session, workspace or all")
            return stats.Scope(session) if session and kind == "session" else stats.resolve(db, kind, None, os.getcwd())

        if name == "cachelane_stats":
            return database.read(lambda db: stats.summary(db, scope(db)))
        if not isinstance(turn := arguments.get("turn"), int | None):
            raise CacheLaneError("turn must be a whole number")
        return database.read(lambda db: explain.turn(db, scope(db), turn, top_blocks=5))

    def _expand(self, query: str, call_id: str) -> dict[str, Any]:
        _, answer = self._daemon().ask("expand", {"call": call_id, "session": self.session, "query": query}, timeout=20)
        if answer:
            return dict(answer)
        path = self._transcript(call_id)
        if not path:
            raise CacheLaneError("This conversation's history cannot be found. Read the source again.")
        history, raws = History(), []
        with transcript.open_lines(path) as file:
            for number, step in enumerate(transcript.Reader().steps(transcript.lines_of(file))):
                for offset, (role, content) in enumerate((("user", step.added), ("assistant", step.reply))):
                    blocks = transcript.read_blocks(role, content)
                    history.add_message(2 * number + offset, [block for block, _ in blocks])
                    raws += [raw for _, raw in blocks]
        changed = database.read(lambda db: recall.frozen_among(db, [use.id for use in history.uses]))
        return originals.expand(history, raws.__getitem__, changed, query)

    def _transcript(self, call_id: str) -> Path | None:
        """The transcript that holds this very call. The session id that we were started with is stale after /clear."""
        own = next(Path(paths.claude("projects")).glob(f"*/{self.session}.jsonl"), None) if self._is_id() else None
        if not own or not call_id:
            return own
        recent = sorted(own.parent.glob("*.jsonl"), key=os.path.getmtime, reverse=True)[:_RECENT_TRANSCRIPTS]
        for path in (file for main in (own, *recent) for file in transcript.with_sub_agents(main)):
            with transcript.open_lines(path) as file:
                if any(f'"{call_id}"'.encode() in line for line in transcript.lines_of(file)):
                    return path
        return None

    def _is_id(self) -> bool:
        return self.session.replace("-", "").replace("_", "").isalnum()
