"""The parts of the Ray Train adapter that run in the workers and in the controller."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import ray
import ray.train
from ray.exceptions import RayError
from ray.train.collective import broadcast_from_rank_zero

from trackhub._base.messages import WarnOnce, describe
from trackhub._base.public import public
from trackhub._run.context.console import console
from trackhub._run.other_ranks.failures import LastLines, failure_of
from trackhub._run.other_ranks.messages import Failure
from trackhub._values.scalars import Normaliser, whole_number
from trackhub.integrations._shared.tracking import Tracking
from trackhub.integrations.ray._reports import RAY, step_in, values_in

_warn = WarnOnce()
_normaliser = Normaliser(_warn)
_sender: Sender
_rank: int | None = None
"""This worker's rank, or None outside a worker of a tracked job."""


class Sender:
    """A worker's or the controller's end of the mailbox."""

    def __init__(self, mailbox: Any, strict: bool) -> None:
        self.mailbox = mailbox
        # The run is in the driver. This `Tracking` only tells `RAY.guarded` whether to raise errors.
        self._tracking = Tracking(None, {"strict": strict})

    @RAY.guarded
    def start(self) -> None:
        _call(self.mailbox.put, "start", ray.train.get_checkpoint() is not None)

    @RAY.guarded
    def step(self, values: Mapping[str, Any], step: int) -> None:
        scalars, media = _normaliser.split(values)
        self.mailbox.put.remote("step", scalars | media, step)

    @RAY.guarded
    def report(self, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        report = metrics[0] if isinstance(metrics[0], Mapping) else {}
        _call(self.mailbox.put, "report", values_in(report), step_in(report), checkpoint)

    @RAY.guarded
    def fail(self, failure: Failure) -> None:
        _call(self.mailbox.put, "failure", failure)

    @RAY.guarded
    def stop_requested(self) -> bool:
        return bool(_call(self.mailbox.stop_requested))


@public("trackhub.integrations.ray")
def report_step(values: Mapping[str, Any], step: int) -> None:
    """In a worker, log `values` after `step` completed optimizer steps. Only rank 0's values are logged.

    Unlike `ray.train.report()`, it waits neither for the other workers nor for the controller.
    """
    if _rank is None:
        _warn("report_step() logs nothing outside a job that TrackhubTracker.fit() has started.")
    elif (whole := whole_number(step)) is None:
        _warn(f"report_step() needs a whole number from 0 up as its step; got {step!r}.", key="step")
    elif _rank == 0:
        _sender.step(values, whole)


@public("trackhub.integrations.ray")
def stop_requested() -> bool:
    """In a worker, return whether a stop was requested. All workers must call it at the same point."""
    if _rank is None:
        return False
    return bool(broadcast_from_rank_zero(_sender.stop_requested() if _rank == 0 else None))


def tracked(train: Callable[..., Any], sender: Sender) -> Callable[..., Any]:
    """Wrap the training function, since its start is the only sign that Ray has restarted the workers."""

    @functools.wraps(train)
    def train_tracked(*arguments: Any) -> Any:
        # Ray pickles this closure with copies of the globals it uses. `_train` is imported, and sets the real ones.
        return _train(train, arguments, sender)

    return train_tracked


def _train(train: Callable[..., Any], arguments: tuple[Any, ...], sender: Sender) -> Any:
    global _sender, _rank
    rank = ray.train.get_context().get_world_rank()
    _sender, _rank = sender, rank
    if rank == 0:
        sender.start()
    console.add(last_lines := LastLines())
    try:
        return train(*arguments)
    except Exception as error:
        console.flush()
        sender.fail(failure_of(error, rank, last_lines=str(last_lines)))
        raise
    finally:
        console.remove(last_lines)
        if rank == 0:
            # An actor serves one sender's calls in order, so this answer means that every step has arrived.
            sender.stop_requested()


class ReportRelay(ray.train.UserCallback):
    """Forwards reports from the controller, which alone knows when all workers are done and where the checkpoint is."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        self._sender.report(metrics, checkpoint)


def _call(method: Any, *arguments: Any) -> Any:
    try:
        return ray.get(method.remote(*arguments))
    except RayError as error:
        _warn(f"The driver cannot be reached ({describe(error)}), so values are left out.", key="driver")
        return None
