"""Reads the model table: the shipped YAML, and the user's overrides."""

from __future__ import annotations

import datetime
import math
import os
from typing import Any

import yaml

from cachelane.core import CacheLaneError
from cachelane.core.models import Model, ModelTable, Prices
from cachelane.store import files, paths


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)


def _field(name: str, value: Any) -> Any:
    if name in ("prices", "long_prices", "earlier_prices"):
        if not isinstance(value, dict) or value.keys() != set(Prices._fields):
            raise ValueError(f"it needs exactly these prices: {', '.join(Prices._fields)}")
        return Prices._make(_positive(value[price]) for price in Prices._fields)
    if name in ("checks_prefix", "keeps_thinking", "takes_effort_per_message"):
        if not isinstance(value, bool):
            raise ValueError("it must be true or false")
        return value
    if name == "earlier_until":
        return datetime.datetime.fromisoformat(str(value)).replace(tzinfo=datetime.UTC).timestamp()
    if name in ("min_prefix", "compacts_at", "context"):
        return math.ceil(_positive(value))
    if name in ("long_above", "chars_per_token", "fast_multiplier", "us_multiplier", "regional_multiplier"):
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
    return ModelTable({name: Model(name, **fields) for name, fields in rows.items()})


def load_usable_models() -> ModelTable:
    """The table, without the user's overrides while those are broken. `doctor` reports them."""
    try:
        return load_models()
    except CacheLaneError:
        return load_models(overrides=False)
