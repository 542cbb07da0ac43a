"""Only evidence about a mechanism stops it, no stop lasts for ever, and nothing that we add costs a request."""

import json
import os
import sqlite3

import pytest

from cachelane.simulate.chat import Chat
from cachelane.store import database, paths
from cachelane.store.link import Refused
from tests.helpers import OLDER, clearing, cli, cli_json, hello, post, pruned, set_config, stood_down, totals, write
from tests.test_upstream import another_proxy

DAY = 86400
SPEND_LIMIT = "You have reached your specified API usage limits. You will regain access on 2027-02-01."


def is_ping(handler):
    return b'"max_tokens":0' in handler.raw


def test_a_spend_limit_says_nothing_about_pings(rig, mock):
    chat = rig.chat(20)
    mock.script.append(lambda handler: handler.fail(400, SPEND_LIMIT))
    rig.wait(1000)
    rig.come_back(chat)
    rig.wait(280)
    assert len(mock.pings) == 2 and not stood_down()


def test_an_overloaded_stream_says_nothing_about_editing(rig, mock):
    event = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}\n\n'
    start = b'data: {"type":"message_start","message":{"usage":{"input_tokens":9}}}\n\n'
    for stream in event, start + event:
        chat = rig.chat(8, session=f"s{len(stream)}", seed=len(stream))
        mock.script.append(
            lambda handler, stream=stream: handler.reply(200, stream, {"content-type": "text/event-stream"})
        )
        rig.come_back(chat)
        assert pruned(rig.send(chat)) and not stood_down()


def test_a_stand_down_expires(rig, mock):
    mock.default = lambda handler: handler.fail(400, "max_tokens: 0") if is_ping(handler) else handler.as_the_api()
    chat = rig.chat(20)
    rig.wait(280)
    for days, pings in (0.1, 1), (30, 2):
        rig.come_back(chat, after=days * DAY)
        rig.wait(280)
        assert len(mock.pings) == pings


def test_pings_honour_retry_after(rig, mock):
    chat = rig.chat(20)
    mock.script.append(lambda handler: handler.reply(429, b"{}", {"retry-after": 900}))
    rig.wait(290)
    rig.come_back(chat, after=0)
    rig.wait(290)
    assert len(mock.pings) == 1


@pytest.mark.parametrize("status", [403, 404, 422, 500, 502])
def test_whatever_a_gateway_answers_to_an_edit_the_request_gets_through(rig, mock, status):
    set_config({"keepalive.policy": "off"})
    mock.default = lambda handler: handler.fail(status) if clearing(json.loads(handler.raw)) else handler.as_the_api()
    chat = rig.chat(8)
    for _ in range(11):
        rig.come_back(chat, after=400)
        rig.restart()
    assert 1 <= sum(bool(clearing(request.json)) for request in mock.requests) <= 3


def test_a_gateway_that_strips_the_ttl_stops_promotion_and_gets_pings(rig, mock):
    def stripping(handler):
        handler.raw = handler.raw.replace(b',"ttl":"1h"', b"")
        handler.as_the_api()

    set_config({"proxy.cache_ttl": "1h"})
    mock.default = stripping
    rig.chat(20)
    rig.wait(280)
    assert b'"1h"' not in mock.last.raw and len(mock.pings) == 1


@pytest.mark.parametrize("lines", [(300, 1), (1, 300)])
def test_a_scripts_one_off_calls_stay_under_the_cap_and_teach_nothing(rig, mock, lines):
    for number in range(100):
        system, question = (f"Job {number}. {Chat(seed=number).text(count)}" for count in lines)
        body = {
            "model": "claude-opus-5-6",
            "max_tokens": 9,
            "system": system,
            "messages": [{"role": "user", "content": question}],
        }
        rig.post(json.dumps(body).encode(), {"x-api-key": "made-up"})
    rig.wait(900)
    paid = sum(usage.input + 1.25 * usage.written + 0.05 * usage.cache_read for usage in mock.api.bills)
    assert paid <= 1.10 * sum(request.usage.prompt for request in mock.requests if request not in mock.pings)
    assert not rig.service.knowledge.habits.requests


