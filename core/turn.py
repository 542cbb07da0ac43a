"""The record of one request: counts, ids and reasons, and nothing private."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cachelane.core.bill import DOLLARS, Bill, in_input_tokens, input_token_price, output_in_input_tokens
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

    def set_prices(self, model: Model, usage: Usage, plain: Bill) -> None:
        """`plain` is what plain Claude Code would have paid in its place."""
        paid = Bill.of(model, usage)
        caused_output = usage.output - sum([charge.usage.output * charge.times for charge in plain.charges])
        caused_units = output_in_input_tokens(model, usage, caused_output)
        self.model = model.name
        self.usage = usage
        self.token_usd = input_token_price(model, usage, self.at)
        self.cost_units = in_input_tokens(paid) + max(0, caused_units)
        self.baseline_units = in_input_tokens(plain) + max(0, -caused_units)
        self.paid_usd = None
        self.saved_usd = None
        if model.prices:
            self.paid_usd = DOLLARS.worth(paid, self.at)
            self.saved_usd = DOLLARS.worth(plain, self.at) - self.paid_usd

    def with_extras(self, billed: Billed, models: ModelTable) -> list[Turn]:
        """This turn, and one more for each piece of work that was billed beside it."""
        turns = [self]
        for number, (name, usage) in enumerate(billed.extras):
            extra = Turn(self.at, self.session, self.agent, "extra", source=self.source, agent_type=self.agent_type)
            extra.message_id = self.message_id and f"{self.message_id} {number}"
            extra.subscription = self.subscription
            model = models[name or self.model]
            extra.set_prices(model, usage, Bill.of(model, usage))
            turns.append(extra)
        return turns
