"""The models in a Trainer's checkpoints. The Trainer alone decides which one is the best."""

from __future__ import annotations

import fnmatch
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trackhub._base.messages import describe
from trackhub._run.controls import controls
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.run import Run

_NOT_THE_MODEL = (
    "*optimizer*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
    "trainer_state.json",
    # This is a pickle of the arguments, with `hub_token` in the clear.
    "training_args.bin",
    # This is FSDP's second copy of the weights.
    "pytorch_model_fsdp.bin",
)
_DEEPSPEED_STATE = ("global_step*", "latest", "zero_to_fp32.py")


class Models:
    """Logs the models of one training. Without `logs_files`, only the best score and its step are logged."""

    def __init__(self, run: Run, args: Any, state: Any, step_offset: int, logs_files: bool) -> None:
        self._run, self._args, self._state, self._offset = run, args, state, step_offset
        self._logs_files = logs_files and controls(run).records
        self.last_step: int | None = None
        """The Trainer's step at its last checkpoint."""

    def saved(self) -> None:
        step = self.last_step = self._state.global_step
        # Without a metric there is no best, so log only at the end instead of copying a large model at every save.
        if self._logs_files and self._metric:
            is_best = step == self._best_step
            mode: Mode = "max" if self._args.greater_is_better else "min"
            score = self._state.best_metric if is_best else math.nan
            log = controls(self._run).promise_checkpoint(
                None, self._metric, mode, score, 1, step + self._offset, ranks_anew=is_best
            )
            self._log_model_files(self._folder_at(step), log)
        self._summarise()

    def end(self) -> None:
        self._summarise()
        step = self._best_step or self.last_step
        if self._logs_files and step:
            best = self._state.best_model_checkpoint
            folder, alias = (Path(best), "best") if best else (self._folder_at(step), "last")
            facts = step + self._offset, alias, {"checkpoint": folder.name}
            self._log_model_files(folder, lambda model: controls(self._run).log_model(model, *facts))

    @property
    def _metric(self) -> str | None:
        name = self._args.metric_for_best_model
        return f"eval/{name.removeprefix('eval_')}" if name else None

    @property
    def _best_step(self) -> int | None:
        """The Trainer's step at its best checkpoint."""
        best = self._state.best_model_checkpoint
        return int(Path(best).name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")) if best else None

    def _folder_at(self, step: int) -> Path:
        return Path(self._args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def _summarise(self) -> None:
        # Newer releases also count an evaluation at a step that has no checkpoint.
        step = getattr(self._state, "best_global_step", None) or self._best_step
        if (name := self._metric) and step:
            self._run.log_summary(
                {f"best/{name}": self._state.best_metric, f"best_step/{name}": step + self._offset}
            )

    def _log_model_files(self, checkpoint: Path, log: Callable[[Path], None]) -> None:
        """Call `log` with a folder of only what `from_pretrained()` needs. A checkpoint is several times as big."""
        with tempfile.TemporaryDirectory() as scratch:
            links = Path(scratch, "model")
            try:
                links.mkdir()
                for path in _model_files(checkpoint):
                    (links / path.name).symlink_to(path)
            except OSError as error:
                self._run.warn(f"The model in {checkpoint} is not logged ({describe(error)}).")
            else:
                log(links)


def _model_files(checkpoint: Path) -> list[Path]:
    files = [path for path in checkpoint.absolute().iterdir() if not _matches(path, _NOT_THE_MODEL)]
    # Drop DeepSpeed's state only if there is a weights file, since ZeRO-3 may keep the weights nowhere else.
    if any(_matches(path, ("*.safetensors", "*.bin")) for path in files):
        return [path for path in files if not _matches(path, _DEEPSPEED_STATE)]
    return files


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)
