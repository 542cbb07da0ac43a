"""Keeps a job within its budget. Each call in flight holds the most that it could cost, and the next waits for room.

A call starts only while the budget would outlast all of those before it. So the total passes the budget by at most the
one call that crosses it.
"""

from __future__ import annotations

import asyncio
import json
import math
from typing import Any, NamedTuple

from cachelane.core import words
from cachelane.core.bill import DOLLARS
from cachelane.core.models import Model, ModelTable
from cachelane.core.usage import Usage, as_object, as_objects, count

_FEWEST_BYTES_PER_TOKEN = 2
_HIDDEN_PROMPT_TOKENS = 1000  # what the API adds to describe tools
_FASTEST_TOKENS_PER_SECOND = 300
_SERVER_TOOLS = "advisor", "code_execution", "mcp_toolset", "web_fetch", "web_search"
_SERVER_WORK = "mcp_servers", "container", "fallbacks"
# With any of these, the prompt can be far larger than the body.
_CONTENT_ELSEWHERE = {"file", "url", "application/pdf"}


class Ceiling(NamedTuple):
    """The most that a call can be billed for."""

    model: Model
    usage: Usage
    is_known: bool  # not if the body cannot be read, or the API does work of its own

    def dollars(self, at: float) -> float:
        if not self.is_known or not self.model.prices:
            return math.inf
        return DOLLARS.price(self.model, self.usage, at)

    def unreported_dollars(self, reported: Usage | None, *, received_bytes: int, seconds: float, at: float) -> float:
        """What a reply that was cut short may have cost, beyond the usage that it had reported."""
        most_written = max(received_bytes / _FEWEST_BYTES_PER_TOKEN, seconds * _FASTEST_TOKENS_PER_SECOND)
        output = int(min(self.usage.output, most_written))
        unreported = reported.like(output=output) if reported else self.usage._replace(output=output)
        return DOLLARS.price(self.model, unreported, at)


def _has_content_elsewhere(blocks: object) -> bool:
    for block in as_objects(blocks):
        source = as_object(block.get("source"))
        if {str(source.get("type")), str(source.get("media_type"))} & _CONTENT_ELSEWHERE:
            return True
        if _has_content_elsewhere(block.get("content")):
            return True
    return False


def _has_server_work(request: dict[str, Any]) -> bool:
    has_server_tool = any(str(tool.get("type")).startswith(_SERVER_TOOLS) for tool in as_objects(request.get("tools")))
    return has_server_tool or any(request.get(field) for field in _SERVER_WORK)


def ceiling_of(body: bytes, models: ModelTable) -> Ceiling:
    try:
        request = as_object(json.loads(body))
        has_content_elsewhere = "thread" in request or _has_content_elsewhere(request.get("messages"))
    except (ValueError, RecursionError):
        request = {}
        has_content_elsewhere = False
    model = models[str(request.get("model") or "")]
    prompt = len(body) // _FEWEST_BYTES_PER_TOKEN + _HIDDEN_PROMPT_TOKENS
    usage = Usage(
        cache_write_1h=max(prompt, model.context) if has_content_elsewhere else prompt,
        output=count(request.get("max_tokens")),
        fast=request.get("speed") == "fast",
        us_only=request.get("inference_geo") == "us",
    )
    return Ceiling(model, usage, is_known="max_tokens" in request and not _has_server_work(request))


class Allowance:
    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._spent = 0.0
        self._held: list[float] = []
        self._why_closed = ""
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def refusal(self) -> str:
        """Why nothing more may be spent, if so."""
        if self._why_closed:
            return f"the budget cannot be kept, because {self._why_closed}"
        if self._spent >= self._budget:
            return f"the budget of {words.dollars(self._budget)} is spent ({words.dollars(self._spent)} so far)"
        return ""

    @property
    def _room(self) -> float:
        return self._budget - self._spent - sum(self._held)

    def spend(self, dollars: float) -> None:
        self._spent += dollars
        self._changed.set()

    def close(self, why: str) -> None:
        self._why_closed = self._why_closed or why
        self._changed.set()

    async def hold(self, dollars: float) -> bool:
        """Waits, in order of arrival, until a call may start. False if it never may."""
        async with self._queue:
            while not self.refusal and self._room <= 0:
                self._changed.clear()
                await self._changed.wait()
            if self.refusal:
                return False
            self._held.append(dollars)
            return True

    def hold_if_it_fits(self, dollars: float) -> bool:
        """For our own pings, which neither wait nor cross the budget."""
        if self.refusal or dollars > self._room:
            return False
        self._held.append(dollars)
        return True

    def release(self, dollars: float) -> None:
        self._held.remove(dollars)
        self._changed.set()
