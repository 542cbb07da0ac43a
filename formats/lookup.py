"""Answers `cachelane_expand` from a conversation's history: a search, one thing whole, or a listing."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from cachelane.formats import entries, originals, ranking, terms
from cachelane.formats.ancestry import Line
from cachelane.formats.entries import USERS_WORDS, Entry
from cachelane.formats.originals import Call, Result, text_part, text_result
from cachelane.formats.rows import Kind

LONGEST_SEARCH = 5000
LONGEST_LISTING = 10_000
_MOST_HITS = 15
_LONGEST_PROMPT = 300
_LONGEST_REPLY = 80
_FOUND = "Earlier in this conversation, best match first. For the whole of one, pass its [id] as block_id."
_CUT_SHORT = "This session was forked, and the transcript of its earlier part is gone."


def _one_line(text: str, length: int) -> str:
    line = " ".join(text[: 4 * length].split())
    if len(line) > length or len(text) > 4 * length:
        return line[:length] + "…"
    return line


def _page(title: str, listed: Sequence[Entry], describe: Callable[[Entry], str], offset: int) -> Result:
    """The newest that fit, after skipping `offset` of them."""
    if offset >= len(listed):
        return text_result(f"There are only {len(listed)}.", is_error=True)
    lines: list[str] = []
    room = LONGEST_LISTING - 200
    for entry in reversed(listed[: len(listed) - offset]):
        line = describe(entry)[:1000]
        room -= len(line) + 1
        if room < 0:
            break
        lines.append(line)
    heading = f"{title}, newest last. For the whole of one, pass its id as block_id."
    if earlier := len(listed) - offset - len(lines):
        heading += f" For the {earlier:,} before these, pass offset={offset + len(lines)}."
    return text_result("\n".join([heading, *reversed(lines)]))


def _describe_prompt(entry: Entry) -> str:
    return f"{entry.heading}: {_one_line(entry.text(), _LONGEST_PROMPT)}"


def _describe_briefly(entry: Entry) -> str:
    if entry.call:
        return f"{entry.short_id} {entry.call.label}"
    if entry.kind is Kind.FILE:
        return f"{entry.short_id} {entry.label}"
    return f"{entry.short_id} {entry.label}, turn {entry.turn}: {_one_line(entry.text(), _LONGEST_REPLY)}"


class Archive:
    def __init__(self, line: Line) -> None:
        self._is_whole = line.is_whole
        self._all = list(entries.of_line(line))
        # Our own answers only repeat the rest, so nothing but their id finds them.
        self._entries = [entry for entry in self._all if not (entry.call and entry.call.is_ours)]

    @property
    def call_ids(self) -> list[str]:
        return [entry.id for entry in self._entries if entry.kind is Kind.CALL]

    def _users_words(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.kind in USERS_WORDS]

    def _noting_gaps(self, result: Result) -> Result:
        if not self._is_whole:
            result["content"].append(text_part(_CUT_SHORT))
        return result

    def search(self, question: str, *, only_prompts: bool = False) -> Result:
        wanted = terms.of_question(question)
        if not wanted:
            return text_result("A search needs a word or a number.", is_error=True)
        hits = [_FOUND]
        room = LONGEST_SEARCH - len(_FOUND) - len(_CUT_SHORT)
        for passage in ranking.search(self._users_words() if only_prompts else self._entries, wanted):
            hit = f"{passage.entry.heading[:200]}:\n{passage.excerpt}"
            if len(hit) + 2 <= room:
                hits.append(hit)
                room -= len(hit) + 2
            if len(hits) > _MOST_HITS or room < 200:
                break
        if len(hits) == 1:
            nothing = f"Nothing earlier in this conversation has the words {question[:200]!r}."
            return self._noting_gaps(text_result(nothing, is_error=True))
        return self._noting_gaps(text_result("\n\n".join(hits)))

    def prompts(self, offset: int) -> Result:
        said = self._users_words()
        if not said:
            return text_result("The user has said nothing yet.")
        return self._noting_gaps(_page("What the user has said", said, _describe_prompt, offset))

    def out_of_view(self, changed: Container[str], offset: int) -> Result:
        """`changed` holds the ids of the calls that the proxy pruned or shrank, which the client knows nothing of."""
        listed: dict[str, Entry] = {}
        for entry in self._entries:
            is_gone = not entry.is_in_view or (entry.call and entry.call.id in changed)
            if is_gone and entry.kind not in (Kind.NOTE, Kind.SUMMARY):
                listed.setdefault(entry.id, entry)
        if not listed:
            return self._noting_gaps(text_result(originals.NOTHING_PRUNED))
        return self._noting_gaps(_page("No longer in view", list(listed.values()), _describe_briefly, offset))

    def whole(self, query: str, changed: Container[str]) -> Result | None:
        """By an id or its end, a path or a command."""
        named = next((entry for entry in reversed(self._all) if originals.has_id(entry.id, query)), None)
        if named and not named.call and named.kind is not Kind.FILE:
            return {"content": [originals.mcp_part(part) for part in named.parts()], "isError": False}
        sources = [entry for entry in self._all if entry.kind in (Kind.CALL, Kind.FILE)]
        calls = [entry.call or Call(entry.id, "Read", entry.attached_path, "") for entry in sources]
        gone = {entry.id for entry in sources if not entry.is_in_view or entry.id in changed}
        number = originals.find(calls, gone, query)
        if number is not None:
            return originals.original(calls[number], self._content(sources[number]), later=calls[number + 1 :])
        if named and named.call:  # a result whose call is on a torn line
            return originals.original(named.call, named.parts(), later=[])
        return None

    def _content(self, source: Entry) -> list[originals.Part]:
        if not source.call:
            return source.parts()
        result = next((entry for entry in self._all if entry.piece.answers == source.call.id), None)
        output = result.parts() if result else [text_part("This call has no result yet.")]
        return originals.with_input(source.call, source.text(), output)
