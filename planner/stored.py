"""The stored form of what the planner remembers. Each value carries a version, and is checked when it is read."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import msgspec

from cachelane.core.cache import CacheState, PromptCache
from cachelane.core.models import COMPACTION_BUFFER
from cachelane.planner.accounting.lessons import CONTEXT_EDITING, Lessons
from cachelane.planner.forecast.habits import NOBODY, Habits
from cachelane.planner.frozen import CLEAR, RULES, SHRINK, STUB, Decision, Frozen
from cachelane.planner.pause import Pause
from cachelane.planner.state import MAIN, Conversation, SessionState

VERSION = 3  # 0.1.0 wrote none


class Damaged(ValueError):
    """The message says how, and quotes nothing."""


@dataclass(slots=True)
class Remembered:
    """The stored part of a conversation."""

    cache: CacheState
    scale: float
    text_scale: float
    pruned_scale: float
    sent: tuple[int, int]
    last_at: float
    pruned: int

    def __post_init__(self) -> None:
        if self.scale <= 0 or min(self.text_scale, self.pruned_scale) < 0:
            raise ValueError("a scale is not positive")

    @staticmethod
    def of(conversation: Conversation) -> Remembered:
        return Remembered(conversation.cache.state(), *(getattr(conversation, f.name) for f in fields(Remembered)[1:]))

    def restore(self, conversation: Conversation) -> None:
        conversation.cache = PromptCache(*self.cache)
        for field in fields(self)[1:]:
            setattr(conversation, field.name, getattr(self, field.name))


T = TypeVar("T", Habits, Lessons, SessionState, Remembered)


def dump(value: Habits | Lessons | SessionState | Remembered) -> str:
    if isinstance(value, SessionState):  # a sub-agent that has finished needs nothing more
        threads = {name: thread for name, thread in value.threads.items() if name == MAIN or thread.waiting != NOBODY}
        value = SessionState(value.account, value.client, threads)
    return f'{{"version":{VERSION},{msgspec.json.encode(value).decode()[1:]}'


def _from_version_1(kind: type[T], old: dict[str, Any]) -> dict[str, Any]:
    if kind is Habits:
        return {"late_waits": 0, "late_returns": 0, "sessions": 0, "callers": {}} | old
    if kind is Lessons:  # its stand-downs had no end, and some rested on no evidence, so each gets another try
        proven = [CONTEXT_EDITING] if old.get("editing_has_worked") else []
        return {"rests": {}, "strikes": {}, "proven": proven}
    kept = {name: value for name, value in old.items() if name not in ("unaided_cache", "cold_starts")}
    return {"text_scale": 0, "pruned_scale": 0, "pruned": -1} | kept


def _session_from_version_2(old: dict[str, Any]) -> dict[str, Any]:
    client = old["client"]
    client["compacts_at"] = max(0, client["window"] - COMPACTION_BUFFER)
    client["switches"] = {
        "chose_ttl": "promptCacheTtl" in client["fixed"],
        "chose_window": "autoCompactWindow" in client["fixed"],
        "auto_compaction": not client["never_compacts"],
    }
    for thread in old["threads"].values():
        thread["pause"] = (Pause.CLOSED if thread["settled"] else Pause.OPEN).value
        thread["speed_and_place"] = thread["form"]
        thread["baseline"]["compacted_alone"] = thread["baseline"]["alone"]
    return old


def load(kind: type[T], text: object) -> T:
    try:
        raw = msgspec.json.decode(text, type=dict[str, Any])  # type: ignore[call-overload]
        if (version := raw.pop("version", 1)) == 1:
            raw = _from_version_1(kind, raw)
        elif version == 2:
            raw = _session_from_version_2(raw) if kind is SessionState else raw
        elif version != VERSION:
            raise Damaged("it is from another release")
        if raw.keys() != {field.name for field in fields(kind)}:
            raise Damaged("a field is missing or unknown")
        return msgspec.convert(raw, kind)
    except (msgspec.MsgspecError, AttributeError, KeyError, TypeError, UnicodeError) as error:
        raise Damaged("it is not what CacheLane wrote") from error


_Cuts = list[tuple[int, int, str]]
_RECIPES: dict[str, Any] = {
    RULES: tuple[tuple[list[str], list[str]], list[None]],
    **dict.fromkeys((CLEAR, STUB, SHRINK), tuple[list[_Cuts], list[tuple[int, int, str, str, str]]]),
}


def frozen_from(rows: list[tuple[str, str, str, Any]]) -> Frozen:
    """Each row has a decision's kind, tool-use id, hash and recipe."""
    try:
        decisions = []
        for kind, use, source, recipe in rows:
            stages, references = msgspec.convert(json.loads(recipe), _RECIPES[kind])
            decisions.append(Decision(kind, use, source=source, stages=stages, references=references))
        return Frozen.of(decisions)
    except (msgspec.MsgspecError, KeyError, TypeError, ValueError) as error:
        raise Damaged("a decision is not what CacheLane wrote") from error
