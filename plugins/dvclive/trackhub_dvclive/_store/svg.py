"""Previews of tables and text. DVC shows only charts and images, and an SVG counts as an image."""

from __future__ import annotations

import html
import re
import textwrap
import unicodedata

from trackhub import Table

_MAX_LINES = 30
_MAX_COLUMNS = 12
_CELL_CHARACTERS = 40
_LINE_CHARACTERS = 100
_CHARACTER_WIDTH = 7.9
_LINE_HEIGHT = 19
_MARGIN = 10


def table(value: Table) -> bytes:
    rows = [list(map(_cell, value.columns[:_MAX_COLUMNS]))]
    rows += (list(map(_cell, row[:_MAX_COLUMNS])) for row in value.rows[:_MAX_LINES])
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = [
        "   ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        for row in rows
    ]
    if len(value.rows) > _MAX_LINES or len(value.columns) > _MAX_COLUMNS:
        lines.append(f"... {len(value.rows)} rows and {len(value.columns)} columns in the CSV file")
    return _draw(lines, heading=True)


def text(value: str) -> bytes:
    head = value[: _MAX_LINES * _LINE_CHARACTERS]
    lines = [part for line in head.splitlines() for part in textwrap.wrap(line, _LINE_CHARACTERS) or [""]]
    if len(lines) > _MAX_LINES or head != value:
        lines = [*lines[:_MAX_LINES], f"... {len(value)} characters in the text file"]
    return _draw(lines, heading=False)


def _cell(cell: object) -> str:
    shown = "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)
    return shown if len(shown) <= _CELL_CHARACTERS else f"{shown[: _CELL_CHARACTERS - 3]}..."


def _width(line: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


def _draw(lines: list[str], *, heading: bool) -> bytes:
    width = round(max(map(_width, lines), default=0) * _CHARACTER_WIDTH) + 2 * _MARGIN
    height = len(lines) * _LINE_HEIGHT + 2 * _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="monospace" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    ]
    for number, line in enumerate(lines):
        weight = "bold" if heading and number == 0 else "normal"
        # XML has no way to write these characters.
        shown = html.escape(re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", line))
        y = _MARGIN + 14 + number * _LINE_HEIGHT
        parts.append(
            f'<text x="{_MARGIN}" y="{y}" font-weight="{weight}" xml:space="preserve">{shown}</text>'
        )
    return "\n".join([*parts, "</svg>"]).encode()
