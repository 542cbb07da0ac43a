"""What a session remembers, and the plan for one request. Only `Session` changes these."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from cachelane.core.bill import QUOTA, Bill, Tariff
from cachelane.core.cache import Entry, Layout, Lookup, PromptCache
from cachelane.core.config import Config
from cachelane.core.models import Model, ModelTable
from cachelane.core.prompt import CHARS_PER_TOKEN, FIVE_MINUTES, Prompt
from cachelane.core.usage import NO_USAGE, Usage
from cachelane.planner import tuning
from cachelane.planner.accounting.baseline import Baseline
from cachelane.planner.accounting.counting import Interpretation
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.accounting.observed import Previous, Sending
from cachelane.planner.choose import Account
from cachelane.planner.forecast.habits import NOBODY, TOOL, Habits
from cachelane.planner.forecast.references import References
from cachelane.planner.frozen import NOTHING_FROZEN, Effect, Frozen, effect_of
from cachelane.planner.moves.repeats import Shrinker
from cachelane.planner.pace import Pace
from cachelane.planner.pause import Cue, Pause, after
from cachelane.planner.pruning import Pruning
from cachelane.planner.unmarked import UnmarkedCallers

MAIN = ""  # the main thread's agent id
STOPPED_BY_THE_CAP = (
    "followed a pause in which the cache was let go: keeping it would have passed the cap of 1.10 times plain Claude "
    "Code's bill"
)


@dataclass
class Knowledge:
    """What all of a user's sessions share."""

    config: Config
    models: ModelTable
    habits: Habits = field(default_factory=Habits)
    lessons: dict[str, Lessons] = field(default_factory=dict)
    quota: Tariff = QUOTA
    unmarked: UnmarkedCallers = field(default_factory=UnmarkedCallers)
    paces: dict[str, Pace] = field(default_factory=dict)  # by account

    def lessons_of(self, key: str) -> Lessons:
        return self.lessons.get(key) or self.lessons.setdefault(key, Lessons())


@dataclass(slots=True)
class Switches:
    """What the user has chosen inside Claude Code, and what the client lets the plugin do."""

    chose_ttl: bool = False
    chose_window: bool = False
    auto_compaction: bool = True
    idle_compaction: bool = True
    offers_recall: bool = True
    can_rewrite_history: bool = True  # not under an organisation's guard mod, nor in an older client


@dataclass(slots=True)
class Paced:
    """The steps of `pace` that hold in one session, and the user's own choices as they were last seen there."""

    steps: list[str] = field(default_factory=list)
    lowers_effort: bool = False
    quiet_choice: str = ""  # a hash of the switches for suggestions and recaps
    efforts: dict[str, str] = field(default_factory=dict)  # by model
    announced: list[str] = field(default_factory=list)
    has_chosen_before: bool = False  # its effort was seen before any was lowered


@dataclass(slots=True)
class Client:
    """The Claude Code process behind a session: what it last said of itself, and what it was told to do otherwise."""

    has_plugin: bool = False
    mode: str = "on"  # by `/cachelane`
    subscription: bool = False
    login_is_unknown: bool = False
    has_short_pings: bool = True  # an older client can only fork
    switches: Switches = field(default_factory=Switches)
    ttl: int = FIVE_MINUTES  # its own
    compacts_at: int = 0  # its own threshold; 0 until it has said
    largest: int = 0  # prompt so far, which is all that the proxy alone learns of the window
    deferred: dict[str, int] = field(default_factory=dict)  # tool to tokens
    chosen_ttl: int = 0
    chosen_window: int = 0
    prompted: bool = False  # and no reply has come since
    known_cold: bool = False  # it resumed after its cache had expired
    paced: Paced = field(default_factory=Paced)
    quiet_until: float = 0  # the API asked for no more requests until then


@dataclass(slots=True)
class Thread:
    """The main conversation, or one sub-agent."""

    agent_type: str = ""
    model: str = ""
    effort: str = ""
    setup: str = ""  # a hash of the window, model and settings that the last request was sent from
    selected: str = ""  # the model that the user had selected then, as the client names it
    is_proxied: bool = False  # the last request was
    lessons_key: str = ""
    speed_and_place: Usage = NO_USAGE
    requests: int = 0
    at: float = 0  # when the last request began
    cached: int = 0  # tokens
    cached_before: int = 0  # by the request before the last
    size: int = 0  # `cached`, with the reply
    ttl: int = 0
    warm_until: float = 0
    waiting: str = NOBODY
    pause: Pause = Pause.CLOSED
    pings: int = 0  # in this pause
    pinged_at: float = 0
    left_alone_until: float = 0  # by the plugin, which has left this expiry to the proxy
    compacted: bool = False
    fetching: bool = False  # the last reply only asked for one of our tools
    fetched: int = 0  # tokens that came that way
    shrunk: int = 0  # tokens that were kept out of the history
    newly_shrunk: int = 0  # of those, since the last request
    remarks: list[str] = field(default_factory=list)  # for `explain`, with the next turn
    long_tier_gain: float | None = 0  # what the 1-hour setting would have saved so far; None once that was said
    baseline: Baseline = field(default_factory=Baseline)
    pruning: Pruning = field(default_factory=Pruning)

    @property
    def previous(self) -> Previous:
        return Previous(
            model=self.model,
            effort=self.effort,
            ttl=self.ttl,
            cached=self.cached,
            warm_until=self.warm_until,
            was_pinged=self.pings > 0,
            was_compacted=self.compacted,
        )

    def has_size(self, size: int) -> bool:
        """Whether a size that the client gives is this thread's. Some add their own estimate of the last reply."""
        return self.cached <= size <= self.cached + tuning.REPLY_ESTIMATE * (self.size - self.cached) + 1024

    def follow(self, cue: Cue) -> None:
        self.pause = after(self.pause, cue)

    def begin(self, at: float, sent: Sending, source: str) -> None:
        if self.compacted:
            self.fetched = 0
            self.shrunk = 0
            self.pruning = Pruning(is_fresh=True, last_request=self.requests)
        self.requests += 1
        self.at = at
        self.model = sent.model.name
        self.effort = sent.effort
        self.is_proxied = source == "proxy"
        self.ttl = sent.ttl
        self.warm_until = at + sent.ttl
        self.waiting = TOOL
        self.pings = 0
        self.left_alone_until = 0
        self.compacted = False
        self.follow(Cue.REQUEST_BEGAN)

    def let_lapse(self, *, is_capped: bool) -> None:
        self.follow(Cue.LET_GO)
        if is_capped:
            self.remarks.append(STOPPED_BY_THE_CAP)

    def finish(self) -> None:
        self.waiting = NOBODY
        self.follow(Cue.LET_GO)


