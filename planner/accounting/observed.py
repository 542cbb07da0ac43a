"""The one record of a reply, which the proxy, the plugin and the recorder all make."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.models import Model
from cachelane.core.usage import Billed
from cachelane.planner.forecast.context import Terms


class Role(Enum):
    TURN = "turn"
    SIDE = "side"
    COMPACTION = "compaction"
    PING = "ping"


class Sending(NamedTuple):
    """How a request goes out."""

    model: Model
    ttl: int  # 0 with no cache marker
    effort: str = ""


class Previous(NamedTuple):
    """A thread as its last request left it."""

    model: str = ""
    effort: str = ""
    ttl: int = 0
    cached: int = 0  # tokens
    warm_until: float = 0
    was_pinged: bool = False
    was_compacted: bool = False


NO_PREVIOUS = Previous()


@dataclass(slots=True)
class Observed:
    """What was sent and billed, beside what plain Claude Code would have sent."""

    at: float  # when the request began
    session: str
    agent: str
    source: str  # "proxy", "plugin" or "transcript"
    role: Role
    billed: Billed
    sent: Sending
    plain: Sending
    hidden: int = 0  # tokens that plain Claude Code would send and we do not; negative for what only we send
    hidden_tools: int = 0  # the part of those that would be among the tools
    previous: Previous = NO_PREVIOUS
    clue: str = ""  # a cause for a miss that only this witness can see
    is_edited: bool = False  # our edits or markers decided what it read
    is_ordered: bool = False  # a compaction that we asked for
    is_forced: bool = False  # a compaction that the conversation's size brought on
    calls: Collection[str] = ()
    is_resting: bool = False  # the reply ends a turn
    message_id: str | None = None
    agent_type: str = ""
    subscription: bool = False

    @property
    def plain_terms(self) -> Terms:
        return Terms(self.plain.model, self.billed.usage.like(), self.plain.ttl)

    @property
    def is_fetch(self) -> bool:
        """Whether the reply only asks for our tools, so that plain Claude Code would not have made the request."""
        return bool(self.calls) and all(name.startswith(OWN_TOOL_PREFIXES) for name in self.calls)
