"""A callback for Keras 3's `fit` and `evaluate`."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from trackhub import Run
from trackhub._run.controls import controls
from trackhub.callbacks._checks import count
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments, with_params
from trackhub.integrations.keras._base import KERAS, calling_lists, keras
from trackhub.integrations.keras._checkpoints import Savers
from trackhub.integrations.keras._fit import Fit, jax_rank
from trackhub.integrations.keras._steps import Steps

__all__ = ["TrackhubCallback"]


class TrackhubCallback(PicklesPlainly, keras.callbacks.Callback):
    """A Keras callback. It logs the metrics of `fit` as series, and those of `evaluate` in the run's summary.

    Args:
        run: A `Run`, which stays open, or the name of a project.
        every: Log the epoch's running means every this many steps.
        checkpoints: Log what each `ModelCheckpoint` saves.
        start_arguments: Passed on to `trackhub.start()`.
    """

    _not_pickled = ("_fit", "_list")

    _list: Any = None
    """The `CallbackList` of the fit that is running."""
    _first_scores: Mapping[str, Any] = MappingProxyType({})
    """The scores of an `evaluate` since the last fit. If the next fit starts at step 0, they are logged there."""

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        every: int = 50,
        checkpoints: bool = True,
        **start_arguments: Any,
    ) -> None:
        super().__init__()
        KERAS.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._every = count(every, "every")
        self._checkpoints = checkpoints
        self._in_fit = self._was_interrupted = False
        self._fit: Fit | None = None

    @property
    def run(self) -> Run | None:
        """The run, or None before the first epoch or evaluation."""
        return self._tracking.run

    @property
    def async_safe(self) -> bool:
        """Whether Keras may call this callback from other threads, which saves a wait for the device at each step.

        This is False if the run has trackhub callbacks, since they may read the model or request a stop at this step.
        """
        tracking = self._tracking
        if tracking.run and not tracking.owns_run:
            return not controls(tracking.run).has_callbacks
        return not tracking.arguments.get("plugins")

    @KERAS.guarded
    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if not self._is_called_within_fit():
            self._end_abandoned_fit()
        if callbacks := next(calling_lists(self), None):
            # Move this callback to the end, so that it sees the files, values and stop requests of the others.
            callbacks.callbacks = [*(each for each in callbacks.callbacks if each is not self), self]
        else:
            KERAS.lacks(
                "being called by a CallbackList",
                lost="no checkpoint is logged, and a resumed training continues its run only with id=",
            )

    @KERAS.guarded
    def on_train_begin(self, logs: Any = None) -> None:
        self._end_abandoned_fit()
        self._in_fit, self._list = True, next(calling_lists(self), None)

    @KERAS.guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Only the first epoch's number shows whether this is a resume.
        self._fit = self._fit or self._begin(epoch)
        self._fit.begin_epoch(epoch)

    @KERAS.guarded
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.end_batch(batch, logs or {})

    @KERAS.guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit:
            self._fit.end_epoch(logs or {})

    @KERAS.guarded
    def on_train_end(self, logs: Any = None) -> None:
        self._in_fit, self._fit, self._list, self._was_interrupted = False, None, None, False
        self._tracking.close()

    @KERAS.guarded
    def on_test_end(self, logs: Any = None) -> None:
        if self._in_fit and next(calling_lists(self), self._list) is self._list:
            return  # This is the fit's own validation, which is logged with the epoch.
        scores = {f"test/{name}": value for name, value in (logs or {}).items()}
        if self._fit:
            run = self._tracking.open()
            run.log(scores, step=run.global_step)
            return
        self._first_scores = scores
        if not self._in_fit:
            run = self._tracking.open(**jax_rank())
            run.extras.update(model=self.model, trainer=self.model)
            run.log_summary(scores)
            self._tracking.close()

    def _is_called_within_fit(self) -> bool:
        """Whether this call comes from a callback of the running fit, such as one that calls `model.evaluate()`."""
        return self._list is not None and self._list in calling_lists(self)

    def _end_abandoned_fit(self) -> None:
        """Fail the run of a fit that never ended. Keras reports no exceptions, so only the next call shows this."""
        if self._in_fit:
            self._in_fit, self._fit, self._list, self._was_interrupted = False, None, None, True
            self._tracking.close(RuntimeError())

    def _begin(self, epoch: int) -> Fit:
        # Prefer the list's model and params. An `evaluate` in another callback's `on_train_begin` replaces ours.
        told = self._list or self
        model, tracking, params = told.model or self.model, self._tracking, told.params or self.params or {}
        steps = Steps(model, params.get("steps"))
        earlier = tracking.run
        # After a finished fit in this run, `initial_epoch` means a next phase, such as fine-tuning, not a resume.
        goes_on = bool(
            earlier and earlier.global_step and not (controls(earlier).starts_over or self._was_interrupted)
        )
        savers, state = Savers([], logs_files=False), None
        with KERAS.guard(tracking, lost="checkpoints may not be logged, or resumed from"):
            savers = Savers(self._list.callbacks if self._list else [], logs_files=self._checkpoints)
            state = savers.backed_up() or (savers.saved(epoch, steps) if epoch and not goes_on else None)
        step = 0 if state or goes_on else steps.before(epoch)
        state = with_params(state, lambda: {"trainer": _arguments_of(model, params)})
        run = tracking.begin(step=step, epoch=epoch, resume=state, counts_steps=True, **jax_rank())
        steps.start_at(step + tracking.step_offset)
        run.extras.update(model=model, trainer=model)
        with KERAS.guard(tracking, lost="the model's settings are not logged"):
            run.log_params({"trainer": _arguments_of(model, params)})
        run.pretrain_routine_end()
        run.train_start()
        scores, self._first_scores = self._first_scores, {}
        if not run.global_step:
            run.log(scores, step=0)
        return Fit(tracking, model, steps, savers, self._every)


def _arguments_of(model: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    optimizer, loss = model.optimizer, model.loss
    return {
        "backend": keras.backend.backend(),
        "epochs": params.get("epochs"),
        "steps_per_epoch": params.get("steps"),
        "steps_per_execution": model.steps_per_execution,
        "model": model.name,
        "parameters": model.count_params() if model.built else None,
        "loss": keras.tree.map_structure(lambda each: getattr(each, "name", each), loss),
        "optimizer": optimizer and optimizer.get_config() | {"name": type(optimizer).__name__},
    }
