"""What is known of each model: its prices, and how its cache and its client behave."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from cachelane.core.usage import Usage

DEFAULT_MODEL = "claude-opus-5-6"
LARGEST_CONTEXT = 1_000_000
DEFAULT_WINDOW = 400_000
COMPACTION_BUFFER = 33_000
_ID = re.compile(
    r"(?:.*/)?(?:(?P<region>[a-z-]+)\.(?=anthropic\.))?(?:anthropic\.)?(?P<name>.*?)"
    r"(?:-v\d(?=@))?(?:[-@](?:\d{8}|latest|default))?(?:-v\d(?::\d)?)?(?P<wide>\[1m\])?",
    re.DOTALL,
)


class Prices(NamedTuple):
    """Dollars per million tokens."""

    input: float
    output: float
    write_5m: float
    write_1h: float
    read: float


# A model without a price is planned with the dearest reads, which makes pings rarest.
UNPRICED = Prices(input=1, output=5, write_5m=1.25, write_1h=2, read=0.1)


@dataclass(frozen=True, slots=True)
class Model:
    """The defaults are the cautious ones, and describe a model that the table lacks."""

    name: str = ""
    prices: Prices | None = None
    min_prefix: int = 1024
    checks_prefix: bool = True
    keeps_thinking: bool = True
    takes_effort_per_message: bool = False  # so a change of effort keeps the cache
    chars_per_token: float = 2.5
    fast_multiplier: float = 2
    us_multiplier: float = 1.1
    regional_multiplier: float = 1.1
    context: int = LARGEST_CONTEXT
    compacts_at: int = DEFAULT_WINDOW - COMPACTION_BUFFER
    long_above: float = math.inf
    long_prices: Prices | None = None
    earlier_until: float = 0
    earlier_prices: Prices | None = None
    is_regional: bool = False  # named by a cloud's regional id

    def prices_for(self, usage: Usage, at: float) -> Prices:
        prices = self.prices or UNPRICED
        if at < self.earlier_until:
            prices = self.earlier_prices or prices
        if self.long_prices and usage.prompt > self.long_above:
            prices = self.long_prices
        if usage.fast or usage.us_only or self.is_regional:
            place = self.regional_multiplier if self.is_regional else self.us_multiplier if usage.us_only else 1
            return Prices._make(price * place * (self.fast_multiplier if usage.fast else 1) for price in prices)
        return prices


class ModelTable(dict[str, Model]):
    def __missing__(self, name: str) -> Model:
        """Ids match exactly, once a date or a platform's dress is gone: `claude-opus-5` is not `claude-opus-5-5`."""
        parts = _ID.fullmatch(name)
        assert parts  # every part of the pattern is optional
        bare = parts["name"].replace(".", "-")
        model = self.get(parts["name"]) or self.get(bare) or self.get(bare.removesuffix("-0")) or Model()
        model = replace(model, name=name, is_regional=parts["region"] not in (None, "global"))
        if parts["wide"] and model.context < LARGEST_CONTEXT:
            model = replace(model, context=LARGEST_CONTEXT, compacts_at=LARGEST_CONTEXT - COMPACTION_BUFFER)
        if len(self) < 1000:  # names come from outside
            self[name] = model
        return model

    def serving(self, asked: str, answered: str) -> Model:
        """Only the id that was asked for shows a region, and only the answer names what a deployment runs."""
        first = self[asked]
        second = self[answered or asked]
        return first if asked and (first.prices == second.prices or not second.prices) else second
