"""What the planner remembers between requests, and the plan that it makes for one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachelane.core.cache import Entry, Layout, Lookup, PromptCache
from cachelane.core.models import Model
from cachelane.core.prompt import Prompt
from cachelane.core.usage import Usage
from cachelane.planner.accounting.counting import reading_for
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.forecast.habits import NOTHING
from cachelane.planner.forecast.references import References
from cachelane.planner.frozen import NOTHING_FROZEN, Effect, Frozen, effect_of
from cachelane.planner.moves.prune import Batch
from cachelane.planner.moves.shrink import Shrinker

# No session may cost more than 1.10 of plain Claude Code. The rest is room for errors of estimate.
SPENDING_CAP = 1.095
_STORED = "scale", "sent", "last_at", "cold_starts"


@dataclass(slots=True)
class Account:
    """A session's bill beside plain Claude Code's, in cost units times each model's input price."""

    paid: float = 0
    baseline: float = 0

    def add(self, model: Model, paid: float, baseline: float) -> None:
        weight = model.prices.input if model.prices else 1
        self.paid += paid * weight
        self.baseline += baseline * weight

    def affords(self, model: Model, paid: float, baseline: float = 0, cap: float = SPENDING_CAP) -> bool:
        after = Account(self.paid, self.baseline)
        after.add(model, paid, baseline)
        return after.paid <= cap * after.baseline


class Traits(NamedTuple):
    """What matters about a request besides its prompt."""

    side: bool = False  # a side question, compaction or token count: it follows decisions and makes none
    subscription: bool = False
    sub_agent: bool = False
    movable_markers: bool = True
    pingable: bool = True
    edits_its_own_context: bool = False


@dataclass(slots=True)
class Conversation:
    """One lineage of prefixes, on one model."""

    model: Model
    account: Account
    lessons: Lessons
    frozen: Frozen = NOTHING_FROZEN
    cache: PromptCache = field(default_factory=PromptCache)
    unaided_cache: PromptCache = field(default_factory=PromptCache)  # as it would be without CacheLane
    scale: float = 1  # reported tokens per estimated token
    sent: tuple[int, int] = (-1, 0)  # the last block that went out
    last_at: float = 0
    cold_starts: int = 0
    references: References = field(default_factory=References)
    shrinker: Shrinker = field(default_factory=Shrinker)
    checked_globs: object = None
    _effect: tuple[Effect, int] = (Effect(NOTHING_FROZEN), 0)

    def effect(self, frozen: Frozen, prompt: Prompt) -> Effect:
        effect, uses_seen = self._effect
        if not effect.holds_for(prompt, frozen, uses_seen):
            effect = effect_of(frozen, prompt, may_rewrite=not self.model.checks_prefix)
        self._effect = effect, len(prompt.uses)
        return effect

    def state(self) -> dict[str, Any]:
        caches = {"cache": self.cache.state(), "unaided_cache": self.unaided_cache.state()}
        return caches | {name: getattr(self, name) for name in _STORED}

    def restore(self, state: dict[str, Any]) -> None:
        self.cache, self.unaided_cache = PromptCache.of(state["cache"]), PromptCache.of(state["unaided_cache"])
        for name in _STORED:
            setattr(self, name, state[name])


@dataclass(slots=True)
class Plan:
    """How one request is sent, and what the cache is expected to do with it."""

    conversation: Conversation
    traits: Traits
    at: float
    layout: Layout
    effect: Effect
    markers: dict[int, int]
    live: list[Entry]
    lookup: Lookup
    last: int  # the last block to send; a ping may stop short
    batch: Batch | None = None
    shrunk_tokens: int = 0  # newly, in this request
    reasons: list[str] = field(default_factory=list)
    reading: str = field(init=False)  # how `keep` is counted; another reply may teach otherwise while this is in flight

    def __post_init__(self) -> None:
        self.reading = reading_for(self.conversation.lessons)

    @property
    def prompt(self) -> Prompt:
        return self.layout.prompt

    @property
    def is_whole(self) -> bool:
        return self.last == self.prompt.last

    @property
    def is_promoted(self) -> bool:
        return any(ttl > self.prompt.ttl for ttl in self.markers.values())

    @property
    def predicted(self) -> Usage:
        usage = self.lookup.usage(self.layout, self.conversation.scale)
        return usage if self.is_whole else usage._replace(input=0)

    @property
    def ttl(self) -> int:
        """Of the last marker, or 0 without one."""
        return self.markers[max(self.markers)] if self.markers else 0

    @property
    def is_warm(self) -> bool:
        """Whether the whole of the last request is expected to be read."""
        hit = self.lookup.hit
        return hit >= 0 and self.prompt.blocks[hit].turn >= self.prompt.turn - 1

    @property
    def cost(self) -> float:
        return self.conversation.model.rates.of_prompt(self.predicted)

    @property
    def anchor(self) -> int | None:
        return anchor_of(self.effect, self.prompt)


def anchor_of(effect: Effect, prompt: Prompt) -> int | None:
    """The end of the last pruned turn: the next prune changes nothing before it."""
    return prompt.markable(prompt.turn_end(effect.pruned[-1].result)) if effect.pruned else None


@dataclass(slots=True)
class Thread:
    """A session's main thread or one of its sub-agents. Compaction or a model switch gives it a new conversation."""

    session: str
    agent: str = ""
    plan: Plan | None = None  # of the last request that the API accepted
    waiting: str = NOTHING
    may_ping: bool = False
    pings: int = 0  # in this pause
    pinged_at: float = 0
    considered_until: float = 0  # entries that expire before this have had their chance of a ping
    compacted: bool = False
    advised: bool = False
    long_tier_gain: float = 0  # what the 1-hour setting would have saved plain Claude Code so far
    known_cold: bool = False  # the client says that it resumed after its cache expired


def presume_warm(conversation: Conversation, thread: Thread, prompt: Prompt, now: float) -> None:
    """Joining a conversation midway, take its cache to be live. The other guess could rewrite a warm prefix."""
    if conversation.last_at or thread.plan or thread.known_cold or not prompt.turn or not prompt.markers:
        return
    if (before := prompt.before_newest_turn) is not None:
        entries = [Entry(before, Layout(prompt).key(before), prompt.ttl, now + 1)]
        conversation.cache, conversation.unaided_cache = PromptCache(entries), PromptCache(entries)
