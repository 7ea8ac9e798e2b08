"""Following a researcher's `Experiment`. It has no callbacks, so the methods of that one object are wrapped."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any, Protocol

from fedbiomed.common.exceptions import FedbiomedSilentTerminationError
from fedbiomed.common.training_plans import TorchTrainingPlan
from fedbiomed.researcher import federated_workflows

from trackhub._base.messages import describe
from trackhub._run.run import Run
from trackhub._values.params import plain
from trackhub.integrations._shared import state_file
from trackhub.integrations.fedbiomed._federation import FEDBIOMED, Federation, State
from trackhub.integrations.fedbiomed._plan import rates_of

# The wrapped methods, each with what goes wrong if a release of Fed-BioMed lacks it.
_WRAPPED = {
    "run": "each round opens and finishes the run",
    "run_once": "no round is logged",
    "commit_experiment_history": "the aggregated model is not logged",
    "breakpoint": "an experiment that is loaded from a breakpoint starts a new run",
}


class Monitor(Protocol):
    """What an attachment needs of `TrackhubMonitor`."""

    @property
    def run(self) -> Run | None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def __enter__(self) -> object: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...


class _NoMoreRounds(FedbiomedSilentTerminationError):
    """Raised to leave `Experiment.run()` quietly. Fed-BioMed turns any other exception into an exit."""


class Attachment:
    def __init__(self, experiment: Any, monitor: Monitor, *, models: bool) -> None:
        self.experiment = experiment
        self.cause: BaseException | None = None
        """The exception that ended the last round. Fed-BioMed exits with the same code for an error and for Ctrl-C."""
        self._monitor = monitor
        self._logs_models = models
        self._federation: Federation | None = None
        self._round_offset = 0
        self._params: Any = None
        self._is_in_run = False
        for name, lost in _WRAPPED.items():
            if not FEDBIOMED.has(type(experiment), name, lost=lost):
                continue
            # Take the method from the class, so that attaching again replaces the wrappers instead of nesting them.
            method = getattr(type(experiment), name)
            wrapper = functools.partial(getattr(self, f"_{name}"), method)
            setattr(experiment, name, functools.update_wrapper(wrapper, method.__get__(experiment)))

    def saved_state(self) -> State | None:
        """Return the state that was saved in the breakpoint of the experiment's current round, if there is one."""
        return state_file.read(self._state_path()) if self.experiment.round_current() else None

    def settings(self) -> dict[str, Any]:
        return {"model_args": self.experiment.model_args(), "training_args": self.experiment.training_args()}

    def connect(self, federation: Federation, round_offset: int) -> None:
        experiment = self.experiment
        self._federation, self._round_offset, self._params = federation, round_offset, None
        federation.expect_rounds()

        def on_message(message: dict[str, Any]) -> None:
            try:
                experiment.monitor().on_message_handler(message)
            finally:
                federation.receive(message)

        with federation.guard(lost="the nodes' reports are not logged"):
            experiment.requests.add_monitor_callback(experiment.id, on_message)

    def disconnect(self) -> None:
        experiment, federation = self.experiment, self._federation
        self._federation = self.cause = None
        assert federation
        with federation.guard(lost="the nodes' reports are not logged"):
            experiment.requests.add_monitor_callback(experiment.id, experiment.monitor().on_message_handler)

    def _run(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        before = self.experiment.round_current()
        with self._monitor:
            self._is_in_run = True
            try:
                return method(self.experiment, *args, **kwargs)
            except _NoMoreRounds:
                return self.experiment.round_current() - before
            finally:
                self._is_in_run = False

    def _run_once(self, method: Any, increase: bool = False, *args: Any, **kwargs: Any) -> Any:
        experiment = self.experiment
        done, limit = experiment.round_current(), experiment.round_limit()
        if limit is not None and done >= limit and not increase:
            return method(experiment, increase, *args, **kwargs)
        with self._monitor:
            federation, self.cause = self._federation, None
            assert federation
            if not federation.run.stop_requested:
                with federation.guard(lost="the experiment's arguments are not logged"):
                    self._describe(federation)
                federation.begin_round(done + self._round_offset)
                rounds = self._noting_cause(method)(experiment, increase, *args, **kwargs)
                if federation.is_in_round:
                    name = "commit_experiment_history"
                    FEDBIOMED.lacks(f"Experiment.{name}", lost=_WRAPPED[name])
                return rounds
        if self._is_in_run:
            raise _NoMoreRounds
        return 0

    def _commit_experiment_history(self, method: Any, *args: Any, **kwargs: Any) -> None:
        """End the round here: Fed-BioMed calls this after aggregating, before the breakpoint and final validation."""
        method(self.experiment, *args, **kwargs)
        if self._federation:
            self._federation.end_round()
            if self._logs_models:
                self._log_model(self._federation.run)

    def _breakpoint(self, method: Any, *args: Any, **kwargs: Any) -> None:
        method(self.experiment, *args, **kwargs)
        if run := self._monitor.run:
            state_file.write(run, self._state_path(), self._monitor.state_dict())

    def _state_path(self) -> Path:
        folder = f"breakpoint_{self.experiment.round_current() - 1:04d}"
        return Path(self.experiment.experimentation_path(), folder, state_file.NAME)

    def _noting_cause(self, run_once: Any) -> Any:
        """Return `run_once` changed to store its exception in `cause`, before Fed-BioMed turns that into an exit."""
        lost = "Ctrl-C ends the run as failed, and not as killed"
        if not (
            run_once is federated_workflows.Experiment.run_once  # A subclass's override is not changed.
            and FEDBIOMED.has(run_once, "__wrapped__", lost=lost)
            and FEDBIOMED.has(federated_workflows, "_federated_workflow.exp_exceptions", lost=lost)
        ):
            return run_once

        def noting(*args: Any, **kwargs: Any) -> Any:
            try:
                return run_once.__wrapped__(*args, **kwargs)
            except BaseException as error:
                self.cause = error
                raise

        return federated_workflows._federated_workflow.exp_exceptions(noting)  # noqa: SLF001

    def _describe(self, federation: Federation) -> None:
        """Log the experiment's arguments. This runs in each round, since a researcher may change them."""
        experiment, run = self.experiment, federation.run
        if (plan := experiment.training_plan()) is None:
            return
        run.extras.update(model=plan.model(), trainer=experiment)
        params = plain({
            "experiment_id": experiment.id,
            "training_plan": type(plan).__name__,
            "aggregator": type(experiment.aggregator()).__name__,
            "strategy": type(experiment.strategy()).__name__,
            "round_limit": experiment.round_limit(),
            **self.settings(),
        })  # fmt: skip
        with federation.guard(lost="the learning rate is not logged"):
            params |= rates_of(plan, experiment.training_args())
        if params != self._params:
            self._params = params
            run.log_params(params)
        federation.log_source(plan)

    def _log_model(self, run: Run) -> None:
        plan = self.experiment.training_plan()
        try:
            with tempfile.TemporaryDirectory(prefix="trackhub-") as folder:
                path = Path(folder, "model.pt" if isinstance(plan, TorchTrainingPlan) else "model.joblib")
                plan.export_model(str(path))
                run.log_checkpoint(path)
        except Exception as error:
            run.warn(f"The aggregated model is not logged ({describe(error)}).")
