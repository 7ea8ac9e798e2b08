"""What has become of the processes that joined a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

from trackhub._base.public import public
from trackhub._contract.data import Status
from trackhub._journal.console import console_of
from trackhub._journal.folder import RunFolder
from trackhub._journal.roles import Joiner, folder_of


@public("trackhub")
class RecordedRole:
    """The processes that have joined a run under one role."""

    def __init__(self, run: RunFolder, joiners: Sequence[Joiner]) -> None:
        self._folder = folder_of(run, joiners[0].role)
        self.statuses: Sequence[Status | Literal["running"]] = tuple(
            each.status or ("running" if self._folder.is_live(each.number) else "killed") for each in joiners
        )
        """The status of each process, in the order in which they joined."""
        self.errors: Sequence[str] = tuple(each.traceback for each in joiners if each.traceback)
        """The traceback of each process that an exception ended."""

    @cached_property
    def console(self) -> str:
        """What the processes had printed when this was first read, one process after the other."""
        return console_of(self._folder)


def by_role(run: RunFolder, joiners: Iterable[Joiner]) -> dict[str, RecordedRole]:
    groups: dict[str, list[Joiner]] = {}
    for joiner in sorted(joiners, key=lambda each: (each.role, each.number)):
        groups.setdefault(joiner.role, []).append(joiner)
    return {role: RecordedRole(run, group) for role, group in groups.items()}
