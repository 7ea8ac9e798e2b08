"""Limiting a delivery's work while it competes with the trainer for the cores.

A lower process priority cannot do this job. A priority that is low enough starves the dashboards, cannot be raised
again for `finish()`, and has no effect on a process in another session, such as an SDK's service.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec

BATCH_EVERY_SECONDS = 15.0
STEPS_PER_SECOND = 12
"""A little more than the 10 that are promised, so that a delivery that is behind catches up."""
_FREE_CPU_SECONDS = 0.025
"""A batch may use this much CPU time even if no more steps are due. That lets a cheap tracker keep up with more."""
# A script that never advances the step must not count as one endless step.
_MOST_RECORDS_PER_STEP = 20


class _Batch(msgspec.Struct):
    began: float
    cpu_before: float
    steps: int = 0


class Pace:
    """Alternates batches with rests. Each batch delivers the steps that have fallen due, however much they cost."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, cpu_clock: Callable[[], float] = time.process_time
    ) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        self._steps_due = 0.0
        self._free_steps = 0.0
        """The steps that the free CPU time buys, at the last batch's cost.

        The current batch's cost is not known in time, since the tracker gets its rows after they have been counted.
        """
        self._counted_at = self._rests_until = clock()
        self._batch = _Batch(clock(), cpu_clock())
        self._is_resting, self._is_limited = True, False
        self._step, self._records = -1, 0

    def begin_turn(self, *, cores_are_taken: bool) -> bool:
        """Return whether the delivery may take a turn now."""
        if cores_are_taken and self._clock() < self._rests_until:
            return False
        self._count_time()
        self._is_limited = cores_are_taken
        if self._is_resting:
            self._is_resting, self._batch = False, _Batch(self._clock(), self._cpu_clock())
        return True

    def has_done_enough(self, step: int) -> bool:
        """Count a record that was passed on, and return whether the turn should end with it."""
        self._records += 1
        if step != self._step or self._records >= _MOST_RECORDS_PER_STEP:
            self._steps_due -= 1
            self._batch.steps += 1
            self._step, self._records = step, 0
        if not self._is_limited:
            return False
        self._count_time()
        return self._is_batch_full()

    def end_turn(self, *, has_more: bool, has_failed: bool) -> None:
        if has_more and not self._is_batch_full():
            self._rests_until = self._clock()
            return
        # What falls due during an outage is made up for afterwards.
        self._steps_due = max(self._steps_due, 0) if has_failed else 0
        cost = self._cpu_clock() - self._batch.cpu_before
        self._free_steps = self._batch.steps * _FREE_CPU_SECONDS / cost if cost > 0 else 0
        self._is_resting, self._rests_until = True, self._batch.began + BATCH_EVERY_SECONDS

    def _is_batch_full(self) -> bool:
        return self._steps_due <= 0 and self._batch.steps >= self._free_steps

    def _count_time(self) -> None:
        now = self._clock()
        self._steps_due += STEPS_PER_SECOND * (now - self._counted_at)
        self._counted_at = now
