"""What recorded work cost, and what the same tokens cost on a cheaper model.

The difference is a ceiling, and no saving: a weaker model may need more steps.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cachelane.core.bill import DOLLARS, QUOTA
from cachelane.core.models import Model, ModelTable
from cachelane.core.usage import TOKEN_CLASSES, Usage
from cachelane.simulate.replay import Step

HAIKU = "haiku"
CHEAPER = {"fable": "opus", "mythos": "opus", "opus": "sonnet"}  # one step down, for the main model
_ALIASES = {"fable": "claude-fable-5-2", "opus": "claude-opus-5-6", "sonnet": "claude-sonnet-5-6"}
_FAMILY = re.compile(r"fable|mythos|opus|sonnet|haiku")
_BARE_ID = re.compile(r"claude-[a-z]+(?:-\d{1,2}(?!\d))+")


def family(model: str) -> str:
    found = _FAMILY.search(model.lower())
    return found[0] if found else model


def bare_id(model: str) -> str:
    """Without a date, a cloud's dress or `[1m]`. This is the key that Claude Code prefers in `modelSettings`."""
    found = _BARE_ID.search(model.lower().replace(".", "-"))
    return found[0] if found else model.removesuffix("[1m]")


class Aliases(NamedTuple):
    """What `haiku` and its like mean to this user's Claude Code."""

    cloud: str = ""
    pinned: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def of(cloud: str, env: Mapping[str, str]) -> Aliases:
        pinned = [(alias, env.get(f"ANTHROPIC_DEFAULT_{alias.upper()}_MODEL", "")) for alias in (*_ALIASES, HAIKU)]
        return Aliases(cloud, tuple((alias, model) for alias, model in pinned if model))

    def or_on(self, cloud: str) -> Aliases:
        """A launcher may choose the cloud, so that only the transcripts show it."""
        return self._replace(cloud=self.cloud or cloud)

    def resolve(self, name: str) -> str:
        alias = name.lower().removesuffix("[1m]")
        if pinned := dict(self.pinned).get(alias):
            return pinned
        if alias == HAIKU:
            model = "claude-haiku-4-5" if self.cloud else "claude-haiku-5-5"
        elif alias in _ALIASES:
            model = _ALIASES[alias]
        else:
            return name
        return f"us.anthropic.{model}" if self.cloud == "Bedrock" else model  # every region costs the same tenth more

    def is_same(self, name: str, model: str) -> bool:
        return bare_id(self.resolve(name)) == bare_id(model)

    def entry_for(self, model: str, entries: Mapping[str, object]) -> object:
        """Among values from `modelSettings`, where the bare id wins over any other name for the model."""
        if bare_id(model) in entries:
            return entries[bare_id(model)]
        return next((value for name, value in entries.items() if self.is_same(name, model)), None)


@dataclass(frozen=True, slots=True)
class Amount:
    usd: float = 0
    quota: float = 0

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.usd + other.usd, self.quota + other.quota)

    def __sub__(self, other: Amount) -> Amount:
        return Amount(self.usd - other.usd, self.quota - other.quota)

    def __mul__(self, factor: float) -> Amount:
        return Amount(self.usd * factor, self.quota * factor)

    def capped(self, most: Amount) -> Amount:
        return Amount(min(self.usd, most.usd), min(self.quota, most.quota))


NOTHING = Amount()


@dataclass
class Work:
    """A session's requests on one family of models: those of its main thread, or those of its sub-agents."""

    family: str
    is_of_sub_agents: bool
    paid_usd: float = 0
    cost: Amount = NOTHING  # what was paid, unless `--model` prices it as another
    output: Amount = NOTHING
    spared_by_cheaper: Amount = NOTHING
    spared_by_haiku: Amount = NOTHING


def _price(model: Model, usage: Usage, at: float) -> Amount:
    return Amount(DOLLARS.price(model, usage, at), QUOTA.price(model, usage, at))


def _usage_on(model: Model, step: Step) -> Usage:
    """The recorded request, in this model's tokens."""
    usage = step.row.usage
    scale = step.recorded_chars_per_token / model.chars_per_token
    if scale == 1:
        return usage
    counts = [int(tokens * scale) for tokens in usage[: len(TOKEN_CLASSES)]]
    return Usage._make((*counts, usage.fast, usage.us_only, usage.searches))


def _spared(cost: Amount, model: Model, step: Step) -> Amount:
    if not model.prices:
        return NOTHING
    usage = _usage_on(model, step)
    if usage.fast and family(model.name) != "opus":  # no other has a fast mode
        usage = usage._replace(fast=False)
    return cost - _price(model, usage, step.row.at)


def work_of(steps: Iterable[Step], models: ModelTable, aliases: Aliases) -> list[Work]:
    haiku = models[aliases.resolve(HAIKU)]
    cheaper = {dearer: models[aliases.resolve(alias)] for dearer, alias in CHEAPER.items()}
    found: dict[tuple[str, bool], Work] = {}
    for step in steps:
        row = step.row
        key = family(step.model.name), bool(row.agent)
        if key not in found:
            found[key] = Work(*key)
        work = found[key]
        usage = _usage_on(step.model, step)
        cost = _price(step.model, usage, row.at)
        work.paid_usd += cost.usd if row.usd is None else row.usd
        work.cost += cost
        work.output += cost - _price(step.model, usage._replace(output=0), row.at)
        if work.family in cheaper:
            work.spared_by_cheaper += _spared(cost, cheaper[work.family], step)
        if row.agent:
            work.spared_by_haiku += _spared(cost, haiku, step)
    return list(found.values())
