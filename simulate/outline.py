"""A recorded thread's history in outline, for a replay that prunes it: each row has a size and a tool, but no text."""

from __future__ import annotations

from cachelane.core.prompt import CHARS_PER_TOKEN, Block, text_tokens
from cachelane.core.rows import HistoryRow
from cachelane.history.recorded import Row
from cachelane.planner.orders import ReplaceHistory


class Outline:
    """Rows are made only when they are asked for, since most threads never are."""

    def __init__(self) -> None:
        self._rows: list[HistoryRow] = []
        self._waiting: list[tuple[Row, float]] = []  # requests that have no rows yet, each with its scale
        self._last: Row | None = None  # whose reply has no rows yet
        self._serial = 0

    def add(self, row: Row, chars_per_token: float) -> None:
        self._waiting.append((row, chars_per_token / CHARS_PER_TOKEN))

    def _append(self, role: str, kind: str, tokens: float, ref: str = "", tool: str = "") -> None:
        self._serial += 1
        block = Block(kind, role, "", int(tokens), digest=self._serial, ref=ref, tool=tool)
        self._rows.append(HistoryRow(str(self._serial), block))

    def _append_reply(self, row: Row, scale: float) -> list[tuple[str, str]]:
        """Returns the id and tool of each call."""
        if row.thought:
            self._append("assistant", "thinking", 0)
        spoken = (row.said - row.thought) * scale
        if not row.calls:
            self._append("assistant", "text", spoken)
        calls = [(f"{row.id} {number}", tool) for number, tool in enumerate(row.calls)]
        for ref, tool in calls:
            self._append("assistant", "tool_use", spoken / len(calls), ref, tool)
        return calls

    def rows(self) -> list[HistoryRow]:
        """Up to the latest request, without its reply."""
        for row, scale in self._waiting:
            calls = self._append_reply(self._last, scale) if self._last else []
            sizes = [tokens for _, tokens, _ in row.new_results]
            for ref, tool in calls:
                matching = next((n for n, result in enumerate(row.new_results) if result[0] == tool and sizes[n]), None)
                self._append("user", "tool_result", 0 if matching is None else sizes[matching] * scale, ref)
                if matching is not None:
                    sizes[matching] = 0
            typed = row.added - sum(tokens for _, tokens, _ in row.new_results)
            if typed > 0 or not calls:
                self._append("user", "text", typed * scale)
            self._last = row
        self._waiting = []
        return self._rows

    def replace(self, order: ReplaceHistory) -> None:
        handles = set(order.handles)
        kept = [row for row in self._rows if row.handle in handles]
        self._rows = kept[: order.listing_at]
        self._append("assistant", "tool_use", 0, order.listing_id)
        self._append("user", "tool_result", text_tokens(len(order.listing)), order.listing_id)
        self._rows += kept[order.listing_at :]
