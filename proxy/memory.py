"""The sessions and requests that the daemon holds, and their way to and from the store."""

from __future__ import annotations

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from sqlite3 import Connection
from typing import NamedTuple, TypeVar

from cachelane.core.prompt import Prompt, fingerprint
from cachelane.core.reply import Reply
from cachelane.formats.request import Request
from cachelane.planner import events, stored
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.forecast.habits import Habits
from cachelane.planner.frozen import NOTHING_FROZEN, Decision, Frozen
from cachelane.planner.session import Session
from cachelane.planner.state import Conversation, Knowledge, Plan, SessionState
from cachelane.planner.stored import Damaged, Remembered
from cachelane.planner.tuning import HORIZON
from cachelane.proxy.clock import Clock
from cachelane.proxy.logs import log
from cachelane.proxy.server import Headers
from cachelane.proxy.storage import Change, Storage
from cachelane.proxy.upstream import Route
from cachelane.proxy.wire import NO_SESSION
from cachelane.store import recall

T = TypeVar("T")
MOST_SESSIONS, MOST_LANES, MOST_BODY_BYTES = 1000, 256, 32 << 20


class Login(NamedTuple):
    """What a ping needs besides the body. It holds the key, so it is dropped as soon as no ping is due."""

    route: Route
    target: bytes
    headers: Headers


@dataclass(slots=True)
class Lineage:
    """A conversation, with the keys that it is stored under."""

    key: int
    root: int
    conversation: Conversation
    stored: Frozen = NOTHING_FROZEN


@dataclass(slots=True)
class Held:
    identity: str
    session: Session
    used_at: float
    due: float = math.inf


@dataclass(slots=True)
class Lane:
    """One thread's way through the proxy."""

    held: Held
    agent: str  # for a caller without a session id, it names the conversation
    used_at: float
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    lineage: Lineage | None = None
    request: Request | None = None  # the last one that the API accepted
    plan: Plan | None = None
    parsed: Request | None = None  # the last one read, which speeds up reading the next
    reply: Reply | None = None
    login: Login | None = None
    in_flight: int = 0

    @property
    def body_bytes(self) -> int:
        return sum({id(held): len(held.body) for held in (self.request, self.parsed) if held}.values())


