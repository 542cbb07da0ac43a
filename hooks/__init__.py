"""Claude Code's entry points: hooks, the transcript recorder, the MCP server and the status line."""
