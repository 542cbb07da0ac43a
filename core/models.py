"""The model table: prices and cache rules, from the shipped YAML and the user's overrides."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from cachelane.core.usage import Usage

FAST_MULTIPLIER = 2
DEFAULT_MODEL = "claude-opus-5-6"
_DECORATION = re.compile(r"^(?:[\w-]+\.)?anthropic[./]|(?:[-@]\d{8})?(?:-v\d(?::\d)?)?(?:\[1m\])?$")


class Prices(NamedTuple):
    input: float
    output: float
    write_5m: float
    write_1h: float
    read: float

    def of_prompt(self, usage: Usage) -> float:
        return (
            usage.input * self.input
            + usage.cache_read * self.read
            + usage.cache_write_5m * self.write_5m
            + usage.cache_write_1h * self.write_1h
        )


# A model without a price is planned with the dearest reads, which makes pings rarest.
UNPRICED_RATES = Prices(1, 5, 1.25, 2, 0.1)


class Model:
    """The defaults are the cautious ones, and describe a model that the table lacks."""

    def __init__(
        self,
        prices: Prices | None = None,
        min_prefix: int = 1024,
        checks_prefix: bool = True,
        keeps_thinking: bool = True,
        chars_per_token: float = 2.5,
        us_multiplier: float = 1.1,
        compacts_at: float = 367_000,
        long_above: float = math.inf,
        long_prices: Prices | None = None,
        earlier_until: float = 0,
        earlier_prices: Prices | None = None,
    ) -> None:
        self.prices, self.min_prefix, self.checks_prefix = prices, min_prefix, checks_prefix
        self.keeps_thinking, self.chars_per_token, self.us_multiplier = keeps_thinking, chars_per_token, us_multiplier
        self.compacts_at = compacts_at
        self.long_above, self.long_prices = long_above, long_prices
        self.earlier_until, self.earlier_prices = earlier_until, earlier_prices
        # Prices in cost units, where one uncached input token costs 1.
        self.rates = Prices._make(price / prices.input for price in prices) if prices else UNPRICED_RATES

    def prices_for(self, usage: Usage, at: float) -> Prices | None:
        """Dollars per million tokens for this request, or None for a model without a price."""
        prices = self.prices
        if at < self.earlier_until:
            prices = self.earlier_prices or prices
        if usage.prompt > self.long_above:
            prices = self.long_prices or prices
        if prices and (usage.fast or usage.us_only):
            factor = (FAST_MULTIPLIER if usage.fast else 1) * (self.us_multiplier if usage.us_only else 1)
            return Prices._make(price * factor for price in prices)
        return prices

    def dollars(self, usage: Usage, at: float) -> float | None:
        prices = self.prices_for(usage, at)
        return (prices.of_prompt(usage) + usage.output * prices.output) / 1e6 if prices else None

    def rebuild_dollars(self, usage: Usage, tokens: int, at: float) -> float:
        """What it cost to write `tokens` of this request again, over reading them."""
        prices = self.prices_for(usage, at)
        if not prices or not usage.written:
            return 0.0
        write = (usage.cache_write_5m * prices.write_5m + usage.cache_write_1h * prices.write_1h) / usage.written
        return min(tokens, usage.written) * (write - prices.read) / 1e6


class ModelTable(dict[str, Model]):
    def __missing__(self, name: str) -> Model:
        """Ids match exactly, once a date or platform prefix is gone: `claude-opus-5` is not `claude-opus-5-5`."""
        return self.get(_DECORATION.sub("", name), UNKNOWN_MODEL)


UNKNOWN_MODEL = Model()
