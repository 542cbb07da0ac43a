"""Commands as users run them, each against a baseline timed in the same run."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from datetime import date, timedelta
from pathlib import Path
from statistics import median

from cachelane.core.bill import Bill
from cachelane.core.models import DEFAULT_MODEL
from cachelane.core.turn import Turn
from cachelane.core.usage import Usage
from cachelane.formats import export
from cachelane.simulate.chat import Chat
from cachelane.store import config as configs
from cachelane.store import database, ledger, paths
from cachelane.store.limits import own_meter
from cachelane.store.link import Daemon
from cachelane.store.models import load_models
from cachelane.store.readings import WINDOWS, Reading
from tests.helpers import CACHELANE, cli, free_port, set_config, write
from tests.test_history_pruning import Rows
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
    for record in recorded.records:
        if record["type"] == "assistant":
            record |= {"requestId": f"req_{record['message']['id']}", "version": "2.1.358"}
    return b"".join(json.dumps(record, separators=(",", ":")).encode() + b"\n" for record in recorded.records)


def hooks():
    set_config({"proxy.port": free_port()})
    transcript, session = Path.home() / "large.jsonl", session_bytes()
    transcript.write_bytes(
        b"".join(session.replace(b"SESSION", b"%d" % n) for n in range(100_000_000 // len(session) + 1))
    )
    payload = {"session_id": "s", "transcript_path": str(transcript)}
    cli("hook", "session-start", stdin=payload)
    try:
        events = "session-start", "pre-turn", "post-turn", "session-end"
        figures = {event: times_python(["hook", event], payload) for event in events}
        for event in "start", "prompt", "reply":
            told = {"event": event, "session_id": "s", "cwd": os.getcwd(), "login": "key", "model": DEFAULT_MODEL}
            figures[f"event {event}"] = times_python(["hook", "event"], told | {"usage": {"input_tokens": 50_000}})
        return figures | {"statusline": times_python(["statusline"], payload), "target": 4}
    finally:
        Daemon(configs.load()).ask("stop")


def prune():
    """The two events that stand between a prompt and its request, for a history of 350,000 tokens of real code."""
    set_config({"proxy.port": free_port()})
    code = "".join(path.read_text(encoding="utf-8") for path in sorted(Path(os.__file__).parent.glob("[a-z]*.py"))[:60])
    history = Rows()
    for number in range(250):
        history.say("assistant")
        history.use("Read", code[number * 3400 : (number + 1) * 3400], file_path=f"/p/{number % 90}.py")
        if number % 10 == 9:
            history.say("assistant", Chat(seed=number).text(20))
            history.say("user", "Go on.")
    facts = {"login": "key", "model": DEFAULT_MODEL, "size": 350_000, "cold": True}
    rows = {"cause": "prune", "messages": history.rows, "beside": history.beside}
    cli("hook", "event", stdin={"event": "start", "session_id": "first"} | facts)
    try:
        assert "messages" in cli("hook", "event", stdin={"event": "history", "session_id": "first"} | facts | rows)
        bare = []
        ours = []
        for number in range(15):
            known = facts | {"session_id": f"s{number}"}
            events = [
                json.dumps(known | fields).encode() for fields in ({"event": "prompt"}, {"event": "history"} | rows)
            ]
            bare.append(seconds([sys.executable, "-c", "pass"]))
            ours.append(sum(seconds([*CACHELANE, "hook", "event"], event) for event in events))
        return {"ms": round(1000 * median(ours)), "times_python": round(median(ours) / median(bare), 1), "target": 10}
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


def generated_history(folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    session = session_bytes()
    for number in range(size // len(session) + 1):
        (folder / f"{number}.jsonl").write_bytes(session.replace(b"SESSION", b"session-%06d" % number))
    return folder


def peak_mb(*arguments):
    """Of the command's largest process."""
    done = subprocess.run([sys.executable, "-c", PEAK, *CACHELANE, *arguments], capture_output=True, check=True)
    return int(done.stdout) // 1024


def history():
    """2 GB of transcripts, against ccusage if it is on the PATH, and otherwise against `json.loads` of each line."""
    folder = generated_history(Path(paths.claude("projects", "p")), 2_000_000_000)
    rival = [sys.executable, "-c", LOADS, str(folder)]
    if shutil.which("ccusage"):
        rival = ["ccusage", "claude", "daily", "--json", "--offline"]
    theirs = []
    ours = []
    for _ in range(3):
        shutil.rmtree(paths.home(), ignore_errors=True)
        theirs.append(seconds(rival))
        ours.append(seconds([*CACHELANE, "stats", "--by", "day"]))
    figures = {"against": rival[0], "intake (target 1.25)": round(median(ours) / median(theirs), 2)}
    for kind in "day", "block", "session", "project":
        view = median(seconds([*CACHELANE, "stats", "--by", kind, "--json"]) for _ in range(5))
        figures[f"--by {kind}, times as fast (target 10)"] = round(median(theirs) / view)
    shutil.rmtree(paths.home())
    return figures | {f"{command}_mb (target 150)": peak_mb(command, "--json") for command in ("stats", "audit")}


