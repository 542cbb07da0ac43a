"""Follows the model's own task list. A session seldom ends while tasks are open, so they promise more requests."""

from __future__ import annotations

import re

from cachelane.core.prompt import Block

REQUESTS_PER_TASK = 5
ABANDONED_AFTER = 40  # turns without a change to the list
_OPEN_TODO = re.compile(r"'status': '(?:pending|in_progress)'")
_CLOSED_TASK = re.compile(r"^status:\n(?:completed|deleted)$", re.MULTILINE)


class Tasks:
    def __init__(self) -> None:
        self._open = self._changed_in = 0

    def note(self, call: Block) -> None:
        if call.tool == "TodoWrite":
            self._open = len(_OPEN_TODO.findall(call.text))
        elif call.tool == "TaskCreate":
            self._open = 1 + self._open * (call.turn - self._changed_in <= ABANDONED_AFTER)
        elif call.tool == "TaskUpdate":
            self._open = max(0, self._open - bool(_CLOSED_TASK.search(call.text)))
        else:
            return
        self._changed_in = call.turn

    def promised_requests(self, turn: int) -> int:
        return self._open * REQUESTS_PER_TASK if turn - self._changed_in <= ABANDONED_AFTER else 0
