"""Brings a Claude Code that a job starts to the job's proxy. A base URL in its settings would beat the inherited one.

So a stand-in for `claude` comes first on the job's PATH, and hands the real one to an inner `cachelane run`.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import tempfile
from typing import NamedTuple

from cachelane.core import CacheLaneError
from cachelane.core.config import Config
from cachelane.installer.launch import Launch
from cachelane.store import files, link
from cachelane.store.client_settings import BASE_URL

PINNED_PROVIDER = "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"
_JOB = "CACHELANE_RUN_JOB"
_REFUSAL = "refusal"


class Job(NamedTuple):
    """What a `run` tells the processes under it."""

    url: str
    folder: str  # private, and lasts as long as the job
    upstreams: list[str]  # those that the proxy stands in for
    has_budget: bool
    pins_provider: bool  # whether it was `run` that told Claude Code to take its provider from the environment

    @staticmethod
    def around_this_process() -> Job | None:
        try:
            return Job(**json.loads(os.environ[_JOB]))
        except (KeyError, ValueError, TypeError):
            return None

    def variables(self) -> dict[str, str]:
        return {_JOB: json.dumps(self._asdict())}

    def note_refusal(self, why: str) -> None:
        files.write_atomic(os.path.join(self.folder, _REFUSAL), why.encode(errors="replace"))

    def refusal(self) -> str:
        """Why an inner `run` would not start its command, if one did not."""
        return (files.read_bytes(os.path.join(self.folder, _REFUSAL)) or b"").decode()


def is_client(command: list[str]) -> bool:
    return os.path.splitext(os.path.basename(command[0]))[0] == "claude"


def upstreams_served(launch: Launch, command: list[str], config: Config) -> list[str]:
    """With `--upstream`, a Claude Code's own upstream is replaced for those that it starts too."""
    own = [Launch(command, config, chosen=None).upstream] if is_client(command) else []
    return [launch.upstream, *own]


def within(job: Job, command: list[str], config: Config) -> tuple[list[str], dict[str, str]]:
    """A Claude Code's command and environment, by the job's proxy. Raises if that would send its key elsewhere."""
    launch = Launch(command, config, chosen=None)
    if launch.bypass or launch.upstream not in job.upstreams:
        if job.pins_provider and os.environ.get(BASE_URL) == job.url and not launch.bypass:
            return command, dict(os.environ)  # it disregards the gateway and the key in its settings
        raise CacheLaneError(launch.bypass or f"it would use {launch.upstream}, and the job uses {job.upstreams[0]}")
    command, env = launch.through(job.url, tempfile.mkdtemp(dir=job.folder))
    if job.pins_provider:
        env.pop(PINNED_PROVIDER, None)  # with it, a stored login and apiKeyHelper would not be used
    return command, env


def path_with_stand_in(folder: str) -> dict[str, str]:
    """The job's PATH, or nothing if there is no `claude` on it."""
    client = shutil.which("claude")
    if not client:
        return {}
    programs = os.path.join(folder, "bin")
    os.mkdir(programs)
    stand_in = os.path.join(programs, "claude")
    command = shlex.join([*link.python_command(), "run", "--", os.path.abspath(client)])
    files.write_atomic(stand_in, os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
    os.chmod(stand_in, 0o700)
    return {"PATH": programs + os.pathsep + os.environ.get("PATH", os.defpath)}
