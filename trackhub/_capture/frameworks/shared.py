"""An attached adapter's run, which it shares with the script's own loggers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from trackhub._capture import session as _session
from trackhub._capture.state import Origin
from trackhub._capture.stream import Stream
from trackhub._journal.status import status_after
from trackhub._run.run import Run
from trackhub.integrations._shared.tracking import State, Tracking


class SharedTracking(Tracking):
    """A `Tracking` whose run is opened and ended by capture. The adapter treats that run as the user's."""

    def __init__(self, framework: str) -> None:
        super().__init__(None, {})
        self.owns_run = False
        self._framework = framework
        self._key = f"{framework}:{os.urandom(8).hex()}"
        self._stream: Stream | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._stream and self.run and self.run is self._stream.captured.run)

    def announce(self, saved_state: Callable[[], State | None] = lambda: None, **facts: Any) -> Stream:
        """Open a stream for the training, so that the trainer's own loggers join its run, even if they log first."""
        if not self._stream:
            origin = Origin(tracker=self._framework, key=self._key, resumes=True, is_framework=True)
            origin.saved_state = lambda: saved_state() or self._closed_at
            self._stream = _session.launched().join(origin)
        self._stream.origin.facts |= facts
        return self._stream

    def open(self, *, resume: State | None = None, **defaults: Any) -> Run:
        if not (self.run and self.is_open):
            self.run = self.announce(**defaults).captured.open(resume)
        return self.run

    def begin(self, **arguments: Any) -> Run:
        run = super().begin(**arguments)
        self.announce().count(f"{self._framework} training", 1)
        return run

    def claim(self, names: Iterable[str]) -> None:
        """Note that the adapter logs these series, so that copies from the trainer's own loggers are dropped."""
        self.announce().captured.claimed.update(names)

    def reach(self, step: int) -> None:
        if self._stream and self._stream.captured.deferred:
            self._stream.captured.reach(step)

    def release(self) -> None:
        """Add the deferred trackers, now that the trainer's own loggers have all started."""
        if self._stream and self._stream.captured.deferred:
            self._stream.captured.release()

    def close(self, error: BaseException | None = None) -> None:
        stream, self._stream = self._stream, None
        if stream:
            if self.run:
                self.run.extras = {}  # The run outlasts the training, and must not keep its model alive.
            stream.end((status_after(error), error))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stream": None, "run": None}
