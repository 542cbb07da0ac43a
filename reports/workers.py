"""Shares independent jobs among the machine's cores."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from cachelane.core import CacheLaneError

J = TypeVar("J")
R = TypeVar("R")
MOST_WORKERS, _BATCH = 8, 16


def _help(work: Callable[[J], R], jobs: Sequence[J], pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        for start in range(0, len(jobs), _BATCH):
            pipe.send([work(job) for job in jobs[start : start + _BATCH]])
    except Exception as error:  # noqa: BLE001 - it is raised again in the parent
        pipe.send(error)


def each(work: Callable[[J], R], jobs: Sequence[J], *, share: bool) -> Iterator[tuple[J, R]]:
    """In any order. Give the largest first. This process takes a share too, since a Pool starts too slowly."""
    count = min(MOST_WORKERS, os.cpu_count() or 1, len(jobs)) if share and jobs else 1
    shares: list[list[J]] = [[] for _ in range(count)]
    for number, job in enumerate(jobs):  # dealt there and back, so that the shares weigh about the same
        turn, seat = divmod(number, count)
        shares[-1 - seat if turn % 2 else seat].append(job)
    own, awaited, helpers = shares.pop(), dict[Any, list[J]](), []
    if shares:
        from multiprocessing import Pipe, Process, connection

    def collect(timeout: float | None) -> Iterator[tuple[J, R]]:
        pipe: Any
        for pipe in connection.wait(list(awaited), timeout) if awaited else ():
            try:
                results = pipe.recv()
            except EOFError:
                raise CacheLaneError("a worker process was ended, perhaps for want of memory") from None
            if isinstance(results, Exception):
                raise results
            yield from zip(awaited[pipe], results, strict=False)
            if rest := awaited.pop(pipe)[len(results) :]:
                awaited[pipe] = rest

    try:
        for theirs in shares:
            receiving, sending = Pipe(duplex=False)
            helpers.append(Process(target=_help, args=(work, theirs, sending), daemon=True))
            helpers[-1].start()
            sending.close()
            awaited[receiving] = theirs
        for job in own:
            yield job, work(job)
            yield from collect(0)
        while awaited:
            yield from collect(None)
    finally:
        for helper in helpers:
            helper.terminate()
