"""What only a session's transcripts show: its tools, what fills its context, and how it would have gone otherwise.

Each session is read by itself and boiled down, so memory does not grow with the history. The result is kept, and a
second run reads only what changed.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec

from cachelane.core import VERSION, CacheLaneError
from cachelane.core.models import ModelTable
from cachelane.formats import transcript, uses
from cachelane.formats.listings import AGENT
from cachelane.history import backlog, recorded, sources, workers
from cachelane.history.recorded import Row
from cachelane.reports.grouping import grouped
from cachelane.store import files, paths
from cachelane.store.memo import Memo
from cachelane.store.scope import FOREVER, Scope

CONTEXT_PARTS = "fixed_prefix", "tool_results", "thinking", "rest"
MOST_TOOLS = 20
_CLOUDS_BY_REPLY_ID = {"msg_bdrk_": "Bedrock", "msg_vrtx_": "Vertex"}
_WORTH_SHARING_BYTES = 4 << 20
_CLOCK_SLACK = 5  # seconds by which the plugin's time for a request may be later than the transcript's


class Past(msgspec.Struct):
    """One session."""

    requests: int
    last_at: float
    model: str  # of its main thread, at the end
    effort: str  # likewise, if it was recorded
    cloud: str  # if its replies show one
    folder: str
    listed: dict[str, int]  # the things that fill every request, and their characters
    tools: dict[str, tuple[int, int, float]]  # calls, their results' tokens, and what carrying those cost
    context: tuple[int, ...]  # the tokens of each of CONTEXT_PARTS, over all its requests


class _Digest(msgspec.Struct):
    sessions: dict[str, Past]
    used: set[int]
    counts: dict[str, int]


class Replay(NamedTuple):
    """`play` takes a session's rows and what its transcript says of the login. `terms` changes whenever it does."""

    play: Callable[[list[Row], bool | None], bytes]
    terms: str


@dataclass
class History:
    sessions: dict[str, Past] = field(default_factory=dict)
    replays: dict[str, bytes] = field(default_factory=dict)
    used: set[int] = field(default_factory=set)  # as `uses.mark` gives them
    counts: Counter[str] = field(default_factory=Counter)


class Job(NamedTuple):
    """A session's transcripts. Replies before it began are copies, from the session that it was forked from."""

    session: str
    paths: list[str]
    began_at: float
    since: float
    until: float

    @property
    def size(self) -> int:
        return sum((files.stamp(path) or (0, 0, 0))[2] for path in self.paths)


def jobs(db: Connection, found: list[str], times: Scope) -> list[Job]:
    """`db` has taken these transcripts in."""
    session_of = backlog.paths_read(db)
    spans = {row[0]: row[1:] for row in db.execute("SELECT id, started_at, last_at FROM sessions WHERE last_at")}
    made = []
    for session, its_paths in grouped(found, lambda path: session_of.get(path) or path).items():
        first, last = spans.get(session, (0, FOREVER))
        # A bound that does not cut the session is left out, so that what was kept of it still holds.
        since = 0 if times.since <= first else FOREVER if times.since > last else times.since
        until = FOREVER if times.until > last else times.until
        made.append(Job(session, its_paths, first - _CLOCK_SLACK, since, until))
    return made


def cloud_of(rows: list[Row]) -> str:
    return next((cloud for start, cloud in _CLOUDS_BY_REPLY_ID.items() if rows and rows[-1].id.startswith(start)), "")


def context_of(row: Row) -> tuple[int, int, int, int]:
    """The tokens of each of CONTEXT_PARTS. Only the whole is reported, so the parts are estimates."""
    fixed = min(row.opening, row.context)
    share = min(1, (row.context - fixed) / (row.results + row.thinking or 1))
    results = int(row.results * share)
    thinking = int(row.thinking * share)
    return fixed, results, thinking, row.context - fixed - results - thinking


class _Circumstances:
    """What a transcript says of each reply, beyond its row."""

    def __init__(self) -> None:
        self.efforts: dict[str, str] = {}
        self.folders: dict[str, str] = {}

    def note(self, row_id: str, step: transcript.Step) -> None:
        if isinstance(step.first.effort, str):
            self.efforts[row_id] = step.first.effort
        if step.first.cwd:
            self.folders[row_id] = step.first.cwd


def _past(rows: list[Row], listed: dict[str, int], circumstances: _Circumstances) -> Past:
    results = grouped((result for row in rows for result in row.new_results), lambda result: result[0])
    tools = {
        tool: (len(each), sum([one[1] for one in each]), sum([one[2] for one in each]))
        for tool, each in results.items()
    }
    last = next((row for row in reversed(rows) if row.context and not row.agent), rows[-1])
    return Past(
        requests=len([row for row in rows if row.context]),
        last_at=rows[-1].at,
        model=last.model,
        effort=circumstances.efforts.get(last.id, ""),
        cloud=cloud_of(rows),
        folder=circumstances.folders.get(rows[0].id, ""),
        listed=listed,
        tools=tools,
        context=tuple(map(sum, zip(*map(context_of, rows), strict=True))),
    )


