"""Changing a run's name, tags and note after it has ended."""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec

from trackhub._contract.data import Status
from trackhub._contract.info import Identity
from trackhub._journal.folder import RunFolder
from trackhub._journal.frames import FORMAT
from trackhub._journal.order import start_of_edit
from trackhub._journal.records import Edit, Kind, PriorOutcome


def add_edit(
    folder: RunFolder,
    identity: Identity,
    edit: Edit,
    *,
    status: Status,
    ended: float,
    warn: Callable[[str], None],
) -> int:
    """Add an attempt that holds only `edit`, and return its number.

    `identity`, `status` and `ended` are the run's current ones. Raises `SetupError` while the run is live.
    """
    identity = msgspec.structs.replace(edit.applied_to(identity), started=start_of_edit(identity.started))
    head = {"format": FORMAT, **msgspec.to_builtins(identity), "kept": PriorOutcome(status, edit_only=True)}
    attempt, ownership, writer = folder.begin_attempt(warn)
    try:
        for _ in range(2):  # In case one copy is damaged.
            writer.append((Kind.START, ended, 0, None, head))
        writer.append((Kind.EDIT, time.time(), 0, None, msgspec.to_builtins(edit)))
        writer.append((Kind.END, ended, 0, None, {"status": status}))
    finally:
        writer.close()
        ownership.release()
    return attempt
