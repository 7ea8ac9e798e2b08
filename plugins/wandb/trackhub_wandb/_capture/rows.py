"""Gives each value of a captured `log()` its step, as import would once the row is complete."""

from __future__ import annotations

import time as clock
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from trackhub.sources import Axes, LeftOut, StepWas, Stream, Summary, Values
from trackhub_wandb._capture.values import NUMBERS, Converter
from trackhub_wandb._format.steps import Definitions, Steps
from trackhub_wandb._format.values import INTERNAL, STRINGS, is_same, time_of


class _Statistics:
    """What `define_metric(summary=...)` can ask for."""

    def __init__(self, value: float) -> None:
        self.first = self.last = self.min = self.max = self.mean = value
        self._count = 1

    def add(self, value: float) -> None:
        self._count += 1
        self.last, self.min, self.max = value, min(self.min, value), max(self.max, value)
        self.mean += (value - self.mean) / self._count


class Rows:
    def __init__(self, stream: Stream, converter: Converter) -> None:
        self.step = 0
        """W&B's `_step` of the row that is open."""
        self.last_step = 0
        self._step_was: StepWas = "counted"  # for the open row
        self._stream = stream
        self._converter = converter
        self._steps = Steps()
        self._asked = Definitions()
        self._is_defined = False
        self._axes: dict[str, str] = {}
        self._seen: set[str] = set()  # the series that have had a value since the first definition
        self._row: dict[str, Any] = {}  # the numbers of the open row
        self._row_axes: set[str] = set()  # the declared axes of the open row's series
        self._unawaited: set[str] = set()  # the axes that no value waits for
        self._repeated: dict[str, Any] = {}  # what W&B adds for an axis to a row that lacks it
        self._waiting: list[tuple[str, dict[str, Any], float]] = []
        self._waited: dict[str, Any] = {}
        self._statistics: dict[str, _Statistics | None] = {}

    def define(self, name: str, axis: str | None, summary: str | None, *, repeats_axis: bool) -> None:
        if axis:
            self._steps.define(name, axis)
            if repeats_axis and axis not in INTERNAL:
                self._repeated.setdefault(axis, 0)
        if summary:
            self._asked.add(name, summary.lower())
            self._statistics = {name: each for name, each in self._statistics.items() if each}
        self._is_defined |= bool(axis or summary)

    def follow_tensorboard(self) -> None:
        """With `sync_tensorboard`, W&B ignores `step=`, and this column has the steps of the event files."""
        self._steps.define("*", "global_step", start=None)
        self._unawaited.add("global_step")
        self._is_defined = True

    def log(self, data: Mapping[str, Any], step: Any, commit: bool | None) -> None:
        closes = commit or (commit is None and step is None)
        if step is None:
            step = self.step
        else:
            if (step := int(step)) > self.step:
                if self._is_defined:
                    self._end_row()
                self._row, self.step = {}, step
            self._step_was = "given"
        try:
            if (
                not (self._is_defined or self._row)
                and self._steps.plain.issuperset(data)
                and NUMBERS.issuperset(map(type, data.values()))
            ):
                self.last_step = step
                self._stream.log({**data}, step, step_was=self._step_was)
                if not closes and step == self.step:
                    self._row = {**data}
            elif (numbers := self._converter.numbers(data)) is not None:
                self._add(numbers, step, None, closes)
            else:
                self._convert(data, step, closes)
        finally:
            if closes and step == self.step:
                if self._row or self._is_defined:
                    self._end_row()
                self.step, self._step_was = step + 1, "counted"

    def forget(self, names: Iterable[str]) -> None:
        """The script has set these names in the summary, and its values must stay."""
        for name in names:
            self._waited.pop(name, None)

    def flush(self) -> None:
        self._end_row()
        summary = dict(self._waited)
        for name, statistics in self._statistics.items():
            for kind in (self._asked.get(name) or "").split(",") if statistics else ():
                if hasattr(statistics, kind):
                    summary[f"{name}/{kind}"] = getattr(statistics, kind)
        self._stream.add(Summary(summary))

    def _convert(self, data: Mapping[str, Any], step: int, closes: bool) -> None:
        time = time_of(data)
        numbers, texts, items = self._converter.split(data, step)
        self._add(numbers, step, time, closes)
        if texts:
            self._stream.add(Summary(texts))
            self._stream.add(LeftOut(STRINGS, len(texts)))
        for name, item in items:
            if axis := self._steps.declared_axis(name):
                self._row_axes.add(axis)
            if hasattr(item, "step"):
                item = msgspec.structs.replace(item, step=self._steps.step(name, self._row, step))
            if isinstance(item, Values):
                self._log(name, item.values, item.step, time)
            else:
                self._stream.add(item)

    def _add(self, numbers: dict[str, Any], step: int, time: float | None, closes: bool) -> None:
        # W&B drops a call whose step is past. Its values are kept here, but are no part of the open row.
        row = self._row if step == self.step else {}
        if row:
            numbers = {name: each for name, each in numbers.items() if not is_same(row.get(name), each)}
        row.update(numbers)
        self._steps.follow(numbers)
        if self._waiting:
            self._release(row)
        if self._asked:
            self._count(numbers)
        if self._waited:
            self._waited.update({name: numbers[name] for name in self._waited.keys() & numbers.keys()})
        groups = self._by_axis(numbers)
        if self._is_defined and not self._seen.issuperset(numbers):
            # Some trackers store the axis beside each point, so they must know it before the first.
            self._seen.update(numbers)
            for name in self._steps.latest.keys() & numbers.keys():
                self._steps.step(name, row, step)
            self._send_axes()
        for axis, values in groups.items():
            if axis:
                self._row_axes.add(axis)
            if closes or not axis or axis in row or axis in self._unawaited or row is not self._row:
                self._send(axis, values, row, step, time)
            else:
                # A later call may add the axis to this row. Until then, the summary keeps the values from a kill.
                self._waiting.append((axis, values, time or clock.time()))
                self._waited.update(values)
                self._stream.add(Summary(values))

    def _by_axis(self, numbers: dict[str, Any]) -> dict[str | None, dict[str, Any]]:
        axes = list(map(self._steps.declared_axis, numbers))
        if len(set(axes)) == 1:
            return {axes[0]: numbers}
        # The values without an axis go first, since the other values' axes are among them.
        groups: dict[str | None, dict[str, Any]] = {axis: {} for axis in sorted(axes, key=bool)}
        for axis, (name, value) in zip(axes, numbers.items(), strict=True):
            groups[axis][name] = value
        return groups

    def _send(
        self, axis: str | None, values: dict[str, Any], row: dict[str, Any], own: int, time: float | None
    ) -> None:
        by_step: dict[int, dict[str, Any]] = {}
        if axis or self._steps.plain.issuperset(values):  # All the values have the same step.
            by_step[self._steps.step(next(iter(values)), row, own)] = values
        else:
            for name, value in values.items():
                by_step.setdefault(self._steps.step(name, row, own), {})[name] = value
        for self.last_step, each in by_step.items():
            self._log(next(iter(each)), each, self.last_step, time)

    def _log(self, series: str, values: Mapping[str, Any], step: int, time: float | None) -> None:
        self._stream.log(
            values, step, time, step_was=self._step_was if series in self._steps.plain else "given"
        )

    def _count(self, numbers: Mapping[str, Any]) -> None:
        for name, value in numbers.items():
            if statistics := self._statistics.get(name):
                statistics.add(value)
            elif name not in self._statistics:
                self._statistics[name] = _Statistics(value) if self._asked.get(name) else None

    def _release(self, axes: Mapping[str, Any]) -> None:
        waiting, self._waiting = self._waiting, [each for each in self._waiting if each[0] not in axes]
        for axis, values, time in waiting:
            if axis in axes:
                self._send(axis, values, self._row, self.step, time)

    def _end_row(self) -> None:
        if self._is_defined:
            self._release(self._steps.latest)
            for axis, last in self._repeated.items():
                if axis in self._row:
                    self._repeated[axis] = self._row[axis]
                elif axis in self._row_axes:
                    self._stream.log({axis: last}, self._steps.step(axis, self._row, self.step))
            self._row_axes.clear()
            self._send_axes()
        self._row = {}

    def _send_axes(self) -> None:
        if (axes := self._steps.axes()) != self._axes:
            self._axes = axes
            self._stream.add(Axes(axes))
