"""Logging from Fed-BioMed: a researcher's `Experiment`, or training plans that you run. Each node is a child run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trackhub import Run, SetupError
from trackhub._journal.status import status_after
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments, with_params
from trackhub.integrations.fedbiomed._federation import FEDBIOMED, Federation, State
from trackhub.integrations.fedbiomed._node import Node

with needs(__name__, "fedbiomed"):
    from fedbiomed.common.training_plans import TorchTrainingPlan

    from trackhub.integrations.fedbiomed._plan import rates_of

if TYPE_CHECKING:
    from trackhub.integrations.fedbiomed._experiment import Attachment

__all__ = ["NodeMonitor", "TrackhubMonitor"]


class TrackhubMonitor(PicklesPlainly):
    """Logs a federated training. Call `attach(experiment)`, or use `rounds()` and `node()` inside a `with`.

    Args:
        run: A `Run`, which stays open, or the project of a run that the monitor starts and finishes.
        checkpoints: Log an attached experiment's aggregated model.
        resume: A `state_dict()` of the monitor or of its run, to continue from.
        start_arguments: Passed on to `trackhub.start()`.
    """

    _not_pickled = ("_attachment", "_federation")

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        checkpoints: bool = True,
        resume: Mapping[str, Any] | None = None,
        **start_arguments: Any,
    ) -> None:
        FEDBIOMED.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._checkpoints = checkpoints
        self._state: State = {}
        if resume is not None:
            is_whole = isinstance(resume, Mapping) and "trackhub" in resume
            self._state = dict(resume) if is_whole else {"trackhub": resume}
        self._goes_back = True
        self._attachment: Attachment | None = None
        self._federation: Federation | None = None
        self._depth = 0

    @property
    def run(self) -> Run | None:
        """The federation's run, or None before it has been opened."""
        return self._tracking.run

    def attach(self, experiment: Any) -> TrackhubMonitor:
        """Log each later `experiment.run()` and `run_once()`, and return the monitor."""
        # Imported late, since importing Fed-BioMed's researcher package creates a folder that a node must not get.
        from trackhub.integrations.fedbiomed._experiment import Attachment

        if self._depth:
            raise SetupError("Attach the experiment first: with TrackhubMonitor(...).attach(experiment): ...")
        self._attachment = Attachment(experiment, self, models=self._checkpoints)
        if (self.run or not self._state) and (saved := self._attachment.saved_state()):
            self._state, self._goes_back = saved, True
        return self

    def rounds(self, count: int) -> Iterator[int]:
        """Yield the numbers of the rounds that remain of `count`, counting from 0. A stop request ends the loop."""
        federation = self._open_federation()
        federation.expect_rounds()
        for number in range(federation.rounds_begun, count):
            federation.end_round()
            if federation.run.stop_requested:
                return
            federation.begin_round(number)
            yield number
        federation.end_round()

    def node(self, name: str, *, forward_to: Any = None, plugins: Sequence[object] = ()) -> NodeMonitor:
        """Return a history monitor that logs to the child run `name`.

        Args:
            forward_to: Another history monitor, such as the node's own, that gets every call too.
            plugins: The child run's callbacks. They are used only by the first call for a name, which opens the run.
        """
        federation = self._open_federation()
        return NodeMonitor(federation, federation.node(name, name, plugins=plugins), forward_to)

    def state_dict(self) -> dict[str, Any]:
        """End the current round, and return the state for `resume=`. Save it, as JSON, with the aggregated model."""
        if not self._federation:
            return dict(self._state)
        self._federation.end_round()
        return self._federation.state()

    def __enter__(self) -> TrackhubMonitor:
        if not self._depth:
            tracking, attachment = self._tracking, self._attachment
            state = self._state.get("trackhub") if self._goes_back else None
            run = tracking.begin(
                epoch=attachment.experiment.round_current() if attachment else 0,
                resume=with_params(state, attachment.settings) if attachment else state,
            )
            self._federation = Federation(tracking, self._state)
            if attachment:
                attachment.connect(self._federation, tracking.epoch_offset)
            run.extras.setdefault("trainer", self)
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if self._depth or not (federation := self._federation):
            return
        self._federation = None
        if self._attachment:
            error = error and (self._attachment.cause or error)
            self._attachment.disconnect()
        # A round that was interrupted will be repeated, so the next `with` goes back to the state before it.
        self._goes_back = federation.is_in_round and status_after(error) != "finished"
        try:
            self._state = federation.close(error)
        except BaseException as later:
            self._tracking.close(error or later)
            raise
        self._tracking.close(error)

    def _open_federation(self) -> Federation:
        if not self._federation:
            raise SetupError("Use the monitor in a with block, which tells it how the training ends.")
        return self._federation


