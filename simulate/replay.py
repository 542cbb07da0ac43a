"""Replays a recorded thread against the model of the API: sent direct, or through the real planner."""

from __future__ import annotations

from typing import NamedTuple

from cachelane.core.cache import Layout, PromptCache
from cachelane.core.models import Model
from cachelane.core.prompt import ONE_HOUR, Block, Prompt
from cachelane.core.reply import Reply
from cachelane.core.usage import Usage
from cachelane.planner import outcome
from cachelane.planner.accounting.lessons import Lessons
from cachelane.planner.forecast import references
from cachelane.planner.forecast.habits import HORIZON
from cachelane.planner.frozen import NOTHING_FROZEN
from cachelane.planner.moves import ping as keepalive
from cachelane.planner.planning import Planner
from cachelane.planner.state import Account, Conversation, Plan, Thread, Traits

EXPAND_CALL_TOKENS = 150


class Request(NamedTuple):
    prompt: Prompt
    reply: list[Block]
    model: Model
    scale: float
    at: float


class Direct:
    """Plain Claude Code, with every marker at one TTL."""

    def __init__(self, ttl: int) -> None:
        self._ttl, self._cache = ttl, PromptCache()

    def send(self, request: Request) -> float:
        """The request's input bill, in dollars."""
        layout = Layout(request.prompt)
        lookup = self._cache.send(layout, dict.fromkeys(request.prompt.markers, self._ttl), request.at)
        usage, ours = lookup.usage(layout, request.scale), int(request.prompt.own_tool_tokens * request.scale)
        return request.model.dollars(usage._replace(cache_read=max(0, usage.cache_read - ours)), request.at) or 0


class Proxied:
    """One thread through the planner. A reply that needs pruned text pays for fetching it back first."""

    def __init__(self, planner: Planner, traits: Traits) -> None:
        self._planner, self._traits, self._thread, self._account = planner, traits, Thread(""), Account()
        self._conversations: dict[str, Conversation] = {}
        self._said: set[bytes] = set()  # names in the model's own words, which are never pruned
        self._fetched: dict[str, int] = {}
        self.pings = self.pruned = self.refetches = 0

    def wait(self, until: float) -> float:
        """The dollars spent on pings from the last request until then."""
        planner, thread, spent = self._planner, self._thread, 0.0
        if not thread.plan or until - thread.plan.at < keepalive.soonest(planner):
            return spent
        while (now := keepalive.due(planner, thread)) < until:
            if ping := keepalive.decide(planner, thread, now):
                spent += outcome.pinged(thread, ping.plan, ping.plan.predicted).paid_usd or 0
                self.pings += 1
        return spent

    def finish(self) -> float:
        """A transcript does not say when its window closed, so pings are paid for until the planner gives up."""
        end = self._thread.plan.at + HORIZON if self._thread.plan else 0
        spent = self.wait(end)
        outcome.ended(self._planner.habits, self._thread, end)
        return spent

    def _conversation(self, request: Request) -> Conversation:
        prompt = request.prompt
        if not prompt.turn:  # compacted: of the cache, only the tools and system prompt still match
            self._said, self._fetched = set(), {}
            for conversation in self._conversations.values():
                conversation.frozen, conversation.cold_starts = NOTHING_FROZEN, 0
        if prompt.model not in self._conversations:
            self._conversations[prompt.model] = Conversation(
                request.model, self._account, Lessons(), scale=request.scale
            )
        return self._conversations[prompt.model]

    def send(self, request: Request) -> float:
        """The input bill of the request, with the pings before it and any refetch after it."""
        spent, habits = self.wait(request.at), self._planner.habits
        plan = self._planner.plan(self._conversation(request), request.prompt, self._traits, request.at)
        outcome.adopt(plan)
        reply = Reply()
        reply.whole, reply.usage = True, plan.predicted
        reply.calls = {block.ref: block.tool for block in request.reply if block.ref}
        reply.cleared_uses, reply.cleared_tokens = (
            plan.effect.cleared,
            int(plan.layout.edits.removed[-1] * request.scale),
        )
        record = outcome.accepted(habits, self._thread, plan)
        outcome.answered(habits, self._thread, plan, reply, record, pinged=False)
        self.pruned += record.pruned_blocks
        return spent + (record.paid_usd or 0) + self._refetch(plan, request)

    def _needed(self, plan: Plan, reply: list[Block]) -> set[str]:
        """The pruned uses that hold a line that the reply edits, or two names that it could find nowhere else."""
        index, pruned = plan.conversation.references, plan.effect.frozen.pruned
        needed, lost = set(), []
        for block in reply:
            if not block.text:
                continue
            names = references.names_in(block)
            if pruned:
                lost += [
                    use for name in names if name not in self._said and (use := index.holders.get(name, "")) in pruned
                ]
                needed |= {index.holder_of(block.path, line) for line in references.quoted_lines(block)}
            if block.tool not in references.WRITING_TOOLS:
                self._said.update(names)
        return {
            use for use in needed.union(lost if len(lost) > 1 else ()) if use in pruned and use not in self._fetched
        }

    def _refetch(self, plan: Plan, request: Request) -> float:
        needed = self._needed(plan, request.reply)
        if not needed and not self._fetched:
            return 0
        extra = Usage(cache_read=sum(self._fetched.values()))
        if needed:
            blocks = plan.prompt.blocks
            fetched = {
                use.id: int(blocks[use.result].tokens * request.scale) for use in plan.effect.pruned if use.id in needed
            }
            self._fetched |= fetched
            self.refetches += 1
            self._planner.habits.refetches += 1
            extra = extra._replace(output=EXPAND_CALL_TOKENS)
            extra = extra.plus(read=plan.predicted.prompt, written=sum(fetched.values()), long=plan.ttl == ONE_HOUR)
        dollars = request.model.dollars(extra, request.at) or 0
        self._account.add(request.model, request.model.rates.of_prompt(extra), 0)
        return dollars
