"""Installs and uninstalls. Each step is atomic, in an order that leaves Claude Code working if we are killed."""

from __future__ import annotations

import glob
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import msgspec

from cachelane.core import OWN_TOOL_PREFIXES, ByHand, CacheLaneError
from cachelane.core.config import Config
from cachelane.installer import edits, plugin, routing
from cachelane.installer.document import Document, all_or_nothing, locked
from cachelane.installer.edits import Editor, Record
from cachelane.installer.routing import Options
from cachelane.store import config as configs
from cachelane.store import database, files, link, paths
from cachelane.store.client_settings import BASE_URL
from cachelane.store.standing import PLUGIN_ID


def settings_path() -> str:
    return paths.claude("settings.json")


def record_path() -> str:
    return paths.claude(*paths.INSTALL_RECORD)


def read_record(path: str = "") -> Record | None:
    stored = Document(path := path or record_path()).data
    if "format" not in stored:  # the older tool of the same name has a file here too
        return None
    if stored["format"] not in (1, Record.format):  # the second only added fields
        raise CacheLaneError(f"{path} was written by a newer CacheLane; use that one")
    try:
        return msgspec.convert(stored | {"format": Record.format}, Record)
    except msgspec.ValidationError as error:
        raise CacheLaneError(f"{path} is damaged ({error}); delete it, and try again") from error


def editor(record: str = "") -> Editor:
    return Editor(Document(settings_path()), Document(paths.claude_state()), read_record(record) or Record())


@contextmanager
def editing(record: str = "") -> Iterator[Editor]:
    editor(record)  # a file that does not parse is refused before anything is made, even a lock
    with locked(paths.claude_state()), locked(settings_path()):
        yield editor(record)


