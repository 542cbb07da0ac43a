"""Stands in for Claude Code and the mod, with a cache and a bill of its own."""

import itertools
import json

from cachelane.core.bill import DOLLARS
from cachelane.core.usage import read_usage

MODEL = "claude-opus-5-6"
TOOLS = {"Bash": 4000, "Read": 2000, "Agent": 5000, "ToolSearch": 1400, "Workflow": 5773, "ScheduleWakeup": 4705}
TTL_VARIABLE = "CLAUDE_CODE_PROMPT_CACHE_TTL"
MOST_WAKINGS = 1000  # in one pause


class Client:
    """`facts` go with every event. `failure` is how the next order ends, if not well."""

    def __init__(self, rig, session="s", login="key", tools=TOOLS, is_prunable=False, **facts):
        self.is_prunable = is_prunable
        self._serial = 0
        self.rig = rig
        self.session = session
        self.facts = {"login": login, "model": MODEL, "window": 400_000} | facts
        self.size = 0
        self.answer = {}
        self.env = {}
        self.done = []
        self.cold_orders = []
        self.failure = None
        self.paid = 0
        self.prunes = 0
        self._owes_history = False
        self._cache = {}  # by model: the tokens, and until when
        self.rows = []
        self.tell("start", tools=tools)

    @property
    def now(self):
        return self.rig.mock.clock.now()

    @property
    def ttl(self):
        own = self.facts.get("settings", {}).get(
            "promptCacheTtl", "5m" if self.facts["login"] != "subscription" else "1h"
        )
        return self.env.get(TTL_VARIABLE, own)

    def tell(self, event, **fields):
        known = {"size": self.size, "held": list(self.env), "setup": self.facts["model"]} | self.facts
        said = self.rig.event(event, self.session, **known | fields)
        self.answer |= said
        if said.get("look"):
            return said | self.tell("history", cause="look", agent=said["agent"], messages=self.rows)
        self._owes_history = self._owes_history or "prune" in said
        self.env = {name: value for name, value in (self.env | said.get("env", {})).items() if value}
        return said

    def _bill(self, output, ttl):
        model = self.facts["model"]
        cached, until = self._cache.get(model, (0, 0))
        read = min(cached, self.size) if self.now <= until else 0
        self._cache[model] = self.size, max(until, self.now + (3600 if ttl == "1h" else 300))
        written = {f"ephemeral_{ttl}_input_tokens": self.size - read}
        usage = {"cache_read_input_tokens": read, "cache_creation": written, "output_tokens": output}
        self.paid += DOLLARS.price(self.rig.service.knowledge.models[model], read_usage(usage), self.now)
        return usage

    def _add_row(self, role, text="", **tool_parts):
        self._serial += 1
        self.rows.append({"role": role, "text": text, "toolUses": [], "handle": str(self._serial)} | tool_parts)

    def _grow(self, tokens):
        """By a tool's output if the history is prunable, and otherwise by the model's own words."""
        filler = "word " * (tokens // 2)
        if self.is_prunable:
            call = f"toolu_{self._serial:08}"
            self._add_row("assistant", toolUses=[{"tool_use_id": call, "tool": "Bash", "input": {"command": "make"}}])
            self._add_row("user", toolResults=[{"tool_use_id": call, "text": filler}])
        else:
            self._add_row("assistant", filler)
        self.size += tokens

    def hand_over(self, cause):
        """Returns the answer, and takes any new history in it."""
        said = self.tell("history", cause=cause, messages=self.rows)
        if "messages" in said:
            known = {row["handle"]: row for row in self.rows}
            before = len(json.dumps(self.rows))
            self.rows = [known.get(row.get("handle")) or row | {"handle": str(row)} for row in said["messages"]]
            self.size = max(20_000, self.size - (before - len(json.dumps(self.rows))) * 2 // 5)
            self._cache = {}
            self.prunes += 1
        return said

    def reply(self, grow=0, calls=()):
        self._grow(grow)
        if self._owes_history:
            self._owes_history = False
            self.size -= grow  # the client knows only the size of its last request
            self.hand_over("prune")
            self.size += grow
        return self.tell("reply", role="main", usage=self._bill(300, self.ttl), calls=list(calls))

    def work(self, size, turns=100, last_calls=()):
        self._add_row("user", "Please go on.")
        self.tell("prompt")
        opening = 0 if self.size else 20_000
        step = (size - self.size - opening) // turns
        for turn in range(turns):
            self.rig.sleep(5)
            self.reply(step + (0 if turn else opening), ["Bash"] if turn < turns - 1 else last_calls)
        if not last_calls:
            self.tell("rest")
        return self

    def summarise(self, cause):
        said = self.hand_over(cause)
        if "messages" in said:
            return said
        if said.get("cancel") or self.failure == "skipped":
            return self.tell("reply", role="compaction", outcome="skipped")
        before = self.paid
        usage = self._bill(8000, "5m")
        if cause == "plugin" and not usage["cache_read_input_tokens"]:
            self.cold_orders.append("compact")
        if self.failure == "failed":
            self._bill(8000, "5m")  # the client tries again, and reports the usage of neither
            return self.tell("reply", role="compaction", outcome="failed", client_usd=self.paid - before)
        self._cache = {}
        self.size = 40_000
        self.rows = self.rows[:1]
        return self.tell("reply", role="compaction", usage=usage, size=0, client_usd=self.paid - before)

    def _ping(self, output):
        if self.failure:
            return self.tell("reply", role="ping", outcome=self.failure)
        usage = self._bill(output, self.ttl)
        if not usage["cache_read_input_tokens"]:
            self.cold_orders.append("ping")
        return self.tell("reply", role="ping", usage=usage)

    def first_order(self):
        self.rig.sleep(265)
        said = self.tell("wake")
        return self.tell("wake") if said.get("look") else said

    def pause(self, seconds=None, ping_output=1, **surroundings):
        """Obeys for so long, or until the planner lets go. Returns what was ordered meanwhile."""
        until = self.now + seconds if seconds else float("inf")
        self.done = []
        wakings = itertools.count()
        while (self.answer.get("wake_at") or float("inf")) < until:
            assert next(wakings) < MOST_WAKINGS, "the planner never lets go"
            self.rig.sleep(max(1, self.answer.pop("wake_at") - self.now))
            if order := self.tell("wake", **surroundings).get("do"):
                self.done.append(order)
                self._ping(ping_output) if order == "ping" else self.summarise("plugin")
                self.failure = None
        if seconds:
            self.rig.sleep(max(0, until - self.now))
        return self.done
