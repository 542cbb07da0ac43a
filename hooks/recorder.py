"""Records a session's identity, and each reply in its transcripts, from where the last run left off."""

from __future__ import annotations

import os
import time
from contextlib import closing
from typing import Any

from cachelane.store import client_settings, database, ledger, mod_report, paths


def record(payload: dict[str, Any], *, with_transcript: bool) -> None:
    session = payload["session_id"]
    path = payload.get("transcript_path") or ""
    folder = os.environ.get("CLAUDE_PROJECT_DIR") or payload.get("cwd")
    project = paths.project_of(os.path.realpath(folder)) if folder else ""
    with closing(database.Writer(timeout=10)) as writer:
        writer.write(lambda db: ledger.note_session(db, session, project, path))
        if not with_transcript or not path:
            return
        if os.path.isfile(path):
            from cachelane.history import intake

            intake.catch_up([path])
        writer.write(lambda db: mod_report.note_prompted(db, session, time.time()))
        writer.write(lambda db: ledger.trim(db, time.time(), client_settings.transcript_days()))
