"""Plans, applies and undoes the edits to Claude Code's files, and checks the result."""
