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
MOST_SESSIONS = 1000
MOST_LANES = 256
MOST_BODY_BYTES = 32 << 20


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
class OpenSession:
    identity: str
    planner: Session
    used_at: float
    due: float = math.inf  # when its next ping must be decided


@dataclass(slots=True)
class Lane:
    """One thread's way through the proxy."""

    session: OpenSession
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
        return sum({id(request): len(request.body) for request in (self.request, self.parsed) if request}.values())


def _row_of(decision: Decision) -> recall.FrozenRow:
    return decision.kind, decision.use, decision.source, (decision.stages, decision.references)


class Memory:
    def __init__(self, storage: Storage, knowledge: Knowledge, clock: Clock) -> None:
        self._storage = storage
        self._knowledge = knowledge
        self._clock = clock
        self.sessions: OrderedDict[str, OpenSession] = OrderedDict()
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

    async def session(self, identity: str) -> OpenSession:
        """Raises CacheLaneError if the store cannot be read: that is not the same as nothing being stored."""
        if identity not in self.sessions:
            await self.recall_learning()
            text = await self._storage.read(lambda db: recall.session_state(db, identity))
            state = None
            if text is not None:
                state = self._checked("state of a session", partial(stored.load, SessionState, text))
            opened = OpenSession(identity, Session(identity, self._knowledge, state), used_at=0)
            self.sessions.setdefault(identity, opened)  # another request may have opened it meanwhile
        self.sessions.move_to_end(identity)
        self.sessions[identity].used_at = self._clock.now()
        return self.sessions[identity]

    def lane(self, session: OpenSession, agent: str) -> Lane:
        key = session.identity, agent
        lane = self.lanes.get(key) or self.lanes.setdefault(key, Lane(session, agent, 0))
        self.lanes.move_to_end(key)
        lane.used_at = session.used_at
        return lane

    def lanes_of(self, identity: str) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane.session.identity == identity]

    def _remembered(self, text: object) -> Remembered | None:
        return self._checked("state of a conversation", lambda: stored.load(Remembered, text))

    async def lineage(self, lane: Lane, prompt: Prompt) -> Lineage:
        root = prompt.root
        agent = "" if lane.session.identity == NO_SESSION else lane.agent
        key = fingerprint(lane.session.identity, agent, str(root))
        if lane.lineage and lane.lineage.key == key:
            conversation = lane.lineage.conversation
            conversation.model = self._knowledge.models[conversation.model.name]  # the table may have been edited
            return lane.lineage
        lineage = Lineage(key, root, Conversation(self._knowledge.models[prompt.model]))
        await self._restore(lineage, prompt)
        return lineage

    async def _restore(self, lineage: Lineage, prompt: Prompt) -> None:
        """From its own stored state, or for a fork from its parent's."""

        def find(db: Connection) -> list[tuple[int, object, list[recall.FrozenRow]]]:
            own = recall.state_of(db, lineage.key)
            if own is not None:
                found = [(lineage.key, own)]
            else:
                found = recall.relatives(db, lineage.root) if prompt.turn else []
            return [(key, text, recall.frozen_rows(db, key)) for key, text in found]

        use_ids = {use.id for use in prompt.uses}
        for key, text, rows in await self._storage.read(find):
            state = self._remembered(text)
            is_own = key == lineage.key
            is_parent = (state and prompt.extends(*state.sent)) or any(use in use_ids for _, use, _, _ in rows)
            if not is_own and not is_parent:
                continue
            frozen = self._checked("decisions", partial(stored.frozen_from, rows)) or NOTHING_FROZEN
            lineage.conversation.frozen = frozen
            if is_own:
                lineage.stored = frozen
            if state:
                state.restore(lineage.conversation)
            return

    async def freeze(self, lineage: Lineage, frozen: Frozen, now: float) -> bool:
        """Whether these decisions are stored, so that a request may depend on them."""
        if frozen is lineage.stored:
            return True
        change = self._change(lineage, before=lineage.stored, after=frozen, now=now)
        undo = self._change(lineage, before=frozen, after=lineage.stored, now=now)
        if not await self._storage.now(change, undo=undo):
            return False
        lineage.stored = frozen
        return True

    @staticmethod
    def _change(lineage: Lineage, *, before: Frozen, after: Frozen, now: float) -> Change:
        state = stored.dump(Remembered.of(lineage.conversation))

        def write(db: Connection) -> None:
            if before is not after:
                old = before.rows()
                new = after.rows()
                added = [decision for key, decision in new.items() if old.get(key) != decision]
                recall.change_frozen(db, lineage.key, gone=old.keys() - new.keys(), new=map(_row_of, added))
            recall.save_state(db, lineage.key, root=lineage.root, state=state, now=now)

        return write

    def _newly_learned(self) -> dict[str, str]:
        learned = {recall.LESSONS + key: stored.dump(lessons) for key, lessons in self._knowledge.lessons.items()}
        learned[recall.HABITS] = stored.dump(self._knowledge.habits)
        news = {key: text for key, text in learned.items() if self._saved.get(key) != text}
        self._saved = learned
        return news

    def save(self, session: OpenSession, lineage: Lineage | None = None) -> None:
        now = self._clock.now()
        news = self._newly_learned()
        state = stored.dump(session.planner.state) if session.identity != NO_SESSION else ""
        save_conversation = None
        if lineage:  # its decisions differ from the stored ones only after the original was sent in the plan's place
            save_conversation = self._change(lineage, before=lineage.stored, after=lineage.conversation.frozen, now=now)
            lineage.stored = lineage.conversation.frozen

        def write(db: Connection) -> None:
            for key, text in news.items():
                recall.learn(db, key, text)
            if state:
                recall.save_session(db, session.identity, state, now)
            if save_conversation:
                save_conversation(db)

        self._storage.later(write)

    def reschedule(self, session: OpenSession, lane: Lane | None = None) -> None:
        session.due = session.planner.due
        for other in [lane] if lane else self.lanes_of(session.identity):
            if other.login and not session.planner.may_still_ping(other.agent):
                other.login = None

    def end(self, identity: str) -> None:
        for lane in self.lanes_of(identity):
            self._drop(lane)
        if session := self.sessions.pop(identity, None):
            session.planner.handle(events.Ended(self._clock.now()))
            self.save(session)

    def _drop(self, lane: Lane) -> None:
        del self.lanes[lane.session.identity, lane.agent]
        lane.session.planner.handle(events.Forgotten(self._clock.now(), lane.agent))
        lane.login = None
        self.reschedule(lane.session, lane)

    def evict(self) -> None:
        """Drops what is past its deadline, then the least recently used beyond the limits. Pings come last."""
        now = self._clock.now()
        while self.sessions:
            oldest = next(iter(self.sessions.values()))
            if now - oldest.used_at <= HORIZON and len(self.sessions) <= MOST_SESSIONS:
                break
            self.end(oldest.identity)
        while self.lanes:
            oldest_lane = next(iter(self.lanes.values()))
            if now - oldest_lane.used_at <= HORIZON:
                break
            self._drop(oldest_lane)
        self._drop_lanes_over_the_limits()

    def _drop_lanes_over_the_limits(self) -> None:
        body_bytes = sum(lane.body_bytes for lane in self.lanes.values())

        def is_over() -> bool:
            return body_bytes > MOST_BODY_BYTES or len(self.lanes) > MOST_LANES

        if not is_over():
            return
        all_but_the_newest = list(self.lanes.values())[:-1]
        for lane in sorted(all_but_the_newest, key=lambda lane: bool(lane.login)):
            if is_over() and not lane.in_flight:
                body_bytes -= lane.body_bytes
                self._drop(lane)
