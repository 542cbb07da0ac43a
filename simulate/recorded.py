"""Turns a transcript into a row per reply: its bill, any cache rebuild and its cause, and what filled its context."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from msgspec import Struct

from cachelane.core import turn
from cachelane.core.bill import DOLLARS, prompt_price, rebuild
from cachelane.core.models import Model, ModelTable
from cachelane.core.prompt import FIVE_MINUTES, IMAGE_TOKENS, ONE_HOUR
from cachelane.core.usage import Usage, as_object, lost_tokens
from cachelane.formats.transcript import Reader, Step
from cachelane.planner.accounting import causes
from cachelane.planner.accounting.observed import Previous, Sending

_SIGNATURE_BYTES_PER_TOKEN = 4  # the text of thinking is often left out, and its signature grows with it
_TRAVEL_SECONDS = 5  # between a record's time and its request reaching the cache
_NAMING_TOOLS = frozenset({"Skill", "Agent", "Task", "ListMcpResourcesTool", "ReadMcpResourceTool"})
_MISS_REASONS = {
    "model_changed": turn.MODEL_SWITCH,
    "system_changed": turn.CHANGED_HEAD,
    "tools_changed": turn.CHANGED_HEAD,
    "messages_changed": turn.EDITED_HISTORY,
}


class Row(Struct, array_like=True, gc=False):
    id: str
    at: float
    session: str
    agent: str
    model: str
    usage: Usage
    usd: float | None
    context: int = 0  # 0 for work that was billed beside a reply
    ttl: int = FIVE_MINUTES
    compacted: str = ""
    prompted: bool = False  # by the user, and not by a tool's result
    calls: tuple[str, ...] = ()
    added: int = 0  # tokens, as estimated from the text
    said: int = 0  # the same for the reply
    thought: int = 0  # the part of that which is thinking
    cause: str = ""
    cause_usd: float = 0
    # The context's tokens, as far as the transcript shows them:
    opening: int = 0
    results: int = 0
    thinking: int = 0
    new_results: list[tuple[str, int, float]] = []  # tool, tokens, and what they cost until they left the context


class Recorded(Struct, gc=False):
    """One transcript."""

    rows: list[Row]
    folders: dict[str, str]  # by session
    agent_types: dict[str, str]  # by agent
    subscription: bool | None
    listed: dict[str, int]  # the things that fill every request, and their characters
    used: list[str]
    counts: dict[str, int]


class _Thread:
    def __init__(self) -> None:
        self.step: Step | None = None
        self.row: Row | None = None
        self.tools: dict[str, str] = {}  # of the last reply, by id
        self.thinking = 0
        self.carried = 0.0  # what one token has cost since the context began
        self.holding: list[Row] = []

    def settle(self) -> None:
        """The context ends, so what each of its results cost is known."""
        for row in self.holding:
            row.new_results = [
                (tool, tokens, tokens * (self.carried + start)) for tool, tokens, start in row.new_results
            ]
        self.holding, self.carried, self.thinking = [], 0, 0


def _clue(before: Step, last: Row, step: Step, model: Model) -> str:
    """What a transcript alone can show of why a request missed."""
    usage = step.billed.usage
    if step.first.version and before.first.version and step.first.version != before.first.version:
        return turn.CLIENT_UPDATE
    if usage.fast != last.usage.fast or step.first.effort != before.first.effort:
        return turn.CHANGED_SETTINGS
    if step.miss_reason in _MISS_REASONS:
        return _MISS_REASONS[step.miss_reason]
    if step.head != before.head:
        return turn.CHANGED_HEAD
    if causes.looks_rewound(usage, last.context):
        return turn.EDITED_HISTORY
    if "ToolSearch" in last.calls or "Skill" in last.calls:
        return turn.LOADED
    if last.thinking and not last.calls and (usage.prompt < last.context or not model.keeps_thinking):
        return turn.OLD_THINKING
    return turn.IDLE_EXPIRY if step.at - before.at > last.ttl - _TRAVEL_SECONDS else ""


def _miss(before: Step, last: Row, step: Step, model: Model, ttl: int) -> causes.Miss:
    usage = step.billed.usage
    cached = min(last.context, last.usage.cache_read + last.usage.written)
    if not step.compacted and not lost_tokens(usage, cached):  # nearly every reply
        return causes.NO_MISS
    previous = Previous(
        model=model.name if step.model == before.model else before.model,
        cached=cached,
        warm_until=before.at + last.ttl,
        was_compacted=step.was_summarised,
    )
    clue = turn.PRUNE if step.compacted else _clue(before, last, step, model)
    return causes.name(previous, Sending(model, ttl), usage, step.at, clue)


class _Scan:
    def __init__(self, reader: Reader, models: ModelTable) -> None:
        self._reader, self._models = reader, models
        self.threads: dict[str, _Thread] = {}
        self.rows: list[Row] = []
        self.folders: dict[str, str] = {}
        self._seen: set[str] = set()

    def add(self, step: Step) -> Row:
        first, (usage, context, extras), identity = step.first, step.billed, step.id
        model = (
            self._models.serving(first.requestedModel, step.model) if first.requestedModel else self._models[step.model]
        )
        session, name = first.sessionId or "", model.name if model.is_regional else step.model
        row = Row(
            identity,
            step.at,
            session,
            step.agent,
            name,
            usage,
            DOLLARS.price(model, usage, step.at) if model.prices else None,
            context,
        )
        self.rows.append(row)
        for number, (other, part) in enumerate(extras):
            priced = self._models[other or name]
            usd = DOLLARS.price(priced, part, step.at) if priced.prices else None
            self.rows.append(Row(f"{identity} {number}", step.at, session, step.agent, priced.name, part, usd))
        if first.cwd and (
            session not in self.folders or self.folders[session].startswith((first.cwd + "/", first.cwd + "\\"))
        ):
            self.folders[session] = first.cwd
        if identity not in self._seen and usage.prompt:
            self._seen.add(identity)
            self._follow(
                self.threads.get(step.agent) or self.threads.setdefault(step.agent, _Thread()), step, row, model
            )
        return row

    def _follow(self, thread: _Thread, step: Step, row: Row, model: Model) -> None:
        usage, last, per_token = row.usage, thread.row, model.chars_per_token
        row.ttl = (
            last.ttl
            if last and not usage.written
            else ONE_HOUR
            if usage.cache_write_1h > usage.cache_write_5m
            else FIVE_MINUTES
        )
        if last and thread.step:
            row.cause, lost = _miss(thread.step, last, step, model, row.ttl)
            if lost and model.prices:
                row.cause_usd = DOLLARS.worth(rebuild(model, usage, lost), row.at)
            if step.compacted or row.context < 0.6 * last.context:
                thread.settle()
            else:
                row.results = last.results
        row.compacted, row.prompted, row.thinking, results = step.compacted, True, thread.thinking, []
        for part in step.added:
            size = len(part.text) + len(part.content)
            is_picture = len(part.source) or (size > 20_000 and b'"base64"' in bytes(memoryview(part.content)[:200]))
            tokens = IMAGE_TOKENS if is_picture else int(size / per_token)
            row.added += tokens
            if part.tool_use_id:
                row.prompted, row.results = False, row.results + tokens
                results.append((thread.tools.get(part.tool_use_id, "unknown"), tokens, -thread.carried))
        row.opening = last.opening if last else max(0, row.context - row.added)
        if results:
            row.new_results = results
            thread.holding.append(row)
        if row.usd:
            thread.carried += prompt_price(model, usage, row.at) / row.context
        thread.tools = {}
        for part in step.reply:
            thought = len(part.signature) // _SIGNATURE_BYTES_PER_TOKEN
            thread.thinking += thought
            row.thought += thought
            row.said += thought + int((len(part.text) + len(part.input)) / per_token)
            if part.type == "tool_use":
                thread.tools[part.id] = part.name
                if part.name in _NAMING_TOOLS or part.name.startswith("mcp__"):
                    self._reader.listings.note_call(
                        part.name, as_object(part.decoded().get("input")) if part.name in _NAMING_TOOLS else {}
                    )
        row.calls, thread.step, thread.row = tuple(thread.tools.values()), step, row


def scan(
    reader: Reader,
    steps: Iterable[Step],
    models: ModelTable,
    agent_type: str = "",
    keep: Callable[[str, Step], object] | None = None,
) -> Recorded:
    """`keep` is given each step, for a caller that needs the content too."""
    scanning = _Scan(reader, models)
    for step in steps:
        row = scanning.add(step)
        if keep:
            keep(row.id, step)
    for thread in scanning.threads.values():
        thread.settle()
    counts = {"records": reader.records, "torn_lines": reader.torn, "unknown_records": reader.unknown}
    types = dict.fromkeys(filter(None, scanning.threads), agent_type) if agent_type else {}
    used = sorted(thing.encode(errors="replace").decode() for thing in reader.listings.used)
    return Recorded(scanning.rows, scanning.folders, types, reader.subscription, reader.listings.sizes, used, counts)


def fullest(rows: Iterable[Row]) -> list[Row]:
    """Each reply once, in order of time, however many times it was stored. Its first record knows its thread best."""
    found: dict[str, Row] = {}
    for row in rows:
        known = found.setdefault(row.id, row)
        if known is not row:
            base, billed = (
                row if row.opening and not known.opening else known,
                max(known, row, key=lambda one: one.usage.output),
            )
            base.usage, base.usd, found[row.id] = billed.usage, billed.usd, base
    return sorted(found.values(), key=lambda row: row.at)
