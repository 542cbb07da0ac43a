"""One account's meter: its readings, each with the tokens since the one before, and the tariff that fits them."""

from __future__ import annotations

import json
from sqlite3 import Connection, Row

from cachelane.core import meter
from cachelane.core.meter import Fit, Stretch
from cachelane.store import metered, readings
from cachelane.store.readings import FIVE_HOUR, SEVEN_DAY, WINDOWS, Reading

TYPE_CHECKING = False  # typing is slow to import in the status line
if TYPE_CHECKING:
    from typing import Any

SAME_RESET = 600  # seconds by which a window's reset time may wander
_STALE_DROP = 5  # points; a meter that falls by less is another window's old reading, and by more was reset
LEFT_BY_A_RESET = 0.25  # of the last reading, at most; a meter that falls by less has a higher limit
_STRETCH_POINTS = {FIVE_HOUR: 5, SEVEN_DAY: 2}
_MOST_READINGS = 2500  # of the latest, that are fitted
_LONGEST_REQUEST = 1800  # seconds
_MODEL_FAMILIES = "opus", "sonnet", "haiku", "fable", "mythos"


def model_of(kind: str) -> str:
    """The family of models that a window is for, or empty for all."""
    return next((family for family in _MODEL_FAMILIES if family in kind), "")


def note_account(db: Connection, session: str, account: str, at: float) -> None:
    """A session can go on under another login, and what it used before stays with the earlier one."""
    db.execute(
        "INSERT INTO sessions (id, account) VALUES (:session, :account) ON CONFLICT (id) DO UPDATE SET "
        "earlier_account = account, account_since = iif(account = '', 0, :at), account = :account "
        "WHERE account != :account",
        {"session": session, "account": account, "at": at},
    )


def _continues(last: Row, reading: Reading, at: float) -> bool:
    if reading.percent <= last["percent"] - _STALE_DROP:
        return False
    if reading.resets_at and last["resets_at"]:
        return bool(abs(reading.resets_at - last["resets_at"]) < SAME_RESET)
    return bool(at - last["at"] < readings.length(reading.kind))


