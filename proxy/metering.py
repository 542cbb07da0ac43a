"""Between the plugin's events and a plan's meter: stores its readings, and gives the planner their forecast."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

import msgspec

from cachelane.core import CacheLaneError
from cachelane.core.bill import Tariff
from cachelane.core.pace import READ_ONLY_AGENTS
from cachelane.core.turn import CHANGED_SETTINGS
from cachelane.core.week import DAY
from cachelane.planner import events
from cachelane.planner.orders import Notice, Order, Record
from cachelane.planner.pace import Forecast, Pace, Shares
from cachelane.planner.session import Session
from cachelane.planner.state import Knowledge
from cachelane.proxy.plugin import moment, text
from cachelane.proxy.storage import Storage
from cachelane.store import accounts, agents, consumers, files, limits, notices, pacing, readings
from cachelane.store.meter import Meter, model_of, note_account
from cachelane.store.readings import SEVEN_DAY, Reading


def _forecast(kind: str, window: dict[str, Any]) -> Forecast:
    used = window["used_percent"]
    at_reset = window["forecast_percent"]
    if at_reset is None:  # it is used up, so all that follows is beyond it
        at_reset = 2 * used
    return Forecast(
        kind, used, at_reset, starts_at=window["starts_at"], resets_at=window["resets_at"], models=model_of(kind)
    )


def _forecasts(meter: Meter, now: float) -> tuple[list[Forecast], Shares]:
    forecasts = [
        _forecast(kind, window)
        for kind, window in limits.standings(meter, now).items()
        if window["resets_at"] and readings.family(kind)
    ]
    weights = meter.fit.weights
    rows = consumers.use(meter, SEVEN_DAY, now - 3 * DAY, now)
    whole = sum(consumers.quota_of(weights, row) for row in rows)
    if not whole:
        return forecasts, Shares()
    readers = [row for row in rows if row["agent_type"] in READ_ONLY_AGENTS and "haiku" not in row["model"]]
    spoken = sum(row["spoken"] for row in rows if not row["agent_type"])
    by_readers = sum(consumers.quota_of(weights, row) for row in readers)
    return forecasts, Shares(readers=by_readers / whole, output=weights.output * spoken / whole)


def _folder(raw: dict[str, Any], name: str) -> str:
    value = raw.get(name)
    return value if isinstance(value, str) and "\0" not in value else ""


def _metered(raw: dict[str, Any], event: events.Told, account: str, answer: list[Order]) -> events.Metered:
    choices = events.Choices(
        quiet=files.digest(repr(raw["quiet_choices"]))[:8] if "quiet_choices" in raw else "",
        effort=text(raw.get("chosen_effort")) if raw.get("role") == "main" else "",
        chose_effort=raw.get("chose_effort") is True,
    )
    causes = [order.turn.cause for order in answer if isinstance(order, Record)]
    return events.Metered(
        at=event.at,
        account=account,
        choices=choices,
        model=event.facts.selected,
        at_a_prompt=isinstance(event, events.Prompted),
        effort_broke_the_cache=CHANGED_SETTINGS in causes,
    )


class Metering:
    def __init__(self, storage: Storage, knowledge: Knowledge, gauge: Callable[[list[Reading]], None]) -> None:
        self._gauge = gauge
        self._storage = storage
        self._knowledge = knowledge
        self._accounts: dict[str, tuple[object, str]] = {}  # by config folder, with the stamp of its state file
        self._last: dict[str, object] = {}  # by account
        self._saved: dict[str, str] = {}  # each account's pace

    def _account_of(self, raw: dict[str, Any]) -> str:
        folder = _folder(raw, "config_folder")
        stamp = files.stamp(accounts.state_file(folder))
        if folder not in self._accounts or self._accounts[folder][0] != stamp:
            self._accounts[folder] = stamp, accounts.of(folder)
        return self._accounts[folder][1]

    def note_headers(self, session: str, given: list[Reading], at: float, asked_at: float) -> None:
        """Only the hooks know whose login a request has."""

        def note(db: Connection) -> None:
            known = db.execute("SELECT account FROM sessions WHERE id = ?", (session,)).fetchone()
            Meter(db, (known and known[0]) or accounts.current()).add(session, given, at, asked_at)

        if given:
            self._gauge(given)
            self._storage.later(note)

    async def _note_readings(
        self, session: str, account: str, given: list[Reading], raw: dict[str, Any], began_at: float
    ) -> list[Order]:
        said: list[Order] = []
        at = moment(raw.get("at"), began_at)
        is_pacing = self._knowledge.config["pace.enabled"]
        is_headless = raw.get("headless") is True

        def note(db: Connection) -> None:
            meter = Meter(db, account)
            if meter.add(session, given, at, asked_at=began_at):
                self._knowledge.quota = Tariff(meter.fit.weights)
            if notice := notices.take(meter, at, is_pacing=is_pacing, is_headless=is_headless):
                said.append(Notice(notice))

        await self._storage.now(note)
        return said

    async def _recall_pace(self, account: str) -> None:
        if account in self._knowledge.paces:
            return
        stored = await self._storage.read(lambda db: pacing.stored(Meter(db, account)))
        with suppress(msgspec.DecodeError):
            self._knowledge.paces.setdefault(account, msgspec.json.decode(stored or b"{}", type=Pace))

    def _save_pace(self, account: str) -> None:
        state = msgspec.json.encode(self._knowledge.paces[account]).decode()
        if self._saved.get(account) != state:
            self._saved[account] = state
            self._storage.later(lambda db: pacing.save(Meter(db, account), state))

    async def _pace(self, session: Session, metered: events.Metered, now: float | None) -> list[Order]:
        """With a time, the forecast is made afresh."""
        account = metered.account
        await self._recall_pace(account)
        if now and self._knowledge.config["pace.enabled"]:
            metered.forecasts, metered.shares = await self._storage.read(lambda db: _forecasts(Meter(db, account), now))
        orders = session.handle(metered)
        self._save_pace(account)
        if metered.at_a_prompt:
            steps = session.state.client.paced.steps
            self._storage.later(lambda db: pacing.note_prompt(Meter(db, account), metered.at, steps))
        return orders

    async def after(
        self, identity: str, session: Session, raw: dict[str, Any], event: events.Told, answer: list[Order]
    ) -> list[Order]:
        """What follows the `answer` to one of the plugin's events."""
        now = moment(raw.get("at"), event.at)
        given = readings.in_report(raw.get("limits")) if isinstance(event, events.Replied) else []
        client = session.state.client
        if not given and not client.subscription and not client.paced.steps:
            return []
        account = self._account_of(raw)
        orders = []
        news = given, raw.get("headless")
        has_news = bool(given) and news != self._last.get(account)
        if isinstance(event, events.Prompted):
            self._storage.later(lambda db: note_account(db, identity, account, event.at))
        if has_news or any(reading.percent >= 100 and reading.kind in readings.WINDOWS for reading in given):
            self._last[account] = news
            self._gauge(given)
            orders += await self._note_readings(identity, account, given, raw, began_at=event.at)
        if isinstance(event, events.Prompted | events.Replied | events.Commanded):
            with suppress(CacheLaneError):  # without the store, the steps stay as they are
                is_due = has_news or not isinstance(event, events.Replied)
                orders += await self._pace(session, _metered(raw, event, account, answer), now if is_due else None)
        return orders

    @staticmethod
    async def event_of(raw: dict[str, Any], at: float) -> events.Spawning | None:
        """The one event that needs a look at the user's files."""
        if raw.get("event") != "spawn":
            return None
        definition = text(raw.get("agent_type")), text(raw.get("source"))
        folders = _folder(raw, "cwd"), _folder(raw, "config_folder")
        only_reads = await asyncio.to_thread(agents.only_reads_on_any_model, *definition, *folders)
        names_a_model = bool(raw.get("named_model") or raw.get("model_for_all"))
        return events.Spawning(at, only_reads=only_reads, names_a_model=names_a_model)
