"""Shares independent jobs among the machine's cores."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

J = TypeVar("J")
R = TypeVar("R")
MOST_WORKERS = 8
_given: list[Any] = []


def _start(*given: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _given[:] = given


def _run(number: int) -> tuple[int, Any]:
    work, jobs = _given
    return number, work(jobs[number])


def each(work: Callable[[J], R], jobs: Sequence[J], *, share: bool) -> Iterator[tuple[J, R]]:
    """In any order. Where processes fork, the jobs are not even copied."""
    count = min(MOST_WORKERS, os.cpu_count() or 1, len(jobs))
    if count < 2 or not share:
        yield from ((job, work(job)) for job in jobs)
        return
    import multiprocessing

    with multiprocessing.Pool(count, _start, (work, jobs)) as pool:
        for number, result in pool.imap_unordered(_run, range(len(jobs)), max(1, len(jobs) // (count * 32))):
            yield jobs[number], result
