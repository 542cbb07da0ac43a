"""Plays a session through the proxy too. That needs each prompt's blocks, so they are rebuilt from the transcript.

A transcript leaves out the tools, system prompt and reminders. Opaque blocks stand for those, and bring each request up
to its size.
"""

from __future__ import annotations

from collections.abc import Mapping

from cachelane.core import EXPAND_TOOL
from cachelane.core import prompt as prompts
from cachelane.core.bill import Bill
from cachelane.core.prompt import CHARS_PER_TOKEN, Block, History, Prompt
from cachelane.core.reply import Reply
from cachelane.core.usage import Billed, Usage
from cachelane.formats import transcript
from cachelane.planner import events, tuning
from cachelane.planner.accounting.observed import Role
from cachelane.planner.events import Cause
from cachelane.planner.forecast import references
from cachelane.planner.forecast.context import Context, Terms
from cachelane.planner.orders import Send
from cachelane.planner.session import Session
from cachelane.planner.state import Conversation, Ping, Plan, Traits
from cachelane.simulate.plugged import WithPlugin
from cachelane.simulate.replay import Profile, Step


class Rebuilder:
    def __init__(self) -> None:
        self._history, self._head, self._serial = History(), list[Block](), 0
        self.reply: list[Block] = []  # to the last prompt
        self.said: set[bytes] = set()  # names in the model's own words, which are never pruned
        self.fetched: set[str] = set()
        self.conversations: dict[str, Conversation] = {}

    def _opaque(self, role: str, tokens: float, tool: str = "") -> Block:
        self._serial += 1
        return Block("tool" if role == "tools" else "text", role, " ", max(1, int(tokens)), self._serial, tool=tool)

    def restart(self) -> None:
        """After a compaction, only the tools and system prompt still match the cache."""
        self._history, self.reply, self.said, self.fetched = History(), [], set(), set()
        self.conversations = {
            name: Conversation(old.model, cache=old.cache, scale=old.scale) for name, old in self.conversations.items()
        }

    def prompt(self, content: transcript.Step, terms: Terms, size: int) -> Prompt:
        tokens, added = (
            size * terms.model.chars_per_token / CHARS_PER_TOKEN,
            transcript.read_blocks("user", content.added),
        )
        if not self._head:
            prompts.append(self._head, self._opaque("tools", 1, EXPAND_TOOL))
            prompts.append(self._head, self._opaque("system", min(tokens / 2, tuning.HEAD)))
        history = History(self._history.blocks[:], self._history.uses[:])
        history.add_message(self._serial, self.reply)
        room, count = tokens - self._head[-1].upto - sum([block.tokens for block in added]), len(history.blocks)
        if count and history.blocks[-1].upto > 1.3 * max(room, 0) + 5000:  # a rewind, or the client's own clearing
            while count and (history.blocks[count - 1].upto > room or history.blocks[count - 1].role != "assistant"):
                count -= 1
            history = history.first(count)
        if (room := room - (history.blocks[-1].upto if history.blocks else 0)) > 200 or not added:
            added.append(self._opaque("user", room))
        history.add_message(self._serial, added)
        self._history, self.reply = history, transcript.read_blocks("assistant", content.reply)
        return Prompt(terms.model.name, 0, self._head, history, {-1: terms.ttl, len(history.blocks) - 1: terms.ttl})

    def needed(self, plan: Plan) -> set[str]:
        """The pruned uses that hold a line that the reply edits, or two names that it could find nowhere else."""
        index, pruned = plan.conversation.references, plan.effect.frozen.pruned
        needed, lost = set(), []
        for block in self.reply:
            names = references.names_in(block)
            if pruned:
                lost += [
                    use for name in names if name not in self.said and (use := index.holders.get(name, "")) in pruned
                ]
                needed |= {index.holder_of(block.path, line) for line in references.quoted_lines(block)}
            self.said.update(names)
        return {use for use in needed.union(lost if len(lost) > 1 else ()) if use in pruned} - self.fetched


class WithProxy(WithPlugin):
    """The proxy does the pruning, and a reply that needs pruned text pays for fetching it back first."""

    can_rewrite_history = False

    def __init__(self, profile: Profile, session: Session, content: Mapping[str, transcript.Step]) -> None:
        super().__init__(profile, session)
        self._content = content
        self._rebuilders: dict[str, Rebuilder] = {}
        self._hidden: dict[str, int] = {}  # by agent, the tokens that the API was spared, and so does not report

    def next_alarm(self) -> float:
        return min(super().next_alarm(), self.session.due)

    def alarm(self, terms: Terms, at: float) -> None:
        if super().next_alarm() <= at:
            super().alarm(terms, at)
        for ping in self.tell(events.Ticked(at)):
            if isinstance(ping, Ping):
                self.pay_bill(ping.plan.bill, at)
                self.pinged(ping.plan.agent, at + ping.plan.ttl * (not ping.probe))
                self.tell(events.Pinged(at, ping, 200, ping.plan.predicted))

    def is_full(self, step: Step, size: int) -> bool:
        return super().is_full(step, size - self._hidden.get(step.row.agent, 0))

    def compact(self, agent: str, terms: Terms, at: float, cause: Cause, pending: int = 0) -> Bill:
        self.contexts[agent].size -= self._hidden.pop(agent, 0)
        self._rebuilders[agent].restart()
        return super().compact(agent, terms, at, cause, pending)

    def send(self, step: Step, terms: Terms, context: Context, size: int) -> Usage:
        row, at, model = step.row, step.row.at, step.model
        rebuilder = self._rebuilders.get(row.agent) or self._rebuilders.setdefault(row.agent, Rebuilder())
        prompt, scale = rebuilder.prompt(self._content[row.id], terms, size), CHARS_PER_TOKEN / model.chars_per_token
        conversation = rebuilder.conversations.setdefault(model.name, Conversation(model, scale=scale))
        traits = Traits(subscription=self.profile.subscription, fast=step.speed_and_place.fast)
        plan = self._plan(events.Requested(at, row.agent, conversation, prompt, traits))
        self.session.handle(events.Sent(at, plan))
        removed = int(size * plan.layout.edits.removed[-1] / prompt.tokens(prompt.last))
        predicted = plan.lookup.usage(plan.layout, (size - removed) / plan.layout.total)
        usage = predicted._replace(
            output=step.output, fast=step.speed_and_place.fast, us_only=step.speed_and_place.us_only
        )
        reply = Reply(Billed(usage, usage.prompt), ((str(n), name) for n, name in enumerate(row.calls)), whole=True)
        reply.cleared_uses, reply.cleared_tokens = plan.effect.cleared, removed
        self.session.handle(events.Answered(at, self._plan(events.Accepted(at, plan, usage)), reply))
        self.pay(model, usage, at)
        self._hidden[row.agent] = removed
        context.send(terms._replace(ttl=plan.ttl), size, at)
        if needed := rebuilder.needed(plan):
            tokens = int(
                scale * sum(prompt.blocks[use.result].tokens for use in plan.effect.pruned if use.id in needed)
            )
            rebuilder.fetched |= needed
            self.pay_bill(terms.request(usage.prompt, usage.prompt, tuning.REREAD_OUTPUT), at)
            context.size += tokens
            self.outcome.refetches += 1
        self.report(Role.TURN, row.agent, model, usage, at, row.calls)
        return usage

    def _plan(self, event: events.Event) -> Plan:
        return next(order.plan for order in self.session.handle(event) if isinstance(order, Send))
