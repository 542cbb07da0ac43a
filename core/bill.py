"""A Bill holds tokens and adds up. A Tariff says what it is worth. Nothing else in CacheLane prices a token."""

from __future__ import annotations

from typing import NamedTuple

from cachelane.core.meter import PUBLISHED, Weights
from cachelane.core.models import Model
from cachelane.core.usage import Usage

SEARCH_FEE = 0.01  # dollars


class Charge(NamedTuple):
    """One request. In a forecast, `times` is how often it is expected."""

    model: Model
    usage: Usage
    times: float


class Bill:
    __slots__ = ("charges",)

    def __init__(self, charges: tuple[Charge, ...] = ()) -> None:
        self.charges = charges

    @staticmethod
    def of(model: Model, usage: Usage, times: float = 1) -> Bill:
        return Bill((Charge(model, usage, times),))

    def __add__(self, other: Bill) -> Bill:
        return Bill(self.charges + other.charges)

    def __mul__(self, factor: float) -> Bill:
        return Bill(tuple([Charge(model, usage, times * factor) for model, usage, times in self.charges]))

    def __sub__(self, other: Bill) -> Bill:
        return self + other * -1

    def units(self) -> float:
        """The input bill, counted in each model's own uncached input tokens."""
        total = 0.0
        for model, usage, times in self.charges:
            prices = model.prices_for(usage, float("inf"))
            total += times * prices.of_prompt(usage) / prices.input
        return total


NOTHING = Bill()


class Tariff(NamedTuple):
    """Dollars at API prices. With `weights`, a plan's quota instead, in dollars' worth of uncached input."""

    weights: Weights | None = None

    def price(self, model: Model, usage: Usage, at: float) -> float:
        prices, weights = model.prices_for(usage, at), self.weights
        if weights:
            tokens: float = (
                usage.input + usage.written + usage.cache_read * weights.read + usage.output * weights.output
            )
            return tokens * prices.input / 1e6
        return (prices.of_prompt(usage) + usage.output * prices.output) / 1e6 + usage.searches * SEARCH_FEE

    def worth(self, bill: Bill, at: float) -> float:
        return sum([times * self.price(model, usage, at) for model, usage, times in bill.charges])


DOLLARS, QUOTA = Tariff(), Tariff(PUBLISHED)


def rebuild(model: Model, usage: Usage, tokens: int) -> Bill:
    """What it cost to write `tokens` of this request again, over reading them."""
    share = min(1, max(0, tokens) / usage.written) if usage.written else 0
    read = usage._replace(cache_read=usage.cache_read + usage.written, cache_write_5m=0, cache_write_1h=0)
    return Bill((Charge(model, usage, share), Charge(model, read, -share)))
