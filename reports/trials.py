"""Replays each of a person's sessions under other settings, and with CacheLane. `audit` and `tune` rest on this."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import msgspec

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.core.models import ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR, fingerprint
from cachelane.history.recorded import Row
from cachelane.planner import tuning
from cachelane.planner.hands.overrides import TTL, WINDOW
from cachelane.planner.session import Session
from cachelane.planner.state import Knowledge
from cachelane.reports import precedence
from cachelane.reports.contents import History, Replay, cloud_of
from cachelane.reports.precedence import Settings
from cachelane.reports.repricing import Aliases, Amount, Work, work_of
from cachelane.simulate.plugged import WithPlugin
from cachelane.simulate.replay import Client, Measured, Outcome, Profile, Step, script
from cachelane.store import client_settings, database

_TTLS = {"": 0, "5m": FIVE_MINUTES, "1h": ONE_HOUR}
_LEAST_WINDOW = 100_000  # Claude Code ignores a smaller setting


def valid_window(size: object) -> int:
    """0 for the model's own, which is also what "auto" means."""
    return size if isinstance(size, int) and size >= _LEAST_WINDOW else 0


class Setup(NamedTuple):
    """What is assumed of the client. Where a field is empty, each transcript's own record stands."""

    subscription: bool | None = None
    model: str = ""
    ttl: int | None = None  # 0 for the login's default
    sub_agent_ttl: int = FIVE_MINUTES
    window: int = 0
    windows: tuple[tuple[str, int], ...] = ()  # for single models, which `window` gives way to
    aliases: Aliases = Aliases()
    has_plugin: bool = False
    has_key: bool = False  # today, which speaks for transcripts that name no login

    @staticmethod
    def of(settings: Settings, subscription: bool | None, model: str = "", *, has_plugin: bool = False) -> Setup:
        """The client as the user's settings have it now."""
        current = settings.personal
        windows: dict[str, object] = {}
        if not current["env"].get("CLAUDE_CODE_AUTO_COMPACT_WINDOW"):
            for layer in settings.personal_layers:
                windows |= precedence.per_model(layer, precedence.WINDOW)
        return Setup(
            subscription=subscription,
            model=model,
            ttl=_TTLS[client_settings.own_ttl(current)],
            sub_agent_ttl=_TTLS[client_settings.own_ttl(current, sub_agents=True)] or FIVE_MINUTES,
            window=client_settings.own_window(current),
            windows=tuple((name, valid_window(size)) for name, size in windows.items()),
            aliases=Aliases.of(client_settings.provider(settings.variables_here), settings.variables_here),
            has_plugin=has_plugin,
            has_key=current["has_key"],
        )

    def window_of(self, model: str) -> int:
        size = self.aliases.entry_for(model, dict(self.windows))
        return self.window if size is None else valid_window(size)


@dataclass
class Trial:
    """One session's replays. The main thread and the sub-agents add up, so each is varied alone."""

    subscription: bool
    ttl: int
    main: dict[int, Outcome]  # by TTL, like the next two
    main_in_small_window: dict[int, Outcome]
    agents: dict[int, Outcome]
    cachelane: Outcome  # the whole session, with the settings as they are
    suggestions: Amount  # one more request after each finished turn
    work: list[Work]  # as it was recorded
    chars_per_token: float

    def carrying(self, chars: float, ttl: int) -> Amount:
        """What this much text at the start of every prompt costs."""
        main = self.main[ttl]
        return Amount(main.head_usd, main.head_quota) * (chars / self.chars_per_token)


