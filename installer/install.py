"""Installs and uninstalls. Each step is atomic, in an order that leaves Claude Code working if we are killed."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.installer import edits, routing
from cachelane.installer.document import Document, locked
from cachelane.installer.edits import BASE_URL, Editor, Record
from cachelane.installer.routing import Options
from cachelane.store import config as configs
from cachelane.store import database, files, link, paths


def settings_path() -> str:
    return paths.claude("settings.json")


def record_path() -> str:
    return paths.claude(*paths.INSTALL_RECORD)


def read_record() -> Record | None:
    stored = Document(record_path()).data
    if stored.get("format", 1) != 1:
        raise CacheLaneError(f"{record_path()} was written by a newer CacheLane; use that one")
    # The older tool of the same name has a file here too, without a format.
    return (
        Record(**{f.name: stored[f.name] for f in fields(Record) if f.name in stored}) if "format" in stored else None
    )


def editor() -> Editor:
    return Editor(Document(settings_path()), Document(paths.claude_state()), read_record() or Record())


@contextmanager
def _editing() -> Iterator[Editor]:
    editor()  # a file that does not parse is refused before anything is made, even a lock
    with locked(paths.claude_state()), locked(settings_path()):
        yield editor()


def _plan(edit: Editor, options: Options) -> tuple[Config, list[str]]:
    config, notes = routing.plan(edit, options)
    moved_home = {"CACHELANE_HOME": paths.home()} if os.environ.get("CACHELANE_HOME") else {}
    for name, value in moved_home.items():
        edit.set_variable(name, value)
    edit.add_hooks()
    edit.add_server(moved_home)
    if (options.status_line or edits.is_ours(edit.settings.data.get("statusLine"))) and not edit.add_status_line():
        notes.append("Your own status line is kept. To add ours, pipe its input to `cachelane statusline` too.")
    return config, notes


def _changes(edit: Editor, verb: str) -> list[str]:
    return [f"{verb} {document.path}" for document in (edit.settings, edit.state) if document.is_changed]


def install(options: Options) -> list[str]:
    """Returns what to tell the user."""
    if options.dry_run:
        _, notes = _plan(edit := editor(), options)
        return [*_changes(edit, "Would change"), *edits.differences(edit), *notes, "Dry run: nothing was changed."]
    with _editing() as edit:
        config, notes = _plan(edit, options)
        changes = _changes(edit, "Changed") or ["Already installed; nothing to change."]
        for document in edit.settings, edit.state:
            document.rendered()
        if config.stored != configs.load().stored or not os.path.exists(paths.own(paths.CONFIG)):
            configs.save(config)
        os.makedirs(os.path.dirname(record_path()), exist_ok=True)
        if os.path.exists(record_path()) and not read_record():
            os.replace(record_path(), record_path() + ".older-tool")
        files.write_json(record_path(), asdict(edit.record))  # before the edits, so that any of them can be undone
        edit.state.save()
        edit.settings.save()
    link.Daemon(config).ask("install")  # a daemon left from an uninstall takes up its work again
    return [*changes, *notes]


def follow_address(config: Config) -> list[str]:
    """Moves the base URL after proxy.host or proxy.port has changed, if it is still the one that we set."""
    record = read_record()
    if not record or BASE_URL not in record.env:
        return []
    with _editing() as edit:
        if edit.settings.section("env", like={}).get(BASE_URL) != record.env[BASE_URL]["ours"]:
            return []
        edit.set_variable(BASE_URL, config.base_url)
        edit.record.route = config.route
        files.write_json(record_path(), asdict(edit.record))
        edit.settings.save()
    return [f"Claude Code now uses {config.base_url}."]


def uninstall(*, purge: bool) -> list[str]:
    try:
        config = configs.load_or_last_good()
    except CacheLaneError:
        config = Config()
    with _editing() as edit:
        if not edit.record.env and routing.is_own_address(
            str(edit.settings.section("env", like={}).get(BASE_URL)), config, edit.record
        ):
            gateway = None if config.upstream == routing.ANTHROPIC else config.upstream  # the record was lost
            edit.record.env[BASE_URL] = {"ours": edit.settings.data["env"][BASE_URL], "before": gateway}
        edit.remove_all()
        notes = _changes(edit, "Changed") or ["Claude Code's files hold nothing of CacheLane's."]
        for name, document in ("settings", edit.settings), ("state", edit.state):
            if not document.data and [name] in edit.record.created and not os.path.islink(document.path):
                files.remove(document.path)
            else:
                document.save()
        if read_record():
            files.remove(record_path())
    with suppress(OSError):
        os.rmdir(os.path.dirname(record_path()))
    if link.Daemon(config).ask("uninstall", {"purge": purge}, timeout=10)[1]:
        notes.append("Open windows keep working: the proxy only relays for them, and ends when they close.")
    if not purge and os.path.isdir(paths.home()):
        notes.append(f"Your figures and settings stay in {paths.home()}; --purge deletes them.")
    return notes + (_purge() if purge else [])


def _purge() -> list[str]:
    """Deletes by name, because the folder is shared with an older tool and CACHELANE_HOME may be any folder."""
    files.is_free(paths.own(paths.RECORDER_LOCK), wait=5)
    names = [*paths.OWN_FILES, *(f"{paths.LOG}.{number}" for number in range(1, 10))]
    if not database.is_foreign():
        names += [paths.DATABASE + suffix for suffix in ("", "-wal", "-shm")]
    for name in names:
        for path in paths.own(name), *glob.glob(glob.escape(paths.own(name)) + ".cachelane-*.tmp"):
            with suppress(OSError):
                files.remove(path)
    shutil.rmtree(paths.cache_folder(), ignore_errors=True)
    left = sorted(os.listdir(paths.home())) if os.path.isdir(paths.home()) else []
    if not left:
        with suppress(OSError):
            os.rmdir(paths.home())
    why = "the older tool's database, or a damaged one"
    kept = [
        f"Left {paths.own(name)} ({why if name.startswith(paths.DATABASE) else 'not written by CacheLane'})"
        for name in left
    ]
    return ["Deleted CacheLane's own files.", *kept]
