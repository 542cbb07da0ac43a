"""The proxy as its own process, between an asyncio client and an upstream that does no work."""

import asyncio
import json
import random
import re
import subprocess
import time
import timeit
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

from cachelane.simulate.api import events
from cachelane.simulate.chat import Chat
from tests.helpers import CACHELANE, DONE, OLDER, free_port

STREAMS, CHUNK_SECONDS = 64, 0.025


class Upstream:
    """`/stream` gets the time, over and over. Anything else gets a reply whose usage fits the request's size."""

    def __init__(self):
        self.streaming, self.sizes = True, {}

    async def serve(self, reader, writer):
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                left = size = int(re.search(rb"content-length: (\d+)", head)[1])
                while left:
                    left -= len(await reader.read(min(left, 1 << 18)))
                writer.write(
                    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
                )
                if b"x-stream" in head:
                    await self.stream(writer)
                session = re.search(rb"session-id: (\S+)", head)[1]
                read, self.sizes[session] = min(size, self.sizes.get(session, 0)) // 3, size
                usage = {
                    "cache_read_input_tokens": read,
                    "cache_creation_input_tokens": size // 3 - read,
                    "output_tokens": 9,
                }
                reply = events({"content": DONE, "stop_reason": "end_turn", "usage": usage, "context_management": None})
                writer.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(reply), reply))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def stream(self, writer):
        phase = random.random()  # kept, since plain sleeps would drift until every stream fired at once
        while self.streaming:
            event = b'data: {"type":"content_block_delta","sent":%.6f}\n\n' % time.perf_counter()
            writer.write(b"%x\r\n%s\r\n" % (len(event), event))
            await asyncio.sleep(CHUNK_SECONDS - (time.perf_counter() + phase) % CHUNK_SECONDS)


@asynccontextmanager
async def running():
    upstream = Upstream()
    server = await asyncio.start_server(upstream.serve, "127.0.0.1", 0)
    upstream.port = server.sockets[0].getsockname()[1]
    port = free_port()  # only now, or the upstream could be given the same one
    command = [*CACHELANE, "proxy", "--port", str(port), "--upstream", f"http://127.0.0.1:{upstream.port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield upstream, port, process.pid
        finally:
            process.kill()
            await asyncio.sleep(0.1)


async def call(port, chat, body, delays=None):
    """The seconds until the first byte of the reply's body. With `delays`, streams and notes each chunk's delay."""
    headers = (
        chat.headers()
        | {"host": "localhost", "content-length": len(body)}
        | ({} if delays is None else {"x-stream": 1})
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    start = time.perf_counter()
    writer.write(
        b"POST /v1/messages HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items()).encode() + b"\r\n"
    )
    for at in range(0, len(body), 1 << 18):
        writer.write(body[at : at + (1 << 18)])
        await writer.drain()
        await asyncio.sleep(0)
    await reader.readuntil(b"\r\n\r\n")
    line = await reader.readline()
    waited = time.perf_counter() - start
    while line != b"0\r\n":
        if sent := re.search(rb'"sent":([\d.]+)', line := await reader.readline()):
            delays.append(time.perf_counter() - float(sent[1]))
    writer.close()
    return waited


def grow(chat):
    words = f"{chat.random.getrandbits(40):x}"
    text = chat.text(chat.random.randint(5, 120)).replace("buffer", f"name_{words}")
    chat.answer(chat.call("Read", file_path=f"/p/{words}.py"), text)
    return len(text) + 300


def chat_of(size, name, **options):
    chat = Chat(session=name, seed=hash(name), **options)
    chat.say("user", f"Task {name}")
    length = len(chat.body())
    while length < size:
        length += grow(chat)
    return chat


def loads_ms(body):
    return round(1000 * min(timeit.repeat(lambda: json.loads(body), number=1, repeat=3)), 2)


def first_byte():
    async def measure():
        figures = {}
        async with running() as (upstream, port, _):
            for model in "claude-opus-5-6", OLDER:
                for size in 100_000, 1_000_000, 4_000_000:
                    chat, added = chat_of(size, f"{model}{size}", model=model), []
                    for _ in range(26):
                        grow(chat)
                        await asyncio.sleep(0.05)
                        added.append(await call(port, chat, body := chat.body()))
                        await asyncio.sleep(0.05)
                        added[-1] -= await call(upstream.port, Chat(), body)
                    milliseconds = {"added_ms": 1000 * median(added[1:]), "target_ms": 2 + 2 * loads_ms(body)}
                    figures[f"{model} {size}"] = {name: round(value, 2) for name, value in milliseconds.items()}
        return figures

    return asyncio.run(measure())


def streams():
    async def delays_during(upstream, port, work):
        upstream.streaming, delays = True, []
        chats = [chat_of(0, f"stream{number}") for number in range(STREAMS)]
        calls = asyncio.gather(*(call(port, chat, chat.body(), delays) for chat in chats))
        await asyncio.sleep(1.5)
        delays.clear()
        await work
        await asyncio.sleep(0.5)
        measured, upstream.streaming = delays[:], False
        await calls
        return measured

    async def measure():
        async with running() as (upstream, port, _):
            direct, proxied = [
                median(await delays_during(upstream, to, asyncio.sleep(2))) for to in (upstream.port, port)
            ]
            figures = {"added_per_chunk_ms": round(1000 * (proxied - direct), 2), "target_ms": 1}
            for size in 4_000_000, 30_000_000:
                body = (chat := chat_of(size, f"large{size}")).body()
                worst = max(await delays_during(upstream, port, call(port, chat, body)))
                figures[f"beside {size}"] = {
                    "worst_delay_ms": round(1000 * worst, 1),
                    "target_ms": max(50, loads_ms(body)),
                }
        return figures

    return asyncio.run(measure())


def megabytes(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def memory():
    async def measure():
        async with running() as (_, port, pid):
            await call(port, chat := chat_of(0, "first"), chat.body())
            figures = {"idle_mb": megabytes(pid), "mb_after_each_4000_requests": []}
            for number in range(1000):
                chat = chat_of(0, f"short{number}")
                for _ in range(20):
                    grow(chat)
                    await call(port, chat, chat.body())
                figures["mb_after_each_4000_requests"] += [megabytes(pid)] * (number % 200 == 199)
            for number in range(200):
                chat = chat_of(1_000_000, f"long{number}", model=OLDER if number % 2 else "claude-opus-5-6")
                await call(port, chat, chat.body())
            return figures | {"peak_mb_with_200_conversations_of_1_mb": megabytes(pid, "VmHWM")}

    return asyncio.run(measure())
