"""A Bill holds tokens and adds up. A Tariff says what it is worth. Nothing else in CacheLane prices a token."""

from __future__ import annotations

import math
from typing import NamedTuple

from cachelane.core.meter import PUBLISHED, Weights, quota
from cachelane.core.models import UNPRICED, Model, Prices
from cachelane.core.usage import TOKEN_CLASSES, Usage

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


NOTHING = Bill()


def _per_million_for_prompt(prices: Prices, usage: Usage) -> float:
    return (
        usage.input * prices.input
        + usage.cache_read * prices.read
        + usage.cache_write_5m * prices.write_5m
        + usage.cache_write_1h * prices.write_1h
    )


def _dollars(per_million_for_prompt: float, prices: Prices, usage: Usage) -> float:
    return (per_million_for_prompt + usage.output * prices.output) / 1e6 + usage.searches * SEARCH_FEE


class Tariff(NamedTuple):
    """Dollars at API prices. With `weights`, a plan's quota instead, in dollars' worth of uncached input."""

    weights: Weights | None = None

    def price(self, model: Model, usage: Usage, at: float) -> float:
        prices = model.prices_for(usage, at)
        if self.weights:
            tokens = quota(self.weights, usage.input + usage.written, usage.cache_read, usage.output)
            return tokens * prices.input / 1e6
        return _dollars(_per_million_for_prompt(prices, usage), prices, usage)

    def worth(self, bill: Bill, at: float) -> float:
        return sum([times * self.price(model, usage, at) for model, usage, times in bill.charges])


DOLLARS = Tariff()
QUOTA = Tariff(PUBLISHED)


def input_token_price(model: Model, usage: Usage, at: float) -> float:
    """Dollars for one uncached input token of this request."""
    return model.prices_for(usage, at).input / 1e6


def quote(model: Model, usage: Usage, at: float) -> tuple[float | None, float, float]:
    """A request's dollars, those for one uncached input token, and its whole prompt counted in such tokens."""
    prices = model.prices_for(usage, at)
    prompt = _per_million_for_prompt(prices, usage)
    usd = _dollars(prompt, prices, usage) if model.prices else None
    return usd, prices.input / 1e6, prompt / prices.input


def prompt_price(model: Model, usage: Usage, at: float) -> float:
    return _per_million_for_prompt(model.prices_for(usage, at), usage) / 1e6


def output_price(model: Model, usage: Usage, at: float) -> float:
    return usage.output * model.prices_for(usage, at).output / 1e6


def dollars_by_class(model: Model, like: Usage, at: float, token_price: float, counts: Usage) -> dict[str, float]:
    """Of many requests that were each priced like this one, at `token_price` for an uncached input token."""
    prices = model.prices_for(like, at)
    rates = prices.input, prices.read, prices.write_5m, prices.write_1h, prices.output
    return {
        name: count * token_price * rate / prices.input
        for name, rate, count in zip(TOKEN_CLASSES, rates, counts, strict=False)
    }


def output_in_input_tokens(model: Model, usage: Usage, tokens: float) -> float:
    """What this much output costs, counted in the request's uncached input tokens."""
    prices = model.prices_for(usage, math.inf)
    return tokens * prices.output / prices.input


def in_input_tokens(bill: Bill) -> float:
    """The input side of a bill, counted in each model's own uncached input tokens."""
    total = 0.0
    for model, usage, times in bill.charges:
        prices = model.prices_for(usage, math.inf)
        total += times * _per_million_for_prompt(prices, usage) / prices.input
    return total


def reads_per_rewrite(model: Model, usage: Usage) -> float:
    """How often a prefix can be read for the price of writing it once."""
    prices = model.prices_for(usage, math.inf)
    return prices.write_5m / prices.read if prices.read else math.inf


def rewrite_price(token_price: float, tokens: int, *, long: bool) -> float:
    """For a stored turn, of which only the price of one uncached input token is kept."""
    return token_price * tokens * (UNPRICED.write_1h if long else UNPRICED.write_5m)


def rebuild(model: Model, usage: Usage, tokens: int) -> Bill:
    """What it cost to write `tokens` of this request again, over reading them."""
    share = min(1, max(0, tokens) / usage.written) if usage.written else 0
    read = usage._replace(cache_read=usage.cache_read + usage.written, cache_write_5m=0, cache_write_1h=0)
    return Bill((Charge(model, usage, share), Charge(model, read, -share)))
