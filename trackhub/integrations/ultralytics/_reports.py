"""Logging what Ultralytics draws and measures besides its metrics. An error here becomes a warning."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ultralytics.utils import RANK
from ultralytics.utils.torch_utils import get_flops, get_num_params

from trackhub._base.messages import describe
from trackhub._run.controls import controls
from trackhub._run.run import Run
from trackhub._values.confusion import ConfusionMatrix
from trackhub._values.image import Image
from trackhub.integrations.ultralytics._internals import wait_for_drawing

_BATCH_NUMBER = re.compile(r"(?<=_batch)\d+")


class Plots:
    """Sends each picture when it is new or has changed."""

    def __init__(self) -> None:
        self._drawn_at: dict[Path, float] = {}
        self._digests: dict[Path, bytes] = {}
        self._sliders: dict[str, list[Path]] = {}

    def send(
        self, run: Run, plots: Mapping[Path, Mapping[str, Any]], prefix: str, step: int | None = None
    ) -> None:
        """Log the changed plots. A new picture goes to `step`, and a redrawn one to the current step."""
        if RANK > 0:
            return
        wait_for_drawing()
        for path in sorted(plots, key=_batch_number):
            if self._drawn_at.get(path) != plots[path]["timestamp"]:
                self._drawn_at[path] = plots[path]["timestamp"]
                self._send(run, path, prefix, step)

    def send_unannounced(self, run: Run, folder: Path, step: int | None) -> None:
        """Log the pictures that Ultralytics saves in the training's folder without listing them among its plots."""
        for path in sorted([*folder.glob("*.png"), *folder.glob("*.jpg")]):
            if path not in self._drawn_at and not _BATCH_NUMBER.search(path.stem):
                self._send(run, path, "train", step)

    def resume(self, run: Run, trainer: Any) -> None:
        """After a resume, skip the plots that the run has, and resend the batch pictures that the rewind dropped."""
        if RANK > 0:
            return
        self._drawn_at |= {path: plot["timestamp"] for path, plot in trainer.plots.items()}
        rewound_to = controls(run).clock.position
        for path in sorted(trainer.save_dir.glob("train_batch*.jpg"), key=_batch_number):
            if self._step_of_batch("train/train_batch", path) > rewound_to:
                self._digests.pop(path, None)
                self._send(run, path, "train")

    def _send(self, run: Run, path: Path, prefix: str, step: int | None = None) -> None:
        with _optional(run, path.name):
            content = path.read_bytes()
            digest = hashlib.sha256(content).digest()
            if self._digests.get(path) == digest:
                return
            step = None if path in self._digests else step
            self._digests[path] = digest
            stem, is_batch = _BATCH_NUMBER.subn("", path.stem)
            name = f"{prefix}/{stem}"
            if is_batch:
                run.log({name: Image(content, caption=path.name)}, step=self._step_of_batch(name, path))
            else:
                run.log({name: Image(content)}, step=step)

    def _step_of_batch(self, name: str, path: Path) -> int:
        """Return a batch picture's step: its index in its series, since batch numbers run into the millions."""
        slider = self._sliders.setdefault(name, [])
        if path not in slider:
            slider.append(path)
        return slider.index(path)


def step_of_results(run: Run, scores: Iterable[str]) -> int | None:
    """Return the step for the pictures of a result whose `scores` are about to go to the summary.

    Such pictures belong to no epoch. At step 0 they have the same file names in trainings of any length, which is how
    `dvc plots diff` pairs them. A later result of the same kind goes to the current step, so that it comes last.
    """
    return 0 if run.summary.keys().isdisjoint(scores) else None


def log_confusion_matrix(run: Run, validator: Any, prefix: str, step: int | None) -> None:
    with _optional(run, "The confusion matrix"):
        confusion = validator.confusion_matrix
        # Some tasks have none, and detection counts nothing with plots=False.
        if confusion is None or not confusion.matrix.any():
            return
        # In 8.3 only the validator has the names.
        names = getattr(confusion, "names", None) or validator.names
        labels = list(names.values() if isinstance(names, Mapping) else names)
        if len(confusion.matrix) > len(labels):
            labels.append("background")
        # Transpose the matrix, since Ultralytics has a row per predicted class.
        run.log(
            {f"{prefix}/confusion": ConfusionMatrix.from_counts(confusion.matrix.T, labels=labels)}, step=step
        )


def log_size_and_speed(run: Run, trainer: Any) -> None:
    with _optional(run, "The model's size"):
        values = {
            "model/parameters": get_num_params(trainer.model),
            "model/speed_PyTorch(ms)": round(trainer.validator.speed["inference"], 3),
        }
        # Count on a copy, since counting runs the model. Zero means that it could not be counted.
        if gflops := get_flops(copy.deepcopy(trainer.ema.ema), trainer.args.imgsz):
            values["model/GFLOPs"] = round(gflops, 3)
        run.log_summary(values)


def _batch_number(path: Path) -> int:
    number = _BATCH_NUMBER.search(path.stem)
    return int(number[0]) if number else -1


@contextlib.contextmanager
def _optional(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        run.warn(f"{what} is not logged ({describe(error)}).")
