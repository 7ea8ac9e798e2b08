"""What the process that delivers a run and those that wait for it tell each other, by touching a file."""

from __future__ import annotations

import contextlib
import math
import time

from trackhub._journal.folder import RunFolder
from trackhub._journal.frames import fresh_facts
from trackhub._setup.targets import Target

_WORKING_SECONDS = 10.0
_AWAITED_SECONDS = 1.5
_LONGEST_EXCUSE_SECONDS = 300.0


class Sign:
    """Only changes count, so the clocks of two nodes need not agree."""

    def __init__(self, run: RunFolder, target: Target, name: str, lasts: float) -> None:
        self._path, self._lasts = target.folder_in(run) / name, lasts
        self._seen, self._seen_at = self._version(), -math.inf

    def show(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()

    def is_shown(self) -> bool:
        if (version := self._version()) != self._seen:
            self._seen, self._seen_at = version, time.monotonic()
        return time.monotonic() < self._seen_at + self._lasts

    def _version(self) -> int:
        try:
            return fresh_facts(self._path).st_mtime_ns if self._path.is_file() else 0
        except OSError:
            return 0


class Signs:
    def __init__(self, run: RunFolder, target: Target) -> None:
        self.awaited = Sign(run, target, "awaited", _AWAITED_SECONDS)
        """A guest is waiting, so the delivery should not give way to the trainer."""
        self.working = Sign(run, target, "working", _WORKING_SECONDS)
        """The delivery has no fault, and is in the middle of something, such as importing an SDK."""
        self._reach, self._reached_at = 0, time.monotonic()

    def excuses_holder(self, reach: int) -> bool:
        """Whether another process's delivery has good reason to stay at `reach`. A hang has none for long."""
        if reach != self._reach:
            self._reach, self._reached_at = reach, time.monotonic()
        return self.working.is_shown() and time.monotonic() < self._reached_at + _LONGEST_EXCUSE_SECONDS
