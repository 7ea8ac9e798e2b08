"""Series as lines to draw: against an axis, with fewer points, and averaged over runs."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub._reading.listing import ListedRun

Numbers = NDArray[np.float64]


class Line(NamedTuple):
    x: Numbers
    y: Numbers

    def at(self, positions: NDArray[np.bool_] | NDArray[np.intp]) -> Line:
        return Line(self.x[positions], self.y[positions])

    def ordered(self) -> Line:
        return self.at(np.argsort(self.x, kind="stable"))

    def against(self, axis: Line) -> Line:
        """Replace each step by the interpolated value of `axis`. Points outside the axis' steps are dropped."""
        axis = axis.at(np.isfinite(axis.y))
        if not len(axis.x):
            return axis
        within = self.at((axis.x[0] <= self.x) & (self.x <= axis.x[-1]))
        return Line(np.interp(within.x, axis.x, axis.y), within.y)

    def thinned(self, most: int) -> Line:
        """Keep both ends, and the lowest and highest point of each stretch, so that no spike is lost."""
        count = len(self.x)
        if count <= most:
            return self
        width = -(-count // max(most // 2 - 1, 1))
        stretches = np.pad(self.y, (0, -count % width), mode="edge").reshape(-1, width)
        finite, starts = np.isfinite(stretches), np.arange(0, count, width)
        lowest = starts + np.where(finite, stretches, np.inf).argmin(axis=1)
        highest = starts + np.where(finite, stretches, -np.inf).argmax(axis=1)
        return self.at(np.unique(np.concatenate([[0, count - 1], lowest, highest])))

    def averaged(self, most: int) -> Line:
        """Keep both ends, and the mean of each stretch between them. A band of extremes would show only noise."""
        line, count = self.ordered(), len(self.x)
        if count <= most:
            return line
        edges = np.unique(
            np.concatenate([[0, count], np.linspace(1, count - 1, max(most - 1, 2)).astype(int)])
        )
        with np.errstate(all="ignore"):
            return Line(*(np.add.reduceat(numbers, edges[:-1]) / np.diff(edges) for numbers in line))


class Band(NamedTuple):
    x: Numbers
    mean: Numbers
    std: Numbers
    """The sample's standard deviation. NaN where there is only one run."""
    runs: Numbers


def band_of(lines: Sequence[Line], most: int) -> Band:
    """Average lines that are ordered by x. Each is interpolated, and counts only from its first point to its last."""
    x = np.unique(np.concatenate([line.x for line in lines]))
    if len(x) > most:
        x = x[np.linspace(0, len(x) - 1, most).round().astype(int)]
    reaches = np.array([(line.x[0] <= x) & (x <= line.x[-1]) for line in lines])
    runs = reaches.sum(axis=0).astype(float)
    with np.errstate(all="ignore"):
        values = np.array([np.interp(x, line.x, line.y) for line in lines])
        mean = values.sum(axis=0, where=reaches) / runs
        return Band(x, mean, np.sqrt(np.square(values - mean).sum(axis=0, where=reaches) / (runs - 1)), runs)


def lines_of(run: ListedRun, names: Collection[str]) -> dict[str, Line]:
    """Return a line, ordered by step, for each of these series that the run has."""
    columns = {name: (array("d"), array("d")) for name in names if name in run.outline.sketches}
    for chunk in run.outline.scalars(run.folder):
        if chunk.name in columns and not chunk.out_of_date:
            columns[chunk.name][0].fromlist(chunk.steps)  # type: ignore[arg-type]
            columns[chunk.name][1].fromlist(chunk.values)
    return {name: Line(*map(np.asarray, columns.pop(name))).ordered() for name in list(columns)}
