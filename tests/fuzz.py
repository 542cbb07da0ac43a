"""Fuzz targets for the parsers that we wrote. `python -m tests.fuzz TARGET [libFuzzer options]` runs one."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import msgspec


def _view(request):
    prompt = request.prompt
    return [(b.chain, b.upto, b.message, b.slot) for b in (*prompt.head, *prompt.blocks)], prompt.uses, prompt.markers


def _chat():
    from cachelane.simulate.chat import Chat

    chat = Chat()
    chat.tools, chat.system = [{"name": "Read"}], ["é"]
    chat.say("user", "Hi")
    for _ in range(3):
        chat.answer(chat.call("Read", file_path="a"), "text")
    return chat


def request(data):
    from cachelane.formats.request import parse
    from cachelane.formats.rewrite import rewrite

    try:
        fresh = parse(data)
    except ValueError:
        return
    assert _view(parse(data, parse(_chat().body()))) == _view(fresh)
    expected = {key: value for key, value in json.loads(data).items() if key != "stream"} | {"max_tokens": 0}
    rewritten = rewrite(fresh, fresh.prompt.markers, {}, {"max_tokens": 0, "stream": None})
    assert json.dumps(json.loads(rewritten)) == json.dumps(expected)


def read_reply(chunks, kind="text/event-stream", encoding=""):
    from cachelane.formats.reply import ReplyReader

    reader = ReplyReader(kind, encoding)
    for chunk in chunks:
        reader.feed(chunk)
    reader.close()
    return {name: value for name, value in vars(reader).items() if not name.startswith("_")}


def reply(data):
    assert read_reply([data]) == read_reply([data[: len(data) // 2], data[len(data) // 2 :]])
    read_reply([data], "application/json")
    read_reply([data], encoding="gzip")


def transcript(data):
    from cachelane.core.models import Model, ModelTable
    from cachelane.formats.transcript import Reader
    from cachelane.history import recorded
    from cachelane.simulate import replay

    reader, models = Reader(), ModelTable(m=Model())
    found = recorded.scan(reader, reader.steps(data.split(b"\n")), models, "", None)
    assert len(msgspec.msgpack.decode(msgspec.msgpack.encode(found), type=recorded.Recorded).rows) == len(found.rows)
    profile = replay.Profile(False, 300)
    assert replay.Client(profile).play(replay.script(found.rows, models, profile)).usd >= 0


def history(data):
    from cachelane.formats.ancestry import Ancestry
    from cachelane.formats.lookup import Archive
    from cachelane.formats.originals import bounded

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "project", "s.jsonl")  # a fork's parent is looked for in the folders beside this one
        path.parent.mkdir()
        path.write_bytes(data)
        found = Archive(Ancestry().follow(str(path)))
        answers = [found.search("text"), found.prompts(0), found.out_of_view((), 0), found.whole("a.py", ())]
        assert all(bounded(answer, 0)["content"] for answer in answers if answer)


def _conversation():
    from tests.conversations import Conversation

    chat = Conversation()
    chat.prompt("text")
    chat.mention("a.py", "text")
    chat.prune(chat.call("Read", [{"type": "text", "text": "text"}], file_path="a.py"))
    chat.interject("text")
    chat.summarise(messagesSummarized=1, preservedMessages={"anchorUuid": "", "uuids": ["u"]})
    return chat


def export(data):
    from cachelane.formats.export import parse

    for as_csv in True, False:
        with contextlib.suppress(ValueError):
            assert all(line.requests >= 0 and len(line.day) == 10 for line in parse(data, as_csv=as_csv))


def event(data):
    from cachelane.core.config import Config
    from cachelane.core.models import ModelTable
    from cachelane.planner.session import Session
    from cachelane.planner.state import Knowledge
    from cachelane.proxy import plugin

    session = Session("s", Knowledge(Config(), models := ModelTable()))
    for line in data.splitlines():
        try:
            raw = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(raw, dict) and (found := plugin.event_of(raw, models, 1.8e9)):
            json.dumps(plugin.answer(session.handle(found)), allow_nan=False)


class _Tools:
    def call(self, name, arguments, call_id):
        return {}


def mcp(data):
    from cachelane.hooks.mcp import respond

    answer = respond(data, _Tools)
    assert answer is None or "\n" not in json.dumps(answer, allow_nan=False)


def seeds():
    from cachelane.formats.export import COLUMNS, render
    from cachelane.simulate.api import Api
    from tests.transcripts import Transcript

    chat, row = _chat(), dict.fromkeys(COLUMNS, 1) | dict.fromkeys(COLUMNS[:5], "2027-01-04")
    usage = {"cache_creation_input_tokens": 150_000, "output_tokens": 9}
    events = [
        {
            "event": "start",
            "login": "key",
            "model": "m",
            "ttl": "5m",
            "window": 1,
            "tools": {"Workflow": 9},
            "fixed": [],
        },
        {"event": "reply", "role": "main", "model": "m", "usage": usage, "calls": [], "agent": None, "at": 1.8e9},
        {"event": "wake", "at": 1.8e9 + 265, "proxied": False},
    ]
    return {
        "export": render([row], as_csv=True) + render([row], as_csv=False),
        "event": "\n".join(map(json.dumps, events)).encode(),
        "request": chat.body(),
        "reply": Api(lambda: 0).answer(chat.body(), lambda: [chat.call("Read")])[2],
        "transcript": Transcript(model="m").turns(3, lines=1).turn(pause=900, lines=1).bytes(),
        "history": _conversation().bytes(),
        "mcp": b'{"id":1,"method":"tools/call","params":{"name":"cachelane_stats","arguments":{},"_meta":{}}}',
    }


TARGETS = {
    "request": request,
    "reply": reply,
    "transcript": transcript,
    "mcp": mcp,
    "export": export,
    "event": event,
    "history": history,
}

if __name__ == "__main__":
    import atheris

    name, *options = sys.argv[1:]
    with atheris.instrument_imports(include=["cachelane"]):
        TARGETS[name](seed := seeds()[name])
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "seed").write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, f"-artifact_prefix={tempfile.gettempdir()}/", *options], TARGETS[name])
        atheris.Fuzz()
