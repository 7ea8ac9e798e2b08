"""Writing each record to the journal, and then passing it to the callbacks and the inline trackers."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from trackhub._base.leases import Lease
from trackhub._base.messages import WarnOnce
from trackhub._contract.data import Status
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind, Record
from trackhub._journal.replay import RunSoFar
from trackhub._journal.roles import Joiner
from trackhub._journal.status import at_end
from trackhub._journal.writer import SegmentWriter
from trackhub._run.ending.leaving import delivery_of_copies
from trackhub._run.logging.clock import Clock
from trackhub._run.logging.guest import MOVES, Guest, Leader, follow
from trackhub._run.logging.local_plugins import LocalPlugins
from trackhub._run.logging.restoring import Restorer
from trackhub._run.ranks import detect_rank
from trackhub._setup.targets import Target
from trackhub._workers.trackers import Trackers

_SO_FAR = (Kind.PARAMS, Kind.SUMMARY, Kind.AXES, Kind.REWIND)


class Recorder:
    """Call `write()` under `lock`, and then `settle()` outside it, so that no hook runs while the lock is held."""

    def __init__(self, warn: WarnOnce) -> None:
        self.lock = threading.RLock()
        self.clock = Clock()
        self.folder: RunFolder | None = None
        """None when nothing is stored: tracking is off, or this is not rank 0."""
        self.attempt = 0
        self.plugins: LocalPlugins | None = None
        self.trackers: Trackers | None = None
        self.is_owner = True
        self.has_copies = False
        """Whether the run has been forked or pickled."""
        self.closed = False
        self.failure_counts = False
        """Whether a failure or a kill becomes the run's status even if this attempt never trained."""
        self.leader: Leader | None = None
        """The process whose step a guest follows, until the guest counts a step or an epoch itself."""
        self.joiner: Joiner | None = None
        """Set in a process that has joined, and in its copies. These leave params, epochs and status to the owner."""
        self.guest: Guest | None = None
        """Set once a process other than the owner has written."""
        self.so_far = RunSoFar()
        """The params and the summary, those of earlier attempts included."""
        self.after_restoring: Callable[[], object] | None = None
        self._warn = warn
        self._writer: SegmentWriter | None = None
        self._ownership: Lease | None = None
        self._restorer: Restorer | None = None
        self._newest_attempt = 0
        _leaders[self] = None

    @property
    def needs_values(self) -> bool:
        """Whether anything will read the logged values. If not, there is no need to wait for a tensor's device."""
        return bool(self.folder_written_to() or (self.plugins and self.plugins.need_values))

    @property
    def _open_writer(self) -> SegmentWriter | None:
        return self.guest.writer if self.guest else self._writer

    def folder_written_to(self) -> RunFolder | None:
        if self.folder and not (self.is_owner or self.guest):
            self._leave_recording_to_rank_zero()
        return self.folder

    def own(self, folder: RunFolder) -> None:
        self.attempt, self._ownership, self._writer = folder.begin_attempt(self._warn)
        self.folder = folder

    def guard_folder(self, targets: Sequence[Target]) -> None:
        if self.folder and self._ownership and self._writer:
            self._restorer = Restorer(
                self.folder, self.attempt, self._ownership, self._writer, targets, self._warn
            )
            self._ownership.after_beat = self.restore_folder

    def restore_folder(self) -> None:
        # Check outside the lock, so that a slow disk does not hold up a step.
        if self._restorer and self._restorer.is_needed():
            with self.lock:
                if self._restorer:
                    self._restorer.restore()
            if self.after_restoring:
                self.after_restoring()

    def note_snapshot(self) -> None:
        with self.lock:
            if self._restorer:
                self._restorer.had_files = True

    def leader_of_copies(self) -> Leader | None:
        """Note that the run is being forked or pickled, and return the leader whose step the copy should follow."""
        self.has_copies = True
        if self._restorer:
            self._restorer.had_guests = True
        with contextlib.suppress(OSError):
            if not self.leader and (writer := self._open_writer):
                return Leader(writer.path.name, writer.size)
        return self.leader

    def follow_leader(self) -> None:
        if self.leader and self.folder:
            with self.lock:
                self._keep_up()
                if self.leader:
                    self.leader = follow(
                        self.leader, self.folder.own_segment(self.attempt).parent, self.clock
                    )

    def position(self) -> int:
        if self.leader:
            self.follow_leader()
        return self.clock.position

    def withdraw(self) -> None:
        """Leave no trace of an attempt that could not start."""
        if self.folder and self._writer and self._ownership:
            self._writer.abandon()
            self.folder.remove_attempt(self.attempt)
            self._ownership.release()

    def become_guest(self, leader: Leader | None) -> None:
        """Carry on in a process other than the owner. The callbacks and the trackers stay with the owner."""
        if writer := self._open_writer:
            writer.abandon()
        self.lock = threading.RLock()
        self.is_owner, self.has_copies, self.leader, self.guest = False, True, leader, None
        self._writer = self._ownership = self._restorer = self.plugins = self.trackers = None

    def write(
        self, kind: Kind, body: dict[str, Any], step: int | None = None, when: float | None = None
    ) -> None:
        self.append(kind, body, self.position() if step is None else step, when)
        if kind in _SO_FAR and not self.closed:
            self.so_far.follow(Record(kind, 0.0, 0, None, body))

    def append(self, kind: Kind, body: dict[str, Any], step: int, when: float | None) -> None:
        """The part of `write()` that values need. `when` is their time, if that is not now."""
        begun = self.clock.epochs_begun
        fields = (
            kind,
            time.time() if when is None else float(when),
            step,
            begun - 1 if begun else None,
            body,
        )
        if self._writer:
            self._writer.append(fields)
        elif self.closed:
            self._warn(
                "The run has finished, so later calls are left out. To add to it, use trackhub.join()."
            )
            return
        elif self.folder and (guest := self.guest or self._begin_as_guest()):
            guest.trains |= kind in MOVES and not self.joiner
            self._keep_up()
            guest.append(self.attempt, fields)
        if self.plugins:
            self.plugins.enqueue(Record(*fields))

    def append_late(self, record: Record) -> None:
        """Write a record that belongs to an earlier call. Only the owner may call this, and under `lock`."""
        self.write_without_callbacks(record)
        if self.plugins:
            self.plugins.enqueue(record)

    def write_for_trackers(self, kind: Kind, body: dict[str, Any]) -> None:
        """Write a record from any thread. It may come at any moment, so it has no step, and callbacks never see it."""
        self.write_without_callbacks(Record(kind, time.time(), 0, None, body))

    def write_without_callbacks(self, record: Record) -> None:
        with self.lock:
            if self._writer:
                self._writer.append((record.kind, record.time, record.step, record.epoch, record.body))

    def settle(self, *, wait: bool = True) -> None:
        if self.plugins:
            self.plugins.drain(wait=wait)
        if self.trackers and self.trackers.need_each_call:
            self.trackers.after_call()

    def emit(self, kind: Kind, body: dict[str, Any]) -> None:
        with self.lock:
            self.write(kind, body)
        self.settle(wait=False)

    def sync(self) -> None:
        self.restore_folder()
        with self.lock:
            if writer := self._open_writer:
                writer.sync()

    def close(self, status: Status) -> None:
        self.restore_folder()
        with self.lock:
            if self.is_owner:
                self.write(Kind.END, {"status": self.final_status(status)})
            self.closed = True
            if writer := self._open_writer:
                writer.close()
            if self._ownership:
                self._ownership.release()
            self._writer = self._ownership = self._restorer = None

    def final_status(self, status: Status) -> Status:
        """An attempt that only added to the run ends with the status that it found."""
        kept = None
        with contextlib.suppress(OSError):
            if self.attempt > 1 and self.folder and self._writer and not self._writer.loss.records:
                kept = self.folder.prior_outcome(self.attempt)
        return at_end(status, kept, failure_counts=self.failure_counts)

    def _leave_recording_to_rank_zero(self) -> None:
        # The rank is looked at this late since a spawned process sets up its group after it has got the run.
        if self.folder and not self.joiner and detect_rank(lambda _: None) != 0:
            self.folder = None

    def _begin_as_guest(self) -> Guest | None:
        self._leave_recording_to_rank_zero()
        if self.folder:
            self.guest = Guest(
                self.folder, self.joiner, delivery_of_copies(self.folder, self._warn), self._warn
            )
        return self.guest

    def _keep_up(self) -> None:
        """Move a guest to the new attempt if the run was resumed. A copy that trains is replaced, so it stays."""
        folder, newest = self.folder, max(self._newest_attempt, self.attempt)
        if not folder or (self.guest and self.guest.trains):
            return
        with contextlib.suppress(OSError):
            if folder.own_segment(newest + 1).exists():
                self._newest_attempt = max(
                    filter(folder.identity_as_written, folder.segments()), default=newest
                )
                if (attempt := folder.attempt_to_join(self._newest_attempt)) > self.attempt:
                    self.attempt = attempt
                    self.leader = self.leader and Leader(folder.own_segment(attempt).name, 0)


_leaders: weakref.WeakKeyDictionary[Recorder, Leader | None] = weakref.WeakKeyDictionary()
"""Every recorder of this process. During a fork, the value is the leader that the recorder's copy will follow."""


def _before_fork() -> None:
    for recorder in list(_leaders):
        _leaders[recorder] = recorder.leader_of_copies()


def _after_fork() -> None:
    for recorder, leader in list(_leaders.items()):
        recorder.become_guest(leader)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
