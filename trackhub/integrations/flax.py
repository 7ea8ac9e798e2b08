"""Logging the Orbax checkpoints of your own Flax or JAX loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Any

from trackhub._base.errors import SetupError
from trackhub._base.messages import describe
from trackhub._run.controls import controls
from trackhub._run.logging.checkpoints import Mode
from trackhub._run.run import Run
from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.framework import Framework
from trackhub.integrations._shared.imports import needs
from trackhub.integrations._shared.tracking import RunOrProject, Tracking, takes_start_arguments

with needs(__name__, "orbax.checkpoint", "orbax-checkpoint"):
    import orbax.checkpoint as ocp

import jax

from trackhub.integrations._shared.jax_ranks import agreed_stop

__all__ = ["TrackhubCheckpointer"]

ORBAX = Framework("orbax-checkpoint", ocp, oldest="0.12", below="1")
# Wait this long to warn of a missing metric, since Orbax's first saves usually come before any validation.
_SAVES_BEFORE_A_WARNING = 10


class TrackhubCheckpointer:
    """Saves with an Orbax `CheckpointManager`, and logs each checkpoint once Orbax has finished it.

    Use it as `with checkpointer as run:`. If the manager has checkpoints, the run of the latest one is resumed.

    Args:
        run: A `Run`, or the project of a run to start.
        manager: Your `CheckpointManager`. You restore from it and close it yourself.
        checkpoints: Log the checkpoints. The run's state is saved in them either way.
        metric, mode, keep: Keep the `keep` best checkpoints by this metric, as logged since the previous checkpoint.
        start_arguments: Passed on to `trackhub.start()`.
    """

    @takes_start_arguments
    def __init__(
        self,
        run: RunOrProject = None,
        *,
        manager: ocp.CheckpointManager,
        checkpoints: bool = True,
        metric: str | None = None,
        mode: Mode | None = None,
        keep: int = 1,
        **start_arguments: Any,
    ) -> None:
        ORBAX.check_version()
        self._criterion = Criterion.checked(metric, mode, keep)
        self._tracking = Tracking(run, start_arguments)
        self._manager = manager
        self._checkpoints = checkpoints
        self._logged_saves = 0
        self._thread: ThreadPoolExecutor | None = None
        self._logging: Future[None] | None = None

    @property
    def run(self) -> Run | None:
        """The run, or None before it has been opened."""
        return self._tracking.run

    def __enter__(self) -> Run:
        latest = self._manager.latest_step()
        saved = {} if latest is None else self._manager.metadata(latest).custom_metadata or {}
        state = saved.get("trackhub")
        run = self._tracking.begin(step=0 if state else latest or 0, resume=state, rank=jax.process_index())
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trackhub-checkpoint")
        return run

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._finish_logging()
            if not error:
                # This raises if the last save failed, so that the run does not count as finished.
                self._manager.wait_until_finished()
                if self._logged_saves:
                    self._criterion.warn_if_missing(self._tracking.open())
        except BaseException as later:
            error = error or later
            raise
        finally:
            if self._thread:
                self._thread.shutdown(wait=False)
            self._thread = None
            self._tracking.close(error)

    def save(
        self,
        step: int,
        *,
        args: Any,
        force: bool = False,
        custom_metadata: Mapping[str, Any] | None = None,
        epoch_done: bool = True,
        **options: Any,
    ) -> bool:
        """Call `manager.save()`, and return whether it saves this step. `epoch_done` goes to `run.state_dict()`."""
        run = self._open_run()
        if not force and not self._manager.should_save(step):
            return False
        # Finish logging the previous checkpoint, since this save may delete it. Orbax waits for that one anyway.
        self._finish_logging()
        metadata = {**(custom_metadata or {}), "trackhub": run.state_dict(epoch_done=epoch_done)}
        if not self._manager.save(step, args=args, force=force, custom_metadata=metadata, **options):
            return False
        if self._checkpoints and controls(run).records:
            self._log_checkpoint(run, step)
        return True

    def should_stop(self) -> bool:
        """Whether any process has requested a stop. Every process must ask at the same step."""
        return agreed_stop(self._open_run())

    def _open_run(self) -> Run:
        if not self._thread:
            raise SetupError(
                "Train inside `with checkpointer as run:`, whose end waits for the last checkpoint."
            )
        return self._tracking.open()

    @ORBAX.guarded
    def _log_checkpoint(self, run: Run, step: int) -> None:
        # A manager may name its folders in any way, and no public method returns the folder of a step.
        if not ORBAX.has(self._manager, "_get_read_step_directory", lost="no checkpoint is logged"):
            return
        self._logged_saves += 1
        if self._logged_saves == _SAVES_BEFORE_A_WARNING:
            self._criterion.warn_if_missing(run)
        assert self._thread
        self._logging = self._thread.submit(self._log_when_saved, run, step, self._criterion.promise(run))

    @ORBAX.guarded
    def _log_when_saved(self, run: Run, step: int, log: Callable[[str], None]) -> None:
        try:
            # Orbax raises a failed save's error in each thread that waits, so the trainer still gets it.
            self._manager.wait_until_finished()
            if step not in self._manager.all_steps():
                return  # The manager's retention policy has already deleted this checkpoint.
            folder = str(self._manager._get_read_step_directory(step, self._manager.directory))  # noqa: SLF001
        except Exception as error:
            run.warn(f"The checkpoint of step {step} is not logged ({describe(error)}).")
            return
        if "://" in folder:
            run.warn(
                f"The checkpoints in {self._manager.directory} are not logged, as they are not on a disk."
            )
        else:
            log(folder)

    def _finish_logging(self) -> None:
        logging, self._logging = self._logging, None
        if logging:
            logging.result()
