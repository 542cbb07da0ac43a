"""What the planner decides on fixed sessions. Moving code leaves these figures alone; a change of policy shows here."""

import pytest

from tests.helpers import cli_json
from tests.transcripts import Transcript

PAUSES = 5, 400, 5, 1500, 5, 9000, 200, 700, 5, 30_000
PINNED = {
    "claude-opus-5-6 key": {
        "direct": 0.0,
        "one_hour": -5.1,
        "prune_every_turn": 36.0,
        "cachelane": 61.4,
        "clairvoyant": 73.0,
    },
    "claude-opus-5-6 subscription": {
        "direct": 0.0,
        "one_hour": 0.0,
        "prune_every_turn": 12.7,
        "cachelane": 51.4,
        "clairvoyant": 62.9,
    },
    "claude-opus-4-8 key": {
        "direct": 0.0,
        "one_hour": -4.4,
        "prune_every_turn": 46.8,
        "cachelane": 61.2,
        "clairvoyant": 75.5,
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
