"""The Claude Code window that an MCP server belongs to: its present session, and its link to the daemon."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.store import config as configs
from cachelane.store import files, paths
from cachelane.store.link import Daemon, presence

SESSION_ID = re.compile(r"[\w-]+")
HEARTBEAT_SECONDS = 2


class Window:
    """This window's link to the daemon. It outlives an uninstall, so it keeps the last settings that it could read."""

    def __init__(self) -> None:
        self._daemon = Daemon(Config())
        self._first_session = os.environ.get("CLAUDE_CODE_SESSION_ID", "")
        self._note = ""

    @property
    def _has_run(self) -> bool:
        return os.path.exists(paths.own(paths.TOKEN))

    def daemon(self) -> Daemon:
        with suppress(CacheLaneError):
            if self._has_run:
                self._daemon.config = configs.load_or_last_good()
        return self._daemon

    def _find_note(self) -> str:
        """It is named after Claude Code's process. On Windows, our parent is a venv's launcher instead."""
        folder = paths.claude("sessions")
        if os.path.exists(parents := os.path.join(folder, f"{os.getppid()}.json")):
            return parents
        names = os.listdir(folder) if os.path.isdir(folder) else []
        notes = [os.path.join(folder, name) for name in names if name.endswith(".json")]
        return next((note for note in notes if files.read_object(note).get("sessionId") == self._first_session), "")

    def current_session(self) -> str:
        """The id that we were started with is stale after /clear. Claude Code keeps the present one in a note."""
        self._note = self._note or self._find_note()
        noted = files.read_object(self._note).get("sessionId")
        session = noted if isinstance(noted, str) else self._first_session
        return session if SESSION_ID.fullmatch(session) else ""

    def keep_alive(self) -> None:
        while True:
            with suppress(OSError, CacheLaneError):
                daemon = self.daemon()
                # Starting a daemon after a purge would bring the folder back, and forget the user's gateway.
                ask = daemon.ensure if self._has_run else daemon.ask
                ask("window", presence(self.current_session(), daemon.config))
            time.sleep(HEARTBEAT_SECONDS)
