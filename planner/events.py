"""What can happen to a session, and what it can order. Events say what happened; orders say what to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from cachelane.core.prompt import Prompt
from cachelane.core.reply import Reply
from cachelane.core.turn import Turn
from cachelane.core.usage import Billed, Usage
from cachelane.planner.draft import Survey
from cachelane.planner.state import Conversation, Ping, Plan, Traits

NO_ANSWER, TIMED_OUT = 0, 1  # in place of an HTTP status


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
class Started(Event):
    subscription: bool
    model: str
    ttl: int
    window: int = 0
    tools: Mapping[str, int] = field(default_factory=dict)  # to their size in bytes, or 0 if that is unknown
    fixed: tuple[str, ...] = ()
    resumed: bool = False
    never_compacts: bool = False  # the user has turned auto-compaction off


@dataclass(slots=True)
class Prompted(Event):
    """The user sent a prompt."""

    proxied: bool = False


@dataclass(slots=True)
class Rested(Event):
    """A turn is over, however it ended."""

    proxied: bool = False
    awaited: bool = False  # a background sub-agent or task


@dataclass(slots=True)
class Replied(Event):
    """`at` is when the request began, which is when the cache's clock starts."""

    role: str  # "main", "subagent", "compaction" or "ping"
    agent: str
    model: str
    billed: Billed
    calls: tuple[str, ...] = ()
    agent_type: str = ""
    proxied: bool = False


@dataclass(slots=True)
class Woke(Event):
    proxied: bool = False
    busy: bool = False  # a request of the main thread is in flight
    awaited: bool = False  # a sub-agent, a question or a background task
    held: bool = False  # by a draft in the prompt box, or a command that runs in the background


# From the hooks


@dataclass(slots=True)
class Hinted(Event):
    cold: bool = False
    delegating: bool = False
    subscription: bool = False


@dataclass(slots=True)
class Ended(Event):
    """The window has closed, or nothing has been heard for longer than the horizon."""


# Orders


@dataclass(slots=True)
class Send:
    plan: Plan


@dataclass(slots=True)
class Resend:
    pass


@dataclass(slots=True)
class Record:
    turn: Turn


@dataclass(slots=True)
class Explain:
    """`explanation.describe` can add the plan's reasons to this record, for whoever keeps them."""

    turn: Turn
    plan: Plan
    predicted: Usage


@dataclass(slots=True)
class WakeAt:
    at: float | None


@dataclass(slots=True)
class Fork:
    pass


@dataclass(slots=True)
class Compact:
    pass


@dataclass(slots=True)
class Defer:
    tools: list[str]


@dataclass(slots=True)
class Configure:
    setting: str
    value: str | int
    restores: bool = False  # it is the client's own value


@dataclass(slots=True)
class Notice:
    text: str


Order = Send | Resend | Record | Explain | Ping | WakeAt | Fork | Compact | Defer | Configure | Notice
