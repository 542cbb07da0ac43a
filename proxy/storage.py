"""The daemon's way to the database: every call runs off the event loop, and no write can fail a request."""

from __future__ import annotations

import asyncio
import sqlite3
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cachelane.core import CacheLaneError
from cachelane.proxy.logs import log
from cachelane.store import database

T = TypeVar("T")
Change = Callable[[sqlite3.Connection], object]

MOST_PENDING = 2000  # changes kept in memory while the database cannot be written
DURABLE_SECONDS = 0.5


class Storage:
    def __init__(self) -> None:
        self._writer = database.Writer()
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Change] = deque(maxlen=MOST_PENDING)
        self._failed: list[Change] = []
        self.problem = ""  # why the last write failed
        self.enabled = True

    def _flush(self) -> bool:
        batch = self._failed + [self._pending.popleft() for _ in range(len(self._pending))]
        self._failed = []
        try:
            if batch:
                self._writer.write(lambda db: [change(db) for change in batch])
                self.problem = ""
        except (sqlite3.Error, OSError, CacheLaneError) as error:
            if str(error) != self.problem:
                log.error("cannot write the database: %s", error)
            self.problem = str(error)
            if not isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError):  # those would fail for ever
                self._failed = batch[-MOST_PENDING:]
        return not self.problem

    def later(self, change: Change) -> None:
        """Changes are applied in order. While the database fails, they wait for `retry`."""
        if self.enabled:
            self._pending.append(change)
            if not self.problem:
                self._thread.submit(self._flush)

    async def retry(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._flush))

    async def now(self, change: Change, undo: Change | None = None) -> bool:
        """Whether `change` was stored in time. If not, `undo` follows it, should it land later."""
        if not self.enabled or self.problem:
            return False
        self._pending.append(change)
        flush = asyncio.wrap_future(self._thread.submit(self._flush))
        stored = False
        try:
            await asyncio.wait([flush], timeout=DURABLE_SECONDS)
            stored = flush.done() and flush.result()
        finally:
            if undo and not stored:
                self.later(undo)
        return stored

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """On a connection of its own, since a reader need not wait behind a blocked writer. Raises CacheLaneError."""
        try:
            return await asyncio.to_thread(database.read, query)
        except CacheLaneError as error:
            log.error("%s", error)
            raise

    async def close(self) -> None:
        self.enabled = False
        await self.retry()
        self._failed = []
        await asyncio.wrap_future(self._thread.submit(self._writer.close))
