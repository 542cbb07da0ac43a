"""Terminal output. rich takes longer to import than `stats` may take to run, so only live views use it."""

from __future__ import annotations

import json
import re
import unicodedata

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FIGURE = re.compile(r"-?\$?[\d,.]+[%x*]?|unknown|")


def plain(text: str) -> str:
    """A path or a tool's name must not be able to drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def say(*lines: str, file: TextIO | None = None) -> None:
    for line in lines:
        print(plain(line), file=file)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def table_lines(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> list[str]:
    """Under a header, columns of figures are set to the right."""
    body = [[plain(str(cell)) for cell in row] for row in rows]
    cells = [list(header), *body] if header else body
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    right = [bool(header) and all(_FIGURE.fullmatch(row[n]) for row in body) for n in range(len(widths))]
    return [
        "  ".join(
            " " * (width - _width(cell)) + cell if to_right else cell + " " * (width - _width(cell))
            for cell, width, to_right in zip(row, widths, right, strict=True)
        ).rstrip()
        for row in cells
    ]


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """A blank line, then the table. Nothing at all without rows."""
    if rows := list(rows):
        say("", *table_lines(rows, header))
