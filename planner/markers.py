"""Places cache markers: the client's own, and ours in the slots that it leaves free."""

from __future__ import annotations

from collections.abc import Mapping

from cachelane.core.cache import LOOKBACK, MAX_MARKERS, NOWHERE, Entry
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR, Prompt


def _spare_slot(prompt: Prompt) -> int | None:
    """A client's marker inside the head adds little while a later one ends the head."""
    in_head = sorted(index for index in prompt.markers if index < 0)
    return in_head[0] if len(in_head) > 1 and len(prompt.markers) < MAX_MARKERS else None


def with_opening(prompt: Prompt, placed: dict[int, int]) -> dict[int, int]:
    """A free slot keeps the first message cached. It holds the listings and CLAUDE.md, and no prune takes it."""
    opening = next((index for index, block in enumerate(prompt.blocks) if block.turn), 0) - 1
    later = [index for index in placed if index > opening]
    if opening < 0 or opening in placed or not later:
        return placed
    markers = dict(placed)
    if len(markers) == MAX_MARKERS and (spare := _spare_slot(prompt)) in markers:
        del markers[spare]
    if len(markers) == MAX_MARKERS:
        return placed
    return dict(sorted((markers | {opening: markers[min(later)]}).items()))


def place(prompt: Prompt, base: Mapping[int, int], live: list[Entry], long_until: int) -> dict[int, int]:
    """`base`, with markers that reach the cache, and keep all up to `long_until` for an hour."""
    markers = dict(sorted(base.items())[-MAX_MARKERS:])
    if not markers:
        return markers
    tail = max(markers)
    deepest = live[-1].block if live else NOWHERE
    if deepest > tail and len(markers) < MAX_MARKERS:  # a compaction can leave a cached turn unmarked
        markers[deepest] = markers[tail]
        tail = deepest
    if markers[tail] == FIVE_MINUTES:  # an entry is renewed for an hour only under a 1-hour marker
        long_until = max([long_until, *(entry.block for entry in live if entry.ttl == ONE_HOUR)])
    wanted = [min(long_until, tail)]
    # Counted in blocks, not positions: only Anthropic's own API is known to merge runs of tool blocks.
    if not any(deepest <= index < deepest + LOOKBACK for index in (*markers, *wanted)):
        wanted.insert(0, deepest)
    for index in wanted:
        if index == NOWHERE or index in markers or index > tail:
            continue
        if len(markers) == MAX_MARKERS and (spare := _spare_slot(prompt)) in markers:
            del markers[spare]
        if len(markers) < MAX_MARKERS:
            markers[index] = markers[min(later for later in markers if later > index)]
    long_until = max([long_until, *(index for index, ttl in markers.items() if ttl == ONE_HOUR)])
    return {index: ONE_HOUR if index <= long_until else FIVE_MINUTES for index in markers}
