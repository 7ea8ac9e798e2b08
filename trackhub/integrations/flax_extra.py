"""Logging from flax-extra, as a stage in the chain after `EvalLoop`."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from trackhub._base.errors import SetupError
from trackhub._run.controls import controls
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.run import Run
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, moved, takes_start_arguments

with needs(__name__, "flax_extra", "flax-extra"):
    from flax_extra.checkpoint import Checkpoint, Summary
    from flax_extra.training import TrainLoop

import jax

from trackhub.integrations._shared.jax_ranks import agreed_stop

__all__ = ["TrackhubWriter"]

FLAX_EXTRA = Framework("flax-extra", oldest="0.0.2", below="0.1")
_REGULAR = "regular_"
_CHECKPOINT_PREFIXES = (_REGULAR, "lowest_", "highest_")


class _BestWriter:
    """Logs the files of one flax-extra writer that saves the checkpoint with the lowest or the highest value.

    The files' names do not give the direction, since flax-extra 0.0.2 names both kinds "lowest". The direction is
    inferred at the second value, from whether the writer saves it.
    """

    def __init__(self, run: Run, metric: str) -> None:
        self._run, self._metric = run, metric
        self._mode: Mode | None = None
        self._best = float(run.summary.get(f"best/{metric}", math.nan))
        self._unlogged: tuple[Path, int] | None = None

    def judge(self, score: float, file: Path | None) -> None:
        """Take the next score, and log the best checkpoint. `file` is what the writer saved for it, or None."""
        if not self._mode and abs(score - self._best) > 0:
            self._mode = "max" if (score > self._best) == bool(file) else "min"
        if file:
            self._best, self._unlogged = score, (file, self._run.global_step)
        if self._mode and self._unlogged:
            (path, step), self._unlogged = self._unlogged, None
            Criterion(self._metric, self._mode).promise(self._run, {self._metric: self._best}, step=step)(
                path
            )


class TrackhubWriter(PicklesPlainly):
    """A `Summary -> Summary` stage. Put it after the checkpoint writers, and train inside its `with`.

    Args:
        run: A `Run`, or the project of a run to start.
        output_dir: The checkpoint writers' folder. A loop that resumes from there continues its run.
        checkpoints: Log the checkpoints that appear in `output_dir`.
        metric, mode, keep: Also keep the `keep` best checkpoints by this metric, such as "eval/loss".
        start_arguments: Passed on to `trackhub.start()`.
    """

    _not_pickled = ("_best_writers",)
    _best_writers: dict[str, _BestWriter] | None = None
    _added: frozenset[str] = frozenset()
    """The names of the series that come only from a second or later `EvalLoop` on the same checkpoint."""

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        checkpoints: bool = True,
        metric: str | None = None,
        mode: Mode | None = None,
        keep: int = 1,
        **start_arguments: Any,
    ) -> None:
        FLAX_EXTRA.check_version()
        self._criterion = Criterion.checked(metric, mode, keep)
        if metric and output_dir is None:
            raise SetupError("metric= ranks checkpoints, so pass the output_dir= of the checkpoint writers.")
        self._tracking = Tracking(run, start_arguments)
        self._folder = None if output_dir is None else Path(output_dir)
        self._checkpoints = checkpoints
        self._is_entered = False
        self._loop_step: int | None = None
        """The loop's step when this writer last saw it."""
        self._older_files: set[tuple[Path, int]] = set()

    @property
    def run(self) -> Run | None:
        """The run, or None before it has been opened."""
        return self._tracking.run

    def __enter__(self) -> TrackhubWriter:
        self._is_entered, self._older_files = True, self._checkpoint_files()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_entered, self._loop_step = False, None
        self._tracking.close(error)

    def follow(self, loop: TrainLoop) -> Iterator[Checkpoint]:
        """Yield the loop's checkpoints until it ends or a stop is requested."""
        run = self._run_at(int(loop.step))
        run.extras["trainer"] = loop
        with FLAX_EXTRA.guard(self._tracking, lost="the loop's arguments are not logged"):
            run.log_params({"n_steps": loop.n_steps, "n_steps_per_checkpoint": loop.n_steps_per_checkpoint})
        run.train_start()
        checkpoints = iter(loop)
        while not agreed_stop(run) and (checkpoint := next(checkpoints, None)):
            yield checkpoint
            self._loop_step = int(checkpoint.step)

    def __call__(self, summary: Summary) -> Summary:
        """Log the summary's groups as `train/<name>` and `eval/<name>`, and return it unchanged."""
        if not isinstance(summary, Summary):
            raise TypeError(f"Put TrackhubWriter after the EvalLoop; got {type(summary).__name__}.")
        self._log(summary)
        return summary

    @FLAX_EXTRA.guarded
    def _log(self, summary: Summary) -> None:
        step = int(summary.step)
        if self.run and step == self._loop_step and self.run.extras.get("model") is summary.model_params:
            self._log_again(self.run, summary)
            return
        run = self._run_at(step - summary.n_completed_steps)
        self._loop_step = step
        run.extras["model"] = summary.model_params
        run.step(summary.metrics, step=step + self._tracking.step_offset)
        if not (self._folder and controls(run).records):
            return
        if files := self._written_at(step):
            state_file.save(run, self._folder)
            if self._checkpoints:
                run.log_checkpoint(files[0], **self._criterion._asdict())
        if self._checkpoints:
            self._follow_best_writers(run, summary, files)

    def _follow_best_writers(self, run: Run, summary: Summary, files: list[Path]) -> None:
        """Find the files of the writers that save a metric's best value. Each file is named after its metric."""
        writers = self._best_writers = self._best_writers or {}
        for group, metrics in summary.metrics.items():
            for name, value in metrics.items():
                metric, ending = f"{group}/{name}", f"est_{group}_{name}_{int(summary.step)}"
                file = next((each for each in files if each.name.endswith(ending)), None)
                if metric != self._criterion.metric and (file or metric in writers):
                    writers.setdefault(metric, _BestWriter(run, metric)).judge(float(value), file)

    def _log_again(self, run: Run, summary: Summary) -> None:
        """Log a further `EvalLoop`'s results for the same checkpoint. Names already in use go to the run's summary."""
        latest = controls(run).latest
        for group, metrics in summary.metrics.items():
            for name, value in metrics.items():
                if (key := f"{group}/{name}") not in latest or key in self._added:
                    self._added |= {key}
                    run.log({key: value})
                elif group != "train":
                    run.log_summary({f"test/{name}": value})

    def _run_at(self, step: int) -> Run:
        """Return the run, lined up with a loop that has `step` steps behind it."""
        if not self._is_entered:
            raise SetupError(
                "Train inside `with TrackhubWriter(...) as writer:`, which tells how training ends."
            )
        if self._loop_step is not None and step >= self._loop_step:
            return self._tracking.open()
        if self._loop_step is not None:
            self._tracking.close()  # Another loop has begun.
        self._loop_step, self._best_writers = step, None
        saved = state_file.load(self._folder) if self._folder and step else None
        state = moved(saved, step=step, epoch=0) if saved else None
        return self._tracking.begin(step=step, resume=state, counts_steps=True, rank=jax.process_index())

    def _written_at(self, step: int) -> list[Path]:
        """Return the checkpoint files of this step, the regular one first. Files of an earlier training are ignored."""
        new = [
            path for path, _ in self._checkpoint_files() - self._older_files if path.name.endswith(f"_{step}")
        ]
        return sorted(new, key=lambda path: (not path.name.startswith(_REGULAR), path))

    def _checkpoint_files(self) -> set[tuple[Path, int]]:
        files = set()
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir() if self._folder else ():
                if path.name.startswith(_CHECKPOINT_PREFIXES):
                    files.add((path, path.stat().st_mtime_ns))
        return files
