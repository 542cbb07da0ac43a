"""Stands between the mod and the real hook, and makes each wait short by moving the session's clock past it.

Usage: hasty_hook.py FOLDER ARGUMENTS... The mod is woken every second, and the planner hears of that only while FOLDER
holds a file named `hurry`. A file named `away` holds seconds that pass before the next event, and one named `fail` the
event that gets no answer. With one named `cold only`, no prune is ordered in mid-turn.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
CACHELANE = [sys.executable, "-m", "cachelane.cli"]


def answer_to(event):
    if (folder / "fail").exists() and (folder / "fail").read_text() == event["event"]:
        sys.exit(1)
    kept = folder / "clock.json"
    ahead, due = json.loads(kept.read_text()) if kept.exists() else (0, None)
    if event["event"] == "wake" and not (folder / "hurry").exists():
        return {"wake_at": time.time() + 1}
    if event["event"] == "wake":
        ahead = max(ahead, due - event["at"])
    if (folder / "away").exists():
        ahead += float((folder / "away").read_text())
        (folder / "away").unlink()
    event |= {name: event[name] + ahead for name in ("at", "began_at") if name in event}
    answer = json.loads(subprocess.check_output([*CACHELANE, "hook", "event"], input=json.dumps(event).encode()))
    if event["event"] == "wake" and "look" not in answer and (folder / "hurry").read_text() == "once":
        (folder / "hurry").unlink()
    if event["event"] == "reply" and (folder / "cold only").exists():
        answer.pop("look", None)
    if answer.get("wake_at"):
        due = answer["wake_at"]
        answer["wake_at"] = time.time() + 0.3
    kept.write_text(json.dumps([ahead, due]))
    with open(folder / "events.jsonl", "a") as log:
        print(json.dumps([event, answer]), file=log)
    return answer


if sys.argv[2] != "hook":
    sys.exit(subprocess.call([*CACHELANE, *sys.argv[2:]]))
for line in sys.stdin.buffer:
    print(json.dumps(answer_to(json.loads(line))), flush=True)
