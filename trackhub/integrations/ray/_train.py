"""The driver's side of a Ray Train job: it owns the run, and logs what the workers and the controller send."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import ray
import ray.train
from ray.exceptions import RayError

from trackhub import Run, SetupError
from trackhub._base.messages import describe
from trackhub._base.public import public
from trackhub._run.controls import controls
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.other_ranks.messages import Failure
from trackhub._setup.settings import MadeUpName
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.pickling import PicklesPlainly
from trackhub.integrations._shared.tracking import (
    RunOrProject,
    Tracking,
    moved,
    takes_start_arguments,
    with_params,
)
from trackhub.integrations.ray import _reports as reports
from trackhub.integrations.ray._job_state import JobState, JobStateFile
from trackhub.integrations.ray._mailbox import Message, open_mailbox
from trackhub.integrations.ray._reports import RAY
from trackhub.integrations.ray._workers import ReportRelay, Sender, tracked

_POLL_SECONDS = 0.1


@public("trackhub.integrations.ray")
class TrackhubTracker(PicklesPlainly):
    """Logs a Ray Train job. Call its `fit(trainer)` in place of `trainer.fit()`.

    Args:
        run: A `Run`, which is left open, or the name of a project.
        checkpoints: Log the best and the last of the reported checkpoints.
        metric, mode: The metric that ranks checkpoints. By default, that of the trainer's `CheckpointConfig`.
        **start_arguments: Passed on to `trackhub.start()`.
    """

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        checkpoints: bool = True,
        metric: str | None = None,
        mode: Mode | None = None,
        **start_arguments: Any,
    ) -> None:
        self._criterion = Criterion.checked(metric, mode)
        RAY.check_version()
        self._tracking = Tracking(run, start_arguments)
        self._checkpoints = checkpoints

    @property
    def run(self) -> Run | None:
        """The job's run, or None before it is opened."""
        return self._tracking.run

    def fit(self, trainer: Any) -> Any:
        """Run `trainer.fit()`, log it, and return its `Result`. The trainer itself is not changed."""
        config = getattr(trainer, "run_config", None)
        if not isinstance(config, ray.train.RunConfig):
            raise SetupError(
                f"Pass a trainer of Ray Train V2, such as a TorchTrainer; got {type(trainer).__name__}. "
                "A Tuner takes TrackhubCallback."
            )
        try:
            with contextlib.ExitStack() as listening:
                with RAY.guard(self._tracking, lost="the job's reports are not logged"):
                    mailbox = listening.enter_context(self._open_log(trainer, config).listening())
                    trainer = _connected(trainer, Sender(mailbox, self._tracking.is_strict))
                result = trainer.fit()
        except BaseException as error:
            # Ray answers Ctrl-C with sys.exit(0).
            self._tracking.close(KeyboardInterrupt() if isinstance(error, SystemExit) else error)
            raise
        self._tracking.close()
        return result

    def _open_log(self, trainer: Any, config: Any) -> _JobLog:
        file = JobStateFile(config)
        step, state = (saved.step, saved.trackhub) if (saved := file.read()) else (0, None)
        resume = with_params(state, lambda: trainer.train_loop_config)
        name = MadeUpName(config.name) if config.name.startswith("ray_train_run-") else config.name
        run = self._tracking.begin(step=step, resume=resume, counts_steps=True, name=name, rank=0)
        run.extras["trainer"] = trainer
        with RAY.guard(self._tracking, lost="some params are not logged"):
            _log_params(run, trainer)
        criterion = reports.criterion_of(self._criterion, config.checkpoint_config)
        return _JobLog(self._tracking, run, file, step, criterion if self._checkpoints else None)


def _log_params(run: Run, trainer: Any) -> None:
    if RAY.has(trainer, "train_loop_config", "scaling_config", lost="the params are not logged"):
        run.log_params(trainer.train_loop_config)
        scaling = ("num_workers", "use_gpu", "resources_per_worker")
        run.log_params({"ray": {name: getattr(trainer.scaling_config, name) for name in scaling}})


