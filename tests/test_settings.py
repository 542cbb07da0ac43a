import codecs
import json
from pathlib import Path

import pytest

from cachelane.core import VERSION, CacheLaneError
from cachelane.core.bill import NOTHING
from cachelane.core.config import Config, upstream_settings
from cachelane.core.turn import Turn
from cachelane.core.usage import Usage, read_billed
from cachelane.planner import globs
from cachelane.store import paths
from cachelane.store.models import load_models
from tests.helpers import Mock, cli, cli_json, set_config, totals

OVERRIDE = """
in-house-1:
  prices: {input: 1, output: 2, write_5m: 1.25, write_1h: 2, read: 0.1}
  checks_prefix: false
claude-opus-5-6:
  min_prefix: 2048
"""


def write(name, data):
    paths.make_home()
    Path(paths.own(name)).write_bytes(data if isinstance(data, bytes) else data.encode())


def test_version_and_help():
    assert cli("--version") == f"cachelane {VERSION}\n" and "audit" in cli("--help")


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("pruner.k", "0", "whole number"),
        ("pruner.k", "true", "whole number"),
        ("pruner.kk", "3", "did you mean pruner.k"),
        ("keepalive.policy", "never", "one of off"),
        ("proxy.host", "0.0.0.0", "127.0.0.1"),
        ("proxy.upstream_host", "https://x.example", "host name"),
        ("proxy.upstream", "ftp://x", "http://"),
        ("classification.pin", "*.md", "list of globs"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(key, value, complaint):
    assert complaint in cli("config", "set", key, value, status=1)
    assert not Path(paths.own(paths.CONFIG)).exists()


def test_settings_round_trip_and_a_bad_value_can_be_corrected():
    write(paths.CONFIG, codecs.BOM_UTF8 + b'\r\n{"pruner": {"k": -1}}\r\n')
    assert "pruner.k must be" in cli("config", status=1)
    cli("config", "set", "pruner.k", "4")
    cli("keepalive", "off")
    cli("pin", "docs/ünï *.md")
    shown = cli_json("config")
    assert (shown["pruner.k"], shown["keepalive.policy"], shown["classification.pin"]) == (4, "off", ["docs/ünï *.md"])
    assert cli("pin", "--list") == "docs/ünï *.md\n" and "not in the list" in cli("pin", "--remove", "x", status=1)


def test_a_config_that_does_not_parse_is_never_overwritten():
    write(paths.CONFIG, '{"a": 1,}')
    assert "line 1" in cli("keepalive", "off", status=1) and Path(paths.own(paths.CONFIG)).read_text() == '{"a": 1,}'


@pytest.mark.parametrize("url", ["https://api.anthropic.com", "http://[::1]:8080/a/b", "http://gw.example"])
def test_upstream_urls_round_trip(url):
    assert Config().changed(upstream_settings(url + "/")).upstream == url


@pytest.mark.parametrize(
    ("glob", "path", "expected"),
    [
        ("*.md", "/p/docs/a.md", True),
        ("docs/", "/p/docs/deep/a.py", True),
        ("src/**/*.py", "C:\\p\\src\\a.py", True),
        ("./a.py", "/p/a.py", True),
        ("/p/a.py", "/p/a.py", True),
        ("a.py", "/p/data.py", False),
        ("*.md", "/p/a.mdx", False),
    ],
)
def test_globs(glob, path, expected):
    assert globs.matches([glob], path) is globs.matches([glob], "", f"cat '{path}' | wc") is expected


def test_a_users_yaml_adds_a_model_live_and_changes_a_field(rig):
    rig.chat(model="in-house-1")
    assert totals()["paid_usd"] is None and "unknown" in cli("stats")
    write(paths.MODELS, codecs.BOM_UTF8 + OVERRIDE.replace("\n", "\r\n").encode())
    rig.chat(model="in-house-1", session="priced", seed=2)
    figures, opus = cli_json("stats"), load_models()["claude-opus-5-6"]
    assert figures["paid_usd"] == pytest.approx(
        (figures["tokens"]["cache_write_5m"] * 1.25 + figures["tokens"]["output"] * 2) / 1e6, abs=1e-6
    )
    assert (opus.min_prefix, opus.prices.input) == (2048, 4)


@pytest.mark.parametrize(
    "text", ["m: {prices: {input: 1}}", "m: {checks_prefix: maybe}", "m: {colour: red}", "- a", "m: ["]
)
def test_a_broken_override_is_named_and_stops_no_request(rig, text):
    write(paths.MODELS, text)
    with pytest.raises(CacheLaneError, match=r"models\.yaml"):
        load_models()
    rig.chat()
    assert totals()["paid_usd"] > 0


@pytest.mark.parametrize(
    ("model", "usage", "at", "dollars"),
    [
        ("claude-opus-5", Usage(cache_write_5m=10**6, cache_write_1h=10**6), 2e9, 16.25),
        ("claude-opus-5-5[1m]", Usage(input=10**6, fast=True, us_only=True), 2e9, 8.8),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", Usage(output=10**6), 2e9, 5.5),
        ("claude-haiku-5-5", Usage(cache_read=100_000, output=10**6), 2e9, 0.501),
        ("claude-haiku-5-5", Usage(cache_read=200_000, output=10**6), 2e9, 2.51),
        ("claude-sonnet-5-5", Usage(cache_read=10**6), 1.79e9, 0.2),
        ("claude-sonnet-5-5", Usage(cache_read=10**6), 1.80e9, 0.1),
        ("claude-opus-5-9", Usage(input=1), 2e9, None),
    ],
)
def test_prices(model, usage, at, dollars):
    turn = Turn(at, "s")
    turn.set_prices(load_models()[model], usage, NOTHING)
    assert turn.paid_usd == pytest.approx(dollars)


def test_usage_includes_compaction_and_ignores_what_is_not_a_count():
    iterations = [
        {"type": "compaction", "input_tokens": 100, "output_tokens": 9},
        {"type": "message", "input_tokens": 1},
    ]
    raw = {
        "input_tokens": 1,
        "output_tokens": 10**30,
        "cache_read_input_tokens": None,
        "cache_creation_input_tokens": 5,
        "iterations": iterations,
    }
    assert read_billed(raw) == (Usage(1, 0, 5), 1, (("", Usage(100, output=9)),))


def test_telemetry_needs_both_settings_and_sends_exactly_what_config_shows(rig):
    def a_while_later():
        rig.sleep(700)
        rig.service.refresh()
        rig.loop.run_until_complete(rig.service.tidy())
        rig.wait(0)

    rig.chat(2)
    with Mock() as collector:
        set_config({"telemetry.endpoint": collector.url + "/in"})
        a_while_later()
        assert not collector.requests
        set_config({"telemetry.opt_in": True})
        a_while_later()
        a_while_later()
        [sent] = collector.requests
    assert (
        sent.path == "/in"
        and sent.json == cli_json("config")["telemetry_payload"]
        and json.dumps(sent.json) in cli("config")
    )
    assert sent.json.keys() == {"version", "savings_ratio", "cache_hit_ratio", "fallback_ratio"}
