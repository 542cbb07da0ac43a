"""A made-up working day, sent as Claude Code would send it."""

from __future__ import annotations

import random
from collections.abc import Iterator

from cachelane.core import EXPAND_TOOL
from cachelane.core.models import DEFAULT_MODEL
from cachelane.formats.rewrite import dump
from cachelane.simulate.api import Json

PAUSES = 0, 90, 420, 40, 900, 200, 9000, 60, 500  # seconds before each of the user's prompts
_WORDS = ["self", "return", "value", "index", "total", "result", "error", "buffer", "config", "request", "items"]


class Chat:
    """The client's side of a conversation."""

    def __init__(self, session: str = "demo", model: str = DEFAULT_MODEL, ttl: str = "5m", seed: int = 1) -> None:
        self.session, self.model, self.random = session, model, random.Random(seed)
        self.marker = {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if ttl == "1h" else {})}
        self.tools = [
            {"name": name, "description": self.text(60), "input_schema": {"type": "object"}}
            for name in ("Bash", "Edit", "Read", "Write")
        ]
        self.tools.append(
            {"name": EXPAND_TOOL, "description": "Returns a pruned result.", "input_schema": {"type": "object"}}
        )
        self.system = ["A coding agent.", self.text(200)]
        self.messages: list[Json] = []
        self._calls = 0

    def text(self, lines: int) -> str:
        return "\n".join(" ".join(self.random.choices(_WORDS, k=7)) for _ in range(lines))

    def say(self, role: str, *content: Json | str) -> None:
        blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
        self.messages.append({"role": role, "content": blocks})

    def call(self, name: str, **arguments: object) -> Json:
        self._calls += 1
        return {"type": "tool_use", "id": f"toolu_{self.session}_{self._calls}", "name": name, "input": arguments}

    def answer(self, call: Json, output: object) -> None:
        self.say("assistant", call)
        self.say("user", {"type": "tool_result", "tool_use_id": call["id"], "content": output})

    def headers(self) -> dict[str, str]:
        betas = {"anthropic-version": "2023-06-01", "anthropic-beta": "context-management-2025-06-27"}
        return betas | {
            "content-type": "application/json",
            "x-api-key": "made-up-key",
            "x-claude-code-session-id": self.session,
        }

    def body(self, **fields: object) -> bytes:
        *earlier, last = self.messages
        body = {
            "model": self.model,
            "messages": [*earlier, last | {"content": [*last["content"][:-1], last["content"][-1] | self.marker]}],
            "system": [{"type": "text", "text": text} | self.marker for text in self.system],
            "tools": self.tools,
            "max_tokens": 32000,
            "thinking": {"type": "adaptive"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "stream": True,
        }
        return dump(body | fields)


def working_day(chat: Chat) -> Iterator[tuple[float, list[Json]]]:
    """Before each request: the seconds that pass, and what the model will answer."""
    for task, pause in enumerate(PAUSES):
        chat.say("user", f"Task {task}. {chat.text(2)}")
        for step in range(chat.random.randint(4, 9)):
            reads = chat.random.random() < 0.6
            call = (
                chat.call("Read", file_path=f"src/part_{task}_{step}.py")
                if reads
                else chat.call("Bash", command="make test")
            )
            yield (8 if step else pause), [call]
            chat.answer(call, chat.text(chat.random.randint(40, 260 if reads else 80)))
        yield 8, (summary := [{"type": "text", "text": chat.text(12)}])
        chat.say("assistant", *summary)
