"""Turns a transcript into a row per reply: its bill, any cache rebuild and its cause, and what filled its context."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from msgspec import Struct

from cachelane.core import turn
from cachelane.core.bill import DOLLARS, prompt_price, quote, rebuild
from cachelane.core.models import Model, ModelTable
from cachelane.core.prompt import FIVE_MINUTES, IMAGE_TOKENS, ONE_HOUR
from cachelane.core.usage import NO_USAGE, Usage, lost_tokens
from cachelane.formats.transcript import Reader, Step
from cachelane.planner.accounting import causes
from cachelane.planner.accounting.observed import Previous, Sending

_SIGNATURE_BYTES_PER_TOKEN = 4  # the text of thinking is often left out, and its signature grows with it
_TRAVEL_SECONDS = 5  # between a record's time and its request reaching the cache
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
    token_usd: float = 0  # for one uncached input token
    cost_units: float = 0  # the prompt, counted in such tokens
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
    is_extra: bool = False  # work that was billed beside a reply


class Recorded(Struct, gc=False):
    """One transcript."""

    rows: list[Row]
    subscription: bool | None
    listed: dict[str, int]  # the things that fill every request, and their characters
    used: set[int]  # the marks of those that it used
    counts: dict[str, int]


class _Thread:
    def __init__(self) -> None:
        self.step: Step | None = None
        self.row: Row | None = None
        self.tools: dict[str, str] = {}  # of the last reply, by id
        self.has_thought = False
        self.thinking = 0
        self.carried = 0.0  # what one token has cost since the context began
        self.holding: list[Row] = []

    def settle(self) -> None:
        """The context ends, so what each of its results cost is known."""
        for row in self.holding:
            row.new_results = [
                (tool, tokens, tokens * (self.carried + start)) for tool, tokens, start in row.new_results
            ]
        self.holding = []
        self.carried = 0
        self.thinking = 0


def _clue(before: Step, last: Row, step: Step, model: Model, *, has_thought: bool) -> str:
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
    calls = {part.name for part in before.reply if part.type == "tool_use"}
    if "ToolSearch" in calls or "Skill" in calls:
        return turn.LOADED
    if has_thought and not calls and (usage.prompt < last.context or not model.keeps_thinking):
        return turn.OLD_THINKING
    return turn.IDLE_EXPIRY if step.at - before.at > last.ttl - _TRAVEL_SECONDS else ""


def _miss(before: Step, last: Row, step: Step, model: Model, ttl: int, *, has_thought: bool) -> causes.Miss:
    usage = step.billed.usage
    cached = min(last.context, last.usage.cache_read + last.usage.written)
    if not step.compacted and not lost_tokens(usage, cached):
        return causes.NO_MISS
    previous = Previous(
        model=model.name if step.model == before.model else before.model,
        cached=cached,
        warm_until=before.at + last.ttl,
        was_compacted=step.was_summarised,
    )
    clue = turn.PRUNE if step.compacted else _clue(before, last, step, model, has_thought=has_thought)
    return causes.name(previous, Sending(model, ttl), usage, step.at, clue)


class Scan:
    """`session` stands for records that name none. Measuring what fills the context takes a third of the time."""

    def __init__(self, reader: Reader, models: ModelTable, session: str, *, measures_context: bool = True) -> None:
        self._reader = reader
        self._models = models
        self._session = session
        self._measures_context = measures_context
        self._threads: dict[str, _Thread] = {}
        self._rows: list[Row] = []
        self._seen: set[str] = set()
        self.folders: dict[str, str] = {}  # by session

    def take_rows(self) -> list[Row]:
        for thread in self._threads.values():
            thread.settle()
        rows = self._rows
        self._rows = []
        return rows

    def add(self, step: Step) -> Row:
        first = step.first
        usage, context, extras = step.billed
        name = step.model
        model = self._models[name]
        if first.requestedModel:
            served = self._models.serving(first.requestedModel, name)
            if served.is_regional or served.prices != model.prices:
                name = served.name
            model = served
        prices = quote(model, usage, step.at)
        row = Row(step.id, step.at, first.sessionId or self._session, step.agent, name, usage, *prices, context)
        self._rows.append(row)
        for number, (other, part) in enumerate(extras):
            self._rows.append(_extra(row, number, self._models[other or name], part))
        if first.cwd and first.cwd != self.folders.get(row.session):
            self._note_folder(row.session, first.cwd)
        if context and row.id not in self._seen and usage is not NO_USAGE:
            self._seen.add(row.id)
            thread = self._threads.get(step.agent) or self._threads.setdefault(step.agent, _Thread())
            self._follow(thread, step, row, model)
        return row

    def _note_folder(self, session: str, folder: str) -> None:
        """The first stands, unless the session later moves up from it."""
        if session not in self.folders or self.folders[session].startswith((folder + "/", folder + "\\")):
            self.folders[session] = folder

    def _follow(self, thread: _Thread, step: Step, row: Row, model: Model) -> None:
        usage = row.usage
        last = thread.row
        if last and not usage.cache_write_5m and not usage.cache_write_1h:
            row.ttl = last.ttl
        elif usage.cache_write_1h > usage.cache_write_5m:
            row.ttl = ONE_HOUR
        # Nearly every request reads all that the last one cached.
        if last and thread.step and (step.compacted or usage.cache_read < last.context - last.usage.input):
            row.cause, lost = _miss(thread.step, last, step, model, row.ttl, has_thought=thread.has_thought)
            if lost and model.prices:
                row.cause_usd = DOLLARS.worth(rebuild(model, usage, lost), row.at)
        if self._measures_context:
            _measure_request(thread, step, row, model)
            self._measure_reply(thread, step, row, model)
        if not thread.has_thought and step.reply:
            thread.has_thought = step.reply[0].type == "thinking"
        thread.step = step
        thread.row = row

    def _measure_reply(self, thread: _Thread, step: Step, row: Row, model: Model) -> None:
        thread.tools = {}
        for part in step.reply:
            thought = len(part.signature) // _SIGNATURE_BYTES_PER_TOKEN
            thread.thinking += thought
            row.thought += thought
            row.said += thought + int((len(part.text) + len(part.input)) / model.chars_per_token)
            if part.type == "tool_use":
                thread.tools[part.id] = part.name
        row.calls = tuple(thread.tools.values())


def _extra(row: Row, number: int, model: Model, usage: Usage) -> Row:
    prices = quote(model, usage, row.at)
    return Row(f"{row.id} {number}", row.at, row.session, row.agent, model.name, usage, *prices, is_extra=True)


def _measure_request(thread: _Thread, step: Step, row: Row, model: Model) -> None:
    last = thread.row
    if last and (step.compacted or row.context < 0.6 * last.context):
        thread.settle()
    elif last:
        row.results = last.results
    row.compacted = step.compacted
    row.thinking = thread.thinking
    results = []
    for part in step.added:
        size = len(part.text) + len(part.content)
        is_picture = len(part.source) or (size > 20_000 and b'"base64"' in bytes(memoryview(part.content)[:200]))
        tokens = IMAGE_TOKENS if is_picture else int(size / model.chars_per_token)
        row.added += tokens
        if part.tool_use_id:
            row.results += tokens
            results.append((thread.tools.get(part.tool_use_id, "unknown"), tokens, -thread.carried))
    row.prompted = not results
    row.opening = last.opening if last else max(0, row.context - row.added)
    if results:
        row.new_results = results
        thread.holding.append(row)
    if row.usd:
        thread.carried += prompt_price(model, row.usage, row.at) / row.context


def scan(
    reader: Reader,
    steps: Iterable[Step],
    models: ModelTable,
    session: str = "",
    keep: Callable[[str, Step], object] | None = None,
) -> Recorded:
    """`keep` is given each step, for a caller that needs the content too."""
    scanning = Scan(reader, models, session)
    for step in steps:
        row = scanning.add(step)
        if keep:
            keep(row.id, step)
    counts = {"records": reader.records, "torn_lines": reader.torn, "unknown_records": reader.unknown}
    return Recorded(scanning.take_rows(), reader.subscription, reader.listings.sizes, reader.uses.marks, counts)


def fullest(rows: Iterable[Row]) -> list[Row]:
    """Each reply once, in order of time, however many times it was stored. Its first record knows its thread best."""
    found: dict[str, Row] = {}
    for row in rows:
        known = found.setdefault(row.id, row)
        if known is not row:
            first = row if row.opening and not known.opening else known
            billed = max(known, row, key=lambda one: one.usage.output)
            first.usage = billed.usage
            first.usd = billed.usd
            found[row.id] = first
    return sorted(found.values(), key=lambda row: row.at)
