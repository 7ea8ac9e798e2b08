"""Reading CSV and TSV files as programs write them, and as spreadsheets save them again."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from trackhub._base.errors import TrackhubError
from trackhub._importing import cells
from trackhub.sources import Damage, LeftOut

_LONGEST_LINE = 1_000_000
_MOST_COLUMNS = 10_000
_HEADER_WITHIN = 50
_AXES = ("step", "epoch")
STEP_COLUMNS = (
    "step",
    "global_step",
    "trainer/global_step",  # Lightning, in W&B
    "train/global_step",  # Transformers, in W&B
    "time/total_timesteps",  # Stable-Baselines3
    "total_timesteps",
    "misc/total_timesteps",  # OpenAI's baselines
    "timesteps_total",  # RLlib
    "totalenvinteracts",  # Spinning Up
    "num_updates",  # fairseq
    "iteration",  # Detectron2
    "iter",
    "training_iteration",  # Ray Tune
    "steps",
    "epoch",
    "_step",
)
"""The usual trainers' names for the step, the best first."""
_NOT_UTF8 = re.compile("[\udc80-\udcff\0]")


class Unreadable(TrackhubError):
    """A whole file cannot be read, for the reason given."""


class Line(NamedTuple):
    number: int
    values: dict[str, float | str]
    """The line's cells by column, without the empty ones. A cell is text only in a column that has no numbers."""


