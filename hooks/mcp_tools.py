"""The four MCP tools."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.formats import originals
from cachelane.formats.ancestry import Ancestry
from cachelane.formats.lookup import Archive
from cachelane.formats.originals import Result
from cachelane.store import database, explain, files, paths, recall, stats, transcripts
from cachelane.store.link import OURS, Daemon
from cachelane.store.scope import Scope, resolve

INSTRUCTIONS = (
    "Old tool results may be cleared, and the conversation summarised, to save tokens. Nothing is lost: "
    "cachelane_expand returns any earlier result, prompt or reply. Call it rather than guessing, or re-running a "
    "command that has side effects."
)
_READ_ONLY = {"annotations": {"readOnlyHint": True}}
_RECENT_TRANSCRIPTS = 8
_TAIL_BYTES = 4 << 20
_FRESH_SECONDS = 3600
_NO_HISTORY = "This conversation's history cannot be found. Read the source again."
_SESSION_ID = re.compile(r"[\w-]+")
_BRACKETED_ID = re.compile(r"\[[\w-]+\]")
_TYPES = {"string": str, "integer": int, "boolean": bool}


def _tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties, "additionalProperties": False},
    } | _READ_ONLY


TOOLS = [
    _tool(
        "cachelane_expand",
        "Returns what was cleared or summarised away. With no argument, lists it.",
        block_id={"type": "string", "description": "An id, file path or command"},
        search={"type": "string", "description": "A question or words about anything earlier"},
        prompts={"type": "boolean", "description": "List or search only what the user said"},
        offset={"type": "integer", "description": "Where to go on"},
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


def _check(name: str, arguments: dict[str, Any]) -> None:
    known = next(tool for tool in TOOLS if tool["name"] == name)["inputSchema"]["properties"]
    for key, value in arguments.items():
        if key not in known:
            raise CacheLaneError(f"{name} has no argument {key!r}. It takes: {', '.join(known) or 'none'}.")
        if value is not None and type(value) is not _TYPES[known[key]["type"]]:
            raise CacheLaneError(f"{key} must be of type {known[key]['type']}")


def _ends_with_call(path: str, call_id: str) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
        return json.dumps(call_id).encode() in file.read()


def _changed_by_proxy(archive: Archive) -> set[str]:
    return database.read(lambda db: recall.frozen_among(db, archive.call_ids))


class Tools:
    def __init__(self, daemon: Callable[[], Daemon]) -> None:
        self._daemon = daemon
        self._ancestry = Ancestry()
        self.session = os.environ.get("CLAUDE_CODE_SESSION_ID", "")
        self._note = ""

    def call(self, name: str, arguments: dict[str, Any], call_id: str) -> dict[str, Any]:
        try:
            _check(name, arguments)
            if name == "cachelane_expand":
                return self._expand(arguments, call_id)
            return originals.text_result(json.dumps(self._figures(name, arguments, call_id), indent=1))
        except (CacheLaneError, OSError) as error:
            return originals.text_result(str(error), is_error=True)

    def _figures(self, name: str, arguments: dict[str, Any], call_id: str) -> object:
        if name == "cachelane_health":
            state, status = self._daemon().ask("status")
            return {"running": state == OURS, **(status or {})}
        session = self._calling_session(call_id)

        def scope(db: Connection) -> Scope:
            kind = arguments.get("scope") or "session"
            if kind not in ("session", "workspace", "all"):
                raise CacheLaneError("scope must be session, workspace or all")
            return Scope(session) if session and kind == "session" else resolve(db, kind, None, os.getcwd())

        from cachelane.history import intake

        intake.catch_up([])
        if name == "cachelane_stats":
            return database.read(lambda db: stats.summary(db, scope(db)))
        return database.read(lambda db: explain.turn(db, scope(db), arguments.get("turn"), top_blocks=5))

    def _expand(self, arguments: dict[str, Any], call_id: str) -> Result:
        query = (arguments.get("block_id") or "").strip()
        question = (arguments.get("search") or "").strip()
        only_prompts = bool(arguments.get("prompts"))
        offset = arguments.get("offset") or 0
        if offset < 0:
            raise CacheLaneError("offset must not be negative")
        if query:
            return originals.bounded(originals.checked_against_disk(self._whole(query, call_id)), offset)
        if not question and not only_prompts:
            return self._out_of_view(call_id, offset)
        archive = self._archive(call_id)
        if not archive:
            raise CacheLaneError(_NO_HISTORY)
        if question:
            return originals.bounded(archive.search(question, only_prompts=only_prompts), offset)
        return archive.prompts(offset)

    def _out_of_view(self, call_id: str, offset: int) -> Result:
        archive = self._archive(call_id)
        listing = self._ask_proxy("", call_id) or {}
        changed = listing.pop("changed", ())
        if archive:
            return archive.out_of_view({*changed, *_changed_by_proxy(archive)}, offset)
        if not listing:
            raise CacheLaneError(_NO_HISTORY)
        return listing

    def _whole(self, query: str, call_id: str) -> Result:
        """The transcript knows more. The proxy serves where there is none, as with --no-session-persistence."""
        archive = self._archive(call_id)
        bare = query[1:-1] if _BRACKETED_ID.fullmatch(query) else query
        if archive and (found := archive.whole(bare, _changed_by_proxy(archive))):
            return found
        answer = self._ask_proxy(bare, call_id)
        if answer and not (answer["isError"] and archive):
            return answer
        if not archive:
            raise CacheLaneError(_NO_HISTORY)
        unknown = f"Nothing here has the id, path or command {query[:200]!r}. Pass `search`, or no argument for a list."
        return originals.text_result(unknown, is_error=True)

    def _ask_proxy(self, query: str, call_id: str) -> Result | None:
        asked = {"call": call_id, "session": self.current_session(), "query": query}
        answer = self._daemon().ask("expand", asked, timeout=20)[1]
        return dict(answer) if answer else None

    def _archive(self, call_id: str) -> Archive | None:
        path = self._transcript(call_id)
        return Archive(self._ancestry.follow(path, call_id)) if path else None

    def _find_note(self) -> str:
        """It is named after Claude Code's process. On Windows, our parent is a venv's launcher instead."""
        folder = Path(paths.claude("sessions"))
        if (parents := folder / f"{os.getppid()}.json").exists():
            return str(parents)
        notes = map(str, folder.glob("*.json"))
        return next((note for note in notes if files.read_object(note).get("sessionId") == self.session), "")

    def current_session(self) -> str:
        """The id that we were started with is stale after /clear. Claude Code keeps the present one in a note."""
        self._note = self._note or self._find_note()
        noted = files.read_object(self._note).get("sessionId")
        session = noted if isinstance(noted, str) else self.session
        return session if _SESSION_ID.fullmatch(session) else ""

    def _calling_session(self, call_id: str) -> str:
        return str(self._daemon().ask("caller", {"call": call_id})[1] or self.current_session())

    def _transcript(self, call_id: str) -> str | None:
        """The transcript that holds this very call, which may be a sub-agent's. The interactive client writes a call
        only once it is answered, and then the session's own transcript serves."""
        projects = Path(paths.claude("projects"))
        session = self._calling_session(call_id)
        own = next(projects.glob(f"*/{session}.jsonl"), None) if _SESSION_ID.fullmatch(session) else None
        for wait in (0, 0.15) if call_id else ():
            time.sleep(wait)
            others = own.parent.glob("*.jsonl") if own else projects.glob("*/*.jsonl")
            recent = sorted(others, key=os.path.getmtime, reverse=True)[:_RECENT_TRANSCRIPTS]
            for main in dict.fromkeys(filter(None, (own, *recent))):
                for path in transcripts.with_sub_agents(str(main)):
                    if os.path.getmtime(path) > time.time() - _FRESH_SECONDS and _ends_with_call(path, call_id):
                        return path
        return str(own) if own else None
