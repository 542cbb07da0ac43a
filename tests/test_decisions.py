"""What the planner decides on fixed sessions. Moving code leaves these figures alone; a change of policy shows here."""

import pytest

from tests.helpers import cli_json
from tests.transcripts import Transcript

PAUSES = 5, 400, 5, 1500, 5, 9000, 200, 700, 5, 30_000
PINNED = {
    "claude-opus-5-6 key": {
        "direct": 0.0,
        "one_hour": -5.1,
        "best_free_setting": 0.0,
        "prune_every_turn": -44.1,
        "cachelane": 58.8,
        "clairvoyant": 72.6,
    },
    "claude-opus-5-6 subscription": {
        "direct": 0.0,
        "one_hour": 0.0,
        "best_free_setting": 0.0,
        "prune_every_turn": -76.7,
        "cachelane": 55.0,
        "clairvoyant": 70.7,
    },
    "claude-opus-4-8 key": {
        "direct": 0.0,
        "one_hour": -4.4,
        "best_free_setting": 0.0,
        "prune_every_turn": -18.8,
        "cachelane": 58.7,
        "clairvoyant": 75.4,
    },
}


def fixed_day():
    recorded = Transcript(start=1_800_000_000)
    for pause in PAUSES:
        recorded.turn(pause=pause).turns(9, lines=120)
    return recorded


@pytest.mark.parametrize("profile", PINNED)
def test_the_replay_decides_as_it_did(home, profile):
    model, login = profile.split()
    path = fixed_day().write(home / "t.jsonl")
    policies = cli_json("benchmark", "compare", path, "--model", model, "--login", login)["policies"]
    assert {name: policy["saved_pct"] for name, policy in policies.items()} == PINNED[profile]
