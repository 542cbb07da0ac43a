"""Whatever a session does, the history that the API sees changes only by a decision."""

import copy
import json
import shutil

from hypothesis import given, settings
from hypothesis import strategies as st

from cachelane.core.config import upstream_settings
from cachelane.simulate.api import CLEARED
from cachelane.store import paths
from tests.helpers import (
    OLDER,
    Mock,
    Rig,
    set_config,
    stood_down,
    totals,
    unmarked,
)
from tests.test_pruning import NEWER

ACTIONS = st.lists(
    st.one_of(
        st.tuples(
            st.just("tools"),
            st.lists(st.sampled_from(["Read", "Bash", "Write", "Agent"]), min_size=1, max_size=3),
            st.sampled_from([0, 1, 200, 600]),
        ),
        st.tuples(st.sampled_from(["pause", "restart", "side", "repeat", "ping"])),
    ),
    min_size=12,
    max_size=30,
)


@settings(max_examples=25)
@given(
    actions=ACTIONS, model=st.sampled_from([NEWER, OLDER, "a-model-of-next-year"]), ttl=st.sampled_from(["5m", "1h"])
)
def test_history_is_never_rewritten_on_checking_models_and_changes_only_by_decision(actions, model, ttl):
    shutil.rmtree(paths.home(), ignore_errors=True)
    with Mock() as mock:
        set_config(upstream_settings(mock.url) | {"keepalive.policy": "off"})
        with Rig(mock) as rig:
            chat = rig.chat(4, model=model, ttl=ttl)
            seen, decided, output = unmarked(mock.last.seen["messages"]), totals()["pruned_blocks"], chat.text(50)
            for kind, *details in actions:
                if kind == "restart":
                    rig.restart()
                elif kind in ("pause", "ping"):
                    rig.sleep(5000) if kind == "pause" else rig.wait(600)
                elif kind != "side":
                    calls = [
                        chat.call(tool, file_path="/p/a", content=chat.text(9)) for tool in (details or [["Read"]])[0]
                    ]
                    output = chat.text(details[1]) if details else output
                    chat.say("assistant", {"type": "thinking", "thinking": "", "signature": "s"}, *calls)
                    chat.say(
                        "user",
                        *({"type": "tool_result", "tool_use_id": c["id"], "content": output} for c in calls[::-1]),
                    )
                sent = rig.send(chat, {"x-claude-code-request-class": "auxiliary" if kind == "side" else "main"})
                if model != OLDER:
                    original = unmarked(json.loads(chat.body()))
                    assert all(
                        unmarked(sent.json)[field] == original[field] for field in ("system", "tools", "messages")
                    )
                now = copy.deepcopy(unmarked(sent.seen["messages"]))
                assert now[: len(seen)] == seen or totals()["pruned_blocks"] > decided
                assert CLEARED not in json.dumps(now[-1]) and not stood_down()
                seen, decided = now, totals()["pruned_blocks"]
            assert totals()["fallbacks"] == 0
