import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachelane.core.bill import DOLLARS
from cachelane.core.usage import Usage
from cachelane.simulate.chat import Chat
from cachelane.store.models import load_models
from tests.helpers import Handler, marker_ttls, post, rebuilds, set_config, totals, unmarked

SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def plain_request(lines, question="Hi"):
    return {
        "model": "claude-opus-5-6",
        "max_tokens": 9,
        "system": Chat().text(lines),
        "messages": [{"role": "user", "content": question}],
    }


def test_markers_are_added_only_past_the_minimum(rig, mock):
    for lines, markers in (10, 0), (200, 2):
        rig.post(json.dumps(plain_request(lines)).encode())
        assert mock.last.raw.count(b"cache_control") == markers


def test_one_off_requests_soon_stop_paying_for_writes(rig):
    for number in range(12):
        rig.post(json.dumps(plain_request(1, Chat(seed=number).text(300))).encode())
    assert totals()["savings_ratio"] > -0.11


def send_at_once(rig, bodies, *, as_sessions=False):
    """No reply begins until every request has reached the API."""
    all_arrived = threading.Barrier(len(bodies), timeout=20)
    rig.mock.script += [lambda handler: (all_arrived.wait(), Handler.as_the_api(handler))] * len(bodies)

    def send(number):
        headers = {"x-claude-code-session-id": f"s{number}"} if as_sessions else {}
        return post(rig.port, json.dumps(bodies[number]).encode(), headers).status

    with ThreadPoolExecutor(len(bodies)) as pool:
        assert rig.during(lambda: set(pool.map(send, range(len(bodies))))) == {200}


def times_direct(bills):
    model = load_models()["claude-opus-5-6"]
    paid = sum(DOLLARS.price(model, usage, 2e9) for usage in bills)
    return paid / sum(DOLLARS.price(model, Usage(input=usage.prompt), 2e9) for usage in bills)


@pytest.mark.parametrize("as_sessions", [False, True])
@pytest.mark.parametrize("earlier_conversations", [0, 5])
def test_one_off_requests_at_once_stay_within_the_cap(rig, mock, as_sessions, earlier_conversations):
    for number in range(earlier_conversations):
        body = plain_request(1, Chat(seed=100 + number).text(300))
        for _ in range(4):
            rig.post(json.dumps(body).encode())
            body["messages"] += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
    send_at_once(rig, [plain_request(1, Chat(seed=seed).text(300)) for seed in range(16)], as_sessions=as_sessions)
    assert times_direct(mock.api.bills[-16:]) <= 1.10


def test_requests_at_once_write_their_shared_system_prompt_once(rig, mock):
    send_at_once(rig, [plain_request(1000, f"Question {number}") for number in range(16)])
    assert sum(b"cache_control" in request.raw for request in mock.requests) == 1
    send_at_once(rig, [plain_request(1000, f"Another {number}") for number in range(16)])
    assert all(usage.cache_read > 10_000 for usage in mock.api.bills[-16:])


def test_second_requests_at_once_stay_within_the_cap(rig, mock):
    bodies = [plain_request(1, Chat(seed=seed).text(300)) for seed in range(16)]
    send_at_once(rig, bodies)
    for body in bodies:
        body["messages"] += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
    send_at_once(rig, bodies)
    assert times_direct(mock.api.bills) <= 1.10


