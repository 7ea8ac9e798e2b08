"""Logging from LightGBM's `train`, `cv` and scikit-learn classes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trackhub._base.blame import for_trainer, unguarded
from trackhub._run.controls import controls
from trackhub._run.run import Run
from trackhub.integrations._shared import boosting
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments

with needs(__name__, "lightgbm"):
    import lightgbm
    from lightgbm import Booster
    from lightgbm.callback import EarlyStopException

__all__ = ["TrackhubCallback"]

LIGHTGBM = Framework("lightgbm", lightgbm, oldest="4.6", below="5")


class TrackhubCallback(PicklesPlainly):
    """A LightGBM callback. Pass it in `callbacks=[...]`. Each boosting round is a step.

    Args:
        run: A `Run`, which is left open, or the project of a run that the callback starts and ends.
        checkpoints: Log the trained model.
        start_arguments: Passed on to `trackhub.start()`.
    """

    @takes_start_arguments
    def __init__(self, run: RunOrProject = None, *, checkpoints: bool = True, **start_arguments: Any) -> None:
        self.order = -math.inf
        """LightGBM calls the callback with the lowest `order` first."""
        LIGHTGBM.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._checkpoints = checkpoints
        self._later_callbacks: list[Callable[[Any], object]] = []

    @property
    def run(self) -> Run | None:
        """The run, or None before the first round has ended."""
        return self._tracking.run

    @LIGHTGBM.guarded
    def __call__(self, env: Any) -> None:
        run = self.run
        if not run or env.iteration == env.begin_iteration:
            run = self._begin(env)
        results = env.evaluation_result_list or []
        try:
            with LIGHTGBM.guard(self._tracking, lost="some scores are not logged"):
                run.step(_scores(results), step=self._step(env.iteration))
            with unguarded:
                for callback in self._later_callbacks:
                    callback(env)
        except EarlyStopException as stop:
            with LIGHTGBM.guard(self._tracking, lost="the best round is not in the summary"):
                best = stop.best_iteration
                boosting.log_best(run, best + 1, self._step(best), _scores(stop.best_score))
            self._end(run, env.model, stop.best_iteration + 1)
            raise
        except BaseException as error:
            self._later_callbacks = []
            self._tracking.close(error)
            raise
        if env.iteration + 1 == env.end_iteration:
            self._end(run, env.model, env.iteration + 1)
        elif run.stop_requested:
            self._end(run, env.model, env.iteration + 1)
            raise for_trainer(EarlyStopException(env.iteration, results))

    def _begin(self, env: Any) -> Run:
        run = self._tracking.begin(step=env.iteration, counts_steps=True)
        self._later_callbacks = []
        run.extras["model"] = env.model
        with LIGHTGBM.guard(self._tracking, lost="the params are not logged"):
            run.log_params(env.params)
            if not isinstance(env.model, Booster):
                run.log_params({"nfold": len(env.model.boosters)})
        run.pretrain_routine_end()
        run.train_start()
        self._later_callbacks = _take_callbacks_after(self, run, env.model)
        return run

    def _step(self, iteration: int) -> int:
        return self._tracking.step_offset + iteration + 1

    @LIGHTGBM.guarded
    def _end(self, run: Run, model: Any, rounds: int) -> None:
        self._later_callbacks = []
        if isinstance(model, Booster) and controls(run).records:
            with LIGHTGBM.guard(self._tracking, lost="the feature importance is not logged"):
                gains, splits = (
                    dict(zip(model.feature_name(), model.feature_importance(kind, rounds), strict=True))
                    for kind in ("gain", "split")
                )
                boosting.log_importance(run, gains, splits)
            if self._checkpoints:
                with LIGHTGBM.guard(self._tracking, lost="the model is not logged"):
                    boosting.log_model(
                        run, "model.txt", lambda path: model.save_model(path, num_iteration=rounds)
                    )
        self._tracking.close()


def _scores(results: Iterable[Sequence[Any]]) -> dict[str, float]:
    return boosting.scores_of(
        (each[0], each[1], each[2], each[4] if len(each) > 4 else None) for each in results
    )


def _take_callbacks_after(callback: object, run: Run, model: Any) -> list[Callable[[Any], object]]:
    """Remove the callbacks after `callback` from the running training's list, so that `callback` can call them.

    LightGBM has no hook for the end of training. Its early stopping raises an exception, which only its caller sees.
    """
    lost = "it cannot see an early stop, and such a run will count as failed"
    found = LIGHTGBM.caller(
        "train" if isinstance(model, Booster) else "cv", "callbacks_after_iter", lost=lost
    )
    if not found:
        return []
    callbacks: list[Any] = found["callbacks_after_iter"]
    if callback not in callbacks:
        run.warn(
            f"TrackhubCallback is not itself among LightGBM's callbacks, so {lost}. "
            "Pass it in callbacks=[...] without a wrapper."
        )
        return []
    first = callbacks.index(callback) + 1
    later = callbacks[first:]
    del callbacks[first:]
    return later
