"""Printing. What a user logged is only ever text here: never markup, and never a control character."""

from __future__ import annotations

import io
import json
import math
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from trackhub._base.messages import encodable, printable

STYLES = {
    "finished": "green", "delivered": "green", "matches": "green",
    "running": "cyan", "sending": "cyan",
    "killed": "yellow", "pending": "yellow", "incomplete": "yellow", "unchecked": "yellow", "partly checked": "yellow",
    "failed": "red", "unreadable": "red", "differs": "red", "missing": "red", "extra": "red", "different": "red",
}  # fmt: skip
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_GAP = "  "
_LINES_IN_A_PIPE = 40


class Column(NamedTuple):
    title: Text
    cells: Sequence[Text]
    right: bool = False
    least: int | None = None
    """The width to which it may be cut when the screen is narrow. With None, the column is never cut."""

    @property
    def width(self) -> int:
        return max(cell.cell_len for cell in (self.title, *self.cells))


class Screen:
    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        self._console = console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.has_colour = bool(console.color_system) and not console.no_color
        self.has_unicode = console.encoding.startswith("utf")
        self.width = console.width
        self.height = console.height if console.is_terminal or "LINES" in os.environ else _LINES_IN_A_PIPE
        # In a pipe, a name that was cut short is of no use to grep.
        self._table_width = console.width if console.is_terminal or "COLUMNS" in os.environ else sys.maxsize
        self._encoding = console.encoding

    def text(self, words: str, style: str = "") -> Text:
        # Escaped before it is measured, so that columns stay straight on an ASCII terminal.
        return Text(encodable(printable(words), self._encoding), style)

    def state(self, word: str) -> Text:
        return Text(word, STYLES.get(word, ""))

    def print(self, *parts: Text | str) -> None:
        self._console.print(Text.assemble(*(self.text(p) if isinstance(p, str) else p for p in parts)))

    def heading(self, words: str) -> None:
        self.print()
        self.print(self.text(words, "bold"))

    def column(
        self, title: str, cells: Sequence[Text | str], *, right: bool = False, least: int | None = None
    ) -> Column:
        texts = [self.text(cell) if isinstance(cell, str) else cell for cell in cells]
        return Column(self.text(title, "dim"), texts, right, least)

    def fits(self, columns: Sequence[Column], *, indent: str = "") -> bool:
        return sum(column.width for column in columns) <= self._room(columns, indent)

    def _room(self, columns: Sequence[Column], indent: str) -> int:
        return self._table_width - len(indent) - len(_GAP) * (len(columns) - 1)

    def table(self, columns: Sequence[Column], *, indent: str = "") -> None:
        self.print_lines(self.table_lines(columns, indent=indent))

    def print_lines(self, lines: Sequence[Text]) -> None:
        if lines:
            self._console.print(Text("\n").join(lines))

    def table_lines(self, columns: Sequence[Column], *, indent: str = "") -> list[Text]:
        """Lay a table out by hand, since rich's own tables take seconds for a thousand rows."""
        widths = [column.width for column in columns]
        room = self._room(columns, indent)
        widths = [
            min(width, max(room, 20)) if each.least else width
            for each, width in zip(columns, widths, strict=True)
        ]
        while sum(widths) > room:
            slack = [width - (each.least or width) for each, width in zip(columns, widths, strict=True)]
            if max(slack) <= 0:
                break
            widths[slack.index(max(slack))] -= 1
        rows = list(zip(*(column.cells for column in columns), strict=True))
        if any(column.title for column in columns):
            rows.insert(0, tuple(column.title for column in columns))
        lines = []
        for row in rows:
            line = Text(indent)
            for cell, column, width in zip(row, columns, widths, strict=True):
                cell = self.cut(cell, width)
                padding = " " * (width - cell.cell_len)
                line.append(padding if column.right else "").append_text(cell)
                line.append(_GAP if column.right else padding + _GAP)
            line.rstrip()
            lines.append(line)
        return lines

    def cut(self, cell: Text, width: int) -> Text:
        """Shorten a cell by cutting out its middle, since names in a sweep tend to differ at their end."""
        if cell.cell_len <= width:
            return cell
        mark, words, kept = "…" if self.has_unicode else "..", cell.plain, width
        while cell_len(short := words[: kept // 2] + mark + words[len(words) - (kept + 1) // 2 :]) > width:
            kept -= 1
        return Text(short, cell.style)


def write_plain(text: str) -> None:
    """Write text as it is, except that control characters other than tabs and line ends are escaped."""
    sys.stdout.write(encodable(_CONTROL.sub(lambda match: printable(match[0]), text), sys.stdout.encoding))
    sys.stdout.flush()


def print_json(data: Any) -> None:
    print(json.dumps(_without_nan(data), allow_nan=False, default=str))


def _without_nan(data: Any) -> Any:
    if isinstance(data, float):
        return data if math.isfinite(data) else json.dumps(data)
    if isinstance(data, dict):
        return {key: _without_nan(value) for key, value in data.items()}
    return [_without_nan(item) for item in data] if isinstance(data, (list, tuple)) else data


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
    return "" if value is None else str(value)


def amount(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def date(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, ValueError, OSError):
        return "?"
