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

# Points come late: from a device, from other ranks, or from an evaluator. So an axis has a history, of bounded size.
_NEWEST_KEPT = 500
_OLDER_KEPT = 200
_History = list[list[Any]]
"""By rising step: the step, the axis' value, and whether the values between this and the next were dropped."""


def closest_pattern(name: str, axes: Mapping[str, str]) -> str | None:
    matching = [each for each in axes if re.fullmatch(".*".join(map(re.escape, each.split("*"))), name, re.S)]
    return max(matching, key=lambda each: (each == name, len(each.replace("*", "")), each), default=None)


@public("trackhub.plugin")
def axis_of(name: str, axes: Mapping[str, str]) -> str | None:
    """Return the axis of the series `name`, or None for the step. `axes` is what `on_axes` gets.

    The series' own name decides before a pattern, and a longer pattern before a shorter one.
    """
    closest = closest_pattern(name, axes)
    return None if closest is None or axes[closest] in (name, "step") else axes[closest]


@public("trackhub.plugin")
class AxisValues:
    """For a tracker that draws a point only if its axis has a value beside it. Pass `run.state` as `saved`."""

    def __init__(self, saved: MutableMapping[str, Any]) -> None:
        self._saved = saved
        self._axis_by_name: dict[str, str | None] = {}

    def define(self, axes: Mapping[str, str]) -> None:
        """Take what `on_axes` was given."""
        self._saved["axes"], self._axis_by_name = dict(axes), {}

    def axis_of(self, name: str) -> str | None:
        """Return the series' axis, or None for the step, which also stands in until the axis has a value."""
        if name not in self._axis_by_name:
            self._axis_by_name[name] = axis_of(name, self._saved.get("axes", {}))
        axis = self._axis_by_name[name]
        return axis if axis in self._saved.get("axis_values", ()) else None

    def follow(self, row: Row) -> dict[str, float]:
        """Call it for each row. Return the values, at its step, of the axes that it has or needs."""
        if not (axes := self._saved.get("axes")):
            return {}
        histories: dict[str, _History] = self._saved.setdefault("axis_values", {})
        own = {axis: row.values[axis] for axis in axes.values() if axis in row.values and axis != "step"}
        own = {axis: value for axis, value in own.items() if math.isfinite(value)}
        for axis, value in own.items():
            _add(histories.setdefault(axis, []), row.step, value)
        needed = dict.fromkeys(filter(None, map(self.axis_of, row.values)))
        known = [axis for axis in needed if histories[axis][0][0] <= row.step]
        return {axis: _value_at(histories[axis], row.step) for axis in known} | own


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
