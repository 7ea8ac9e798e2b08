"""Ray Tune's callback, which runs in the driver."""

from __future__ import annotations

import copy
import math
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray.cloudpickle
import ray.tune
from ray.tune.experiment import Trial
from ray.tune.result import AUTO_RESULT_KEYS

from trackhub import Run
from trackhub._base.blame import unguarded
from trackhub._base.messages import describe
from trackhub._base.public import public
from trackhub._contract.data import Status
from trackhub._run.controls import controls
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.run import owned_run
from trackhub._setup.settings import MadeUpName
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, State, Tracking, takes_start_arguments
from trackhub.integrations.ray import _reports as reports
from trackhub.integrations.ray._reports import RAY

_BOOKKEEPING = {*AUTO_RESULT_KEYS, "done", "should_checkpoint", "trial_id", "experiment_tag"} - {
    "episodes_total",
    "timesteps_total",
}


@public("trackhub.integrations.ray")
class TrackhubCallback(PicklesPlainly, ray.tune.Callback):
    """A Ray Tune callback. Put it in `RunConfig(callbacks=[...])`.

    Args:
        run: A `Run`, which is left open, or the name of a project.
        checkpoints: Log the best and the last checkpoint of each trial.
        metric, mode: The metric that ranks the trials and their checkpoints.
        trial_plugins: Callbacks for the trials' runs, each of which gets a copy. `plugins=` is for the experiment's.
        **start_arguments: Passed on to `trackhub.start()`.
    """

    _not_pickled = ("_experiment",)

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        checkpoints: bool = True,
        metric: str | None = None,
        mode: Mode | None = None,
        trial_plugins: Sequence[object] = (),
        **start_arguments: Any,
    ) -> None:
        self._criterion = Criterion.checked(metric, mode)
        RAY.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._checkpoints = checkpoints
        self._trial_plugins = trial_plugins
        self._experiment: _ExperimentLog | None = None
        self._trials: list[Trial] = []
        self._restored: State | None = None

    @property
    def run(self) -> Run | None:
        """The experiment's run, or None before it is opened."""
        return self._tracking.run

    @RAY.guarded
    def get_state(self) -> dict[str, Any] | None:
        # This opens the run if need be, since Tune may take its only snapshot before any trial starts.
        state = self._log(self._trials).run.state_dict() if self._trials else self._restored
        return {"trackhub": state} if state else None

    @RAY.guarded
    def set_state(self, state: dict[str, Any]) -> None:
        self._restored = state.get("trackhub")

    def setup(self, *arguments: Any, **info: Any) -> None:
        self._experiment = None

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._trials = trials

    @RAY.guarded
    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if trials:
            self._log(trials).catch_up(trials)

    @RAY.guarded
    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._log(trials).of(trial).start()

    @RAY.guarded
    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self._log(trials).of(trial).report(result)

    @RAY.guarded
    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **info: Any
    ) -> None:
        if self._checkpoints:
            run, values = self._log(trials).of(trial).run, _values_in(trial.last_result)
            reports.log_checkpoint(
                run, checkpoint, values, run.global_step, _criterion_of(trial, self._criterion)
            )

    @RAY.guarded
    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        # A trial that could not even start gets a run too.
        self._log(trials).of(trial)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        experiment, self._experiment, self._trials, self._restored = self._experiment, None, [], None
        if experiment:
            error = None
            with RAY.guard(self._tracking, lost="the runs may have the wrong status"):
                error = experiment.end(trials)
            self._tracking.close(error)

    def __getstate__(self) -> dict[str, Any]:
        # `Tuner.restore()` loads this pickle after the run has ended, so it holds the arguments to reopen it.
        tracking = self._tracking
        arguments = (
            tracking.arguments if tracking.owns_run or not self.run else controls(self.run).start_arguments()
        )
        return super().__getstate__() | {"_tracking": Tracking(None, arguments).for_pickle(), "_trials": []}

    def _log(self, trials: list[Trial]) -> _ExperimentLog:
        """Open the experiment's run at the first use, since only a trial knows the experiment's name."""
        if not self._experiment:
            if not self.run and (reopened := owned_run(self._tracking.arguments.get("id"))):
                self._tracking = Tracking(reopened, {})
            # A restored experiment is named after its folder, which may have moved.
            name = MadeUpName(trials[0].experiment_dir_name)
            run = self._tracking.begin(resume=self._restored, name=name, rank=0)
            self._experiment = _ExperimentLog(run, self._criterion, self._trial_plugins)
        return self._experiment


