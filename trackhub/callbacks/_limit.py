"""Stopping after so many steps or seconds."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from trackhub import Run, SetupError, hookimpl
from trackhub._base.public import public
from trackhub._run.controls import controls
from trackhub.callbacks import _checks
from trackhub.plugin import Row


@public("trackhub.callbacks")
class Limit:
    """Request a stop when the run reaches step `steps`, or `seconds` after this attempt's `start()`.

    `steps` is a position on the run's step axis, so it holds across resumes. `seconds` starts again with each
    attempt, as a scheduler's time limit does. Both are checked at each step and at the end of each epoch.
    """

    def __init__(self, *, steps: int | None = None, seconds: float | None = None) -> None:
        if steps is None and seconds is None:
            raise SetupError("Limit needs steps=, seconds= or both.")
        self._steps = math.inf if steps is None else _checks.count(steps, "steps")
        self._seconds = math.inf if seconds is None else _checks.amount(seconds, "seconds")

    @hookimpl
    def on_pretrain_routine_start(self, run: Run) -> None:
        """Check before training, so that a run that is resumed at its limit takes no further step."""
        if not controls(run).starts_over:
            self._check(run, controls(run).clock.position)

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        """Check again, since an adapter may learn the step of a resumed trainer only now."""
        self.on_pretrain_routine_start(run)

    @hookimpl
    def on_train_batch_end(self, run: Run, step: int) -> None:
        self._check(run, step)

    @hookimpl
    def on_fit_epoch_end(self, run: Run, step: int) -> None:
        self._check(run, step)

    @hookimpl
    def on_scalars(self, run: Run, rows: Sequence[Row]) -> None:
        # A script that only calls `log(step=)` fires no step or epoch hook, so the limit is checked here.
        if not run.global_step and run.epoch is None:
            self._check(run, rows[-1].step)

    def _check(self, run: Run, step: int) -> None:
        if step >= self._steps:
            run.request_stop(f"reached the limit of {self._steps} steps")
        elif time.time() - run.started >= self._seconds:
            run.request_stop(f"reached the limit of {self._seconds:.10g} seconds")
