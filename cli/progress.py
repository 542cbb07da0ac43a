"""A progress bar, which appears only on a terminal, and only once the work has taken a while."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_WIDTH = 30


@contextmanager
def bar(title: str, total: float) -> Iterator[Callable[[int], None]]:
    """Drawn without a thread, since the work may fork."""
    due = time.monotonic() + QUIET_SECONDS
    done = 0
    drawn = ""
    is_shown = sys.stderr.isatty()

    def advance(size: int) -> None:
        nonlocal done, due, drawn
        done += size
        if is_shown and time.monotonic() > due:
            share = min(1, done / (total or 1))
            due = time.monotonic() + _REDRAW_SECONDS
            drawn = f"{title} [{'#' * round(share * _WIDTH):{_WIDTH}}] {share:4.0%}"
            print(f"\r{drawn}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if drawn:
            print(f"\r{' ' * len(drawn)}\r", end="", file=sys.stderr, flush=True)
