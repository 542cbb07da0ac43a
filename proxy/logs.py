"""The daemon's log. An exception's message can quote a prompt, so only its type and place are written."""

from __future__ import annotations

import contextlib
import logging
import os
import traceback
from logging.handlers import RotatingFileHandler
from typing import Any

from cachelane.store import paths

LOG_BYTES = 10 << 20
LOG_FILES = 5
log = logging.getLogger("cachelane")
log.addHandler(logging.NullHandler())


class _WithoutMessages(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        places = (f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in traceback.extract_tb(ei[2]))
        return f"{ei[0].__name__} at {' > '.join(places)}"


def start() -> None:
    stop()
    handler = RotatingFileHandler(
        paths.own(paths.LOG),
        maxBytes=LOG_BYTES,
        backupCount=LOG_FILES - 1,
        encoding="utf-8",
        delay=True,
        errors="backslashreplace",
    )
    handler.setFormatter(_WithoutMessages("%(asctime)s %(levelname)s %(message)s"))
    logging.raiseExceptions = False  # a full disk must not disturb a request
    log.setLevel(logging.INFO)
    log.addHandler(handler)


def stop() -> None:
    for handler in log.handlers[:]:
        log.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
    log.addHandler(logging.NullHandler())
