"""config.json, and the last good copy that stands in while it is broken."""

from __future__ import annotations

from cachelane.core import CacheLaneError
from cachelane.core.config import Config, with_changes
from cachelane.store import files, paths


def _read(name: str) -> Config | None:
    path = paths.own(name)
    try:
        raw = files.read_bytes(path)
    except OSError as error:
        raise CacheLaneError(f"{path} cannot be read: {error.strerror}") from error
    if raw is None:
        return None
    stored = files.parse_object(raw, path)
    try:
        return Config(stored)
    except CacheLaneError as error:
        raise CacheLaneError(f"{path}: {error}") from error


def load() -> Config:
    """The file's settings. A deleted file resets all but the upstream, so gateway traffic is never rerouted."""
    if config := _read(paths.CONFIG):
        return config
    if last := _read(paths.LAST_GOOD_CONFIG):
        return Config().changed(last.route)
    record = paths.claude(*paths.INSTALL_RECORD)
    return Config().changed(files.parse_object(files.read_bytes(record) or b"{}", record).get("route", {}))


def load_or_last_good() -> Config:
    try:
        return load()
    except CacheLaneError as error:
        last = _read(paths.LAST_GOOD_CONFIG)
        if last is None:
            raise
        return Config(last.stored, problem=str(error))


def keep_as_last_good(config: Config) -> None:
    files.write_json(paths.own(paths.LAST_GOOD_CONFIG), config.stored)


def save(config: Config) -> None:
    paths.make_home()
    files.write_json(paths.own(paths.CONFIG), config.stored)
    keep_as_last_good(config)


def change(changes: dict[str, object]) -> Config:
    """Changes the stored values before checking them, so that a bad value can be corrected with `config set`."""
    path = paths.own(paths.CONFIG)
    raw = files.read_bytes(path)
    config = with_changes(load().stored if raw is None else files.parse_object(raw, path), changes)
    save(config)
    return config
