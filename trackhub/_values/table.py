"""Tables of plain cells and images."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from trackhub._base.messages import encodable
from trackhub._base.public import public
from trackhub._base.secrets import mask_text
from trackhub._values.base import Content, Value, distinct, refuse_past
from trackhub._values.image import Image, ImageContent, is_picture
from trackhub._values.inputs import as_array, as_list, is_collection, plain

Cell = None | bool | int | float | str

MAX_ROWS = 1_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 10_000_000
MAX_TEXT_BYTES = 100_000_000
MAX_IMAGES = 10_000
MAX_IMAGE_BYTES = 100_000_000
_TOO_BIG = "Log a part of it, or write it to a file for run.log_artifact()."


class ImageCell(Content, frozen=True):
    row: int
    column: int
    image: ImageContent


class TableContent(Content, frozen=True):
    columns: list[str]
    rows: list[list[Cell]]
    images: tuple[ImageCell, ...] = ()
    append: bool = False

    def __post_init__(self) -> None:
        if not self.columns or len(set(self.columns)) < len(self.columns):
            raise ValueError("it needs columns with distinct names. Pass columns=[...].")
        _check_widths(self.rows, len(self.columns))
        for cell in self.images:
            if not (0 <= cell.row < len(self.rows) and 0 <= cell.column < len(self.columns)):
                raise ValueError("an image lies outside of it.")


@public("trackhub")
class Table(Value):
    """A table from rows (lists or dicts), a dict of columns, a 2-d array or a DataFrame.

    If the rows are lists, `columns` gives the columns' names. If the data has its own names, it selects columns.
    With `append=True`, the rows are added to those logged earlier under the same name, and get a `step` column.

    A DataFrame's index becomes a column, unless it is unnamed integers. A repeated column name is numbered:
    `crane`, `crane (2)`.

    A cell is `None`, a boolean, a number, a string or a picture (an `Image`, a figure or a Pillow image). No other
    rich value can be a cell, and anything else becomes text.
    """

    __content_type__ = TableContent

    def __init__(self, data: Any, *, columns: Iterable[Any] | None = None, append: bool = False) -> None:
        self._fill(_convert, data, columns, bool(append))

    @property
    def _own(self) -> TableContent:
        content: TableContent = self._checked()
        return content

    @property
    def columns(self) -> list[str]:
        """The names of the columns. No two are the same."""
        return self._own.columns

    @property
    def rows(self) -> list[list[Cell]]:
        """The cells, row by row. A cell with an image holds the text "[image]" or "[image: its caption]"."""
        return self._own.rows

    @property
    def images(self) -> dict[tuple[int, int], Image]:
        """The images in the table, keyed by (row index, column index), in the order of the rows."""
        return {(cell.row, cell.column): Image.__from_content__(cell.image) for cell in self._own.images}

    @property
    def append(self) -> bool:
        """Whether these rows are to be added to those logged earlier under the same name."""
        return self._own.append

    def _describe(self) -> str:
        return f"{len(self.rows)} rows, {len(self.columns)} columns"


def with_step(table: Table, step: int) -> Table:
    """Return the rows of a growing table with `step` as their first column, unless they have their own."""
    if "step" in table.columns:
        return table
    own = table.__content__()
    images = tuple(ImageCell(row=each.row, column=each.column + 1, image=each.image) for each in own.images)
    rows: list[list[Cell]] = [[step, *row] for row in own.rows]
    return Table.__from_content__(
        TableContent(columns=["step", *own.columns], rows=rows, images=images, append=True)
    )


def _convert(data: Any, wanted: Any, append: bool) -> TableContent:
    if wanted is not None:
        wanted = as_list(wanted, "columns", MAX_COLUMNS, "columns")
    if hasattr(data, "columns") and hasattr(data, "shape"):
        names, columns = _select(*_from_frame(data), wanted)
    elif isinstance(data, Mapping):
        names, columns = _select(list(data), list(data.values()), wanted)
    else:
        names, columns = _from_rows(data, wanted)
    if append and not names:  # An append may have no rows, and then has no column names either.
        names, columns = ["step"], [[]]
    cells: list[list[Cell]] = []
    text_bytes = 0
    images = _Images()
    for name, column in zip(names, columns, strict=True):
        items = _items(column, name)
        _check_size(len(items), len(names))
        if cells and len(items) != len(cells[0]):
            raise ValueError(
                f"column {name!r} has {len(items):,} cells and column {names[0]!r} has {len(cells[0]):,}. "
                "Fill the gaps with None."
            )
        items, text_bytes = _cells(images.taken_from(items, len(cells)), text_bytes)
        cells.append(items)
    return TableContent(
        columns=distinct([encodable(str(name))[:1000] for name in names]),
        rows=list(map(list, zip(*cells, strict=True))),
        images=tuple(sorted(images.cells, key=lambda cell: cell.row)),
        append=append,
    )


class _Images:
    def __init__(self) -> None:
        self.cells: list[ImageCell] = []
        self._bytes = 0

    def taken_from(self, items: list[Any], column: int) -> list[Any]:
        """Collect a column's images, and return the column with a placeholder text for each."""
        samples = dict(zip(map(type, items), items, strict=True))
        kinds = {kind for kind, item in samples.items() if isinstance(item, Image) or is_picture(item)}
        if not kinds:
            return items
        refuse_past(
            MAX_IMAGES, len(self.cells) + sum(type(each) in kinds for each in items), "images", _TOO_BIG
        )
        return [
            self._take(item, row, column) if type(item) in kinds else item for row, item in enumerate(items)
        ]

    def _take(self, item: Any, row: int, column: int) -> str:
        image = (item if isinstance(item, Image) else Image(item)).__content__()
        self._bytes += len(image.data)
        refuse_past(MAX_IMAGE_BYTES, self._bytes, "bytes of images", _TOO_BIG)
        self.cells.append(ImageCell(row=row, column=column, image=image))
        return f"[image: {image.caption}]" if image.caption else "[image]"


