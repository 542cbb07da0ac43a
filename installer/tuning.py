"""Writes the settings that `tune` advises, and takes exactly those back."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from cachelane.core import CacheLaneError
from cachelane.installer import edits, install
from cachelane.installer.document import all_or_nothing
from cachelane.store import files, paths


def _record_path() -> str:
    return paths.claude(*paths.TUNING_RECORD)


def _install_record() -> edits.Record | None:
    try:
        return install.read_record()
    except CacheLaneError:  # a damaged one is for `install` to report
        return None


def _share_containers(giver: edits.Record, taker: edits.Record) -> None:
    """`install` and `tune` write into the same sections. Whichever is taken back last removes the empty ones."""
    taker.created += [place for place in giver.created if place[0] == "settings" and place not in taker.created]


def apply(settings: dict[str, Any]) -> list[str]:
    with install.editing(_record_path()) as edit:
        if installed := _install_record():
            _share_containers(installed, edit.record)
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
        if installed := _install_record():
            _share_containers(edit.record, installed)
            files.write_json(install.record_path(), asdict(installed))
        install.save_or_remove(edit)
        files.remove(_record_path())
    with suppress(OSError):
        os.rmdir(os.path.dirname(_record_path()))
    return [f"Took back in {edit.settings.path}:", *changed] if changed else ["You have changed all of it since."]
