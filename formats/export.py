"""A team's export files, as CSV or JSON lines. They may have been through a spreadsheet."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterator
from datetime import date
from functools import cache
from operator import itemgetter
from typing import Annotated, Any, Literal

import msgspec

from cachelane.core import CacheLaneError

FORMAT = "cachelane-2"
LARGEST_FILE = 1 << 30
AVOIDABLE = {
    "idle_expiry_usd": "an idle pause",
    "model_switch_usd": "a model switch",
    "changed_prefix_usd": "a change of tools or settings",
}
# `yyyymmdd` outlives a spreadsheet that rewrites dates. The last two show a file that was cut short.
COLUMNS = (
    *("person", "day", "project", "model", "session", "requests", "pings", "unpriced_requests", "input", "cache_read"),
    *("cache_write_5m", "cache_write_1h", "output", "paid_usd", "saved_usd", *AVOIDABLE, "other_rebuild_usd"),
    *("api_equivalent", "extra_usage_usd", "yyyymmdd", "rows_in_file", "format"),
)
_TEXTS = "person", "project", "model", "session"
# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\s=+\-@'#$(%.\uff1d\uff0b\uff0d\uff20]|[\d\s.,:/%eE+-]+$"
    r"|(?i:true$|false$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s/-]*\d+$)"
)
Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
Dollars = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class Line(msgspec.Struct, gc=False):
    """What a rollup needs of one row."""

    person: str
    day: str
    project: str
    model: str
    session: Annotated[str, msgspec.Meta(min_length=1)]
    requests: Count
    pings: Count
    unpriced_requests: Count
    yyyymmdd: Count
    rows_in_file: Count
    paid_usd: Dollars
    saved_usd: Dollars
    idle_expiry_usd: Dollars
    model_switch_usd: Dollars
    changed_prefix_usd: Dollars
    format: Literal["cachelane-1", "cachelane-2"]
    # 1 where a subscription covered it, but for the extra usage. cachelane-1 has neither.
    api_equivalent: Annotated[int, msgspec.Meta(ge=0, le=1)] | None = None
    extra_usage_usd: Dollars = 0


class _Cells(Line, array_like=True, gc=False):
    pass


_FORMAT_CELL = Line.__struct_fields__.index("format")
_NEWER_COLUMNS = "api_equivalent", "extra_usage_usd"


def is_csv(path: str) -> bool:
    if not (name := path.lower()).endswith((".csv", ".jsonl", ".ndjson")):
        raise CacheLaneError(f"{path}: an export's name must end in .csv or .jsonl")
    return name.endswith(".csv")


def render(rows: list[dict[str, Any]], *, as_csv: bool) -> bytes:
    rows = [
        row | {"yyyymmdd": int(row["day"].replace("-", "")), "rows_in_file": len(rows), "format": FORMAT}
        for row in rows
    ]
    if not as_csv:
        return msgspec.json.Encoder().encode_lines([{name: row[name] for name in COLUMNS} for row in rows])
    writer = csv.DictWriter(text := io.StringIO(), COLUMNS)
    writer.writeheader()
    for row in rows:
        amounts = {name: f"{value:.6f}" for name, value in row.items() if name.endswith("_usd")}
        writer.writerow(row | amounts | {name: f"'{row[name]}" for name in _TEXTS if _NOT_TEXT.match(row[name])})
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for a legacy encoding


def _from_csv(text: str) -> Iterator[Line]:
    first = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=first.count)  # a spreadsheet saves with its locale's
    header, *rows = [
        row
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        if any(row) and "".join(row).strip()
    ] or [[]]
    header = [name.strip().lower() for name in header]
    is_newer = any(name in header for name in _NEWER_COLUMNS)
    names = [name for name in Line.__struct_fields__ if is_newer or name not in _NEWER_COLUMNS]
    dollars = [place for place, name in enumerate(names) if name.endswith("_usd") and delimiter != ","]
    if missing := [name for name in names if name not in header]:
        raise ValueError(f"it is not a CacheLane export, or it has lost the column {missing[0]}")
    pick = itemgetter(*map(header.index, names))
    for number, row in enumerate(rows, 2):
        try:
            cells = [*pick(row)]
            cells[_FORMAT_CELL] = cells[_FORMAT_CELL].strip()
            for place in dollars:
                cells[place] = cells[place].replace(",", ".")
            line = msgspec.convert(cells, _Cells, strict=False)
        except IndexError:
            raise ValueError(f"row {number} is cut short") from None
        except msgspec.ValidationError as error:
            column = int(str(error).rpartition("[")[2].rstrip("]`"))
            raise ValueError(
                f"row {number} has {cells[column][:40]!r} for {Line.__struct_fields__[column]}, which no export holds"
            ) from None
        if "'" in line.person + line.project + line.model + line.session:
            for name in _TEXTS:
                setattr(line, name, getattr(line, name).removeprefix("'"))
        yield line


def _from_json_lines(text: str) -> Iterator[Line]:
    decode = msgspec.json.Decoder(Line).decode
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"line {number} is not a row of a CacheLane export: {error}") from None


@cache
def _day(written: str, number: int) -> str:
    return date.fromisoformat(written if re.fullmatch(r"\d{4}-\d\d-\d\d", written) else str(number)).isoformat()


def parse(raw: bytes, *, as_csv: bool) -> list[Line]:
    """Raises ValueError, with the cause."""
    try:
        lines = list((_from_csv if as_csv else _from_json_lines)(raw.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise ValueError('it is not UTF-8 text; in a spreadsheet, save it as "CSV UTF-8"') from None
    except csv.Error as error:
        raise ValueError(f"it is not CSV: {error}") from None
    if lines and len(lines) < lines[0].rows_in_file:
        raise ValueError(f"it holds {len(lines):,} of its {lines[0].rows_in_file:,} rows")
    for line in lines:
        if line.api_equivalent is None and line.format == FORMAT:
            raise ValueError("it has lost the column api_equivalent")
        line.day = _day(line.day, line.yyyymmdd)
    return lines


def read(path: str) -> list[Line]:
    try:
        if os.path.getsize(path) > LARGEST_FILE:
            raise ValueError("it is over the limit of 1 GB")
        with open(path, "rb") as file:
            return parse(file.read(), as_csv=is_csv(path))
    except (OSError, ValueError) as error:
        raise CacheLaneError(f"{path}: {getattr(error, 'strerror', error)}") from error