def _connected(trainer: Any, sender: Sender) -> Any:
    """Return a copy of the trainer whose workers and controller write to the mailbox."""
    trainer = copy.copy(trainer)
    lost = "report_step() and stop_requested() do nothing, and a restart does not rewind the run"
    if RAY.has(trainer, "train_loop_per_worker", lost=lost):
        trainer.train_loop_per_worker = tracked(trainer.train_loop_per_worker, sender)
    trainer.run_config = copy.copy(trainer.run_config)
    trainer.run_config.callbacks = [ReportRelay(sender), *trainer.run_config.callbacks]
    return trainer


class _JobLog:
    """Logs one `fit()`. Steps are the trainer's, without the offset. With no `criterion`, no checkpoint is logged."""

    def __init__(
        self, tracking: Tracking, run: Run, file: JobStateFile, step: int, criterion: Criterion | None
    ) -> None:
        self._tracking, self._run, self._file, self._criterion = tracking, run, file, criterion
        self._offset = tracking.step_offset
        self._checkpoint_step = step
        self._has_worker_steps = False
        self._over = threading.Event()
        self._error: Exception | None = None
        self._failures: list[Failure] = []
        """The failures since Ray last started the workers."""

    @contextlib.contextmanager
    def listening(self) -> Iterator[Any]:
        mailbox = open_mailbox()
        mailbox.take.remote(self._run.stop_requested)
        thread = threading.Thread(target=self._listen, args=(mailbox,), name="trackhub-ray", daemon=True)
        thread.start()
        ending = None
        try:
            yield mailbox
        except Exception as error:
            ending = error
            raise
        finally:
            self._over.set()
            thread.join()
            controls(self._run).explain(ending, self._failures)
            if ray.is_initialized():
                ray.kill(mailbox)
        if self._error:
            raise self._error

    def _listen(self, mailbox: Any) -> None:
        is_last, messages = False, list[Message]()
        while not is_last:
            is_last = self._over.wait(0 if messages else _POLL_SECONDS)
            try:
                messages = ray.get(mailbox.take.remote(self._run.stop_requested))
            except RayError as error:
                self._run.warn(f"Lost contact with the job ({describe(error)}), so the rest is not logged.")
                return
            for kind, *arguments in messages:
                try:
                    getattr(self, f"_on_{kind}")(*arguments)
                except Exception as error:
                    # Only a callback's error or one under strict= gets here. It ends training, as in a plain loop.
                    self._error = self._error or error
                    self._run.warn(f"Logging failed ({describe(error)}).")
                    self._run.request_stop(describe(error))

    @RAY.guarded
    def _on_start(self, from_checkpoint: bool) -> None:
        survived, self._failures = self._failures, []
        controls(self._run).explain(None, survived)
        if not from_checkpoint:
            self._checkpoint_step = 0
        if self._run.global_step > self._checkpoint_step + self._offset:
            reports.go_back(self._run, self._checkpoint_step + self._offset)
        self._run.train_start()

    def _on_failure(self, failure: Failure) -> None:
        self._failures.append(failure)

    @RAY.guarded
    def _on_step(self, values: Mapping[str, Any], step: int) -> None:
        self._has_worker_steps = True
        reports.log_at(self._run, values, step + self._offset)

    @RAY.guarded
    def _on_report(self, values: Mapping[str, Any], step: int | None, checkpoint: Any) -> None:
        run = self._run
        if step is None:
            step = run.global_step - self._offset + (not self._has_worker_steps)
            if self._has_worker_steps:
                run.warn(
                    'With report_step(), give ray.train.report() a "step", or its values land at a later step.'
                )
        reports.log_report(run, values, step + self._offset)
        if checkpoint is None:
            return
        self._checkpoint_step = step
        # Save the report's step, not the run's. Reports come through the controller, so later steps overtake them.
        state = moved(run.state_dict(), step=step + self._offset, epoch=0)
        self._file.write(run, JobState(state, step))
        if self._criterion:
            reports.log_checkpoint(run, checkpoint, values, step + self._offset, self._criterion)
