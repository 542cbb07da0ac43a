"""Changes to Claude Code's settings that a person's own history speaks for, each with its saving in their currency."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from cachelane.core import OWN_TOOL_PREFIXES, words
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import as_object
from cachelane.formats.listings import AGENT, MEMORY, SERVER, SKILL
from cachelane.planner.tuning import SMALLEST_WINDOW
from cachelane.reports.contents import History
from cachelane.reports.trials import SMALL_MODEL, Setup, Trial
from cachelane.simulate.replay import Outcome

FREE, YOUR_CALL = "costs you nothing", "your call"
FEWEST_SESSIONS, FEWEST_REQUESTS = 5, 100
WORTH_MENTIONING = 0.002  # of the bill
LARGE_MEMORY_CHARS = 12_000
_DENY_REMINDER_CHARS = 840  # what the first deny rule adds to the prompt in auto mode
_EVERYDAY_AGENTS = "general-purpose", "Explore", "Plan", "claude", "fork"
_TTLS = {FIVE_MINUTES: ("5m", "5-minute"), ONE_HOUR: ("1h", "1-hour")}


class Choice(NamedTuple):
    """A set of changes, in the form that can be priced."""

    ttl: int = 0
    sub_agent_ttl: int = 0
    window: int = 0
    sub_agent_model: str = ""
    dropped: frozenset[str] = frozenset()

    def __or__(self, other: Choice) -> Choice:
        return Choice(*(new or old for old, new in zip(self[:4], other, strict=False)), self.dropped | other.dropped)  # type: ignore[arg-type,call-arg]


class Change(NamedTuple):
    name: str
    group: str
    title: str
    settings: dict[str, Any]
    choice: Choice = Choice()
    trade_off: str = ""
    at_stake: float | None = None  # the share of the bill that it bears on, where no saving can be computed


def merge(settings: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in more.items():
        old = settings.get(key)
        if isinstance(value, dict):
            settings[key] = merge(dict(as_object(old)), value)
        else:
            settings[key] = [*(old or ()), *value] if isinstance(value, list) else value
    return settings


class Adviser:
    def __init__(self, history: History, trials: Mapping[str, Trial], setup: Setup, current: Mapping[str, Any]) -> None:
        """`current` is Claude Code's settings as they are, with the variables under "env"."""
        self.history, self._all, self._setup, self._current = history, trials, setup, current
        logins = Counter[bool]()
        for session, trial in trials.items():
            logins[trial.subscription] += history.sessions[session].requests
        self.in_quota = logins[True] > logins[False]
        # Quota and dollars do not add up, so a history of both is advised for the login that it mostly used.
        self._trials = {session: trial for session, trial in trials.items() if trial.subscription == self.in_quota}
        self.requests, self._denied = logins[self.in_quota], as_object(current.get("permissions")).get("deny") or []
        self._bill = self._worth(Choice())

    @property
    def has_evidence(self) -> bool:
        return len(self._trials) >= FEWEST_SESSIONS and self.requests >= FEWEST_REQUESTS and self._bill > 0

    def _of(self, outcome: Outcome, *, in_quota: bool | None = None) -> float:
        return outcome.quota if (self.in_quota if in_quota is None else in_quota) else outcome.usd

    def _worth(self, choice: Choice, *, in_quota: bool | None = None) -> float:
        total, setup, in_quota = 0.0, self._setup, self.in_quota if in_quota is None else in_quota
        denies = not self._denied and any(thing.startswith((SERVER, AGENT)) for thing in choice.dropped)
        for session, trial in self._trials.items():
            ttl, listed = choice.ttl or trial.ttl, self.history.sessions[session].listed
            main, head = trial.main[ttl, choice.window or setup.window], trial.main[ttl, setup.window]
            agents = trial.agents[choice.sub_agent_ttl or setup.sub_agent_ttl, choice.sub_agent_model]
            chars = sum([listed.get(thing, 0) for thing in choice.dropped]) - denies * _DENY_REMINDER_CHARS
            total += self._of(main, in_quota=in_quota) + self._of(agents, in_quota=in_quota)
            total -= chars / trial.chars_per_token * (head.head_quota if in_quota else head.head_usd)
        return total

    def share(self, choice: Choice, beside: Choice = Choice()) -> float:  # noqa: B008
        return (self._worth(beside) - self._worth(beside | choice)) / (self._bill or 1)

    def dollars(self, choice: Choice, beside: Choice = Choice()) -> float:  # noqa: B008
        return self._worth(beside, in_quota=False) - self._worth(beside | choice, in_quota=False)

    def _is_set(self, *variables: str) -> bool:
        """A variable beats the setting, which would then have no effect."""
        return any(self._current.get("env", {}).get(name) for name in variables)

    def _ttls(self) -> Iterator[Change]:
        forced = "FORCE_PROMPT_CACHING_5M", "DISABLE_PROMPT_CACHING"
        for ttl, (value, name) in _TTLS.items():
            if (
                not self._is_set("CLAUDE_CODE_PROMPT_CACHE_TTL", *forced)
                and self._current.get("promptCacheTtl") != value
            ):
                yield Change("ttl", FREE, f"Use the {name} cache", {"promptCacheTtl": value}, Choice(ttl=ttl))
            if not self._is_set("CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL", *forced):
                title, settings = f"Use the {name} cache for sub-agents", {"subagentPromptCacheTtl": value}
                yield Change("subagent-ttl", FREE, title, settings, Choice(sub_agent_ttl=ttl))

    def _unused(self, kind: str) -> list[str]:
        """Listed in enough sessions, lately too, and called in none."""
        listings = [
            past.listed for past in sorted(self.history.sessions.values(), key=lambda past: past.last_at) if past.listed
        ]
        times, lately = (
            Counter(thing for listed in listings for thing in listed),
            set().union(*listings[-FEWEST_SESSIONS:]),
        )
        things = [thing for thing in lately - self.history.used if times[thing] >= FEWEST_SESSIONS]
        return sorted(
            name
            for of, _, name in (thing.partition(" ") for thing in things)
            if of == kind and re.fullmatch(r"[\w.:-]+", name)
        )

    def _unused_things(self) -> Iterator[Change]:
        def change(name: str, kind: str, names: list[str], title: str, settings: dict[str, Any]) -> Change:
            shown = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
            return Change(
                name, FREE, f"{title}: {shown}", settings, Choice(dropped=frozenset(f"{kind} {one}" for one in names))
            )

        # A plugin's skills, which have a colon, do not follow this setting.
        overridden = as_object(self._current.get("skillOverrides"))
        skills = [name for name in self._unused(SKILL) if ":" not in name and name not in overridden]
        title = "List the skills that you never use by name alone (they still run when named)"
        yield change("skills", SKILL, skills, title, {"skillOverrides": dict.fromkeys(skills, "name-only")})
        servers = [
            name
            for name in self._unused(SERVER)
            if f"mcp__{name}__" not in (*OWN_TOOL_PREFIXES, "mcp__ide__") and f"mcp__{name}" not in self._denied
        ]
        rules = [f"mcp__{name}" for name in servers]
        yield change(
            "mcp", SERVER, servers, "Hide the MCP servers that you never call", {"permissions": {"deny": rules}}
        )
        agents = [
            name
            for name in self._unused(AGENT)
            if name not in _EVERYDAY_AGENTS and f"Agent({name})" not in self._denied
        ]
        rules = [f"Agent({name})" for name in agents]
        yield change("agents", AGENT, agents, "Hide the agents that you never start", {"permissions": {"deny": rules}})

    def _model_of(self, session: str) -> str:
        return re.sub(r"-\d{8}$|\[1m\]$", "", self._setup.model or self.history.sessions[session].model)

    def _trades(self, free: Choice) -> Iterator[Change]:
        current, trials, bill = self._current, self._trials.values(), self._bill
        if not self._is_set("CLAUDE_CODE_AUTO_COMPACT_WINDOW"):
            trade = "Long conversations are summarised sooner, so detail is lost and files are read again."
            title, settings = (
                f"Compact in a window of {SMALLEST_WINDOW:,} tokens",
                {"autoCompactWindow": SMALLEST_WINDOW},
            )
            yield Change("window", YOUR_CALL, title, settings, Choice(window=SMALLEST_WINDOW), trade)
        if not self._is_set("CLAUDE_CODE_SUBAGENT_MODEL"):
            trade = "Every sub-agent gets a weaker model, which may need more steps or miss things."
            env = {"CLAUDE_CODE_SUBAGENT_MODEL": "haiku", "CLAUDE_CODE_SUBAGENT_MODEL_FORCE": "1"}
            yield Change(
                "subagent-model",
                YOUR_CALL,
                "Run Explore and other sub-agents on Haiku",
                {"env": env},
                Choice(sub_agent_model=SMALL_MODEL),
                trade,
            )
        if current.get("promptSuggestionEnabled") is not False and not self._is_set(
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION"
        ):
            trade = (
                "No next prompt is suggested. Each suggestion reads the whole conversation; transcripts do not show "
                "whether you get them."
            )
            stake = sum(self._of(trial.suggestions) for trial in trials) / bill
            yield Change(
                "suggestions",
                YOUR_CALL,
                "Turn prompt suggestions off",
                {"promptSuggestionEnabled": False},
                Choice(),
                trade,
                stake,
            )
        lately = sorted(self._trials, key=lambda session: self.history.sessions[session].last_at)
        model = Counter(map(self._model_of, lately[-FEWEST_SESSIONS:])).most_common(1)[0][0]
        if (
            not self._is_set("CLAUDE_CODE_EFFORT_LEVEL")
            and as_object(as_object(current.get("modelSettings")).get(model)).get("effortLevel") != "low"
        ):
            trade = (
                "The model thinks less, which suits routine work and not hard problems. The share is all of its output."
            )
            on_it = [trial for session, trial in self._trials.items() if self._model_of(session) == model]
            stake = sum(trial.main[trial.ttl, self._setup.window].output_usd for trial in on_it) / bill
            yield Change(
                "effort",
                YOUR_CALL,
                f"Run {model} at low effort",
                {"modelSettings": {model: {"effortLevel": "low"}}},
                Choice(),
                trade,
                stake,
            )
        sizes = {thing: size for past in self.history.sessions.values() for thing, size in past.listed.items()}
        for thing, size in sorted(sizes.items()):
            if thing.startswith(MEMORY) and size > LARGE_MEMORY_CHARS:
                title, stake = (
                    f"Shorten {thing.partition(' ')[2]} ({size:,} characters)",
                    self.share(Choice(dropped=frozenset({thing})), free),
                )
                trade = "Every request carries it. Move what is seldom needed into skills; only you can do that."
                yield Change("memory", YOUR_CALL, title, {}, Choice(), trade, stake)

    def report(self, named: Collection[str] = ()) -> dict[str, Any]:
        """`settings` and `saved_share` are for the first group, and for those of the second that are `named`."""
        rows, settings, chosen = [], dict[str, Any](), Choice()

        def offer(changes: Iterator[Change], beside: Choice) -> None:
            nonlocal chosen
            for change in changes if self.has_evidence else ():
                share = self.share(change.choice, beside)
                least = 0 if change.choice.dropped else WORTH_MENTIONING  # what is never used is never missed
                if (share if change.at_stake is None else change.at_stake) > least:
                    rows.append(self._row(change, share, beside))
                    if change.group == FREE or change.name in named:
                        merge(settings, change.settings)
                        chosen |= change.choice

        offer(self._ttls(), Choice())
        offer(self._unused_things(), chosen)
        offer(self._trades(chosen), chosen)
        return {
            "currency": "quota" if self.in_quota else "usd",
            "sessions": len(self._trials),
            "requests": self.requests,
            "enough_history": self.has_evidence,
            "changes": sorted(rows, key=lambda row: (row["group"] != FREE, -(row["saved_share"] or 0))),
            "settings": settings,
            "saved_share": round(self.share(chosen), 4),
            "saved_usd": round(self.dollars(chosen), 6),
        }

    def _row(self, change: Change, share: float, beside: Choice) -> dict[str, Any]:
        is_priced = change.at_stake is None
        return {
            **{name: getattr(change, name) for name in ("name", "group", "title", "trade_off", "settings")},
            "setting": f"{json.dumps(change.settings)[1:-1]} in settings.json" if change.settings else "",
            "saved_share": round(share, 4) if is_priced else None,
            "usd": round(self.dollars(change.choice, beside), 6) if is_priced else None,
            "share_at_stake": change.at_stake and round(change.at_stake, 4),
        }

    def saving(self, session: str) -> float:
        """The dollars that CacheLane would have saved."""
        trial, setup = self._all[session], self._setup
        return trial.main[trial.ttl, setup.window].usd + trial.agents[setup.sub_agent_ttl, ""].usd - trial.cachelane.usd

    def replay(self, sessions: Collection[str]) -> dict[str, Any] | None:
        """CacheLane beside the 1-hour setting, on these sessions."""
        sums, setup = Counter[str](), self._setup
        for trial in (self._all[session] for session in sessions):
            agents = trial.agents[setup.sub_agent_ttl, ""]
            for unit in ("usd", "quota") if trial.subscription else ("usd",):
                sums[f"cachelane {unit}"] += getattr(trial.cachelane, unit)
                for name, ttl in ("direct", trial.ttl), ("one_hour", ONE_HOUR):
                    sums[f"{name} {unit}"] += getattr(trial.main[ttl, setup.window], unit) + getattr(agents, unit)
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
    ours, setting, least = replay["cachelane_saves_usd"], replay["one_hour_saves_usd"], 0.03 * replay["direct_usd"]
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
