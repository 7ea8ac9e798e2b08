"""Logging from Ultralytics. Call `attach(model, "project")` before `model.train()`."""

from __future__ import annotations

import sys
import weakref
from pathlib import Path
from typing import Any

from trackhub._base.errors import SetupError
from trackhub._run.controls import controls
from trackhub._run.ranks import in_process_group
from trackhub._run.run import Run
from trackhub._setup.settings import MadeUpName
from trackhub._setup.tracker_defaults import tracker_defaults
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments, with_params

with needs(__name__, "ultralytics"):
    from ultralytics.engine.model import Model

    from trackhub.integrations.ultralytics import _dvc, _internals, _resume, _weights
    from trackhub.integrations.ultralytics._internals import ULTRALYTICS
    from trackhub.integrations.ultralytics._reports import (
        Plots,
        log_confusion_matrix,
        log_size_and_speed,
        step_of_results,
    )

__all__ = ["TrackhubCallback", "attach"]

_EVALUATION_ARGUMENTS = ("model", "data", "imgsz", "batch", "conf", "iou")
# In these events the user's callbacks come first, so that what they log or request counts at once.
_CLOSING_EVENTS = ("on_train_batch_end", "on_fit_epoch_end", "teardown")
_EVENTS = (
    "on_pretrain_routine_start",
    "on_pretrain_routine_end",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_val_end",
    "on_model_save",
    "on_train_end",
    *_CLOSING_EVENTS,
)


@takes_start_arguments
def attach(
    model: Model, run: RunOrProject = None, *, checkpoints: bool = True, **start_arguments: Any
) -> TrackhubCallback:
    """Log each `train()` and `val()` of `model` to one run. Attaching again replaces the earlier attachment.

    Args:
        model: A `YOLO`, or another Ultralytics `Model`.
        run: A `Run`, which stays open, or the project of a run that starts when it is needed.
        checkpoints: Log the best and the last checkpoint, and the final weights.
        start_arguments: Passed on to `trackhub.start()`.
    """
    if not isinstance(model, Model):
        raise SetupError(f"attach() takes a YOLO model first; got {type(model).__name__}.")
    return TrackhubCallback(model, Tracking(run, start_arguments), checkpoints)


def _is_trackhubs(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), TrackhubCallback)


