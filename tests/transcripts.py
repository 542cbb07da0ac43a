"""Writes made-up transcripts in Claude Code's format."""

import json
from datetime import UTC, datetime

from cachelane.simulate.chat import Chat

START = datetime.now(UTC).timestamp() - 5 * 86400


class Transcript:
    def __init__(self, session="s1", model="claude-opus-5-6", agent=None, project="/work/app", ttl="5m", start=START):
        self.session, self.model, self.agent, self.project, self.ttl = session, model, agent, project, ttl
        self.at, self.context, self.records, self.chat = start, 0, [], Chat(session=f"{session}{agent or ''}")
        self._call = None

    def add(self, kind, **fields):
        when = datetime.fromtimestamp(self.at, UTC).isoformat().replace("+00:00", "Z")
        side = {"isSidechain": True, "agentId": self.agent} if self.agent else {"isSidechain": False}
        self.records.append(
            {"type": kind, "sessionId": self.session, "cwd": self.project, "timestamp": when, **side, **fields}
        )

    def turn(self, pause=5, lines=100, cold=False, output=None, finished=False):
        """A tool result or prompt, and a reply written as two lines whose output count grows."""
        self.at += pause
        text = self.chat.text(lines) if output is None else output
        self.add(
            "user",
            message={
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": self._call, "content": text}]
                if self._call
                else text,
            },
        )
        read = 0 if cold or pause > (3600 if self.ttl == "1h" else 300) else self.context
        self.context = (self.context or 15_000) + int(len(text) / 2.5) + 60
        written = self.context - read
        call = self.chat.call("Bash", command="make")
        usage = {
            "input_tokens": 2,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": {f"ephemeral_{self.ttl}_input_tokens": written},
        }
        for block, tokens in (
            ({"type": "text", "text": "Très bien."}, 1),
            ({"type": "text", "text": "Done."} if finished else call, 40),
        ):
            message = {
                "id": f"msg_{call['id']}",
                "model": self.model,
                "role": "assistant",
                "content": [block],
                "usage": usage | {"output_tokens": tokens},
            }
            self.add("assistant", message=message)
        self._call = None if finished else call["id"]
        return self

    def turns(self, count, **options):
        for _ in range(count):
            self.turn(**options)
        return self

    def bytes(self):
        return b"".join(json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in self.records)

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.bytes())
        return path
