"""Replays each of a person's sessions under other settings, and with CacheLane. `audit` and `tune` rest on this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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
from cachelane.reports.contents import History, Replay
from cachelane.simulate.plugged import WithPlugin
from cachelane.simulate.replay import Client, Measured, Outcome, Profile, script
from cachelane.store import client_settings, database

SMALL_MODEL = "claude-haiku-5-5"
_TTLS = {"": 0, "5m": FIVE_MINUTES, "1h": ONE_HOUR}


class Setup(NamedTuple):
    """What is assumed of the client. Where a field is empty, each transcript's own record stands."""

    subscription: bool | None = None
    model: str = ""
    ttl: int | None = None  # 0 for the login's default
    sub_agent_ttl: int = FIVE_MINUTES
    window: int = 0
    has_plugin: bool = False
    has_key: bool = False  # today, which speaks for transcripts that name no login

    @staticmethod
    def of(
        current: Mapping[str, Any], subscription: bool | None, model: str = "", *, has_plugin: bool = False
    ) -> Setup:
        """The client as the user's settings have it now."""
        ttl, sub_agent_ttl = (_TTLS[client_settings.own_ttl(current, sub_agents=which)] for which in (False, True))
        window = client_settings.own_window(current, model)
        return Setup(subscription, model, ttl, sub_agent_ttl or FIVE_MINUTES, window, has_plugin, current["has_key"])


@dataclass
class Trial:
    """One session's replays. The main thread and the sub-agents add up, so each is varied alone."""

    subscription: bool
    ttl: int
    main: dict[tuple[int, int], Outcome]  # by TTL and window
    agents: dict[tuple[int, str], Outcome]  # by TTL and model
    cachelane: Outcome  # the whole session, with the settings as they are
    suggestions: Outcome  # one more request after each finished turn
    chars_per_token: float


def _profile(setup: Setup, rows: list[Row], on_a_plan: bool | None) -> Profile:
    recorded = next((row.ttl for row in reversed(rows) if not row.agent and row.usage.written), FIVE_MINUTES)
    # Older transcripts do not name the login, but only a subscription gets the 1-hour cache by default.
    subscription = next(
        guess
        for guess in (setup.subscription, on_a_plan, recorded == ONE_HOUR and not setup.has_key)
        if guess is not None
    )
    ttl = recorded if setup.ttl is None else setup.ttl or (ONE_HOUR if subscription else FIVE_MINUTES)
    return Profile(subscription, ttl, setup.sub_agent_ttl, setup.window, setup.model)


def _try(config: Config, models: ModelTable, setup: Setup, rows: list[Row], on_a_plan: bool | None) -> bytes:
    profile = _profile(setup, rows, on_a_plan)
    rows = [row for row in rows if setup.model or row.usd is not None]
    steps = script(rows, models, profile)
    own, agents = [step for step in steps if not step.row.agent], [step for step in steps if step.row.agent]
    fixed = (TTL,) * bool(setup.ttl) + (WINDOW,) * bool(setup.window)

    def with_plugin(varied: Profile, of: list, fixed: tuple[str, ...]) -> Outcome:  # type: ignore[type-arg]
        return WithPlugin(varied, Session("", Knowledge(config, models)), fixed).play(of)

    main: dict[tuple[int, int], Outcome] = {}
    is_large = sum([max(0, step.growth) for step in own]) > tuning.SMALLEST_WINDOW / 2
    for ttl in FIVE_MINUTES, ONE_HOUR:
        main[ttl, profile.window] = plain = Measured(varied := profile._replace(ttl=ttl)).play(own)
        if setup.has_plugin:
            main[ttl, profile.window] = ours = with_plugin(varied, own, fixed + (TTL,) * (ttl != profile.ttl))
            ours.head_usd, ours.head_quota = plain.head_usd, plain.head_quota
        main[ttl, tuning.SMALLEST_WINDOW], small = (
            main[ttl, profile.window],
            varied._replace(window=tuning.SMALLEST_WINDOW),
        )
        if is_large and small != varied:
            main[ttl, small.window] = (
                with_plugin(small, own, (*fixed, WINDOW)) if setup.has_plugin else Client(small).play(own)
            )
    smaller = script([step.row for step in agents], models, profile._replace(sub_agent_model=SMALL_MODEL))
    by_agents = {
        (ttl, model): Client(profile._replace(sub_agent_ttl=ttl)).play(smaller if model else agents)
        for ttl in (FIVE_MINUTES, ONE_HOUR)
        for model in ("", SMALL_MODEL)
    }
    asking = Client(profile)
    for step in own:
        if not step.row.calls:
            asking.pay(step.model, step.form.like(read=min(step.row.context, step.compacts_at)), step.row.at)
    ours = Outcome() if setup.has_plugin else with_plugin(profile, steps, fixed)
    per_token = own[-1].model.chars_per_token if own else 1
    return msgspec.msgpack.encode(
        Trial(profile.subscription, profile.ttl, main, by_agents, ours, asking.outcome, per_token)
    )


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
