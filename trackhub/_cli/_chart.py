"""Curves drawn in characters."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from rich.text import Text

from trackhub._base.messages import suggest
from trackhub._cli._screen import Screen, number
from trackhub._contract.axes import axis_series, step_name
from trackhub._reading.listing import ListedRun
from trackhub._reading.outline import Outline

Curve = Sequence[tuple[float, float]]

FRAME = 3
"""How many lines a chart has apart from its curves: the title, the axis and its labels."""
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_MARKS = "*o+x#%@=~^"
_HEIGHT = 8
_LABEL_WIDTH = 10
_WIDEST = 100
# The bit of each dot in a Braille cell, by row and column.
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))


def legend(run: int) -> Text:
    return Text(_MARKS[run % len(_MARKS)], _COLOURS[run % len(_COLOURS)])


class Chart(NamedTuple):
    title: str
    axis: str | None
    """The series on the x axis, or None for the step."""
    axis_label: str
    curves: Mapping[int, Curve]
    """Each run's curve, by the run's position in the list."""
    run_count: int


def charts(runs: Sequence[ListedRun], names: Iterable[str], x: str | None) -> Iterator[Chart]:
    """Yield a chart for each series that has two points to join. Without `x`, each is drawn against its own axis."""
    for name in names:
        axis = axis_for(runs, name, x)
        curves = {}
        for position, run in enumerate(runs):
            sketches = run.outline.sketches
            if name in sketches and (axis is None or axis in sketches):
                curve = sketches[name].curve_against(sketches[axis]) if axis else sketches[name].curve()
                # A mean of huge values can overflow.
                curves[position] = [point for point in curve if all(map(math.isfinite, point))]
        if any(len(curve) > 1 for curve in curves.values()):
            yield Chart(name, axis, axis or step_label(runs, name), curves, len(runs))


def axis_for(runs: Sequence[ListedRun], name: str, x: str | None) -> str | None:
    """Return the series that `name` is drawn against, or None for the step, which is also used if the runs disagree."""
    if x is not None:
        return (
            x
            if (x == "step" or x != step_label(runs, name)) and any(x in run.outline.sketches for run in runs)
            else None
        )
    outlines = [run.outline for run in runs if name in run.outline.sketches]
    axes = {each.axis_of(name) for each in outlines}
    axis = axes.pop() if len(axes) == 1 else None
    return axis if axis and not any(lies_apart(each, name, axis) for each in outlines) else None


def step_label(runs: Sequence[ListedRun], name: str) -> str:
    """What the steps of `name` count, if all runs agree on that."""
    labels = {step_name(name, run.outline.so_far.axes) for run in runs if name in run.outline.sketches}
    return (len(labels) == 1 and labels.pop()) or "step"


def lies_apart(outline: Outline, name: str, axis: str) -> bool:
    """Whether the series has a curve, but no stretch of it at steps where the axis has values."""
    series = outline.sketches[name]
    return len(series.curve()) > 1 and len(series.curve_against(outline.sketches[axis])) < 2


def axis_problems(outline: Outline, asked: Sequence[str], x: str | None) -> Iterator[str]:
    """Why a run's curves are missing, or are not drawn against the axis that they were given."""
    run, sketches = outline.identity.name, outline.sketches
    if x is None:
        for axis in sorted(axis_series(outline.so_far.axes) - set(sketches)):
            yield f"{run} has not logged its axis {axis!r}, so the step stands in. {suggest(axis, sketches)}"
    elif x not in ("step", *sketches):
        yield f"{run} has no series {x!r}, so its curves are left out."
    for name in asked or (sketches if x else ()):
        along = outline.axis_of(name) if x in (None, step_name(name, outline.so_far.axes)) else x
        if name in sketches and along and along in sketches and lies_apart(outline, name, along):
            yield (
                f"{name!r} of {run} cannot be drawn against {along!r}: it is at {_steps(outline, name)}, and "
                f"{along!r} at {_steps(outline, along)}. Log both at the same steps."
            )


