"""Which series a series is drawn against."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, MutableMapping
from operator import itemgetter
from typing import Any

from trackhub._base.public import public
from trackhub._contract.data import Row

_NAMED_STEP = "step:"
# Points come late: from a device, from other ranks, or from an evaluator. So an axis has a history, of bounded size.
_NEWEST_KEPT = 500
_OLDER_KEPT = 200
_History = list[list[Any]]
"""By rising step: the step, the axis' value, and whether the values between this and the next were dropped."""


def closest_pattern(name: str, axes: Mapping[str, str]) -> str | None:
    if name in axes:
        return name
    patterns = (each for each in axes if "*" in each)
    matching = [
        each for each in patterns if re.fullmatch(".*".join(map(re.escape, each.split("*"))), name, re.S)
    ]
    return max(matching, key=lambda each: (len(each.replace("*", "")), each), default=None)


@public("trackhub.plugin")
def axis_of(name: str, axes: Mapping[str, str]) -> str | None:
    """Return the axis of the series `name`, or None for the step. `axes` is what `on_axes` gets.

    The series' own name decides before a pattern, and a longer pattern before a shorter one.
    """
    closest = closest_pattern(name, axes)
    return axes[closest] if closest and axes[closest] in axis_series(axes) - {name} else None


@public("trackhub.plugin")
def step_name(name: str, axes: Mapping[str, str]) -> str | None:
    """Return what the steps of the series `name` count, such as "epoch" for the axis "step:epoch", or None."""
    axis = axes.get(closest_pattern(name, axes) or "", "")
    return axis.removeprefix(_NAMED_STEP) if axis.startswith(_NAMED_STEP) else None


def axis_series(axes: Mapping[str, str]) -> set[str]:
    return {axis for axis in axes.values() if axis != "step" and not axis.startswith(_NAMED_STEP)}


@public("trackhub.plugin")
class AxisValues:
    """For a tracker that draws a point only if its axis has a value beside it. Pass `run.state` as `saved`."""

    def __init__(self, saved: MutableMapping[str, Any]) -> None:
        self._saved = saved
        self._by_name: dict[str, tuple[str | None, str | None]] = {}  # the axis, and the step's name

    def define(self, axes: Mapping[str, str]) -> None:
        """Take what `on_axes` was given."""
        self._saved["axes"], self._by_name = dict(axes), {}

    def axis_of(self, name: str) -> str | None:
        """Return the series' axis, or None for the step, which also stands in until the axis has a value.

        A step that has a name counts as an axis here.
        """
        axis, named_step = self._defined(name)
        return axis if axis in self._saved.get("axis_values", ()) else named_step

    def _defined(self, name: str) -> tuple[str | None, str | None]:
        if name not in self._by_name:
            axes = self._saved.get("axes", {})
            self._by_name[name] = axis_of(name, axes), step_name(name, axes)
        return self._by_name[name]

    def follow(self, row: Row) -> dict[str, float]:
        """Call it for each row. Return the values, at its step, of the axes that it has or needs."""
        if not (axes := self._saved.get("axes")):
            return {}
        histories: dict[str, _History] = self._saved.setdefault("axis_values", {})
        own = {axis: row.values[axis] for axis in axes.values() if axis in row.values and axis != "step"}
        own = {axis: value for axis, value in own.items() if math.isfinite(value)}
        for axis, value in own.items():
            _add(histories.setdefault(axis, []), row.step, value)
        values: dict[str, float] = {}
        for needed, named_step in dict.fromkeys(map(self._defined, row.values)):
            if named_step:
                values[named_step] = float(row.step)
            elif needed and math.isfinite(row.late_axes.get(needed, math.nan)):
                histories.setdefault(needed, [])  # From now on `axis_of()` names the axis.
                values[needed] = row.late_axes[needed]
            elif needed and histories.get(needed) and histories[needed][0][0] <= row.step:
                values[needed] = _value_at(histories[needed], row.step)
        return values | own


def _add(history: _History, step: int, value: float) -> None:
    while history and history[-1][0] >= step:  # The run has been rewound.
        history.pop()
    history.append([step, value, False])
    if len(history) > 2 * _NEWEST_KEPT:
        older = history[:-_NEWEST_KEPT]
        width = (older[-1][0] - older[0][0]) // _OLDER_KEPT + 1
        first_of_each_stretch = {at // width: [at, then, True] for at, then, _ in reversed(older)}
        history[:-_NEWEST_KEPT] = sorted(first_of_each_stretch.values())


def _value_at(history: _History, step: int) -> float:
    following = bisect_right(history, step, key=itemgetter(0))
    at, value, is_thinned = history[following - 1]
    if is_thinned and following < len(history):
        next_at, next_value, _ = history[following]
        value += (next_value - value) * (step - at) / (next_at - at)
    return float(value)
