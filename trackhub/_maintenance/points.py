"""Comparing the points of one series, within the limits that a tracker declares."""

from __future__ import annotations

import math
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from trackhub._maintenance.findings import ELSEWHERE, Finding

# NaN equals nothing, so it is counted as None.
_Points = Counter[tuple[int, float | None]]


class Column:
    def __init__(self, steps: bytes = b"", values: bytes = b"") -> None:
        self.steps = array("q", steps)
        self.values = array("d", values)

    def as_stored(self, limits: frozenset[str]) -> Sequence[float]:
        values: Sequence[float] = self.values
        if "float32" in limits:
            values = array("f", values)
        if "no-infinity" in limits:
            most = 3.4028234663852886e38 if "float32" in limits else sys.float_info.max
            values = array("d", (math.copysign(most, each) if math.isinf(each) else each for each in values))
        return values

    def points(self, limits: frozenset[str]) -> Iterator[tuple[int, float | None]]:
        values = (None if math.isnan(value) else value for value in self.as_stored(limits))
        return zip(self.steps, values, strict=True)


def compare_points(
    name: str,
    logged: Column,
    out_of_date: Column,
    stored: Column,
    limits: frozenset[str],
    last_step_from_elsewhere: float,
) -> Iterator[Finding]:
    """Up to `last_step_from_elsewhere`, the tracker may hold points that another machine has logged."""
    if logged.steps == stored.steps and logged.as_stored(limits) == stored.as_stored(limits):
        return
    allowed, found = Counter(logged.points(limits)), Counter(stored.points(limits))
    missing = _required(logged, limits) - found
    if "no-rewind" in limits:
        allowed.update(out_of_date.points(limits))
    yield from _describe_points(name, missing, found - allowed, last_step_from_elsewhere)


def same_number(logged: float, held: float, limits: frozenset[str]) -> bool:
    own, theirs = (Column(bytes(8), array("d", [each]).tobytes()) for each in (logged, held))
    return list(own.points(limits)) == list(theirs.points(limits))


def _required(logged: Column, limits: frozenset[str]) -> _Points:
    points: Iterable[tuple[int, float | None]] = logged.points(limits)
    if "last-per-step" in limits:
        points = dict(points).items()
    return Counter(set(points) if "no-repeats" in limits else points)


def _describe_points(
    name: str, missing: _Points, extra: _Points, last_step_from_elsewhere: float
) -> Iterator[Finding]:
    lacking, surplus = _by_step(missing), _by_step(extra)
    changed = sorted(lacking.keys() & surplus.keys())
    if changed:
        found, logged = (side[changed[0]][-1] for side in (surplus, lacking))
        detail = f"{at_steps(changed)}; the first is {found!r}, and the journal has {logged!r}"
        yield Finding("different", "series", name, detail)
    for step in changed:
        del lacking[step][-1], surplus[step][-1]
    if steps := [step for step, values in lacking.items() for _ in values]:
        yield Finding("missing", "series", name, at_steps(steps))
    unexplained = [step for step, values in surplus.items() for _ in values]
    if steps := [step for step in unexplained if step > last_step_from_elsewhere]:
        yield Finding("extra", "series", name, at_steps(steps))
    if steps := [step for step in unexplained if step <= last_step_from_elsewhere]:
        yield Finding("unchecked", "series", name, f"{at_steps(steps)}, {ELSEWHERE}")


def _by_step(points: _Points) -> dict[int, list[float]]:
    values = defaultdict(list)
    for step, value in points.elements():
        values[step].append(math.nan if value is None else value)
    return values


def at_steps(steps: list[int], noun: str = "point") -> str:
    ordered = sorted(set(steps))
    listed = ", ".join(map(str, ordered if len(ordered) <= 5 else [*ordered[:3], "...", ordered[-1]]))
    return f"{len(steps):,} {noun}{'s' * (len(steps) > 1)}, at step{'s' * (len(ordered) > 1)} {listed}"
