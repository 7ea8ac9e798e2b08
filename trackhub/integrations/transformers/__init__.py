"""Logging from the `Trainer` of Hugging Face Transformers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from trackhub._base.blame import unguarded
from trackhub._run import ranks
from trackhub._run.run import Run
from trackhub._setup.settings import MadeUpName
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments, with_params

with needs(__name__, "transformers"):
    import transformers
    from transformers import TrainerCallback
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    from trackhub.integrations.transformers import _reports as reports
    from trackhub.integrations.transformers._models import Models
    from trackhub.integrations.transformers._state import LiveState
    from trackhub.integrations.transformers._trl import Completions, Tokens

__all__ = ["TrackhubCallback"]

TRANSFORMERS = Framework("transformers", transformers, oldest="4.46", below="6")
# Agreeing on a stop makes every rank wait for its GPU and for all others, so it is not done at each step.
_STEPS_PER_AGREEMENT = 10


class TrackhubCallback(PicklesPlainly, TrainerCallback):
    """A callback for `Trainer(callbacks=[...])`, on every rank. `report_to="trackhub"` adds one without arguments.

    Args:
        run: A `Run`, which is left open, or the project of a run that the callback starts and ends.
        checkpoints: Log the model in the best checkpoint, or else in the last.
        start_arguments: Passed on to `trackhub.start()`.
    """

    _not_pickled = ("_training", "_trial")

    _is_evaluating = False
    """Whether an evaluation outside training is under way, which keeps the run open."""

    @takes_start_arguments
    def __init__(self, run: RunOrProject = None, *, checkpoints: bool = True, **start_arguments: Any) -> None:
        TRANSFORMERS.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._checkpoints = checkpoints
        self._training: _Training | None = None
        self._trial: Run | None = None
        """The run of the latest `hyperparameter_search()` trial. It stays open for an evaluation after training."""
        self._trials = 0
        self._scores: dict[str, Any] = {}
        """What evaluations outside training have put in the summary."""

    @property
    def run(self) -> Run | None:
        """The run, or None before the Trainer has trained or evaluated."""
        return self._tracking.run

    @TRANSFORMERS.guarded
    def on_init_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        lost = 'report_to="trackhub" beside a TrackhubCallback gives two runs'
        if "trackhub" in (args.report_to or ()) and (
            found := TRANSFORMERS.caller("call_event", "self", "event", lost=lost)
        ):
            # If the user passed a TrackhubCallback too, remove the one from `report_to`, which is called first.
            handler = found["self"]
            if sum(isinstance(each, TrackhubCallback) for each in handler.callbacks) > 1:
                handler.callbacks = [each for each in handler.callbacks if each is not self]

    @TRANSFORMERS.guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        tracking, checkpoints = self._tracking, self._checkpoints
        if self._trial:
            self._trial.finish("failed" if self._training else "finished")
        self._training = self._trial = None
        self._is_evaluating = False
        if state.is_hyper_param_search:
            search = tracking.open(**_defaults(args))
            name = state.trial_name or f"trial-{self._trials}"
            self._trials += 1
            self._trial = search.child(name, config={"trial": state.trial_params})
            tracking, checkpoints = Tracking(self._trial, {}), False
        self._training = _Training(tracking, args, state, objects.get("model"), checkpoints)
        if not (self._training.run.global_step or args.eval_on_start or self._trial):
            # The scores of an evaluation before training are the first points of the curves.
            self._training.run.log(self._scores)

    @TRANSFORMERS.guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._training:
            self._training.begin_epoch()

    @TRANSFORMERS.guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._training:
            self._training.collect_completions()

    @TRANSFORMERS.guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._training:
            self._training.step(control)

    @TRANSFORMERS.guarded
    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._training:
            self._training.leave_epoch(control)

    @TRANSFORMERS.guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **objects: Any) -> None:
        if self._training:
            self._training.log(logs or {}, control)
        else:
            self._summarise(args, objects.get("model"), logs or {})

    @TRANSFORMERS.guarded
    def on_prediction_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not (self._training or self._trial):
            # `compute_metrics` and other callbacks may log to the run during the evaluation.
            self._is_evaluating = True
            self._open(args, objects.get("model"))

    @TRANSFORMERS.guarded
    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._training:
            self._training.evaluated(objects.get("metrics") or {}, control)
        elif self._is_evaluating:
            self._is_evaluating = False
            self._tracking.close()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **objects: Any) -> None:
        # Unlike `evaluate()`, `predict()` does not log its metrics.
        self._is_evaluating = False
        self.on_log(args, state, control, metrics, **objects)

    @TRANSFORMERS.guarded
    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._training:
            self._training.collect_completions()
            self._training.models.saved()

    @TRANSFORMERS.guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        training, self._training = self._training, None
        if not training:
            return
        # The summary may hold scores from before this training. Its latest scores replace them.
        training.end({name: value for name, value in training.latest.items() if name in self._scores})
        if not self._trial:
            self._tracking.close()

    def _summarise(self, args: Any, model: Any, logs: Mapping[str, Any]) -> None:
        values = reports.values_of(logs)
        if self._trial:
            self._trial.log_summary(values)
            return
        run = self._open(args, model)
        self._scores |= {name: value for name, value in values.items() if isinstance(value, float)}
        run.log_summary(values)
        if not self._is_evaluating:
            self._tracking.close()

    def _open(self, args: Any, model: Any) -> Run:
        is_first = self.run is None
        run = self._tracking.open(**_defaults(args))
        if is_first:
            _log_params(self._tracking, run, args, model)
        return run


INTEGRATION_TO_CALLBACK["trackhub"] = TrackhubCallback


class _Training:
    """One call of `Trainer.train()`.

    Each piece of logging has its own guard, so that an error on one rank never makes it skip a collective.
    """

    def __init__(self, tracking: Tracking, args: Any, state: Any, model: Any, checkpoints: bool) -> None:
        lost = "a resumed training starts a new run"
        has_room = TRANSFORMERS.has(state, "stateful_callbacks", lost=lost)
        saved_with_checkpoints: dict[str, Any] = state.stateful_callbacks if has_room else {}
        self.run = tracking.begin(
            step=state.global_step,
            epoch=int(state.epoch or 0),
            resume=with_params(saved_with_checkpoints.get("trackhub"), lambda: reports.settings_of(args)),
            counts_steps=True,
            **_defaults(args),
        )
        self.latest: dict[str, Any] = {}
        self.models = Models(self.run, args, state, tracking.step_offset, checkpoints)
        self._tracking, self._args, self._state = tracking, args, state
        self._trainer = _calling_trainer()
        self._first_step = self._counted_step = self._epoch_began_at = state.global_step
        self._saved = LiveState()
        self._tokens = Tokens(self.run, self._trainer if state.global_step else None)
        self._completions = Completions(self.run, args)
        self._evaluations_due = 0
        self._epoch_is_ending = self._is_over = False
        self.run.extras.update(model=model, trainer=self._trainer)
        _log_params(tracking, self.run, args, model)
        self.run.pretrain_routine_end()
        self.run.train_start()
        if args.should_save:
            self._saved.source = self._state_now
            self._saved.refresh()
            saved_with_checkpoints["trackhub"] = self._saved

    @cached_property
    def _is_alone(self) -> bool:
        # Cached, since each read of `world_size` probes the distributed backends, which would slow every step.
        return bool(self._args.world_size == 1)

    def begin_epoch(self) -> None:
        self._epoch_began_at = self._state.global_step
        self.run.epoch_start()

    def step(self, control: Any) -> None:
        if self._state.global_step != self._counted_step:
            self._count_step()
        self._update_trainer(control, all_ranks=self._state.global_step % _STEPS_PER_AGREEMENT == 0)

    def log(self, logs: Mapping[str, Any], control: Any) -> None:
        # A callback that comes before this one may evaluate or log at the end of a step.
        if self._state.global_step != self._counted_step:
            self._count_step()
        self.collect_completions()
        is_evaluation = any(str(key).startswith("eval_") for key in logs)
        self._completions.expect(self._state.global_step, is_evaluation=is_evaluation)
        values = reports.values_of(logs)
        if reports.are_final_figures(logs):
            self._is_over = True
            values["train/total_flos"] = values.pop("total_flos")
            # This is the mean over all steps. As `train/loss`, it would be taken for the final loss.
            values["train/mean_loss"] = values.pop("train/loss")
            self.run.log_summary(values)
        elif self._is_over:
            # The Trainer may have loaded its best model, whose scores do not belong to the last step.
            self.latest |= values
            self.run.log_summary(values)
        elif self._state.global_step == self._first_step and self.run.global_step:
            # `eval_on_start` would repeat the evaluation that the run already has at this step.
            self.run.log_summary({"start": values})
        else:
            self.latest |= values
            self._tokens.count(values)
            self.run.log(values)
            # Some scripts log on one rank only, so the other ranks may not be here to agree on a stop.
            self._update_trainer(control, all_ranks=False)

    def leave_epoch(self, control: Any) -> None:
        """Note that the epoch is ending. The Trainer calls this before the epoch's own log and evaluation."""
        self._epoch_is_ending = True
        datasets = getattr(self._trainer, "eval_dataset", None)
        self._evaluations_due = control.should_evaluate * (len(datasets) if isinstance(datasets, dict) else 1)
        self._update_trainer(control, all_ranks=True)

    def evaluated(self, metrics: Mapping[str, Any], control: Any) -> None:
        # Count only the Trainer's scheduled evaluations. Those with another prefix were started by a callback.
        if self._evaluations_due and any(str(key).startswith("eval_") for key in metrics):
            self._evaluations_due -= 1
        self._update_trainer(control, all_ranks=True)

    @TRANSFORMERS.guarded
    def collect_completions(self) -> None:
        self._completions.collect()

    def end(self, scores: Mapping[str, Any]) -> None:
        self.collect_completions()
        self._saved.refresh()
        self._saved.source = None
        with TRANSFORMERS.guard(self._tracking, lost="the last scores may be missing from the summary"):
            self.run.epoch_end()
            self.run.log_summary(scores)
        with TRANSFORMERS.guard(self._tracking, lost="the model is not logged"):
            self.models.end()

    @TRANSFORMERS.guarded
    def _count_step(self) -> None:
        self._counted_step, self._epoch_is_ending = self._state.global_step, False
        self.run.step(step=self._counted_step + self._tracking.step_offset)

    def _update_trainer(self, control: Any, *, all_ranks: bool) -> None:
        """Bring the epoch, the stop and the saved state up to date, since the Trainer may save or stop next."""
        if self._epoch_is_ending:
            self._end_epoch_if_reported(control)
        # A stop before the first step would leave the Trainer in the middle of one.
        if self._state.global_step > self._first_step:
            self._pass_on_stop(control, all_ranks)
        # Refresh before a regular save, so that it works even if the Trainer does not read through `items()`.
        if control.should_save:
            self._saved.refresh()

    @TRANSFORMERS.guarded
    def _end_epoch_if_reported(self, control: Any) -> None:
        is_reported = not (self._evaluations_due or control.should_log)
        # An epoch that is cut short stays open, since a resumed training continues it.
        if is_reported and not control.should_training_stop:
            self.run.epoch_end()

    def _pass_on_stop(self, control: Any, all_ranks: bool) -> None:
        if self._is_alone:
            if self.run.stop_requested:
                self._stop(control, self._sees_divergence())
        elif all_ranks and ranks.in_process_group() and self._tracking.agreed_stop():
            # Either all ranks save or none does, so they also agree on whether the weights are broken.
            with unguarded:
                has_diverged = ranks.agree_on_stop("diverged" if self._sees_divergence() else None)
            self._stop(control, bool(has_diverged))

    def _stop(self, control: Any, has_diverged: bool) -> None:
        control.should_training_stop = True
        if has_diverged:
            # With `save_total_limit`, broken weights would replace the last good ones.
            control.should_save = False
        elif self._args.save_strategy == "steps" and self.models.last_step != self._state.global_step:
            control.should_save = True  # Save at the stop, as the Trainer does at its own last step.

    def _sees_divergence(self) -> bool:
        # Under fp16, the loss scaler causes infinite gradients on purpose, and skips those steps.
        names = ("train/loss",) if self._args.fp16 else ("train/loss", "train/grad_norm")
        values = (self.latest.get(name) for name in names)
        return any(isinstance(value, float) and not math.isfinite(value) for value in values)

    @TRANSFORMERS.guarded
    def _state_now(self) -> dict[str, Any]:
        state = self._state
        epoch_done = float(state.epoch or 0).is_integer() and state.global_step != self._epoch_began_at
        return self.run.state_dict(epoch_done=epoch_done)


def _log_params(tracking: Tracking, run: Run, args: Any, model: Any) -> None:
    with TRANSFORMERS.guard(tracking, lost="some of the Trainer's params are not logged"):
        reports.log_params(run, args, model)


def _defaults(args: Any) -> dict[str, Any]:
    # Transformers 4 fills in a missing `run_name` with the output folder.
    is_made_up = args.run_name and args.run_name == args.output_dir
    return {"name": MadeUpName(args.run_name) if is_made_up else args.run_name, "rank": args.process_index}


def _calling_trainer() -> Any:
    """Find the Trainer on the call stack, since it passes its callbacks everything but itself."""
    lost = 'extras["trainer"] is None, and an epoch ends after the first of several evaluation sets'
    found = TRANSFORMERS.caller("train", "self", lost=lost)
    return found["self"] if found else None
