import gzip
import json
import socket
import threading
import zlib

import brotli
import pytest
import zstandard

from cachelane.planner.hands.proxy import ProxyHand
from cachelane.simulate.chat import Chat
from tests.helpers import (
    DONE,
    OLDER,
    UNDER_WINE,
    hello,
    marker_ttls,
    own_files_content,
    post,
    set_config,
    stood_down,
    totals,
    wait_until,
)

CODECS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstandard.compress}


def raw(port, data, until=b""):
    with socket.create_connection(("127.0.0.1", port), timeout=10) as link:
        link.sendall(data)
        received = b""
        while not (until and until in received) and (chunk := link.recv(65536)):
            received += chunk
        return received


def request_bytes(chat, version=b"1.1"):
    body = chat.body()
    return b"POST /v1/messages HTTP/%s\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s" % (version, len(body), body)


def test_with_no_edit_the_api_gets_the_clients_bytes_and_headers(rig, mock):
    chat = hello()
    chat.say(
        "assistant", {"signature": "s", "type": "thinking", "thinking": "é"}, {"type": "redacted_thinking", "data": "x"}
    )
    chat.say("user", {"type": "future_block", "n": 2**70}, "half a pair: \ud800")
    body = json.dumps(json.loads(chat.body(safeguards={"a": 1.10})), indent=1).encode()
    headers = chat.headers() | {"anthropic-beta": "unknown-2099", "X-Odd": "kept"}
    assert rig.post(body, headers).status == 200
    assert mock.last.raw == body and mock.last.path == "/v1/messages?beta=true"
    assert dict(mock.last.headers).items() >= headers.items()
    assert {name.lower() for name in mock.last.headers} - {name.lower() for name in headers} == {
        "host",
        "content-length",
        "accept-encoding",
    }
    assert totals()["fallbacks"] == 0


@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT", "DELETE"])
def test_every_method_and_path_is_relayed_under_the_prefix(rig, mock, method):
    set_config({"proxy.upstream_path_prefix": "/gateway/"})
    assert rig.post(None, method=method, path="/v1/models/a%2Fb?x=1%202").status == 200
    assert (mock.last.method, mock.last.path) == (method, "/gateway/v1/models/a%2Fb?x=1%202")


@pytest.mark.parametrize("status", [400, 401, 404, 429, 529])
def test_errors_come_back_whole_and_are_not_retried(rig, mock, status):
    headers = {"retry-after": "7", "anthropic-ratelimit-unified-status": "rejected", "content-encoding": "gzip"}
    body = gzip.compress(b'{"type":"error"}')
    mock.script.append(lambda handler: handler.reply(status, body, headers))
    response = rig.post(hello().body())
    assert (response.status, response.body, len(mock.requests)) == (status, body, 1)
    assert dict(response.headers).items() >= headers.items()
    assert totals()["turns"] == 0


@pytest.mark.parametrize("encoding", CODECS)
@pytest.mark.parametrize("stream", [True, False])
def test_compressed_replies_pass_as_they_came_and_are_still_counted(rig, mock, encoding, stream):
    body = hello().body(stream=stream)
    _, kind, plain = mock.api.answer(body, lambda: DONE)
    packed = CODECS[encoding](plain)
    mock.script.append(lambda handler: handler.reply(200, packed, {"content-type": kind, "content-encoding": encoding}))
    assert rig.post(body).body == packed
    assert totals()["tokens"]["cache_write_5m"] == mock.api.bills[0].cache_write_5m > 0


def test_each_chunk_is_passed_on_before_the_next_exists(rig, mock):
    arrived = threading.Event()

    def slowly(handler):
        handler.start_stream()
        handler.chunk(b"event: ping\n\n")
        handler.chunk(b"in time" if arrived.wait(10) else b"held back")
        handler.chunk(b"")

    def read():
        with socket.create_connection(("127.0.0.1", rig.port), timeout=20) as link, link.makefile("rb") as lines:
            link.sendall(request_bytes(hello()))
            next(line for line in lines if b"ping" in line)
            arrived.set()
            return next(line for line in lines if b"in time" in line or b"held back" in line)

    mock.script.append(slowly)
    assert b"in time" in rig.during(read)


