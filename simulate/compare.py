"""Five policies on the same recorded sessions, priced as one model, login and TTL."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.core.models import ModelTable
from cachelane.core.prompt import CHARS_PER_TOKEN, FIVE_MINUTES, ONE_HOUR
from cachelane.formats.transcript import Reader
from cachelane.planner.forecast.references import WRITING_TOOLS, References
from cachelane.planner.moves.prune import Batch, Terms
from cachelane.planner.planning import Planner
from cachelane.planner.state import Plan, Traits
from cachelane.simulate import sources
from cachelane.simulate.rebuilt import Rebuilder
from cachelane.simulate.replay import Direct, Proxied, Request

POLICIES = "direct", "one_hour", "prune_every_turn", "cachelane", "clairvoyant"


class Profile(NamedTuple):
    model: str
    subscription: bool
    ttl: int


class EagerPlanner(Planner):
    """Prunes whatever is eligible on every turn, heedless of the cache."""

    def is_time_to_look(self, plan: Plan) -> bool:
        return True

    def terms(self, plan: Plan) -> Terms:
        return Terms(read=1, write=1, hold_if_cold=0, hold_if_warm=0, refetch=0, smallest=1)

    def accepts(self, pruned: Plan, plan: Plan, batch: Batch) -> bool:
        return True


class Clairvoyant:
    """A bound, not a policy. Each result vanishes for free after its last use, and each pause is bridged at the least
    price that hindsight allows."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._references = profile, References()
        self._steps: list[tuple[int, int, float]] = []  # turn, tokens and time
        self._last: Request | None = None
        self._is_first = True

    def send(self, request: Request) -> float:
        spent = 0.0 if request.prompt.extends(*self._references.tip) else self.finish()
        self._references, self._last = self._references.follow(request.prompt, ()), request
        self._steps.append((request.prompt.turn, request.prompt.tokens(request.prompt.last), request.at))
        return spent

    def _bill(self, last: Request, gone: Counter[int], ttl: int) -> float:
        rates = last.model.rates
        write, units, held, size, before = rates.write_1h if ttl == ONE_HOUR else rates.write_5m, 0.0, 0, 0, 0.0
        if not self._is_first:  # after a rewind or a compaction, whatever is left is taken to be cached still
            _, held, before = self._steps[0]
            size = held
        for turn, tokens, at in self._steps:
            held, lapses = max(0, held - gone[turn]), int((at - before) // ttl)
            bridge = (
                (write if lapses else rates.read)
                if self._profile.subscription
                else min(write, (lapses + 1) * rates.read)
            )
            units += held * bridge + (tokens - size) * write
            held, size, before = held + tokens - size, tokens, at
        return units

    def finish(self) -> float:
        last, gone = self._last, Counter[int]()
        if not last or not last.model.prices:
            return 0
        for use in last.prompt.uses:
            call, result = last.prompt.blocks[use.call], last.prompt.blocks[use.result]
            needed_until = max(call.turn, self._references.used.get(use.id, 0) - 1)
            gone[needed_until + 1] += result.tokens + call.tokens * (use.tool in WRITING_TOOLS)
        units = min(self._bill(last, gone, ttl) for ttl in {self._profile.ttl, ONE_HOUR})
        self._steps, self._last, self._is_first = [], None, False
        return units * last.scale * last.model.prices.input / 1e6


def run(
    transcripts: list[Path], config: Config, models: ModelTable, profile: Profile, progress: sources.Progress
) -> dict[str, Any]:
    model = models[profile.model]
    if not model.prices:
        raise CacheLaneError(f"{profile.model} has no price; add it to models.yaml")
    planner = Planner(config)
    eager = EagerPlanner(Config().changed({"keepalive.policy": "off", "compression.enabled": False}))
    total, counts, worst = Counter[str](), Counter[str](), dict.fromkeys(POLICIES, 0.0)
    for path in transcripts:
        traits, rebuilder, bills, seen = Traits(subscription=profile.subscription), Rebuilder(), Counter[str](), set()
        proxied = {"prune_every_turn": Proxied(eager, traits), "cachelane": Proxied(planner, traits)}
        finishing: dict[str, Proxied | Clairvoyant] = {**proxied, "clairvoyant": Clairvoyant(profile)}
        policies = {"direct": Direct(profile.ttl), "one_hour": Direct(ONE_HOUR), **finishing}
        for step in sources.steps(path, Reader(), progress):
            if step.agent or step.id in seen or not (tokens := step.usage.prompt):
                continue
            seen.add(step.id)
            prompt = rebuilder.prompt(step, models[step.model], tokens, profile.model, profile.ttl)
            request = Request(prompt, rebuilder.reply, model, CHARS_PER_TOKEN / model.chars_per_token, step.at)
            bills.update({name: policy.send(request) for name, policy in policies.items()})
        bills.update({name: policy.finish() for name, policy in finishing.items()})
        if bills["direct"]:
            total.update(bills)
            counts.update({name: policy.refetches for name, policy in proxied.items()}, sessions=1, requests=len(seen))
            worst = {name: max(worst[name], bills[name] / bills["direct"]) for name in POLICIES}
    return {
        "model": profile.model,
        "login": "subscription" if profile.subscription else "key",
        "ttl": "5m" if profile.ttl == FIVE_MINUTES else "1h",
        "sessions": counts["sessions"],
        "requests": counts["requests"],
        "policies": {
            name: {
                "input_usd": round(total[name], 4),
                "saved_pct": round(100 * (1 - total[name] / total["direct"]), 1),
                "worst_session": round(worst[name], 3),
                "refetches_per_100": round(100 * counts[name] / counts["requests"], 2),
            }
            for name in (POLICIES if counts["sessions"] else ())
        },
    }
