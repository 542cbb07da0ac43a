"""A thread's history as Claude Code hands it to the plugin: a row for each prompt, part of a reply, and tool result."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from cachelane.core.prompt import Block, History, Prompt

LISTING_ID = "toolu_cachelane_"  # begins the id of the call that stands in for the pruned ones
MOST_ROWS = 4096  # the client hands over no more, so a history of this length may be incomplete


@dataclass(slots=True)
class HistoryRow:
    """What the client attached to a row stays only as long as the row does."""

    handle: str
    block: Block
    attached: tuple[str, ...] = ()  # rules, a skill's body, a prompt typed meanwhile, a Stop hook's instruction
    brings: int = 0  # tokens of the files, images and listings that came with a prompt
    is_opaque: bool = False  # it holds more than the plugin can tell apart, so it is never taken away


def prompt_of(rows: Iterable[HistoryRow]) -> Prompt:
    """Each block has its row's index."""
    history = History()
    for number, (_, message) in enumerate(groupby(rows, key=lambda row: row.block.role)):
        history.add_message(number, [row.block for row in message])
    return Prompt("", settings=0, head=[], history=history, markers={})