class _Stop(BaseException):
    """Leaves a training routine. It is not an `Exception`, since scikit-learn plans turn those into failures."""


class NodeMonitor:
    """A `history_monitor` for a training plan's routines. `TrackhubMonitor.node()` makes one."""

    def __init__(self, federation: Federation, node: Node, forward_to: Any) -> None:
        self._federation = federation
        self._node = node
        self._forward_to = forward_to
        self._can_stop = False

    @property
    def run(self) -> Run:
        """The node's child run."""
        return self._node.run

    def train(self, plan: Any, *, node_args: Mapping[str, Any] | None = None) -> int:
        """Run `plan.training_routine` with this monitor, log the plan's arguments, and obey a stop request.

        Returns the number of samples trained on.
        """
        if self._should_stop():
            return 0
        node, model = self._node, plan.model()
        self.run.extras.update(model=model, trainer=plan)
        with self._federation.guard(lost="a plan's arguments are not logged"):
            self.run.log_params({
                "training_plan": type(plan).__name__,
                "model_args": plan.model_args(),
                "training_args": plan.training_args(),
                "loader_args": plan.loader_args(),
                "optimizer_args": plan.optimizer_args(),
                **rates_of(plan, plan.training_args()),
            })  # fmt: skip
            self._federation.log_source(plan)
        self._federation.join_round(node)
        node.begin_routine()
        samples_before, verbose = node.samples, getattr(model, "verbose", None)
        self._can_stop = True
        try:
            samples: int = plan.training_routine(history_monitor=self, node_args=node_args)
        except _Stop:
            # The routine was left early, so do the cleanup that it does after its last batch.
            if isinstance(plan, TorchTrainingPlan):
                model.cpu()
            elif verbose is not None:
                plan.model().set_params(verbose=verbose)
            return node.samples - samples_before
        finally:
            self._can_stop = False
        return samples

    def add_scalar(
        self,
        metric: Mapping[str, float],
        iteration: int,
        epoch: int | None,
        total_samples: int,
        batch_samples: int,
        num_batches: int,
        num_samples_trained: int | None = None,
        train: bool = False,
        test: bool = False,
        test_on_global_updates: bool = False,
        test_on_local_updates: bool = False,
        **others: Any,
    ) -> None:
        """Log a plan's report. The arguments are those of Fed-BioMed's `HistoryMonitor.add_scalar()`."""
        report = {
            "metric": metric,
            "iteration": iteration,
            "epoch": epoch,
            "total_samples": total_samples,
            "batch_samples": batch_samples,
            "num_batches": num_batches,
            "num_samples_trained": num_samples_trained,
            "train": train,
            "test": test,
            "test_on_global_updates": test_on_global_updates,
            "test_on_local_updates": test_on_local_updates,
            **others,
        }
        try:
            if self._forward_to is not None:
                self._forward_to.add_scalar(**report)
        finally:
            self._federation.report(self._node, report)
        if train and self._can_stop and self._should_stop():
            raise _Stop

    def _should_stop(self) -> bool:
        return self.run.stop_requested or self._federation.run.stop_requested
