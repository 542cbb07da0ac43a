"""Pure values: the prompt, the cache model, the models, the settings, and a Bill and its Tariff."""

VERSION = "0.3.0"
# Claude Code names our tools by the MCP server, which is either the user's own or the marketplace plugin's.
OWN_TOOL_PREFIXES = "mcp__cachelane__", "mcp__plugin_cachelane_cachelane__"
EXPAND_TOOLS = tuple(prefix + "cachelane_expand" for prefix in OWN_TOOL_PREFIXES)
EXPAND_TOOL = EXPAND_TOOLS[0]


def release(version: str) -> list[int]:
    """A version's numbers, which sort as releases do."""
    return [int(part[:9]) for part in version.partition("-")[0].split(".") if part.isascii() and part.isdigit()]


class CacheLaneError(Exception):
    """A problem that the user can fix. The message names the cause."""


class ByHand(CacheLaneError):
    """A file could not be written. The arguments are the message, and the lines to add by hand."""