def audit():
    folder = generated_history(Path.home() / "transcripts", 200_000_000)
    loads = seconds([sys.executable, "-c", LOADS, str(folder)])
    command = [*CACHELANE, "audit", str(folder), "--json"]
    runs = {"no_replay (target 2)": ["--no-replay"], "replay (target 10)": [], "second_run": []}
    return {name: round(seconds([*command, *flags]) / loads, 2) for name, flags in runs.items()}


def limits():
    """200,000 turns of a subscriber in 60 days, four sessions at a time, with a reading at each rise of the meters."""
    chance, model, start = random.Random(1), load_models()[DEFAULT_MODEL], time.time() - 200_000 * 26

    def fill(db):
        meter = own_meter(db)
        for number in range(200_000):
            at, session = start + 26 * number, f"session{number // 400}-{number % 4}"
            usage = Usage(3, chance.randint(20_000, 300_000), 0, chance.randint(100, 5000), chance.randint(50, 900))
            turn = Turn(at, session, subscription=True)
            turn.set_prices(model, usage, Bill.of(model, usage))
            ledger.add_turn(db, turn)
            spans = WINDOWS.items()
            readings = [
                Reading(kind, 90 * ((at - start) % span) // span, at - (at - start) % span + span)
                for kind, span in spans
            ]
            meter.add(session, readings, at)

    write(fill)
    figures = {command: times_python(command.split()) for command in ("limits", "status", "status --limits")}
    figures["statusline"] = times_python(["statusline"], {"session_id": "session499-0"})
    slower = "report --no-open", "export --name a --out " + str(Path.home() / "a.csv")
    return (
        figures
        | {"target": 7}
        | {f"{command.split()[0]}_seconds": round(seconds([*CACHELANE, *command.split()]), 2) for command in slower}
    )


def tune():
    folder = generated_history(Path.home() / "transcripts", 87_000_000)
    first, second = (seconds([*CACHELANE, "tune", str(folder)]) for _ in range(2))
    return {"first_seconds": round(first, 2), "second_over_first": round(second / first, 3), "target": 0.1}


def rollup():
    """500 people, 250 days each, four sessions a day."""
    files = [str(Path.home() / f"{person}.csv") for person in range(500)]
    for person, path in enumerate(files):
        rows = [
            dict.fromkeys(export.COLUMNS, 1234)
            | {"person": f"p{person}", "project": f"app{(person + number) % 40}", "model": DEFAULT_MODEL}
            | {"api_equivalent": 0}
            | {"day": str(date(2026, 1, 1) + timedelta(number // 4)), "session": f"s{person:017}-{number:017}"}
            for number in range(1000)
        ]
        Path(path).write_bytes(export.render(rows, as_csv=True))
    reading = seconds(
        [sys.executable, "-c", "import csv, sys; [list(csv.reader(open(p))) and 0 for p in sys.argv[1:]]", *files]
    )
    ours = seconds([*CACHELANE, "rollup", *files])
    return {"seconds": round(ours, 2), "times_csv_reader": round(ours / reading, 1)}


def expand():
    """The MCP server's start and one call, on a transcript of 100 MB."""
    (path := Path(paths.claude("projects", "p", "s.jsonl"))).parent.mkdir(parents=True)
    session = session_bytes()
    path.write_bytes(b"".join(session.replace(b"SESSION", b"%d" % n) for n in range(100_000_000 // len(session) + 1)))
    set_config({"proxy.port": free_port(), "features.auto_proxy": False})
    os.environ["CLAUDE_CODE_SESSION_ID"], figures = "s", {}
    for arguments in {"search": "buffer config"}, {"search": "nowhere to be found"}, {"block_id": "toolu_3_7"}, {}:
        call = {"id": 1, "method": "tools/call", "params": {"name": "cachelane_expand", "arguments": arguments}}
        figures[json.dumps(arguments)] = round(seconds([*CACHELANE, "mcp"], json.dumps(call).encode() + b"\n"), 2)
    return figures | {"target_seconds": 1}
