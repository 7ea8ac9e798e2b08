"""Rich values as tables, Markdown and CSV, for trackers that cannot show them natively."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from trackhub._base.public import public
from trackhub._values.base import Value, distinct
from trackhub._values.confusion import ConfusionMatrix
from trackhub._values.curve import Curve
from trackhub._values.histogram import Histogram
from trackhub._values.table import Cell, Table, TableContent
from trackhub._values.text import Text

_MAX_DENSE_CLASSES = 100
# These are escaped as HTML character references, since Markdown dialects disagree on what a backslash can escape.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|[\x00-\x08\x0b\x0c\x0e-\x1f]")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]\d+(\.\d*)?([eE][+-]?\d+)?")


@public("trackhub.plugin")
def as_table(value: Value) -> Table:
    """Return a Table, Histogram, ConfusionMatrix or Curve as a table.

    A histogram has the columns `from`, `to` and `count`. A curve's columns are named after its axes. A confusion matrix
    has `actual`, `predicted`, `count` and, if normalised, `share`; with over 100 classes, counts of 0 are left out.
    """
    rows: list[list[Cell]]
    if isinstance(value, Table):
        return value
    if isinstance(value, Histogram):
        columns = ["from", "to", "count"]
        rows = [list(row) for row in zip(value.edges, value.edges[1:], value.counts, strict=False)]
    elif isinstance(value, Curve):
        columns = distinct([value.x_label, value.y_label])
        rows = [list(point) for point in zip(value.x, value.y, strict=True)]
    elif isinstance(value, ConfusionMatrix):
        columns = ["actual", "predicted", "count", "share"][: 4 if value.normalize else 3]
        rows = _long_form(value, len(columns))
    else:
        raise TypeError(f"as_table() cannot show a value of type {type(value).__name__}.")
    return Table.__from_content__(TableContent(columns=columns, rows=rows))


def _long_form(matrix: ConfusionMatrix, width: int) -> list[list[Cell]]:
    dense = len(matrix.labels) <= _MAX_DENSE_CLASSES
    rows: list[list[Cell]] = []
    for actual, counts in zip(matrix.labels, matrix.counts, strict=True):
        total = sum(counts) or 1
        for predicted, count in zip(matrix.labels, counts, strict=True):
            if count or dense:
                row: list[Cell] = [actual, predicted, count, count / total]
                rows.append(row[:width])
    return rows


@public("trackhub.plugin")
def as_markdown(value: Value) -> str:
    """Return a Table or a Text as Markdown in which the user's text is never taken for markup.

    Floats are rounded to 7 significant digits.
    """
    if isinstance(value, Text):
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", value.text)), default=0))
        # Python-Markdown drops these two control characters, which could join shorter runs of backticks into a fence.
        text = value.text.replace("\x02", "\ufffd").replace("\x03", "\ufffd")
        return f"{fence}\n{text}\n{fence}"
    if not isinstance(value, Table):
        raise TypeError(f"as_markdown() cannot show a value of type {type(value).__name__}.")
    lines = [list(map(_markdown_cell, row)) for row in _with_header(value)]
    lines.insert(1, ["---"] * len(value.columns))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _with_header(table: Table) -> list[list[Cell]]:
    return [list(table.columns), *table.rows]


def _markdown_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        escaped = _MARKUP.sub(lambda match: f"&#{ord(match[0])};" if match[0] >= " " else "\ufffd", cell)
        return "<br>".join(escaped.splitlines())
    if isinstance(cell, float):
        return f"{cell:.7g}"
    return "" if cell is None else str(cell)


@public("trackhub.plugin")
def as_csv(value: Table) -> str:
    """Return a table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(csv_cell, row) for row in _with_header(value))
    return buffer.getvalue()


def write_csv(path: Path, columns: list[str], rows: Iterable[list[Cell]]) -> None:
    """Write rows to a file as `as_csv` formats them. They are streamed, so they need not fit in memory."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(csv_cell, columns))
        writer.writerows(map(csv_cell, row) for row in rows)


def csv_cell(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    # Python 3.10 cannot write NUL to a CSV.
    cell = cell.replace("\0", "\ufffd")
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
