"""What a reply said, as far as the planner cares."""

from __future__ import annotations

from collections.abc import Iterable

from cachelane.core.usage import Billed, Usage


class Reply:
    """`billed` stays None until the API has reported any usage."""

    def __init__(
        self, billed: Billed | None = None, calls: Iterable[tuple[str, str]] = (), whole: bool = False
    ) -> None:
        self.id = self.model = self.error = ""
        self.billed = billed
        self.whole = whole
        self.calls = dict(calls)  # tool-use id to tool name
        self.cleared_uses = self.cleared_tokens = 0

    @property
    def usage(self) -> Usage | None:
        return self.billed.usage if self.billed else None
