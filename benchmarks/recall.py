"""How often one search answers a plain question, and how long a search takes, on generated sessions.

Each fact is planted among the standard library's own source and docstrings, and then summarised away. A question counts
as answered when its label is in the first 5,000 characters that come back.
"""

import ast
import json
import os
import random
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from tests.conversations import Conversation
from tests.helpers import free_port, set_config

ALLOWED_CHARACTERS = 5000
SEEDS = 1, 2, 3
FILLER_TURNS = 230
ASKING_WORDS = """a about am are be can did do does for how i in is many me much of on our say should tell that the to
user was we were what what's when where which who why with"""


def read_facts():
    blocks = Path(__file__).with_name("recall_questions.txt").read_text(encoding="utf-8").split("\n\n")[1:]
    return [[line.split(" ", 1) for line in block.splitlines()] for block in blocks]


class Filler:
    def __init__(self, seed):
        self.random = random.Random(seed)
        library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self.sources = {path.name: path.read_text(encoding="utf-8") for path in library if path.stat().st_size > 9000}
        nodes = [node for source in self.sources.values() for node in ast.walk(ast.parse(source))]
        docstrings = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        self.prose = [" ".join(text.split()) for text in docstrings if text and len(text) > 80]

    def output(self, lines):
        name = self.random.choice(list(self.sources))
        numbered = [f"{number}\t{line}" for number, line in enumerate(self.sources[name].splitlines(), 1)]
        start = self.random.randrange(max(1, len(numbered) - lines))
        return name, "\n".join(numbered[start : start + lines])

    def turn(self, chat):
        chat.prompt(self.random.choice(self.prose)[:300])
        name, text = self.output(90)
        chat.call("Read", text, file_path=f"/app/lib/{name}")
        name, text = self.output(20)
        chat.call("Bash", text, command=f"grep -n -A20 def lib/{name}")
        chat.reply("\n\n".join(self.random.sample(self.prose, 2)))


def plant(chat, kind, text):
    subject, _, output = text.replace("\\n", "\n").partition(" => ")
    if kind == "bash":
        chat.call("Bash", output, command=subject)
    elif kind == "read":
        chat.call("Read", output, file_path=subject)
    elif kind == "write":
        chat.call("Write", "File created successfully", file_path=subject, content=output)
    elif kind == "mention":
        chat.mention(subject, output)
    elif kind == "reject":
        chat.reject("ExitPlanMode", text, plan="See the plan file.")
    else:
        getattr(chat, kind)(text)


def session_with(facts, seed, filler_turns=FILLER_TURNS):
    filler = Filler(seed)
    scenes = [[] for _ in range(filler_turns)]
    for _, _, *steps in facts:
        scenes.append([step for step in steps if step[0] != "decoy"])
        scenes += 3 * [[text.split(" ", 1)] for kind, text in steps if kind == "decoy"]
    filler.random.shuffle(scenes)
    chat = Conversation(f"session-{seed}")
    for scene in scenes:
        if not scene:
            filler.turn(chat)
        for kind, text in scene:
            plant(chat, kind, text)
    chat.summarise()
    return chat


class Server:
    def __init__(self, chat):
        command = [sys.executable, "-m", "cachelane.cli", "mcp"]
        env = os.environ | {"CLAUDE_CODE_SESSION_ID": chat.session}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True)

    def expand(self, **arguments):
        call = {"id": 1, "method": "tools/call", "params": {"name": "cachelane_expand", "arguments": arguments}}
        print(json.dumps(call), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())["result"]["content"][0]["text"]

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.process.communicate()


def keywords(question):
    words = [word.strip("?,") for word in question.split()]
    return " ".join(word for word in words if word.lower() not in ASKING_WORDS.split())


def score(facts, phrase=str, filler_turns=FILLER_TURNS):
    """The user asks, and the model searches once."""
    missed = []
    sizes = []
    for seed in SEEDS:
        chat = session_with(facts, seed, filler_turns).write()
        with Server(chat) as server:
            for (_, question), (_, label), *_ in facts:
                asked = chat.prompt(question)
                with chat.path.open("a", encoding="utf-8") as file:
                    print(json.dumps(asked, ensure_ascii=False), file=file)
                found = server.expand(search=phrase(question))
                chat.rewind(asked)
                sizes.append(len(found))
                if label not in found[:ALLOWED_CHARACTERS]:
                    missed.append(question)
    return {
        "answered": f"{len(sizes) - len(missed)} of {len(sizes)}",
        "mean_characters": sum(sizes) // len(sizes),
        "missed": sorted(set(missed)),
    }


def timings(megabytes):
    """Seconds for the server's start and first search, and then for each further call."""
    filler = Filler(0)
    chat = Conversation(f"large-{megabytes}")
    for _ in range(100):
        filler.turn(chat)
    for _ in range(int(100 * megabytes * 1e6 / len(chat.bytes())) - 100):
        filler.turn(chat)
    call_id = chat.call("Bash", "done", command="make")
    chat.summarise()
    chat.write()
    calls = {
        "first_search": {"search": "What is the default buffer size?"},
        "next_search": {"search": "Why was the socket closed?"},
        "by_id": {"block_id": call_id},
    }
    figures = {}
    with Server(chat) as server:
        for name, arguments in calls.items():
            began = time.perf_counter()
            server.expand(**arguments)
            figures[name] = round(time.perf_counter() - began, 2)
    return figures


def questions():
    set_config({"proxy.port": free_port(), "features.auto_proxy": False})
    facts = read_facts()
    return {
        "tuning": score(facts[0::2]),
        "held_out": score(facts[1::2]),
        "held_out_as_keywords": score(facts[1::2], keywords),
        "held_out_in_30_mb": score(facts[1::2], filler_turns=11 * FILLER_TURNS),
        "seconds_at_3_mb": timings(3),
        "seconds_at_100_mb": timings(100),
    }
