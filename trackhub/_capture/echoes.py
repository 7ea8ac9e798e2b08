"""Recognising a point that a script sends through a second SDK."""

from __future__ import annotations

import math
import time as clock
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from trackhub._run.logging.held_values import HeldValue
from trackhub._values.scalars import number
from trackhub.sources import StepWas

_REMEMBERED = 1000
# Event files hold float32.
_TOLERANCE = 1e-6
_TRUST = {"missing": 0, "counted": 1, "given": 2}

Call = tuple[dict[str, Any], int, float | None]
"""Values to store, with their step and time."""


class _Point:
    __slots__ = ("senders", "step", "value")

    def __init__(self, sender: str, step: int, value: object) -> None:
        self.senders, self.step, self.value = {sender}, step, value


class _Waiting(NamedTuple):
    point: _Point
    value: Any
    time: float
    trust: int


class Echoes:
    """Drops echoes: points whose value another SDK has sent at the same step, or as the latest under that name.

    The second case is for SDKs that count steps by themselves. Rich values are compared by their type and step.

    A number whose step the script did not give is held back, since its echo may have the script's own step. It is
    held until its SDK begins the next row. Once a name's echo has failed to come, that name is not held back again.
    """

    def __init__(self) -> None:
        self._calls: deque[tuple[str, Mapping[str, Any], int]] = deque(maxlen=_REMEMBERED)
        """The latest calls while only one SDK is in use. They are compared only if a second SDK joins."""
        self._points: dict[str, deque[_Point]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._by_step: dict[tuple[str, int], _Point] = {}
        self._waiting: dict[str, _Waiting] = {}
        self.changes: dict[str, HeldValue | None] = {}
        """The numbers newly held back, with None for those released. The caller passes them to `HeldValues`."""
        self._unechoed: set[str] = set()
        self._row: set[tuple[str, str]] = set()
        """The (sender, name) pairs seen since the oldest point began to wait. A repeat means a new row."""

    def remember(self, sender: str, values: Mapping[str, Any], step: int) -> None:
        """Note a call while only one SDK is in use. Only a rich value's type is kept, so its bytes can be freed."""
        for value in values.values():
            if type(value) is not float and type(value) is not int:
                values = {name: _comparable(each) for name, each in values.items()}
                break
        self._calls.append((sender, values, step))

    def take(
        self, sender: str, values: Mapping[str, Any], step: int, time: float | None, step_was: StepWas
    ) -> list[Call]:
        """Take one SDK's call, and return the calls to store now, without echoes."""
        while self._calls:
            earlier, its_values, its_step = self._calls.popleft()
            for name, value in its_values.items():
                self._point_of(earlier, name, value, its_step)
        row = {(sender, name) for name in values}
        due = [] if self._row.isdisjoint(row) else self.release()
        new, trust = {}, _TRUST[step_was]
        for name, value in values.items():
            point = self._point_of(sender, name, value, step)
            waiting = self._waiting.get(name)
            if len(point.senders) > 1:
                if waiting and waiting.point is point:
                    del self._waiting[name]
                    self.changes[name] = None
                    due.append(
                        ({name: waiting.value}, step if trust > waiting.trust else point.step, waiting.time)
                    )
            elif step_was == "given" or waiting or name in self._unechoed or type(point.value) is not float:
                new[name] = value
            else:
                # Read the number now, since the script may change a tensor in place.
                waiting = self._waiting[name] = _Waiting(point, number(value), time or clock.time(), trust)
                self.changes[name] = waiting.value, step, waiting.time
        self._row = self._row | row if self._waiting else set()
        return [*due, (new, step, time)] if new else due

    def release(self) -> list[Call]:
        """Stop waiting for echoes, and return the held points, each at its own step."""
        waiting, self._waiting, self._row = self._waiting, {}, set()
        self._unechoed.update(waiting)
        self.changes |= dict.fromkeys(waiting)
        return [({name: each.value}, each.point.step, each.time) for name, each in waiting.items()]

    def _point_of(self, sender: str, name: str, value: object, step: int) -> _Point:
        points, value = self._points[name], _comparable(value)
        latest = points[-1] if points and isinstance(value, float) else None
        for point in self._by_step.get((name, step)), latest:
            if point and sender not in point.senders and _is_same(point.value, value):
                point.senders.add(sender)
                return point
        if len(points) == _REMEMBERED:
            self._by_step.pop((name, points[0].step), None)
        points.append(point := _Point(sender, step, value))
        self._by_step[name, step] = point
        return point


def _comparable(value: object) -> object:
    try:
        return float(number(value))
    except Exception:
        return value if isinstance(value, type) else type(value)


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE) or (math.isnan(one) and math.isnan(other))
    return one is other