def _check_size(rows: int, columns: int) -> None:
    refuse_past(MAX_ROWS, rows, "rows", _TOO_BIG)
    refuse_past(MAX_COLUMNS, columns, "columns", _TOO_BIG)
    refuse_past(MAX_CELLS, rows * columns, "cells", _TOO_BIG)


def _check_widths(rows: Sequence[Sequence[Any]], width: int) -> None:
    if not set(map(len, rows)) <= {width}:
        index = next(index for index, row in enumerate(rows) if len(row) != width)
        raise ValueError(
            f"row {index} has {len(rows[index])} cells, but there are {width} columns. "
            "Give each row one cell per column, with None for a gap."
        )


def _from_frame(frame: Any) -> tuple[list[Any], list[Any]]:
    _check_size(*frame.shape)
    if not hasattr(frame, "iloc"):
        names = list(getattr(frame, "column_names", frame.columns))
        return names, [frame[name] for name in names]
    # Keep an index that carries data, as after groupby() or describe(). Unnamed row numbers do not.
    if any(name is not None for name in frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True) if len(frame) else frame
    names = [
        "/".join(str(part) for part in name if part != "") if isinstance(name, tuple) else name
        for name in frame.columns
    ]
    return names, [frame.iloc[:, index] for index in range(len(names))]


def _select(names: list[Any], columns: list[Any], wanted: list[Any] | None) -> tuple[list[Any], list[Any]]:
    if wanted is None:
        return names, columns
    by_name = dict(zip(names, columns, strict=True))
    for name in wanted:
        if name not in by_name:
            raise ValueError(f"it has no column {name!r}. Choose among {names!r:.300}.")
    return wanted, [by_name[name] for name in wanted]


def _from_rows(data: Any, wanted: list[Any] | None) -> tuple[list[Any], list[Any]]:
    array = as_array(data)
    if array is not None:
        if array.dtype.names:
            return _select(list(array.dtype.names), [array[name] for name in array.dtype.names], wanted)
        if array.ndim != 2:
            raise ValueError(f"its array has shape {array.shape}. Pass one of shape (rows, columns).")
        _check_size(*array.shape)
    rows = as_list(data, "its input", MAX_ROWS, "rows")
    if not rows:
        return wanted or [], [[] for _ in wanted or []]
    if isinstance(rows[0], Mapping):
        return _from_dicts(rows, wanted)
    if not set(map(type, rows)) <= {list, tuple}:
        if wanted is None and hasattr(rows[0], "_fields"):
            wanted = list(rows[0]._fields)
        rows = [as_list(row, f"row {index}", MAX_COLUMNS, "columns") for index, row in enumerate(rows)]
    names = list(range(len(rows[0]))) if wanted is None else wanted
    _check_size(len(rows), len(names))
    _check_widths(rows, len(names))
    return names, [[row[index] for row in rows] for index in range(len(names))]


def _from_dicts(rows: list[Any], wanted: list[Any] | None) -> tuple[list[Any], list[Any]]:
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        raise ValueError("some rows are dicts and some are not. Pass rows of one kind.")
    _check_size(len(rows), len(rows[0] if wanted is None else wanted))
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    names, _ = _select(names, names, wanted)
    _check_size(len(rows), len(names))
    return names, [[row.get(name) for row in rows] for name in names]


def _items(column: Any, name: Any) -> list[Any]:
    if hasattr(column, "to_pylist"):
        column = column.to_pylist()
    elif getattr(getattr(column, "dtype", None), "kind", "") in ("m", "M") and not hasattr(column, "iloc"):
        # For NumPy's times, tolist() would give a count of nanoseconds.
        column = column.astype(str)
    return as_list(column, f"column {name!r}", MAX_ROWS, "rows")


def _cells(items: list[Any], text_bytes: int) -> tuple[list[Cell], int]:
    """Return a column as plain cells, and the table's bytes of text so far."""
    kinds = set(map(type, items))
    if kinds <= {float, bool, type(None)} or (
        kinds == {int} and min(items) >= -(2**63) and max(items) < 2**63
    ):
        return items, text_bytes
    cells = []
    for item in items:
        cell = item if type(item) is str else _cell(item)
        if isinstance(cell, str):
            cell = cell if cell.isascii() else encodable(cell)
            text_bytes += len(cell) if cell.isascii() else len(cell.encode())
            if text_bytes > MAX_TEXT_BYTES:
                refuse_past(MAX_TEXT_BYTES, text_bytes, "bytes of text", _TOO_BIG)
        cells.append(cell)
    # Look for secrets in the whole column first. That costs far less than a search per cell, and seldom finds any.
    text = "\n".join(cell for cell in cells if isinstance(cell, str))
    if mask_text(text) != text:
        cells = [mask_text(cell) if isinstance(cell, str) else cell for cell in cells]
    return cells, text_bytes


def _cell(item: Any) -> Cell:
    item = plain(item)
    if item is None or isinstance(item, bool):
        return item
    if isinstance(item, int):
        return int(item) if -(2**63) <= item < 2**63 else str(item)
    if isinstance(item, float):
        return float(item)
    if isinstance(item, str):
        return encodable(item)
    if isinstance(item, Value):
        raise ValueError(
            f"a cell holds a rich value that is no image, {item!r}. Log that under a name of its own."
        )
    pandas = sys.modules.get("pandas")
    if pandas is not None and (item is pandas.NA or item is pandas.NaT):
        return None
    return encodable(str(item.tolist() if is_collection(item) and hasattr(item, "tolist") else item))