def lines_of(path: Path) -> Iterator[str]:
    """Yield a file's lines. A byte that is not UTF-8 becomes a surrogate, so that only its own cell is lost."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        while line := file.readline(_LONGEST_LINE + 1):
            if len(line) > _LONGEST_LINE:
                raise Unreadable(f"it has a line of more than {_LONGEST_LINE:,} characters.")
            yield line


def column_called(names: list[str], *wanted: str) -> str | None:
    """The first of `wanted` that is among the names, exactly or else in another case."""
    for each in wanted:
        for name in sorted(names, key=lambda name: name != each):
            if name.casefold() == each.strip().casefold():
                return name
    return None


class _Header(NamedTuple):
    rank: tuple[bool, bool, int]
    line: int
    names: list[str]
    delimiter: str


class Sheet:
    def __init__(self, path: Path) -> None:
        """Find the header, or raise `Unreadable`."""
        self.path = path
        head = list(islice(lines_of(path), _HEADER_WITHIN))
        if not any(line.strip() for line in head):
            raise Unreadable("it is empty.")
        headers = [header for delimiter in ",;\t|" for header in _headers(head, delimiter)]
        best = max(headers, key=lambda each: each.rank, default=None)
        if _NOT_UTF8.search("".join(best.names) if best else head[0]):
            raise Unreadable("it is not UTF-8 text. Save it as CSV in UTF-8.")
        if not best:
            raise Unreadable("it has no row of column names above its numbers. Add one.")
        self._header = best
        self.names = _in_usual_case(best.names)
        if len(self.names) > _MOST_COLUMNS:
            raise Unreadable(f"it has more than {_MOST_COLUMNS:,} columns.")
        if repeated := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise Unreadable(f"two columns are called {repeated[0]!r}. Rename one.")
        self._survey: tuple[str | None, set[str]] | None = None

    def lines(self) -> Iterator[Line | Damage | LeftOut]:
        mark, numeric = self._survey = self._survey or self._scan_numbers()
        for row in self._rows():
            if isinstance(row, Damage):
                yield row
                continue
            number, values = row[0], dict[str, float | str]()
            for name, cell in zip(self.names, row[1], strict=False):
                if not cell:
                    continue
                if not name:
                    yield LeftOut("cells in a column without a name")
                elif (value := cells.number(cell, mark)) is not None:
                    values[name] = value
                elif cell.lower() in cells.MISSING:
                    continue
                elif name in numeric:
                    yield Damage(f"{self.path}, line {number}: {cell[:40]!r} under {name!r} is not a number.")
                else:
                    values[name] = cell
            if values:
                yield Line(number, values)

    def _scan_numbers(self) -> tuple[str | None, set[str]]:
        """Return the decimal mark and the numeric columns. All cells are read, since one cell may be ambiguous."""
        marks: set[str | None] = set()
        numeric, doubt = set(), None
        for row in self._rows():
            for name, cell in () if isinstance(row, Damage) else zip(self.names, row[1], strict=False):
                if not cell or (name in numeric and "." in marks and "," not in cell and "," not in marks):
                    continue
                marks.add(cells.mark_shown_by(cell))
                try:
                    if cells.number(cell, None) is None:
                        continue
                except cells.Ambiguous:
                    doubt = doubt if doubt and "," in doubt[1] else (row[0], cell)  # type: ignore[index]
                numeric.add(name)
        marks.discard(None)
        if len(marks) == 1:
            return marks.pop(), numeric
        # If in doubt assume decimal points, as programs write. Semicolons, though, suggest decimal commas.
        if doubt and (marks or "," in doubt[1] or self._header.delimiter == ";"):
            raise Unreadable(
                f"{doubt[1]!r} in line {doubt[0]} may have a decimal mark or a mark for thousands. "
                "Save the file with commas between cells, decimal points, and no marks for thousands."
            )
        return ".", numeric

    def _rows(self) -> Iterator[tuple[int, list[str]] | Damage]:
        last = ""

        def remembered() -> Iterator[str]:
            nonlocal last
            for line in lines_of(self.path):
                last = line
                yield line

        header, width = self._header, len(self.names)
        reader = csv.reader(
            islice(remembered(), header.line, None), delimiter=header.delimiter, skipinitialspace=True
        )
        while True:
            number = header.line + reader.line_num + 1
            try:
                row = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                yield Damage(f"{self.path}, line {number}: {error}.")
                continue
            if not any(row) or row[:width] == header.names:
                continue
            if any(row[width:]):
                yield Damage(f"{self.path}, line {number}: it has {len(row)} cells under {width} names.")
            elif len(row) < width and not last.endswith(("\n", "\r")):
                yield Damage(f"{self.path}, line {number}: it is cut short.")
            elif header.line + reader.line_num > number and any(
                cell.count(header.delimiter) >= width - 1 > 0 for cell in row
            ):
                yield Damage(f"{self.path}, line {number}: a quote that opens here takes in the next lines.")
            else:
                yield number, row


def _in_usual_case(names: list[str]) -> list[str]:
    """Lower the case of names that a spreadsheet recased, as in `STEP,LOSS` or `Step,Loss`, but not of `PSNR` alone."""
    is_recased = any(name.lower() in _AXES for name in names) and any(
        all(name == recase(name) for name in names) for recase in (str.upper, str.title, str.capitalize)
    )
    return [name.lower() if is_recased or name.lower() in _AXES else name for name in names]


def _headers(head: list[str], delimiter: str) -> Iterator[_Header]:
    """Yield the rows that could be the header, ranked by having a step column, then by fitting the rows below."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    rows: list[tuple[int, list[str], bool]] = []
    try:
        for row in reader:
            row = [cell.strip() for cell in row]
            if any(row):
                rows.append((reader.line_num, row, any(cells.number(cell, ".") is not None for cell in row)))
    except csv.Error:
        pass
    widest_above = 0
    for position, (line, row, has_numbers) in enumerate(rows):
        while not row[-1]:
            row = row[:-1]
        filled = sum(map(bool, row))
        has_axis = any(cell.lower() in STEP_COLUMNS for cell in row)
        below = next((each for _, each, has_numbers in rows[position + 1 :] if has_numbers), None)
        is_last = position == len(rows) - 1
        # Text below rows of numbers is a remark, or a second table.
        if (has_axis or not has_numbers) and (below or (is_last and has_axis)) and filled > widest_above:
            yield _Header(
                (has_axis and filled > 1, not (below and any(below[len(row) :])), filled),
                line,
                row,
                delimiter,
            )
        if has_numbers:
            widest_above = max(widest_above, filled)
