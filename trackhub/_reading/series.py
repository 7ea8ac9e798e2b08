"""The scalars of a journal, column by column, and a sketch of each series that stays small however long it is."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import NamedTuple

import msgspec

from trackhub._journal.records import ROWS, Kind, Record

Point = tuple[int, int | float]

_CHUNK_VALUES = 200_000
_BLOCK_VALUES = 10_000
_MOST_BUCKETS = 256


class Chunk(NamedTuple):
    """Some points of one series, in the order logged."""

    name: str
    steps: list[int]
    values: list[float]
    out_of_date: bool


def chunks(records: Iterable[Record], rewinds: Sequence[int]) -> Iterator[Chunk]:
    """Regroup rows by series. `rewinds` has the step of each rewind among `records`."""
    columns = _Columns()
    # Rows under the same names are turned into columns together, which is several times quicker.
    names: list[str] = []
    steps: list[int] = []
    values: list[float] = []
    for record in records:
        kind, body = record.kind, record.body
        is_row = kind in ROWS
        if is_row and [*body] == names and len(values) < _BLOCK_VALUES:
            steps.append(record.step)
            values += body.values()
        elif is_row or kind is Kind.REWIND:
            columns.add(names, steps, values)
            names, steps, values = ([*body], [record.step], [*body.values()]) if is_row else ([], [], [])
            if columns.count > _CHUNK_VALUES or not is_row:
                yield from _split(columns, rewinds)
                columns = _Columns()
                rewinds = rewinds if is_row else rewinds[1:]
    columns.add(names, steps, values)
    yield from _split(columns, rewinds)


class _Columns:
    def __init__(self) -> None:
        self.series: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        self.count = 0

    def add(self, names: list[str], steps: list[int], values: list[float]) -> None:
        self.count += len(values)
        for position, name in enumerate(names):
            own_steps, own_values = self.series[name]
            own_steps += steps
            own_values += values[position :: len(names)]


def _split(columns: _Columns, rewinds_ahead: Sequence[int]) -> Iterator[Chunk]:
    limit = min(rewinds_ahead, default=math.inf)
    for name, (steps, values) in columns.series.items():
        if max(steps) <= limit:
            yield Chunk(name, steps, values, False)
            continue
        for out_of_date in (False, True):
            chosen = [(step > limit) == out_of_date for step in steps]
            if any(chosen):
                yield Chunk(name, list(compress(steps, chosen)), list(compress(values, chosen)), out_of_date)


class Sketch(msgspec.Struct):
    count: int = 0
    last: Point = (-1, math.nan)
    """The point at the highest step."""
    lowest: Point | None = None
    """The point with the lowest finite value. `highest` likewise ignores NaN and infinity."""
    highest: Point | None = None
    not_finite: int = 0
    bucket_width: int = 1
    buckets: bytes = b""
    """The count, mean step and mean value of each stretch of steps, as doubles. They stay packed, since a listing
    loads thousands of sketches and draws none."""

    def add(self, steps: list[int], values: list[float]) -> None:
        if steps != sorted(steps):
            ordered = sorted(zip(steps, values, strict=True), key=itemgetter(0))
            steps, values = [step for step, _ in ordered], [value for _, value in ordered]
        self.count += len(steps)
        if steps[-1] >= self.last[0]:
            self.last = (steps[-1], values[-1])
        if not math.isfinite(sum(values)):
            finite = list(map(math.isfinite, values))
            self.not_finite += finite.count(False)
            steps, values = list(compress(steps, finite)), list(compress(values, finite))
        if not steps:
            return
        low, high = min(values), max(values)
        if not self.lowest or low < self.lowest[1]:
            self.lowest = (steps[values.index(low)], low)
        if not self.highest or high > self.highest[1]:
            self.highest = (steps[values.index(high)], high)
        self._fill_buckets(steps, values)

    def curve(self) -> list[tuple[float, float]]:
        """A few hundred points at most, each the mean of a stretch of steps."""
        numbers = array("d", self.buckets)
        return sorted(zip(numbers[1::3], numbers[2::3], strict=True))

    def curve_against(self, axis: Sketch) -> list[tuple[float, float]]:
        """The curve with each step replaced by the value of `axis`, which is interpolated between its points."""
        known = axis.curve() + [axis.last] * math.isfinite(axis.last[1])
        points = []
        for step, value in self.curve() if known else ():
            after = min(bisect_left(known, step, key=itemgetter(0)), len(known) - 1)
            (start, low), (end, high) = known[max(after - 1, 0)], known[after]
            # A point of the axis is the mean of a stretch, and stands for all of it.
            if start - axis.bucket_width < step <= end:
                share = (step - start) / (end - start) if end > start else 0
                points.append((low + (high - low) * share, value))
        return points

    def _fill_buckets(self, steps: list[int], values: list[float]) -> None:
        numbers = array("d", self.buckets)
        known = [steps[0], steps[-1], *numbers[1::3]]
        while (max(known) - min(known)) / self.bucket_width > _MOST_BUCKETS:
            self.bucket_width *= 2
        if len(numbers) // 3 + len(steps) <= _MOST_BUCKETS:
            numbers.extend(chain.from_iterable(zip(repeat(1), steps, values)))
        else:
            width, start = self.bucket_width, 0
            while start < len(steps):
                end = bisect_left(steps, (steps[start] // width + 1) * width, start)
                size = end - start
                numbers.extend((size, sum(steps[start:end]) / size, sum(values[start:end]) / size))
                start = end
        self.buckets = (self._merged(numbers) if self.buckets else numbers).tobytes()

    def _merged(self, numbers: array[float]) -> array[float]:
        merged: dict[float, tuple[float, float, float]] = {}
        for count, step, value in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True):
            if earlier := merged.get(number := step // self.bucket_width):
                count += earlier[0]
                step += (earlier[1] - step) * earlier[0] / count
                value += (earlier[2] - value) * earlier[0] / count
            merged[number] = (count, step, value)
        return array("d", chain.from_iterable(merged.values()))
