"""Stands between the mod and the real hook, and makes each wait short by moving the session's clock past it.

Usage: hasty_hook.py FOLDER ARGUMENTS... Waits are cut short only while FOLDER holds a file named `hurry`.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

folder, command = Path(sys.argv[1]), [sys.executable, "-m", "cachelane.cli", *sys.argv[2:]]
if "event" not in command:
    sys.exit(subprocess.call(command))
event, kept = json.load(sys.stdin), folder / "clock.json"
ahead, due = json.loads(kept.read_text()) if kept.exists() else (0, None)
if event["event"] == "wake":
    ahead = max(ahead, due - event["at"])
event |= {name: event[name] + ahead for name in ("at", "began_at") if name in event}
answer = json.loads(subprocess.check_output(command, input=json.dumps(event).encode()))
if answer.get("wake_at"):
    due = answer["wake_at"]
    answer["wake_at"] = time.time() + 2 if (folder / "hurry").exists() else due - ahead
kept.write_text(json.dumps([ahead, due]))
with open(folder / "events.jsonl", "a") as log:
    print(json.dumps([event, answer]), file=log)
print(json.dumps(answer))
