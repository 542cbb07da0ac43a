import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachelane.core.prompt import ONE_HOUR
from cachelane.formats import spans
from cachelane.formats.request import parse
from cachelane.formats.rewrite import rewrite
from tests import fuzz
from tests.helpers import ROOT

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "text", "id", "content", "é"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_a_short_fuzz_run(target):
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", "tests.fuzz", target, "-runs=15000", "-seed=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Done 15000 runs" in done.stderr, done.stdout[-3000:] + done.stderr[-1000:]


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


@pytest.mark.parametrize("target", fuzz.TARGETS)
@settings(max_examples=400)
@given(st.integers(0, 10**6), JSON)
def test_any_value_in_any_place(target, where, value):
    prefix = b"data: " if target == "reply" else b""
    records = [json.loads(line.removeprefix(prefix)) for line in fuzz.seeds()[target].splitlines() if b"{" in line]
    options = list(places(records))
    parent, key = options[where % len(options)]
    parent[key] = value
    fuzz.TARGETS[target](b"".join(prefix + json.dumps(record).encode() + b"\n" for record in records))


@pytest.mark.parametrize("encoding", ["", "gzip"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stream_split_at_every_byte_reads_the_same(encoding, newline):
    stream = fuzz.seeds()["reply"].replace(b"\n", newline)
    stream = gzip.compress(stream) if encoding else stream
    whole = fuzz.read_reply([stream], encoding=encoding)
    assert whole["whole"] and whole["billed"].usage.output > 0 and list(whole["calls"].values()) == ["Read"]
    for cut in range(len(stream)):
        assert fuzz.read_reply([stream[:cut], stream[cut:]], encoding=encoding) == whole
    assert fuzz.read_reply([bytes([byte]) for byte in stream], encoding=encoding) == whole


@given(st.lists(JSON), st.integers(1, 9), st.booleans())
def test_the_scanner_agrees_with_json_whatever_its_window(values, window, ascii_only):
    scanner = spans.Scanner(json.dumps(values, ensure_ascii=ascii_only).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spans, "_FIRST_WINDOW", window)
        assert [scanner.value() for _ in scanner.items()] == values


def test_with_an_edit_only_that_span_differs():
    body = (
        b'{ "stream" : true , "n":1.10,"s":"\\/\\ud800\xc3\xa9", "model":"m", '
        b'"system":"S\\u00e9","messages":[ {"content":['
        b'{"type":"tool_use","id":"t","name":"R","input":{"b":1e400,"a":-0}}],"role":"assistant"} ,\n{"role":"user",'
        b'"content":[{"cache_control":{}, "content":"OLD","type":"tool_result","tool_use_id":"t"}]}]}'
    )
    expected = body.replace(b'"OLD"', b'"new \\ud83d"').replace(b' "stream" : true ,', b"")
    expected = expected.replace(
        b'"S\\u00e9"', b'[{"type":"text","text":"S\\u00e9","cache_control":{"type":"ephemeral","ttl":"1h"}}]'
    )
    assert rewrite(parse(body), {-1: ONE_HOUR}, {1: "new \ud83d"}, {"stream": None}) == expected
