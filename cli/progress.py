"""A progress bar, which appears only on a terminal, and only once the work has taken a while."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS, _REDRAW_SECONDS, _WIDTH = 0.5, 0.1, 30


@contextmanager
def bar(title: str, total: float) -> Iterator[Callable[[int], None]]:
    """Drawn without a thread, since the work may fork."""
    due, done, drawn, is_shown = time.monotonic() + QUIET_SECONDS, 0, "", sys.stderr.isatty()

    def advance(size: int) -> None:
        nonlocal done, due, drawn
        done += size
        if is_shown and time.monotonic() > due:
            share, due = min(1, done / (total or 1)), time.monotonic() + _REDRAW_SECONDS
            drawn = f"{title} [{'#' * round(share * _WIDTH):{_WIDTH}}] {share:4.0%}"
            print(f"\r{drawn}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if drawn:
            print(f"\r{' ' * len(drawn)}\r", end="", file=sys.stderr, flush=True)
