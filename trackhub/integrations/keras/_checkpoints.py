"""Logging the files that Keras's callbacks save as checkpoints, and saving the run's state beside them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trackhub import Run
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.opening.resume import read_state
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.tracking import State, moved
from trackhub.integrations.keras._base import KERAS, keras
from trackhub.integrations.keras._steps import Steps

Logs = Mapping[str, Any]


class _Saved(state_file.Saved):
    epochs: int
    iterations: int


class Savers:
    """The `ModelCheckpoint` and `BackupAndRestore` callbacks of one fit. Keras calls them before the adapter."""

    def __init__(self, callbacks: Sequence[Any], *, logs_files: bool) -> None:
        self._checkpoints = [each for each in callbacks if isinstance(each, keras.callbacks.ModelCheckpoint)]
        self._backups = [each for each in callbacks if isinstance(each, keras.callbacks.BackupAndRestore)]
        self.save_within_epochs = any(each.save_freq != "epoch" for each in self._checkpoints + self._backups)
        self._logs_files = logs_files
        self._best = {each: each.best for each in self._checkpoints}
        self._ranked: set[Any] = set()
        self._logged_at: dict[tuple[str | None, Mode | None], int] = {}

    def backed_up(self) -> State | None:
        """Return the run state that belongs to the backup that `BackupAndRestore` has just restored, if any."""
        for each in self._backups:
            if not KERAS.has(
                each, "_training_metadata_path", lost="a backup continues its run only with id="
            ):
                continue
            has_backup = os.path.exists(each._training_metadata_path)  # noqa: SLF001
            if has_backup and (content := _read(each.backup_dir)):
                return content.trackhub
        return None

    def saved(self, epoch: int, steps: Steps) -> State | None:
        """Return the run state for a fit from `initial_epoch`: the nearest saved state, moved to that epoch."""
        found = [content for each in self._checkpoints if (content := _read(_folder_of(each)))]
        if not found:
            return None
        content = min(found, key=lambda each: abs(each.epochs - epoch))
        clock, epochs = read_state(content.trackhub).clock, epoch - content.epochs
        # If the optimizer was not restored, its count is 0, so estimate the steps from the epochs.
        further = steps.iterations - content.iterations if steps.iterations else steps.in_epochs(epochs)
        step = max(0, clock.step + further)
        return moved(content.trackhub, step=step, epoch=max(0, clock.epochs_begun + epochs))

    def after_batch(self, run: Run, epoch: int, batch: int, logs: Logs, steps: Steps) -> None:
        for callback in filter(_was_due_at_batch, self._checkpoints):
            if self._has_saved(callback, logs):
                self._log(run, callback, epoch, batch, logs, f"running/{callback.monitor}")
                _write(run, callback, epoch, steps, epoch_done=False)
        for callback in filter(_was_due_at_batch, self._backups):
            _write(run, callback, epoch, steps, epoch_done=False)

    def after_epoch(
        self, run: Run, epoch: int, logs: Logs, steps: Steps, series_of: Callable[[str], str]
    ) -> None:
        for callback in self._checkpoints:
            if callback.save_freq == "epoch" and self._has_saved(callback, logs):
                self._log(run, callback, epoch, None, logs, series_of(callback.monitor))
                _write(run, callback, epoch + 1, steps, epoch_done=True)
        for callback in self._backups:
            if callback.save_freq == "epoch":
                _write(run, callback, epoch + 1, steps, epoch_done=True)

    def _has_saved(self, callback: Any, logs: Logs) -> bool:
        if not callback.save_best_only or not isinstance(logs.get(callback.monitor), float):
            return True
        before, self._best[callback] = self._best[callback], callback.best
        return before is not callback.best

    def _log(self, run: Run, callback: Any, epoch: int, batch: int | None, logs: Logs, series: str) -> None:
        if not self._logs_files or run.rank:
            return
        if "://" in callback.filepath:
            run.warn(
                "Checkpoints that are saved to a URL are not logged. To silence this, pass checkpoints=False."
            )
            return
        score = logs.get(callback.monitor)
        if isinstance(score, float) and (batch is None or callback.save_best_only):
            self._ranked.add(callback)
        mode = _mode_of(callback) if callback in self._ranked else None
        criterion = (series if mode else None, mode)
        if self._logged_at.get(criterion) == run.global_step:
            return  # Another callback with this criterion has saved the same weights.
        self._logged_at[criterion] = run.global_step
        counts = {"epoch": epoch + 1} if batch is None else {"epoch": epoch + 1, "batch": batch + 1}
        path = callback.filepath.format(**{**logs, **counts})
        if mode:
            run.log_checkpoint(path, metric=series, mode=mode, score=math.nan if score is None else score)
        else:
            run.log_checkpoint(path)


def _was_due_at_batch(callback: Any) -> bool:
    if callback.save_freq == "epoch" or not KERAS.has(
        callback,
        "_batches_seen_since_last_saving",
        lost="what is saved by batches is not logged or resumed from",
    ):
        return False
    return bool(callback._batches_seen_since_last_saving == 0)  # noqa: SLF001


def _mode_of(callback: Any) -> Mode | None:
    modes: dict[str, Mode] = {"less": "min", "greater": "max"}
    if mode := modes.get(getattr(getattr(callback, "monitor_op", None), "__name__", "")):
        return mode
    KERAS.lacks("ModelCheckpoint.monitor_op", lost="only the last checkpoint is logged, and not the best")
    return None


def _folder_of(callback: Any) -> str:
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        return str(callback.backup_dir)
    # The part before the first placeholder, so that the folder is the same for every epoch.
    return str(os.path.dirname(callback.filepath.split("{")[0]))


def _read(folder: str) -> _Saved | None:
    return state_file.read_as(_Saved, Path(folder, state_file.NAME))


def _write(run: Run, callback: Any, epochs: int, steps: Steps, *, epoch_done: bool) -> None:
    if "://" not in (folder := _folder_of(callback)):
        state = run.state_dict(epoch_done=epoch_done)
        content = _Saved(state, epochs, steps.iterations)
        state_file.write(run, Path(folder, state_file.NAME), content)