class Memory:
    def __init__(self, storage: Storage, knowledge: Knowledge, clock: Clock) -> None:
        self._storage, self._knowledge, self._clock = storage, knowledge, clock
        self.sessions: OrderedDict[str, Held] = OrderedDict()
        self.lanes: OrderedDict[tuple[str, str], Lane] = OrderedDict()
        self._saved: dict[str, str] = {}  # what is learned, as it was last written
        self._has_learned = False

    def _checked(self, what: str, load: Callable[[], T]) -> T | None:
        """Damaged state costs savings, never a request. It is noted for `doctor`, and made afresh."""
        try:
            return load()
        except Damaged as damage:
            log.error("the stored %s cannot be used: %s", what, damage)
            note = f"{self._clock.now():.0f} {damage}"
            self._storage.later(lambda db: recall.learn(db, recall.DAMAGE + what, note))
            return None

    async def recall_learning(self) -> None:
        if self._has_learned:
            return
        habits, lessons = await self._storage.read(
            lambda db: (recall.learned(db, recall.HABITS), recall.all_of(db, recall.LESSONS))
        )
        if self._has_learned:
            return
        self._has_learned = True
        if habits is not None:
            self._knowledge.habits = self._checked("habits", lambda: stored.load(Habits, habits)) or Habits()
        for key, text in lessons.items():
            self._knowledge.lessons[key] = self._checked("lessons", partial(stored.load, Lessons, text)) or Lessons()

    async def session(self, identity: str) -> Held:
        """Raises CacheLaneError if the store cannot be read: that is not the same as nothing being stored."""
        if identity not in self.sessions:
            await self.recall_learning()
            text = await self._storage.read(lambda db: recall.session_state(db, identity))
            state = (
                None if text is None else self._checked("state of a session", lambda: stored.load(SessionState, text))
            )
            self.sessions.setdefault(identity, Held(identity, Session(identity, self._knowledge, state), 0))
        self.sessions.move_to_end(identity)
        self.sessions[identity].used_at = self._clock.now()
        return self.sessions[identity]

    def lane(self, held: Held, agent: str) -> Lane:
        key = held.identity, agent
        lane = self.lanes.get(key) or self.lanes.setdefault(key, Lane(held, agent, 0))
        self.lanes.move_to_end(key)
        lane.used_at = held.used_at
        return lane

    def lanes_of(self, session: str) -> list[Lane]:
        return [lane for (identity, _), lane in self.lanes.items() if identity == session]

    def _remembered(self, text: object) -> Remembered | None:
        return self._checked("state of a conversation", lambda: stored.load(Remembered, text))

    async def lineage(self, lane: Lane, prompt: Prompt) -> Lineage:
        root = prompt.root
        key = fingerprint(lane.held.identity, "" if lane.held.identity == NO_SESSION else lane.agent, str(root))
        if lane.lineage and lane.lineage.key == key:
            lane.lineage.conversation.model = self._knowledge.models[lane.lineage.conversation.model.name]
            return lane.lineage

        def find(db: Connection) -> list[tuple[int, object, list[recall.FrozenRow]]]:
            own = recall.state_of(db, key)
            found = [(key, own)] if own is not None else recall.relatives(db, root) if prompt.turn else []
            return [(number, text, recall.frozen_rows(db, number)) for number, text in found]

        lineage, ids = (
            Lineage(key, root, Conversation(self._knowledge.models[prompt.model])),
            {use.id for use in prompt.uses},
        )
        for number, text, rows in await self._storage.read(find):  # its own, or for a fork its parent's
            state = self._remembered(text)
            if number == key or (state and prompt.extends(*state.sent)) or any(row[1] in ids for row in rows):
                frozen = self._checked("decisions", lambda rows=rows: stored.frozen_from(rows)) or NOTHING_FROZEN  # type: ignore[misc]
                lineage.conversation.frozen, lineage.stored = frozen, frozen if number == key else NOTHING_FROZEN
                if state:
                    state.restore(lineage.conversation)
                break
        return lineage

    async def freeze(self, lineage: Lineage, frozen: Frozen, now: float) -> bool:
        """Whether these decisions are stored, so that a request may depend on them."""
        if frozen is lineage.stored:
            return True
        if not await self._storage.now(
            self._change(lineage, lineage.stored, frozen, now), undo=self._change(lineage, frozen, lineage.stored, now)
        ):
            return False
        lineage.stored = frozen
        return True

    @staticmethod
    def _change(lineage: Lineage, before: Frozen, after: Frozen, now: float) -> Change:
        state = stored.dump(Remembered.of(lineage.conversation))

        def write(db: Connection) -> None:
            if before is not after:
                old, new = before.rows(), after.rows()
                added: list[Decision] = [decision for key, decision in new.items() if old.get(key) != decision]
                rows = [(d.kind, d.use, d.source, (d.stages, d.references)) for d in added]
                recall.change_frozen(db, lineage.key, old.keys() - new.keys(), rows)
            recall.save_state(db, lineage.key, lineage.root, state, now)

        return write

    def save(self, held: Held, lineage: Lineage | None = None) -> None:
        now, knowledge = self._clock.now(), self._knowledge
        learned = {recall.LESSONS + key: stored.dump(lessons) for key, lessons in knowledge.lessons.items()}
        learned[recall.HABITS] = stored.dump(knowledge.habits)
        news = {key: text for key, text in learned.items() if self._saved.get(key) != text}
        state = stored.dump(held.session.state) if held.identity != NO_SESSION else ""
        self._saved, conversation = learned, None
        if lineage:  # its decisions differ from the stored ones only after the original was sent in the plan's place
            conversation, lineage.stored = (
                self._change(lineage, lineage.stored, lineage.conversation.frozen, now),
                lineage.conversation.frozen,
            )

        def write(db: Connection) -> None:
            for key, text in news.items():
                recall.learn(db, key, text)
            if state:
                recall.save_session(db, held.identity, state, now)
            if conversation:
                conversation(db)

        self._storage.later(write)

    def reschedule(self, held: Held, lane: Lane | None = None) -> None:
        held.due = held.session.due
        for other in [lane] if lane else self.lanes_of(held.identity):
            if other.login and not held.session.may_still_ping(other.agent):
                other.login = None

    def end(self, identity: str) -> None:
        for lane in self.lanes_of(identity):
            self._drop(lane)
        if held := self.sessions.pop(identity, None):
            held.session.handle(events.Ended(self._clock.now()))
            self.save(held)

    def _drop(self, lane: Lane) -> None:
        del self.lanes[lane.held.identity, lane.agent]
        lane.held.session.handle(events.Forgotten(self._clock.now(), lane.agent))
        lane.login = None
        self.reschedule(lane.held, lane)

    def evict(self) -> None:
        """Drops what is past its deadline, then the least recently used beyond the limits. Pings come last."""
        now = self._clock.now()
        while self.sessions and (
            now - (oldest := next(iter(self.sessions.values()))).used_at > HORIZON or len(self.sessions) > MOST_SESSIONS
        ):
            self.end(oldest.identity)
        while self.lanes and now - (lane := next(iter(self.lanes.values()))).used_at > HORIZON:
            self._drop(lane)
        excess = sum(lane.body_bytes for lane in self.lanes.values()) - MOST_BODY_BYTES
        if excess > 0 or len(self.lanes) > MOST_LANES:
            for lane in sorted(list(self.lanes.values())[:-1], key=lambda lane: bool(lane.login)):
                if (excess > 0 or len(self.lanes) > MOST_LANES) and not lane.in_flight:
                    excess -= lane.body_bytes
                    self._drop(lane)
