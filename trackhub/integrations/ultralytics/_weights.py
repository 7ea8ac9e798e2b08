"""Logging an Ultralytics training's checkpoints and final weights."""

from __future__ import annotations

import filecmp
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trackhub._run.controls import controls
from trackhub._run.run import Run

FITNESS = "val/fitness"


class Weights:
    def __init__(self, run: Run, trainer: Any) -> None:
        self._run, self._trainer = run, trainer
        self._log_as_best: Callable[[Path], None] | None = None
        self._log_as_last: Callable[[Path], None] | None = None
        """These two replace the logged best and last checkpoint with another file, and keep its step and score."""

    def log_checkpoint(self, path: Path, fitness: float | None) -> None:
        """Log a checkpoint. It counts as the best if it equals best.pt, so that Ultralytics alone decides."""
        trainer, run = self._trainer, controls(self._run)
        if not run.records:
            return
        is_best = (
            trainer.best_fitness is not None  # Before any validation, every checkpoint is copied to best.pt.
            and trainer.best.exists()
            and filecmp.cmp(path, trainer.best, shallow=False)
        )
        score = trainer.best_fitness if is_best else math.nan if fitness is None else fitness
        log = run.promise_checkpoint("checkpoint", FITNESS, "max", score, 1, ranks_anew=is_best)
        log(path)
        self._log_as_best, self._log_as_last = (log, None) if is_best else (self._log_as_best, log)

    def log_final(self) -> None:
        trainer = self._trainer
        # Swap in the small files without the optimizer. After a stop, keep the full ones, which a resume needs.
        if not self._run.stop_requested:
            if self._log_as_best:
                self._log_as_best(trainer.best)
            if self._log_as_last:
                self._log_as_last(trainer.last)
        weights = trainer.best if trainer.best.exists() else trainer.last
        if weights.exists():
            self._run.log_artifact(weights, type="model", aliases=[weights.stem])
