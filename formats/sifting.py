"""Chooses what to index for one question. A usual session fits whole; of a huge one, the likeliest part does."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from cachelane.formats import terms
from cachelane.formats.entries import Entry
from cachelane.formats.rows import Kind

MOST_INDEXED = 3_000_000  # characters
LONGEST_INDEXED_WHOLE = 100_000
_SIFTED = 1_000_000
# ASCII, and the bytes of arrows, quotes and box drawing. A text of only these needs no folding beyond its case.
_PLAIN_BYTES = bytes(range(0xC0)) + b"\xe2"
_ESCAPED_LETTER = re.compile(rb"\\u(?!00[01])")


def _folded(entry: Entry, file: IO[bytes]) -> str:
    """The JSON serves for the text, unless it spells letters as escapes."""
    file.seek(entry.row.start)
    raw = file.read(entry.row.length)
    if entry.piece.may_have_side_file or _ESCAPED_LETTER.search(raw):
        return terms.fold(entry.text())
    if raw.isascii() or not raw.translate(None, _PLAIN_BYTES):
        return raw.lower().decode("latin-1")
    return terms.fold(raw.decode(errors="replace"))


def _roots_in(entries: Sequence[Entry], roots: list[str]) -> list[list[str]]:
    with ExitStack() as stack:
        paths = {entry.row.path for entry in entries}
        files = {path: stack.enter_context(open(path, "rb")) for path in paths}
        texts = (_folded(entry, files[entry.row.path]) for entry in entries)
        return [[root for root in roots if root in text] for text in texts]


def _answers(entries: Sequence[Entry]) -> dict[int, int]:
    """Where each call's result is, and each prompt's last reply. They may answer in other words."""
    answers = {}
    calls = {}
    prompt = None
    for number, entry in enumerate(entries):
        if entry.kind is Kind.PROMPT:
            prompt = number
        elif entry.kind is Kind.REPLY and prompt is not None:
            answers[prompt] = number
        elif entry.kind is Kind.CALL:
            calls[entry.id] = number
        elif entry.piece.answers in calls:
            answers[calls[entry.piece.answers]] = number
    return answers


def sift(entries: Sequence[Entry], question: list[str]) -> list[Entry]:
    if sum(entry.piece.size for entry in entries) <= MOST_INDEXED:
        return list(entries)
    found = _roots_in(entries, list({terms.root(term) for term in question}))
    counts = Counter(root for roots in found for root in roots)
    rarity = {root: math.log(1 + len(entries) / count) for root, count in counts.items()}

    def promise(number: int) -> tuple[float, int]:
        entry = entries[number]
        score = sum(rarity[root] for root in found[number])
        # A long text holds many words by chance.
        return score / math.log(100 + entry.piece.size), number

    answers = _answers(entries)
    chosen: set[int] = set()
    size = 0
    for number in sorted((number for number, roots in enumerate(found) if roots), key=promise, reverse=True):
        for member in {number, answers.get(number, number)} - chosen:
            chosen.add(member)
            size += min(entries[member].piece.size, LONGEST_INDEXED_WHOLE)
        if size > _SIFTED:
            break
    return [entries[number] for number in sorted(chosen)]
