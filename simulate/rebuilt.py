"""Rebuilds the prompts of a recorded thread. A transcript leaves out the tools, system prompt and reminders, so those
stand as opaque blocks that bring each request up to its recorded size."""

from __future__ import annotations

from cachelane.core import EXPAND_TOOL
from cachelane.core import prompt as prompts
from cachelane.core.models import Model
from cachelane.core.prompt import CHARS_PER_TOKEN, Block, History, Prompt
from cachelane.formats.transcript import Step, read_blocks

LARGEST_HEAD, OWN_TOOL_TOKENS, SMALLEST_PADDING = 20_000, 150, 200
REWOUND = 0.9  # a prompt this much smaller than the last, without a compaction, was rewound


class Rebuilder:
    def __init__(self) -> None:
        self._history = History()
        self._head: list[Block] = []
        self._serial, self._recorded = 0, 0.0
        self.reply: list[Block] = []  # to the last prompt
        self.scale = 1.0  # recorded tokens per estimated token

    def _opaque(self, role: str, tokens: float, tool: str = "") -> Block:
        self._serial += 1
        return Block("tool" if role == "tools" else "text", role, " ", int(tokens), self._serial, tool=tool)

    def _rewind(self, tokens: float) -> None:
        blocks, count = self._history.blocks, len(self._history.blocks)
        while count and (blocks[count - 1].upto > tokens or blocks[count - 1].role != "assistant"):
            count -= 1
        self._history = self._history.first(count)

    def prompt(self, step: Step, recorded_model: Model, prompt_tokens: int, model: str, ttl: int) -> Prompt:
        self.scale = CHARS_PER_TOKEN / recorded_model.chars_per_token
        recorded, added = prompt_tokens / self.scale, [block for block, _ in read_blocks("user", step.added)]
        unexplained = recorded - sum([block.tokens for block in added])
        if not self._head:
            prompts.append(self._head, self._opaque("tools", OWN_TOOL_TOKENS, EXPAND_TOOL))
            prompts.append(self._head, self._opaque("system", max(0, min(unexplained, LARGEST_HEAD))))
        unexplained -= self._head[-1].tokens
        self._history = History() if step.compacted else History(self._history.blocks[:], self._history.uses[:])
        if not step.compacted:
            self._history.add_message(self._serial, self.reply)
        blocks = self._history.blocks
        # Estimates that run far over the record, as when the client clears old results itself, are cut back too.
        if blocks and (recorded < REWOUND * self._recorded or blocks[-1].upto > 2 * recorded):
            self._rewind(unexplained)
            blocks = self._history.blocks
        unexplained -= blocks[-1].upto if blocks else 0
        if unexplained > SMALLEST_PADDING or not added:
            added.append(self._opaque("user", max(1, unexplained)))
        self._history.add_message(self._serial, added)
        self._recorded, self.reply = recorded, [block for block, _ in read_blocks("assistant", step.reply)]
        return Prompt(model, 0, self._head, self._history, {-1: ttl, len(blocks) - 1: ttl})
