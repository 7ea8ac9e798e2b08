"""When a tracker gets the console."""

from __future__ import annotations

import time

from trackhub._journal.console import signature
from trackhub._journal.folder import RunFolder

_SHORTEST_SECONDS = 5.0
_LONGEST_SECONDS = 60.0
_BYTES_PER_SECOND = 10_000


class ConsolePace:
    """A tracker may upload the whole text each time, so a long console is sent less often than a short one."""

    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder = folder
        self._attempt = attempt
        self._sent: tuple[int, int] | None = None
        self._next_at = 0.0

    def is_due(self, *, over: bool) -> bool:
        if not over and time.monotonic() < self._next_at:
            return False
        now = signature(self._folder, self._attempt, sent_only=True)
        if now is None or (now == self._sent and not over):
            self._next_at = time.monotonic() + 1
            return False
        self._sent = now
        pause = min(max(now[0] / _BYTES_PER_SECOND, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self._next_at = time.monotonic() + pause
        return True
