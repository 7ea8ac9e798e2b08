"""Logging one node's reports to its child run, at the right steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trackhub._reading.recorded_run import read
from trackhub._run.controls import controls
from trackhub._run.run import Run

_SAMPLES = "samples/train"


class Mean:
    """Weighted means, by name."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, values: Mapping[str, float], weight: float) -> None:
        for name, value in values.items():
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + float(value) * weight, weights + weight

    def values(self) -> dict[str, float]:
        return {name: total / weights for name, (total, weights) in self._sums.items() if weights}


class Validation:
    """One pass over a node's validation data. Each report has one batch's score and the samples so far."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.mean = Mean()
        self.iteration = self.samples = 0
        self._seen = self._batch_size = 0

    def add(self, report: Mapping[str, Any]) -> None:
        iteration, seen = report["iteration"], report["batch_samples"]
        if iteration == self.iteration + 1:
            size = seen - self._seen
        else:
            # The batches in between were not reported. All batches but the last of a pass have the full size.
            full = self._batch_size or -(-seen // iteration)
            size = max(1, min(full, seen - full * (iteration - 1)))
        self._batch_size = self._batch_size or size
        self.iteration, self._seen = iteration, seen
        self.samples += size
        self.mean.add(report["metric"], size)


class Node:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.has_partial_score = False
        """Whether a validation had batches that were not reported."""
        self._validation: Validation | None = None
        self._validated_at: dict[str, int] = {}
        self.begin_routine()
        self._forget_round()

    @property
    def samples(self) -> int:
        """How many samples the node has trained on."""
        return int(controls(self.run).latest.get(_SAMPLES, 0)) if self.run.global_step else 0

    def recall_validation(self) -> None:
        """After a resume, note the step of the last validation, so that a repeated round does not log it twice."""
        if controls(self.run).records:
            recorded = read(self.run.dir)
            if "samples/val_global" in recorded.series_names:
                for step, _ in recorded.series("samples/val_global")[-1:]:
                    self._validated_at["global"] = step

    def begin_routine(self) -> None:
        self._updates = self._epoch = self._epoch_samples = 0

    def begin_round(self, number: int) -> None:
        self.begin_routine()
        self._forget_round()
        if not self.run.stop_requested:
            self.run.epoch_start(number)

    def end_round(self) -> list[tuple[dict[str, float], int]]:
        """Return the round's results, each with the number of samples that it stands for."""
        self.run.epoch_end()
        results = [(self._losses.values(), self._round_samples), *self._scores.values()]
        self._forget_round()
        return results

    def add_training(self, report: Mapping[str, Any]) -> None:
        """Log a training report. Not every batch is reported, so the step is computed from the epoch and iteration."""
        epoch, trained = report.get("epoch") or 0, report.get("num_samples_trained")
        # With `num_updates` there are no epochs, and `iteration` counts through the whole routine.
        updates = max(0, epoch - 1) * report["num_batches"] + report["iteration"]
        if updates == self._updates > 1:
            return  # This is a duplicate of the node's last message.
        if updates <= self._updates:
            self.begin_routine()
        made = updates - self._updates
        if trained is None:
            samples = made * report["batch_samples"]
        else:
            samples = trained - (self._epoch_samples if epoch == self._epoch else 0)
        self._updates, self._epoch, self._epoch_samples = updates, epoch, trained or 0
        losses = {f"train/{name}": value for name, value in report["metric"].items()}
        self._losses.add(losses, report["batch_samples"])
        self._round_samples += samples
        counts = {_SAMPLES: self.samples + samples} | ({"local_epoch": epoch} if epoch else {})
        self.run.step(losses | counts, step=self.run.global_step + made)

    def add_validation(self, report: Mapping[str, Any], *, is_final: bool) -> None:
        kind = "global" if report.get("test_on_global_updates") else "local"
        validation = self._validation
        if validation and validation.kind == kind and report["iteration"] == validation.iteration > 1:
            return
        if not validation or validation.kind != kind or report["iteration"] <= validation.iteration:
            validation = self._validation = Validation(kind)
        self.has_partial_score |= report["iteration"] > validation.iteration + 1
        validation.add(report)
        if report["iteration"] < report["num_batches"]:
            return
        prefix, step = "final" if is_final else "val", self.run.global_step
        scores = {f"{prefix}/{kind}/{name}": value for name, value in validation.mean.values().items()}
        self._scores[kind] = scores, report["total_samples"]
        if is_final:
            self.run.log_summary(scores)
        # Skip a validation if the node has not trained since the last one, since both would have the same step.
        elif self._validated_at.get(kind) != step:
            self._validated_at[kind] = step
            self.run.log(scores | {f"samples/val_{kind}": validation.samples}, step=step)

    def _forget_round(self) -> None:
        self._losses = Mean()
        self._round_samples = 0
        self._scores: dict[str, tuple[dict[str, float], int]] = {}