@pytest.fixture(params=[b"transfer-encoding: chunked\r\n\r\n6\r\nevent:\r\n", b"\r\nevent:"], ids=["chunks", "plain"])
def broken_stream(mock, request):
    def cut(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n" + request.param)
        handler.close_connection = True

    mock.script.append(cut)


def test_a_broken_stream_is_never_ended_as_if_whole(rig, mock, broken_stream):
    received = rig.during(lambda: raw(rig.port, request_bytes(hello())))
    assert b"event:" in received and not received.endswith(b"0\r\n\r\n")
    assert len(mock.requests) == 1


@pytest.mark.skipif(UNDER_WINE, reason="Wine cannot reset a connection")
def test_for_a_client_without_chunks_a_broken_stream_ends_in_a_reset(rig, mock, broken_stream):
    with pytest.raises(ConnectionResetError):
        rig.during(lambda: raw(rig.port, request_bytes(hello(), b"1.0")))
    assert len(mock.requests) == 1


def test_an_error_event_inside_a_200_is_relayed(rig, mock):
    event = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}\n\n'
    mock.script.append(lambda handler: handler.reply(200, event, {"content-type": "text/event-stream"}))
    chat = hello()
    assert rig.post(chat.body(), chat.headers()).body == event
    rig.wait(600)
    assert len(mock.requests) == 1


def test_no_answer_is_a_502_that_names_the_upstream(rig, mock):
    mock.script.append(lambda handler: setattr(handler, "close_connection", True))
    response = rig.post(hello().body())
    assert response.status == 502 and mock.url in response.body.decode() and len(mock.requests) == 1


def test_connections_are_pooled_and_a_stale_one_is_replaced(rig, mock):
    def answer_then_hang_up(handler):
        handler.as_the_api()
        handler.connection.shutdown(socket.SHUT_RDWR)
        closed.set()

    chat, closed = rig.chat(1), threading.Event()
    mock.script.append(answer_then_hang_up)
    rig.send(chat)
    assert closed.wait(5)
    rig.send(chat)
    first, second, third, fourth = (request.connection for request in mock.requests)
    assert first == second == third != fourth


def test_a_client_that_leaves_ends_the_upstream_request_and_is_still_billed(rig, mock):
    ended = threading.Event()

    def endless(handler):
        handler.start_stream()
        handler.chunk(mock.api.answer(handler.raw, lambda: DONE)[2].partition(b"\n\n")[0] + b"\n\n")
        handler.connection.recv(1)
        ended.set()

    mock.script.append(endless)
    assert rig.during(lambda: raw(rig.port, request_bytes(hello()), until=b"message_start") and ended.wait(10))
    assert totals()["turns"] == 1


def test_a_slow_reader_or_a_silent_upstream_holds_up_nobody(rig, mock):
    sent, release = [], threading.Event()

    def flood(handler):
        handler.start_stream()
        while len(sent) < 400:
            handler.chunk(bytes(1 << 20))
            sent.append(1)

    def meanwhile():
        with (
            socket.create_connection(("127.0.0.1", rig.port)) as slow,
            socket.create_connection(("127.0.0.1", rig.port)) as waiting,
        ):
            for number, link in enumerate((slow, waiting), 1):
                link.sendall(request_bytes(hello()))
                wait_until(lambda number=number: len(mock.requests) == number)
            return [post(rig.port, hello().body()).status for _ in range(20)], len(sent)

    mock.script += [flood, lambda handler: release.wait(20)]
    statuses, megabytes = rig.during(meanwhile)
    release.set()
    assert statuses == [200] * 20 and megabytes < 64