@dataclass(slots=True)
class SessionState:
    """The part of a session that is stored."""

    account: Account = field(default_factory=Account)
    client: Client = field(default_factory=Client)
    threads: dict[str, Thread] = field(default_factory=dict)


class OwnEdit(NamedTuple):
    """The client's own request to clear tool results."""

    keep: int
    after_tokens: int = 0
    after_uses: int = 0
    at_least: int = 0


class Traits(NamedTuple):
    """What matters about a request besides its prompt."""

    side: bool = False  # a side question, compaction or token count: it follows decisions and makes none
    compaction: bool = False
    subscription: bool = False
    foreign: bool = False  # from some other program than Claude Code
    movable_markers: bool = True
    pingable: bool = True
    fast: bool = False
    wide: bool = False  # it asks for the 1M context
    edits_its_own_context: bool = False
    own_edit: OwnEdit | None = None
    agent_type: str = ""
    upstream: str = ""


@dataclass(slots=True)
class Conversation:
    """One lineage of prefixes, on one model. A compaction or a model switch gives a thread a new one."""

    model: Model
    frozen: Frozen = NOTHING_FROZEN
    cache: PromptCache = field(default_factory=PromptCache)
    scale: float = 1  # reported tokens per estimated token, over the whole prompt
    text_scale: float = 0  # the same for text alone, which a PDF does not distort; 0 until it is measured
    pruned_scale: float = 0  # the same for what is pruned
    sent: tuple[int, int] = (-1, 0)  # the last block that went out
    last_at: float = 0
    pruned: int = 0  # results, in the last request that was answered
    references: References = field(default_factory=References)
    shrinker: Shrinker = field(default_factory=Shrinker)
    checked_globs: object = None
    _effect: tuple[Effect, int] | None = None

    @property
    def per_text(self) -> float:
        return self.text_scale or CHARS_PER_TOKEN / self.model.chars_per_token

    def effect(self, frozen: Frozen, prompt: Prompt, interpretation: Interpretation) -> Effect:
        effect, uses_seen = self._effect or (None, 0)
        if not effect or not effect.holds_for(prompt, frozen, interpretation, uses_seen):
            effect = effect_of(frozen, prompt, interpretation, may_rewrite=not self.model.checks_prefix)
        self._effect = effect, len(prompt.uses)
        return effect


@dataclass(slots=True)
class Plan:
    """How one request is sent, and what the cache is expected to do with it."""

    agent: str
    conversation: Conversation
    traits: Traits
    at: float
    layout: Layout
    effect: Effect
    markers: dict[int, int]
    live: list[Entry]
    lookup: Lookup
    last: int  # the last block to send; a ping may stop short
    clears: bool = False  # whether our edit goes out, and not just the client's own
    shrunk_tokens: int = 0  # newly, in this request
    reasons: tuple[str, ...] = ()
    no_pruning: str = ""  # why not

    @property
    def prompt(self) -> Prompt:
        return self.layout.prompt

    @property
    def is_promoted(self) -> bool:
        return any(ttl > self.prompt.ttl for ttl in self.markers.values())

    @property
    def predicted(self) -> Usage:
        usage = self.lookup.usage(self.layout, self.conversation.scale)
        if self.last < self.prompt.last:
            usage = usage._replace(input=0)
        if self.traits.fast:
            usage = usage._replace(fast=True)
        return usage

    @property
    def bill(self) -> Bill:
        return Bill.of(self.conversation.model, self.predicted)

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
    def keep(self) -> int:
        """The `keep` that clears exactly up to the frontier."""
        effect = self.effect
        return len(effect.frozen.rules.counted(effect.interpretation, self.prompt, self.prompt.uses[effect.frontier :]))


@dataclass(slots=True)
class Ping:
    """A ping through the proxy. A `probe` ends early, to learn cheaply whether reads renew the cache."""

    plan: Plan
    deadline: float
    probe: bool = False
    is_retry: bool = False


@dataclass(slots=True)
class Relayed:
    """What is held in memory about a thread that goes through the proxy."""

    plan: Plan | None = None  # of the last request that the API accepted
    unanswered: int = 0
    failures: int = 0  # of changed requests, in a row
    ping: Ping | None = None  # in flight, or waiting for `retry_at`
    retry_at: float | None = None
