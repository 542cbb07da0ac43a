"""What a thread's pause can be, and the one table by which it changes.

A pause begins with each request, since the cache's clock does. An order that is out holds it until the order reports
back, so nothing is ordered twice.
"""

from __future__ import annotations

from enum import Enum, auto


class Pause(Enum):
    CLOSED = "closed"  # nothing more is done until the next request
    OPEN = "open"  # it will be looked at before the cache expires
    PINGING = "pinging"
    SUMMARISING = "summarising"


class Cue(Enum):
    REQUEST_BEGAN = auto()
    PING_ORDERED = auto()
    SUMMARY_ORDERED = auto()
    PING_RENEWED = auto()
    PING_WAS_IN_VAIN = auto()  # skipped, failed or missed
    SUMMARY_ENDED = auto()  # done, skipped or failed
    LET_GO = auto()


# A cue that is not listed changes nothing. So an order that reports late cannot close the next request's pause.
TRANSITIONS = {
    Pause.CLOSED: {
        Cue.REQUEST_BEGAN: Pause.OPEN,
    },
    Pause.OPEN: {
        Cue.PING_ORDERED: Pause.PINGING,
        Cue.SUMMARY_ORDERED: Pause.SUMMARISING,
        Cue.LET_GO: Pause.CLOSED,
    },
    Pause.PINGING: {
        Cue.REQUEST_BEGAN: Pause.OPEN,
        Cue.PING_RENEWED: Pause.OPEN,
        Cue.PING_WAS_IN_VAIN: Pause.CLOSED,
        Cue.LET_GO: Pause.CLOSED,
    },
    Pause.SUMMARISING: {
        Cue.REQUEST_BEGAN: Pause.OPEN,
        Cue.SUMMARY_ENDED: Pause.CLOSED,
    },
}


def after(pause: Pause, cue: Cue) -> Pause:
    return TRANSITIONS[pause].get(cue, pause)
