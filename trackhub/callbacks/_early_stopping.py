"""Stopping when a metric no longer improves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from trackhub import Run, SetupError, hookimpl
from trackhub._base.public import public
from trackhub.callbacks import _checks
from trackhub.plugin import Row

_STEPS_BEFORE_WARNING = 10_000


@dataclass
class _Attempt:
    epoch: int | None = None
    """The epoch that has begun and not yet ended."""
    epoch_is_judged: bool = False
    epochs_ended: int = 0
    other_names: set[str] = field(default_factory=set)
    has_warned: bool = False


@public("trackhub.callbacks")
class EarlyStopping:
    """Request a stop after `patience` checks in a row at which `metric` did not improve.

    The best value and the count of checks are part of `run.state_dict()`, so a resumed run stops where an unbroken
    one would. If you resume a run that was stopped early, it stops again at once, unless you raise `patience`.

    If the metric has not been logged after `patience + 1` epochs (10,000 steps in a run without epochs), or by the
    end of training, a warning lists the names that were logged.

    Args:
        mode: "min" if lower is better, "max" if higher is.
        min_delta: A value must beat the best one by more than this. A NaN or infinite value never improves.
        per: "epoch" checks the last value of each epoch in which the metric was logged. "value" checks every
            logged value, as does a run without epochs.
    """

    def __init__(
        self,
        metric: str,
        *,
        mode: Literal["min", "max"],
        patience: int = 3,
        min_delta: float = 0.0,
        per: Literal["epoch", "value"] = "epoch",
    ) -> None:
        if not metric or not isinstance(metric, str):
            raise SetupError(f"EarlyStopping takes the name of one metric; got {metric!r}.")
        if mode not in ("min", "max"):
            raise SetupError(f'mode must be "min" or "max"; got {mode!r}.')
        if per not in ("epoch", "value"):
            raise SetupError(f'per must be "epoch" or "value"; got {per!r}.')
        self._metric = metric
        self._mode = mode
        self._patience = _checks.count(patience, "patience")
        self._min_delta = _checks.amount(min_delta, "min_delta")
        self._per = per
        self._attempts: dict[Run, _Attempt] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_attempts": {}}  # A pickled or copied callback leaves its live runs behind.

    @hookimpl
    def on_open(self, run: Run) -> None:
        attempt = self._attempts[run] = _Attempt()
        state = run.state
        if (state.get("metric"), state.get("mode")) != (self._metric, self._mode):
            state.clear()
            state.update(metric=self._metric, mode=self._mode, best=None, waited=0)
        # A checkpoint is saved before its epoch's value is checked, so a run that resumes from it checks that first.
        pending = state.pop("pending", None)
        if pending and pending["epoch"] == run.epoch:
            self._judge(run, pending["value"])
            attempt.epoch_is_judged = True
        self._stop_if_due(run)

    @hookimpl
    def on_train_epoch_start(self, run: Run, epoch: int) -> None:
        attempt = self._attempts[run]
        attempt.epoch, attempt.epoch_is_judged = epoch, False

    @hookimpl
    def on_scalars(self, run: Run, rows: Sequence[Row]) -> None:
        attempt = self._attempts[run]
        for row in rows:
            if (value := row.values.get(self._metric)) is not None:
                self._take(run, attempt, value if math.isfinite(value) else None)
            elif not attempt.has_warned and "seen" not in run.state:
                attempt.other_names.update(row.values)
                if row.epoch is None and row.step > _STEPS_BEFORE_WARNING:
                    self._warn_if_unseen(run)

    @hookimpl
    def on_fit_epoch_end(self, run: Run) -> None:
        attempt = self._attempts[run]
        attempt.epoch = None
        attempt.epochs_ended += 1
        if pending := run.state.pop("pending", None):
            self._judge(run, pending["value"])
            attempt.epoch_is_judged = True
        elif attempt.epochs_ended > self._patience:
            self._warn_if_unseen(run)

    @hookimpl
    def on_train_end(self, run: Run) -> None:
        self._warn_if_unseen(run)

    @hookimpl
    def on_close(self, run: Run) -> None:
        self._attempts.pop(run, None)

    def _take(self, run: Run, attempt: _Attempt, value: float | None) -> None:
        run.state["seen"] = True
        if self._per == "epoch" and attempt.epoch is not None:
            run.state["pending"] = {"epoch": attempt.epoch, "value": value}
        elif self._per == "value" or not attempt.epoch_is_judged or run.epoch is None:
            self._judge(run, value)
            attempt.epoch_is_judged = True

    def _judge(self, run: Run, value: float | None) -> None:
        state, sign = run.state, 1 if self._mode == "max" else -1
        if value is not None and (state["best"] is None or sign * (value - state["best"]) > self._min_delta):
            state.update(best=value, waited=0)
        else:
            state["waited"] += 1
        self._stop_if_due(run)

    def _stop_if_due(self, run: Run) -> None:
        best, waited = run.state["best"], run.state["waited"]
        if waited >= self._patience:
            checks = "1 check" if waited == 1 else f"{waited} checks"
            outcome = "had no finite value" if best is None else f"did not improve on {best:.6g}"
            run.request_stop(f"{self._metric} {outcome} in {checks}")

    def _warn_if_unseen(self, run: Run) -> None:
        attempt = self._attempts[run]
        # Only rank 0 warns, since the other ranks often do not validate.
        if "seen" not in run.state and not attempt.has_warned and run.rank == 0:
            attempt.has_warned = True
            run.warn(
                f"EarlyStopping watches {self._metric!r}, which has not been logged, and stops nothing without "
                f"it. {_checks.list_logged(self._metric, attempt.other_names)}"
            )
