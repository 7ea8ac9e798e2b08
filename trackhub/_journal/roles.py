"""The processes that have joined a run. Each role has a folder, which holds their consoles and their leases.

That folder is laid out like a run's, with a number for each process where a run has one for each attempt.
"""

from __future__ import annotations

import contextlib
import itertools

import msgspec

from trackhub._base.leases import Lease
from trackhub._contract.data import Status
from trackhub._journal.folder import RunFolder


class Joiner(msgspec.Struct, frozen=True, omit_defaults=True):
    """One process that has joined. It is the body of a `JOINED` record."""

    role: str
    number: int
    status: Status | None = None
    """How the process ended, or None if it has not left the run yet."""
    traceback: str | None = None


def folder_of(run: RunFolder, role: str) -> RunFolder:
    return RunFolder(run.path / "roles" / role)


def is_joined(run: RunFolder) -> bool:
    """Whether a process that has joined is still running."""
    return any(RunFolder(path).is_live() for path in run.path.glob("roles/*"))


def enter(run: RunFolder, role: str) -> tuple[Joiner, Lease]:
    """Take the role's next number, and hold its lease. Raises `OSError`."""
    folder = folder_of(run, role)
    folder.own_segment(1).parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(max(folder.segments(), default=0) + 1):
        with contextlib.suppress(FileExistsError):
            folder.own_segment(number).touch(exist_ok=False)
            break
    lease = folder.owner_lease(number)
    lease.acquire(patience=1)
    return Joiner(role, number), lease
