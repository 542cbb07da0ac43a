"""Reads Claude Code's transcripts, from client 2.0 on, as one step per reply. It never writes them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from cachelane.core.prompt import Block, read_block
from cachelane.core.usage import Usage, read_usage

SUFFIXES = ".jsonl", ".jsonl.xz"
LONGEST_LINE = 128 << 20  # no request can be larger
_IS_SUBSCRIPTION = {"login": True, "key": False, "token": False}
_COUNTS = "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
_IGNORED = {
    *("agent-name", "ai-title", "api-request-blob", "atis-latch", "attachment", "call-started", "cost-state"),
    *("custom-title", "file-history-snapshot", "last-prompt", "mode", "permission-mode", "pr-link", "progress"),
    *("queue-operation", "summary", "system", "tag", "tools-used"),
}


@dataclass(slots=True)
class Step:
    """One request, and its reply as of the last snapshot."""

    id: str
    at: float  # when the request was sent
    model: str
    session: str
    agent: str
    project: str
    compacted: bool  # the first request after a compaction
    head: str  # changes when the tools or system prompt do
    added: list[Any]  # the content that came before the reply
    raw_usage: dict[str, Any] = field(default_factory=dict)
    reply: list[Any] = field(default_factory=list)

    @property
    def usage(self) -> Usage:
        return read_usage(self.raw_usage)


@dataclass(slots=True)
class _Thread:
    step: Step | None = None
    added: list[Any] = field(default_factory=list)
    asked_at: str = ""
    compacted: bool = False


def open_lines(path: Path) -> IO[bytes]:
    if path.suffix == ".xz":
        import lzma

        return lzma.open(path)
    return path.open("rb", buffering=1 << 20)


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    while line := file.readline(LONGEST_LINE):
        yield line


def with_sub_agents(path: Path) -> list[Path]:
    return [path, *sorted(path.with_suffix("").glob("subagents/**/agent-*.jsonl"))]


def read_blocks(role: str, raws: list[Any]) -> list[tuple[Block, dict[str, Any]]]:
    """The well-formed blocks among `raws`."""
    blocks = []
    for raw in raws:
        try:
            blocks.append((read_block(role, raw), raw))
        except (KeyError, TypeError, AttributeError, RecursionError):
            continue
    return blocks


def _content(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


class Reader:
    """Counts what it cannot use: `torn` lines that are no record, and records of an `unknown` type."""

    def __init__(self) -> None:
        self.records = self.torn = self.unknown = 0
        self.subscription: bool | None = None
        self.tools: dict[str, dict[str, int]] = {}  # by head, each loaded tool's size in characters
        self._head = ""
        self._threads: dict[str, _Thread] = {}

    def steps(self, lines: Iterable[bytes]) -> Iterator[Step]:
        """A reply that is written again later, as a resume can do, comes again with the same id."""
        for line in lines:
            try:
                finished = self._read(json.loads(line))
                self.records += 1
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
                self.torn += bool(line.strip())
                continue
            if finished:
                yield finished
        yield from (thread.step for thread in self._threads.values() if thread.step)

    def _thread(self, record: dict[str, Any]) -> tuple[str, _Thread]:
        agent = str(record.get("agentId") or "sidechain") if record.get("isSidechain") else ""
        return agent, self._threads.get(agent) or self._threads.setdefault(agent, _Thread())

    def _read(self, record: dict[str, Any]) -> Step | None:
        kind = record["type"]
        if kind == "assistant":
            return self._read_reply(record, record["message"])
        if kind == "user":
            thread = self._thread(record)[1]
            thread.added += _content(record["message"])
            thread.asked_at = str(record.get("timestamp") or "")
        elif record.get("subtype") == "compact_boundary":
            thread = self._thread(record)[1]
            thread.added, thread.compacted = [], True
        elif kind == "api-request":
            self._head = str(record.get("shapeHash") or "")
        elif kind == "api-request-shape":
            loaded = [tool for tool in record["shape"].get("tools") or [] if not tool.get("defer_loading")]
            self.tools[str(record["shapeHash"])] = {str(tool["name"]): len(json.dumps(tool)) for tool in loaded}
        elif kind == "api-request-route":
            self.subscription = _IS_SUBSCRIPTION.get(record.get("credential", ""))
        elif kind not in _IGNORED:
            self.unknown += 1
        return None

    def _read_reply(self, record: dict[str, Any], message: dict[str, Any]) -> Step | None:
        if message["model"] == "<synthetic>":  # an error that the client wrote as a reply
            return None
        usage, identity = message["usage"], str(message.get("id") or record["uuid"])
        if not all(type(usage.get(name) or 0) is int for name in _COUNTS):
            raise TypeError("a token count is not a whole number")
        agent, thread = self._thread(record)
        step = finished = thread.step
        if not step or step.id != identity:
            step = thread.step = Step(
                identity,
                datetime.fromisoformat(thread.asked_at or record["timestamp"]).timestamp(),
                str(message["model"]),
                str(record.get("sessionId") or ""),
                agent,
                str(record.get("cwd") or ""),
                thread.compacted,
                self._head or str(record.get("version") or ""),
                thread.added,
            )
            thread.added, thread.asked_at, thread.compacted = [], "", False
        step.raw_usage = usage
        step.reply += _content(message)
        return None if step is finished else finished
