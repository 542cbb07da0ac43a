"""One person's figures for a team, and the team's total."""

from __future__ import annotations

import gc
import time
import unicodedata
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from sqlite3 import Connection
from typing import Any

from cachelane.core import CacheLaneError, turn, words
from cachelane.core.usage import TOKEN_CLASSES
from cachelane.formats import export
from cachelane.formats.export import AVOIDABLE, Line
from cachelane.reports.grouping import grouped
from cachelane.store import files
from cachelane.store.database import SLOT

MOST_AVOIDABLE = 10
_CAUSES = {
    "idle_expiry_usd": (turn.IDLE_EXPIRY,),
    "model_switch_usd": (turn.MODEL_SWITCH,),
    "changed_prefix_usd": (turn.CHANGED_HEAD, turn.CHANGED_SETTINGS, turn.LOADED),
}


def rows(db: Connection, person: str, since: float, *, hash_projects: bool) -> list[dict[str, Any]]:
    """Whole local days, so that of two exports' rows for one day, the larger holds the other."""
    start = time.mktime((*time.localtime(since)[:3], 0, 0, 0, 0, 0, -1)) if since > 2 * 86400 else 0
    listed = {name: ", ".join(map(repr, causes)) for name, causes in _CAUSES.items()}
    sums = {name: f"sum({name})" for name in ("requests", "pings", *TOKEN_CLASSES)} | {
        "unpriced_requests": "sum(unpriced)"
    }
    dollars = {name: name for name in ("paid_usd", "saved_usd")} | {"extra_usage_usd": "extra_usd"}
    dollars |= {name: f"rebuild_usd * (cause IN ({causes}))" for name, causes in listed.items()}
    dollars["other_rebuild_usd"] = f"rebuild_usd * (cause NOT IN ({', '.join(listed.values())}))"
    sums |= {name: f"round(total({part}), 6)" for name, part in dollars.items()}
    query = (
        f"SELECT date(slot * {SLOT}, 'unixepoch', 'localtime') AS day, workspace AS project, model, session, "
        "coalesce(subscription, 0) AS api_equivalent, "
        f"{', '.join(f'{part} AS {name}' for name, part in sums.items())} FROM slots LEFT JOIN "
        "sessions ON id = session "
        "WHERE slot >= ? GROUP BY day, session, model HAVING sum(requests + pings) OR total(paid_usd)"
    )
    found = [dict(row, person=person) for row in db.execute(query, (start // SLOT,))]
    for row in found:
        name = words.folder(row["project"])
        row["project"] = f"project-{files.digest(name)[:10]}" if hash_projects and name else name
        row["model"] = (
            words.folder(row["model"]) if row["model"].startswith("arn:") else row["model"]
        )  # it names an account
        if row["session"] == turn.NO_SESSION:
            row["session"] += f" of {person}"
    return found


def _merged(paths: list[str], progress: Callable[[int], object]) -> tuple[list[Line], list[str]]:
    kept: dict[str, Line] = {}
    problems = []
    renamed = set()
    notes = []
    unmarked = 0
    label = cache(lambda name: unicodedata.normalize("NFC", name.strip()))  # macOS splits accents
    for path in paths:
        try:
            lines = export.read(path)
        except CacheLaneError as error:
            problems.append(str(error))
            continue
        if not lines:
            notes.append(f"{path} holds no rows.")
        elif lines[0].format != export.FORMAT:
            unmarked += 1
        for line in lines:
            line.person = label(line.person)
            line.project = label(line.project)
            other = kept.setdefault(key := f"{line.day} {line.model} {line.session}", line)
            if other is not line:
                kept[key] = max(
                    line,
                    other,
                    key=lambda one: (one.requests + one.pings, one.format, one.paid_usd, one.person, one.project),
                )
                if other.person != line.person:
                    renamed.add(tuple(sorted((line.person, other.person))))
        progress(1)
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CacheLaneError(f"no total is shown, because of {'; '.join(problems[:5])}{more}")
    if unmarked:
        notes.append(
            f"{words.counted(unmarked, 'export')} from 0.2.0 cannot mark a subscription's dollars, so those count as "
            "paid. Export again to keep them apart."
        )
    return list(kept.values()), notes + [
        f"{a} and {b} exported the same sessions, which count once." for a, b in sorted(renamed)[:5]
    ]


def _total(lines: list[Line], name: str) -> Any:
    return round(sum(map(attrgetter(name), lines)), 6) + 0


def _sums(lines: list[Line]) -> dict[str, Any]:
    """What a subscription covered is no money that anyone paid or saved. Its extra usage is."""
    billed = [line for line in lines if not line.api_equivalent]
    sums = {name: _total(lines, name) for name in ("requests", "unpriced_requests")}
    sums |= {name: _total(billed, name) for name in ("paid_usd", "saved_usd")}
    on_a_plan = [line for line in lines if line.api_equivalent]
    extra_usage = _total(on_a_plan, "extra_usage_usd")
    sums["paid_usd"] = round(sums["paid_usd"] + extra_usage, 6)
    sums["api_equivalent_usd"] = round(_total(on_a_plan, "paid_usd") - extra_usage, 6)
    if not sums["paid_usd"] and _total(billed, "unpriced_requests"):
        sums |= {"paid_usd": None, "saved_usd": None}
    return sums


def _costliest_first(group: dict[str, Any]) -> tuple[float, float]:
    return -(group["paid_usd"] or 0), -group["api_equivalent_usd"]


def rollup(paths: list[str], progress: Callable[[int], object]) -> dict[str, Any]:
    gc.disable()  # this makes millions of objects, and no cycles
    lines, notes = _merged(paths, progress)
    found = {"files": len(paths), **_sums(lines), "notes": notes}
    plain = (found["paid_usd"] or 0) + (found["saved_usd"] or 0)
    found["saved_share"] = round(found["saved_usd"] / plain, 4) if plain else 0.0
    for name in "person", "project", "model", "day":
        groups = [{name: label, **_sums(group)} for label, group in sorted(grouped(lines, attrgetter(name)).items())]
        found[f"by_{name}"] = groups if name == "day" else sorted(groups, key=_costliest_first)
    billed = [line for line in lines if not line.api_equivalent]
    avoidable = [
        {"cause": cause, "person": person, "project": project, "usd": usd}
        for (person, project), group in sorted(grouped(billed, attrgetter("person", "project")).items())
        for column, cause in AVOIDABLE.items()
        if (usd := round(sum(map(attrgetter(column), group)), 6))
    ]
    return found | {"avoidable": sorted(avoidable, key=lambda row: -row["usd"])[:MOST_AVOIDABLE]}
