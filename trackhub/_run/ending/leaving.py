"""Delivering what a forked or unpickled copy of a run has logged, before its process exits."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from trackhub._base.messages import WarnOnce
from trackhub._journal.folder import RunFolder
from trackhub._run.ending.exit import open_runs

if TYPE_CHECKING:
    from trackhub._workers.guest_delivery import GuestDelivery

# Copies share one delivery per process and folder, since a pool's worker unpickles the run for each task.
_of_copies: dict[tuple[int, Path], GuestDelivery] = {}


def delivery_of_copies(folder: RunFolder, warn: WarnOnce) -> GuestDelivery:
    """The delivery finishes when the process exits, since a copy is seldom finished by the code that logs to it."""
    from trackhub._workers.guest_delivery import GuestDelivery

    key = os.getpid(), folder.path
    if key not in _of_copies:
        new = _of_copies[key] = GuestDelivery(folder, warn)
        open_runs.add(id(new), lambda _: new.finish(waits_for_owner=False))
        open_runs.guard(id(new))
    return _of_copies[key]
