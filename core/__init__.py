"""The request view, cache model, model table, transcript reader, config and store."""

VERSION = "0.1.0"
EXPAND_TOOL = "mcp__cachelane__cachelane_expand"
OWN_TOOL_PREFIX = "mcp__cachelane__"


class CacheLaneError(Exception):
    """A problem that the user can fix. The message names the cause."""