def _read(models: ModelTable, replay: Replay | None, job: Job) -> tuple[bytes, bytes]:
    circumstances = _Circumstances()
    read = [sources.read(path, models, keep=circumstances.note) for path in job.paths]
    rows = recorded.fullest(row for one in read for row in one.rows)
    rows = [row for row in rows if max(job.began_at, job.since) <= row.at < job.until]
    main = next((one for one in read if any(not row.agent for row in one.rows)), None)
    counts = sum((Counter(one.counts) for one in read), Counter[str]())
    used = {thing for one in read for thing in one.used}
    used.update(uses.mark(AGENT, transcript.agent_type(path)) for path in job.paths)
    digest = _Digest({}, used, dict(counts))
    replays = {}
    for session, its_rows in grouped(rows, lambda row: row.session).items():
        digest.sessions[session] = _past(its_rows, main.listed if main else {}, circumstances)
        if replay:
            replays[session] = replay.play(its_rows, (main or read[0]).subscription)
    return msgspec.msgpack.encode(digest), msgspec.msgpack.encode(replays)


def _packed(
    all_jobs: list[Job], models: ModelTable, replay: Replay | None, progress: sources.Progress, counts: Counter[str]
) -> Iterator[tuple[bytes, bytes]]:
    prices = files.stamp(paths.own(paths.MODELS))
    nothing = msgspec.msgpack.encode({})
    stale = []
    with ExitStack() as stack:
        digests = stack.enter_context(Memo("contents"))
        replays = stack.enter_context(Memo("replays"))
        for job in all_jobs:
            stamp = files.digest(repr((VERSION, Past.__struct_fields__, prices, job, *map(files.stamp, job.paths))))
            digest = digests.get(job.paths[0], stamp)
            played = replays.get(job.paths[0], stamp + replay.terms) if replay else nothing
            if digest and played:
                progress(job.size)
                yield digest, played
            else:
                stale.append((job, stamp))
        counts["files_read"] = sum(len(job.paths) for job, _ in stale)
        is_worth_sharing = sum(job.size for job, _ in stale) > _WORTH_SHARING_BYTES
        results = workers.each(partial(_read, models, replay), [job for job, _ in stale], share=is_worth_sharing)
        for (job, stamp), (digest, played) in zip(stale, results, strict=True):
            digests.put(job.paths[0], stamp, digest)
            if replay:
                replays.put(job.paths[0], stamp + replay.terms, played)
            progress(job.size)
            yield digest, played
        if stale:
            digests.keep_only(os.path.exists)
            replays.keep_only(os.path.exists)


def read(all_jobs: list[Job], models: ModelTable, progress: sources.Progress, replay: Replay | None = None) -> History:
    history = History()
    counts = history.counts
    counts["files"] = sum(len(job.paths) for job in all_jobs)
    for packed, played in _packed(all_jobs, models, replay, progress, counts):
        digest = msgspec.msgpack.decode(packed, type=_Digest)
        replays = msgspec.msgpack.decode(played)
        counts.update(digest.counts)
        history.used.update(digest.used)
        for session, past in digest.sessions.items():
            if session not in history.sessions or past.requests > history.sessions[session].requests:
                history.sessions[session] = past
                history.replays[session] = replays.get(session, b"")
    history.sessions = dict(sorted(history.sessions.items(), key=lambda item: (item[1].last_at, item[0])))
    if counts["torn_lines"] and not counts["records"]:
        raise CacheLaneError(
            f"{all_jobs[0].paths[0]} is not a Claude Code transcript: "
            "no line holds a record, as one JSON object in UTF-8"
        )
    return history


def where_it_went(history: History) -> dict[str, Any]:
    pasts = history.sessions.values()
    by_tool = grouped((item for past in pasts for item in past.tools.items()), lambda item: item[0])
    tools: list[dict[str, Any]] = []
    for tool, items in by_tool.items():
        calls, tokens, usd = map(sum, zip(*(sums for _, sums in items), strict=True))
        tools.append({"tool": tool, "calls": calls, "tokens": tokens, "usd": round(usd, 6)})
    parts = [sum(past.context[number] for past in pasts) for number in range(len(CONTEXT_PARTS))]
    return {
        "by_tool": sorted(tools, key=lambda row: (-row["usd"], -row["tokens"]))[:MOST_TOOLS],
        "context": {name: round(part / (sum(parts) or 1), 4) for name, part in zip(CONTEXT_PARTS, parts, strict=True)},
    }


def context_timeline(job: Job, models: ModelTable, longest: int) -> list[dict[str, Any]]:
    """The latest requests of the session's main thread, each with what filled its context."""
    rows = recorded.fullest(row for path in job.paths for row in sources.read(path, models).rows)
    own = [row for row in rows if row.context and not row.agent and job.since <= row.at < job.until]
    return [
        {
            "at": row.at,
            "kind": "turn",
            "cause": row.cause,
            "pruned_blocks": 0,
            "compacted": bool(row.compacted),
            "context": context_of(row),
        }
        for row in own[-longest:]
    ]
