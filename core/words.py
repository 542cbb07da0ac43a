"""Figures in words, shared by the terminal, the status line and the HTML report."""

from __future__ import annotations

import time

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from typing import Any

MODELLED = "Savings are replayed against a model of the API, not live bills."
COVERED = "On a subscription (API-equivalent)"
REGION_NAMES = {"STABLE": "Tools and system prompt", "SEMI": "Earlier turns", "VOLATILE": "Newest turn"}
CONTEXT_NAMES = {
    "fixed_prefix": "Fixed prefix",
    "tool_results": "Tool results",
    "thinking": "Thinking",
    "rest": "The rest",
}
_WINDOW_NAMES = {"five_hour": "5-hour", "seven_day": "weekly"}
TOKEN_NAMES = {
    "input": "Uncached input",
    "cache_read": "Cache reads",
    "cache_write": "New input",
    "cache_write_5m": "Cache writes, 5 minutes",
    "cache_write_1h": "Cache writes, 1 hour",
    "output": "Output",
}


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    digits = 4 if 0 < round(abs(amount), 4) < 0.005 else 2
    return f"{'-' if round(amount, digits) < 0 else ''}${abs(amount):,.{digits}f}"


def percent(ratio: float) -> str:
    return f"{round(ratio, 3) + 0:.1%}"


def duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes >= 120:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m" if minutes else f"{int(seconds)}s"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def warmth(session: dict[str, Any], now: float) -> str:
    """Empty for a session that the proxy has not seen."""
    left = session["warm_until"] - now
    return f"warm, {duration(left)} left" if left > 0 else "cold" if session["warm_until"] else ""


def saving(summary: dict[str, Any]) -> str:
    if summary["saved_usd"] is None:
        return "no price is known"
    label = " API-equivalent" if summary["api_equivalent"] else ""
    return f"{gain(summary['saved_usd'])}{label} ({percent(abs(summary['saved_share']))} of the bill)"


def folder(path: str | None) -> str:
    """The last part of a path, whichever system it is from."""
    return (path or "").replace("\\", "/").rstrip("/").rpartition("/")[2]


def heading(summary: dict[str, Any]) -> str:
    said = summary["workspace"] or "All sessions"
    if summary["scope"] == "session":
        said = ": ".join(filter(None, [f"Session {summary['session_id']}", summary.get("title")]))
    if summary["since"]:
        said += f", from {moment(summary['since'])}"
    if summary["until"]:
        said += f", until {moment(summary['until'])}"
    return str(said)


def spend(summary: dict[str, Any]) -> dict[str, str]:
    """Money that was paid, apart from what a subscription covered."""
    covered = summary["api_equivalent_usd"]
    paid = summary["paid_usd"] and summary["paid_usd"] - covered
    found = {"paid": dollars(paid)} if not covered or round(paid, 4) else {}
    return found | ({"at API prices, on a subscription": dollars(covered)} if covered else {})


def money_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Paid" if label == "paid" else COVERED, amount) for label, amount in spend(summary).items()]
    if summary["unpriced_requests"] and summary["paid_usd"] is not None:
        rows.append(("Requests of unknown price", f"{summary['unpriced_requests']:,}"))
    saved = summary.get("saved_usd")
    if saved is not None:
        label = "Lost" if round(saved, 4) < 0 else "Saved"
        if summary.get("api_equivalent"):
            label += " (API-equivalent)"
        share = f"{percent(abs(summary['saved_share']))} of plain Claude Code's whole bill"
        rows.append((label, f"{dollars(abs(saved))}, {share}"))
    return rows


def summary_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    rows = money_rows(summary)
    rows += [("Turns", f"{summary['turns']:,}"), ("Read from the cache", percent(summary["cache_hit_ratio"]))]
    counts = {
        "Pings": summary["keepalive_counts"]["pings"],
        "Compactions made": summary["compactions"],
        "Results pruned": summary["pruned_blocks"],
        "Fetched back": summary["expands"],
        "Tokens shrunk": summary["shrunk_tokens"],
        "Changes to a cached prefix": summary["events"]["cache_drift"],
        "Requests given cache markers": summary["events"]["cache_injected"],
        "Requests passed on unplanned": summary["fallbacks"],
    }
    return rows + [(name, f"{count:,}") for name, count in counts.items() if count]


def clock(at: float, now: float) -> str:
    return time.strftime("%H:%M" if abs(at - now) < 12 * 3600 else "%a %H:%M", time.localtime(at))


def window_name(kind: str) -> str:
    """Such as "weekly", or "weekly Opus" for one model's window."""
    for known, name in _WINDOW_NAMES.items():
        if kind.startswith(known):
            return f"{name}{kind.removeprefix(known).replace('_', ' ').title()}"
    return kind.removesuffix("_limit").replace("_", " ")


def window_title(kind: str) -> str:
    name = window_name(kind)
    return f"{name[:1].upper()}{name[1:]} limit"


def _allowance(window: dict[str, Any]) -> str:
    if not window.get("allowance"):
        return ""
    today, *later = [day["percent"] for day in window["allowance"]]
    said = f", today {window['today_percent']:.0f}% of {today:.0f}%"
    return f"{said}, then up to {max(later):.0f}% a day" if later else said


def extra_usage(extra: dict[str, Any]) -> str:
    return f"extra usage {dollars(extra['usd'])}"


def _standing(window: dict[str, Any], now: float) -> str:
    said = f"{window['used_percent']:.0f}%{_allowance(window)}"
    if window["runs_out_at"] and window["used_percent"] < 100:
        said += f", runs out {clock(window['runs_out_at'], now)}"
    return said + (f", resets {clock(window['resets_at'], now)}" if window["resets_at"] else "")


def limit(kind: str, window: dict[str, Any], now: float) -> str:
    return f"{window_name(kind)} {_standing(window, now)}"


def limit_rows(windows: dict[str, dict[str, Any]], now: float) -> list[tuple[str, str]]:
    return [(window_title(kind), _standing(window, now)) for kind, window in windows.items()]


def gain(amount: float, verbs: tuple[str, str] = ("saved", "lost")) -> str:
    """A loss is called a loss."""
    return f"{verbs[round(amount, 4) < 0]} {dollars(abs(amount))}"


def worth(change: dict[str, Any], currency: str) -> str:
    """What a change of settings saves, in the user's currency."""
    whole = "your quota" if currency == "quota" else "the bill"
    amount = "" if currency == "quota" else f"{dollars(abs(change['usd']))}, "
    return (
        f"{'saves' if change['saved_share'] >= 0 else 'costs'} {amount}{percent(abs(change['saved_share']))} of {whole}"
    )
