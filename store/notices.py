"""What a subscriber is told without asking: that a limit will not last, or that extra usage has begun. Each once."""

from __future__ import annotations

from cachelane.core import words
from cachelane.store import consumers, limits, recall
from cachelane.store.meter import Meter
from cachelane.store.scope import short_id

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_WORTH_A_WARNING = 25  # percent; below this a pace says little
_HEADLESS = 1
_IN_A_WINDOW = 2
_SMALLER_MODELS = "sonnet", "haiku"


def _is_mostly_unseen(window: dict[str, Any]) -> bool:
    return (window["unseen_percent"] or 0) > window["used_percent"] / 2 or not window["by_session"]


def _main_consumer(meter: Meter, window: dict[str, Any]) -> str:
    if _is_mostly_unseen(window):
        return "Most of it was not seen here: another machine, the web app, or work whose transcripts are gone."
    agents = [row for row in window["by_agent_type"] if row["agent_type"]]
    if agents and agents[0]["percent"] > window["used_percent"] / 2:
        return f"The largest user is {agents[0]['agent_type']} sub-agents ({agents[0]['percent']:.0f} points)."
    top = window["by_session"][0]
    place = f" in {words.folder(top['project'])}" if top["project"] else ""
    return f"The largest user is session {short_id(meter.db, top['session'])}{place} ({top['percent']:.0f} points)."


def remedy(window: dict[str, Any], *, is_pacing: bool) -> str:
    """One thing to do, and how."""
    if not is_pacing:
        return "To slow down only as much as it takes, type `/cachelane pace` in Claude Code."
    model = window["by_model"][0]["model"] if window["by_model"] else ""
    if not any(family in model for family in _SMALLER_MODELS):
        return "Do routine work on Sonnet: type `/model sonnet` at the start of your next session."
    return "Type `/clear` between tasks, so that each starts with a small context."


def _warning(meter: Meter, now: float, *, is_pacing: bool, audience: int) -> str:
    for kind, window in limits.standings(meter, now).items():
        if not window["runs_out_at"] or not _WORTH_A_WARNING <= window["used_percent"] < 100:
            continue
        if meter.select(
            "1",
            "kind = :kind AND at > :start AND noticed >= :audience",
            audience=audience,
            kind=kind,
            start=window["starts_at"],
        ):
            continue
        last = meter.latest(kind)
        assert last
        meter.db.execute("UPDATE readings SET noticed = ? WHERE id = ?", (audience, last["id"]))
        window = limits.with_consumers(meter, kind, window, now)
        return (
            f"At this pace your {words.window_name(kind)} limit runs out at "
            f"{words.clock(window['runs_out_at'], now)}, before it resets at {words.clock(window['resets_at'], now)}. "
            f"{_main_consumer(meter, window)} {remedy(window, is_pacing=is_pacing)}"
        )
    return ""


def _extra_usage(meter: Meter, now: float, audience: int) -> str:
    key = f"extra usage {meter.account} {audience}"
    for start, end in meter.extra_spans():
        if start <= now < end and recall.moment(meter.db, key) < start and consumers.extra_usage(meter, start, now):
            recall.learn(meter.db, key, str(now))
            return (
                f"Your plan's limit is used up, so until {words.clock(end, now)} each request is billed as "
                "extra usage, at API prices. `/cachelane` shows the sum."
            )
    return ""


def take(meter: Meter, now: float, *, is_pacing: bool, is_headless: bool) -> str:
    """One that a headless run was given, which nobody may have read, is given again in a window."""
    audience = _HEADLESS if is_headless else _IN_A_WINDOW
    return _extra_usage(meter, now, audience) or _warning(meter, now, is_pacing=is_pacing, audience=audience)
