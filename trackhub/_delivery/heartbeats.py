"""The files that are touched to say that a delivery is at work, or that another process is waiting for it."""

from __future__ import annotations

import contextlib
import math
import time

from trackhub._journal.folder import RunFolder
from trackhub._journal.frames import fresh_facts
from trackhub._setup.targets import Target

_WORKING_SECONDS = 10.0
_AWAITED_SECONDS = 1.5
_LONGEST_STANDSTILL_SECONDS = 300.0


class Heartbeat:
    """A file that one process keeps touching. Readers look only for changes, so the nodes' clocks need not agree."""

    def __init__(self, run: RunFolder, target: Target, name: str, lasts: float) -> None:
        self._path, self._lasts = target.folder_in(run) / name, lasts
        self._seen, self._seen_at = self._version(), -math.inf

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()

    def is_beating(self) -> bool:
        if (version := self._version()) != self._seen:
            self._seen, self._seen_at = version, time.monotonic()
        return time.monotonic() < self._seen_at + self._lasts

    def _version(self) -> int:
        try:
            return fresh_facts(self._path).st_mtime_ns if self._path.is_file() else 0
        except OSError:
            return 0


class Heartbeats:
    def __init__(self, run: RunFolder, target: Target) -> None:
        self.awaited = Heartbeat(run, target, "awaited", _AWAITED_SECONDS)
        """A guest is waiting, so the delivery should not give way to the trainer."""
        self.working = Heartbeat(run, target, "working", _WORKING_SECONDS)
        """The delivery has no fault, and is in the middle of something, such as importing an SDK."""
        self._reach, self._reached_at = 0, time.monotonic()

    def is_holder_busy(self, reach: int) -> bool:
        """Whether the process that holds the delivery's lock is at work, although its progress stays at `reach`.

        A process that hangs can go on beating, so the heartbeat is believed only for a limited time.
        """
        if reach != self._reach:
            self._reach, self._reached_at = reach, time.monotonic()
        return self.working.is_beating() and time.monotonic() < self._reached_at + _LONGEST_STANDSTILL_SECONDS
