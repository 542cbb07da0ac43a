"""An organisation's settings for Claude Code, from each place that can deliver them. Hooks import this module."""

from __future__ import annotations

import json
import os
import sys

from cachelane.core import CacheLaneError
from cachelane.store import files, paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Source = list[tuple[str, dict[str, Any]]]  # each document's place and content, weakest first

_FOLDERS = {"darwin": "/Library/Application Support/ClaudeCode", "win32": r"C:\Program Files\ClaudeCode"}
FOLDER = _FOLDERS.get(sys.platform, "/etc/claude-code")
PROFILES = "/Library/Managed Preferences"
REGISTRY_KEY = r"SOFTWARE\Policies\ClaudeCode"
_PROFILE = "com.anthropic.claudecode.plist"
_COMBINING = "managedSourcesBehavior"


def _from_files(*places: str) -> Source:
    return [(path, settings) for path in places if (settings := files.read_object(path))]


def from_server() -> Source:
    return _from_files(paths.claude("remote-settings.json"))


def _from_folder() -> Source:
    additions = os.path.join(FOLDER, "managed-settings.d")
    names = sorted(os.listdir(additions)) if os.path.isdir(additions) else []
    added = [os.path.join(additions, name) for name in names if name.endswith(".json") and not name.startswith(".")]
    return _from_files(os.path.join(FOLDER, "managed-settings.json"), *added)


def _read_profile(path: str) -> dict[str, Any]:
    """Claude Code converts it to JSON, and ignores one that cannot be."""
    import plistlib
    from xml.parsers.expat import ExpatError

    try:
        with open(path, "rb") as file:
            return files.parse_object(json.dumps(plistlib.load(file)).encode(), path)
    except (OSError, ValueError, TypeError, ExpatError, CacheLaneError):
        return {}


def _from_profile() -> Source:
    """macOS's device management. A profile for the user hides the one for the device."""
    if sys.platform == "win32" or not os.path.isdir(PROFILES):
        return []
    import getpass

    for path in os.path.join(PROFILES, getpass.getuser(), _PROFILE), os.path.join(PROFILES, _PROFILE):
        if os.path.exists(path) and (settings := _read_profile(path)):
            return [(path, settings)]
    return []


def _from_registry(hive: str) -> Source:
    if sys.platform != "win32":
        return []
    import winreg

    place = rf"{hive}\{REGISTRY_KEY}"
    try:
        with winreg.OpenKey(getattr(winreg, hive), REGISTRY_KEY) as key:
            text, _ = winreg.QueryValueEx(key, "Settings")
        settings = files.parse_object(str(text).encode(errors="replace"), place)
    except (OSError, CacheLaneError):
        return []
    return [(place, settings)] if settings else []


def in_force() -> Source:
    """The strongest source counts alone, unless it asks for a merge. Variables count from every administrator's."""
    ranked = _from_folder(), _from_profile(), _from_registry("HKEY_LOCAL_MACHINE"), from_server()
    present = [source for source in ranked if source]
    if not present:
        return _from_registry("HKEY_CURRENT_USER")
    strongest = present.pop()
    outranked = [document for source in present for document in source]
    if not any(settings.get(_COMBINING) == "merge" for _, settings in strongest):
        outranked = [(place, {"env": settings["env"]}) for place, settings in outranked if "env" in settings]
    return outranked + strongest
