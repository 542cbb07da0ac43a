"""CacheLane beside its rivals on the same recorded sessions, priced as one model, login and TTL."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.core.bill import NOTHING, Bill, in_input_tokens
from cachelane.core.config import Config
from cachelane.core.models import ModelTable
from cachelane.core.prompt import CHARS_PER_TOKEN, FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import Usage
from cachelane.formats import transcript
from cachelane.history import recorded, sources
from cachelane.planner.choose import Option
from cachelane.planner.events import Cause
from cachelane.planner.forecast.context import Context, Terms
from cachelane.planner.forecast.references import References
from cachelane.planner.moves import prune
from cachelane.planner.moves.situation import PendingRequest
from cachelane.planner.session import Session
from cachelane.planner.state import Knowledge, Plan
from cachelane.simulate.plugged import WithPlugin
from cachelane.simulate.proxied import Rebuilder, WithProxy
from cachelane.simulate.replay import Client, Outcome, Profile, Step, script
from cachelane.store import transcripts

POLICIES = "direct", "one_hour", "best_free_setting", "prune_every_turn", "cachelane", "clairvoyant"
TTL_NAMES = {FIVE_MINUTES: "5m", ONE_HOUR: "1h"}
_ONLY_PRUNING = {
    "keepalive.policy": "off",
    "tools.defer": False,
    "compaction.at_pauses": False,
    "compaction.when_large": False,
}


def prune_eagerly(request: PendingRequest) -> Iterator[Option[Plan]]:
    """A rival's move: whatever is eligible goes on every turn, and it claims that this costs nothing."""
    plan, draft = request.plan, request.draft
    if batch := prune.Pruner(plan, draft.protection, prune.Rates(1, 0, 0, smallest=1), request.room).best([]):
        yield Option(draft.changed(plan, "pruned", prune.with_batch(plan.effect, plan.prompt, batch)), NOTHING)


class Clairvoyant(Client):
    """A yardstick for pruning and pinging, not a policy. Each result vanishes for free after its last use, and each
    pause is bridged at the least price that hindsight allows. It compacts only as plain Claude Code does."""

    def __init__(self, profile: Profile, content: Mapping[str, transcript.Step]) -> None:
        super().__init__(profile)
        self._content, self._rebuilders = content, defaultdict[str, Rebuilder](Rebuilder)
        self._pending = defaultdict[str, list[tuple[Step, Terms, int, int]]](list)  # with each one's size and turn
        self._indexes: dict[str, tuple[References, Any]] = {}

    def send(self, step: Step, terms: Terms, context: Context, size: int) -> Usage:
        agent = step.row.agent
        prompt = self._rebuilders[agent].prompt(self._content[step.row.id], terms, size)
        if agent in self._indexes and not prompt.extends(*self._indexes[agent][0].tip):
            self._settle(agent)
        self._indexes[agent] = self._indexes.get(agent, (References(),))[0].follow(prompt, ()), prompt
        self._pending[agent].append((step, terms, size, prompt.turn))
        return terms.usage(size, context.send(terms, size, step.row.at))

    def compact(self, agent: str, terms: Terms, at: float, cause: Cause, pending: int = 0) -> Bill:
        self._rebuilders[agent].restart()
        return super().compact(agent, terms, at, cause, pending)

    def _settle(self, agent: str) -> None:
        (index, prompt), gone, bills = self._indexes.pop(agent), Counter[int](), []
        for use in prompt.uses:
            gone[max(prompt.blocks[use.call].turn + 1, index.used.get(use.id, 0))] += prompt.blocks[use.result].tokens
        for ttl in FIVE_MINUTES, ONE_HOUR:
            bill, removed, held, before = NOTHING, 0.0, 0.0, 0.0
            for step, terms, size, turn in self._pending[agent]:
                freed, terms = gone[turn] * CHARS_PER_TOKEN / step.model.chars_per_token, terms._replace(ttl=ttl)
                removed, held, lapses = removed + freed, max(0, held - freed), (step.row.at - before) // ttl
                ways = [terms.request(size - removed, held * (not lapses), step.output)]
                if lapses and held and not self.profile.subscription:
                    ways.append(
                        terms.request(size - removed, held, step.output) + terms.request(held, held, times=lapses)
                    )
                bill, held, before = bill + min(ways, key=in_input_tokens), size - removed, step.row.at
            bills.append(bill)
        self.pay_bill(min(bills, key=in_input_tokens), self._pending.pop(agent)[0][0].row.at)

    def play(self, steps: Any) -> Outcome:
        super().play(steps)
        for agent in list(self._indexes):
            self._settle(agent)
        return self.outcome


