"""Argument parsing and terminal output. A command is imported only when it runs."""
