"""Shares independent jobs among the machine's cores."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from cachelane.core import CacheLaneError

Job = TypeVar("Job")
Result = TypeVar("Result")
MOST_WORKERS = 8
_AHEAD = 5  # jobs for each worker, so that none waits, and results do not pile up in memory


def _end_with_the_parent() -> None:
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _begin() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.nice(5)  # the parent, which every result must pass through, comes first
    gc.set_threshold(50_000)  # the work makes many objects, and few cycles
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def each(work: Callable[[Job], Result], jobs: Sequence[Job], *, share: bool) -> Iterator[Result]:
    """In the order of the jobs."""
    count = min(MOST_WORKERS, os.cpu_count() or 1, len(jobs))
    if not share or count < 2:
        yield from map(work, jobs)
        return
    from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, initializer=_begin)
    begun: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            begun.append(pool.submit(work, job))
            if len(begun) > _AHEAD * count:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    except BrokenExecutor:
        raise CacheLaneError("a worker process was ended, perhaps for want of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)