class _Training:
    """One `train()` that is under way."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self.trainer = trainer
        self.run = run
        self.weights = _weights.Weights(run, trainer)
        self.older_error = sys.exc_info()[1]
        """The exception being handled when training began, as in a retry in `except`. It must not fail this run."""
        self.has_size = False
        self.in_epoch = self.has_validated = self.has_saved = False


class TrackhubCallback(PicklesPlainly):
    """The callback that `attach()` adds to the model, and returns."""

    _not_pickled = ("_model", "_training", "_launched_in")

    _baseline: tuple[str, dict[str, float]] | None = None
    """The dataset and the results of the latest `val()`. They may become step 0 of the next training's series."""

    def __init__(self, model: Model, tracking: Tracking, checkpoints: bool) -> None:
        self._model: weakref.ref[Model] | None = weakref.ref(model)
        self._tracking = tracking
        self._checkpoints = checkpoints
        self._plots = Plots()
        self._training: _Training | None = None
        self._is_named = any(tracking.arguments.get(each) for each in ("id", "resume"))
        """Whether the run holds a training, or may hold one because it was named with `id=` or `resume=`."""
        self._launched_in: Path | None = None
        ULTRALYTICS.check_version()
        _internals.check(_EVENTS)
        for event in _EVENTS:
            others = [each for each in model.callbacks[event] if not _is_trackhubs(each)]
            model.callbacks[event] = [getattr(self, f"_{event}"), *others]

    @property
    def run(self) -> Run | None:
        """The run, or None before this process has opened it."""
        return self._tracking.run

    def __getstate__(self) -> dict[str, Any]:
        # The process that launches DDP gets no event, but it pickles the callbacks for its workers. So note here
        # the folder in which the workers will save the run's state, for a later `val()` or `train()`.
        self._follow_workers()
        model = self._model() if self._model else None
        if model is not None and getattr(model.trainer, "ddp", False):
            self._launched_in = model.trainer.wdir
        return super().__getstate__() | {"_plots": vars(self._plots)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state["_plots"], dict):
            self._plots = Plots()
            vars(self._plots).update(state["_plots"])

    def _follow_workers(self) -> None:
        folder, self._launched_in = self._launched_in, None
        if folder and (state := _resume.saved_state(folder)):
            self._tracking.follow(state)
            self._is_named = True

    # Ultralytics' events, in their order

    @ULTRALYTICS.guarded
    def _on_pretrain_routine_start(self, trainer: Any) -> None:
        _internals.remove_built_in_loggers(trainer)

    @ULTRALYTICS.guarded
    def _on_pretrain_routine_end(self, trainer: Any) -> None:
        for event in _CLOSING_EVENTS:
            trainer.callbacks[event].sort(key=_is_trackhubs)
        self._follow_workers()
        state, done = _resume.saved_position(trainer)
        state = with_params(state, lambda: _resume.settings_of(trainer))
        name = None if "id" in self._tracking.arguments else MadeUpName(trainer.save_dir.name)
        with tracker_defaults(_dvc.options(has_training=True)):
            run = self._tracking.begin(epoch=done, resume=state, name=name)
        self._is_named = True
        training = self._training = _Training(trainer, run)
        run.extras.update(model=trainer.model, trainer=trainer)
        run.log_params(vars(trainer.args))
        if not self._tracking.owns_run:
            _dvc.warn_if_unsaved(run)
        if self._baseline and run.epoch is None and not run.global_step:
            data, results = self._baseline
            if data == str(trainer.data.get("val")):
                run.log(results, step=0)
        run.pretrain_routine_end()
        if state and trainer.start_epoch < trainer.epochs:
            controls(
                run
            ).rewind_now()  # Otherwise the first epoch's rewind would drop the pictures sent here.
            self._plots.resume(run, trainer)
        self._plots.send(run, trainer.plots, "train")
        for epoch, values in _resume.epochs_since(done, trainer):
            run.epoch_start(epoch + self._tracking.epoch_offset)
            _log_once_per_epoch(run, values)
            if self._checkpoints and epoch + 1 == trainer.start_epoch:
                training.weights.log_checkpoint(Path(trainer.args.resume), None)
            run.epoch_end()

    @ULTRALYTICS.guarded
    def _on_train_start(self, trainer: Any) -> None:
        if training := self._training:
            training.run.train_start()

    @ULTRALYTICS.guarded
    def _on_train_epoch_start(self, trainer: Any) -> None:
        if training := self._training:
            if (
                training.in_epoch
            ):  # Ultralytics ran out of memory, and repeats the epoch with a smaller batch.
                training.run.log_params({"batch": trainer.args.batch})
            training.in_epoch, training.has_validated, training.has_saved = True, False, False
            training.run.epoch_start(trainer.epoch + self._tracking.epoch_offset)

    @ULTRALYTICS.guarded
    def _on_train_batch_end(self, trainer: Any) -> None:
        # Under DDP, stop only at the epoch's end: a rank that left the epoch by itself would hang the others.
        if self._training and self._training.run.stop_requested and not in_process_group():
            trainer.stop = True

    @ULTRALYTICS.guarded
    def _on_train_epoch_end(self, trainer: Any) -> None:
        if self._training and trainer.epoch == trainer.start_epoch:
            # Save before the first checkpoint, so that it never lacks a state file or has an older training's.
            _resume.save(self._training.run, trainer, epoch_done=False)

    @ULTRALYTICS.guarded
    def _on_val_end(self, validator: Any) -> None:
        training = self._training
        if training and validator is training.trainer.validator:
            training.has_validated = True
        elif training:
            self._log_evaluation(training.run, validator)
        else:
            self._follow_workers()
            with tracker_defaults(_dvc.options(has_training=self._is_named)):
                run = self._tracking.open()
            try:
                self._log_evaluation(run, validator)
            except BaseException as error:
                self._tracking.close(error)
                raise
            self._tracking.close()

    @ULTRALYTICS.guarded
    def _on_model_save(self, trainer: Any) -> None:
        if self._training:
            self._training.has_saved = True

    @ULTRALYTICS.guarded
    def _on_fit_epoch_end(self, trainer: Any) -> None:
        training = self._training
        if not (training and training.in_epoch):
            return  # This is the final validation, not an epoch.
        with ULTRALYTICS.guard(self._tracking, lost="an epoch is not logged in full"):
            self._end_epoch(training)
        if self._tracking.agreed_stop():
            trainer.stop = True
        elif trainer.stop and _is_out_of_patience(trainer):
            # Do not call `request_stop()`, which would stop the next training in the user's run too.
            reason = f"fitness did not improve in {trainer.stopper.patience} epochs"
            training.run.log_summary({"stop_reason": reason})
        if not trainer.stop:  # After the last epoch, the final validation draws the plots again.
            self._plots.send(training.run, trainer.validator.plots, "val")

    @ULTRALYTICS.guarded
    def _on_train_end(self, trainer: Any) -> None:
        if training := self._training:
            run = training.run
            if self._checkpoints:
                training.weights.log_final()
            for table in trainer.csv, trainer.save_dir / "args.yaml":
                if table.exists():
                    run.log_artifact(table)
            step = step_of_results(run, trainer.metrics)
            run.log_summary(trainer.metrics)
            self._plots.send(run, trainer.plots, "train", step)
            self._plots.send(run, trainer.validator.plots, "val", step)
            self._plots.send_unannounced(run, trainer.save_dir, step)
            log_confusion_matrix(run, trainer.validator, "val", step)

    @ULTRALYTICS.guarded
    def _teardown(self, trainer: Any) -> None:
        training, self._training = self._training, None
        if not training:
            return
        error = sys.exc_info()[1]
        try:
            if training.in_epoch and training.has_saved:
                self._end_epoch(training)  # The epoch's checkpoint is saved, so a resume will not repeat it.
            self._plots.send(training.run, trainer.plots, "train")
        finally:
            self._tracking.close(None if error is training.older_error else error)

    # Logging

    def _end_epoch(self, training: _Training) -> None:
        trainer, run = training.trainer, training.run
        training.in_epoch = False
        values = {}
        with ULTRALYTICS.guard(self._tracking, lost="the training losses and rates are not logged"):
            values = {**trainer.label_loss_items(trainer.tloss, prefix="train"), **trainer.lr}
        # In an epoch without validation, the trainer's metrics are zeros or an earlier epoch's.
        if training.has_validated:
            values |= {**trainer.metrics, _weights.FITNESS: trainer.fitness}
        _log_once_per_epoch(run, values)
        if training.has_validated and not training.has_size:
            training.has_size = True
            log_size_and_speed(run, trainer)
        with ULTRALYTICS.guard(self._tracking, lost="some plots are not logged"):
            self._plots.send(run, trainer.plots, "train")
        if self._checkpoints and training.has_saved:
            with ULTRALYTICS.guard(self._tracking, lost="a checkpoint is not logged"):
                training.weights.log_checkpoint(trainer.last, values.get(_weights.FITNESS))
        run.epoch_end()
        _resume.save(run, trainer, epoch_done=True)

    def _log_evaluation(self, run: Run, validator: Any) -> None:
        split = validator.args.split
        arguments = {name: getattr(validator.args, name, None) for name in _EVALUATION_ARGUMENTS}
        run.log_params({"eval": {split: arguments}})
        results = dict(validator.metrics.results_dict)
        step = step_of_results(run, (f"eval/{split}/{name}" for name in results))
        run.log_summary({"eval": {split: results}})
        self._plots.send(run, validator.plots, f"eval/{split}", step)
        log_confusion_matrix(run, validator, f"eval/{split}", step)
        if split == "val":
            named = {
                _weights.FITNESS if name == "fitness" else name: value for name, value in results.items()
            }
            self._baseline = str(validator.data.get(split)), named


def _log_once_per_epoch(run: Run, values: dict[str, Any]) -> None:
    if run.global_step:
        run.step(values)  # Once the user's run has counted steps, epochs no longer advance it.
    else:
        run.log(values)


def _is_out_of_patience(trainer: Any) -> bool:
    done, stopper = trainer.epoch + 1, trainer.stopper
    return bool(
        done < trainer.epochs and stopper.possible_stop and done - stopper.best_epoch >= stopper.patience
    )
