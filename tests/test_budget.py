"""`run --budget`, with calls at once, calls that cannot be counted, and a Claude Code that the job starts."""

import json
import os
import shlex
import sys
import threading

import pytest

from cachelane.simulate.api import events
from tests.claude_code import binary, isolated, tool
from tests.helpers import DONE, Handler, Mock, cli, read, write_settings

# Sends its standard input to a path, so many times and so many at once, and prints each status.
CALLER = """
import concurrent.futures, http.client, os, sys, urllib.error, urllib.request
body, path, times, at_once = sys.stdin.buffer.read(), sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
def call(_):
    try:
        with urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + path, body) as reply:
            return reply.read() and reply.status
    except urllib.error.HTTPError as error:
        return error.code
    except http.client.IncompleteRead:
        return "cut"
print(*concurrent.futures.ThreadPoolExecutor(at_once).map(call, range(times)))
"""
QUESTION = {"model": "claude-opus-5-6", "max_tokens": 10_000, "messages": [{"role": "user", "content": "Hi"}]}
TWENTY_CENTS = {"input_tokens": 10, "output_tokens": 10_000}


def call(mock, budget, *, times, at_once=1, path="/v1/messages", body=QUESTION, status=3):
    flags = ["--summary", "s.json"] if budget is None else ["--summary", "s.json", "--budget", budget]
    command = sys.executable, "-c", CALLER, path, times, at_once
    return cli("run", *flags, "--", *command, stdin=body, status=status, env={"ANTHROPIC_BASE_URL": mock.url})


def answering(usage, model="claude-opus-5-6", company=1):
    """Each reply waits a moment for `company` calls to be in flight, as slow replies would let them be."""
    arrivals = []
    all_here = threading.Event()

    def answer(handler):
        arrivals.append(handler)
        if len(arrivals) >= company:
            all_here.set()
        all_here.wait(0.5)
        handler.reply(200, json.dumps({"type": "message", "model": model, "content": DONE, "usage": usage}).encode())

    return answer


def test_calls_at_once_pass_the_budget_by_no_more_than_one_of_them(mock):
    mock.default = answering(TWENTY_CENTS, company=16)
    call(mock, 0.5, times=16, at_once=16)
    assert len(mock.requests) == 3
    assert read("s.json")["refused_requests"] == 13


def test_calls_that_might_not_fit_wait_their_turn_and_are_not_refused(mock):
    mock.default = answering({"input_tokens": 10, "output_tokens": 10})
    assert call(mock, 0.1, times=16, at_once=16, status=0).count("200") == 16


def test_calls_that_fit_still_run_at_once(mock):
    together = threading.Barrier(16, timeout=20)
    mock.default = lambda handler: (together.wait(), Handler.as_the_api(handler))
    assert call(mock, 5, times=16, at_once=16, status=0).count("200") == 16


DOCUMENT = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "our-deployment"},
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"messages": [{"role": "user", "content": [DOCUMENT]}]},
    ],
)
def test_a_call_whose_cost_its_body_does_not_show_runs_alone(mock, fields):
    mock.default = answering({"input_tokens": 150_000, "output_tokens": 1}, company=8)
    call(mock, 0.5, times=8, at_once=8, body=QUESTION | {"max_tokens": 1} | fields)
    assert len(mock.requests) == 1


@pytest.mark.parametrize("path", ["/v1/messages/batches", "/v1/complete", "/v1/chat/completions", "/v1/messages/"])
def test_a_call_that_cannot_be_counted_is_refused_under_a_budget_and_told_of_without_one(mock, path):
    assert f"a call to {path} costs cannot be counted" in call(mock, 5, times=1, path=path)
    assert not mock.requests
    assert "1 request was not reported" in call(mock, None, times=1, path=path, status=0)
    assert read("s.json")["uncounted_requests"] == len(mock.requests) == 1


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/files"])
def test_free_calls_need_no_budget(mock, path):
    assert "200" in call(mock, 0, times=1, path=path, status=0)


def test_a_gateway_that_reports_no_usage_gets_one_call(mock):
    mock.default = answering(None)
    assert "did not say what it cost" in call(mock, 5, times=4)
    assert len(mock.requests) == 1


