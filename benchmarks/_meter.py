"""Timing an adapter's methods as its framework calls them."""

import functools
import time
from typing import Any

from _calls import floor, timed
from _points import values_at

from trackhub import Run

STEPS = 4000
"""Enough for some seconds, since a shared machine's speed changes from one to the next."""


class Meter:
    """For each step, the nanoseconds in the adapter, and how many of those were in `run.step()` or `run.log()`.

    Every other step begins with a bare encode and write, which so meets caches as cold as the adapter does.
    """

    def __init__(self) -> None:
        self.steps: list[list[int]] = [[0, 0]]
        self.floors: list[int] = []
        self._has_first = False
        for name in ("step", "log"):
            self._wrap(Run, name, 1, begins_step=False)

    def watch(self, owner: type, *names: str) -> None:
        """The first method that is watched begins a step. None of them may call another."""
        for name in names:
            self._wrap(owner, name, 0, begins_step=not self._has_first)
            self._has_first = True

    def _wrap(self, owner: type, name: str, column: int, *, begins_step: bool) -> None:
        method, steps, now = getattr(owner, name), self.steps, time.perf_counter_ns
        least, values = floor(), values_at(1)

        @functools.wraps(method)
        def metered(*arguments: Any, **keywords: Any) -> Any:
            if begins_step:
                if len(steps) % 2 == 0:
                    self.floors.append(timed(least, values, 1))
                steps.append([0, 0])
            step = steps[-1]
            began = now()
            result = method(*arguments, **keywords)
            step[column] += now() - began
            return result

        setattr(owner, name, metered)
