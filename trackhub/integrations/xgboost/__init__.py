"""Logging from XGBoost's `train`, `cv` and scikit-learn classes."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from trackhub._base.messages import describe, warn
from trackhub._run.controls import controls
from trackhub._run.opening.resume import read_state
from trackhub._run.run import Run
from trackhub.integrations._shared import boosting
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import (
    RunOrProject,
    State,
    Tracking,
    moved,
    takes_start_arguments,
    with_params,
)
from trackhub.integrations.xgboost._params import params_of

with needs(__name__, "xgboost"):
    import xgboost
    from xgboost import Booster, collective
    from xgboost.callback import EarlyStopping, TrainingCallback

__all__ = ["TrackhubCallback"]

XGBOOST = Framework("xgboost", xgboost, oldest="3.0", below="4")
_ATTRIBUTE = "trackhub"


class TrackhubCallback(PicklesPlainly, TrainingCallback):
    """An XGBoost callback. Pass it in `callbacks=[...]`. Each boosting round is a step.

    Args:
        run: A `Run`, which is left open, or the project of a run that the callback starts and ends.
        checkpoints: Log the trained model.
        start_arguments: Passed on to `trackhub.start()`.
    """

    @takes_start_arguments
    def __init__(self, run: RunOrProject = None, *, checkpoints: bool = True, **start_arguments: Any) -> None:
        super().__init__()
        XGBOOST.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._checkpoints = checkpoints
        self._parent: Run | None = None
        """In a clone, this is the user's run, of which each fit is a child."""
        self._training: _Training | None = None
        self._has_trained = False

    @property
    def run(self) -> Run | None:
        """The run, or None before training begins."""
        return self._tracking.run

    def before_training(self, model: Any) -> Any:
        if self._parent:
            if self._training:
                self._training.run.finish("failed")
            # The name is random, since clones in different processes share no counter.
            self._tracking = Tracking(self._parent.child(f"fit-{os.urandom(4).hex()}"), {})
        self._has_trained = True
        self._training = None
        with XGBOOST.guard(self._tracking, lost="this training is not logged"):
            self._training = _Training(self._tracking, model)
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        # Stop before a round, not after it, which would hide that round from later callbacks and break `cv`.
        return bool(self._training and self._training.before_round(evals_log))

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if self._training:
            self._training.log_round(epoch)
        return False

    def after_training(self, model: Any) -> Any:
        training, self._training = self._training, None
        if training:
            training.end(model, self._checkpoints, self)
            if self._parent:
                training.run.finish()
            self._tracking.close()
        return model

    def __sklearn_clone__(self) -> TrackhubCallback:
        """Give each fit of a search or a cross-validation its own run: a child of the user's run, if there is one."""
        clone = object.__new__(type(self))
        arguments = {
            key: value for key, value in self._tracking.arguments.items() if key not in ("id", "resume")
        }
        clone.__dict__.update(
            vars(self), _tracking=Tracking(None, arguments), _training=None, _has_trained=False
        )
        if not (self._parent or self._tracking.owns_run):
            clone._parent = self.run
        return clone

    def __getstate__(self) -> dict[str, Any]:
        # A fitted estimator is pickled with its callbacks, and must carry no run, plugin or tracker's password.
        return TrackhubCallback(disabled=True).__getstate__() if self._has_trained else super().__getstate__()


