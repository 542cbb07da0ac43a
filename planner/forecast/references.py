"""Follows a conversation to learn when each tool result was last used.

A reply uses a result when it names its file, quotes one of its lines in an edit, or uses two of its names. Only the
newest result that holds the thing gets the credit: older copies add nothing to it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container

from cachelane.core import OWN_TOOL_PREFIXES
from cachelane.core.cache import NO_EDITS, Edits
from cachelane.core.prompt import CHARS_PER_TOKEN, WRITING_TOOLS, Block, GiveWay, Prompt, encode, go_on
from cachelane.planner import tuning
from cachelane.planner.shrinkers import removed_by_hook

REMINDER = re.compile(r"<system-reminder>(?!Warning: )(?:.*?</system-reminder>|.*)", re.DOTALL)
_LINE_NUMBER = " \t0123456789\u2192"  # and the indentation after it
_UNCHANGED = re.compile(r"unchanged since (?:your |the )?last read", re.IGNORECASE)
_NAME_BYTES = bytes(byte if (chr(byte).isalnum() and byte < 128) or byte == ord("_") else 32 for byte in range(256))
_NAME = re.compile(rb"_|[a-z][A-Z]")
_FILE_NAME = re.compile(r"(?<![\w-])[\w-]{1,80}\.\w{1,8}\b")


def words(text: str) -> list[bytes]:
    return [word for word in set(encode(text).translate(_NAME_BYTES).split()) if len(word) >= tuning.SHORTEST_NAME]


def names_in(block: Block) -> list[bytes]:
    """The words that read as identifiers, not prose."""
    if block.names is None:
        block.names = list(filter(_NAME.search, words(block.text)))
    return block.names


def quoted_lines(call: Block) -> list[str]:
    lines = [line for line in map(str.strip, call.quoted.split("\n")) if len(line) >= tuning.SHORTEST_TRACED_LINE]
    return lines[: tuning.LINES_TRACED]


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


class References:
    def __init__(self) -> None:
        self.tip = -1, 0
        self.used: dict[str, int] = {}  # tool-use id to the turn of its last use
        self.touched: dict[str, int] = {}  # path to the turn of the last call on it
        self.holders: dict[bytes, str] = {}  # word to the newest use that holds it
        self.copies: dict[str, list[Block]] = {}  # path to the blocks that hold its text, oldest first
        self.reminders: dict[str, str] = {}  # each reminder inside a result, to the newest use that holds it
        self.relied_on: tuple[int, set[str]] = 0, set()  # reads that the client said still hold, and in which turn
        self.to_plain = NO_EDITS  # turns this prompt into the one that plain Claude Code would have sent
        self.hook_tokens: Counter[int] = Counter()  # what the post-tool hook removed, by turn
        self.edited: set[str] = set()
        self.last_plan_turn = 0
        self._rereads = 0  # of pruned text, less those of text that was still in view
        self._by_file_name: dict[str, str] = {}
        self._calls: dict[str, Block] = {}
        self._plain_changes: list[tuple[int, int, int]] = []

    def unread_tokens(self, prompt: Prompt) -> int:
        read = self.tip[0] >= 0 and prompt.extends(*self.tip)
        return prompt.blocks[-1].upto - (prompt.blocks[self.tip[0]].upto if read else 0)

    def follow(self, prompt: Prompt, pruned: Container[str], give_way: GiveWay = go_on) -> References:
        """This index brought up to date, or a new one if the history was rewound or edited."""
        if not prompt.extends(*self.tip):
            return References().follow(prompt, pruned, give_way)
        known = len(self._plain_changes)
        for index in range(self.tip[0] + 1, len(prompt.blocks)):
            give_way()
            block = prompt.blocks[index]
            if block.kind == "tool_result":
                self._read_result(index, block, pruned)
            elif block.role == "assistant" and (block.text or block.ref):
                self._read_reply(index, block)
        if len(self._plain_changes) > known:
            self.to_plain = Edits(self._plain_changes)
        self.tip = prompt.tip
        return self

    def take_surplus_rereads(self) -> int:
        """The model also reads files again that it can still see, so only the excess is put down to pruning."""
        surplus = max(0, self._rereads)
        self._rereads -= surplus
        return surplus

    def unrepeated_shares(self) -> dict[str, float]:
        """For each copy of a file's text, the share of its lines that no later copy has."""
        shares = {}
        for copies in self.copies.values():
            later: set[str] = set()
            for copy in reversed(copies) if len(copies) > 1 else ():
                traced = [line for line in copy.text.split("\n") if len(line) >= tuning.SHORTEST_TRACED_LINE]
                lines = {line.lstrip(_LINE_NUMBER) for line in traced}
                shares[copy.ref] = len(lines - later) / len(lines) if lines else 0
                later |= lines
        return shares

    def holder_of(self, path: str, line: str) -> str:
        return next((copy.ref for copy in reversed(self.copies.get(path, ())) if line in copy.text), "")

    def _read_reply(self, index: int, block: Block) -> None:
        said = names_in(block)
        credited = [use for use, count in Counter(map(self.holders.get, said)).items() if use and count > 1]
        if block.quoted:
            credited += [self.holder_of(block.path, line) for line in quoted_lines(block)]
        if block.path:
            self.touched[block.path] = block.turn
            if not block.quoted and block.path in self.copies and block.tool not in ("Read", "Write"):
                credited.append(self.copies[block.path][-1].ref)
        elif self._by_file_name:
            credited += filter(None, map(self._by_file_name.get, _FILE_NAME.findall(block.text)))
        for use in credited:
            self.used[use] = block.turn
        if block.kind == "tool_use":
            self._calls[block.ref] = block
            if block.tool == "ExitPlanMode":
                self.last_plan_turn = block.turn
            elif block.tool in WRITING_TOOLS:
                self.edited.add(block.path)
                self._hold(block, block, said)
            elif block.tool.startswith(OWN_TOOL_PREFIXES):
                self._plain_changes.append((index, block.tokens, 0))

    def _hold(self, call: Block, block: Block, held: list[bytes]) -> None:
        self.holders.update(dict.fromkeys(held, block.ref))
        if call.path:
            self.copies.setdefault(call.path, []).append(block)
            self._by_file_name[_file_name(call.path)] = block.ref

    def _read_result(self, index: int, block: Block, pruned: Container[str]) -> None:
        call = self._calls.pop(block.ref, None)
        if not call:
            return
        if call.tool == "Read" and len(block.text) < tuning.LONGEST_UNCHANGED_NOTE and _UNCHANGED.search(block.text):
            self._rely_on_earlier_reads(call)
            return
        earlier = self.copies.get(call.path, ()) if call.tool == "Read" else ()
        if same := [copy.ref in pruned for copy in earlier if copy.text == block.text]:
            self._rereads += 1 if all(same) else -1
            if all(same):  # a refetch by other means, which plain Claude Code would not have needed
                self._plain_changes.append((index, block.tokens, 0))
        self._hold(call, block, words(block.text))
        if "<system-reminder>" in block.text:
            self.reminders.update(dict.fromkeys(REMINDER.findall(block.text), block.ref))
        if call.tool.startswith(OWN_TOOL_PREFIXES):
            self._plain_changes.append((index, block.tokens, 0))
        elif call.command and (tokens := removed_by_hook(block.text) // CHARS_PER_TOKEN):
            self._plain_changes.append((index, -tokens, 0))
            self.hook_tokens[block.turn] += tokens

    def _rely_on_earlier_reads(self, call: Block) -> None:
        reads = {copy.ref for copy in self.copies.get(call.path, ())}
        turn, earlier = self.relied_on
        self.relied_on = call.turn, (reads | earlier if turn == call.turn else reads)
        self.used.update(dict.fromkeys(reads, call.turn))