class Meter:
    def __init__(self, db: Connection, account: str) -> None:
        self.db = db
        self.account = account
        self._fit: Fit | None = None
        # Until an account's first reading, those of database 2 stand in, which name none.
        has_own = db.execute("SELECT 1 FROM readings WHERE account = ?", (account,)).fetchone()
        self._stored_as = account if has_own else ""

    def select(self, columns: str, rest: str, **parameters: Any) -> list[Row]:
        query = f"SELECT {columns} FROM readings WHERE account = :account AND {rest}"
        return self.db.execute(query, parameters | {"account": self._stored_as}).fetchall()

    def kinds(self) -> list[str]:
        """Of the windows that have been read, the plan's own two first."""
        found: set[str] = set()
        while kind := self.select("min(kind)", "kind > :last", last=max(found, default=""))[0][0]:
            found.add(kind)
        return [*(kind for kind in WINDOWS if kind in found), *sorted(found - WINDOWS.keys())]

    @property
    def is_of_a_plan(self) -> bool:
        query = "SELECT 1 FROM readings WHERE account = ? AND kind IN (?, ?)"
        return bool(self.db.execute(query, (self.account, *WINDOWS)).fetchone())

    def latest(self, kind: str, until: float = 1e12) -> Row | None:
        found = self.select(
            "*", "kind = :kind AND at <= :until ORDER BY at DESC, id DESC LIMIT 1", kind=kind, until=until
        )
        return found[0] if found else None

    def first_of_its_run(self, last: Row) -> Row:
        """The earliest reading since the meter was last reset."""
        rest = "kind = :kind AND at <= :at AND since IS NULL ORDER BY at DESC, id DESC LIMIT 1"
        found = self.select("*", rest, kind=last["kind"], at=last["at"])
        return found[0] if found else last

    # New readings

    def _is_from_before_a_reset(self, reading: Reading, last: Row) -> bool:
        before = self.latest(reading.kind, self.first_of_its_run(last)["at"] - 1e-3)
        if not before or abs(before["resets_at"] - reading.resets_at) >= SAME_RESET:
            return False
        return bool(last["percent"] + _STALE_DROP < reading.percent <= before["percent"] + 1)

    @staticmethod
    def _is_a_reset(reading: Reading, last: Row, asked_at: float) -> bool:
        """A lower reading may only be late: a slow reply brings the meter as it was when its request began."""
        if reading.percent > last["percent"] - _STALE_DROP or (last["resets_at"] and not reading.resets_at):
            return False
        return bool(asked_at >= last["at"] or reading.percent < LEFT_BY_A_RESET * last["percent"])

    def _is_news(self, reading: Reading, at: float, asked_at: float | None) -> bool:
        is_fresh = asked_at is not None
        if 0 < reading.resets_at < at - SAME_RESET:
            return False
        last = self.latest(reading.kind)
        if not last:
            return True
        if reading.resets_at > last["resets_at"] + SAME_RESET or at - last["at"] > readings.length(reading.kind):
            return bool(is_fresh or at >= last["at"] or at > last["resets_at"])
        if 0 < reading.resets_at < last["resets_at"] - SAME_RESET:
            return bool(is_fresh and at > last["at"] + SAME_RESET)
        if not is_fresh and self._is_from_before_a_reset(reading, last):
            return False
        if reading.percent > last["percent"]:
            return bool(at >= self.first_of_its_run(last)["at"])
        return asked_at is not None and at >= last["at"] and self._is_a_reset(reading, last, asked_at)

    def _adopt_history(self) -> None:
        """A first reading shows that this login is a subscription, which an older transcript does not say."""
        own = {"account": self.account}
        self.db.execute("UPDATE readings SET account = :account WHERE account = ''", own)
        self.db.execute("UPDATE sessions SET account = :account WHERE account = '' AND subscription", own)
        self.db.execute(
            "UPDATE sessions SET subscription = 1 WHERE account = :account AND NOT has_key AND id IN (SELECT session "
            "FROM totals GROUP BY 1 HAVING total(cache_write_1h) AND NOT total(proxied + plugged))",
            own,
        )

    def last_told(self, session: str) -> dict[str, float]:
        row = self.db.execute("SELECT last_readings FROM sessions WHERE id = ?", (session,)).fetchone()
        return dict(json.loads(row[0])) if row and row[0] else {}

    def add_redrawn(self, session: str, given: list[Reading], at: float) -> None:
        """Claude Code redraws an idle window with the readings that it had. Only a change shows that one is new."""
        told = self.last_told(session)
        changed = [reading for reading in given if told.get(reading.kind, reading.percent) != reading.percent]
        self._add(session, [reading for reading in given if reading.kind not in told], at, asked_at=None)
        self._add(session, changed, at, asked_at=at - _LONGEST_REQUEST)

    def add(self, session: str, given: list[Reading], at: float, asked_at: float | None = None) -> bool:
        """A reply's readings, and when its request began. Returns whether any was news."""
        return self._add(session, given, at, asked_at or at)

    def _add(self, session: str, given: list[Reading], at: float, asked_at: float | None) -> bool:
        """Without `asked_at`, their age is not known."""
        db = self.db
        note_account(db, session, self.account, at - 1)
        told = json.dumps(self.last_told(session) | {reading.kind: reading.percent for reading in given})
        db.execute(
            "UPDATE sessions SET subscription = max(subscription, ?), last_readings = ? WHERE id = ?",
            (readings.are_of_a_plan(given), told, session),
        )
        if readings.are_of_a_plan(given) and not self.is_of_a_plan:
            self._adopt_history()
        self._stored_as = self.account
        news = [reading for reading in given if self._is_news(reading, at, asked_at)]
        for reading in news:
            last = self.latest(reading.kind)
            since = last["at"] if last and _continues(last, reading, at) else None
            resets_at = reading.resets_at or (last["resets_at"] if last and since and at < last["resets_at"] else 0)
            taken_at = max(at, last["at"] if last else 0)
            db.execute(
                "INSERT INTO readings (kind, percent, resets_at, at, since, account, told_by, models, written, read, "
                "spoken, requests) VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, 0, 0, 0)",
                (
                    reading.kind,
                    reading.percent,
                    resets_at,
                    taken_at,
                    since,
                    self.account,
                    session,
                    model_of(reading.kind),
                ),
            )
        if news:
            metered.recount(db, at, 1e12)
            self._fit = None
            self._note_extra_spans(at)
        return bool(news)

    # What they show

    def _began_before(self, reading: Row) -> float:
        """When the request went out whose reply brought this reading."""
        query = "SELECT max(at) FROM turns WHERE session = ? AND at <= ? AND at > ?"
        span = reading["at"], reading["at"] - _LONGEST_REQUEST
        return float(self.db.execute(query, (reading["told_by"], *span)).fetchone()[0] or reading["at"])

    def extra_spans(self) -> list[tuple[float, float]]:
        """The times when a limit was used up, so that any further request was billed as extra usage."""
        query = "SELECT began_at, ended_at FROM extra_spans WHERE account = ? ORDER BY 1"
        spans: list[tuple[float, float]] = []
        for start, end in self.db.execute(query, (self.account,)):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return spans

    def _note_extra_spans(self, at: float) -> None:
        """A new reading can begin one, or end one early."""
        since = at - 2 * WINDOWS[SEVEN_DAY]
        rest = "percent >= 100 AND kind IN (:short, :long) AND at > :since"
        full = self.select("*", rest, short=FIVE_HOUR, long=SEVEN_DAY, since=since)
        recent = "FROM extra_spans WHERE account = ? AND began_at > ?"
        stored = set(map(tuple, self.db.execute(f"SELECT began_at, ended_at {recent}", (self.account, since))))
        wanted = {span for span in map(self._span, full) if span[0] > since}
        if wanted == stored:
            return
        self.db.execute(f"DELETE {recent}", (self.account, since))
        self.db.executemany("INSERT INTO extra_spans VALUES (?, ?, ?)", [(self.account, *span) for span in wanted])
        for start, end in wanted ^ stored:
            metered.mark_extra_usage(self.db, start, end)

    def _span(self, full: Row) -> tuple[float, float]:
        """The request that filled the limit was still within it. One that found it full was not."""
        start = self._began_before(full) if full["since"] is None else full["at"] + 1e-3
        end = full["resets_at"] or full["at"] + readings.length(full["kind"])
        rest = "kind = :kind AND at > :at AND percent < 100 ORDER BY at LIMIT 1"
        for lower in self.select("*", rest, kind=full["kind"], at=full["at"]):
            end = min(end, self._began_before(lower))
        return start, max(start, end)

    def stretches(self, kind: str, points: float = 0) -> list[Stretch]:
        """From one tick of the meter to another, some points later, so that rounding matters little."""
        points = points or _STRETCH_POINTS.get(readings.family(kind), 2)
        columns = "percent, at, since, written, read, spoken, requests"
        rows = self.select(
            columns, "kind = :kind ORDER BY at DESC, id DESC LIMIT :most", kind=kind, most=_MOST_READINGS
        )
        extra_spans = self.extra_spans()
        found = []
        start = None
        sums = [0.0] * 4
        for percent, at, since, *weighed in reversed(rows):
            if since is None or percent >= 100 or not start:
                start = (percent, at) if since is not None else None  # a first reading is not at a tick
                sums = [0.0] * 4
                continue
            sums = [a + b for a, b in zip(sums, weighed, strict=True)]
            if percent - start[0] >= points:
                if not any(first < at and start[1] < last for first, last in extra_spans):
                    written, read, output, requests = sums
                    found.append(
                        Stretch(percent - start[0], written, read, output, seconds=at - start[1], requests=requests)
                    )
                start = percent, at
                sums = [0.0] * 4
        return found

    @property
    def fit(self) -> Fit:
        self._fit = self._fit or meter.fit(self.stretches(FIVE_HOUR))
        return self._fit
