"""The moment at which an attempt begins to train: it takes over the run's status, and its rewind takes effect.

Until then the attempt only adds to the run, so a script that scores an early checkpoint hides nothing.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

import msgspec

from trackhub._base.locks import locked
from trackhub._journal import snapshots
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind, Record
from trackhub._run.logging.clock import Clock
from trackhub._run.logging.recorder import Recorder
from trackhub._run.logging.shared_rankings import SharedRankings


class PendingRewind(msgspec.Struct, frozen=True):
    clock: Clock
    step: int
    token: str = msgspec.field(default_factory=lambda: os.urandom(4).hex())
    """Identifies this rewind among the run's forked and unpickled copies. Only the first to train may write it."""


class Pending(msgspec.Struct):
    """The changes to the run that take effect only once the attempt trains."""

    status: bool = False
    """The run still has the status of an earlier attempt."""
    rewind: PendingRewind | None = None
    stop_reason: bool = False
    """The summary has the reason for which an earlier attempt stopped."""


class TrainingStart:
    def __init__(self, recorder: Recorder, pending: Pending, rankings: SharedRankings, furthest: int) -> None:
        self.pending = pending
        self.is_awaited = pending != Pending()
        self.furthest = furthest
        """The highest step at which the run is known to hold anything."""
        self._recorder = recorder
        self._rankings = rankings
        self._stood_at = 0
        """The step that the run is at until the rewind takes effect."""

    def go_back_to(self, clock: Clock, step: int, stood_at: int) -> None:
        """Have the next training take back what lies after `step`, if anything does."""
        if not self.pending.rewind:
            self._stood_at = stood_at
        clock = msgspec.structs.replace(clock, loop_starts=[*clock.loop_starts])
        self.pending.rewind = PendingRewind(clock, step) if self.furthest > step else None
        self.pending.stop_reason = "stop_reason" in self._recorder.so_far.summary
        self.is_awaited = True
        if self.pending.rewind:
            self._lead_guests_to(max(step, 0), clock.epoch)

    def end(self) -> None:
        """If the attempt ends without having trained, send joined processes back to the run's earlier step."""
        if self.pending.rewind:
            self._lead_guests_to(self._stood_at, None)

    def announce(self) -> None:
        """Take over the status now, since the job may have no step left. With a rewind pending, wait for a step."""
        if not self.pending.rewind:
            self.take_status()

    def take_status(self) -> None:
        if self.pending.status:
            self.pending.status = False
            self._recorder.write(Kind.TRAINS, {})

    def begin(self) -> None:
        """Apply the pending changes. Call this under the recorder's lock, before the clock moves."""
        self.take_status()
        pending, self.pending, self.is_awaited = self.pending, Pending(), False
        if pending.rewind:
            self._take_back(pending.rewind)
        if pending.stop_reason:
            # Most trackers cannot delete from a summary.
            self._recorder.write(Kind.SUMMARY, {"stop_reason": "none"})

    def _lead_guests_to(self, step: int, epoch: int | None) -> None:
        self._recorder.write_without_callbacks(Record(Kind.POSITION, time.time(), step, epoch, {}))

    def _take_back(self, rewind: PendingRewind) -> None:
        recorder, step = self._recorder, rewind.step
        self.furthest = step
        with self._claim(rewind) as is_first, self._rankings.changing() as checkpoints:
            if not is_first:
                return
            gone = checkpoints.take_back(step)
            body = msgspec.to_builtins(rewind.clock)
            if gone.rankings:
                body |= {"slots": gone.slots, "summary": gone.summary}
            recorder.write(Kind.REWIND, body, step)
            for ranking in gone.rankings:
                self._rankings.record(ranking, has_new_best=True, step=step)
        if recorder.folder:
            with contextlib.suppress(OSError):
                for record in _counted_while_rewind_waited(recorder.folder, recorder.attempt):
                    if record.step > step:
                        recorder.write_without_callbacks(record)
        if gone.files and recorder.folder and not recorder.closed:
            recorder.sync()
            snapshots.discard(gone.files, None, recorder.folder.path)

    @contextlib.contextmanager
    def _claim(self, rewind: PendingRewind) -> Iterator[bool]:
        """Yield whether this copy is the first to write the rewind. A second would take back what the first logged."""
        recorder, is_first = self._recorder, True
        with contextlib.ExitStack() as stack:
            if recorder.has_copies and (folder := recorder.folder_written_to()):
                with contextlib.suppress(OSError):
                    own = folder.own_segment(recorder.attempt)
                    stack.enter_context(locked(own.with_suffix(".rewinding")))
                    note = own.with_suffix(f".rewound-{rewind.token}")
                    is_first = not note.exists()
                    note.touch()
            yield is_first


def _counted_while_rewind_waited(folder: RunFolder, attempt: int) -> list[Record]:
    """Return what joined processes that count their own steps logged while the last rewind was pending.

    The rewind takes those values back along with the old ones, so the caller logs them again.
    """
    sizes = folder.segments().get(attempt, {})
    counting: set[str] = set()
    values: list[Record] = []
    waits = False
    for record, segment, _, _ in folder.read(sizes, {}, lambda _: None) if len(sizes) > 1 else ():
        if record.kind is Kind.COUNTS:
            counting.add(segment)
        elif record.kind is Kind.POSITION and not waits:
            values, waits = [], True
        elif record.kind is Kind.REWIND:
            waits = False
        elif waits and segment in counting and record.kind in (Kind.LOG, Kind.MEDIA):
            values.append(record)
    return values
