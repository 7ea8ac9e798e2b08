"""Getting a guest's records to the trackers. The owner's workers do that until it ends, and then the guest's own."""

from __future__ import annotations

import contextlib
import threading

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import WarnOnce
from trackhub._contract.data import RecordId
from trackhub._delivery.cursor import AttemptCursor, Cursor
from trackhub._delivery.heartbeats import Heartbeats
from trackhub._delivery.progress import DeliveryPhase
from trackhub._delivery.state import DeliveryState
from trackhub._journal.folder import RunFolder
from trackhub._journal.frames import fresh_size
from trackhub._journal.roles import Joiner
from trackhub._journal.writer import SegmentWriter
from trackhub._setup import settings as _settings
from trackhub._setup.targets import Target, saved_targets, unmasked
from trackhub._workers.handles import Handle
from trackhub._workers.pool import WorkerHandle
from trackhub._workers.process import Context, reserve_standard_streams
from trackhub._workers.trackers import describe_pending
from trackhub._workers.waiting import wait

CATCH_UP_SECONDS = 30.0
"""How often a guest that outlives the owner delivers. Each time, the trackers open the run again."""

Written = list[tuple[int, str, int]]
"""The attempt, the name and the size of each segment."""


class GuestDelivery:
    def __init__(self, folder: RunFolder, warn: WarnOnce) -> None:
        self.writers: dict[tuple[int, Joiner | None], SegmentWriter] = {}
        """By attempt and role. Copies of a run share a writer, since a process pool unpickles a copy for each task."""
        self._folder = folder
        self._warn = warn
        self._stopped = threading.Event()
        self._catching_up: dict[str, _GuestHandle] = {}
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            threading.Thread(target=self._catch_up, name="trackhub-guest", daemon=True).start()

    def wait(self, limit: float | None) -> dict[str, DeliveryState]:
        handles = self._handles()
        self._wait(handles, limit)
        return {handle.target.name: handle.state(None) for handle in handles}

    def finish(self, *, waits_for_owner: bool) -> dict[str, DeliveryState]:
        """Wait for the deliveries. Without `waits_for_owner`, skip those that the owner's workers will complete."""
        if waits_for_owner:
            self._stopped.set()
        handles = self._handles()
        # Never wait for an inline tracker. It advances only when the owner logs, and the owner may be waiting for us.
        awaited = [
            each
            for each in handles
            if not each.has_owner or (waits_for_owner and not each.target.choice.inline)
        ]
        self._wait(awaited, None)
        for handle in awaited:
            if not handle.progress.done:
                handle.give_up()
                way = "The trainer goes on sending it." if handle.has_owner else None
                self._warn(f"{describe_pending(handle)} {way or f'To send it, run: {handle.sync_command()}'}")
        return {handle.target.name: handle.state(None) for handle in handles}

    def _wait(self, handles: list[_GuestHandle], limit: float | None) -> None:
        if handles:
            patience = _settings.load(dir=self._folder.path.parent).timeout if limit is None else limit
            goals = [(handle, None) for handle in handles]
            wait(goals, patience=patience, limit=float("inf") if limit is None else limit)

    def _handles(self) -> list[_GuestHandle]:
        paths = [(attempt, writer.path) for (attempt, _), writer in list(self.writers.items())]
        written = [(attempt, path.name, fresh_size(path)) for attempt, path in paths if path.exists()]
        return [
            _GuestHandle(self._folder, target, self._warn, own)
            for target in saved_targets(self._folder, self._warn)
            if (own := [each for each in written if each[0] <= target.last_attempt])
        ]

    def _catch_up(self) -> None:
        """Deliver regularly once the owner has ended, since a guest can live on for days and then be killed."""
        while not self._stopped.wait(CATCH_UP_SECONDS):
            with contextlib.suppress(OSError, SetupError):  # The wait at the end reports it.
                for handle in self._handles():
                    earlier = self._catching_up.get(handle.target.name)
                    if not (handle.has_owner or (earlier and earlier.is_sending)):
                        self._catching_up[handle.target.name] = handle
                        handle.nudge()


class _GuestHandle(Handle):
    """Watches the cursor while the owner is open, and then starts a delivery of its own."""

    def __init__(self, folder: RunFolder, target: Target, warn: WarnOnce, written: Written) -> None:
        super().__init__(folder, target, warn)
        self._written = written
        self._heartbeats = Heartbeats(folder, target)
        self._own: WorkerHandle | None = None
        self._uploads_ahead: set[RecordId] | None = None
        """The uploads that were pending when the tracker had acknowledged the guest's last record."""

    @property
    def has_owner(self) -> bool:
        return not self._own and self.folder.is_open(self.target.last_attempt)

    @property
    def is_sending(self) -> bool:
        return bool(self._own and not (self._own.progress.done or self._own.progress.refused))

    def nudge(self) -> None:
        if self._own:
            self._own.nudge()
            self.progress = self._own.progress
            return
        # Load the target again, since a resumed attempt may have replaced it.
        saved = (each for each in saved_targets(self.folder, self._warn) if each.name == self.target.name)
        self.target = next(saved, self.target)
        has_owner, cursor = self.has_owner, Cursor.load(self.folder, self.target)
        self._follow(cursor, has_owner)
        if self.progress.done:
            return
        if has_owner:
            self._heartbeats.awaited.beat()
        elif self.target.fingerprint != self.folder.fingerprint():
            # The stored options of a moved run are not trusted, so the user must say where it goes now.
            self.progress.phase, self.progress.error = DeliveryPhase.REFUSED, "the run has moved"
        else:
            reserve_standard_streams()
            settings = _settings.load(dir=self.folder.path.parent)
            target = unmasked(self.target, settings.file_options)
            target = msgspec.structs.replace(
                target, choice=msgspec.structs.replace(target.choice, inline=False)
            )
            self._own = WorkerHandle(self.folder, target, self._warn, Context.current(), settings.timeout)

    def is_working(self) -> bool:
        return self._own.is_working() if self._own else self._heartbeats.is_holder_busy(self.progress.reach)

    def give_up(self) -> None:
        if self._own:
            self._own.give_up()

    def _follow(self, cursor: Cursor, has_owner: bool) -> None:
        progress, pending = self.progress, {each.id for each in cursor.uploads}
        progress.link, progress.rejected = cursor.link, cursor.rejected
        if self._uploads_ahead is None:
            progress.acknowledged = cursor.seen
            if not all(self._has(cursor, has_owner, *each) for each in self._written):
                return
            self._uploads_ahead = pending
        progress.pending_uploads = len(self._uploads_ahead & pending)
        progress.completed_uploads, progress.upload_error = (
            len(self._uploads_ahead - pending),
            cursor.upload_error,
        )
        if not progress.pending_uploads:
            progress.phase = DeliveryPhase.DONE

    def _has(self, cursor: Cursor, has_owner: bool, number: int, segment: str, size: int) -> bool:
        attempt = cursor.attempts.get(number, AttemptCursor())
        if has_owner and attempt.ended and number < self.target.last_attempt:
            return True  # The run was resumed meanwhile. The record is delivered when the new attempt ends.
        return attempt.offsets.get(segment, 0) >= size and (has_owner or attempt.ended)
