"""The record of one request: counts, ids and reasons, and nothing private."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from cachelane.core.bill import DOLLARS, Bill
from cachelane.core.models import Model, ModelTable
from cachelane.core.usage import NO_USAGE, Billed, Usage

NO_SESSION = "no-session"  # of a caller that is not Claude Code

# Why a cached prefix had to be written again.
IDLE_EXPIRY = "idle expiry"
MODEL_SWITCH = "model switch"
COMPACTION = "compaction"
CHANGED_HEAD = "changed tools or system"
CHANGED_SETTINGS = "changed effort or speed"
CLIENT_UPDATE = "Claude Code update"
EDITED_HISTORY = "edited history"
OLD_THINKING = "old thinking dropped"
LOADED = "tool or skill loaded"
PRUNE = "prune"
UNKNOWN = "unknown"


@dataclass(slots=True)
class Turn:
    """Cost units are uncached input tokens. They cover the prompt, and any output that CacheLane caused."""

    at: float
    session: str
    agent: str = ""
    # Or "side", "ping", "extra" for work billed beside a reply, or "fault" for a request passed on unplanned.
    kind: str = "turn"
    model: str = ""
    message_id: str | None = None
    source: str = "proxy"  # or "plugin", or "transcript"
    usage: Usage = NO_USAGE
    agent_type: str = ""
    cost_units: float = 0
    baseline_units: float = 0
    paid_usd: float | None = 0
    saved_usd: float | None = 0
    token_usd: float = 0  # the price of one uncached input token, by which a plan's meter weighs models
    cause: str = ""
    cause_usd: float = 0
    drift_region: str = ""
    drift_kind: str = ""
    # Counters, summed into the totals:
    pruned_blocks: int = 0
    shrunk_tokens: int = 0
    expands: int = 0
    compactions: int = 0  # that CacheLane asked for
    cache_injected: int = 0
    ttl_advice: int = 0
    fallbacks: int = 0
    # About the session, as of this turn:
    subscription: bool = False
    warm_until: float = 0
    detail: dict[str, Any] | None = None

    def priced(self, model: Model, usage: Usage, plain: Bill | None = None) -> Turn:
        """`plain` is what plain Claude Code would have paid in its place; by default, the same."""
        paid = Bill.of(model, usage)
        plain = paid if plain is None else plain
        caused_output = usage.output - sum([charge.usage.output * charge.times for charge in plain.charges])
        prices = model.prices_for(usage, self.at)
        self.model, self.usage, self.token_usd = model.name, usage, prices.input / 1e6
        self.cost_units = paid.units() + max(0, caused_output) * prices.output / prices.input
        self.baseline_units = plain.units() + max(0, -caused_output) * prices.output / prices.input
        self.paid_usd = self.saved_usd = None
        if model.prices:
            self.paid_usd = DOLLARS.worth(paid, self.at)
            self.saved_usd = DOLLARS.worth(plain, self.at) - self.paid_usd
        return self

    def with_extras(self, billed: Billed, models: ModelTable) -> list[Turn]:
        """This turn, and one more for each piece of work that was billed beside it."""
        turns = [self]
        for number, (name, usage) in enumerate(billed.extras):
            extra = Turn(self.at, self.session, self.agent, "extra", source=self.source, agent_type=self.agent_type)
            identity = self.message_id and f"{self.message_id} {number}"
            extra = replace(extra, message_id=identity, subscription=self.subscription)
            turns.append(extra.priced(models[name or self.model], usage))
        return turns
