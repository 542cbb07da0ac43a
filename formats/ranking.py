"""Ranks short passages against a question, with SQLite's FTS5. The index lives in memory, for one search."""

from __future__ import annotations

import difflib
import itertools
import math
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from cachelane.core import CacheLaneError
from cachelane.formats import sifting, terms
from cachelane.formats.entries import USERS_WORDS, Entry
from cachelane.formats.rows import Kind

# What was said counts for more than what was read.
_KIND_WEIGHTS = {
    Kind.PROMPT: 1.3,
    Kind.INTERJECTION: 1.3,
    Kind.FEEDBACK: 1.3,
    Kind.REPLY: 1.2,
    Kind.FILE: 1.0,
    Kind.CALL: 0.9,
    Kind.RESULT: 0.9,
    Kind.SUMMARY: 0.9,
    Kind.NOTE: 0.7,
}
_IN_VIEW_WEIGHT = 0.85
_ASKING_PROMPT_WEIGHT = 0.2  # it has every word of the question, and no answer
_ROOT_WEIGHT = 0.6
_RESPELLING_WEIGHT = 0.7
_PHRASE_WEIGHT = 0.3
_FURTHER_PASSAGE_WEIGHT = 0.8
_SAME_SHARE = 0.75  # of their words, for two passages to be near-duplicates
_MOST_CONSIDERED = 400
_LONGEST_CONTEXT = 300
_MOST_AT_AN_END = 50
_MARGIN = 80
_PASSAGE = re.compile(r".{1,360}\Z|.{180,360}\n|.{180,360}(?:[.!?] |\u3002)|.{180,360}\s|.{1,360}", re.DOTALL)
_SCHEMA = """
    PRAGMA temp_store = MEMORY;
    CREATE VIRTUAL TABLE passages USING fts5(
        body, context, content = '', tokenize = "porter unicode61 remove_diacritics 0 categories 'L* N* Mc Mn'"
    );
    CREATE VIRTUAL TABLE vocabulary USING fts5vocab(passages, row);
"""


class Passage(NamedTuple):
    entry: Entry
    text: str
    excerpt: str  # the text, and a little on either side
    context: str  # what it answers: a prompt, a question or a command


def _excerpt(text: str, start: int, end: int) -> str:
    excerpt = text[max(0, start - _MARGIN) : end + _MARGIN].strip()
    if start > _MARGIN:
        excerpt = "…" + excerpt
    if end + _MARGIN < len(text):
        excerpt += "…"
    return excerpt


def _spans(text: str, roots: list[str]) -> Iterator[tuple[int, int]]:
    """Of a very long text, only passages that hold a word of the question."""
    spans = (match.span() for match in _PASSAGE.finditer(text))
    if len(text) <= sifting.LONGEST_INDEXED_WHOLE:
        return spans
    holding: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for start, end in spans:
        folded = terms.fold(text[start:end])
        for root in roots:
            if root in folded:
                holding[root].append((start, end))
    # Each word gets a share, so that a rare one is not crowded out.
    return iter(
        sorted({span for found in holding.values() for span in (*found[:_MOST_AT_AN_END], *found[-_MOST_AT_AN_END:])})
    )


def _passages(entries: Sequence[Entry], question: list[str]) -> Iterator[Passage]:
    roots = [terms.root(term) for term in question]
    prompt = ""
    prompt_turn = 0
    asked = ""
    # The remarks between a turn's calls seldom answer its prompt, and would crowd out the reply that does.
    last_replies = {entry.turn: entry for entry in entries if entry.kind is Kind.REPLY}
    for entry in sifting.sift(entries, question):
        text = entry.text()
        context = ""
        if entry.kind is Kind.PROMPT:
            context = asked if entry.turn == prompt_turn + 1 else ""
            prompt = text[:_LONGEST_CONTEXT]
            prompt_turn = entry.turn
            asked = ""
        elif entry.kind is Kind.REPLY:
            context = prompt if entry is last_replies.get(prompt_turn) else ""
            asked = text[-_LONGEST_CONTEXT:] if any(mark in text[-100:] for mark in "?\uff1f") else ""
        elif entry.kind in (Kind.RESULT, Kind.FEEDBACK, Kind.FILE):
            context = entry.label
        context = terms.searchable(context)
        for start, end in _spans(text, roots):
            yield Passage(entry, text=text[start:end], excerpt=_excerpt(text, start, end), context=context)


