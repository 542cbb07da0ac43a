"""What a reply said, as far as the planner cares."""

from __future__ import annotations

from cachelane.core.usage import Usage


class Reply:
    """What a reply said. `usage` stays None until the API has reported any."""

    def __init__(self) -> None:
        self.id = self.model = self.error = ""
        self.usage: Usage | None = None
        self.calls: dict[str, str] = {}  # tool-use id to tool name
        self.cleared_uses = self.cleared_tokens = 0
        self.whole = False
