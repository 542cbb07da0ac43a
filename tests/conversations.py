"""Writes made-up conversations as Claude Code does: a tree of rows, with its rewinds, prunes, summaries and forks."""

import json
import random
import string
import uuid
from datetime import UTC, datetime
from pathlib import Path

from cachelane.core import EXPAND_TOOL
from cachelane.store import paths

REJECTED = (
    "The user doesn't want to proceed with this tool use. The tool use was rejected (eg. if it was a file edit, the "
    "new_string was NOT written to the file). To tell you how to proceed, the user said:\n"
)


def blocks_of(row):
    content = row.get("message", {}).get("content")
    return content if isinstance(content, list) else []


def call_id_of(row):
    return next((block.get("tool_use_id") or block.get("id") for block in blocks_of(row)), None)


class Conversation:
    """`rows` is what the file holds, and `view` what the client would send."""

    def __init__(self, session="s1", project="-p"):
        self.session = session
        self.path = Path(paths.claude("projects", project, f"{session}.jsonl"))
        self.rows = []
        self.view = []
        self.at = datetime(2027, 1, 4, 9, tzinfo=UTC).timestamp()
        self._random = random.Random(session)

    def _uuid(self):
        return str(uuid.UUID(int=self._random.getrandbits(128)))

    def _append(self, row):
        self.rows.append(row)
        self.view.append(row)
        return row

    def _last_uuid(self):
        return self.view[-1]["uuid"] if self.view else None

    def add(self, kind, **fields):
        self.at += 20
        when = datetime.fromtimestamp(self.at, UTC).isoformat().replace("+00:00", "Z")
        row = {"parentUuid": self._last_uuid(), "isSidechain": False, "type": kind, **fields}
        return self._append(row | {"uuid": self._uuid(), "timestamp": when, "sessionId": self.session})

    def prompt(self, content, **fields):
        return self.add("user", message={"role": "user", "content": content}, **fields)

    def _assistant(self, block, message_id=None):
        message = {"id": message_id or f"msg_{self._uuid()}", "role": "assistant", "content": [block]}
        return self.add("assistant", message=message)

    def reply(self, text):
        return self._assistant({"type": "text", "text": text})

    def ask(self, tool, call_id=None, message_id=None, **arguments):
        call_id = call_id or "toolu_01" + "".join(self._random.choices(string.ascii_letters + string.digits, k=22))
        return self._assistant({"type": "tool_use", "id": call_id, "name": tool, "input": arguments}, message_id)

    def answer(self, asking, output, **fields):
        block = {"tool_use_id": call_id_of(asking), "type": "tool_result", "content": output, **fields}
        return self.prompt([block], parentUuid=asking["uuid"], toolUseResult={"stdout": output})

    def call(self, tool, output, **arguments):
        asking = self.ask(tool, **arguments)
        self.answer(asking, output)
        return call_id_of(asking)

    def reject(self, tool, words, **arguments):
        self.answer(self.ask(tool, **arguments), REJECTED + words, is_error=True)

    def interject(self, words):
        return self.add("attachment", attachment={"type": "queued_command", "prompt": words, "commandMode": "prompt"})

    def mention(self, path, text):
        content = {"type": "text", "file": {"filePath": path, "content": text, "startLine": 1}}
        return self.add("attachment", attachment={"type": "file", "filename": path, "content": content})

    def rewind(self, row):
        """To just before a row, which may lie before a boundary."""
        rows = {earlier["uuid"]: earlier for earlier in self.rows}
        if row in self.view:
            self.view = self.view[: self.view.index(row)]
            return
        self.view = []
        while row := rows.get(row["parentUuid"]):
            self.view.insert(0, row)

    def _boundary(self, **metadata):
        before = self._last_uuid()
        self.view = []
        return self.add("system", subtype="compact_boundary", logicalParentUuid=before, compactMetadata=metadata)

    def summarise(self, text="Some work was done.", **metadata):
        boundary = self._boundary(**metadata)
        self.prompt(f"This session is being continued from a previous conversation.\n{text}", isCompactSummary=True)
        return boundary

    def prune(self, *call_ids, listing="What was pruned"):
        kept = [row for row in self.view if row["type"] != "system" and call_id_of(row) not in call_ids]
        self._boundary()
        for row in kept:
            copy = row | {"uuid": self._uuid(), "copyOf": row.get("copyOf", row["uuid"])}
            if "toolUseResult" not in row:  # a result's copy still names the original call as its parent
                copy["parentUuid"] = self._last_uuid()
            self._append(copy)
            if row is kept[0]:
                self.call(EXPAND_TOOL, listing, call_id=f"toolu_cachelane_{len(self.rows)}")

    def copy_of(self, row):
        return next(copy for copy in self.view if copy.get("copyOf") == row["uuid"])

    def fork(self, session, project="-p"):
        self.write()
        fork = Conversation(session, project)
        fork.at = self.at
        for row in self.view:
            moved = row | {"parentUuid": fork._last_uuid(), "sessionId": session}
            if row["type"] == "assistant":
                moved.setdefault("requestSessionId", self.session)
            fork._append(moved)
        return fork

    def bytes(self):
        lines = [json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in self.rows]
        return "".join(lines).encode(errors="backslashreplace")

    def write(self):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(self.bytes())
        return self
