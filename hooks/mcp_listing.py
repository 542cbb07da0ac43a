"""What the MCP server says of its tools. Claude Code's start waits for it, so it imports nothing."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INSTRUCTIONS = (
    "Old tool results may be cleared, and the conversation summarised, to save tokens. Nothing is lost: "
    "cachelane_expand returns any earlier result, prompt or reply. Call it rather than guessing, or re-running a "
    "command that has side effects."
)
_READ_ONLY = {"annotations": {"readOnlyHint": True}}


def _tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties, "additionalProperties": False},
    } | _READ_ONLY


TOOLS = [
    _tool(
        "cachelane_expand",
        "Returns what was cleared or summarised away. With no argument, lists it.",
        block_id={"type": "string", "description": "An id, file path or command"},
        search={"type": "string", "description": "A question or words about anything earlier"},
        prompts={"type": "boolean", "description": "List or search only what the user said"},
        offset={"type": "integer", "description": "Where to go on"},
    )
    # Always loaded, because the API's placeholder cannot name it. Large, so that a result is never cut to a preview.
    | {"_meta": {"anthropic/alwaysLoad": True, "anthropic/maxResultSizeChars": 500_000}},
    _tool(
        "cachelane_stats",
        "What CacheLane has saved.",
        scope={"type": "string", "enum": ["session", "workspace", "all"]},
    ),
    _tool("cachelane_explain", "What CacheLane did with a turn, and why.", turn={"type": "integer"}),
    _tool("cachelane_health", "Whether CacheLane's proxy is running, and any problem that it has."),
]
