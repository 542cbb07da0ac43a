"""What the plugin last said of the client that it runs in. Quick commands import this module."""

from __future__ import annotations

import json
from sqlite3 import Connection

from cachelane.core import release
from cachelane.store import recall

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

OLDEST_CLIENT = "2.1.299"  # the first that loads a mod of several files
SHORT_PINGS_FROM = "2.1.340"
PRUNES_FROM = "2.1.347"  # an older one brings the pruned rows back on a resume
_REPORT = "report "
_PROMPTED = "prompted"


def has_short_pings(version: str) -> bool:
    return not version or release(version) >= release(SHORT_PINGS_FROM)


def can_prune(version: str) -> bool:
    return not version or release(version) >= release(PRUNES_FROM)


def save(db: Connection, project: str, report: dict[str, Any], at: float) -> None:
    """What this report does not mention stays as it was."""
    earlier = _parsed(recall.learned(db, _REPORT + project))
    recall.learn(db, _REPORT + project, json.dumps(earlier | report | {"at": at}))


def note_prompted(db: Connection, session: str, at: float) -> None:
    """The hooks run wherever the plugin should, so they can tell when it was silent."""
    recall.learn(db, _PROMPTED, json.dumps({"session": session, "at": at}))


def _parsed(stored: bytes | None) -> dict[str, Any]:
    try:
        found = json.loads(stored or "{}")
    except ValueError:
        return {}
    return found if isinstance(found, dict) and isinstance(found.get("at"), int | float) else {}


def latest(db: Connection, project: str) -> dict[str, Any]:
    """From this project's last window, or else from the last of any. Empty if the plugin has never reported."""
    reports = {name: _parsed(stored) for name, stored in recall.all_of(db, _REPORT).items()}
    return reports.get(project) or max(reports.values(), key=lambda report: report.get("at", 0), default={})


def silent_at(db: Connection) -> float:
    """When the latest session that the hooks saw ended a turn, if it ran without the plugin; otherwise 0."""
    prompted = _parsed(recall.learned(db, _PROMPTED))
    if not prompted or latest(db, "").get("at", 0) > prompted["at"]:
        return 0
    state = recall.session_state(db, str(prompted.get("session"))) or b""
    return 0 if b'"has_plugin":true' in state else float(prompted["at"])
