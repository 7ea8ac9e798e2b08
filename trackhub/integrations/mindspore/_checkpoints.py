"""Following the `ModelCheckpoint` callbacks of a training, and saving the run's state beside their files."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mindspore
from mindspore.train import ModelCheckpoint

from trackhub._run.run import Run
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.framework import Framework

MINDSPORE = Framework("mindspore", mindspore, oldest="2.10", below="3")
# The name of the thread or process in which MindSpore writes a checkpoint with `async_save`.
_WRITER = "asyn_save_ckpt"


class SavedPosition(state_file.Saved):
    """A run's state, and how its counts relate to those that MindSpore restores."""

    step: int
    epoch: int
    """MindSpore's number of the epoch, which counts from 1."""
    updates: int | None
    """The optimizer's count of updates."""
    first_step: int
    """The run's step before MindSpore's first epoch."""
    epoch_offset: int

    def step_at(self, *, updates: int | None, epoch: int, batches: int) -> int:
        """Return the run's step for a training that has done `updates` updates, or `epoch` epochs of `batches` each."""
        if updates and self.updates is not None:
            return max(0, self.step + updates - self.updates)
        return self.step if epoch == self.epoch else self.first_step + epoch * batches


class Saver:
    """Watches one `ModelCheckpoint` for new files, since MindSpore never sets the context's `latest_ckpt_file`."""

    def __init__(self, callback: Any, name: str | None) -> None:
        self._callback = callback
        self._name = name
        lost = "a checkpoint that takes the name of the previous one is not logged"
        self._tells_step = MINDSPORE.has(callback, "_last_triggered_step", lost=lost)
        self._seen = self._latest()
        self._unlogged: tuple[str, Callable[[str], None]] | None = None
        self._state_path = _state_path(callback)
        self.saves_on_error = self._is_async = self._is_short_lived = True
        lost = "training waits for each ranked checkpoint to be written"
        if MINDSPORE.has(callback, "_config", "_prefix_func", lost=lost):
            config, prefix_func = callback._config, callback._prefix_func  # noqa: SLF001
            self.saves_on_error, self._is_async = bool(config.exception_save), bool(config.async_save)
            self._is_short_lived = bool(prefix_func) or config.keep_checkpoint_max == 1

    def has_saved(self) -> bool:
        return self._latest() != self._seen

    def log(self, run: Run, criterion: Criterion | None, scores: Mapping[str, Any]) -> None:
        """Log the newest checkpoint as soon as it is written. `scores` has the values logged at its step."""
        previous, self._seen = self._seen, self._latest()
        path = self._seen[0]
        # The previous file is complete by now, since a save waits for the one before it. It may be gone, though.
        if self._unlogged and previous[0] != path and os.path.exists(previous[0]):
            self._deliver()
        if not criterion:
            return
        self._unlogged = path, criterion.promise(run, scores, name=self._name)
        # If the next save will delete this file and it may be the best, wait for it now.
        self.log_pending(wait=self._is_short_lived and criterion.metric in scores)

    def log_pending(self, *, wait: bool) -> None:
        """Log the pending checkpoint if its file is complete. With `wait`, wait until it is."""
        if not self._unlogged:
            return
        if self._is_async:
            candidates: list[Any] = [*threading.enumerate(), *multiprocessing.active_children()]
            writers = [each for each in candidates if each.name == _WRITER]
            if writers and not wait:
                return
            for writer in writers:
                writer.join()
            # MindSpore gives a file its final name only once it is complete.
            if not writers and not os.path.exists(self._unlogged[0]):
                MINDSPORE.lacks(
                    f"a writer named {_WRITER}", lost="checkpoints with async_save are not logged"
                )
                self._unlogged = None
        self._deliver()

    def save_position(self, run: Run, position: SavedPosition) -> None:
        if self._state_path:
            state_file.write(run, self._state_path, position)

    def load_position(self) -> SavedPosition | None:
        return state_file.read_as(SavedPosition, self._state_path) if self._state_path else None

    def _latest(self) -> tuple[str, int]:
        step = self._callback._last_triggered_step if self._tells_step else 0  # noqa: SLF001
        return self._callback.latest_ckpt_file_name, step

    def _deliver(self) -> None:
        if self._unlogged:
            (path, log), self._unlogged = self._unlogged, None
            log(path)


def _state_path(callback: Any) -> Path | None:
    """Return the state file's path. It uses the user's own prefix, since MindSpore renumbers it at each launch."""
    lost = "a resumed training starts a new run unless you pass id="
    if not MINDSPORE.has(callback, "_directory_func", "_exception_prefix", lost=lost):
        return None
    if callback._directory_func or not MINDSPORE.has(callback, "_directory", lost=lost):  # noqa: SLF001
        return None
    folder, prefix = callback._directory, callback._exception_prefix  # noqa: SLF001
    return Path(folder, state_file.NAME if callable(prefix) else f"{prefix}-{state_file.NAME}")


def savers_of(params: Any) -> list[Saver]:
    callbacks = [each for each in params.list_callback if isinstance(each, ModelCheckpoint)]
    return [Saver(each, f"checkpoint-{index + 1}" if index else None) for index, each in enumerate(callbacks)]
