"""A model of the API's prompt cache, for one conversation.

Entries are written at markers. A marker finds an entry up to 20 positions before it. A hit renews every live entry on
its path. A 1-hour marker disregards 5-minute entries before it.
"""

from __future__ import annotations

from bisect import bisect_right, insort
from collections.abc import Iterable
from typing import NamedTuple

from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR, Prompt, link
from cachelane.core.usage import Usage

LOOKBACK = 20
MAX_MARKERS = 4
NOWHERE = -(1 << 30)  # an index before every block
# Besides the marked entries, only these few are checked on every request. The rest matter only after a rewind.
_OLDEST_KEPT = 1
_NEWEST_KEPT = 2
_MOST_PASSED = 200


class Edits:
    """What is done to a prompt's blocks before the cache sees them, as running totals."""

    def __init__(self, changes: Iterable[tuple[int, int, int]] = ()) -> None:
        """Each change is a block's index, the tokens that it loses, and a hash of what is done to it."""
        self.indexes: list[int] = []
        self.removed = [0]
        self.signatures = [0]
        for index, tokens, tag in sorted(changes):
            self.indexes.append(index)
            self.removed.append(self.removed[-1] + tokens)
            self.signatures.append(link(self.signatures[-1], tag + index))

    def removed_upto(self, index: int) -> int:
        return self.removed[bisect_right(self.indexes, index)]


NO_EDITS = Edits()


class Layout:
    """A prompt after its edits."""

    __slots__ = ("edits", "prompt", "total")

    def __init__(self, prompt: Prompt, edits: Edits = NO_EDITS) -> None:
        self.prompt = prompt
        self.edits = edits
        self.total = prompt.tokens(prompt.last) - edits.removed[-1]

    def key(self, index: int) -> int:
        return self.prompt.key(index) ^ self.edits.signatures[bisect_right(self.edits.indexes, index)]

    def tokens(self, index: int) -> int:
        return 0 if index == NOWHERE else self.prompt.tokens(index) - self.edits.removed_upto(index)


class Entry(NamedTuple):
    block: int
    key: int
    ttl: int
    expires: float


CacheState = tuple[list[Entry], list[Entry], float]


class Lookup(NamedTuple):
    """How far a request is read, written for an hour, and written at all."""

    hit: int
    long: int
    short: int

    def usage(self, layout: Layout, scale: float = 1) -> Usage:
        read, long, short = (int(scale * layout.tokens(index)) for index in self)
        return Usage(int(scale * layout.total) - short, read, short - long, long - read)


def _last_long(markers: dict[int, int]) -> int:
    return max([index for index, ttl in markers.items() if ttl == ONE_HOUR], default=NOWHERE)


def look_up(prompt: Prompt, live: list[Entry], markers: dict[int, int]) -> Lookup:
    hit = NOWHERE
    last_long = _last_long(markers)
    for entry in reversed(live):
        index = entry.block
        if (entry.ttl == ONE_HOUR or index >= last_long) and (
            index in markers
            or any(index < marker and prompt.position(marker) - prompt.position(index) < LOOKBACK for marker in markers)
        ):
            hit = index
            break
    return Lookup(hit, max(hit, last_long), max([hit, *markers]))


class PromptCache:
    def __init__(self, entries: Iterable[Entry] = (), passed: Iterable[Entry] = (), read_at: float = 0) -> None:
        self.entries = sorted(entries)
        self._passed = list(passed)  # earlier turns' entries, all renewed by the last read
        self._read_at = read_at

    def state(self) -> CacheState:
        return self.entries, self._passed[:], self._read_at

    def live(self, layout: Layout, now: float) -> list[Entry]:
        """The unexpired entries that hold a prefix of `layout`, shortest first."""
        first = -len(layout.prompt.head)
        last = layout.prompt.last

        def holds(entry: Entry) -> bool:
            return entry.expires > now and first <= entry.block <= last and layout.key(entry.block) == entry.key

        live = list(filter(holds, self.entries))
        if self._passed and (not live or live[-1].block < self._passed[-1].block):
            renewed = (entry._replace(expires=self._read_at + entry.ttl) for entry in reversed(self._passed))
            if (deepest := next(filter(holds, renewed), None)) and deepest.key not in [entry.key for entry in live]:
                live = sorted([*live, deepest])
        return live

    def record(self, layout: Layout, live: list[Entry], markers: dict[int, int], lookup: Lookup, now: float) -> None:
        """Apply a request that started at `now`. Of the entries off its path, the newest few are kept."""
        last_long = _last_long(markers)
        entries = []
        others = [entry for entry in self.entries if entry.expires > now and entry not in live]
        for entry in live:
            block, key, ttl, expires = entry
            if block <= lookup.hit:
                renewal = ttl if block <= last_long else FIVE_MINUTES
                entries.append(Entry(block, key, ttl, max(expires, now + renewal)))
            elif block not in markers:
                entries.append(entry)
        entries += [Entry(i, layout.key(i), ttl, now + ttl) for i, ttl in markers.items() if i > lookup.hit]
        entries.sort()
        self._read_at = now
        passed = self._passed
        while passed and passed[-1].block >= lookup.hit:
            passed.pop()
        spare = [entry for entry in entries if entry.block >= 0 and entry.block not in markers]
        for entry in spare[_OLDEST_KEPT:-_NEWEST_KEPT]:
            entries.remove(entry)
            if entry.block < lookup.hit:
                insort(passed, entry)
        del passed[:-_MOST_PASSED]
        if others:
            entries = sorted(entries + sorted(others, key=lambda entry: entry.expires)[-MAX_MARKERS:])
        self.entries = entries

    def send(self, layout: Layout, markers: dict[int, int], now: float) -> Lookup:
        live = self.live(layout, now)
        lookup = look_up(layout.prompt, live, markers)
        self.record(layout, live=live, markers=markers, lookup=lookup, now=now)
        return lookup
