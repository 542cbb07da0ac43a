"""What can happen to a session. Each event says what happened, and is answered with `orders`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from cachelane.core.prompt import Prompt
from cachelane.core.reply import Reply
from cachelane.core.rows import HistoryRow
from cachelane.core.usage import Billed, Usage
from cachelane.planner.accounting.observed import Role
from cachelane.planner.draft import Survey
from cachelane.planner.pace import Forecast, Shares
from cachelane.planner.state import Conversation, Ping, Plan, Switches, Traits

# In place of an HTTP status:
NO_ANSWER = 0
TIMED_OUT = 1

KEY = "key"
SUBSCRIPTION = "subscription"


@dataclass(slots=True)
class Event:
    at: float


# From the proxy


@dataclass(slots=True)
class Requested(Event):
    """Answered with `Send`. With `decide` off, nothing new is pruned or shrunk, since it could not be stored."""

    agent: str
    conversation: Conversation
    prompt: Prompt
    traits: Traits
    decide: bool = True
    survey: Survey | None = None


@dataclass(slots=True)
class Sent(Event):
    """The plan's decisions are stored, and the request is going out. `Accepted` or `Dropped` must follow."""

    plan: Plan


@dataclass(slots=True)
class Failed(Event):
    """The upstream did not take a changed request. Answered with `Resend` if the original should go in its place."""

    plan: Plan
    status: int


@dataclass(slots=True)
class Dropped(Event):
    plan: Plan


@dataclass(slots=True)
class Accepted(Event):
    """The reply has begun, and reports usage. With `refusal`, it answers the original, after the plan had failed."""

    plan: Plan
    usage: Usage
    refusal: tuple[int, str] | None = None


@dataclass(slots=True)
class Answered(Event):
    plan: Plan
    reply: Reply
    is_fallback: bool = False


@dataclass(slots=True)
class Ticked(Event):
    """Send it at `Session.due`, or as soon after as may be."""


@dataclass(slots=True)
class Pinged(Event):
    ping: Ping
    status: int
    usage: Usage | None = None
    message: str = ""
    retry_after: float = 0


@dataclass(slots=True)
class Forgotten(Event):
    """The proxy no longer holds this thread's request, or its key."""

    agent: str


# From the plugin


@dataclass(slots=True)
class Facts:
    """What the client says of itself as an event goes out. Where a field is None, what it said before stands."""

    login: str | None = None  # KEY, SUBSCRIPTION, or anything else for one in doubt
    ttl: int | None = None  # that the user chose, or 0 for the login's default
    compacts_at: int | None = None
    switches: Switches | None = None
    has_short_pings: bool | None = None
    held: frozenset[str] | None = None  # the settings that the mod has overridden
    model: str = ""
    selected: str = ""  # for a reply, the model that the user had selected when it was sent
    is_cold: bool | None = None  # as the client judged on a resume
    size: int | None = None  # of the main conversation; 0 if the client cannot tell
    setup: str = ""  # a hash of the window, model and settings that a request would be sent from


@dataclass(slots=True)
class Told(Event):
    facts: Facts


@dataclass(slots=True)
class Started(Told):
    tools: Mapping[str, int] = field(default_factory=dict)  # to their size in bytes, or 0 if that is unknown
    resumed: bool = False


@dataclass(slots=True)
class Prompted(Told):
    """The user sent a prompt."""


@dataclass(slots=True)
class Rested(Told):
    """A turn is over, however it ended."""

    awaited: bool = False  # a background sub-agent or task


class Outcome(Enum):
    DONE = "done"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(slots=True)
class Replied(Told):
    """A reply, or how a ping or a compaction ended. `at` is when it began, which is when the cache's clock starts."""

    role: Role
    agent: str
    model: str
    billed: Billed
    calls: tuple[str, ...] = ()
    agent_type: str = ""
    effort: str = ""
    outcome: Outcome = Outcome.DONE
    client_usd: float = 0  # what the client counted for a compaction, whose retries report no usage
    is_empty: bool = False  # a summary that says nothing


@dataclass(slots=True)
class Woke(Told):
    busy: frozenset[str] = frozenset()  # the threads that have a request in flight
    agents: frozenset[str] | None = None  # the sub-agents that are still at work, if the client says
    awaited: bool = False  # a sub-agent, a question or a background task
    is_occupied: bool = False  # by a draft in the prompt box, or a command that runs in the background


class Cause(Enum):
    """Why the client hands over a thread's history."""

    LOOK = "look"
    PRUNE = "prune"
    FULL = "full"
    IDLE = "idle"
    USER = "user"
    PLUGIN = "plugin"


@dataclass(slots=True)
class Consulted(Told):
    """The client is about to compact a thread, unless the answer says otherwise."""

    cause: Cause
    agent: str
    rows: list[HistoryRow] = field(default_factory=list)
    offers_recall: bool = True  # to this thread


@dataclass(slots=True)
class Lost(Told):
    """After a prune, the client no longer sends something that should have stayed. The mod has put it back."""

    agent: str


@dataclass(slots=True)
class Commanded(Told):
    """The user typed `/cachelane` and a word."""

    word: str


@dataclass(slots=True)
class Printed(Event):
    """A command's output, as every settings hook has left it, and before it enters the history."""

    agent: str
    command: str
    output: str
    is_last_word: bool | None  # whether no other mod reads it after us; None until the client has shown


@dataclass(slots=True)
class Choices:
    """The user's own, of what `pace` would change."""

    quiet: str = ""  # a hash of the switches for suggestions and recaps
    effort: str = ""
    chose_effort: bool = False  # by `/effort`, since the last prompt


@dataclass(slots=True)
class Metered(Event):
    """Follows a subscriber's prompt, reply or command. Without `forecasts`, the meter has not moved."""

    account: str
    choices: Choices
    model: str
    at_a_prompt: bool
    effort_broke_the_cache: bool = False
    forecasts: list[Forecast] | None = None
    shares: Shares = field(default_factory=Shares)


@dataclass(slots=True)
class Spawning(Event):
    """A sub-agent is about to start."""

    only_reads: bool
    names_a_model: bool


# From the hooks


@dataclass(slots=True)
class Hinted(Event):
    cold: bool = False
    delegating: bool = False


@dataclass(slots=True)
class Ended(Event):
    """The window has closed, or nothing has been heard for longer than the horizon."""
