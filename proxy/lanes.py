"""The threads that the daemon holds in memory, and their conversations' way to and from the store."""

from __future__ import annotations

import asyncio
import math
from collections import OrderedDict
from dataclasses import asdict, dataclass, field
from sqlite3 import Connection
from typing import Any, NamedTuple

from cachelane.core.models import ModelTable
from cachelane.core.prompt import Prompt, fingerprint
from cachelane.core.reply import Reply
from cachelane.formats.request import Request
from cachelane.planner import outcome
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.forecast.habits import HORIZON, Habits
from cachelane.planner.frozen import NOTHING_FROZEN, Decision, Frozen
from cachelane.planner.state import Account, Conversation, Thread
from cachelane.proxy.server import Headers
from cachelane.proxy.storage import Change, Storage
from cachelane.store import recall

MOST_LANES, MOST_BODY_BYTES = 256, 32 << 20
LaneKey = tuple[str, str, int]  # session, agent and root


class Login(NamedTuple):
    """What a ping needs besides the body. It holds the key, so it is dropped as soon as no ping is due."""

    upstream: str
    target: bytes
    headers: Headers


@dataclass(slots=True)
class Lineage:
    """A conversation, with the keys that it is stored under."""

    key: int
    root: int
    lessons_key: str
    conversation: Conversation
    stored: Frozen = NOTHING_FROZEN


@dataclass(slots=True)
class Lane:
    thread: Thread
    used_at: float
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    lineage: Lineage | None = None
    request: Request | None = None  # the last one that the API accepted
    parsed: Request | None = None  # the last one read, which speeds up reading the next
    reply: Reply | None = None
    login: Login | None = None
    ping_due: float = math.inf
    unanswered: int = 0

    @property
    def body_bytes(self) -> int:
        return sum({id(held): len(held.body) for held in (self.request, self.parsed) if held}.values())


def root_of(prompt: Prompt) -> int:
    """Names a conversation by its model and first message."""
    first = next((block for block in prompt.blocks[:64] if block.message), None)
    last = prompt.blocks[min(63, prompt.last)] if first is None else prompt.blocks[prompt.blocks.index(first) - 1]
    return fingerprint(prompt.model, str(last.chain))


def _stored(db: Connection, key: int, root: int, prompt: Prompt) -> tuple[Any, Frozen, bool]:
    """A conversation's state and decisions, or for a fork its parent's, and whether they are its own."""
    state = recall.state_of(db, key)
    if own := state is not None:
        return state, Frozen.of([Decision(*row) for row in recall.frozen_rows(db, key)]), own
    ids = {use.id for use in prompt.uses}
    for relative, state in recall.relatives(db, root) if prompt.turn else ():
        rows = recall.frozen_rows(db, relative)
        if prompt.extends(*state["sent"]) or any(row[1] in ids for row in rows):
            return state, Frozen.of([Decision(*row) for row in rows]), own
    return None, NOTHING_FROZEN, own


class Lanes:
    def __init__(self, storage: Storage, habits: Habits, lessons: dict[str, Lessons]) -> None:
        self._storage, self._habits, self.lessons = storage, habits, lessons
        self.held: OrderedDict[LaneKey, Lane] = OrderedDict()
        self._accounts: dict[str, Account] = {}

    def lane(self, session: str, agent: str, now: float, root: int = 0) -> Lane:
        """`root` tells apart the conversations of a client that sends no session id."""
        key = session, agent, root
        lane = self.held.get(key) or self.held.setdefault(key, Lane(Thread(session, agent), now))
        self.held.move_to_end(key)
        lane.used_at = now
        return lane

    def of_session(self, session: str) -> list[Lane]:
        return [lane for lane in self.held.values() if lane.thread.session == session]

    async def lineage(self, lane: Lane, prompt: Prompt, lessons_key: str, models: ModelTable) -> Lineage:
        thread, root = lane.thread, root_of(prompt)
        key = fingerprint(thread.session, thread.agent, str(root))
        lineage = lane.lineage
        if not lineage or lineage.key != key:
            found = await self._storage.read(
                lambda db: (_stored(db, key, root, prompt), recall.session_costs(db, thread.session))
            )
            (state, frozen, own), costs = found or ((None, NOTHING_FROZEN, False), [])
            if thread.session not in self._accounts:
                self._accounts[thread.session] = Account()
                for model, paid, baseline in costs:
                    self._accounts[thread.session].add(models[model], paid, baseline)
            conversation = Conversation(models[prompt.model], self._accounts[thread.session], Lessons(), frozen)
            if state:
                conversation.restore(state)
            lineage = Lineage(key, root, lessons_key, conversation, frozen if own else NOTHING_FROZEN)
        lineage.lessons_key, lineage.conversation.model = lessons_key, models[prompt.model]
        lineage.conversation.lessons = self.lessons.setdefault(lessons_key, Lessons())
        return lineage

    async def freeze(self, lineage: Lineage, frozen: Frozen, now: float) -> bool:
        """Whether these decisions are stored, so that a request may depend on them."""
        if frozen is lineage.stored:
            return True
        before, after, state = lineage.stored.rows(), frozen.rows(), lineage.conversation.state()

        def change(old: dict[tuple[str, str], Decision], new: dict[tuple[str, str], Decision]) -> Change:
            def write(db: Connection) -> None:
                added = [d for key, d in new.items() if old.get(key) != d]
                rows = [(d.kind, d.use, d.source, d.stages, d.references) for d in added]
                recall.change_frozen(db, lineage.key, old.keys() - new.keys(), rows)
                recall.save_state(db, lineage.key, lineage.root, state, now)

            return write

        if not await self._storage.now(change(before, after), undo=change(after, before)):
            return False
        lineage.stored = frozen
        return True

    def save(self, lineage: Lineage, now: float, *, with_state: bool = True) -> None:
        state, habits = lineage.conversation.state(), self._habits.state()
        lessons = asdict(lineage.conversation.lessons)

        def write(db: Connection) -> None:
            if with_state:
                recall.save_state(db, lineage.key, lineage.root, state, now)
            recall.learn(db, recall.LESSONS + lineage.lessons_key, lessons)
            recall.learn(db, "habits", habits)

        self._storage.later(write)

    def end_session(self, session: str, now: float) -> None:
        self._drop([key for key in self.held if key[0] == session], now)

    def evict(self, now: float) -> None:
        """Drops the lanes past their deadline, then the least recently used beyond the limits. Pings come last."""
        self._drop([key for key, lane in self.held.items() if now - lane.used_at > HORIZON], now)
        excess, surplus = sum(lane.body_bytes for lane in self.held.values()) - MOST_BODY_BYTES, list[LaneKey]()
        if excess <= 0 and len(self.held) <= MOST_LANES:
            return
        for key, lane in sorted(list(self.held.items())[:-1], key=lambda item: item[1].ping_due < math.inf):
            if (excess > 0 or len(self.held) - len(surplus) > MOST_LANES) and not lane.unanswered:
                surplus.append(key)
                excess -= lane.body_bytes
        self._drop(surplus, now)

    def _drop(self, keys: list[LaneKey], now: float) -> None:
        for key in keys:
            lane = self.held.pop(key)
            outcome.ended(self._habits, lane.thread, now)
            lane.login, lane.thread.may_ping = None, False
        if keys:
            sessions = {key[0] for key in self.held}
            self._accounts = {session: account for session, account in self._accounts.items() if session in sessions}