def test_appending_costs_no_more_than_direct_and_is_not_drift(rig, mock):
    chat = rig.chat(5)
    chat.say("assistant", {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, "Found.")
    chat.say("user", "Good.")
    chat.say("system", "A notice.")
    rig.send(chat)
    chat.messages[-1]["content"] = "A notice."  # as the client sends it once the marker has moved on
    assert rig.work(chat, 4).raw == chat.body()
    assert totals()["savings_ratio"] == pytest.approx(0, abs=0.01) and totals()["events"]["cache_drift"] == 0


@pytest.mark.parametrize("slot_is_free", [True, False])
def test_a_free_slot_bridges_a_gap_beyond_the_lookback(rig, mock, slot_is_free):
    chat = Chat()
    chat.tools[-1] |= {} if slot_is_free else {"cache_control": SHORT}
    chat.say("user", chat.text(500))
    before = rig.send(chat).usage.prompt
    chat.say("assistant", *(f"Part {number}" for number in range(30)))
    chat.say("user", "Go on.")
    sent = rig.send(chat)
    assert len(marker_ttls(sent.json)) == 4 and (sent.usage.cache_read == before) is slot_is_free


def test_a_side_request_with_other_ttls_is_legal_and_leaves_the_main_thread_alone(rig, mock):
    chat = rig.chat(3, ttl="1h")
    side = unmarked(json.loads(chat.body()))
    side["system"][1]["cache_control"] = SHORT
    side["messages"] += [
        {"role": "assistant", "content": [{"type": "text", "text": "ok", "cache_control": SHORT}]},
        {"role": "user", "content": "btw?"},
    ]
    assert rig.post(json.dumps(side).encode(), chat.headers()).status == 200
    assert marker_ttls(mock.last.json) == sorted(marker_ttls(mock.last.json))
    assert rig.work(chat, 1).raw == chat.body()
    assert (totals()["side_requests"], totals()["events"]["cache_drift"], totals()["fallbacks"]) == (1, 0, 0)


def test_illegal_markers_are_made_legal(rig, mock):
    chat = rig.chat(3)
    body = json.loads(chat.body())
    for message in body["messages"][-4:]:
        message["content"][-1]["cache_control"] = SHORT
    body["messages"][-2]["content"][-1]["cache_control"] = LONG
    assert rig.post(json.dumps(body).encode(), chat.headers()).status == 200
    assert marker_ttls(mock.last.json) == ["1h", "1h", "1h", "5m"]


def test_markers_that_we_do_not_manage_are_left_alone(rig, mock):
    set_config({"proxy.cache_ttl": "1h"})
    automatic = json.dumps(plain_request(300) | {"cache_control": SHORT}).encode()
    rig.post(automatic)
    assert mock.last.raw == automatic
    chat = Chat()
    chat.say("user", "Hi")
    chat.answer(chat.call("Read"), [{"type": "text", "text": "x", "cache_control": SHORT}])
    assert rig.send(chat).raw == chat.body()


def test_threads_of_one_session_keep_their_own_state(rig, mock):
    agents = [{}, {"x-claude-code-agent-id": "a"}, {"x-claude-code-agent-id": "b"}]
    chats = [rig.chat(1, headers, seed=seed) for seed, headers in enumerate(agents)]
    for chat, headers in [*zip(chats, agents, strict=True)] * 3:
        assert rig.work(chat, 1, headers=headers).usage.cache_read > 10_000
    assert not rebuilds()


def change_system(template):
    return lambda chat, value: chat.system.__setitem__(0, template.format(value))


DRIFTS = [
    (change_system("Now: {}"), "2027-01-04T09:00:00Z", "2027-01-04T09:05:31Z", "system", "timestamp"),
    (
        change_system("Run {}"),
        "0b9c1f3e-aaaa-4bbb-8ccc-123456789abc",
        "7d2e9a10-1111-4222-8333-fedcba987654",
        "system",
        "random id",
    ),
    (change_system("Trace {} begins"), "req_8fK2mQ9xZ1", "req_P0aLw77bXc", "system", "random id"),
    (change_system("Working in {}"), "/srv/app", "/srv/other/place", "system", "working directory"),
    (change_system("Working in {}"), r"C:\work\a", r"D:\b", "system", "working directory"),
    (change_system("Be {}"), "brief", "thorough", "system", "other"),
    (
        lambda chat, order: chat.tools.sort(key=lambda tool: tool["name"], reverse=order),
        False,
        True,
        "tools",
        "tool order",
    ),
    (lambda chat, name: chat.tools[0].update(name=name), "One", "Two", "tools", "tool added or removed"),
    (
        lambda chat, time: chat.messages[0]["content"][0].update(text=f"It is {time}"),
        "09:00",
        "09:05",
        "message 0",
        "timestamp",
    ),
    (lambda chat, text: chat.messages[2]["content"][0].update(content=text), "first", "second", "message 2", "other"),
]


@pytest.mark.parametrize(("change", "before", "after", "region", "kind"), DRIFTS)
def test_drift_is_named_counted_and_priced(rig, change, before, after, region, kind):
    chat = Chat()
    chat.say("user", "Hi")
    chat.answer(chat.call("Read"), "text")
    change(chat, before)
    rig.work(chat, 2)
    change(chat, after)
    rig.work(chat, 2)
    [drift] = [row for row in rebuilds() if row["drift_kind"]]
    assert (drift["drift_region"], drift["drift_kind"]) == (region, kind) and drift["cause_usd"] > 0.01
    assert totals()["events"]["cache_drift"] == 1


def test_misses_are_put_down_to_their_cause_and_a_slow_session_gets_advice(rig):
    set_config({"keepalive.policy": "off", "pruner.enabled": False})
    chat = rig.chat(10)
    for _ in range(3):
        rig.come_back(chat, after=900)
    del chat.messages[9:]
    chat.messages[2]["content"][0]["content"] = "Changed."
    rig.come_back(chat, after=1)
    chat.model = "claude-sonnet-5-6"
    rig.come_back(chat, after=1)
    chat.messages[:] = [{"role": "user", "content": [{"type": "text", "text": "A summary."}]}]
    rig.send(chat)
    causes = Counter(row["cause"] for row in rebuilds())
    assert causes == {"idle expiry": 3, "edited history": 1, "model switch": 1, "compaction": 1}
    assert totals()["events"] == {"cache_injected": 0, "cache_drift": 0, "ttl_advice": 1}


def test_calls_that_share_a_system_prompt_write_it_once(rig, mock):
    for number in range(10):
        rig.post(json.dumps(plain_request(1000, f"Question {number}")).encode())
    assert [usage.cache_read > 10_000 for usage in mock.api.bills] == [False] + [True] * 9


@pytest.mark.parametrize("has_plugin", [False, True])
def test_beside_the_plugin_the_opening_stays_cached_across_a_prune(rig, has_plugin):
    chat = Chat()
    if has_plugin:
        rig.event("start", chat.session, login="key", model=chat.model)
    chat.say("user", chat.text(2000))
    chat.answer(chat.call("Bash", command="ls"), "a.py")
    opening = rig.send(chat).usage.prompt
    rig.work(chat, turns=3)
    del chat.messages[1:-2]
    assert (rig.send(chat).usage.cache_read > 0.95 * opening) == has_plugin
