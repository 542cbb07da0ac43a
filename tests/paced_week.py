"""A subscriber's made-up week, played through the plugin's events. The client obeys, and the meter follows.

It assumes that the same prompts are sent whatever `pace` does, on weekdays from 9 to 18, and that a limit that has run
out stops the work. At xhigh effort, 40% of a prompt's use is the main thread's output, 15% an Explore agent and 3%
suggestions. Each level of effort less takes a quarter off the output, and the small model costs a fortieth.
"""

import random
import time

from cachelane.core.week import DAY, HOUR, WEEK, midnight
from tests.plugin_client import MODEL, Client

PROMPTS_A_DAY = 18
_OUTPUT_AT = {"max": 4 / 3, "xhigh": 1, "high": 0.75, "medium": 0.75**2}
_TOKENS_A_POINT = 400_000


class Subscriber(Client):
    """`used` is the weekly meter, in percent."""

    def __init__(self, rig, resets_at, used=0.0, effort="xhigh", **options):
        self.used = used
        self.resets_at = resets_at
        self.effort = effort
        self.other_windows = []
        self.notices = []
        self.steps = []  # at each prompt
        super().__init__(rig, login="subscription", tools={}, **options)

    def tell(self, event, **fields):
        meter = [{"kind": "seven_day", "percentUsed": int(self.used), "resetsAt": self.resets_at}]
        said = super().tell(event, limits=[*meter, *self.other_windows], **fields)
        if "notice" in said:
            self.notices.append(said["notice"])
        return said

    def _reply(self, written, spoken=0.0, model=MODEL, **fields):
        self.rig.sleep(5)
        self.used += (written + spoken) / (40 if "haiku" in model else 1)
        usage = {"input_tokens": int(written * _TOKENS_A_POINT), "output_tokens": int(spoken * _TOKENS_A_POINT / 5)}
        self.tell("reply", usage=usage, model=model, selected=self.facts["model"], **fields)

    def prompt(self, points=0.1):
        """`points` is what it would use with no step taken. Returns the steps: quiet, small model, and the effort."""
        self.tell("prompt")
        lowered = self.answer.get("effort") or {"levels": {}}
        effort = lowered["levels"].get(self.effort, self.effort)
        is_small = False
        if self.answer.get("ask_at_spawn"):
            is_small = self.tell("spawn", agent_type="Explore", source="built-in").get("model") == "haiku"
        reader = "claude-haiku-5-5" if is_small else MODEL
        self._reply(0.15 * points, model=reader, role="subagent", agent=f"a{len(self.steps)}", agent_type="Explore")
        is_quiet = self.answer.get("quiet", False)
        written = points * (0.42 if is_quiet else 0.45)
        self._reply(
            written,
            0.4 * points * _OUTPUT_AT[effort],
            model=self.facts["model"],
            role="main",
            effort=effort,
            chosen_effort=self.effort,
        )
        self.steps.append((is_quiet, is_small, effort))
        return self.steps[-1]


def next_monday(rig):
    now = rig.mock.clock.now()
    return midnight(now, 7 - time.localtime(now).tm_wday)


def play(rig, demand, seed=1):
    """`demand` is the week's use with no step taken, in percent. Returns the user, and the share of the work done."""
    chance = random.Random(seed)
    monday = next_monday(rig)
    rig.sleep(monday - rig.mock.clock.now())
    user = Subscriber(rig, resets_at=monday + WEEK)
    sizes = [chance.expovariate(1) for _ in range(5 * PROMPTS_A_DAY)]
    for number, size in enumerate(sizes):
        if user.used >= 100:
            return user, sum(sizes[:number]) / sum(sizes)
        day, of_the_day = divmod(number, PROMPTS_A_DAY)
        rig.sleep(monday + day * DAY + (9 + 9 * of_the_day / PROMPTS_A_DAY) * HOUR - user.now)
        user.prompt(demand * size / sum(sizes))
    return user, 1.0
