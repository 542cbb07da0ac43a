import asyncio
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from types import SimpleNamespace

from cachelane.cli.demo_run import pass_time
from cachelane.proxy.clock import Clock
from cachelane.proxy.loop import new_loop
from cachelane.proxy.server import Server
from cachelane.proxy.service import Service
from cachelane.simulate.api import CLEARED, Api, blocks_of
from cachelane.simulate.chat import Chat
from cachelane.store import config as configs
from cachelane.store import database, link, paths, recall, stats
from cachelane.store.scope import Scope

ROOT = Path(__file__).resolve().parent.parent
OLDER = "claude-opus-4-8"  # does not check prefixes
DONE = [{"type": "text", "text": "done"}]
PLAN_LOGIN = {"x-api-key": None, "authorization": "Bearer sk-ant-oat01-made-up"}
HOME_VARIABLES = "HOME", "USERPROFILE", "LOCALAPPDATA", "WIN_PD_OVERRIDE_LOCAL_APPDATA"  # the last is platformdirs'
UNDER_WINE = sys.platform == "win32" and "WINEPREFIX" in os.environ
CACHELANE = [sys.executable, "-m", "cachelane.cli"]


def free_port():
    """Below the ports that a system hands out, so that no mock is given it before it is used."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def wait_until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


@contextmanager
def running(command, **options):
    """Popen's own `with` would wait for ever for a process that a failed test has left running."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def cli(*arguments, stdin="", status=0, env=None):
    data = stdin if isinstance(stdin, bytes) else (stdin if isinstance(stdin, str) else json.dumps(stdin)).encode()
    command = [*CACHELANE, *map(str, arguments)]
    done = subprocess.run(command, input=data, capture_output=True, timeout=120, env=os.environ | (env or {}))
    output = (done.stdout + done.stderr).decode().replace(os.linesep, "\n")
    assert done.returncode == status, output
    assert "Traceback" not in output, output
    return output


def cli_json(*arguments, **options):
    return json.JSONDecoder().raw_decode(cli(*arguments, "--json", **options))[0]  # warnings may follow


def set_config(changes):
    configs.save(configs.load().changed(changes))


def totals():
    return database.read(lambda db: stats.summary(db, Scope()))


def stood_down():
    stored = database.read(lambda db: recall.all_of(db, recall.LESSONS))
    return {name for text in stored.values() for name, rest in json.loads(text)["rests"].items() if rest["until"]}


def own_files_content():
    folders = Path(paths.home()), Path(paths.cache_folder())
    stored = [path for folder in folders for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert stored, "nothing was stored, so nothing could have leaked"
    return b"".join(path.read_bytes() for path in stored)


def post(port, body, headers=(), path="/v1/messages?beta=true", method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, body, {key: value for key, value in dict(headers).items() if value})
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, body=response.read())
    finally:
        connection.close()


def unmarked(value):
    """A request's content, `cache_control` aside."""
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


def marker_ttls(body):
    blocks = [*body.get("tools", []), *body.get("system", []), *(b for m in body["messages"] for b in m["content"])]
    return [b["cache_control"].get("ttl", "5m") for b in blocks if isinstance(b, dict) and "cache_control" in b]


def results(body):
    return {block["tool_use_id"]: block["content"] for block in blocks_of(body, "tool_result")}