class _Training:
    """One call of `train()` or `cv()`."""

    def __init__(self, tracking: Tracking, model: Any) -> None:
        self._tracking, self._model = tracking, model
        self._is_cv = not isinstance(model, Booster)
        self._rounds_before = model.num_boosted_rounds()
        self._best_before = model.attr("best_iteration")
        self._history: Mapping[str, Mapping[str, list[Any]]] = {}
        self._rounds_begun = self._rounds_logged = 0
        self._was_stopped = False
        self._is_distributed = collective.is_distributed()
        rank = {"rank": collective.get_rank()} if self._is_distributed else {}
        state = with_params(self._saved_state(), lambda: params_of(model))
        self.run = tracking.begin(step=self._rounds_before, resume=state, counts_steps=True, **rank)
        self._controls = controls(self.run)
        self._records = self._controls.records
        self.run.extras["model"] = model
        with XGBOOST.guard(tracking, lost="some params are not logged"):
            self._log_params()
        self.run.pretrain_routine_end()
        self.run.train_start()
        self._keep_state()

    def before_round(self, history: Any) -> bool:
        """Return whether to stop."""
        self._history = history
        wishes = [self.run.stop_requested]
        if self._is_distributed:
            import numpy

            wishes = collective.allreduce(numpy.array(wishes, dtype="int32"), collective.Op.MAX)
        self._was_stopped = bool(wishes[0])
        if self._was_stopped:
            self.run.request_stop("requested by another worker")
        else:
            self._rounds_begun += 1
        return self._was_stopped

    @XGBOOST.guarded
    def log_round(self, index: int) -> None:
        self._rounds_logged = index + 1
        self.run.step(self._scores(index), step=self._step(index))
        self._keep_state()

    @XGBOOST.guarded
    def end(self, model: Any, logs_model: bool, callback: TrackhubCallback) -> None:
        # If an earlier callback stops the training, XGBoost does not tell this one of the last round.
        rounds = min(self._rounds_begun, self._model.num_boosted_rounds() - self._rounds_before)
        if rounds > self._rounds_logged:
            self.log_round(self._rounds_logged)
        if (best := model.attr("best_iteration")) != self._best_before and best is not None:
            index = int(best) - self._rounds_before
            if 0 <= index < self._rounds_logged:
                with XGBOOST.guard(self._tracking, lost="the best round is not in the summary"):
                    boosting.log_best(self.run, int(best), self._step(index), self._scores(index))
        if self._is_cv:
            return
        # Remove the state from a finished model. Training on from it is a new experiment, and gets a new run.
        if not self._was_stopped:
            for booster in (model, self._model):
                booster.set_attr(**{_ATTRIBUTE: None})
        if self._records:
            model = _as_returned(model, callback)
            with XGBOOST.guard(self._tracking, lost="the feature importance is not logged"):
                if json.loads(model.save_config())["learner"]["gradient_booster"]["name"] != "gblinear":
                    gains, splits = (
                        model.get_score(importance_type=kind) for kind in ("total_gain", "weight")
                    )
                    boosting.log_importance(self.run, gains, splits)
            if logs_model:
                with XGBOOST.guard(self._tracking, lost="the model is not logged"):
                    boosting.log_model(self.run, "model.ubj", model.save_model)

    def _log_params(self) -> None:
        # XGBoost passes these arguments to no callback, so read them from its frame.
        names = ("num_boost_round", "early_stopping_rounds")
        lost = "these two params are not logged"
        arguments = XGBOOST.caller("cv" if self._is_cv else "train", *names, lost=lost) or {}
        self.run.log_params({name: value for name, value in arguments.items() if value is not None})
        if not self._is_cv:
            self.run.log_params(params_of(self._model))
        elif XGBOOST.has(self._model, "cvfolds", lost="the booster's params are not logged"):
            folds = self._model.cvfolds
            self.run.log_params({"nfold": len(folds)} | params_of(folds[0].bst))

    def _step(self, index: int) -> int:
        return int(self._tracking.step_offset + self._rounds_before + index + 1)

    def _scores(self, index: int) -> dict[str, float]:
        return boosting.scores_of(
            (dataset, metric, values[index][0], values[index][1])
            if self._is_cv
            else (dataset, metric, values[index], None)
            for dataset, metrics in self._history.items()
            for metric, values in metrics.items()
        )

    @XGBOOST.guarded
    def _keep_state(self) -> None:
        """Put the run's state in the booster, so that whatever saves the model during training saves it too."""
        if not self._is_cv:
            state = _in_ascii(self._controls.state_json()) if self._records else None
            self._model.set_attr(**{_ATTRIBUTE: state})

    def _saved_state(self) -> State | None:
        if not (text := self._model.attr(_ATTRIBUTE)):
            return None
        try:
            state: State = json.loads(text)
            is_behind = read_state(state).clock.step < self._rounds_before
        except Exception as error:
            warn(
                f"Cannot read the run in the model ({describe(error)}), so the training goes on in a new run."
            )
            return None
        # If the callback that saved the model came before this one, the state in it is one round behind.
        return moved(state, step=self._rounds_before, epoch=0) if is_behind else state


def _in_ascii(state: bytes) -> str:
    return state.decode() if state.isascii() else json.dumps(json.loads(state))


def _as_returned(model: Any, callback: TrackhubCallback) -> Any:
    """Return the model that the user will get, which a later `EarlyStopping(save_best=True)` cuts back."""
    if model.attr("best_iteration") is None:
        return model
    found = XGBOOST.caller(
        "train", "dtrain", "callbacks", lost="the logged model may have rounds after the best"
    )
    callbacks = list(found["callbacks"]) if found else []
    for later in callbacks[callbacks.index(callback) + 1 :] if callback in callbacks else ():
        # Skip subclasses: XGBoost will call `after_training` again, and theirs may have side effects.
        if type(later) is EarlyStopping:
            model = later.after_training(model)
    return model