def test_output_that_was_streamed_and_never_reported_is_charged(mock):
    def break_off(handler):
        long_reply = [{"type": "text", "text": "word " * 8000}]
        message = {"content": long_reply, "stop_reason": "", "context_management": None}
        stream = events(message | {"model": "claude-opus-5-6", "usage": {"input_tokens": 10, "output_tokens": 1}})
        handler.start_stream()
        handler.chunk(stream.partition(b"event: message_delta")[0])
        handler.close_connection = True

    mock.default = break_off
    call(mock, 0.5, times=8)
    assert len(mock.requests) == 3


def test_errors_cost_nothing(mock):
    mock.default = lambda handler: handler.fail(529)
    assert call(mock, 0.01, times=4, status=0).count("529") == 4


def with_claude_on_path(claude, home):
    (programs := home / "bin").mkdir()
    (programs / "claude").symlink_to(binary())
    return claude.env | {"PATH": f"{programs}{os.pathsep}{claude.env['PATH']}"}


@pytest.mark.parametrize("login", ["key", "helper"])
@pytest.mark.parametrize("flags", ["", "--bare"])
@isolated
def test_a_nested_claude_is_counted_though_its_settings_name_the_gateway(claude, mock, home, flags, login):
    env = with_claude_on_path(claude, home)
    if login == "helper":
        helper = {"apiKeyHelper": f"echo {env.pop('ANTHROPIC_API_KEY')}"}
        write_settings(read(claude.settings) | helper)
        flags += f" --settings {shlex.quote(json.dumps(helper))}"  # all that --bare takes a helper from
    claude.main += [[tool("Bash", command=f"claude -p Inner {flags} </dev/null")]]
    cli("run", "--budget", 5, "--summary", "s.json", "--", "claude", "-p", "Outer", env=env)
    assert read("s.json")["requests"] == len(mock.api.bills) == 3
    assert not read("s.json")["went_round_proxy"]


@isolated
def test_a_script_keeps_its_key_helper(claude, mock, home):
    env = with_claude_on_path(claude, home)
    write_settings(read(claude.settings) | {"apiKeyHelper": f"echo {env.pop('ANTHROPIC_API_KEY')}"})
    script = "claude -p One && claude -p --continue Two"
    cli("run", "--budget", 5, "--upstream", mock.url, "--summary", "s.json", "--", "sh", "-c", script, env=env)
    assert read("s.json")["requests"] == len(mock.api.bills) == 2


@isolated
def test_a_nested_claude_with_another_gateway_is_not_started(claude, mock, home):
    with Mock() as other:
        write_settings({"env": {"ANTHROPIC_BASE_URL": other.url}}, claude.project / "sub" / ".claude" / "settings.json")
        claude.main += [[tool("Bash", command="cd sub && claude -p Inner </dev/null")]]
        said = cli("run", "--budget", 5, "--", "claude", "-p", "Outer", env=with_claude_on_path(claude, home), status=3)
    assert f"it would use {other.url}" in said
    assert not other.requests


@pytest.mark.parametrize("has_ids", [True, False])
@isolated
def test_a_job_is_ended_when_a_claude_in_it_goes_round_the_proxy(claude, mock, monkeypatch, has_ids):
    reply = Handler.reply

    def reply_with_id(handler, status, body, headers=()):
        reply(handler, status, body, dict(headers) | {"request-id": f"req_{len(mock.requests):024}"})

    if has_ids:
        monkeypatch.setattr(Handler, "reply", reply_with_id)
    cli("run", "--budget", 5, "--", binary(), "-p", "Alone", env=claude.env)
    claude.main += [[tool("Bash", command=f"{shlex.quote(binary())} -p --bare Inner --allowedTools Bash </dev/null")]]
    claude.main += [[tool("Bash", command="sleep 2")] for _ in range(20)]
    said = cli("run", "--budget", 5, "--", binary(), "-p", "Outer", env=claude.env, status=3)
    assert "reached the API without the proxy" in said
    assert len(claude.main) > 15