@contextmanager
def by_hand_on_failure(lines: Callable[[], dict[str, Any]]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = str(error.filename or settings_path()).partition(".cachelane-")[0]
        problem = f"{place} cannot be written ({error.strerror}), so nothing was changed."
        raise ByHand(
            f"{problem} To do it by hand, merge this into {settings_path()}:", json.dumps(lines(), indent=2)
        ) from error


def _by_hand(options: Options) -> dict[str, Any]:
    """What works with no file of ours. The packaged plugin brings its own MCP server."""
    hooks = {event: [edits.hook_group(event)] for event in edits.HOOKS}
    plugged = {
        "env": {"CLAUDE_CODE_PLUGIN_DIRS": str(plugin.PACKAGED)},
        "permissions": {"allow": [OWN_TOOL_PREFIXES[1][:-2]]},
    }
    return {"hooks": hooks} | ({} if options.hooks_only else plugged)


def _plan(edit: Editor, options: Options, token: str) -> tuple[Config, list[str]]:
    config, notes = routing.plan(edit, options, token)
    moved_home = {"CACHELANE_HOME": paths.home()} if os.environ.get("CACHELANE_HOME") else {}
    for name, value in moved_home.items():
        edit.set_variable(name, value)
    edit.add_hooks()
    if not edit.add_server(moved_home):
        notes.append(
            "Another MCP server is named cachelane, and is kept. Until you remove it and install again, nothing "
            "can be fetched back."
        )
    if options.hooks_only or not edit.add_plugin():
        edit.remove_plugin()
    if (options.status_line or edits.is_ours(edit.settings.data.get("statusLine"))) and not edit.add_status_line():
        notes.append("Your own status line is kept. To add ours, pipe its input to `cachelane statusline` too.")
    edit.remove_empty_containers()
    return config, notes


def _changes(edit: Editor, verb: str) -> list[str]:
    return [f"{verb} {document.path}" for document in (edit.settings, edit.state) if document.is_changed]


def _write(edit: Editor, config: Config, token: str) -> None:
    has_plugin, older = PLUGIN_ID in edit.settings.section("enabledPlugins", like={}), record_path() + ".older-tool"
    own = map(paths.own, (paths.CONFIG, paths.LAST_GOOD_CONFIG, paths.TOKEN))
    with all_or_nothing([*own, record_path(), older, *plugin.contents(), edit.state.path, edit.settings.path]):
        if config.stored != configs.load().stored or not os.path.exists(paths.own(paths.CONFIG)):
            configs.save(config)
        if edit.record.fixed_route and not link.read_token():
            files.write_atomic(paths.own(paths.TOKEN), token.encode())
        os.makedirs(os.path.dirname(record_path()), exist_ok=True)
        if os.path.exists(record_path()) and not read_record():
            os.replace(record_path(), older)
        files.write_json(record_path(), asdict(edit.record))  # before the edits, so that any of them can be undone
        if has_plugin:
            plugin.write()
        edit.state.save()
        edit.settings.save()
    if not has_plugin:
        plugin.remove()


def install(options: Options) -> list[str]:
    """Returns what to tell the user."""
    if options.dry_run:
        _, notes = _plan(edit := editor(), options, link.read_token())
        return [*_changes(edit, "Would change"), *edits.differences(edit), *notes, "Dry run: nothing was changed."]
    with by_hand_on_failure(lambda: _by_hand(options)), editing() as edit:
        link.Daemon(configs.load(), installing=True).ask(
            timeout=0.5
        )  # one that outlived a purge writes its token again
        config, notes = _plan(edit, options, token := link.read_token() or os.urandom(16).hex())
        changed = " and ".join(document.path for document in (edit.settings, edit.state) if document.is_changed)
        for document in edit.settings, edit.state:
            document.rendered()
        _write(edit, config, token)
    link.Daemon(config).ask("install")  # a daemon left from an uninstall takes up its work again
    if not changed:
        return ["Already installed; nothing to change.", *notes]
    return [f"Changed {changed}; `cachelane uninstall` undoes it.", *notes]


def follow(before: Config, config: Config) -> list[str]:
    """Moves the base URL after the proxy's address or upstream was changed, if it is still the one that we set."""
    record = read_record()
    if not record or BASE_URL not in record.env:
        return []
    with editing() as edit:
        if (url := edit.settings.section("env", like={}).get(BASE_URL)) != record.env[BASE_URL]["ours"]:
            return []
        upstream = link.upstream_of(url, before) if config.upstream == before.upstream else config.upstream
        if link.is_ours(url, before):
            routing.set_route(edit, config, upstream, link.make_token())
        else:
            edit.set_variable(BASE_URL, upstream)
        edit.record.route = config.route
        files.write_json(record_path(), asdict(edit.record))
        edit.settings.save()
    return [f"Claude Code now reaches {upstream}" + f" through {config.base_url}." * link.is_ours(url, before)]


def save_or_remove(edit: Editor) -> None:
    """A file that we made, and that holds nothing any more, goes."""
    for name, document in ("settings", edit.settings), ("state", edit.state):
        if not document.data and [name] in edit.record.created and not os.path.islink(document.path):
            files.remove(document.path)
        else:
            document.save()


def uninstall(*, purge: bool) -> list[str]:
    try:
        config = configs.load_or_last_good()
    except CacheLaneError:
        config = Config()
    with editing() as edit, all_or_nothing([edit.settings.path, edit.state.path]):
        routing.reclaim(edit, config)
        edit.remove_all()
        notes = _changes(edit, "Changed") or ["Claude Code's files hold nothing of CacheLane's."]
        save_or_remove(edit)
        plugin.remove()
        if read_record():
            files.remove(record_path())
    with suppress(OSError):
        os.rmdir(os.path.dirname(record_path()))
    if link.Daemon(config).ask("uninstall", {"purge": purge}, timeout=10)[1]:
        notes.append("Open windows keep working: the proxy only relays for them, and ends when they close.")
    if os.path.exists(paths.claude(*paths.TUNING_RECORD)):
        notes.append("The settings that `tune` wrote stay; `cachelane tune --undo` takes them back.")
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
