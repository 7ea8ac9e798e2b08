"""Reading ahead for an axis whose value reaches the journal after the points that are drawn against it.

That happens when a later call logs the axis, or when its value is reduced over ranks or is still on a device.
Some trackers store the axis beside each point and cannot correct it afterwards, so such a point waits for a moment.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

from trackhub._contract.axes import axis_of, axis_series
from trackhub._journal.frames import Entry
from trackhub._journal.records import ROWS, Kind, Record
from trackhub._journal.replay import RunSoFar

# An axis need not be logged at every step, so its value may never come.
WAIT_SECONDS = 15.0
_MOST_AHEAD = 10_000
_LAST_TO_READ = (Kind.REWIND, Kind.AXES, Kind.END)
"""What follows one of these records says nothing about the points before it."""


class LateAxes:
    def __init__(self, run: RunSoFar) -> None:
        self.is_waiting = False
        """Whether the last `follow()` stopped at a point whose axis may still come."""
        self._run = run
        self._ahead: deque[Entry] = deque()
        self._values_ahead: dict[str, deque[tuple[int, float]]] = {}  # by axis: steps and values
        self._axis_by_name: dict[str, str | None] = {}
        self._reached: dict[str, int] = {}  # by axis: the step of the last value that was passed on

    def follow(self, entries: Iterator[Entry], *, may_wait: bool) -> Iterator[tuple[Entry, dict[str, float]]]:
        """Yield each entry, with the values that later records give to its axes. Replay it before taking the next."""
        self.is_waiting = False
        self._start_afresh()
        while self._ahead or self._read(entries):
            record = self._ahead[0][0]
            late: dict[str, float] = {}
            if self._values_ahead and record.kind in ROWS:
                for axis in self._missing_axes(record):
                    if not self._read_until(axis, record, entries) and may_wait:
                        self.is_waiting = abs(time.time() - record.time) < WAIT_SECONDS
                        if self.is_waiting:
                            return
                    for step, value in reversed(self._values_ahead[axis]):
                        if step <= record.step:
                            late[axis] = value
                            break
                for axis in self._values_ahead.keys() & record.body.keys():
                    self._reached[axis] = self._values_ahead[axis].popleft()[0]
            yield self._ahead.popleft(), late
            if record.kind in _LAST_TO_READ:
                self._axis_by_name, self._reached = {}, {}
                self._start_afresh()

    def _start_afresh(self) -> None:
        self._ahead.clear()
        self._values_ahead = {axis: deque() for axis in axis_series(self._run.axes)}

    def _missing_axes(self, record: Record) -> set[str]:
        """The axes that the record's points are drawn against, and that have not reached its step."""
        behind = {
            axis
            for axis in self._values_ahead
            if axis not in record.body and self._reached.get(axis, -1) < record.step
        }
        if behind:
            for name in record.body.keys() - self._axis_by_name.keys():
                self._axis_by_name[name] = axis_of(name, self._run.axes)
            behind.intersection_update(map(self._axis_by_name.get, record.body))
        return behind

    def _read_until(self, axis: str, record: Record, entries: Iterator[Entry]) -> bool:
        """Read until the axis reaches the record's step, or is given up on. Return False if the journal ends first."""
        values = self._values_ahead[axis]
        while not (values and values[-1][0] >= record.step):
            last = self._ahead[-1][0]
            is_too_far = last.time > record.time + WAIT_SECONDS or len(self._ahead) >= _MOST_AHEAD
            if is_too_far or last.kind in _LAST_TO_READ:
                break
            if not self._read(entries):
                return False
        return True

    def _read(self, entries: Iterator[Entry]) -> bool:
        if (entry := next(entries, None)) is None:
            return False
        self._ahead.append(entry)
        record = entry[0]
        if self._values_ahead and record.kind in ROWS:
            for axis in self._values_ahead.keys() & record.body.keys():
                self._values_ahead[axis].append((record.step, record.body[axis]))
        return True