def _sessions(
    paths: list[str], models: ModelTable, progress: sources.Progress
) -> Iterator[tuple[list[recorded.Row], dict[str, transcript.Step]]]:
    families, seen = defaultdict[str, list[str]](list), set[str]()
    for path in paths:
        families[transcripts.family(path)].append(path)
    for family in families.values():
        content: dict[str, transcript.Step] = {}
        rows = recorded.fullest(
            row for path in family for row in sources.read(path, models, progress, content.setdefault).rows
        )
        rows = [row for row in rows if row.id not in seen]  # a fork repeats its parent's
        seen.update(row.id for row in rows)
        yield rows, content


def run(
    paths: list[str], config: Config, models: ModelTable, profile: Profile, progress: sources.Progress
) -> dict[str, Any]:
    if not models[profile.model].prices:
        raise CacheLaneError(f"{profile.model} has no price; add it to models.yaml")
    ours, rival = Knowledge(config, models), Knowledge(Config().changed(_ONLY_PRUNING), models)
    free = [(main, sub) for sub in TTL_NAMES for main in sorted(TTL_NAMES, key=lambda ttl: ttl != profile.ttl)]
    played, requests = defaultdict[object, list[Outcome]](list), 0
    for rows, content in _sessions(paths, models, progress):
        if not (steps := script(rows, models, profile)):
            continue
        session, requests = Session("", ours), requests + len(steps)
        clients: dict[object, Client] = {
            ttls: Client(profile._replace(ttl=ttls[0], sub_agent_ttl=ttls[1])) for ttls in free
        }
        clients["cachelane"] = WithPlugin(profile, session)
        clients["prune_every_turn"] = WithProxy(profile, Session("", rival, moves=[prune_eagerly]), content)
        clients["clairvoyant"] = Clairvoyant(profile, content)
        for name, client in clients.items():
            played[name].append(client.play(steps))
    best = min(free, key=lambda ttls: sum(o.quota if profile.subscription else o.usd for o in played[ttls]))
    played |= {
        "direct": played[profile.ttl, FIVE_MINUTES],
        "one_hour": played[ONE_HOUR, FIVE_MINUTES],
        "best_free_setting": played[best],
    }

    def figures(outcomes: list[Outcome]) -> dict[str, float]:
        def total(name: str, of: list[Outcome] = outcomes) -> float:
            return float(sum(getattr(outcome, name) for outcome in of))

        plain = played["direct"]
        return {
            "usd": round(total("usd"), 4),
            "input_usd": round(total("usd") - total("output_usd"), 4),
            "saved_pct": round(100 * (1 - total("usd") / total("usd", plain)), 1),
            "quota_saved_pct": round(100 * (1 - total("quota") / total("quota", plain)), 1),
            "worst_session": round(max(mine.usd / theirs.usd for mine, theirs in zip(outcomes, plain, strict=True)), 3),
            "refetches_per_100": round(100 * (total("refetches") - total("refetches", plain)) / requests, 2),
        }

    return {
        "model": profile.model,
        "login": "subscription" if profile.subscription else "key",
        "ttl": TTL_NAMES[profile.ttl],
        "sessions": len(played["direct"]),
        "requests": requests,
        "best_free_setting": {"promptCacheTtl": TTL_NAMES[best[0]], "subagentPromptCacheTtl": TTL_NAMES[best[1]]},
        "policies": {name: figures(played[name]) for name in (POLICIES if requests else ())},
    }
