"""Every rule for a run's status.

A run has the status of the last attempt that trained. An attempt that only adds to the run, as a scoring script
does, ends with the status that it found, which its head holds as `PriorOutcome`.
"""

from __future__ import annotations

import signal

from trackhub._contract.data import Status
from trackhub._contract.info import Identity
from trackhub._journal.records import Kind, PriorOutcome

_SHELL_CODES_OF_SIGNALS = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_TRAINING_IN_FORMAT_1 = (Kind.STEP, Kind.LOG, Kind.TRAIN_START, Kind.EPOCH_START, Kind.REWIND, Kind.CHILD)


def status_after(error: BaseException | None) -> Status:
    """Return the status of a script that `error` has ended. None means that it ended normally."""
    if error is None or isinstance(error, GeneratorExit):
        return "finished"
    if isinstance(error, SystemExit):
        return (
            "finished" if not error.code else "killed" if error.code in _SHELL_CODES_OF_SIGNALS else "failed"
        )
    return "failed" if isinstance(error, Exception) else "killed"


def signs_of_training(format: int) -> tuple[Kind, ...]:
    """The kinds of record which show that an attempt with a `PriorOutcome` has trained after all."""
    return _TRAINING_IN_FORMAT_1 if format == 1 else (Kind.TRAINS,)


def outcome_to_keep(
    attempt: Identity, previous: Identity, status: Status, *, has_trained: bool, resumes: bool
) -> PriorOutcome | None:
    """Return what the run keeps unless the new attempt trains, or None if the attempt sets the status anyway."""
    before, now = previous.environment, attempt.environment
    if not has_trained and before.get("command") == now.get("command"):
        return None  # A job that never trains, such as one that prepares data, is tried again.
    is_same_job = all(before.get(key) == now.get(key) for key in ("command", "git_commit"))
    return PriorOutcome(status, None if is_same_job or resumes else before)


def at_end(status: Status, kept: PriorOutcome | None, *, failure_counts: bool) -> Status:
    """Return the status to record for an attempt that ends as `status`. `kept` is None if the attempt has trained."""
    return kept.status if kept and not (failure_counts and status != "finished") else status


def without_end(unwritten: Status | None, kept: PriorOutcome | None) -> Status:
    """Return the status of an attempt that left no `end` record. `unwritten` is a status that a full disk lost."""
    return unwritten or at_end("killed", kept, failure_counts=False)