class _Index:
    def __init__(self, db: sqlite3.Connection, passages: list[Passage]) -> None:
        self._db = db
        self._size = len(passages)
        try:
            db.executescript(_SCHEMA)
        except sqlite3.OperationalError as error:
            raise CacheLaneError(f"Searching needs a Python whose SQLite has FTS5: {error}") from error
        rows = ((number, terms.searchable(one.text), one.context) for number, one in enumerate(passages))
        db.executemany("INSERT INTO passages (rowid, body, context) VALUES (?, ?, ?)", rows)

    def _matches(self, words: str, *, as_prefix: bool = False) -> dict[int, float]:
        """A score for each passage that has these words in a row. They hold no quote, so they stay text."""
        phrase = f'"{words}" *' if as_prefix else f'"{words}"'
        query = "SELECT rowid, -bm25(passages, 1.0, 0.0) FROM passages WHERE passages MATCH ?"
        found = self._db.execute(query, (phrase,)).fetchall()
        in_body = sum(1 for _, bm25 in found if bm25)
        # Having a rare word counts for more than repeating a common one.
        rarity = math.log(1 + self._size / (1 + in_body))
        # A word in the context alone counts as one use in a passage of usual length.
        return {number: rarity + (bm25 or rarity) for number, bm25 in found}

    def _respellings(self, term: str) -> list[str]:
        """The indexed words that hold this one, or differ from it by a slip."""
        if len(term) < 4:
            return []
        query = "SELECT term FROM vocabulary WHERE instr(term, ?) LIMIT 5"
        holding = [word for (word,) in self._db.execute(query, (term,))]
        if holding or not term.isalpha():
            return holding
        query = "SELECT term FROM vocabulary WHERE term GLOB ?"
        alike = [word for (word,) in self._db.execute(query, (term[0] + "*",))]
        halves = [f"{term[:cut]} {term[cut:]}" for cut in range(2, min(len(term) - 1, 20))]
        return difflib.get_close_matches(term, alike, n=3, cutoff=0.8) + halves

    def _term_scores(self, term: str) -> dict[int, float]:
        if terms.is_unspaced(term):
            return self._matches(term, as_prefix=True)
        scores = self._matches(term)
        others = []
        if len(term) >= 4:
            others.append((_ROOT_WEIGHT, self._matches(terms.root(term), as_prefix=True)))
        if not scores:
            others += [(_RESPELLING_WEIGHT, self._matches(word)) for word in self._respellings(term)]
        for weight, found in others:
            for number, score in found.items():
                scores.setdefault(number, weight * score)
        return scores

    def scores(self, question: list[str]) -> dict[int, float]:
        totals: defaultdict[int, float] = defaultdict(float)
        matched: defaultdict[int, int] = defaultdict(int)
        for term in question:
            for number, score in self._term_scores(term).items():
                totals[number] += score
                matched[number] += 1
        for first, second in itertools.pairwise(question):
            for number, score in self._matches(f"{first} {second}").items():
                totals[number] += _PHRASE_WEIGHT * score
            if not terms.is_unspaced(first):  # "time zone" for "timezone"
                for number, score in self._matches(first + second).items():
                    totals[number] += score
                    matched[number] += 2
        return {number: total * math.sqrt(max(1, matched[number])) for number, total in totals.items()}


def _weight(entry: Entry, asking: Entry | None) -> float:
    weight = _KIND_WEIGHTS[entry.kind]
    if entry.is_in_view:
        weight *= _ASKING_PROMPT_WEIGHT if entry is asking else _IN_VIEW_WEIGHT
    return weight


class _Shown(NamedTuple):
    words: frozenset[str]
    gist: frozenset[str]  # the words of its best line


def _as_shown(passage: Passage, roots: list[str]) -> _Shown:
    lines = [re.sub(r"^ *\d+[\t\u2192:]", "", line) for line in passage.text.splitlines()]
    best = max(lines, key=lambda line: sum(root in terms.fold(line) for root in roots))
    return _Shown(frozenset(terms.words_of("\n".join(lines))), frozenset(terms.words_of(best)))


def _are_alike(one: frozenset[str], other: frozenset[str]) -> bool:
    return len(one & other) >= _SAME_SHARE * max(len(one), len(other))


def _distinct(ranked: list[Passage], question: list[str]) -> Iterator[Passage]:
    """A near-duplicate is let through once if its best line differs, since that may be a value that changed."""
    roots = [terms.root(term) for term in question]
    shown: list[_Shown] = []
    for passage in ranked:
        this = _as_shown(passage, roots)
        alike = [other for other in shown if _are_alike(this.words, other.words)]
        repeats_line = len(this.gist) >= 8 and any(this.gist == other.gist for other in shown)
        if repeats_line or len(alike) > 1 or (alike and alike[0].gist == this.gist):
            continue
        shown.append(this)
        yield passage


def search(entries: Sequence[Entry], question: list[str]) -> Iterator[Passage]:
    """Best first, and of equals the newest."""
    passages = list(_passages(entries, question))
    with closing(sqlite3.connect(":memory:")) as db:
        scores = _Index(db, passages).scores(question)
    asking = next((entry for entry in reversed(entries) if entry.kind in USERS_WORDS), None)
    earlier: defaultdict[Entry, int] = defaultdict(int)
    weighted = []
    for number in sorted(scores, key=scores.__getitem__, reverse=True):
        entry = passages[number].entry
        weight = _weight(entry, asking) * _FURTHER_PASSAGE_WEIGHT ** earlier[entry]
        weighted.append((scores[number] * weight, number))
        earlier[entry] += 1
    weighted.sort(reverse=True)
    return _distinct([passages[number] for _, number in weighted[:_MOST_CONSIDERED]], question)
