"""Stands in for Claude Code and the mod, with a cache and a bill of its own."""

from cachelane.core.bill import DOLLARS
from cachelane.core.usage import read_usage

MODEL = "claude-opus-5-6"
TOOLS = {"Bash": 4000, "Read": 2000, "Agent": 5000, "ToolSearch": 1400, "Workflow": 5773, "ScheduleWakeup": 4705}
TTL_VARIABLE = "CLAUDE_CODE_PROMPT_CACHE_TTL"


class Client:
    """`facts` go with every event. `failure` is how the next order ends, if not well."""

    def __init__(self, rig, session="s", login="key", tools=TOOLS, **facts):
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
        self._cache = {}  # by model: the tokens, and until when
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

    def reply(self, grow=0, calls=()):
        self.size += grow
        return self.tell("reply", role="main", usage=self._bill(300, self.ttl), calls=list(calls))

    def work(self, size, turns=100, last_calls=()):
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
        if self.tell("history", cause=cause).get("cancel") or self.failure == "skipped":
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
        return self.tell("reply", role="compaction", usage=usage, size=0, client_usd=self.paid - before)

    def _ping(self, output):
        if self.failure:
            return self.tell("reply", role="ping", outcome=self.failure)
        usage = self._bill(output, self.ttl)
        if not usage["cache_read_input_tokens"]:
            self.cold_orders.append("ping")
        return self.tell("reply", role="ping", usage=usage)

    def pause(self, seconds=None, ping_output=1, **surroundings):
        """Obeys for so long, or until the planner lets go. Returns what was ordered meanwhile."""
        until = self.now + seconds if seconds else float("inf")
        self.done = []
        while (self.answer.get("wake_at") or float("inf")) < until:
            self.rig.sleep(max(1, self.answer.pop("wake_at") - self.now))
            if order := self.tell("wake", **surroundings).get("do"):
                self.done.append(order)
                self._ping(ping_output) if order == "ping" else self.summarise("plugin")
                self.failure = None
        if seconds:
            self.rig.sleep(max(0, until - self.now))
        return self.done
