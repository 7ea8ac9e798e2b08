"""The numbers of a report's charts."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trackhub._cli._chart import axis_for, step_label
from trackhub._cli._screen import counted
from trackhub._cli._selection import RunSelection
from trackhub._reading.curves import Band, Line, band_of, lines_of
from trackhub._reading.series import Sketch

# All charts share these. A point takes 21 bytes, and the charting library 5 MB.
_POINTS_IN_ALL = 500_000
_MOST_IN_A_CHART = 60_000
_MOST_IN_A_LINE = 5_000
_LEAST_IN_A_LINE = 20
_MOST_IN_A_BAND = 500


def charts(selection: RunSelection, names: Sequence[str], x: str | None) -> list[dict[str, Any]]:
    """Only one run's points are in memory at a time."""
    axes = {name: axis_for(selection.runs, name, x) for name in names}
    most = min(_share_of_a_line(selection, names), _MOST_IN_A_CHART // len(selection.runs), _MOST_IN_A_LINE)
    most = max(most, _LEAST_IN_A_LINE)
    in_a_band = min(most, _MOST_IN_A_BAND)
    lines: dict[str, dict[int, dict[str, str]]] = {name: {} for name in names}
    averages: dict[str, dict[int, Line]] = {name: {} for name in names}
    unplaced: Counter[str] = Counter()
    thinned = set()
    for position, run in enumerate(selection.runs):
        own = lines_of(run, {*names, *filter(None, axes.values())})
        for name, axis in axes.items():
            if name not in own or (axis and axis not in own):
                continue
            line = own[name].against(own[axis]) if axis else own[name]
            unplaced[name] += len(own[name].x) - len(line.x)
            if len(line.x) > most:
                thinned.add(name)
            if len(line.x):
                lines[name][position] = _packed(line.thinned(most))
                if selection.groups:
                    averages[name][id(run)] = line.averaged(in_a_band)

    def bands(name: str) -> dict[int, dict[str, str]]:
        members = (
            [averages[name][id(run)] for run in group.runs if id(run) in averages[name]]
            for group in selection.groups
        )
        return {position: _packed(band_of(each, in_a_band)) for position, each in enumerate(members) if each}

    return [
        {
            "name": name,
            "axis": axis or step_label(selection.runs, name),
            "lines": lines[name],
            "bands": bands(name),
            "thinned": name in thinned,
            "singlePoints": all(sketch.count == 1 for sketch in _sketches(selection, name)),
            "remark": _not_drawn(_sketches(selection, name), unplaced[name]),
        }
        for name, axis in axes.items()
    ]


def _sketches(selection: RunSelection, name: str) -> list[Sketch]:
    return [run.outline.sketches[name] for run in selection.runs if name in run.outline.sketches]


def _not_drawn(sketches: Sequence[Sketch], unplaced: int) -> str:
    counts = {
        "at NaN or infinity": sum(sketch.not_finite for sketch in sketches),
        "at steps that this axis does not reach": unplaced,
    }
    parts = [f"{counted(count, 'point')} {where}" for where, count in counts.items() if count]
    return f"Not drawn: {', and '.join(parts)}." if parts else ""


def _share_of_a_line(selection: RunSelection, names: Sequence[str]) -> int:
    """Short series leave their share to the long ones."""
    counts = [sketch.count for name in names for sketch in _sketches(selection, name)]
    # A band's point has twice the numbers of a line's.
    counts += [_MOST_IN_A_BAND] * (2 * len(selection.groups) * len(names))
    room = _POINTS_IN_ALL
    for position, count in enumerate(sorted(counts)):
        share = room // (len(counts) - position)
        if count > share:
            return share
        room -= count
    return _POINTS_IN_ALL


def _packed(columns: Line | Band) -> dict[str, str]:
    """As doubles, which keep every digit, and NaN, which JSON lacks."""
    return {
        name: base64.b64encode(numbers.astype("<f8").tobytes()).decode()
        for name, numbers in zip(columns._fields, columns, strict=True)
    }
