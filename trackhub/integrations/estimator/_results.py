"""Logging an estimator's evaluations and checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from trackhub._base.messages import describe
from trackhub._run.controls import controls
from trackhub._run.run import Run
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import Tracking
from trackhub.integrations.estimator import _adanet, _cluster, _model_dir


class Results(PicklesPlainly):
    """Holds evaluations and checkpoints until `catch_up()`, since they happen before the hook sees their step."""

    def __init__(self, tracking: Tracking, checkpoints: bool, criterion: Criterion) -> None:
        self.has_saved = False
        self.evaluations: list[tuple[Mapping[str, Any], str | None]] = []
        self.logged_checkpoint: _model_dir.Checkpoint | None = None
        self.saves_state = False
        """Whether to write the run's state file. Callbacks that have not seen the training must not overwrite it."""
        self._tracking = tracking
        self._checkpoints, self._criterion = checkpoints, criterion

    def options(self) -> tuple[bool, tuple[Any, ...]]:
        return self._checkpoints, tuple(self._criterion)

    def catch_up(self, run: Run, estimator: Any) -> None:
        if not (self.has_saved or self.evaluations):
            return
        evaluations, self.evaluations, self.has_saved = self.evaluations, [], False
        scores = {}
        for results, name in evaluations:
            values, step = named(results, name), int(results["global_step"])
            run.log(values, step=step + self._tracking.step_offset)
            run.log_summary(_adanet.architecture(results))
            if self._criterion.metric in values:
                scores[step] = values
            else:
                # For a named evaluation, check the whole run: the metric may belong to another evaluation.
                self._criterion.warn_if_missing(run, None if name else values)
        if not records(run, estimator):
            return
        if self._checkpoints:
            try:
                self._log_checkpoint(run, estimator.model_dir, scores)
            except (OSError, tf.errors.OpError) as error:
                run.warn(f"A checkpoint in {estimator.model_dir} is not logged ({describe(error)}).")
        if self.saves_state:
            _model_dir.save_state(run, estimator.model_dir, self._tracking.step_offset)

    def _log_checkpoint(self, run: Run, model_dir: str, scores: Mapping[int, Mapping[str, Any]]) -> None:
        checkpoint = _model_dir.latest_checkpoint(model_dir)
        if not checkpoint or (checkpoint == self.logged_checkpoint and checkpoint.step not in scores):
            return
        self.logged_checkpoint = checkpoint
        step = checkpoint.step + self._tracking.step_offset
        with _model_dir.as_model_dir(checkpoint) as folder:
            self._criterion.promise(run, scores.get(checkpoint.step, {}), step=step)(folder)


class Listener(tf.estimator.CheckpointSaverListener):
    def __init__(self, results: Results) -> None:
        self._results = results

    def after_save(self, session: Any, global_step_value: int) -> None:
        self._results.has_saved = True


class Exporter(tf.estimator.Exporter):
    """Exports nothing. An exporter is the only way to get each evaluation's results from `train_and_evaluate()`."""

    name = "trackhub"

    def __init__(self, results: Results, evaluation: str | None) -> None:
        self._results, self._evaluation = results, evaluation

    def export(self, *, eval_result: Mapping[str, Any], **_: Any) -> None:
        self._results.evaluations.append((eval_result, self._evaluation))


def records(run: Run, estimator: Any) -> bool:
    return controls(run).records and not _cluster.rank(estimator.config)


def named(results: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """Return an evaluation's single numbers. It may also hold arrays and serialised summaries."""
    return {
        f"{name or 'val'}/{key}": value
        for key, value in results.items()
        if key != "global_step" and getattr(value, "size", 0) == 1 and value.dtype.kind in "biuf"
    }
