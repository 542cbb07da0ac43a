"""Chooses the mildest steps that would make a plan's limit last until its reset. They hold for a whole account."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from cachelane.core.pace import EFFORTS, LOWER_EFFORT, QUIET, SMALL_READERS, STEPS
from cachelane.planner import tuning

_FIRST_EFFORT_LEVEL = STEPS.index(LOWER_EFFORT) + 1
_HIGHEST_LEVEL = _FIRST_EFFORT_LEVEL + len(EFFORTS) - 2


class Forecast(NamedTuple):
    """Of one window, in points of its meter."""

    kind: str
    used: float
    at_reset: float  # at the present pace
    starts_at: float
    resets_at: float
    models: str = ""  # the family that it is for, or empty for all


class Shares(NamedTuple):
    """Of the quota lately."""

    readers: float = 0  # read-only sub-agents that are not on the small model
    output: float = tuning.USUAL_OUTPUT_SHARE


@dataclass(slots=True)
class Pace:
    level: int = 0  # 1 and 2 are the first two steps, and each one above takes effort down by one
    changed_at: float = 0
    kind: str = ""  # of the window that called for it
    used: float = 0  # of that window, then
    until: float = 0  # its reset
    models: str = ""  # the family that the steps are for, or empty for all
    efforts: dict[str, str] = field(default_factory=dict)  # by model: the user's, before any was lowered
    overruled: list[str] = field(default_factory=list)  # by the user
    overruled_until: float = 0  # the reset of the last window that was short meanwhile
    in_force: list[str] = field(default_factory=list)

    @property
    def steps(self) -> list[str]:
        return [step for step in STEPS[: self.level] if step not in self.overruled]

    @property
    def _room(self) -> int | None:
        """By how many levels the user's effort can come down; None while it is not known."""
        levels = [EFFORTS.index(effort) if effort in EFFORTS else 0 for effort in self.efforts.values()]
        return max(levels, default=None)

    def lowered(self, effort: str) -> str:
        if LOWER_EFFORT not in self.steps or effort not in EFFORTS:
            return effort
        return EFFORTS[max(0, EFFORTS.index(effort) - (self.level - _FIRST_EFFORT_LEVEL + 1))]

    def overrule(self, step: str) -> None:
        if step in self.steps:
            self.overruled.append(step)
            self.overruled_until = max(self.overruled_until, self.until)

    def relief(self, level: int, shares: Shares) -> float:
        """The share of the quota that the steps up to this level are expected to spare."""
        efforts = min(self._room or 0, max(0, level - _FIRST_EFFORT_LEVEL + 1))
        spared = {
            QUIET: tuning.QUIET_RELIEF,
            SMALL_READERS: tuning.READER_RELIEF * shares.readers,
            LOWER_EFFORT: shares.output * (1 - (1 - tuning.EFFORT_RELIEF) ** efforts),
        }
        return sum(spared[step] for step in STEPS[:level] if step not in self.overruled)

    def _needed(self, forecast: Forecast, shares: Shares, limit: float) -> int:
        """The lowest level at which the window would end within the limit. The forecast is of the present level."""
        unpaced = (forecast.at_reset - forecast.used) / (1 - min(0.9, self.relief(self.level, shares)))
        highest = min(_HIGHEST_LEVEL, _FIRST_EFFORT_LEVEL + (self._room or 1) - 1)
        fitting = (
            level for level in range(highest) if forecast.used + unpaced * (1 - self.relief(level, shares)) <= limit
        )
        return next(fitting, highest)

    def _has_fallen(self, forecasts: list[Forecast]) -> bool:
        return any(one.kind == self.kind and one.used < self.used - tuning.RESET_DROP for one in forecasts)

    def start_afresh(self) -> None:
        self.level = 0
        self.kind = ""
        self.overruled = []

    def _answer_to(self, short: list[Forecast]) -> None:
        """The window that resets last, and one for every model before one for a single family."""
        window = max(short, key=lambda one: (not one.models, one.resets_at))
        if self.level and self.kind and not self.models and window.models:
            return
        self.kind = window.kind
        self.used = window.used
        self.until = window.resets_at
        self.models = window.models
        self.overruled_until = max(self.overruled_until, self.until) if self.overruled else 0

    def follow(self, forecasts: list[Forecast], shares: Shares, at: float, *, at_a_prompt: bool) -> None:
        """Goes up at once. Comes down only with room to spare, and not soon after a change: it must not flap."""
        telling = [one for one in forecasts if one.used >= tuning.PACE_FROM_PERCENT]
        short = [one for one in telling if one.at_reset > 100]
        has_fallen = self._has_fallen(forecasts)
        if has_fallen or at >= self.until:
            self.kind = ""
            self.level = self.level if short else 0
        if at >= self.overruled_until or (has_fallen and not short):
            self.overruled = []
        if short:
            self._answer_to(short)
        wanted = max((self._needed(one, shares, 100) for one in short), default=0)
        most = max(self.level + 1, _FIRST_EFFORT_LEVEL) if at_a_prompt else max(self.level, _FIRST_EFFORT_LEVEL - 1)
        if min(wanted, most) > self.level:
            self.level = min(wanted, most)
            self.changed_at = at
        elif self.level:
            self._ease(telling, shares, at)

    def _ease(self, forecasts: list[Forecast], shares: Shares, at: float) -> None:
        own = next((one for one in forecasts if one.kind == self.kind), None)
        has_waited = not own or at - self.changed_at >= tuning.PACE_DWELL * (own.resets_at - own.starts_at)
        limit = tuning.PACE_LIFTS_AT_PERCENT if has_waited else tuning.PACE_LIFTS_AT_ONCE_PERCENT
        level = max((self._needed(one, shares, limit) for one in forecasts), default=0)
        if level < self.level:
            self.level = level
            self.changed_at = at
