"""Calls whose values a device is still computing. A thread journals them, in order, as the values come."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from trackhub._base.messages import WarnOnce
from trackhub._run.logging.recorder import Recorder
from trackhub._values.computing import Computing
from trackhub._values.scalars import numbers_of

MOST_CALLS = 256
_IDLE_SECONDS = 5.0


class LateCall(NamedTuple):
    known: dict[str, float]
    """Numbers that are ready, but must not overtake an earlier value of their series that is still waiting."""
    computing: Computing | None
    step: int
    time: float
    epoch: int | None


class Backlog:
    def __init__(
        self,
        recorder: Recorder,
        write: Callable[[dict[str, float], int, float, int | None], None],
        warn: WarnOnce,
    ) -> None:
        self.names: set[str] = set()
        """The series that have had a value waiting since the backlog was last empty."""
        self._calls: deque[LateCall] = deque()
        self._recorder = recorder
        self._write = write
        self._warn = warn
        self._has_work = threading.Event()
        self._has_thread = False

    def take_followers(self, scalars: dict[str, float]) -> dict[str, float]:
        """Remove and return the numbers whose series has a value waiting."""
        if not self._recorder.is_owner:  # A forked process inherits the backlog, but the owner writes it.
            self.names = set()
        return {name: scalars.pop(name) for name in [*scalars] if name in self.names}

    def add(self, call: LateCall) -> None:
        """Queue a call, under the recorder's lock. If the backlog is full, this waits for the oldest call."""
        self._calls.append(call)
        self.names.update(call.known, call.computing.elements if call.computing else ())
        self._has_work.set()
        if not self._has_thread:
            with contextlib.suppress(RuntimeError):  # Python is shutting down, and `finish()` comes next.
                threading.Thread(target=self._work, name="trackhub-backlog", daemon=True).start()
                self._has_thread = True
        if len(self._calls) > MOST_CALLS:
            self._complete(self._calls[0])

    def wait(self) -> None:
        """Write all waiting calls in this thread, which may hold the recorder's lock or be in a signal handler."""
        if self._calls and self._recorder.is_owner:
            for call in list(self._calls):
                self._complete(call)

    def wait_at_most(self, seconds: float) -> None:
        """Wait, and then drop what is left, since the device may hang. Call this without the recorder's lock."""
        deadline = time.monotonic() + max(seconds, 1)
        while self._calls and self._has_thread and time.monotonic() < deadline:
            time.sleep(0.005)
        if not self._has_thread:
            self.wait()
        with self._recorder.lock:
            if self._calls:
                self._warn(
                    f"The device has not computed what was logged from step {self._calls[0].step} on, "
                    "so those values are left out."
                )
            self._calls.clear()
            self.names = set()

    def _work(self) -> None:
        while True:
            is_idle = not self._has_work.wait(_IDLE_SECONDS)
            with self._recorder.lock:
                call = self._calls[0] if self._calls else None
                if not call:
                    self._has_work.clear()
                    if is_idle:
                        self._has_thread = False
                        return
            if call:
                self._complete(call)

    def _complete(self, call: LateCall) -> None:
        scalars = call.known | (numbers_of(call.computing, self._warn) if call.computing else {})
        with self._recorder.lock:
            # Another thread may have waited for the same call.
            if self._calls and self._calls[0] is call:
                self._calls.popleft()
                self._write(scalars, call.step, call.time, call.epoch)
                if not self._calls:
                    self.names = set()
