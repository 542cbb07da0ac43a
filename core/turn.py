"""The record of one request: counts, ids and reasons, and nothing private."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cachelane.core.models import Model
from cachelane.core.usage import Usage

# Why a cached prefix had to be written again.
IDLE_EXPIRY = "idle expiry"
MODEL_SWITCH = "model switch"
COMPACTION = "compaction"
CHANGED_HEAD = "changed tools or system"
EDITED_HISTORY = "edited history"
PRUNE = "prune"
UNKNOWN = "unknown"


@dataclass(slots=True)
class Turn:
    """Cost units are uncached input tokens. They cover the prompt, and any output that CacheLane caused."""

    at: float
    session: str
    agent: str = ""
    kind: str = "turn"  # or "side", "ping", or "fault" for a request that was passed on unplanned
    model: str = ""
    message_id: str | None = None
    source: str = "proxy"  # or "transcript"
    usage: Usage = field(default_factory=Usage)
    cost_units: float = 0
    baseline_units: float = 0
    paid_usd: float | None = 0
    saved_usd: float | None = 0
    cause: str = ""
    cause_usd: float = 0
    drift_region: str = ""
    drift_kind: str = ""
    # Counters, summed into the totals:
    pruned_blocks: int = 0
    shrunk_tokens: int = 0
    expands: int = 0
    cache_injected: int = 0
    ttl_advice: int = 0
    fallbacks: int = 0
    # About the session, as of this turn:
    subscription: bool = False
    warm_until: float = 0
    detail: dict[str, Any] | None = None


def unaided_turn(model: Model, turn: Turn) -> Turn:
    """Prices a request that went out as plain Claude Code sent it."""
    turn.cost_units = turn.baseline_units = model.rates.of_prompt(turn.usage)
    turn.paid_usd = model.dollars(turn.usage, turn.at)
    turn.saved_usd = None if turn.paid_usd is None else 0
    return turn
