"""Seeing to it that what a guest has logged reaches the trackers before its process is gone."""

from __future__ import annotations

import os
from pathlib import Path

from trackhub._base.messages import WarnOnce
from trackhub._journal.folder import RunFolder
from trackhub._run.ending.exit import open_runs
from trackhub._workers.guest_delivery import GuestDelivery

# By process and folder. A pool's worker unpickles the run anew for each task.
_of_copies: dict[tuple[int, Path], GuestDelivery] = {}


def delivery_of_copies(folder: RunFolder, warn: WarnOnce) -> GuestDelivery:
    """It finishes when the process exits, since a copy is seldom finished by the code that logs to it."""
    key = os.getpid(), folder.path
    if key not in _of_copies:
        new = _of_copies[key] = GuestDelivery(folder, warn)
        open_runs.add(id(new), lambda _: new.finish(waits_for_owner=False))
        open_runs.guard(id(new))
    return _of_copies[key]
