"""The step of each value in a run's rows, for capture and import alike.

W&B's own `_step` often just counts the calls of `log()`, so a series takes its steps from an axis where it has one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trackhub_wandb._format.values import INTERNAL

# The step columns of Lightning, Transformers and `sync_tensorboard`, and the one that scripts use most.
_COLUMNS = ("trainer/global_step", "train/global_step", "global_step", "step")


def whole(value: Any) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**63 else None


class Definitions:
    """What `define_metric()` has said of names and of their beginnings."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._starts: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._names or self._starts)

    def add(self, pattern: str, said: str) -> None:
        (self._starts if pattern.endswith("*") else self._names)[pattern.removesuffix("*")] = said

    def get(self, name: str) -> str | None:
        spellings = name, name.replace("/", ".")  # W&B joins nested keys with a dot.
        if exact := next(filter(None, map(self._names.get, spellings)), None):
            return exact
        starts = [start for start in self._starts if any(each.startswith(start) for each in spellings)]
        return self._starts[max(starts, key=len)] if starts else None


class Steps:
    """A series' first row decides its axis: the declared one, else a usual column of that row, else `_step`."""

    def __init__(self) -> None:
        self.latest: dict[str, int | None] = {}
        """The value of each declared axis, which a row without the axis inherits. None stands for `_step`."""
        self.plain: set[str] = set()
        """The series that go by `_step`."""
        self._definitions = Definitions()
        self._declared: dict[str, str | None] = {}  # by series
        self._undeclared: dict[str, tuple[str | None, int, int]] = {}  # column, last step, last `_step`
        self._fractional_axes: set[str] = set()
        self._fallen_columns: set[str] = set()
        self._left_column: set[str] = set()  # series
        self._left_column_later: set[str] = set()  # series, as known from an earlier reading

    def with_hindsight(self) -> Steps:
        """For reading the same rows again: an axis that failed a series halfway is not used for it at all."""
        again = Steps()
        again._fractional_axes, again._left_column_later = self._fractional_axes, self._left_column
        return again

    def define(self, pattern: str, axis: str, *, start: int | None = 0) -> None:
        """`start` is the step of the rows that come before the axis has a value."""
        self._definitions.add(pattern, axis)
        self.latest.setdefault(axis, None if axis in self._fractional_axes or axis in INTERNAL else start)

    def follow(self, row: Mapping[str, Any]) -> None:
        """Take the values of the declared axes. Call it before `step()` for the same row."""
        for axis in self.latest.keys() & row.keys():
            if (step := whole(row[axis])) is None:
                self._fractional_axes.add(axis)
            self.latest[axis] = None if axis in self._fractional_axes else step

    def declared_axis(self, name: str) -> str | None:
        if name not in self._declared:
            self._declared[name] = self._definitions.get(name)
        return self._declared[name]

    def axes(self) -> dict[str, str]:
        """Each series' declared axis, as `define_axis()` takes it. An axis of whole numbers has become the step."""

        def drawn_against(axis: str) -> str:
            if self.latest[axis] is not None:
                return f"step:{axis}"
            # The series goes by `_step`, so the axis must too.
            return axis if axis in self.plain or self._declared.get(axis) == axis else "step"

        declared = self._declared.items()
        return {
            name: drawn_against(axis) for name, axis in declared if axis and axis not in (name, *_COLUMNS)
        }

    def step(self, name: str, row: Mapping[str, Any], own: int) -> int:
        """`own` is the row's `_step`."""
        if name in self.plain:
            return own
        if axis := self.declared_axis(name):
            return own if (step := self.latest[axis]) is None else step
        step = self._undeclared_step(name, row, own)
        return own if name in self._left_column_later else step

    def _undeclared_step(self, name: str, row: Mapping[str, Any], own: int) -> int:
        """A column that nobody declared counts a series' steps only while it rises."""
        column, last, last_own = self._undeclared.get(name) or (self._usual_column(row), -1, -1)
        if column is None and last < own:
            self.plain.add(name)
            return own
        if own == last_own:
            return last
        step = whole(row.get(column)) if column else None
        if step is None or step <= last:
            if column and step is not None:
                self._fallen_columns.add(column)
            self._left_column.add(name)
            # The series must not go back when it leaves the column.
            column, step = None, max(own, last + 1)
        self._undeclared[name] = column, step, own
        return step

    def _usual_column(self, row: Mapping[str, Any]) -> str | None:
        usable = (each for each in _COLUMNS if each not in self._fallen_columns)
        column = next((each for each in usable if whole(row.get(each)) is not None), None)
        # Beside `epoch`, a bare `step` often counts the batches of each epoch.
        return None if column == "step" and "epoch" in row else column
