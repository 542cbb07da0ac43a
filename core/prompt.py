"""A prompt as the planner sees it: blocks with running hashes and sizes, whatever they were read from.

Tools and system blocks are the *head*, and have negative indexes. Message blocks count from 0. So a change to the head
leaves every message block as it was, and indexes still sort in cache order.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from cachelane.core import EXPAND_TOOLS, OWN_TOOL_PREFIXES

FIVE_MINUTES = 300
ONE_HOUR = 3600
# Sizes are estimates. Each conversation scales them by the usage that comes back.
CHARS_PER_TOKEN = 3
BLOCK_TOKENS = 20
IMAGE_TOKENS = 1500
SIGNATURE_CHARS_PER_TOKEN = 5
MARKABLE = frozenset({"tool", "text", "image", "document", "tool_use", "tool_result"})
WRITING_TOOLS = "Edit", "MultiEdit", "NotebookEdit", "Write"
_PATH_FIELDS = "file_path", "notebook_path", "path"
_MASK = (1 << 63) - 1
_ROOT_BLOCKS = 64  # of a first message, which are enough to name its conversation

GiveWay = Callable[[], None]  # called between the steps of a long walk through a prompt, to let other work run


def go_on() -> None:
    """The `GiveWay` for when nothing else is waiting."""


@dataclass(slots=True)
class Block:
    kind: str
    role: str
    text: str
    tokens: int
    digest: int = 0
    ref: str = ""  # the tool-use id of a call or its result
    tool: str = ""
    path: str = ""
    command: str = ""
    quoted: str = ""  # what an edit expects to find in the file
    parts: tuple[str, ...] = ()  # the types of a result's content blocks
    names: list[bytes] | None = None  # the identifiers in a reply, once they have been looked for
    # Set when the block joins a section:
    chain: int = 0  # hash of the section up to here
    upto: int = 0  # tokens of the section up to here
    position: int = 0  # as the API's lookback counts: a run of calls or of results is one
    turn: int = 0  # replies up to here
    message: int = 0
    slot: int = 0


@dataclass(slots=True, frozen=True)
class Use:
    """A tool call and its result, by block index."""

    id: str
    tool: str
    call: int
    result: int


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def fingerprint(*texts: str) -> int:
    """63 bits of SHA-256: the same in every process, and small enough for SQLite."""
    return int.from_bytes(sha256(encode("\0".join(texts))).digest()[:8]) & _MASK


def link(chain: int, digest: int) -> int:
    return (chain * 0x5851F42D4C957F2D + digest + 1) & _MASK


def text_tokens(chars: int) -> int:
    return BLOCK_TOKENS + chars // CHARS_PER_TOKEN


def as_blocks(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    return [] if content is None else [{"type": "text", "text": content}]


def _unmarked(raw: dict[str, Any]) -> str:
    return json.dumps({key: value for key, value in raw.items() if key != "cache_control"})


def _string(value: object) -> str:
    return value if isinstance(value, str) else ""


def _call(role: str, raw: dict[str, Any]) -> Block:
    arguments = raw["input"]
    text = "\n".join([f"{key}:\n{value}" for key, value in arguments.items()])
    block = Block("tool_use", role, text, text_tokens(len(text)), ref=raw["id"], tool=raw["name"])
    block.path = next((_string(arguments[name]) for name in _PATH_FIELDS if name in arguments), "")
    block.command = _string(arguments.get("command"))
    block.quoted = _string(arguments.get("old_string"))
    return block


def read_block(role: str, raw: dict[str, Any]) -> Block:
    """Raises KeyError, TypeError or AttributeError on a shape that the API would refuse too."""
    kind = "tool" if role == "tools" else raw["type"]
    hidden = ""
    if kind == "text":
        block = Block(kind, role, raw["text"], text_tokens(len(raw["text"])))
    elif kind == "tool_use":
        block = _call(role, raw)
    elif kind == "tool_result":
        parts = as_blocks(raw.get("content"))
        text = "\n".join([part["text"] for part in parts if part["type"] == "text"])
        others = [_unmarked(part) for part in parts if part["type"] != "text"]
        hidden = "".join(others)
        block = Block(kind, role, text, text_tokens(len(text)) + IMAGE_TOKENS * len(others), ref=raw["tool_use_id"])
        block.parts = tuple([part["type"] for part in parts])
    elif kind in ("thinking", "redacted_thinking"):
        hidden = raw.get("signature") or raw.get("data") or ""  # the text is often left out; this grows with it
        block = Block(kind, role, "", len(hidden) // SIGNATURE_CHARS_PER_TOKEN)
    elif kind in ("image", "document"):
        hidden = _unmarked(raw)
        block = Block(kind, role, "", IMAGE_TOKENS)
    else:
        text = _unmarked(raw)
        block = Block(kind, role, text, text_tokens(len(text)), tool=_string(raw.get("name")))
    block.digest = fingerprint(role, kind, block.ref, block.tool, block.text, hidden)
    return block


def append(section: list[Block], block: Block) -> None:
    if section:
        last = section[-1]
        block.chain = link(last.chain, block.digest)
        block.upto = last.upto + block.tokens
        continues_a_run = block.kind == last.kind and bool(block.ref)
        block.position = last.position if continues_a_run else last.position + 1
        begins_a_reply = block.role == "assistant" and last.role != "assistant"
        block.turn = last.turn + 1 if begins_a_reply else last.turn
    else:
        block.chain = block.digest
        block.upto = block.tokens
        block.turn = 1 if block.role == "assistant" else 0
    section.append(block)


class History:
    """The message blocks of a prompt, and its tool uses in the order of their calls."""

    def __init__(self, blocks: list[Block] | None = None, uses: list[Use] | None = None) -> None:
        self.blocks = blocks or []
        self.uses = uses or []

    def first(self, count: int) -> History:
        uses = self.uses[:]
        while uses and uses[-1].call >= count:
            uses.pop()
        if count and uses:  # the last reply's results may lie on both sides of the cut
            start = len(uses)
            while start and self.blocks[uses[start - 1].call].turn == self.blocks[count - 1].turn:
                start -= 1
            uses[start:] = [use for use in uses[start:] if use.result < count]
        return History(self.blocks[:count], uses)

    def add_message(self, number: int, added: list[Block]) -> None:
        blocks = self.blocks
        results = {}
        for slot, block in enumerate(added):
            block.message = number
            block.slot = slot
            if block.kind == "tool_result":
                results[block.ref] = len(blocks)
            append(blocks, block)
        if not results:
            return
        found = []
        for index in range(len(blocks) - len(added) - 1, -1, -1):
            call = blocks[index]
            if not results or call.turn != blocks[-1].turn:
                break
            if call.kind == "tool_use" and call.ref in results:
                found.append(Use(call.ref, call.tool, index, results.pop(call.ref)))
        while found and self.uses and self.uses[-1].call > found[-1].call:
            found.append(self.uses.pop())
            found.sort(key=lambda use: -use.call)
        self.uses += reversed(found)


class Prompt:
    """`markers` maps a block's index to the TTL that the client asked for there."""

    def __init__(self, model: str, settings: int, head: list[Block], history: History, markers: dict[int, int]) -> None:
        self.model = model
        self.settings = settings
        self.head = head
        self.markers = markers
        self.history = history
        self.blocks = history.blocks
        self.uses = history.uses
        self.last = len(self.blocks) - 1
        self.turn = self.blocks[-1].turn
        self.head_tokens = head[-1].upto if head else 0
        self.head_key = link(settings, head[-1].chain if head else 0)
        self._model_key = fingerprint(model)

    def block(self, index: int) -> Block:
        return self.head[index] if index < 0 else self.blocks[index]

    def key(self, index: int) -> int:
        """The cache's key for the prefix that ends with this block."""
        if index < 0:
            return self.head[index].chain ^ self._model_key
        return self.blocks[index].chain ^ self.head_key ^ self._model_key

    def tokens(self, index: int) -> int:
        return self.head[index].upto if index < 0 else self.head_tokens + self.blocks[index].upto

    def position(self, index: int) -> int:
        return index if index < 0 else self.blocks[index].position

    def markable(self, index: int) -> int | None:
        """The nearest block at or before `index` that may carry a marker."""
        for candidate in range(index, -len(self.head) - 1, -1):
            block = self.block(candidate)
            if block.kind in MARKABLE and (block.text or block.kind != "text"):
                return candidate
        return None

    def turn_end(self, index: int) -> int:
        """The last block before the next reply."""
        while index < self.last and self.blocks[index + 1].role != "assistant":
            index += 1
        return index

    @property
    def before_newest_turn(self) -> int | None:
        """The last block of the request before this one."""
        turn = self.turn
        return next((index for index in range(self.last, -1, -1) if self.blocks[index].turn < turn), None)

    @property
    def answers_a_call(self) -> bool:
        """Whether the newest turn brings tool results, and not just a prompt from the user."""
        return bool(self.uses) and self.blocks[self.uses[-1].result].turn == self.turn

    @property
    def ttl(self) -> int:
        """The TTL of the client's last marker."""
        return self.markers[max(self.markers)] if self.markers else FIVE_MINUTES

    @property
    def own_tool_tokens(self) -> int:
        return sum([block.tokens for block in self.head if block.tool.startswith(OWN_TOOL_PREFIXES)])

    @property
    def offers_expand(self) -> bool:
        return any(block.tool in EXPAND_TOOLS for block in self.head)

    @property
    def root(self) -> int:
        """Names a conversation by its model and first message. Stored decisions are found by it."""
        opening = self.blocks[:_ROOT_BLOCKS]
        end = next((index for index, block in enumerate(opening) if block.message), len(opening))
        return fingerprint(self.model, str(self.blocks[end - 1].chain))

    @property
    def tip(self) -> tuple[int, int]:
        """The last block's index and hash, to ask later whether a prompt `extends` this one."""
        return self.last, self.blocks[-1].chain

    def extends(self, index: int, chain: int) -> bool:
        """Whether this prompt continues a history that ended at `index` with that hash."""
        return index < 0 or (index <= self.last and self.blocks[index].chain == chain)
