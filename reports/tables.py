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
    return f"{label} ({MOST_ROWS} of {len(rows):,})" if len(rows) > MOST_ROWS else label


def costs(name: str, rows: Rows, label: str = "", most: int | None = MOST_ROWS) -> Table:
    label = label or name.capitalize()
    shown = (rows[::-1] if name == "day" else rows)[:most]
    cells: list[Sequence[str]] = [
        (row[name] or "unknown", f"{row['requests']:,}", words.dollars(row["usd"])) for row in shown
    ]
    return Table(f"By {label.lower()}", (_first(label, rows) if most else label, "Requests", "Cost"), cells)


def causes(rows: Rows) -> Table:
    cells: list[Sequence[str]] = [(row["cause"], f"{row['count']:,}", words.dollars(row["usd"])) for row in rows]
    return Table("Why the cache was written again", ("Cache rebuilds", "Times", "Cost"), cells)


def sessions(rows: Rows) -> Table:
    cells: list[Sequence[str]] = [
        (
            " ".join(filter(None, [row["short_id"], words.folder(row["workspace"]), row.get("title")])),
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
    return [
        ("Requests", f"{audit['requests']:,}"),
        *words.money_rows(audit | {"paid_usd": audit["usd"]}),
        ("Spent on cache rebuilds", words.dollars(sum(cause["usd"] for cause in audit["rebuilds_by_cause"]))),
    ]


def of_bill(bill: dict[str, Any], most_days: int | None = MOST_ROWS) -> list[Table]:
    classes: list[Sequence[str]] = [
        (words.TOKEN_NAMES[name], f"{count:,}", words.dollars(bill["usd_by_token_class"][name]))
        for name, count in bill["tokens"].items()
    ]
    if bill["fees_usd"]:
        classes.append(("Web searches", "", words.dollars(bill["fees_usd"])))
    return [
        sessions(bill["sessions"]),
        costs("day", bill["by_day"], most=most_days),
        costs("project", bill["by_project"]),
        costs("model", bill["by_model"]),
        Table("By kind of token", ("Kind of token", "Tokens", "Cost"), classes),
        causes(bill["rebuilds_by_cause"]),
        *where_it_went(bill),
    ]


def rollup_figures(rollup: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        ("People", f"{len(rollup['by_person']):,}"),
        ("Requests", f"{rollup['requests']:,}"),
        *words.money_rows(rollup | {"api_equivalent_usd": 0}),
        *([(words.COVERED, words.dollars(rollup["api_equivalent_usd"]))] if rollup["api_equivalent_usd"] else []),
    ]


def of_rollup(rollup: dict[str, Any]) -> list[Table]:
    found = []
    amounts = {"paid_usd": "Paid", "saved_usd": "Saved"}
    if rollup["api_equivalent_usd"]:
        amounts["api_equivalent_usd"] = "API-equivalent"
    for name in "person", "project", "model", "day":
        rows = rollup[f"by_{name}"]
        cells: list[Sequence[str]] = [
            (row[name] or "unknown", f"{row['requests']:,}", *(words.dollars(row[amount]) for amount in amounts))
            for row in (rows[-MOST_ROWS:] if name == "day" else rows[:MOST_ROWS])
        ]
        found.append(Table(f"By {name}", (_first(name.capitalize(), rows), "Requests", *amounts.values()), cells))
    cells = [(row["cause"], row["person"], row["project"], words.dollars(row["usd"])) for row in rollup["avoidable"]]
    return [*found, Table("Largest avoidable costs", ("Cache rebuilt after", "Person", "Project", "Cost"), cells)]
