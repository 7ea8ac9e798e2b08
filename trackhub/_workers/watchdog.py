"""Ending a worker that hangs. Time in which it only waits for a core does not count."""

from __future__ import annotations

import faulthandler
import os
import threading
import time
from collections.abc import Callable

from trackhub._workers.cores import seconds_waited

_PRECISION_SECONDS = 0.05


class Watchdog:
    def __init__(
        self, on_waited: Callable[[float], object], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.waited = 0.0
        """For how many seconds this process has waited for a core."""
        self._on_waited = on_waited
        self._clock = clock
        self._lock = threading.Lock()
        self._expires_at = float("inf")
        self._by_thread: dict[str, float] = {}

    def allow(self, seconds: float) -> None:
        with self._lock:
            expires_at = self._clock() + seconds
            # Arming starts a thread, which is a good part of an idle worker's CPU time.
            if abs(expires_at - self._expires_at) >= _PRECISION_SECONDS:
                self._expires_at = expires_at
                self._arm()

    def watch(self, every: float) -> None:
        while True:
            self.excuse(seconds_waited(os.getpid()))
            time.sleep(every)

    def excuse(self, by_thread: dict[str, float]) -> None:
        # The longest wait counts, since one thread may be waiting for another's GIL. A sum could outrun the clock.
        seconds = max((total - self._by_thread.get(name, 0) for name, total in by_thread.items()), default=0)
        if seconds < _PRECISION_SECONDS:
            return
        self._by_thread = by_thread
        self.waited += seconds
        with self._lock:
            self._expires_at += seconds
            if self._expires_at < float("inf"):
                self._arm()
        self._on_waited(seconds)

    def _arm(self) -> None:
        # This needs neither the GIL nor a living trainer, and leaves the hung stack in the log.
        faulthandler.dump_traceback_later(max(self._expires_at - self._clock(), 0.001), exit=True, file=2)
