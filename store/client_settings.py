"""The few things that CacheLane reads from Claude Code's own settings."""

from cachelane.core import CacheLaneError
from cachelane.store import files, paths

DEFAULT_TRANSCRIPT_DAYS = 30


def transcript_days() -> float:
    """How long Claude Code keeps a transcript, and so how long a session can be resumed."""
    path = paths.claude("settings.json")
    try:
        days = files.parse_object(files.read_bytes(path) or b"{}", path).get("cleanupPeriodDays")
    except (CacheLaneError, OSError):
        return float("inf")
    return days if isinstance(days, int | float) else DEFAULT_TRANSCRIPT_DAYS
