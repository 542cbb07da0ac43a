"""Runs long work in a thread that takes turns with the event loop.

A thread alone is not enough. The loop gives up the interpreter at each system call and must then win it back, so
beside a busy thread it falls ever further behind its streams.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_TURN_SECONDS = 0.002
_LOOP_PASSES = 3  # enough for a chunk to be read and passed on
_LONGEST_WAIT_SECONDS = 0.05


class _Turns:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop_has_run = threading.Event()
        self._began_at = time.perf_counter()

    def give_way(self) -> None:
        if time.perf_counter() - self._began_at < _TURN_SECONDS:
            return
        self._loop_has_run.clear()
        self._loop.call_soon_threadsafe(self._count_down, _LOOP_PASSES)
        self._loop_has_run.wait(_LONGEST_WAIT_SECONDS)
        self._began_at = time.perf_counter()

    def _count_down(self, passes: int) -> None:
        if passes:
            self._loop.call_soon(self._count_down, passes - 1)
        else:
            self._loop_has_run.set()


async def run(work: Callable[..., T]) -> T:
    """`work` is given `give_way`, which it must call often."""
    return await asyncio.to_thread(work, give_way=_Turns().give_way)
