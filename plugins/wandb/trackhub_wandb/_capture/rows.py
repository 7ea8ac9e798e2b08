"""Gives each value of a captured `log()` its step, as W&B would once the row is complete."""

from __future__ import annotations

import time as clock
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from trackhub.sources import LeftOut, Stream, Summary, Values
from trackhub_wandb._capture.values import NUMBERS, Converter
from trackhub_wandb._format.steps import Definitions, whole
from trackhub_wandb._format.values import INTERNAL, STRINGS


class _Statistics:
    """What `define_metric(summary=...)` can ask for."""

    def __init__(self, value: float) -> None:
        self.first = self.last = self.min = self.max = self.mean = value
        self._count = 1

    def add(self, value: float) -> None:
        self._count += 1
        self.last, self.min, self.max = value, min(self.min, value), max(self.max, value)
        self.mean += (value - self.mean) / self._count


def _spellings(name: str) -> tuple[str, str]:
    """The name may stem from nested dicts."""
    return name, name.replace("/", ".")


class Rows:
    def __init__(self, stream: Stream, converter: Converter) -> None:
        self.step = 0
        """W&B's `_step` of the row that is open."""
        self.last_step = 0
        self.unawaited: set[str] = set()
        """The axes that no value waits for."""
        self._stream = stream
        self._converter = converter
        self._axes = Definitions()
        self._asked = Definitions()
        self._is_defined = False
        self._axis_of: dict[str, str | None] = {}
        self._latest: dict[str, int | None] = {}  # each axis' value, which a row without it inherits
        self._in_row: set[str] = set()
        self._unusable: set[str] = set()
        self._waiting: list[tuple[str, dict[str, Any], float]] = []
        self._waited: dict[str, Any] = {}
        self._statistics: dict[str, _Statistics | None] = {}

    def define(self, name: str, axis: str | None, summary: str | None) -> None:
        if axis:
            self._axes.add(name, axis)
            self._latest.setdefault(axis, None)
        if summary:
            self._asked.add(name, summary.lower())
            self._statistics = {name: each for name, each in self._statistics.items() if each}
        self._is_defined |= bool(axis or summary)
        self._axis_of.clear()

    def log(self, data: Mapping[str, Any], step: Any, commit: bool | None) -> None:
        closes = commit or (commit is None and step is None)
        if step is None:
            step = self.step
        elif (step := int(step)) > self.step:
            if self._is_defined:
                self._end_row()
            self.step = step
        try:
            if (
                not self._is_defined
                and NUMBERS.issuperset(map(type, data.values()))
                and INTERNAL.isdisjoint(data)
            ):
                self.last_step = step
                self._stream.log(dict(data), step)
            elif (numbers := self._converter.numbers(data)) is not None:
                self._add(numbers, step, None, closes)
            else:
                self._convert(data, step, closes)
        finally:
            if closes and self._is_defined:
                self._end_row()
            if closes and step == self.step:
                self.step += 1

    def forget(self, names: Iterable[str]) -> None:
        """The script has set these in the summary."""
        for name in names:
            self._waited.pop(name, None)

    def flush(self) -> None:
        self._end_row()
        summary = dict(self._waited)
        for name, statistics in self._statistics.items():
            for kind in (self._asked.get(*_spellings(name)) or "").split(",") if statistics else ():
                if hasattr(statistics, kind):
                    summary[f"{name}/{kind}"] = getattr(statistics, kind)
        self._stream.add(Summary(summary))

    def _convert(self, data: Mapping[str, Any], step: int, closes: bool) -> None:
        time = data.get("_timestamp")
        time = time if isinstance(time, (int, float)) and 0 < time < 1e11 else None
        numbers, texts, items = self._converter.split(data, step)
        self._add(numbers, step, time, closes)
        if texts:
            self._stream.add(Summary(texts))
            self._stream.add(LeftOut(STRINGS, len(texts)))
        for name, item in items:
            if hasattr(item, "step"):
                item = msgspec.structs.replace(item, step=self._step_on(self._axis(name), step))
            if isinstance(item, Values):
                self._stream.log(item.values, item.step, time)
            else:
                self._stream.add(item)

    def _add(self, numbers: dict[str, Any], step: int, time: float | None, closes: bool) -> None:
        if not self._is_defined:
            self.last_step = step
            self._stream.log(numbers, step, time)
            return
        for axis in self._latest.keys() & numbers.keys():
            self._latest[axis] = whole(numbers[axis])
            self._in_row.add(axis)
            if self._latest[axis] is None:
                self._unusable.add(axis)
                self.unawaited.add(axis)
        if self._waiting:
            self._release(self._in_row)
        if self._asked:
            self._count(numbers)
        if self._waited:
            self._waited.update({name: numbers[name] for name in self._waited.keys() & numbers.keys()})
        for each, values in self._by_axis(numbers).items():
            if closes or each is None or each in self._in_row or each in self.unawaited:
                self.last_step = self._step_on(each, step)
                self._stream.log(values, self.last_step, time)
            else:
                # A later call may add the axis to this row. Until then, the summary keeps the values from a kill.
                self._waiting.append((each, values, time or clock.time()))
                self._waited.update(values)
                self._stream.add(Summary(values))

    def _by_axis(self, numbers: dict[str, Any]) -> dict[str | None, dict[str, Any]]:
        if not self._axis_of.keys() >= numbers.keys():
            self._axis_of |= {name: self._axis(name) for name in numbers}
        axes = list(map(self._axis_of.__getitem__, numbers))
        if len(set(axes)) == 1:
            return {axes[0]: numbers}
        groups: dict[str | None, dict[str, Any]] = {axis: {} for axis in axes}
        for axis, (name, value) in zip(axes, numbers.items(), strict=True):
            groups[axis][name] = value
        return groups

    def _axis(self, name: str) -> str | None:
        if name not in self._axis_of:
            self._axis_of[name] = self._axes.get(*_spellings(name))
        return self._axis_of[name]

    def _step_on(self, axis: str | None, own: int) -> int:
        step = None if axis is None or axis in self._unusable else self._latest[axis]
        return own if step is None else step

    def _count(self, numbers: Mapping[str, Any]) -> None:
        for name, value in numbers.items():
            if statistics := self._statistics.get(name):
                statistics.add(value)
            elif name not in self._statistics:
                asked = self._asked.get(*_spellings(name))
                self._statistics[name] = _Statistics(value) if asked else None

    def _release(self, axes: Iterable[str]) -> None:
        waiting, self._waiting = self._waiting, [each for each in self._waiting if each[0] not in axes]
        for axis, values, time in waiting:
            if axis in axes:
                self._stream.log(values, self._step_on(axis, self.step), time)

    def _end_row(self) -> None:
        if self._waiting:
            self._release(self._latest)
        self._in_row.clear()
