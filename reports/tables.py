"""The tables that the terminal and the HTML report both show, in plain words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cachelane.core import words

MOST_ROWS = 10
Rows = list[dict[str, Any]]


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[Sequence[str]]


def _first(label: str, rows: Rows) -> str:
    return label + f" ({MOST_ROWS} of {len(rows):,})" * (len(rows) > MOST_ROWS)


def costs(name: str, rows: Rows, label: str = "") -> Table:
    label, shown = label or name.capitalize(), rows[-MOST_ROWS:] if name == "day" else rows[:MOST_ROWS]
    cells: list[Sequence[str]] = [
        (row[name] or "unknown", f"{row['requests']:,}", words.dollars(row["usd"])) for row in shown
    ]
    return Table(f"By {label.lower()}", (_first(label, rows), "Requests", "Cost"), cells)


def causes(rows: Rows) -> Table:
    cells: list[Sequence[str]] = [(row["cause"], f"{row['count']:,}", words.dollars(row["usd"])) for row in rows]
    return Table("Why the cache was written again", ("Cache rebuilds", "Times", "Cost"), cells)


def sessions(rows: Rows) -> Table:
    cells: list[Sequence[str]] = [
        (
            f"{row['session_id'][:8]} {words.folder(row['workspace'])}",
            words.moment(row["last_at"])[:10],
            f"{row['turns']:,}",
            words.dollars(row["paid_usd"]),
        )
        for row in rows[:MOST_ROWS]
    ]
    return Table("Costliest sessions", ("Costliest sessions", "Last turn", "Turns", "Cost"), cells)


def where_it_went(found: dict[str, Any]) -> list[Table]:
    tools: list[Sequence[str]] = [
        (row["tool"], f"{row['calls']:,}", f"{row['tokens']:,}", words.dollars(row["usd"]))
        for row in found["by_tool"][:MOST_ROWS]
    ]
    parts: list[Sequence[str]] = [
        (words.CONTEXT_NAMES[name], words.percent(share)) for name, share in found["context"].items() if share
    ]
    return [
        costs("agent_type", found["by_agent_type"], "Sub-agent type"),
        Table(
            "Tool results, for as long as they stay in the context", ("Tool results", "Calls", "Tokens", "Cost"), tools
        ),
        Table("What fills the context", ("Part of the context", "Share"), parts),
    ]


def audit_figures(audit: dict[str, Any]) -> list[tuple[str, str]]:
    unpriced = f", plus {words.counted(audit['unpriced_requests'], 'request')} of unknown price"
    return [
        ("Requests", f"{audit['requests']:,}"),
        (
            "Paid, at API prices",
            words.dollars(audit["usd"]) + unpriced * bool(audit["unpriced_requests"] and audit["usd"]),
        ),
        ("Spent on cache rebuilds", words.dollars(sum(cause["usd"] for cause in audit["rebuilds_by_cause"]))),
    ]


def of_audit(audit: dict[str, Any]) -> list[Table]:
    classes: list[Sequence[str]] = [
        (words.TOKEN_NAMES[name], f"{count:,}", words.dollars(audit["usd_by_token_class"][name]))
        for name, count in audit["tokens"].items()
    ]
    fees = [("Web searches", "", words.dollars(audit["fees_usd"]))] * bool(audit["fees_usd"])
    return [
        Table("By kind of token", ("Kind of token", "Tokens", "Cost"), [*classes, *fees]),
        *(costs(name, audit[f"by_{name}"]) for name in ("model", "project", "day")),
        sessions(audit["sessions"]),
        *where_it_went(audit),
        causes(audit["rebuilds_by_cause"]),
    ]


def rollup_figures(rollup: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        ("People", f"{len(rollup['by_person']):,}"),
        ("Requests", f"{rollup['requests']:,}"),
        *words.money_rows(rollup),
    ]


def of_rollup(rollup: dict[str, Any]) -> list[Table]:
    found = []
    for name in "person", "project", "model", "day":
        rows = rollup[f"by_{name}"]
        cells: list[Sequence[str]] = [
            (
                row[name] or "unknown",
                f"{row['requests']:,}",
                words.dollars(row["paid_usd"]),
                words.dollars(row["saved_usd"]),
            )
            for row in (rows[-MOST_ROWS:] if name == "day" else rows[:MOST_ROWS])
        ]
        found.append(Table(f"By {name}", (_first(name.capitalize(), rows), "Requests", "Paid", "Saved"), cells))
    cells = [(row["cause"], row["person"], row["project"], words.dollars(row["usd"])) for row in rollup["avoidable"]]
    return [*found, Table("Largest avoidable costs", ("Cache rebuilt after", "Person", "Project", "Cost"), cells)]
