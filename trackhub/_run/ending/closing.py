"""The last steps of a run: why it ended, its end in the journal, and the wait for its trackers."""

from __future__ import annotations

import sys
import time

from trackhub._contract.data import Status
from trackhub._delivery.state import DeliveryState
from trackhub._journal.records import Kind
from trackhub._run import announcing, notebook
from trackhub._run.context.run_context import traceback_of
from trackhub._run.ending.exit import open_runs
from trackhub._run.logging import axes
from trackhub._run.parts import Parts


def end_training(parts: Parts, status: Status) -> None:
    for finish_child in list(parts.open_children):
        finish_child(status)
    if status == "finished":
        parts.timeline.epoch_end(None)
        axes.warn_of_missing_axes(parts.recorder, parts.timeline.latest, parts.warn)
        parts.inputs.wait()
        # Callbacks run before the end is in the journal, so that what they log here still reaches the trackers.
        if parts.recorder.plugins:
            parts.peers.settle()
            parts.recorder.plugins.finish_training()
        parts.timeline.backlog.wait()


def end_attempt(parts: Parts, status: Status) -> None:
    recorder = parts.recorder
    try:
        error = _take_error(parts, status)
        parts.held.log()
        status = parts.peers.end(status, error)
        if not parts.peers.failures.cause:
            _record_error(parts, status, error)
        if recorder.plugins:
            recorder.plugins.end(status, time.time())
        parts.timeline.backlog.wait_at_most(parts.setup.timeout)
    finally:
        try:
            parts.context.end()
        finally:
            parts.timeline.training.end()
            parts.status = recorder.final_status(status)
            recorder.close(status)


def deliver(parts: Parts) -> dict[str, DeliveryState]:
    """Wait for the trackers, unless the parent run or capture will wait for them later."""
    trackers = parts.recorder.trackers
    if not trackers:
        return {}
    if waiter := (parts.parent and parts.parent.recorder.trackers) or parts.waiter:
        return trackers.hand_over(waiter)
    outcome = trackers.finish()
    announcing.say_end(parts, outcome)
    return outcome


def _take_error(parts: Parts, status: Status) -> BaseException | None:
    # An exception holds its frames, and with them the model.
    error, parts.error = parts.error, None
    if error is None and status != "finished":
        return open_runs.ending if open_runs.ending is not None else sys.exc_info()[1]
    return error


def deliver_as_guest(parts: Parts, *, waits_for_owner: bool) -> dict[str, DeliveryState]:
    parts.recorder.sync()
    parts.files.wait_for_discards()
    guest = parts.recorder.guest
    return guest.delivery.finish(waits_for_owner=waits_for_owner) if guest else {}


def _record_error(parts: Parts, status: Status, error: BaseException | None) -> None:
    # An attempt that did not train keeps the run's earlier status, so its exception is not recorded.
    if status == "finished" or parts.recorder.final_status(status) != status:
        return
    if text := traceback_of(error) or notebook.traceback_in_cell(parts):
        with parts.recorder.lock:
            parts.recorder.write(Kind.ERROR, {"traceback": text})