def _steps(outline: Outline, name: str) -> str:
    sketch = outline.sketches[name]
    first = min((step for step, _ in sketch.curve()), default=sketch.last[0])
    return f"step {first:,.0f}" if first == sketch.last[0] else f"steps {first:,.0f} to {sketch.last[0]:,}"


def print_charts(screen: Screen, charts: Iterable[Chart]) -> None:
    for chart in charts:
        screen.print()
        screen.print_lines(drawn(screen, chart, min(screen.width, _WIDEST), _HEIGHT))


def side_by_side(screen: Screen, charts: Sequence[Chart], width: int, height: int) -> list[Text]:
    lines = []
    for parts in zip_longest(*(drawn(screen, chart, width, height) for chart in charts), fillvalue=Text()):
        line = Text("").join(part + " " * (width - part.cell_len) for part in parts)
        line.rstrip()
        lines.append(line)
    return lines


def drawn(screen: Screen, chart: Chart, whole_width: int, height: int) -> list[Text]:
    """Return the lines of a chart: at most `height` for the curves, and `FRAME` more."""
    across_values = [x for curve in chart.curves.values() for x, _ in curve]
    values = [value for curve in chart.curves.values() for _, value in curve]
    # Braille dots draw finer curves than characters do, but need colour to tell one curve from another.
    dotted = screen.has_unicode and chart.run_count <= (len(_COLOURS) if screen.has_colour else 1)
    across, down = (2, 4) if dotted else (1, 1)
    width = max(whole_width - _LABEL_WIDTH - 3, 10)
    (first, last), (low, high) = (min(across_values), max(across_values)), (min(values), max(values))
    height = height if high > low else 1
    cells: dict[tuple[int, int], tuple[int, int]] = {}
    for run, curve in chart.curves.items():
        places = [
            (_place(x, first, last, width * across), _place(value, high, low, height * down))
            for x, value in curve
        ]
        for x, y in _joined(places):
            cell = (y // down, x // across)
            cells[cell] = (cells.get(cell, (0, 0))[0] | _DOTS[y % 4][x % 2], run)

    side, corner, floor = "│└─" if screen.has_unicode else "|+-"
    lines = [screen.cut(screen.text(chart.title, "bold"), max(whole_width - 1, 10))]
    for row in range(height):
        label = number(high) if row == 0 else number(low) if row == height - 1 else ""
        line = Text.assemble((f"{label:>{_LABEL_WIDTH}} {side}", "dim"))
        for column in range(width):
            if (row, column) in cells:
                dots, run = cells[row, column]
                mark = legend(run)
                line.append(chr(0x2800 + dots) if dotted else mark.plain, mark.style)
            else:
                line.append(" ")
        line.rstrip()
        lines.append(line)
    start, end = (number(x) if chart.axis else f"{x:,.0f}" for x in (first, last))
    left = screen.cut(screen.text(f"{chart.axis_label} {start}"), max(width - len(end) - 1, 4))
    margin, gap = " " * (_LABEL_WIDTH + 1), " " * max(width - left.cell_len - len(end), 1)
    lines.append(Text(f"{margin}{corner}{floor * width}", "dim"))
    return [*lines, Text(f"{margin} {left.plain}{gap}{end}", "dim")]


def _place(value: float, start: float, end: float, count: int) -> int:
    # Halved, so that the span of the largest floats stays finite.
    span = end / 2 - start / 2
    return round((value / 2 - start / 2) / span * (count - 1)) if span else count // 2


def _joined(places: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from places[:1]
    for (x, y), (next_x, next_y) in pairwise(places):
        length = max(abs(next_x - x), abs(next_y - y))
        for done in range(1, length + 1):
            yield x + round((next_x - x) * done / length), y + round((next_y - y) * done / length)
