"""When a person works, and from that, how much more of a limit they will use. Quick commands import this."""

from __future__ import annotations

import math
import time

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
# Before any history: Monday to Sunday, and the hours of a day.
_USUAL_DAYS = 1, 1, 1, 1, 1, 0.4, 0.4
_USUAL_HOURS = *[0.1] * 8, *[1] * 11, *[0.5] * 5
_PRIOR_DAYS = 4  # the weight of those, in days of the person's own use
_USUAL_WEEK_WEIGHT = 0.5  # the weight of past weeks against this one so far, in weeks
_SHORTEST_EVIDENCE = 0.05  # of a week's work; a rate from less would be mostly chance


def _blend(own: list[float], usual: tuple[float, ...], days_seen: int) -> list[float]:
    """Shares that add up to 1."""
    trust = days_seen / (days_seen + _PRIOR_DAYS)
    own_total = sum(own) or 1
    usual_total = sum(usual)
    return [trust * a / own_total + (1 - trust) * b / usual_total for a, b in zip(own, usual, strict=True)]


def midnight(at: float, days_later: int = 0) -> float:
    local = time.localtime(at)
    return time.mktime((local.tm_year, local.tm_mon, local.tm_mday + days_later, 0, 0, 0, 0, 0, -1))


class Rhythm:
    """The share of a week's work that falls in each local hour."""

    def __init__(self, use: Iterable[tuple[float, float]] = ()) -> None:
        """`use` is past times, each with how much was used in that hour."""
        days = [0.0] * 7
        hours = [0.0] * 24
        dates = set()
        for at, amount in use:
            local = time.localtime(at)
            weight = math.sqrt(max(0, amount))  # so that one heavy evening does not become a habit
            days[local.tm_wday] += weight
            hours[local.tm_hour] += weight
            if weight:
                dates.add(local.tm_yday)
        self._days = _blend(days, _USUAL_DAYS, len(dates))
        self._hours = _blend(hours, _USUAL_HOURS, len(dates))

    def _pieces(self, start: float, end: float) -> Iterator[tuple[float, float, float]]:
        """The start, the end and the share of each hour or part of one."""
        while start < end:
            local = time.localtime(start)
            until = min(end, math.floor(start) + HOUR - 60 * local.tm_min - local.tm_sec)
            yield start, until, self._days[local.tm_wday] * self._hours[local.tm_hour] * (until - start) / HOUR
            start = until

    def share(self, start: float, end: float) -> float:
        return sum([share for _, _, share in self._pieces(start, end)])

    def reaches(self, share: float, start: float, end: float) -> float | None:
        """When that much of a week's work will have been done, if before the end."""
        for first, last, more in self._pieces(start, end):
            if more >= share:
                return first + (last - first) * share / more
            share -= more
        return None


def weekly_rate(rise: float, share: float, usual: float | None) -> float:
    """Points for a whole week's work, given the meter's rise over a share of one, and the rise of a usual week."""
    if usual is None:
        return rise / max(share, _SHORTEST_EVIDENCE)
    return (rise + _USUAL_WEEK_WEIGHT * usual) / (share + _USUAL_WEEK_WEIGHT)


def allowance(rhythm: Rhythm, used: float, used_today: float, now: float, span: tuple[float, float]) -> list[float]:
    """The points for today and for each later day of the window's span. Today can take from the later ones."""
    start, end = span
    edges = [max(start, midnight(now))]
    while edges[-1] < end:
        edges.append(min(end, midnight(now, len(edges))))
    shares = [rhythm.share(edges[day], edges[day + 1]) for day in range(len(edges) - 1)]
    if not shares:
        return []
    left_this_morning = max(0, 100 - used + used_today)
    today = left_this_morning * shares[0] / sum(shares)
    left = max(0, left_this_morning - max(today, used_today))
    return [today, *(left * share / sum(shares[1:]) for share in shares[1:])]
