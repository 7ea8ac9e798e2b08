"""Logging the batches and epochs of one call of `fit`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any

from trackhub._base.blame import unguarded
from trackhub._run.ranks import in_process_group
from trackhub.integrations._shared.tracking import Tracking
from trackhub.integrations.keras._base import KERAS, keras
from trackhub.integrations.keras._checkpoints import Savers
from trackhub.integrations.keras._steps import Steps

_NO_CHECKPOINTS = "checkpoints are not logged"


class Fit:
    """One call of `fit`. It keeps the model, since on JAX each read of `Callback.model` copies the weights back."""

    def __init__(self, tracking: Tracking, model: Any, steps: Steps, savers: Savers, every: int) -> None:
        self._tracking, self._run = tracking, tracking.open()
        self._model, self._steps, self._savers, self._every = model, steps, savers, every
        self._is_alone = not in_process_group() and not jax_rank()
        self._lock = threading.Lock()
        self._epoch = 0
        self._metric_names: set[str] = set()

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._steps.begin_epoch()
        self._run.epoch_start(epoch + self._tracking.epoch_offset)

    def end_batch(self, batch: int, logs: Mapping[str, Any]) -> None:
        with self._lock:
            self._metric_names.update(logs)
            for step, values in self._steps.add(batch, logs):
                self._count(step, values)
            if self._savers.save_within_epochs:
                with KERAS.guard(self._tracking, lost=_NO_CHECKPOINTS):
                    self._savers.after_batch(self._run, self._epoch, batch, logs, self._steps)
            if self._is_alone and self._run.stop_requested:
                self._model.stop_training = True

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        run, tracking = self._run, self._tracking
        with KERAS.guard(tracking, lost="an epoch's values are not logged"):
            for step, values in self._steps.end_epoch():
                self._count(step, values)
            named = {self._series_of(name): value for name, value in logs.items()}
            with KERAS.guard(tracking, lost="the learning rate is not logged"):
                if (
                    "lr" not in named
                    and (rate := getattr(self._model.optimizer, "learning_rate", None)) is not None
                ):
                    named["lr"] = keras.ops.convert_to_numpy(rate)
            run.log(named, step=run.global_step)
        with KERAS.guard(tracking, lost=_NO_CHECKPOINTS):
            self._savers.after_epoch(run, self._epoch, logs, self._steps, self._series_of)
        run.epoch_end()
        if self._agreed_stop():
            self._model.stop_training = True

    def _count(self, step: int, logs: Mapping[str, Any]) -> None:
        is_due = step // self._every > self._run.global_step // self._every
        values = {f"running/{name}": value for name, value in logs.items()} if is_due else None
        self._run.step(values, step=step)

    def _series_of(self, name: str) -> str:
        if name in self._metric_names:
            return f"train/{name}"
        if name.startswith("val_"):
            return f"val/{name.removeprefix('val_')}"
        return "lr" if name == "learning_rate" else name

    def _agreed_stop(self) -> bool:
        if not jax_rank():
            return self._tracking.agreed_stop()
        from trackhub.integrations._shared import jax_ranks

        with unguarded:  # If the collective fails, a rank is gone, and training must not go on.
            return jax_ranks.agreed_stop(self._run)


def jax_rank() -> dict[str, Any]:
    """Return `rank=` for `start()` in a JAX job of several processes. `start()` detects PyTorch's rank itself."""
    jax = sys.modules.get("jax") if keras.backend.backend() == "jax" else None
    return {"rank": jax.process_index()} if jax and jax.process_count() > 1 else {}
