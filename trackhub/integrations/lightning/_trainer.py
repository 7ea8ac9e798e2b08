"""The callback that the logger adds to its Trainer, for what Lightning does not tell a logger."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from trackhub import Run
from trackhub._base.blame import unguarded
from trackhub.integrations._shared.tracking import Tracking
from trackhub.integrations.lightning._base import LIGHTNING, Callback
from trackhub.integrations.lightning._checkpoints import CheckpointLog
from trackhub.integrations.lightning._run import LateRun, as_ending
from trackhub.integrations.lightning._settings import arguments_of, move_saved_config
from trackhub.integrations.lightning._steps import TrainerSteps

_KEY = "trackhub"
_PATCHED = ("update_train_step_metrics", "update_train_epoch_metrics")


class TrackhubHooks(Callback):
    """A callback for one call of `fit`, `validate`, `test` or `predict`. It comes first among the callbacks.

    Each part that logs has its own guard, so that a fault on one rank never skips the ranks' agreement on a stop.
    """

    def __init__(self, logger: Any, late: LateRun, trainer: Any, *, checkpoints: bool) -> None:
        self.logger = logger
        self._late = late
        self._trainer = trainer
        late.attach(trainer)
        self._checkpoints = CheckpointLog(trainer) if checkpoints else None
        self._is_fit = trainer.state.fn == "fit"
        self._is_training = self._in_batch = self._epoch_is_ending = self._awaits_step = False
        self._error: BaseException | None = None
        self._epoch: int | None = None
        self._epoch_offset = 0
        self._connector: Any = None
        """The Trainer's part that calls the loggers, while it is patched."""
        self._steps = TrainerSteps(trainer)
        others = [
            each
            for each in trainer.callbacks
            if not (isinstance(each, TrackhubHooks) and each.logger is logger)
        ]
        trainer.callbacks = [self, *others]

    def detach(self) -> BaseException | None:
        """Leave the Trainer as it was, and return the exception that ended its work, if any."""
        trainer = self._trainer
        self._late.trainer = None
        if connector := self._connector:
            self._connector = None
            for name in _PATCHED:
                vars(connector).pop(name, None)
        if self._is_training and self._checkpoints and trainer.is_global_zero and not self._error:
            with LIGHTNING.guard(self._tracking, lost="the model is not logged"):
                self._checkpoints.finish(self._run)
        # The callback stays in the list, so that a later `trainer.save_checkpoint()` saves the run's state too.
        self._is_fit = self._is_training = False
        return self._error

    def __reduce__(self) -> tuple[Any, ...]:
        # In a pickled Trainer this becomes a callback that does nothing, since the logger adds a new one.
        return Callback, ()

    def is_interrupted_by(self, trainer: Any) -> bool:
        """Whether `trainer` is another one that works in the middle of this training, as in a callback."""
        return self._is_training and trainer is not self._trainer and self._trainer.state.status == "running"

    @property
    def _tracking(self) -> Tracking:
        return self._late.tracking

    @property
    def _run(self) -> Run:
        return self._tracking.open()

    # Values

    def take(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Log values. Those that come with Lightning's own count, which begins at 0, go to the run's step."""
        values = dict(metrics)
        is_now = self._steps.is_current(step, values)
        is_from_trainer = is_now and "epoch" in values
        if is_from_trainer and type(values["epoch"]) is int:
            del values["epoch"]  # The run has its own series of that name.
        if self._awaits_step and (is_now or step is None) and not self._trainer.validating:
            self._steps.hold(values)
        elif step is not None and not is_from_trainer:
            self._late.open().log(values, step=step + self._tracking.step_offset * self._is_training)
        elif not self._is_fit:
            self._late.open().log_summary(values)
            if self._trainer.state.fn == "validate":
                self._late.validated.update(values)
                scores = {name: value for name, value in values.items() if isinstance(value, (int, float))}
                self._late.first_scores = {**self._late.first_scores, **scores}
        elif self._epoch_is_ending and self._epoch is None:
            pass  # After a resume, Lightning may end an epoch again of which no batch was left.
        else:
            run = self._late.open()
            if is_from_trainer and self._trainer.validating:
                values = self._steps.not_yet_validated(values)
            run.log(values, step=run.global_step)

    def take_from_inner_trainer(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Log the values of a Trainer that evaluates during this training. Its own counts mean nothing here."""
        values = {name: value for name, value in metrics.items() if name != "epoch"}
        self._count_step()
        self._run.log(values, step=self._run.global_step if step is None or "epoch" in metrics else step)

    @LIGHTNING.guarded
    def _count_step(self) -> None:
        for step, values in self._steps.completed():
            self._awaits_step = False
            self._run.step(values, step=step + self._tracking.step_offset)

    # The lifecycle

    @LIGHTNING.guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.is_global_zero and trainer.logger is self.logger:
            move_saved_config(trainer, os.path.join(self.logger.name, self.logger.version))

    @LIGHTNING.guarded
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_fit:
            self._late.log_params({"trainer": arguments_of(trainer)}, as_defaults=True)

    @LIGHTNING.guarded
    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_fit:
            self._late.open()

    @LIGHTNING.guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._is_fit:
            return
        self._is_training = True
        self._patch_connector()
        self._begin(trainer)
        self._pass_on_stop()

    @LIGHTNING.guarded
    def _begin(self, trainer: Any) -> None:
        step = self._steps.start()
        run = self._late.begin(step, trainer.current_epoch)
        tracking = self._tracking
        # A resumed Trainer may be an epoch behind the run. Its epochs are not shifted, as a second training's are.
        self._epoch_offset = tracking.epoch_offset if tracking.step_offset or not step else 0
        run.pretrain_routine_end()
        run.train_start()
        scores, self._late.first_scores = self._late.first_scores, {}
        if not run.global_step:
            run.log(self._steps.not_yet_validated(scores), step=0)

    def _patch_connector(self) -> None:
        """Lightning logs the values of a batch or an epoch after its last hook, and a stop must follow those values.

        So the two methods that log them are extended. Without them, the next hook ends the batch or the epoch.
        """
        names = (f"_logger_connector.{name}" for name in (*_PATCHED, "should_update_logs"))
        if LIGHTNING.has(self._trainer, *names, lost="a stop comes at least one step late"):
            self._connector = self._trainer._logger_connector  # noqa: SLF001
            self._connector.update_train_step_metrics = self._after_batch
            self._connector.update_train_epoch_metrics = self._after_epoch

    def _catch_up(self) -> None:
        if not self._connector:
            self._end_batch()
            self._end_epoch()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch(has_batch=False)

    @LIGHTNING.guarded
    def _start_epoch(self, *, has_batch: bool) -> None:
        self._catch_up()
        if not self._is_training:
            return
        self._awaits_step = True
        if self._epoch is None:
            epoch = self._trainer.current_epoch
            # After a resume, Lightning 2.2 may start an epoch again of which no batch is left.
            if has_batch or epoch + self._epoch_offset != self._run.epoch:
                self._epoch = epoch
                self._run.epoch_start(epoch + self._epoch_offset)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # Lightning does not start an epoch that it resumes in the middle.
        if self._epoch is None or not self._connector:
            self._start_epoch(has_batch=True)
        self._in_batch = self._awaits_step = self._is_training

    def _after_batch(self) -> None:
        type(self._connector).update_train_step_metrics(self._connector)
        self._end_batch()

    @LIGHTNING.guarded
    def _end_batch(self) -> None:
        if not self._in_batch:  # The Tuner runs batches with the Trainer's callbacks taken out.
            return
        self._count_step()
        self._in_batch = self._awaits_step = False
        if self._trainer.world_size == 1 or (self._connector and self._connector.should_update_logs):
            self._pass_on_stop()

    @LIGHTNING.guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._catch_up()
        if self._late.trainer is trainer:
            self._late.open()

    on_test_start = on_validation_start

    @LIGHTNING.guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._is_training:
            self._pass_on_stop()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._catch_up()
        self._in_batch = self._awaits_step = False
        self._epoch_is_ending = self._is_training

    def _after_epoch(self) -> None:
        type(self._connector).update_train_epoch_metrics(self._connector)
        self._end_epoch()

    @LIGHTNING.guarded
    def _end_epoch(self) -> None:
        if not self._epoch_is_ending:
            return
        self._epoch_is_ending, self._epoch = False, None
        with LIGHTNING.guard(self._tracking, lost="epochs are not logged"):
            self._run.epoch_end()
        self._pass_on_stop()

    @LIGHTNING.guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._catch_up()
        if self._is_training:
            # Replace the summary's scores from a `validate()` before training, or they would look final.
            stale, metrics = self._late.validated, trainer.callback_metrics
            self._run.log_summary({name: metrics[name] for name in stale if name in metrics})

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._error = as_ending(exception)

    def _pass_on_stop(self) -> None:
        trainer = self._trainer
        wants_to = self._run.stop_requested
        if trainer.world_size > 1:
            with unguarded:  # A collective fails when a rank has died, which the Trainer must learn.
                if not trainer.strategy.reduce_boolean_decision(wants_to, all=False):
                    return
            self._tracking.agreed_stop()  # This passes the reason for the stop to rank 0.
        elif not wants_to:
            return
        trainer.should_stop = True

    # Checkpoints

    @LIGHTNING.guarded
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_fit and not self._is_training:
            self._late.saved = checkpoint.get(_KEY)

    @LIGHTNING.guarded
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        late = self._late
        if self._is_training:
            self._count_step()  # A checkpoint at a batch's end is saved before that batch is logged.
            is_done = self._epoch_is_ending or (trainer.is_last_batch and not self._awaits_step)
            checkpoint[_KEY] = self._run.state_dict(epoch_done=is_done)
        elif late.saved:
            checkpoint[_KEY] = late.saved
        elif late.tracking.run and self.logger in trainer.loggers:
            checkpoint[_KEY] = late.tracking.run.state_dict()

    def after_save(self, callback: Any) -> None:
        if self._checkpoints and self._is_training:
            self._count_step()  # With `save_weights_only`, Lightning has not called `on_save_checkpoint`.
            self._checkpoints.add(self._run, callback)