def test_many_waiting_sub_agents_neither_pass_the_cap_nor_starve_the_main_thread(rig, mock):
    main = rig.chat(10)
    rig.send(main, reply=[main.call("Agent")])
    size = mock.last.usage.prompt
    for number in range(50):
        chat = Chat(seed=number + 2)
        chat.say("user", chat.text(600))
        rig.send(chat, {"x-claude-code-agent-id": f"a{number}"}, reply=[chat.call("Bash", command="make")])
    rig.wait(600)
    assert sum(ping.usage.cache_read == size for ping in mock.pings) == 2
    rig.wait(7200)
    assert totals()["savings_ratio"] >= -0.10


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE learned SET value = zeroblob(64) WHERE key = 'habits'",
        "UPDATE conversations SET state = '{\"version\": 2}'",
        "UPDATE conversations SET state = json_set(state, '$.last_at', 'soon')",
        "UPDATE session_states SET state = '[]'",
        "UPDATE frozen SET recipe = '{'",
    ],
)
def test_damaged_state_stops_nothing_and_doctor_names_it(rig, damage):
    chat = rig.chat(8, model=OLDER)
    rig.come_back(chat)
    rig._stop()
    assert write(lambda db: db.execute(damage).rowcount)
    rig.__enter__()
    rig.work(chat, 2)
    assert (totals()["turns"], totals()["fallbacks"]) == (12, 0) and "was damaged" in cli("doctor", status=1)


def test_a_state_with_an_unknown_field_costs_no_rewrite(rig):
    chat = rig.chat(8)
    cold = rig.come_back(chat)
    rig._stop()
    write(lambda db: db.execute("UPDATE conversations SET state = json_set(state, '$.later', 1)"))
    rig.__enter__()
    assert rig.work(chat, 1).usage.cache_read == cold.usage.prompt and not totals()["fallbacks"]


def test_a_failed_read_is_not_taken_for_no_decisions(rig, monkeypatch):
    chat = rig.chat(8)
    cold = rig.come_back(chat)
    rig.restart()
    with monkeypatch.context() as patch:
        patch.setattr(database, "_open_to_read", lambda path: (_ for _ in ()).throw(sqlite3.OperationalError("locked")))
        rig.send(chat)
    assert pruned(rig.work(chat, 1)) == pruned(cold)


def test_a_home_that_cannot_be_written_still_relays(mock, home):
    (home / "other").write_text("a file, so that nothing can be made under it")
    with another_proxy(home, mock.url) as port:
        assert post(port, hello().body(), hello().headers()).status == 200


def test_the_clients_own_history_never_outgrows_the_model(rig):
    """The client compacts when the usage that it is told nears its window."""
    chat, largest = rig.chat(model="claude-opus-4-6"), 0
    for _ in range(60):
        rig.work(chat, 3, lines=500, tool="Bash")
        sent = rig.come_back(chat)
        largest = max(largest, sent.usage.prompt + cli_json("explain")["pruned_tokens"])
        if sent.usage.prompt > 140_000 or largest > 200_000:
            break
    assert totals()["pruned_blocks"] and largest < 200_000


def test_status_says_why_nothing_is_pruned(rig):
    cli("install", "--proxy")
    chat = rig.chat(8)
    chat.tools[-1]["defer_loading"] = True
    rig.come_back(chat)
    assert "pruning (in the latest session" in cli("status")


def test_what_was_cleared_stays_cleared_beside_the_clients_own_edit(rig):
    chat = rig.chat(8)
    cold = rig.come_back(chat)
    own = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 7}}
    sent = rig.send(chat, context_management={"edits": [own]})
    assert pruned(sent) == pruned(cold) and not sent.usage.written


def test_a_short_result_is_measured_in_characters(rig):
    chat = rig.chat(3)
    chat.answer(chat.call("Bash"), "完了" * 20)
    rig.work(chat, 8)
    assert pruned(rig.come_back(chat)) and rig.work(chat, 1).usage.cache_read and not stood_down()


def test_disable_names_the_price_and_stays_visible(rig):
    rig.come_back(rig.chat(8), after=400)
    assert "again costs about $0." in cli("disable") and "pruning off" in cli(
        "statusline", stdin={"session_id": "demo"}
    )


def test_a_control_handlers_own_error_is_not_a_wrong_request(daemon):
    with pytest.raises(Refused, match="no such control request"):
        daemon.ask("relay_only", {"minutes": 1})
    with pytest.raises(Refused, match="relay_only failed with TypeError"):
        daemon.ask("relay_only", {"seconds": "soon"})
    assert os.path.exists(paths.own(paths.LOG))
