"""Changes to Claude Code's settings that a person's own history speaks for, the largest first, in their currency."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from cachelane.core import words
from cachelane.core.models import ModelTable
from cachelane.core.prompt import ONE_HOUR
from cachelane.core.usage import as_object
from cachelane.formats.listings import AGENT, SERVER, SKILL
from cachelane.reports import precedence
from cachelane.reports.changes import FEWEST_SESSIONS, FREE, Candidates, Change, Stake
from cachelane.reports.contents import History
from cachelane.reports.precedence import Settings
from cachelane.reports.repricing import NOTHING, Amount
from cachelane.reports.trials import Setup, Trial

FEWEST_REQUESTS = 100
WORTH_MENTIONING = 0.01  # of the bill
_LEAST_SHARE = 0.0001  # for a change that the user names: any gain that shows
_DENY_REMINDER_CHARS = 840  # what the first deny rule adds to the prompt in auto mode


def merge(settings: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in more.items():
        old = settings.get(key)
        if isinstance(value, dict):
            settings[key] = merge(dict(as_object(old)), value)
        else:
            settings[key] = [*(old or ()), *value] if isinstance(value, list) else value
    return settings


def _gain(row: Mapping[str, Any]) -> float:
    return float(row["saved_share"] or row["ceiling_share"] or 0)


class Adviser:
    def __init__(
        self, history: History, trials: Mapping[str, Trial], setup: Setup, settings: Settings, models: ModelTable
    ) -> None:
        self.history = history
        self._all = trials
        self._setup = setup
        self._settings = settings
        self._models = models
        logins = Counter[bool]()
        for session, trial in trials.items():
            logins[trial.subscription] += history.sessions[session].requests
        self.in_quota = logins[True] > logins[False]
        self.requests = logins[self.in_quota]
        # Quota and dollars do not add up, so a history of both is advised for the login that it mostly used.
        self._trials = {session: trial for session, trial in trials.items() if trial.subscription == self.in_quota}
        self._replayed_bill = self._replayed([])
        self._recorded_bill = sum((work.cost for trial in self._trials.values() for work in trial.work), NOTHING)

    @property
    def has_evidence(self) -> bool:
        is_enough = len(self._trials) >= FEWEST_SESSIONS and self.requests >= FEWEST_REQUESTS
        return is_enough and self._replayed_bill.usd > 0

    @cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self.history, self._trials, self._setup, self._settings, self._models)

    def _share(self, part: Amount, whole: Amount) -> float:
        share = part.quota / (whole.quota or 1) if self.in_quota else part.usd / (whole.usd or 1)
        return round(share, 4)

    def _dropped_chars(self, session: str, changes: Sequence[Change]) -> int:
        past = self.history.sessions[session]
        dropped = {thing for change in changes for thing in change.dropped}
        if not dropped:
            return 0
        for _, layer in self._settings.above_the_user(past.folder):
            dropped -= {f"{SKILL} {name}" for name in precedence.section(layer, "skillOverrides")}
        chars = sum([past.listed.get(thing, 0) for thing in dropped])
        if not self._candidates.denied and any(thing.startswith((SERVER, AGENT)) for thing in dropped):
            chars -= _DENY_REMINDER_CHARS
        return chars

    def _replayed(self, changes: Sequence[Change]) -> Amount:
        total = NOTHING
        for session, trial in self._trials.items():
            here = [change for change in changes if session not in change.out_of_reach]
            ttl = next((change.ttl for change in here if change.ttl), trial.ttl)
            sub_agent_ttl = next((change.sub_agent_ttl for change in here if change.sub_agent_ttl), 0)
            by_ttl = trial.main_in_small_window if any(change.shrinks_window for change in here) else trial.main
            for outcome in by_ttl[ttl], trial.agents[sub_agent_ttl or self._setup.sub_agent_ttl]:
                total += Amount(outcome.usd, outcome.quota)
            total -= trial.carrying(self._dropped_chars(session, here), ttl)
        return total

    def _saving(self, change: Change, beside: Sequence[Change]) -> dict[str, float]:
        saved = self._replayed(beside) - self._replayed([*beside, change])
        return {"saved_share": self._share(saved, self._replayed_bill), "usd": round(saved.usd, 6)}

    def _ceiling(self, stakes: Collection[Stake]) -> dict[str, float]:
        """Of the bill as it was recorded, since a replay may cost more than the work did."""
        ceiling = sum((stake.ceiling for stake in stakes), NOTHING)
        cost = sum((stake.cost for stake in stakes), NOTHING)
        return {
            "ceiling_share": self._share(ceiling, self._recorded_bill),
            "ceiling_usd": round(ceiling.usd, 6),
            "share_at_stake": self._share(cost, self._recorded_bill),
        }

    def _row(self, change: Change, beside: Sequence[Change]) -> dict[str, Any]:
        row = {
            "name": change.name,
            "group": change.group,
            "title": change.title,
            "trade_off": change.trade_off,
            "items": list(change.items),
            "settings": change.settings,
            "setting": f"{json.dumps(change.settings)[1:-1]} in settings.json" if change.settings else "",
            **dict.fromkeys(("saved_share", "usd", "ceiling_share", "ceiling_usd", "share_at_stake")),
        }
        if change.stakes is None:
            return row | self._saving(change, beside)
        in_reach = [stake for session, stake in change.stakes.items() if session not in change.out_of_reach]
        return row | self._ceiling(in_reach)

    def _obstacle(self, change: Change, folder: str, model: str) -> str:
        is_the_model = partial(self._candidates.aliases.is_same, model=model)
        return change.obstacle or self._settings.obstacle(change.name, folder, is_the_model)

    def _limit_reach(self, change: Change) -> list[str]:
        """Takes out the sessions in which something outranks the change, and names those things."""
        obstacles = {self._obstacle(change, os.getcwd(), self._candidates.model)}
        for session in self._trials:
            past = self.history.sessions[session]
            if obstacle := self._obstacle(change, past.folder, self._setup.model or past.model):
                change.out_of_reach.add(session)
                obstacles.add(obstacle)
        return [f"`{change.name}` has no effect against {obstacle}." for obstacle in sorted(obstacles) if obstacle]

    def report(self, named: Mapping[str, Collection[str]]) -> dict[str, Any]:
        """`settings` and `saved_share` are for the free changes and those that are `named`. No ceiling is in them."""
        rows = []
        obstacles = []
        free: list[Change] = []
        chosen = []
        for change in self._candidates.all(named) if self.has_evidence else ():
            is_named = change.name in named
            least = _LEAST_SHARE if is_named else WORTH_MENTIONING
            row = self._row(change, free)
            if _gain(row) < least:
                continue
            obstacles += self._limit_reach(change)
            if change.out_of_reach:
                row = self._row(change, free)
            if _gain(row) < least:
                continue
            rows.append(row)
            if change.group == FREE:
                free.append(change)
            if change.group == FREE or is_named:
                chosen.append(change)
        settings: dict[str, Any] = {}
        has_new_model = any(change.name == "model" for change in chosen)
        for change in chosen:
            merge(settings, change.settings)
            if has_new_model:
                merge(settings, change.settings_with_new_model)
        saved = self._replayed_bill - self._replayed(chosen)
        return {
            "currency": "quota" if self.in_quota else "usd",
            "sessions": len(self._trials),
            "requests": self.requests,
            "enough_history": self.has_evidence,
            "changes": sorted(rows, key=_gain, reverse=True),
            "obstacles": list(dict.fromkeys(obstacles)),
            "settings": settings,
            "saved_share": self._share(saved, self._replayed_bill),
            "saved_usd": round(saved.usd, 6),
        }

    def saving(self, session: str) -> float:
        """The dollars that CacheLane would have saved."""
        trial = self._all[session]
        return trial.main[trial.ttl].usd + trial.agents[self._setup.sub_agent_ttl].usd - trial.cachelane.usd

    def replay(self, sessions: Collection[str]) -> dict[str, Any] | None:
        """CacheLane beside the 1-hour setting, on these sessions."""
        sums = Counter[str]()
        for trial in (self._all[session] for session in sessions):
            agents = trial.agents[self._setup.sub_agent_ttl]
            for unit in ("usd", "quota") if trial.subscription else ("usd",):
                sums[f"cachelane {unit}"] += getattr(trial.cachelane, unit)
                for name, ttl in ("direct", trial.ttl), ("one_hour", ONE_HOUR):
                    sums[f"{name} {unit}"] += getattr(trial.main[ttl], unit) + getattr(agents, unit)
        if not sums["direct usd"]:
            return None
        found: dict[str, Any] = {
            "direct_usd": round(sums["direct usd"], 6),
            "currency": "quota" if self.in_quota and sums["direct quota"] else "usd",
        }
        for name in "cachelane", "one_hour":
            found[f"{name}_saves_usd"] = round(sums["direct usd"] - sums[f"{name} usd"], 6)
            found[f"{name}_saves_ratio"] = round(1 - sums[f"{name} usd"] / sums["direct usd"], 4)
            found[f"{name}_saves_quota"] = (
                round(1 - sums[f"{name} quota"] / quota, 4) if (quota := sums["direct quota"]) else None
            )
        return found | {"verdict": _verdict(found)}


def _verdict(replay: dict[str, Any]) -> str:
    if replay["currency"] == "quota":
        share = replay["cachelane_saves_quota"]
        gain = f"would have saved about {words.percent(share)} of" if share > 0 else "would not have saved any of"
        return (
            f"CacheLane {gain} your quota. Caching does little for a subscription; `cachelane limits` "
            "shows where it goes."
        )
    ours = replay["cachelane_saves_usd"]
    setting = replay["one_hour_saves_usd"]
    least = 0.03 * replay["direct_usd"]
    if max(ours, setting) <= least:
        return "Change nothing: neither CacheLane nor the 1-hour setting would have saved you much."
    if ours - setting <= least:
        return f"Claude Code's own 1-hour setting is the better advice: it would have saved {words.dollars(setting)}."
    other = words.dollars(setting) if setting > 0 else "nothing"
    whole = words.dollars(replay["direct_usd"])
    return (
        f"Of a replayed bill of {whole}, CacheLane would have saved {words.dollars(ours)}. The 1-hour setting alone "
        f"would have saved {other}."
    )
