"""Figures in words, shared by the terminal, the status line and the HTML report."""

from __future__ import annotations

import time

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from typing import Any


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    digits = 4 if 0 < round(abs(amount), 4) < 0.005 else 2
    return f"{'-' if round(amount, digits) < 0 else ''}${abs(amount):,.{digits}f}"


def percent(ratio: float) -> str:
    return f"{round(ratio, 3) + 0:.1%}"


def duration(seconds: float) -> str:
    return f"{int(seconds // 60)}m" if seconds >= 60 else f"{int(seconds)}s"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def warmth(session: dict[str, Any], now: float) -> str:
    """Empty for a session that the proxy has not seen."""
    left = session["warm_until"] - now
    return f"warm, {duration(left)} left" if left > 0 else "cold" if session["warm_until"] else ""


def saving(summary: dict[str, Any]) -> str:
    """A loss is called a loss."""
    ratio, saved = summary["savings_ratio"], summary["saved_usd"]
    verb = "lost" if (ratio if saved is None else saved) < 0 else "saved"
    if saved is None:
        return f"{verb} {percent(abs(ratio))} of input"
    label = " API-equivalent" if summary["api_equivalent"] else ""
    return f"{verb} {dollars(abs(saved))}{label} ({percent(abs(ratio))} of input)"


def summary_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    label = " (API-equivalent)" if summary["api_equivalent"] else ""
    unpriced = summary["unpriced_requests"]
    rest = (
        f", plus {counted(unpriced, 'request')} of unknown price"
        if unpriced and summary["paid_usd"] is not None
        else ""
    )
    rows = [
        (f"Paid{label}", dollars(summary["paid_usd"]) + rest),
        (
            f"Saved{label}",
            f"{dollars(summary['saved_usd'])}, {percent(summary['savings_ratio'])} of plain Claude Code's input bill",
        ),
        ("Turns", f"{summary['turns']:,}"),
        ("Cache hit ratio", percent(summary["cache_hit_ratio"])),
        ("Pings", f"{summary['keepalive_counts']['pings']:,}"),
        ("Pruned blocks", f"{summary['pruned_blocks']:,}, {counted(summary['expands'], 'call')} to expand"),
        ("Shrunk", counted(summary["shrunk_tokens"], "token")),
    ]
    if events := [f"{name} {count:,}" for name, count in summary["events"].items() if count]:
        rows.append(("Events", f"{sum(summary['events'].values()):,}, of which " + ", ".join(events)))
    if summary["fallbacks"]:
        rows.append(("Passed on unplanned", counted(summary["fallbacks"], "request")))
    return rows
