"""Turns one transcript into a row per reply: its bill, any cache rebuild, and what each alternative would have cost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from cachelane.core import turn
from cachelane.core.models import Model, ModelTable
from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR
from cachelane.core.usage import TOKEN_CLASSES, Usage
from cachelane.formats.transcript import Reader, Step
from cachelane.planner.planning import Planner
from cachelane.planner.state import Traits
from cachelane.simulate.rebuilt import REWOUND, Rebuilder
from cachelane.simulate.replay import Direct, Proxied, Request

# An earlier auto-compaction: its window, the buffer that the client keeps free, and what a compaction leaves behind.
EARLY_WINDOW, COMPACTION_BUFFER, SUMMARY_TOKENS, AFTER_COMPACTION = 200_000, 33_000, 8_000, 50_000
LONGEST_STEP_MEMORY = 10_000  # reply ids remembered in a file, to notice one that is written again

COLUMNS = (
    *("id", "at", "model", "session", "project", "sub_agent", "long_ttl", "head", *TOKEN_CLASSES),
    *(f"{name}_usd" for name in TOKEN_CLASSES),
    *("cause", "cause_usd", "head_usd_per_char", "early_compaction_usd"),
    *("short_usd", "long_usd", "cachelane_usd", "pings", "pruned"),
)
Row = list[Any]


@dataclass(slots=True)
class _Thread:
    last: tuple[Step, Usage] | None = None
    ttl: int = FIVE_MINUTES
    compacted_away: int = 0  # tokens that an earlier auto-compaction would have dropped
    rebuilder: Rebuilder = field(default_factory=Rebuilder)
    short: Direct = field(default_factory=lambda: Direct(FIVE_MINUTES))
    long: Direct = field(default_factory=lambda: Direct(ONE_HOUR))
    proxied: Proxied | None = None
    row: Row | None = None


def _rebuild(thread: _Thread, step: Step, usage: Usage) -> tuple[str, int]:
    """Why this request wrote again what the last one had cached, and how many tokens."""
    if not thread.last:
        return "", 0
    before, cached = thread.last[0], thread.last[1].cache_read + thread.last[1].written
    lost = min(cached, usage.prompt) - usage.cache_read
    if step.compacted:
        return turn.COMPACTION, usage.written
    if not usage.written or lost < max(1024, 0.1 * cached):
        return "", 0
    if step.model != before.model:
        return turn.MODEL_SWITCH, lost
    if step.at - before.at > thread.ttl:
        return turn.IDLE_EXPIRY, lost
    if step.head != before.head:
        return turn.CHANGED_HEAD, lost
    return turn.EDITED_HISTORY if usage.prompt < REWOUND * thread.last[1].prompt else turn.UNKNOWN, lost


def _early_compaction(thread: _Thread, step: Step, usage: Usage, carry: float, model: Model) -> float:
    """The dollars that a smaller window would have saved on this request, at `carry` dollars a token."""
    if step.compacted or usage.prompt < thread.compacted_away + AFTER_COMPACTION // 2:
        thread.compacted_away = 0
    context = usage.prompt - thread.compacted_away
    if context <= EARLY_WINDOW - COMPACTION_BUFFER:
        return thread.compacted_away * carry
    thread.compacted_away = usage.prompt - AFTER_COMPACTION
    compaction = Usage(output=SUMMARY_TOKENS).plus(read=context, written=AFTER_COMPACTION, long=thread.ttl == ONE_HOUR)
    return thread.compacted_away * carry - (model.dollars(compaction, step.at) or 0)


class Scan:
    def __init__(self, reader: Reader, models: ModelTable, planner: Planner | None, subscription: bool | None) -> None:
        """Without a planner, nothing is replayed. `subscription` is None to judge the login from the transcript."""
        self._reader, self._models, self._planner, self._subscription = reader, models, planner, subscription
        self.called: set[str] = set()

    def rows(self, steps: Iterable[Step]) -> Iterator[Row]:
        threads: dict[str, _Thread] = {}
        seen: dict[str, None] = {}
        for step in steps:
            repeated = step.id in seen
            seen[step.id] = None
            if len(seen) > LONGEST_STEP_MEMORY:
                seen = dict.fromkeys(list(seen)[LONGEST_STEP_MEMORY // 2 :])
            if repeated:
                yield self._row(_Thread(), step, None)
                continue
            thread = threads.get(step.agent) or threads.setdefault(step.agent, _Thread())
            if thread.row:
                yield thread.row
            thread.row = self._row(thread, step, self._planner)
        for thread in threads.values():
            if thread.row and thread.proxied:
                pings = thread.proxied.pings
                thread.row[COLUMNS.index("cachelane_usd")] += thread.proxied.finish()
                thread.row[COLUMNS.index("pings")] += thread.proxied.pings - pings
            if thread.row:
                yield thread.row

    def _row(self, thread: _Thread, step: Step, planner: Planner | None) -> Row:
        usage, model = step.usage, self._models[step.model]
        self.called.update([str(raw.get("name")) for raw in step.reply if isinstance(raw, dict) and "name" in raw])
        cause, lost = _rebuild(thread, step, usage)
        if usage.written:
            thread.ttl = ONE_HOUR if usage.cache_write_1h > usage.cache_write_5m else FIVE_MINUTES
        row: Row = [step.id, step.at, step.model, step.session, step.project, bool(step.agent), thread.ttl == ONE_HOUR]
        row += step.head, *usage[:5]
        if prices := model.prices_for(usage, step.at):
            rates = prices.input, prices.read, prices.write_5m, prices.write_1h, prices.output
            write = prices.write_1h if thread.ttl == ONE_HOUR else prices.write_5m
            early = _early_compaction(thread, step, usage, (write if lost else prices.read) / 1e6, model)
            head = (prices.read if usage.cache_read else write) / 1e6 / model.chars_per_token
            row += [tokens * rate / 1e6 for tokens, rate in zip(usage, rates, strict=False)]
            row += cause, model.rebuild_dollars(usage, lost, step.at) if lost else 0, head, early
        else:
            row += *[None] * 5, cause, 0, 0, 0
        if usage.prompt:
            thread.last = step, usage
        return row + (self._replayed(thread, step, usage, planner) if planner and usage.prompt else [0] * 5)

    def _replayed(self, thread: _Thread, step: Step, usage: Usage, planner: Planner) -> Row:
        model = self._models[step.model]
        if not thread.proxied:
            # Older transcripts do not name the login, but only a subscription gets the 1-hour cache by default.
            guesses = self._subscription, self._reader.subscription, thread.ttl == ONE_HOUR
            subscription = next(guess for guess in guesses if guess is not None)
            thread.proxied = Proxied(planner, Traits(subscription=subscription, sub_agent=bool(step.agent)))
        prompt, proxied = thread.rebuilder.prompt(step, model, usage.prompt, step.model, thread.ttl), thread.proxied
        request = Request(prompt, thread.rebuilder.reply, model, thread.rebuilder.scale, step.at)
        pings, pruned = proxied.pings, proxied.pruned
        bills = [thread.short.send(request), thread.long.send(request), proxied.send(request)]
        return [*bills, proxied.pings - pings, proxied.pruned - pruned]
