"""Optuna: a run for the study, and a child run for each trial."""

from __future__ import annotations

import copy
import json
import numbers
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trackhub import Run, SetupError, start
from trackhub._base.blame import unguarded
from trackhub._base.messages import describe, warn
from trackhub._journal.status import status_after
from trackhub._run.controls import controls
from trackhub._run.opening.resume import read_state
from trackhub._values.params import plain
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import (
    RunOrProject,
    State,
    Tracking,
    goes_on_from,
    takes_start_arguments,
)

with needs(__name__, "optuna"):
    import optuna
    from optuna.trial import FrozenTrial, TrialState

__all__ = ["TrackhubTracker", "run_of"]

OPTUNA = Framework("optuna", optuna, oldest="4.0", below="6")
_STATE_KEY = "trackhub"
_ENDED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)


class TrackhubTracker(PicklesPlainly):
    """Logs an Optuna study. Call its `optimize(study, ...)` in place of `study.optimize(...)`.

    It is not an Optuna callback, since callbacks are not told of a trial's start, an error, or the study's end.

    Args:
        run: A `Run`, which is left open, or the name of a project.
        trial_plugins: Callbacks for the trials' runs, each of which gets a copy. `plugins=` is for the study's run.
        **start_arguments: Passed on to `trackhub.start()`.
    """

    @takes_start_arguments
    def __init__(
        self, run: RunOrProject = None, *, trial_plugins: Sequence[object] = (), **start_arguments: Any
    ) -> None:
        OPTUNA.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._trial_plugins = trial_plugins

    @property
    def run(self) -> Run | None:
        """The study's run, or None before it is opened."""
        return self._tracking.run

    def optimize(
        self,
        study: optuna.Study,
        func: Callable[[optuna.Trial], Any],
        n_trials: int | None = None,
        *,
        callbacks: Iterable[Callable[[optuna.Study, FrozenTrial], None]] | None = None,
        **options: Any,
    ) -> None:
        """Run `study.optimize()` with these arguments, and log it."""
        try:
            log = self._open_log(study)
            if log:
                log.optimize(func, n_trials, callbacks or (), options)
            else:
                study.optimize(func, n_trials, callbacks=callbacks, **options)
        except BaseException as error:
            self._tracking.close(error)
            raise
        self._tracking.close()

    @OPTUNA.guarded
    def _open_log(self, study: optuna.Study) -> _StudyLog | None:
        saved = _saved_state(study)
        run = self._begin(study, saved)
        return _StudyLog(study, run, self._tracking, self._trial_plugins, saved)

    def _begin(self, study: optuna.Study, saved: State | None) -> Run:
        tracking = self._tracking
        ended = study.get_trials(deepcopy=False, states=_ENDED)
        step = max((trial.number + 1 for trial in ended), default=0)
        is_named = not study.study_name.startswith("no-name-")
        names = {"name": study.study_name, "group": study.study_name} if is_named else {}
        if saved and not tracking.run and tracking.arguments.get("id") in (None, saved["run"]["id"]):
            try:
                return tracking.begin(step=step, resume=saved, **names)
            except SetupError:
                # Another process of the study has that run open, so start a new one. Other errors recur below.
                pass
        return tracking.begin(step=step, **names)

    @classmethod
    def _trial_log_from_pickle(cls, saved: Mapping[str, Any]) -> _TrialLog:
        """A pickled trial names this method, so that it names no private class."""
        log = _TrialLog.__new__(_TrialLog)
        vars(log).update(saved)
        return log


def run_of(trial: optuna.trial.BaseTrial) -> Run:
    """Return the trial's live run, to log to or to pass to another adapter. Do not finish it yourself.

    A trial from outside `TrackhubTracker.optimize()`, as in `objective(study.best_trial)`, gets a warning and
    a run that stores nothing.
    """
    log: _TrialLog | None = getattr(trial, "_trackhub", None)
    if log is None:
        warn(f"Trial {trial.number} is not run by TrackhubTracker.optimize(), so what it logs is left out.")
        return start(disabled=True, trackers=[])
    log.log_new_params()
    return log.run


class _TrialLog:
    def __init__(self, trial: optuna.Trial, run: Run) -> None:
        self.trial = trial
        self.run = run
        self._params: set[str] = set()
        self._steps: set[int] = set()
        lost = "reports are logged only when their trial ends, and run_of() gives a run that stores nothing"
        if OPTUNA.has(trial, "__dict__", lost=lost):
            # Optuna has no hook for a report, so wrap `report()`. Otherwise a trial's curve would wait for its end.
            vars(trial).update(_trackhub=self, report=self.report)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackhubTracker._trial_log_from_pickle, (vars(self).copy(),)  # noqa: SLF001

    def report(self, value: float, step: int) -> None:
        type(self.trial).report(self.trial, value, step)
        self.log_new_reports({int(step): value})

    @property
    def _tracking(self) -> Tracking:
        return Tracking(self.run, {})

    @OPTUNA.guarded
    def log_new_reports(self, reports: Mapping[int, float]) -> None:
        for step, value in reports.items():
            if step not in self._steps:  # Keep the first report of each step, as Optuna does.
                self._steps.add(step)
                self.log_new_params()
                self.run.log({"intermediate_value": float(value)}, step=step + 1)

    @OPTUNA.guarded
    def log_new_params(self) -> None:
        new = {name: value for name, value in self.trial.params.items() if name not in self._params}
        self._params.update(new)
        self.run.log_params(new)

    def end(self, state: TrialState, values: dict[str, float], error: BaseException | None) -> None:
        self.log_new_params()
        outcome = {"state": state.name.lower()} | ({"error": describe(error)} if error else {})
        self.run.log_summary({**values, **outcome})
        with OPTUNA.guard(self._tracking, lost="a trial's user attributes are not logged"):
            attributes = self.trial.user_attrs.items()
            simple = {name: value for name, value in attributes if isinstance(value, (str, numbers.Real))}
            self.run.log_summary({"user_attrs": simple})
        self.run.finish(
            status_after(error) if error else "failed" if state == TrialState.FAIL else "finished"
        )


