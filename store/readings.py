"""What Claude Code says of its limits, in each of its forms. The status line imports this module."""

from __future__ import annotations

from collections import namedtuple

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

Reading = namedtuple("Reading", ("kind", "percent", "resets_at"))  # `resets_at` is 0 if it is not known

FIVE_HOUR = "five_hour"
SEVEN_DAY = "seven_day"
WINDOWS = {FIVE_HOUR: 5 * 3600, SEVEN_DAY: 7 * 86400}
_OTHER_LENGTH = 31 * 86400  # the most that a window of another kind is taken to span, such as a gateway's spend limit
_MOST_WINDOWS = 20
_LONGEST_KIND = 40
_HEADER = "anthropic-ratelimit-unified-"
_SHORT_NAMES = {"5h": FIVE_HOUR, "7d": SEVEN_DAY}


def family(kind: str) -> str:
    """FIVE_HOUR or SEVEN_DAY, also for one model's window. Empty for what is no window of a plan."""
    return next((name for name in WINDOWS if kind == name or kind.startswith(f"{name}_")), "")


def length(kind: str) -> int:
    return WINDOWS.get(family(kind), _OTHER_LENGTH)


def are_of_a_plan(readings: Iterable[Reading]) -> bool:
    return any(family(reading.kind) for reading in readings)


def _moment(value: object) -> float:
    if isinstance(value, str):
        from datetime import datetime

        try:
            value = datetime.fromisoformat(value).timestamp()
        except (ValueError, OverflowError, OSError):
            return 0
    if not isinstance(value, int | float):
        return 0
    seconds = value / 1000 if value > 1e11 else value
    return seconds if 0 < seconds < 3e10 else 0


def _reading(row: Any) -> Reading | None:
    kind = row.get("kind") if isinstance(row, dict) else None
    if not isinstance(kind, str) or not (kind.isascii() and kind.isidentifier()) or len(kind) > _LONGEST_KIND:
        return None
    percent = row.get("percentUsed", row.get("used_percentage"))
    if not isinstance(percent, int | float) or not 0 <= percent <= 1000:
        return None
    return Reading(kind, float(percent), _moment(row.get("resetsAt", row.get("resets_at"))))


def in_report(reported: Any) -> list[Reading]:
    """From the plugin's `rateLimits` list, or from the status line's `rate_limits` object."""
    if isinstance(reported, dict):
        reported = [row | {"kind": kind} for kind, row in reported.items() if isinstance(row, dict)]
    return list(filter(None, map(_reading, reported[:_MOST_WINDOWS]))) if isinstance(reported, list) else []


def in_headers(raw: Iterable[tuple[bytes, bytes]]) -> list[Reading]:
    headers = {name.decode("latin-1").lower(): value for name, value in raw}
    rows = []
    for name, value in headers.items():
        window = name.removeprefix(_HEADER).removesuffix("-utilization")
        if name == f"{_HEADER}{window}-utilization" and window[:2] in _SHORT_NAMES:
            try:
                percent = round(100 * float(value), 2)
                resets_at = float(headers.get(f"{_HEADER}{window}-reset") or 0)
            except ValueError:
                continue
            rows.append({"kind": _SHORT_NAMES[window[:2]] + window[2:], "percentUsed": percent, "resetsAt": resets_at})
    return in_report(rows)