def test_chunked_pipelined_and_expecting_requests(rig, mock):
    chunked = b"POST /a HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n"
    second = b"GET /b HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"
    received = rig.during(lambda: raw(rig.port, chunked + b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n" + second))
    assert received.startswith(b"HTTP/1.1 100") and received.count(b"HTTP/1.1 200") == 2
    assert [(request.path, request.raw) for request in mock.requests] == [("/a", b"abc"), ("/b", b"")]


@pytest.mark.parametrize(
    "headers", [{"host": "evil.example"}, {"host": "localhost.evil.example:80"}, {"origin": "null"}]
)
def test_foreign_hosts_and_browsers_are_refused(rig, mock, headers):
    assert rig.post(hello().body(), headers).status == 403
    assert not mock.requests


def test_an_oversized_body_is_refused_before_it_is_sent(rig):
    head = b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (129 << 20)
    assert rig.during(lambda: raw(rig.port, head, until=b"request_too_large")).startswith(b"HTTP/1.1 413")
    assert rig.during(lambda: raw(rig.port, b"\x16\x03 nonsense\r\n\r\n", until=b"not valid")).startswith(
        b"HTTP/1.1 400"
    )


@pytest.mark.parametrize(
    "body",
    [
        b"null",
        b"",
        b'{"model":"m","messages":[{"role":"user","content":"SECRET \xff"}]}',
        b'{"model":"m","messages":[{"role":"user","content":"SECRET"}],"n":' + b"9" * 5000 + b"}",
        b'{"model":"m","messages":' + b"[" * 5000 + b"]" * 5000 + b"}",
        b'{"model":7,"messages":[{"role":null,"content":[null]}]}',
        b'{"model":"m","messages":[{"role":"user","content":"SECRET"}],"context_management":{"edits":[1]}}',
    ],
    ids=range(7),
)
def test_a_body_that_cannot_be_read_passes_untouched_and_is_counted(rig, mock, body):
    mock.default = lambda handler: handler.reply(200, b"{}")
    assert rig.post(body).status == 200
    assert mock.last.raw == body and totals()["fallbacks"] == 1
    assert b"SECRET" not in own_files_content()


def test_a_thread_request_passes_untouched(rig, mock):
    body = json.dumps(
        {
            "model": OLDER,
            "max_tokens": 9,
            "thread": {"type": "continue"},
            "messages": [{"role": "user", "content": Chat().text(900)}],
        }
    )
    rig.post(body.encode())
    assert mock.last.raw.decode() == body
    assert (totals()["turns"], totals()["fallbacks"]) == (1, 0)


def test_a_fault_in_the_planner_forwards_the_original(rig, mock, monkeypatch):
    monkeypatch.setattr(ProxyHand, "requested", lambda *arguments, **options: 1 / 0)
    chat = hello()
    assert rig.send(chat).raw == chat.body()
    assert (totals()["turns"], totals()["fallbacks"]) == (1, 1)


def test_what_the_api_refuses_is_sent_once_as_the_original_and_never_added_again(rig, mock):
    set_config({"proxy.cache_ttl": "1h"})
    mock.default = lambda handler: handler.fail(400, "ttl: no") if b'"1h"' in handler.raw else handler.as_the_api()
    chat = rig.chat()
    assert [marker_ttls(request.json) for request in mock.requests] == [["1h"] * 3, ["5m"] * 3]
    rig.restart()
    rig.work(chat, 2)
    assert len(mock.requests) == 4 and stood_down() == {"promotion"}


def test_a_refusal_that_is_the_clients_own_teaches_nothing(rig, mock):
    set_config({"proxy.cache_ttl": "1h"})
    mock.default = lambda handler: handler.fail(400, "prompt is too long")
    response = rig.post(hello().body())
    assert (response.status, len(mock.requests), stood_down()) == (400, 2, set())
    assert b"prompt is too long" in response.body
