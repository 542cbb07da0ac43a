"""A session of the real Claude Code that has grown large, and whose pauses pass in seconds."""

import json
import sys
from pathlib import Path

from cachelane.store import paths
from tests.claude_code import SUMMARY, tool
from tests.helpers import ROOT, cli, set_config


class LongDay:
    """Installs, and makes the conversation look `extra` tokens larger, from its first reply until it is summarised."""

    EARLIER_USD = 8

    def __init__(self, claude, mock, home, extra=235_000, prunes_warm=True):
        self.claude = claude
        self.mock = mock
        self.home = home
        bill = mock.api.bill

        def larger(raw):
            usage, applied = bill(raw)
            is_under_way = b'"tools":[{' in raw and b'"role":"assistant"' in raw
            if is_under_way and b"This session is being continued" not in raw:
                usage = mock.api.bills[-1] = usage._replace(cache_read=usage.cache_read + extra)
            return usage, applied

        mock.api.bill = larger
        set_config({"compaction.when_large": False})
        if not prunes_warm:
            (home / "cold only").touch()
        cli("install")
        command = json.dumps([sys.executable, str(ROOT / "tests" / "hasty_hook.py"), str(home)])
        script = f"export const COMMAND = {command}\nexport const EVENT = ['hook', 'event']\n"
        script += "export const EVENTS = ['hook', 'events']\n"
        Path(paths.claude(*paths.PLUGIN, "hooks", "command.js")).write_text(script)

    @property
    def events(self):
        return [json.loads(line) for line in (self.home / "events.jsonl").read_text().splitlines()]

    @property
    def orders(self):
        return [answer["do"] for _, answer in self.events if "do" in answer]

    @property
    def summaries(self):
        return [request for request in self.mock.requests if SUMMARY in request.raw]

    def _spend(self, _):
        """The cap allows pings and a summary only in proportion to the bill."""
        usage = {"input_tokens": 1, "output_tokens": self.EARLIER_USD * 50_000}
        earlier = {"event": "reply", "role": "subagent", "model": "claude-opus-5-6", "usage": usage}
        cli("hook", "event", stdin=earlier | {"session_id": self.events[0][0]["session_id"]})
        return [tool("Bash", command="echo the code is QUARTZ-$((7000+71))")]

    def work(self, screen):
        screen.ask(self.claude, "Good morning")
        self.claude.main.append(self._spend)
        screen.ask(self.claude, "Fetch the code")

    def hurry(self):
        (self.home / "hurry").touch()

    def stop_hurrying(self):
        (self.home / "hurry").unlink(missing_ok=True)

    def hesitate(self, screen):
        """Keeps a draft in the prompt box for the time of one ping."""
        screen.type("hm", enter=False)
        (self.home / "hurry").write_text("once")
        screen.wait_for(lambda: any(event.get("role") == "ping" for event, _ in self.events))
        screen.type("\x15", enter=False)

    def leave(self, screen):
        """Stays away until the planner has let go, and its last order has reported back."""

        def is_over():
            events = self.events
            if not any(event["event"] == "wake" for event, _ in events):
                return False
            event, answer = events[-1]
            return not answer.get("wake_at") and "do" not in answer and event["event"] in ("wake", "reply")

        self.hurry()
        screen.wait_for(is_over)
        self.stop_hurrying()
