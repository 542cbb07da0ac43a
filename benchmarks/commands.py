"""Commands as users run them, each against a baseline timed in the same run."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.store import config as configs
from cachelane.store import database, ledger, paths
from cachelane.store.link import Daemon
from tests.helpers import CACHELANE, cli, free_port, set_config
from tests.test_shrinking import NOISY
from tests.transcripts import Transcript

PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL)"
PEAK += "; print(r.getrusage(-1).ru_maxrss)"
LOADS = (
    "import json, pathlib, sys\nfor p in pathlib.Path(sys.argv[1]).iterdir():\n for x in p.open('rb'): json.loads(x)"
)


def seconds(command, stdin=b""):
    start = time.perf_counter()
    subprocess.run(command, input=stdin, capture_output=True, check=True)
    return time.perf_counter() - start


def times_python(arguments, payload=None):
    pairs = []
    for _ in range(15):
        pairs.append(
            (seconds([sys.executable, "-c", "pass"]), seconds([*CACHELANE, *arguments], json.dumps(payload).encode()))
        )
        time.sleep(0.2)  # a hook's recorder runs on after it
    return round(median(ours for _, ours in pairs) / median(bare for bare, _ in pairs), 1)


def session_bytes():
    """A session of 150 turns, with a long pause now and then."""
    recorded = Transcript("SESSION")
    for number in range(150):
        recorded.turn(pause=700 if number % 25 == 24 else 8, lines=recorded.chat.random.randint(5, 200))
    return recorded.bytes()


def hooks():
    set_config({"proxy.port": free_port()})
    transcript, session = Path.home() / "large.jsonl", session_bytes()
    transcript.write_bytes(
        b"".join(session.replace(b"SESSION", b"%d" % n) for n in range(100_000_000 // len(session) + 1))
    )
    payload = {
        "session_id": "s",
        "transcript_path": str(transcript),
        "tool_name": "Bash",
        "tool_input": {"command": "make"},
    }
    payload["tool_response"] = {"stdout": NOISY * 10}
    cli("hook", "session-start", stdin=payload)
    try:
        events = "session-start", "pre-turn", "post-turn", "post-tool", "session-end"
        figures = {event: times_python(["hook", event], payload) for event in events}
        return figures | {"statusline": times_python(["statusline"], payload), "target": 4}
    finally:
        Daemon(configs.load()).ask("stop")


def queries():
    def fill(db):
        for number in range(1_000_000):
            session = f"session{number // 100}"
            if not number % 100:
                ledger.note_session(db, session, os.getcwd(), "")
            usage = Usage(3, 90_000, 2000, 0, 300)
            ledger.add_turn(
                db, Turn(start + 7 * number, session, model="m", message_id=f"msg_{number:024}", usage=usage)
            )

    start, writer = time.time() - 7_000_000, database.Writer()
    writer.write(fill)
    writer.close()
    commands = "stats", "stats --scope all", "stats --scope workspace --since 30d", "sessions", "explain"
    figures = {command: times_python(command.split()) for command in commands}
    return figures | {"target": 12, "database_mb": os.path.getsize(paths.own(paths.DATABASE)) >> 20}


def audit():
    (folder := Path.home() / "transcripts").mkdir()
    session, figures, written = session_bytes(), {}, 0
    command = [*CACHELANE, "audit", str(folder), "--json"]
    for size in 200_000_000, 2_000_000_000:
        while written * len(session) < size:
            (folder / f"{(written := written + 1)}.jsonl").write_bytes(session.replace(b"SESSION", b"%d" % written))
        if not figures:
            loads = seconds([sys.executable, "-c", LOADS, str(folder)])
            for name, flags in (
                ("no_replay (target 2)", ["--no-replay"]),
                ("replay (target 10)", []),
                ("second_run", []),
            ):
                figures[name] = round(seconds([*command, *flags]) / loads, 2)
    shutil.rmtree(paths.cache_folder())
    peak = subprocess.run([sys.executable, "-c", PEAK, *command], capture_output=True, check=True).stdout
    return figures | {"largest_process_mb_on_2_gb": int(peak) // 1024}
