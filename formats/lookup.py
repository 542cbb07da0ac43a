"""Finds things in a session's transcript for `cachelane_expand`: by words, or by a call's id, path or command.

A transcript can be huge, so its lines are sifted as bytes, and only the few that matter are parsed.
"""

from __future__ import annotations

import heapq
import json
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import msgspec

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.prompt import WRITING_TOOLS, as_blocks, read_block
from cachelane.core.usage import as_object, as_objects
from cachelane.formats import originals, transcript
from cachelane.formats.originals import Call, Result, text_part, text_result

MOST_WORDS, MOST_HITS, EXCERPT = 8, 8, 1500
_MOST_CANDIDATES, _MOST_PARSED_BYTES = 300, 20 << 20
_FOUND = "Earlier in this conversation, best match first. For the whole of one, pass its id as block_id."


class _Arguments(msgspec.Struct):
    file_path: Any = ""
    notebook_path: Any = ""
    path: Any = ""
    command: Any = ""


class _Use(msgspec.Struct):
    type: str = ""
    id: str = ""
    name: str = ""
    input: _Arguments | None = None


class _Message(msgspec.Struct):
    content: list[_Use] | str = ""


class _Line(msgspec.Struct):
    message: _Message | None = None


class _Hit(NamedTuple):
    words: int
    at: int
    label: str
    text: str


def _lines(path: str) -> Iterator[tuple[int, bytes]]:
    at = 0
    with transcript.open_lines(path) as file:
        for line in transcript.lines_of(file):
            yield at, line
            at += len(line)


def _record(path: str, at: int) -> dict[str, Any]:
    with open(path, "rb") as file:
        file.seek(at)
        try:
            return as_object(json.loads(file.readline(transcript.LONGEST_LINE)))
        except (ValueError, RecursionError):
            return {}


def _blocks(record: dict[str, Any]) -> list[dict[str, Any]]:
    is_said = record.get("type") in ("user", "assistant")
    said = (
        as_object(record.get("message")).get("content")
        if is_said
        else as_object(record.get("attachment")).get("prompt")
    )
    return as_objects(as_blocks(said))


def _said(record: dict[str, Any]) -> tuple[str, str]:
    """What kind of thing a record holds, and its text."""
    label, texts = "reply" if record.get("type") == "assistant" else "prompt", []
    for raw in _blocks(record):
        try:
            block = read_block("", raw)
        except (KeyError, TypeError, AttributeError):
            continue
        if not block.tool.startswith(OWN_TOOL_PREFIXES) and not block.text.startswith(_FOUND):
            label = {"tool_use": f"{block.tool} call", "tool_result": "tool result"}.get(block.kind, label)
            texts.append(block.text)
    return "summary" if record.get("isCompactSummary") else label, "\n".join(texts)


def _excerpt(text: str, words: list[str]) -> str:
    if len(text) <= EXCERPT:
        return text
    low = text.lower()
    rarest = min((word for word in words if word in low), key=low.count)
    start = max(0, min(low.find(rarest) - EXCERPT // 3, len(text) - EXCERPT))
    return "…" * bool(start) + text[start : start + EXCERPT] + "…" * (start + EXCERPT < len(text))


def search(path: str, query: str, *, every_word: bool = False) -> Result:
    words = sorted(set(query.lower().split()), key=lambda word: (-len(word), word))[:MOST_WORDS]
    typed = {word.lower(): word for word in query.split()}
    # As JSON spells a word: with or without escapes. Bytes have no case beyond ASCII, so its own is tried too.
    spellings = [
        {
            json.dumps(form, ensure_ascii=escaped)[1:-1].encode(errors="replace").lower()
            for form in (word, typed[word], word.capitalize())
            for escaped in (True, False)
        }
        for word in words
    ]
    candidates = []
    for at, line in _lines(path):
        low = line.lower()
        if (
            count := sum([any(map(low.__contains__, forms)) for forms in spellings])
        ) and b'"type":"api-request' not in line[:30]:
            candidates.append((count, b'"tool_use_id"' not in line, at, len(line)))
    hits, parsed = list[Any](), 0
    for _, _, at, size in heapq.nlargest(_MOST_CANDIDATES, candidates):
        if (parsed := parsed + size) > _MOST_PARSED_BYTES and hits:
            break
        label, text = _said(_record(path, at))
        lower = text.lower()
        if (count := sum(word in lower for word in words)) >= (len(words) if every_word else 1):
            hits.append(_Hit(count, at, label, text))
    if not hits:
        return text_result(f"Nothing earlier in this conversation has the words {query[:200]!r}.", is_error=True)
    best = heapq.nlargest(MOST_HITS, hits, key=lambda hit: (hit.words, hit.label == "prompt", hit.at))
    return text_result(
        "\n\n".join([_FOUND, *(f"@{hit.at} ({hit.label}):\n{_excerpt(hit.text, words)}" for hit in best)])
    )


def _calls(path: str) -> dict[Call, int]:
    """Each tool call, and where its line starts."""
    decode, calls = msgspec.json.Decoder(_Line).decode, {}
    for at, line in _lines(path):
        if b'"tool_use"' in line:
            try:
                message = (
                    decode(line).message if b"\\ud" not in line else msgspec.convert(json.loads(line), _Line).message
                ) or _Message()
            except (ValueError, RecursionError):
                continue
            for use in message.content if isinstance(message.content, list) else ():
                if use.type == "tool_use" and (given := use.input):
                    place = given.file_path or given.notebook_path or given.path
                    calls[Call(use.id, use.name, str(place or ""), str(given.command or ""))] = at
    return calls


def expand(path: str, query: str, changed_among: Callable[[list[str]], Container[str]]) -> Result:
    if query.startswith("@") and query[1:].isascii() and query[1:].isdigit() and len(query) < 15:
        text = _said(_record(path, int(query[1:])))[1]
        return text_result(text or f"There is nothing at {query}.", is_error=not text)
    calls = _calls(path)

    def content_of(call: Call) -> list[dict[str, Any]]:
        given, needle = (
            [text_part(_said(_record(path, calls[call]))[1])] * (call.tool in WRITING_TOOLS),
            call.id.encode(errors="replace"),
        )
        for at, line in _lines(path):
            if at > calls[call] and needle in line:
                for block in _blocks(_record(path, at)):
                    if block.get("tool_use_id") == call.id:
                        return given + as_blocks(block.get("content"))
        return [*given, text_part("This call has no result yet.")]

    found = originals.expand(list(calls), content_of, changed_among([call.id for call in calls]), query)
    if (
        found["isError"]
        and not query.startswith("toolu_")
        and not (by_words := search(path, query, every_word=True))["isError"]
    ):
        return by_words
    return found