def clearing(body):
    edits = body.get("context_management", {}).get("edits", [])
    return next((edit for edit in edits if edit["type"].startswith("clear_tool_uses")), None)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in {"content-type": "application/json", **dict(headers), "content-length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def fail(self, status, message="no"):
        self.reply(status, json.dumps({"type": "error", "error": {"type": "error", "message": message}}).encode())

    def start_stream(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def as_the_api(self):
        mock = self.server
        if not self.path.split("?")[0].endswith("/v1/messages"):
            return self.reply(200, b'{"input_tokens": 1}')
        with mock.lock:
            status, kind, body = mock.api.answer(self.raw, lambda: mock.model(self))
            if status == 200:
                self.record.usage, self.record.seen = mock.api.bills[-1], mock.api.seen
        return self.reply(status, body, {"content-type": kind})

    def do_POST(self):
        mock, self.raw = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        self.record = Received(self, mock.clock.now())
        mock.requests.append(self.record)
        (mock.script.pop(0) if mock.script else mock.default)(self)

    do_GET = do_HEAD = do_PUT = do_DELETE = do_CONNECT = do_POST


class Received:
    def __init__(self, handler, at):
        self.raw, self.headers, self.path, self.method = handler.raw, handler.headers, handler.path, handler.command
        self.at, self.connection = at, handler.client_address

    @property
    def json(self):
        return json.loads(self.raw)


class Mock(ThreadingHTTPServer):
    """Answers as the API does, unless `script` holds functions of the handler to answer the next requests with."""

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.clock, self.lock = Clock(), threading.Lock()
        self.api, self.default = Api(lambda: self.clock.now()), Handler.as_the_api
        self.requests, self.script, self.replies = [], [], []
        self.model = lambda handler: self.replies.pop(0) if self.replies else DONE
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        """HTTPServer's looks up this machine's name, which can take half a minute on macOS."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    @property
    def last(self):
        return self.requests[-1]

    @property
    def pings(self):
        return [request for request in self.requests if b'"max_tokens":0' in request.raw]


class Rig:
    """The real service, in this process and on the mock's clock. Its loop runs only while a test waits on it."""

    def __init__(self, mock):
        self.mock, self.loop = mock, new_loop()

    def __enter__(self):
        self.service = Service(configs.load_or_last_good(), {}, self.mock.clock)
        self.service.routing.token = link.read_token()
        self.server = Server(self.service.relay)
        self.loop.run_until_complete(self.service.start())
        self.port = self.loop.run_until_complete(self.server.listen("127.0.0.1", 0))
        return self

    def _stop(self):
        self.server.stop_listening()
        self.loop.run_until_complete(self.server.drained())
        self.loop.run_until_complete(self.service.close())

    def __exit__(self, *details):
        self._stop()
        self.loop.close()

    def restart(self):
        self._stop()
        self.__enter__()

    def _settle(self):
        async def settled():
            while self.server.tasks:
                await asyncio.sleep(0.001)
            await asyncio.sleep(0)
            if not self.service.storage.problem:
                await self.service.storage.retry()

        self.loop.run_until_complete(settled())

    def during(self, action):
        try:
            return self.loop.run_until_complete(asyncio.to_thread(action))
        finally:
            self._settle()

    def post(self, body, headers=(), **options):
        return self.during(lambda: post(self.port, body, headers, **options))

    def send(self, chat, headers=(), reply=None, path="/v1/messages?beta=true", **fields):
        """Returns the request as the mock received it."""
        self.mock.replies += [reply] if reply else []
        response = self.post(chat.body(**fields), chat.headers() | dict(headers), path=path)
        assert response.status == 200, response.body
        return self.mock.last

    def wait(self, seconds):
        self.service.refresh()
        self.loop.run_until_complete(pass_time(self.service, seconds))
        self._settle()

    def event(self, name, session="demo", **fields):
        """What the plugin would be answered."""
        event = {"event": name, "session_id": session, "at": self.mock.clock.now()} | fields
        try:
            return self.loop.run_until_complete(self.service.on_plugin_event(event))
        finally:
            self._settle()

    def sleep(self, seconds):
        """Time passes with no chance to ping, as when a laptop's lid is shut."""
        self.mock.clock.skip(seconds)

    def work(self, chat, turns, lines=300, headers=(), tool="Read"):
        for _ in range(turns):
            number = len(chat.messages)
            call = chat.call(
                tool, **{"command": f"job {number}"} if tool == "Bash" else {"file_path": f"/p/f{number}.py"}
            )
            chat.answer(call, chat.text(lines))
            self.send(chat, headers)
        return self.mock.last

    def chat(self, turns=0, headers=(), lines=300, **options):
        chat = Chat(**options)
        chat.say("user", "Please begin.")
        self.send(chat, headers)
        self.work(chat, turns, lines, headers)
        return chat

    def come_back(self, chat, after=7200, headers=()):
        """The user returns to a cold cache."""
        self.sleep(after)
        chat.say("assistant", "Finished.")
        chat.say("user", "Next, please.")
        return self.send(chat, headers)


def rebuilds():
    query = "SELECT cause, cause_usd, drift_region, drift_kind FROM turns WHERE cause != ''"
    return database.read(lambda db: [dict(row) for row in db.execute(query)])


def write(change):
    writer = database.Writer()
    try:
        return writer.write(change)
    finally:
        writer.close()


def pruned(request):
    return [use for use, content in results(request.seen).items() if content == CLEARED or "[Pruned to" in str(content)]


def hello(**options):
    chat = Chat(**options)
    chat.say("user", "Hello")
    return chat


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read(path):
    return json.loads(Path(path).read_bytes())


def edit(path, change):
    change(data := read(path))
    Path(path).write_text(json.dumps(data, indent=2))


def write_settings(settings, path=None):
    path = Path(path or paths.claude("settings.json"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=2))
    return path
