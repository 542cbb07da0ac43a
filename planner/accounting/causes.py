"""Why a cached prefix had to be written again."""

from __future__ import annotations

from typing import NamedTuple

from cachelane.core import turn
from cachelane.core.usage import Usage, lost_tokens
from cachelane.planner import tuning
from cachelane.planner.accounting.observed import Previous, Sending

# These would have happened to plain Claude Code too, whatever we did to the cache.
BY_THE_CLIENT = turn.MODEL_SWITCH, turn.CHANGED_HEAD, turn.CHANGED_SETTINGS, turn.EDITED_HISTORY


class Miss(NamedTuple):
    cause: str = ""
    tokens: int = 0


NO_MISS = Miss()


def looks_rewound(usage: Usage, cached: int) -> bool:
    return usage.prompt < tuning.SAME_CONVERSATION * cached


def name(previous: Previous, sent: Sending, usage: Usage, at: float, clue: str = "") -> Miss:
    """`clue` is a cause that the witness saw for itself. It counts where nothing plainer explains the miss."""
    if previous.was_compacted:
        return Miss(turn.COMPACTION, usage.written)
    lost = lost_tokens(usage, previous.cached)
    if not lost:
        return NO_MISS
    if sent.model.name != previous.model:
        return Miss(turn.MODEL_SWITCH, lost)
    if at > previous.warm_until:
        return Miss(turn.IDLE_EXPIRY, lost)
    if clue:
        return Miss(clue, lost)
    if sent.effort != previous.effort:
        return Miss(turn.CHANGED_SETTINGS, lost)
    if looks_rewound(usage, previous.cached):
        return Miss(turn.EDITED_HISTORY, lost)
    return Miss(turn.UNKNOWN, lost)
