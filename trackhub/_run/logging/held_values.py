"""Values whose step is not certain yet. They are logged at their provisional steps unless they are withdrawn."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from trackhub._base.messages import WarnOnce
from trackhub._journal.frames import framed
from trackhub._journal.records import Kind
from trackhub._run.logging.recorder import Recorder
from trackhub._run.logging.timeline import Timeline
from trackhub._values.scalars import Normaliser

HeldValue = tuple[Any, int, float]
"""A value, its provisional step and its time."""
# This places the segment after all of the owner's records.
_MARK = framed((Kind.AFTER, 0.0, 0, None, {"offset": sys.maxsize}))


class HeldValues:
    """The numbers are also kept in a segment that readers see only once the owner is gone, as after `kill -9`."""

    def __init__(self, recorder: Recorder, timeline: Timeline, warn: WarnOnce) -> None:
        self._recorder, self._timeline = recorder, timeline
        self._normaliser = Normaliser(warn)
        self._values: dict[str, HeldValue] = {}
        self._frames: dict[str, bytes] = {}
        self._fd: int | None = None

    def update(self, changes: Mapping[str, HeldValue | None]) -> None:
        """Hold a value under each name. None withdraws that name's value."""
        recorder = self._recorder
        with recorder.lock:
            for name, held in changes.items():
                self._values.pop(name, None)
                self._frames.pop(name, None)
                if held:
                    value, step, time = self._values[name] = held
                    scalars, _ = self._normaliser.split({name: value})
                    self._frames[name] = framed((Kind.LOG, float(time), step, recorder.clock.epoch, scalars))
            if recorder.folder and recorder.is_owner and not recorder.closed:
                with contextlib.suppress(OSError):  # The journal's own writer reports a full disk.
                    if self._fd is None:
                        path = recorder.folder.held_segment(recorder.attempt)
                        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                    content = b"".join([_MARK, *self._frames.values()]) if self._frames else b""
                    os.ftruncate(self._fd, os.pwrite(self._fd, content, 0))

    def log(self) -> None:
        """Log the values at their provisional steps. The run's end calls this."""
        values, self._values, self._frames = self._values, {}, {}
        for name, (value, step, time) in values.items():
            self._timeline.log({name: value}, step, time)
        fd, self._fd = self._fd, None
        if fd is not None and self._recorder.folder:
            with contextlib.suppress(OSError):
                os.close(fd)
                self._recorder.folder.held_segment(self._recorder.attempt).unlink()
