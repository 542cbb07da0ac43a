import csv
import io
import json
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachelane.core.turn import IDLE_EXPIRY, Turn
from cachelane.core.usage import Usage
from cachelane.formats import export
from cachelane.store import ledger
from tests.helpers import cli, cli_json, totals, write

DAY, NOW = 86400, time.time()


def spend(session, days_ago, project="/home/zoë/secret/=cmd()", paid=1.25):
    turn = Turn(NOW - days_ago * DAY, session, model="m", usage=Usage(5), paid_usd=paid, saved_usd=-0.25)
    turn.cause, turn.cause_usd = IDLE_EXPIRY, 0.5
    write(lambda db: (ledger.add_turn(db, turn), ledger.note_session(db, session, project, "/a/transcript")))


def exported(name, *flags, person="Zoë"):
    cli("export", "--name", person, "--out", name, *flags)
    return name


@pytest.fixture(autouse=True)
def figures():
    for session, days_ago in ("a", 9), ("a", 9), ("a", 3), ("1e5", 0):
        spend(session, days_ago)


def test_an_export_holds_no_path_and_its_text_stays_text():
    with open(exported("a.csv", person="+1"), encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["person"], row["project"], row["session"], row["requests"]) for row in rows[::2]] == [
        ("'+1", "'=cmd()", "a", "2"),
        ("'+1", "'=cmd()", "'1e5", "1"),
    ]
    with open(exported("a.jsonl", "--hash-projects"), encoding="utf-8") as file:
        text = file.read()
    assert json.loads(text.splitlines()[0])["paid_usd"] == 2.5 and not [
        word for word in ("secret", "cmd", "/") if word in text
    ]
    assert ".csv or .jsonl" in cli("export", "--out", "a.xlsx", status=1) and not os.path.exists("a.xlsx")


def test_overlapping_exports_count_once(home, monkeypatch):
    files = [exported("early.csv"), exported("early.jsonl"), exported("other name.csv", person="Z")]
    spend("1e5", 0)
    files += [exported("late.csv", "--since", "1s")] * 2
    own = totals()["paid_usd"]
    monkeypatch.setenv("CACHELANE_HOME", str(home / "second"))
    spend("b", 3, "/w/api", paid=10)
    files.append(exported("second.csv", person="Second"))
    found = cli_json("rollup", *files)
    assert (found["requests"], found["paid_usd"]) == (6, own + 10) and found == cli_json("rollup", *files[::-1])
    for part in "person", "project", "model", "day":
        assert sum(row["paid_usd"] for row in found[f"by_{part}"]) == found["paid_usd"]
    assert found["avoidable"][0] == {"cause": "an idle pause", "person": "Zoë", "project": "=cmd()", "usd": 2.5}
    assert "Lost" in cli("rollup", *files, "--html", "team.html") and "Second" in (
        home / "project" / "team.html"
    ).read_text("utf-8")


def resaved(text, delimiter=",", quoting=csv.QUOTE_MINIMAL):
    """As a spreadsheet does: its own dates, its own numbers, its own separator."""
    header, *rows = csv.reader(io.StringIO(text))
    for row in rows:
        row[1] = "{1}/{2}/{0}".format(*map(int, row[1].split("-")))
        row[13:19] = [f"{float(cell):g}".replace(".", "," if delimiter == ";" else ".") for cell in row[13:19]]
    csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([header, *rows[::-1], [""] * 22])
    return out.getvalue()


@pytest.mark.parametrize("options", [{}, {"delimiter": ";"}, {"delimiter": "\t"}, {"quoting": csv.QUOTE_ALL}])
def test_an_export_that_a_spreadsheet_saved_gives_the_same_result(home, options):
    path = home / "project" / exported("a.csv")
    before = cli_json("rollup", path)
    path.write_bytes(resaved(path.read_text("utf-8-sig"), **options).encode())
    assert cli_json("rollup", path) == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-40], "cut short"),
        (lambda data: data[:-4], "for format"),
        (lambda data: b"".join(data.splitlines(keepends=True)[:-1]), "2 of its 3 rows"),
        (lambda data: data.decode("utf-8-sig").encode("cp1252"), "CSV UTF-8"),
        (lambda data: data.replace(b"2.500000", b"NaN"), "'NaN' for paid_usd"),
        (lambda data: b"", "not a CacheLane export"),
    ],
)
def test_a_bad_file_is_named_and_no_total_is_shown(home, damage, cause):
    (home / "bad.csv").write_bytes(damage((home / "project" / exported("good.csv")).read_bytes()))
    said = cli("rollup", "good.csv", home / "bad.csv", status=1)
    assert "bad.csv" in said and cause in said and "$" not in said


@given(st.text(min_size=1), st.booleans())
def test_any_name_comes_back_as_it_was(name, as_csv):
    row = (
        dict.fromkeys(export.COLUMNS, 1)
        | dict.fromkeys(("person", "project", "model", "session"), name)
        | {"day": "2027-01-04"}
    )
    [line] = export.parse(export.render([row], as_csv=as_csv), as_csv=as_csv)
    assert (line.person, line.session) == (name, name)


def test_a_page_never_replaces_an_export():
    assert (
        ".html" in cli("rollup", exported("a.csv"), "--html", "a.csv", status=1)
        and cli_json("rollup", "a.csv")["requests"]
    )
