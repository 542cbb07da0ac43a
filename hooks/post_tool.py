"""Shrinks a command's output before it enters the client's history, which is safe on every model."""

from __future__ import annotations

from cachelane.planner import globs, shrinkers

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

    from cachelane.core.config import Config


def replacement(payload: dict[str, Any], config: Config) -> dict[str, Any] | None:
    response = payload["tool_response"]
    # Very long output is already a preview and a path, so shrinking it would save nothing.
    if payload["tool_name"] != "Bash" or response.get("persistedOutputPath") or response.get("isImage"):
        return None
    command = payload["tool_input"]["command"]
    if globs.matches(config["classification.pin"] + config["classification.exclude"], "", command):
        return None
    shrunk = {}
    for stream in "stdout", "stderr":
        if stages := shrinkers.shrink(response.get(stream) or "", command, config.shrinkers):
            shrunk[stream] = shrinkers.apply_stages(response[stream], stages)
    if not shrunk:
        return None
    return {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": response | shrunk}}