class _ExperimentLog:
    def __init__(self, run: Run, criterion: Criterion, trial_plugins: Sequence[object]) -> None:
        self.run, self._criterion, self._trial_plugins = run, criterion, trial_plugins
        self._open: dict[str, _TrialLog] = {}
        self._older_error = sys.exc_info()[1]
        self._has_interrupted = False
        self._best: str | None = None
        run.train_start()

    def of(self, trial: Trial) -> _TrialLog:
        if trial.trial_id not in self._open:
            with unguarded:
                plugins = copy.deepcopy(self._trial_plugins)
            run = self.run.child(_name_of(trial), config=trial.config, plugins=plugins)
            self._open[trial.trial_id] = _TrialLog(trial, run)
        return self._open[trial.trial_id]

    def catch_up(self, trials: list[Trial]) -> None:
        """End the runs of finished trials, and pass on stop requests.

        This polls each trial's status, since Tune calls no hook when a stopper or a time budget ends the trials.
        """
        for log in [each for each in self._open.values() if each.trial.is_finished()]:
            has_failed = log.trial.status == Trial.ERROR
            self._end_trial(log, "failed" if has_failed else "finished")
            score = None if has_failed else self._score(log.trial)
            self.run.step({} if score is None else {str(self._criterion.metric): score})
            self._summarise_best(trials)
        if self.run.stop_requested and not self._has_interrupted:
            self._has_interrupted = _interrupt_tune()
        for log in self._open.values():
            if log.run.stop_requested or (self.run.stop_requested and not self._has_interrupted):
                log.stop()

    def end(self, trials: list[Trial]) -> BaseException | None:
        """End the unfinished trials' runs, and return the exception that gives the experiment's run its status."""
        # Tune passes no error to a callback, but it calls this while handling one, so `exc_info()` has it.
        error = sys.exc_info()[1] if sys.exc_info()[1] is not self._older_error else None
        was_cut_short = bool(self._open) or not all(trial.is_finished() for trial in trials)
        for log in list(self._open.values()):
            self._end_trial(log, "failed" if error else "killed")
        if error or self.run.stop_requested:
            return error
        if was_cut_short:
            return KeyboardInterrupt()
        return RuntimeError() if all(trial.status == Trial.ERROR for trial in trials) else None

    def _end_trial(self, log: _TrialLog, status: Status) -> None:
        del self._open[log.trial.trial_id]
        if log.trial.status == Trial.ERROR and (error := _error_of(log.trial)):
            log.run.log_summary({"error": error})
        log.run.finish(status)

    def _score(self, trial: Trial) -> float | None:
        metric = self._criterion.metric
        score = _values_in(trial.last_result).get(metric) if metric else None
        return score if isinstance(score, (int, float)) and not math.isnan(score) else None

    def _summarise_best(self, trials: list[Trial]) -> None:
        scores = {
            _name_of(trial): score
            for trial in trials
            if trial.status == Trial.TERMINATED and (score := self._score(trial)) is not None
        }
        best = (min if self._criterion.mode == "min" else max)(scores, key=scores.__getitem__, default=None)
        if best is not None and best != self._best:
            self._best = best
            self.run.log_summary({f"best/{self._criterion.metric}": scores[best], "best_trial": best})


class _TrialLog:
    def __init__(self, trial: Trial, run: Run) -> None:
        self.trial, self.run = trial, run
        self._offset = 0
        self._has_started = False
        run.extras["trial"] = trial

    def start(self) -> None:
        """Called at the first start, and again after an error, a pause or a restore."""
        lost = "a trial that goes back to a checkpoint may have some steps twice"
        if RAY.has(self.trial, "latest_checkpoint_result", lost=lost):
            restored = self.trial.latest_checkpoint_result
            self._go_on_from(restored.metrics if restored else {})
        if self._has_started:
            self.run.log_params(self.trial.config)
        self._has_started = True
        self.run.train_start()

    def stop(self) -> None:
        """Have Tune end the trial at its next report. A callback has no public way to do that."""
        if RAY.has(self.trial, "stopping_criterion", lost="a stop request does not end a trial"):
            self.trial.stopping_criterion = {"training_iteration": 0}

    def report(self, result: Mapping[str, Any]) -> None:
        reports.log_report(self.run, _values_in(result), _step_of(result) + self._offset)

    def _go_on_from(self, result: Mapping[str, Any]) -> None:
        run, step = self.run, _step_of(result)
        if self._has_started and result.get("trial_id", self.trial.trial_id) != self.trial.trial_id:
            # Population-based training gave this trial another's checkpoint. Its series go on without a rewind.
            self._offset = max(0, run.global_step - step)
        else:
            reports.go_back(run, step + self._offset)


def _criterion_of(trial: Trial, own: Criterion) -> Criterion:
    config = "run_metadata.checkpoint_manager.checkpoint_config"
    if own.metric or not RAY.has(trial, config, lost="checkpoints are ranked only if you pass metric="):
        return own
    return reports.criterion_of(own, trial.run_metadata.checkpoint_manager.checkpoint_config)


def _name_of(trial: Trial) -> str:
    """Return a unique name, since a restored trial finds its run by name."""
    return str(trial) if trial.trial_id in str(trial) else f"{trial}_{trial.trial_id}"


def _step_of(result: Mapping[str, Any]) -> int:
    step = reports.step_in(result)
    return int(result.get("training_iteration", 0)) if step is None else step


def _values_in(result: Mapping[str, Any]) -> dict[str, Any]:
    return reports.values_in({name: value for name, value in result.items() if name not in _BOOKKEEPING})


def _error_of(trial: Trial) -> str | None:
    """Describe a trial's error. `trial.get_error()` reads the storage, to which Tune has not yet copied it."""
    if not RAY.has(trial, "pickled_error_file", lost="a failed trial's error is not in its summary"):
        return None
    try:
        error = ray.cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())
    except Exception:  # Tune keeps only some errors, and a user's class may not load.
        return None
    return describe(getattr(error, "cause", None) or error)


def _interrupt_tune() -> bool:
    """Stop the experiment with SIGUSR1, at which Tune saves its state and returns. A callback has no other way."""
    handler = signal.getsignal(signal.SIGUSR1)
    listens = threading.current_thread() is threading.main_thread() and callable(handler)
    if listens:
        signal.raise_signal(signal.SIGUSR1)
    return listens
