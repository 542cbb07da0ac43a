"""What the model is told in place of the calls that were pruned from its history.

It is the result of a call to `cachelane_expand` with no argument. That is what the real tool answers too, so a model
that imitates it does no harm, and nothing in it speaks with the authority of a prompt or a reply.
"""

from __future__ import annotations

from collections.abc import Iterable

from cachelane.core.prompt import Block
from cachelane.planner import tuning
from cachelane.planner.forecast.references import names_in

SHORT_ID = 6  # characters; models miscopy long ids
_HEADING = (
    "These tool calls were made in this conversation, and are set aside with their results to save tokens. Their "
    "effects stand. For one of them, pass its id as block_id; for anything else, pass `search`. Read a file again "
    "before you edit it."
)
_CALLS = "\n\nCalls, newest last:\n"
_NAMES = "\n\nNames that you have used:\n"


def _line(call: Block) -> str:
    subject = call.path or " ".join(call.command.split())[: tuning.LISTED_COMMAND]
    return " ".join(f"{call.ref[-SHORT_ID:]} {call.tool} {subject}".split())


def _newest(items: Iterable[str], characters: int) -> list[str]:
    """The last of them that fit, each once."""
    kept = []
    for item in dict.fromkeys(reversed(list(items))):
        characters -= len(item) + 1
        if characters < 0:
            break
        kept.append(item)
    return kept[::-1]


def write(gone: list[Block], earlier: list[str]) -> str:
    """`gone` are the calls and remarks that go now, and `earlier` the listings that this one replaces."""
    lines: list[str] = []
    names: list[str] = []
    for listing in earlier:
        calls, _, used = listing.partition(_CALLS)[2].partition(_NAMES)
        lines += calls.splitlines()
        names += used.split()
    lines += [_line(block) for block in gone if block.kind == "tool_use"]
    names += [name.decode() for block in gone for name in sorted(names_in(block))]
    calls = "\n".join(_newest(lines, tuning.LISTED_CALLS))
    return _HEADING + _CALLS + calls + _NAMES + " ".join(_newest(names, tuning.LISTED_NAMES))
