"""The changes to Claude Code's settings that are worth pricing for this user. `advice` prices them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.models import ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.formats import uses
from cachelane.formats.listings import AGENT, MEMORY, SERVER, SKILL
from cachelane.planner.tuning import SMALLEST_WINDOW
from cachelane.reports import precedence
from cachelane.reports.contents import History
from cachelane.reports.precedence import EFFORT, SUB_AGENT_MODEL, SUB_AGENT_MODEL_FORCE, WINDOW, Settings
from cachelane.reports.repricing import CHEAPER, HAIKU, NOTHING, Amount, Work, bare_id, family
from cachelane.reports.trials import Setup, Trial, valid_window
from cachelane.store import client_settings

FREE = "costs you nothing"
YOUR_CALL = "your call"
FEWEST_SESSIONS = 5
LARGE_MEMORY_CHARS = 12_000
_MOST_SPARED_BY_LOW_EFFORT = 0.07  # of the work's cost, beside medium: the top of the range that others measured
_EVERYDAY_AGENTS = "general-purpose", "Explore", "Plan", "claude", "fork"
_TTLS = {FIVE_MINUTES: ("5m", "5-minute"), ONE_HOUR: ("1h", "1-hour")}
_EFFORTS = "low", "medium", "high", "xhigh", "max"
_HIGH_BY_DEFAULT = re.compile(r"claude-(?:opus-4-[5-9]|sonnet-4-[6-9])")
_MEDIUM_BY_DEFAULT = re.compile(r"claude-[a-z]+-[5-9](?:-\d+)?")


class Stake(NamedTuple):
    """The work in one session that a change bears on, and the most that it could spare of that."""

    cost: Amount
    ceiling: Amount


@dataclass
class Change:
    name: str
    title: str
    settings: dict[str, Any]
    trade_off: str = ""  # none if it costs nothing
    items: Sequence[str] = ()  # which can be named one by one
    obstacle: str = ""  # that holds in every session
    settings_with_new_model: dict[str, Any] = field(default_factory=dict)  # too, if the main model changes with it
    # What a replay can vary:
    ttl: int = 0
    sub_agent_ttl: int = 0
    shrinks_window: bool = False
    dropped: frozenset[str] = frozenset()
    # Where no saving can be computed:
    stakes: dict[str, Stake] | None = None
    out_of_reach: set[str] = field(default_factory=set)  # the sessions in which something outranks it

    @property
    def group(self) -> str:
        return YOUR_CALL if self.trade_off else FREE


def _stake(works: Sequence[Work], ceilings: Sequence[Amount]) -> Stake:
    """Under `--model` the work may cost more than was paid for it, but no ceiling is above that."""
    ceiling = sum(ceilings, NOTHING)
    paid_usd = sum(work.paid_usd for work in works)
    return Stake(sum((work.cost for work in works), NOTHING), Amount(min(ceiling.usd, paid_usd), ceiling.quota))


def _is_above(effort: str, other: str) -> bool:
    return _EFFORTS.index(effort) > _EFFORTS.index(other)


class Candidates:
    def __init__(
        self, history: History, trials: Mapping[str, Trial], setup: Setup, settings: Settings, models: ModelTable
    ) -> None:
        self._history = history
        self._trials = trials
        self._setup = setup
        self._settings = settings
        self._models = models
        self._current = settings.personal
        self._lately = [past for session, past in history.sessions.items() if session in trials][-FEWEST_SESSIONS:]
        self.aliases = setup.aliases.or_on(self._lately[-1].cloud)
        self.model = bare_id(setup.model or self._chosen_model() or self._usual_model())
        rules = [precedence.section(layer, "permissions").get("deny") for layer in self._settings.personal_layers]
        self.denied = [rule for some in rules if isinstance(some, list) for rule in some]

    def all(self, named: Mapping[str, Collection[str]]) -> Iterator[Change]:
        """`named` has the changes that the user asked for, each with any of its items that they picked."""
        yield from self._ttls()
        yield from self._skills(named.get("skills", ()))
        yield from self._servers(named.get("mcp", ()))
        yield from self._agents(named.get("agents", ()))
        yield from self._window()
        yield from self._sub_agent_model()
        yield from self._main_model()
        yield from self._effort()
        yield from self._suggestions()
        yield from self._memory()

    def _chosen_model(self) -> str:
        chosen = str(self._current["env"].get("ANTHROPIC_MODEL") or self._current.get("model") or "")
        model = self.aliases.resolve("sonnet" if chosen.startswith("opusplan") else chosen)
        return model if self._models[model].prices else ""  # such as `default`, which only the history explains

    def _usual_model(self) -> str:
        return Counter(bare_id(past.model) for past in self._lately).most_common(1)[0][0]

    def _ttls(self) -> Iterator[Change]:
        for ttl, (value, length) in _TTLS.items():
            title = f"Use the {length} cache"
            if self._settings.user.get("promptCacheTtl") != value:
                yield Change("ttl", title, {"promptCacheTtl": value}, ttl=ttl)
            if self._settings.user.get("subagentPromptCacheTtl") != value:
                settings = {"subagentPromptCacheTtl": value}
                yield Change("subagent-ttl", f"{title} for sub-agents", settings, sub_agent_ttl=ttl)

    def _unused(self, kind: str, picked: Collection[str]) -> list[str]:
        """Listed in enough sessions, lately too, and used in none."""
        listings = [past.listed for past in self._history.sessions.values() if past.listed]
        times = Counter(thing for listed in listings for thing in listed)
        names = []
        for thing in sorted(set[str]().union(*listings[-FEWEST_SESSIONS:])):
            its_kind, _, name = thing.partition(" ")
            is_unused = times[thing] >= FEWEST_SESSIONS and uses.mark(kind, name) not in self._history.used
            if its_kind == kind and is_unused and re.fullmatch(r"[\w.:-]+", name):
                names.append(name)
        return [name for name in names if name in picked] if picked else names

    @staticmethod
    def _dropping(change: Change, kind: str, names: list[str]) -> Iterator[Change]:
        """Every name is shown, since the user may miss any of them."""
        change.title += f" ({', '.join(names)})"
        change.items = names
        change.dropped = frozenset(f"{kind} {name}" for name in names)
        if names:
            yield change

    def _skills(self, picked: Collection[str]) -> Iterator[Change]:
        layers = self._settings.personal_layers
        overridden = {name for layer in layers for name in precedence.section(layer, "skillOverrides")}
        # A plugin's skills, which have a colon, do not follow this setting.
        names = [name for name in self._unused(SKILL, picked) if ":" not in name and name not in overridden]
        change = Change(
            name="skills",
            title="List unused skills by name alone",
            settings={"skillOverrides": dict.fromkeys(names, "name-only")},
            trade_off="They still run when you name them, but the model no longer knows what they are for.",
        )
        return self._dropping(change, SKILL, names)

    def _servers(self, picked: Collection[str]) -> Iterator[Change]:
        names = [
            name
            for name in self._unused(SERVER, picked)
            if f"mcp__{name}__" not in (*OWN_TOOL_PREFIXES, "mcp__ide__")
            and f"mcp__{name}" not in self.denied
            and f"mcp__{name}__*" not in self.denied
        ]
        change = Change(
            name="mcp",
            title="Block unused MCP servers and connectors",
            settings={"permissions": {"deny": [f"mcp__{name}" for name in names]}},
            trade_off="Their tools stop working in every project, even when you ask for them.",
        )
        return self._dropping(change, SERVER, names)

    def _agents(self, picked: Collection[str]) -> Iterator[Change]:
        names = [
            name
            for name in self._unused(AGENT, picked)
            if name not in _EVERYDAY_AGENTS and f"Agent({name})" not in self.denied
        ]
        change = Change(
            name="agents",
            title="Block unused agents",
            settings={"permissions": {"deny": [f"Agent({name})" for name in names]}},
            trade_off="They cannot be started in any project, even when you ask for them.",
        )
        return self._dropping(change, AGENT, names)

    def _window(self) -> Iterator[Change]:
        """What `/autocompact` saved for a model outranks the plain key. A window that is smaller already stays."""

        def is_small(size: object) -> bool:
            return 0 < valid_window(size) <= SMALLEST_WINDOW

        settings: dict[str, Any] = {}
        if not is_small(self._settings.user.get(WINDOW)):
            settings[WINDOW] = SMALLEST_WINDOW
        saved = precedence.per_model(self._settings.user, WINDOW)
        if larger := [model for model, size in saved.items() if not is_small(size)]:
            settings["modelSettings"] = {model: {WINDOW: SMALLEST_WINDOW} for model in larger}
        if settings:
            yield Change(
                name="window",
                title=f"Compact in a window of {SMALLEST_WINDOW:,} tokens",
                settings=settings,
                trade_off="Long conversations are summarised sooner, so detail is lost and files are read again.",
                shrinks_window=True,
            )

    def _obstacle_to(self, alias: str) -> str:
        allowed = self._current.get("availableModels")
        model = bare_id(self.aliases.resolve(alias))
        if isinstance(allowed, list) and not any(one == alias or bare_id(str(one)) == model for one in allowed):
            return "availableModels"
        return ""

    def _forced_on_sub_agents(self) -> str:
        env = self._current["env"]
        return str(env.get(SUB_AGENT_MODEL, "")) if client_settings.is_on(env.get(SUB_AGENT_MODEL_FORCE)) else ""

    def _sub_agent_model(self) -> Iterator[Change]:
        if family(self._forced_on_sub_agents()) == HAIKU:
            return
        stakes = {}
        for session, trial in self._trials.items():
            works = [work for work in trial.work if work.is_of_sub_agents]
            stakes[session] = _stake(works, [work.spared_by_haiku for work in works])
        yield Change(
            name="subagent-model",
            title=f"Run Explore and other sub-agents on {bare_id(self.aliases.resolve(HAIKU))}",
            settings={"env": {SUB_AGENT_MODEL: HAIKU, SUB_AGENT_MODEL_FORCE: "1"}},
            trade_off="Every sub-agent gets a weaker model, which may need more steps or miss things.",
            obstacle=self._obstacle_to(HAIKU),
            stakes=stakes,
        )

    def _on_the_main_model(self, trial: Trial) -> list[Work]:
        """Sub-agents follow the main thread's model, unless one is forced on them."""
        works = [work for work in trial.work if work.family == family(self.model)]
        own = [work for work in works if not work.is_of_sub_agents]
        return works if own and not self._forced_on_sub_agents() else own

    def _main_model(self) -> Iterator[Change]:
        alias = CHEAPER.get(family(self.model))
        if not alias:
            return
        stakes = {}
        for session, trial in self._trials.items():
            works = self._on_the_main_model(trial)
            stakes[session] = _stake(works, [work.spared_by_cheaper for work in works])
        yield Change(
            name="model",
            title=f"Work on {bare_id(self.aliases.resolve(alias))} in place of {self.model}",
            settings={"model": alias},
            trade_off="A weaker model may need more steps or miss things. `/model` switches back for a hard task.",
            obstacle=self._obstacle_to(alias),
            stakes=stakes,
        )

    def _effort_now(self) -> str:
        """Empty for a model that has no such setting."""
        recorded = Counter(past.effort for past in self._lately if past.effort and bare_id(past.model) == self.model)
        levels = [
            self._current["env"].get("CLAUDE_CODE_EFFORT_LEVEL"),
            self.aliases.entry_for(self.model, precedence.per_model(self._settings.user, EFFORT)),
            *(level for level, _ in recorded.most_common(1)),
        ]
        if _HIGH_BY_DEFAULT.fullmatch(self.model):
            levels += [self._current.get(EFFORT), "high"]  # newer models ignore the plain key in a user's settings
        elif _MEDIUM_BY_DEFAULT.fullmatch(self.model):
            levels.append("medium")
        elif not recorded:
            return ""
        level = next((str(level) for level in levels if level in _EFFORTS), "")
        most = self._current.get("maxEffortLevel")
        return str(most) if level and most in _EFFORTS and _is_above(level, most) else level

    def _effort(self) -> Iterator[Change]:
        now = self._effort_now()
        if now in ("", "low"):
            return
        lower = "low" if now == "medium" else "medium"
        stakes = {}
        for session, trial in self._trials.items():
            recorded = self._history.sessions[session].effort
            if recorded in _EFFORTS and not _is_above(recorded, lower):
                continue
            works = self._on_the_main_model(trial)
            ceilings = [work.output for work in works]
            if lower == "low":
                ceilings = [work.output.capped(work.cost * _MOST_SPARED_BY_LOW_EFFORT) for work in works]
            stakes[session] = _stake(works, ceilings)
        cheaper = bare_id(self.aliases.resolve(CHEAPER.get(family(self.model), self.model)))
        basis = "Others measured 0 to 7% less." if lower == "low" else "The figure is all of its output."
        yield Change(
            name="effort",
            title=f"Run {self.model} at {lower} effort in place of {now}",
            settings={"modelSettings": {self.model: {EFFORT: lower}}},
            settings_with_new_model={"modelSettings": {cheaper: {EFFORT: lower}}},
            trade_off=f"The model thinks less, which suits routine work and not hard problems. {basis}",
            stakes=stakes,
        )

    def _suggestions(self) -> Iterator[Change]:
        variable = self._current["env"].get("CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION")
        is_on = client_settings.is_on(variable) if variable else self._current.get("promptSuggestionEnabled", True)
        if not is_on:
            return
        yield Change(
            name="suggestions",
            title="Turn prompt suggestions off",
            settings={"promptSuggestionEnabled": False},
            trade_off="No next prompt is suggested. Each suggestion reads the whole conversation; transcripts do not "
            "show whether you get them.",
            stakes={session: Stake(trial.suggestions, trial.suggestions) for session, trial in self._trials.items()},
        )

    def _memory(self) -> Iterator[Change]:
        sessions = self._history.sessions
        sizes = {thing: size for past in sessions.values() for thing, size in past.listed.items()}
        for thing, size in sorted(sizes.items()):
            if not thing.startswith(MEMORY) or size <= LARGE_MEMORY_CHARS:
                continue
            stakes = {}
            for session, trial in self._trials.items():
                carried = trial.carrying(sessions[session].listed.get(thing, 0), trial.ttl)
                stakes[session] = Stake(carried, carried)
            yield Change(
                name="memory",
                title=f"Shorten {thing.partition(' ')[2]} ({size:,} characters)",
                settings={},
                trade_off="Every request carries it. Move what is seldom needed into skills; only you can do that.",
                stakes=stakes,
            )
