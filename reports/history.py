"""A person's transcripts, as one list of replies. What was read is kept, so a second run reads only what changed."""

from __future__ import annotations

import gc
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import msgspec

from cachelane.core import VERSION, CacheLaneError
from cachelane.core.models import ModelTable
from cachelane.reports import workers
from cachelane.simulate import recorded, sources
from cachelane.simulate.recorded import Recorded, Row
from cachelane.store import files, paths
from cachelane.store.memo import Memo

_WORTH_SHARING_BYTES, _HUGE_BYTES = 4 << 20, 256 << 20


@dataclass
class Past:
    """One session."""

    rows: list[Row] = field(default_factory=list)
    folder: str = ""
    subscription: bool | None = None
    listed: dict[str, int] = field(default_factory=dict)


@dataclass
class History:
    rows: list[Row]
    sessions: dict[str, Past]
    agent_types: dict[str, str]
    used: set[str]
    counts: Counter[str]


def _packed(models: ModelTable, path: str, progress: sources.Progress = int) -> bytes:
    return msgspec.msgpack.encode(sources.read(path, models, progress))


def _transcripts(
    found: list[str], models: ModelTable, counts: Counter[str], progress: sources.Progress
) -> Iterator[tuple[str, bytes]]:
    prices = files.stamp(paths.own(paths.MODELS))
    stamps = {path: repr((VERSION, Row.__struct_fields__, prices, files.stamp(path))) for path in found}
    sizes, stale = {path: os.path.getsize(path) * (5 if path.endswith(".xz") else 1) for path in found}, []
    with Memo("transcripts") as memo:
        for path in found:
            if packed := memo.get(path, stamps[path]):
                progress(os.path.getsize(path))
                yield path, packed
            else:
                stale.append(path)
        counts["files_read"] = len(stale)
        shared = sorted((path for path in stale if sizes[path] < _HUGE_BYTES), key=lambda path: -sizes[path])
        is_worth_sharing = sum(sizes[path] for path in shared) > _WORTH_SHARING_BYTES
        for path, packed in workers.each(partial(_packed, models), shared, share=is_worth_sharing):
            progress(os.path.getsize(path))
            yield path, memo.put(path, stamps[path], packed)
        for path in stale:
            if sizes[path] >= _HUGE_BYTES:  # here, where it can show its progress
                yield path, memo.put(path, stamps[path], _packed(models, path, progress))
        if stale:
            memo.keep_only(lambda path: path in stamps or os.path.exists(path))


def read(found: list[str], models: ModelTable, progress: sources.Progress, since: float = 0) -> History:
    gc.disable()  # this makes millions of objects, and no cycles
    counts, unpack = Counter(files=len(found)), msgspec.msgpack.Decoder(Recorded).decode
    read = {path: unpack(packed) for path, packed in _transcripts(found, models, counts, progress)}
    history = History([], defaultdict(Past), {}, set(), counts)
    transcripts = [read[path] for path in found]  # a session's own comes before its sub-agents'
    history.rows = [row for row in recorded.fullest(row for one in transcripts for row in one.rows) if row.at >= since]
    for row in history.rows:
        history.sessions[row.session].rows.append(row)
    for one in transcripts:
        counts.update(one.counts)
        history.used.update(one.used)
        history.agent_types |= one.agent_types
        is_main = any(not row.agent for row in one.rows)
        for session in one.folders.keys() & history.sessions.keys():
            past = history.sessions[session]
            if is_main or not past.folder:
                past.folder, past.subscription = one.folders[session], one.subscription
                past.listed = one.listed if is_main else {}
    gc.freeze()  # or they are all walked once more at exit
    if counts["torn_lines"] and not counts["records"]:
        raise CacheLaneError(
            f"{found[0]} is not a Claude Code transcript: no line holds a record, as one JSON object in UTF-8"
        )
    return history
