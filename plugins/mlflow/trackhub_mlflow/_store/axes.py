"""Axes. MLflow's page draws against any metric, but drops the points at steps where that metric has no value.

So each axis gets a second series, which also has a value at each step of the series that are drawn against it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trackhub.plugin import AxisValues, Row
from trackhub_mlflow._format import tags
from trackhub_mlflow._store.run import StoredRun

PREFIX = "trackhub.axis/"


class Axes:
    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._values = AxisValues(run.info.state)

    def define(self, axes: Mapping[str, str]) -> None:
        self._values.define(axes)
        if not self._run.attempts.is_late:
            self._run.note(tags.NOTES, {tags.AXIS + pattern: axis for pattern, axis in axes.items()})

    def filled(self, rows: Sequence[Row]) -> list[Row]:
        return [self._filled(row, axes) if (axes := self._values.follow(row)) else row for row in rows]

    def _filled(self, row: Row, axes: Mapping[str, float]) -> Row:
        values = {**row.values, **{PREFIX + axis: value for axis, value in axes.items()}}
        return Row(id=row.id, step=row.step, epoch=row.epoch, time=row.time, values=values)


def stored(run_tags: Mapping[str, str]) -> dict[str, str]:
    notes = tags.entries(run_tags, tags.NOTES)
    return {key.removeprefix(tags.AXIS): axis for key, axis in notes.items() if key.startswith(tags.AXIS)}
