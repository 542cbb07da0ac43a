"""What a session can order one of its hands to do."""

from __future__ import annotations

from dataclasses import dataclass

from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.planner.keeping import UserPrompt
from cachelane.planner.pruning import PruneEffect
from cachelane.planner.state import Ping, Plan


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
    """`explanation.add_to` can add the plan's reasons to this record, for whoever keeps them."""

    turn: Turn
    plan: Plan
    predicted: Usage


@dataclass(slots=True)
class WakeAt:
    at: float | None


@dataclass(slots=True)
class KeepWarm:
    """A ping from inside the client. A short one asks for a single token."""

    agent: str
    is_short: bool


@dataclass(slots=True)
class Compact:
    pass


@dataclass(slots=True)
class Look:
    """Show this thread's history now, and change nothing."""

    agent: str = ""


@dataclass(slots=True)
class AskForHistory:
    """Hand over this thread's history before its next request, for a prune."""

    agent: str


@dataclass(slots=True)
class ReplaceHistory:
    handles: list[str]
    listing: str
    listing_at: int
    listing_id: str
    effect: PruneEffect  # as expected
    must_stay: list[str]


@dataclass(slots=True)
class KeepPrompts:
    """These follow the summary word for word."""

    prompts: list[UserPrompt]


@dataclass(slots=True)
class Respond:
    """To the user's command."""

    text: str


@dataclass(slots=True)
class GuideSummary:
    """Tell the summariser what to keep, and the model how to get the rest back."""


@dataclass(slots=True)
class Cancel:
    """Leave the history as it is."""


@dataclass(slots=True)
class OfferOutput:
    """Report each command's output from this many characters up; None for none."""

    least: int | None


@dataclass(slots=True)
class AllowBrief:
    """Below this size, a reply in mid-turn may come without the client's facts."""

    size: int


@dataclass(slots=True)
class ReplaceOutput:
    text: str


@dataclass(slots=True)
class Defer:
    tools: list[str]


@dataclass(slots=True)
class Configure:
    setting: str
    value: str | int | None  # None gives the client its own back


@dataclass(slots=True)
class TakeSteps:
    is_quiet: bool  # no prompt suggestions or recaps
    asks_at_spawn: bool


@dataclass(slots=True)
class LowerEffort:
    """On this model, each of these levels is sent as the one that it maps to."""

    model: str
    levels: dict[str, str]


@dataclass(slots=True)
class UseSmallModel:
    pass


@dataclass(slots=True)
class Notice:
    text: str


Order = (
    Send
    | Resend
    | Record
    | Explain
    | Ping
    | WakeAt
    | KeepWarm
    | Compact
    | Look
    | AskForHistory
    | ReplaceHistory
    | KeepPrompts
    | Respond
    | GuideSummary
    | Cancel
    | Defer
    | Configure
    | OfferOutput
    | AllowBrief
    | ReplaceOutput
    | TakeSteps
    | LowerEffort
    | UseSmallModel
    | Notice
)
