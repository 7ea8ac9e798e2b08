"""Which series a series is drawn against."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

from trackhub._base.public import public
from trackhub._contract.data import Row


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
        """Call it for each row. Return the values of the axes that it has, and the latest of those that it needs."""
        if not (axes := self._saved.get("axes")):
            return {}
        latest = self._saved.setdefault("axis_values", {})
        own = {axis: row.values[axis] for axis in axes.values() if axis in row.values and axis != "step"}
        own = {axis: value for axis, value in own.items() if math.isfinite(value)}
        latest.update({axis: [row.step, value] for axis, value in own.items()})
        needed = filter(None, map(self.axis_of, row.values))
        # After a rewind, the latest value is of a step that is yet to come.
        return {axis: latest[axis][1] for axis in needed if latest[axis][0] <= row.step} | own