def _profile(setup: Setup, rows: list[Row], on_a_plan: bool | None) -> Profile:
    own = [row for row in reversed(rows) if not row.agent and row.context]
    recorded = next((row.ttl for row in own if row.usage.written), FIVE_MINUTES)
    # Older transcripts do not name the login, but only a subscription gets the 1-hour cache by default.
    subscription = next(
        guess
        for guess in (setup.subscription, on_a_plan, recorded == ONE_HOUR and not setup.has_key)
        if guess is not None
    )
    return Profile(
        subscription=subscription,
        ttl=recorded if setup.ttl is None else setup.ttl or (ONE_HOUR if subscription else FIVE_MINUTES),
        sub_agent_ttl=setup.sub_agent_ttl,
        window=setup.window_of(setup.model or next((row.model for row in own), "")),
        model=setup.model,
    )


def _suggestions(profile: Profile, own: list[Step]) -> Amount:
    asking = Client(profile)
    for step in own:
        if not step.row.calls:
            asking.pay(step.model, step.speed_and_place.like(read=min(step.row.context, step.compacts_at)), step.row.at)
    return Amount(asking.outcome.usd, asking.outcome.quota)


def _try(config: Config, models: ModelTable, setup: Setup, rows: list[Row], on_a_plan: bool | None) -> bytes:
    profile = _profile(setup, rows, on_a_plan)
    steps = script([row for row in rows if setup.model or row.usd is not None], models, profile)
    own = [step for step in steps if not step.row.agent]
    agents = [step for step in steps if step.row.agent]

    def with_plugin(varied: Profile, played: list[Step]) -> Outcome:
        fixed = []  # the plugin leaves alone what the user has set
        if setup.ttl or varied.ttl != profile.ttl:
            fixed.append(TTL)
        if varied.window:
            fixed.append(WINDOW)
        return WithPlugin(varied, Session("", Knowledge(config, models)), tuple(fixed)).play(played)

    is_large = sum([max(0, step.growth) for step in own]) > tuning.SMALLEST_WINDOW / 2
    can_shrink = is_large and not 0 < profile.window <= tuning.SMALLEST_WINDOW
    main = {}
    main_in_small_window = {}
    for ttl in FIVE_MINUTES, ONE_HOUR:
        varied = profile._replace(ttl=ttl)
        plain = Measured(varied).play(own)
        main[ttl] = plain
        if setup.has_plugin:
            main[ttl] = replace(with_plugin(varied, own), head_usd=plain.head_usd, head_quota=plain.head_quota)
        main_in_small_window[ttl] = main[ttl]
        if can_shrink:
            small = varied._replace(window=tuning.SMALLEST_WINDOW)
            main_in_small_window[ttl] = with_plugin(small, own) if setup.has_plugin else Client(small).play(own)
    trial = Trial(
        subscription=profile.subscription,
        ttl=profile.ttl,
        main=main,
        main_in_small_window=main_in_small_window,
        agents={ttl: Client(profile._replace(sub_agent_ttl=ttl)).play(agents) for ttl in (FIVE_MINUTES, ONE_HOUR)},
        cachelane=Outcome() if setup.has_plugin else with_plugin(profile, steps),
        suggestions=_suggestions(profile, own),
        work=work_of(steps, models, setup.aliases.or_on(cloud_of(rows))),
        chars_per_token=own[-1].model.chars_per_token if own else 1,
    )
    return msgspec.msgpack.encode(trial)


def helped_sessions() -> set[str]:
    """Those that the proxy or the plugin has worked on. Their recorded usage is no baseline for what it would save."""
    try:
        return database.read(
            lambda db: {row[0] for row in db.execute("SELECT session FROM totals WHERE proxied OR plugged")}
        )
    except CacheLaneError:  # an audit needs nothing installed
        return set()


def replay(config: Config, models: ModelTable, setup: Setup) -> Replay:
    if setup.model and not models[setup.model].prices:
        raise CacheLaneError(f"{setup.model} has no price; add it to models.yaml")
    terms = fingerprint(repr(config.values)), setup, Trial.__match_args__
    return Replay(partial(_try, config, models, setup), repr(terms))


def unpacked(history: History) -> dict[str, Trial]:
    unpack = msgspec.msgpack.Decoder(Trial).decode
    return {session: unpack(history.replays[session]) for session in history.sessions}
