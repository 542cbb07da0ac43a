"""The model table: prices and cache rules, from the shipped YAML and the user's overrides."""

from __future__ import annotations

import datetime
import math
import os
import re
from typing import Any, NamedTuple

import yaml

from cachelane.core import CacheLaneError, files, paths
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


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)


def _field(name: str, value: Any) -> Any:
    if name in ("prices", "long_prices", "earlier_prices"):
        if not isinstance(value, dict) or value.keys() != set(Prices._fields):
            raise ValueError(f"it needs exactly these prices: {', '.join(Prices._fields)}")
        return Prices._make(_positive(value[price]) for price in Prices._fields)
    if name in ("checks_prefix", "keeps_thinking"):
        if not isinstance(value, bool):
            raise ValueError("it must be true or false")
        return value
    if name == "earlier_until":
        return datetime.datetime.fromisoformat(str(value)).replace(tzinfo=datetime.UTC).timestamp()
    if name in ("min_prefix", "long_above", "chars_per_token", "us_multiplier", "compacts_at"):
        return _positive(value)
    raise ValueError("there is no such field")


def _read(path: str) -> dict[str, dict[str, Any]]:
    try:
        rows = yaml.load(files.read_bytes(path) or b"", getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
    except (yaml.YAMLError, OSError, ValueError) as error:
        raise CacheLaneError(f"{path} cannot be read as YAML: {error}") from error
    if not isinstance(rows, dict) or not all(isinstance(row, dict) for row in rows.values()):
        raise CacheLaneError(f"{path} must map each model id to its fields")
    table: dict[str, dict[str, Any]] = {}
    for model, row in rows.items():
        for name, value in row.items():
            try:
                table.setdefault(str(model), {})[name] = _field(name, value)
            except ValueError as error:
                raise CacheLaneError(f"{path}: {model}.{name}: {error}") from error
    return table


def load_models(*, overrides: bool = True) -> ModelTable:
    rows = _read(os.path.join(os.path.dirname(__file__), "models.yaml"))
    for name, fields in (_read(paths.own(paths.MODELS)) if overrides else {}).items():
        rows[name] = rows.get(name, {}) | fields
    return ModelTable({name: Model(**fields) for name, fields in rows.items()})


def load_usable_models() -> ModelTable:
    """The table, without the user's overrides while those are broken. `doctor` reports them."""
    try:
        return load_models()
    except CacheLaneError:
        return load_models(overrides=False)
