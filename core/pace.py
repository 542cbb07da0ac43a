"""The steps of `pace`, and their stored state. Quick commands import this module."""

from __future__ import annotations

QUIET = "quiet"
SMALL_READERS = "small_readers"
LOWER_EFFORT = "lower_effort"
STEPS = QUIET, SMALL_READERS, LOWER_EFFORT  # the mildest first
STEP_NAMES = {
    QUIET: "no prompt suggestions or recaps",
    SMALL_READERS: "new read-only sub-agents on the small model",
    LOWER_EFFORT: "lower effort",
}
READ_ONLY_AGENTS = "Explore", "Plan"  # of Claude Code's own, which name no model
EFFORTS = "medium", "high", "xhigh", "max"  # `pace` goes no lower than the first
COMMANDS = {"pace": True, "pace on": True, "pace off": False}
IS_ON = (
    "Pace is on, in every session. Only when your plan's limit would run out early, CacheLane stops prompt suggestions "
    "and recaps, then runs read-only sub-agents on the small model, then lowers effort. `pace off` ends it."
)
IS_OFF = "Pace is off. Any step that it had taken is lifted by your next prompt."
