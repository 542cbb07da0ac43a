"""Has Claude Code summarise a large conversation: at a pause while its cache is warm, or by a smaller window.

A summary costs one read and its own output. The next request then writes a small context in place of a large one, and
every later request reads less.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from cachelane.core.bill import Bill
from cachelane.core.models import COMPACTION_BUFFER
from cachelane.planner import tuning
from cachelane.planner.choose import Option
from cachelane.planner.forecast.outlook import Outlook
from cachelane.planner.moves.situation import COMPACT, Expiry


def _restart(outlook: Outlook, read: int) -> Bill:
    terms = outlook.terms
    size = outlook.after_compaction
    return terms.request(size, read=read) + terms.rereads(size)


def _afterwards(outlook: Outlook) -> Bill:
    requests = outlook.until_compaction
    return outlook.carrying(outlook.after_compaction, requests) - outlook.carrying(outlook.size, requests)


def at_pause(expiry: Expiry) -> Iterator[Option[str]]:
    outlook = expiry.outlook
    if outlook.size >= tuning.SMALLEST_COMPACTION:
        on_return = _restart(outlook, read=0) + outlook.nuisance(tuning.REREADS) + _afterwards(outlook)
        summary = outlook.terms.summary(outlook.size, read=outlook.size)
        yield Option(COMPACT, now=summary, later=on_return * (1 - expiry.away(math.inf)))


def expected_saving(outlook: Outlook, *, cold: bool) -> Bill:
    """Against going on with the whole conversation, should the user do so."""
    terms = outlook.terms
    size = outlook.size
    return (
        terms.request(size, read=0 if cold else size)
        - terms.summary(size, read=size)
        - _restart(outlook, read=0)
        - _afterwards(outlook)
    )


def by_window(outlook: Outlook, *, mid_turn: bool) -> Iterator[Option[int]]:
    """A window that the conversation has just filled, so that the client compacts before its next request."""
    terms = outlook.terms
    size = outlook.size
    window = (size + COMPACTION_BUFFER - 1) // 1000 * 1000
    if size >= tuning.SMALLEST_COMPACTION and size < outlook.compacts_at:
        now = terms.summary(size, read=size) + _restart(outlook, read=tuning.HEAD) - terms.request(size, read=size)
        rereads = tuning.REREADS * (tuning.MID_TURN_FACTOR if mid_turn else 1)
        yield Option(window, now=now, later=outlook.nuisance(rereads) + _afterwards(outlook))
