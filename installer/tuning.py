"""Writes the settings that `tune` advises, and takes exactly those back."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from cachelane.installer import edits, install
from cachelane.installer.document import all_or_nothing
from cachelane.store import files, paths


def _record_path() -> str:
    return paths.claude(*paths.TUNING_RECORD)


def apply(settings: dict[str, Any]) -> list[str]:
    with install.editing(_record_path()) as edit:
        edit.merge(settings)
        if not (changed := edits.differences(edit)):
            return ["Your settings already say all of this."]
        with install.by_hand_on_failure(lambda: settings), all_or_nothing([_record_path(), edit.settings.path]):
            os.makedirs(os.path.dirname(_record_path()), exist_ok=True)
            files.write_json(_record_path(), asdict(edit.record))  # before the edit, so that it can always be undone
            edit.settings.save()
    return [
        f"Changed in {edit.settings.path}:",
        *changed,
        "New sessions use this. `cachelane tune --undo` takes it back.",
    ]


def undo() -> list[str]:
    if not os.path.exists(_record_path()):
        return ["`tune` has changed nothing that could be undone."]
    with install.editing(_record_path()) as edit:
        edit.remove_values()
        changed = edits.differences(edit)
        install.save_or_remove(edit)
        files.remove(_record_path())
    with suppress(OSError):
        os.rmdir(os.path.dirname(_record_path()))
    return [f"Took back in {edit.settings.path}:", *changed] if changed else ["You have changed all of it since."]