class _StudyLog:
    """One call of `optimize()`. With `n_jobs`, its methods are called from several threads."""

    def __init__(
        self,
        study: optuna.Study,
        run: Run,
        tracking: Tracking,
        plugins: Sequence[object],
        saved: State | None,
    ) -> None:
        self._study, self._run, self._tracking, self._plugins = study, run, tracking, plugins
        self._offset = tracking.step_offset
        self._keeps_state = controls(run).records and (not saved or goes_on_from(run, saved))
        count = len(study.directions)
        self._names = study.metric_names or (
            ["value"] if count == 1 else [f"value_{i}" for i in range(count)]
        )
        self._lock = threading.Lock()
        self._open: dict[int, _TrialLog | None] = {}
        """The running trials, by number. The value is None if the trial's run could not be opened."""
        self._best: int | None = None
        run.extras["study"] = study
        self._log_params()
        run.train_start()
        self._save_state()

    def optimize(
        self,
        objective: Callable[[optuna.Trial], Any],
        n_trials: int | None,
        callbacks: Iterable[Any],
        options: Mapping[str, Any],
    ) -> None:
        try:
            if not self._run.stop_requested:
                self._study.optimize(
                    lambda trial: self._evaluate(objective, trial),
                    n_trials,
                    callbacks=[self._after_trial, *callbacks, self._stop_if_requested],
                    **options,
                )
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    @OPTUNA.guarded
    def _log_params(self) -> None:
        study = self._study
        self._run.log_params(
            {
                "study": study.study_name,
                "direction": dict(zip(self._names, (d.name.lower() for d in study.directions), strict=True)),
                "sampler": type(study.sampler).__name__,
                "pruner": type(study.pruner).__name__,
            }
        )

    @OPTUNA.guarded
    def _begin_trial(self, trial: optuna.Trial) -> None:
        self._open[trial.number] = None
        # If the run holds an earlier study, prefix the study's name to keep the two sets of trials apart.
        name = f"{self._study.study_name}-" * bool(self._offset) + f"trial-{trial.number}"
        with unguarded:
            plugins = copy.deepcopy(self._plugins)
        run = self._run.child(name, plugins=plugins)
        Tracking(run, {}).begin()
        run.extras["trial"] = trial
        self._open[trial.number] = _TrialLog(trial, run)

    def _evaluate(self, objective: Callable[[optuna.Trial], Any], trial: optuna.Trial) -> Any:
        self._begin_trial(trial)
        try:
            return objective(trial)
        except optuna.TrialPruned:
            raise
        except BaseException as error:
            # Callbacks are not called for an error that ends the study.
            self._end_trial(trial.number, TrialState.FAIL, {}, error)
            raise

    @OPTUNA.guarded
    def _after_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if log := self._open.get(trial.number):
            # Some reports bypass the trial's own `report()`, such as those from another process.
            log.log_new_reports(trial.intermediate_values)
        # A pruned trial's value is its last report, which is not comparable with a final value.
        is_complete = trial.state == TrialState.COMPLETE
        values = dict(zip(self._names, trial.values, strict=True)) if is_complete else {}
        self._end_trial(trial.number, trial.state, values, None)

    def _stop_if_requested(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if self._run.stop_requested:
            study.stop()

    @OPTUNA.guarded
    def _end(self, error: BaseException | None) -> None:
        for number in list(self._open):
            self._end_trial(number, TrialState.FAIL, {}, error)
        if len(self._names) == 1:
            self._summarise_best()
        elif front := self._study.best_trials:
            self._run.log_summary({"best_trials": ", ".join(str(trial.number) for trial in front)})

    @OPTUNA.guarded
    def _end_trial(
        self, number: int, state: TrialState, values: dict[str, float], error: BaseException | None
    ) -> None:
        if number not in self._open:
            return
        if trial := self._open.pop(number):
            trial.end(state, values, error)
        run, step = self._run, number + 1 + self._offset
        with self._lock:
            best = self._summarise_best() if len(self._names) == 1 else None
            if step <= run.global_step:  # Another thread's later trial has ended first.
                run.log(values, step=step)
            else:
                run.step(
                    values | ({} if best is None else {f"best_so_far/{self._names[0]}": best}), step=step
                )
            self._save_state()

    @OPTUNA.guarded
    def _summarise_best(self) -> float | None:
        try:
            best = self._study.best_trial
        except ValueError:  # No trial is complete and feasible yet.
            return None
        if best.number != self._best:
            self._best = best.number
            self._run.log_summary(
                {
                    f"best/{self._names[0]}": best.value,
                    "best_trial": best.number,
                    # Log the params as one string, since keys that only an earlier best had cannot be removed.
                    "best_params": json.dumps(plain(best.params), ensure_ascii=False),
                }
            )
        return float(best.value)

    def _save_state(self) -> None:
        if not self._keeps_state:
            return
        try:
            self._study.set_user_attr(_STATE_KEY, self._run.state_dict())
        except Exception as error:
            self._run.warn(
                f"Cannot save the run's state in the study ({describe(error)}), so a reload may start a new run."
            )


def _saved_state(study: optuna.Study) -> State | None:
    state: State | None = study.user_attrs.get(_STATE_KEY)
    try:
        if state is not None:
            read_state(state)
    except SetupError as error:
        warn(f"The study's {_STATE_KEY!r} attribute cannot be read, so it gets a new run. {error}")
        return None
    return state
