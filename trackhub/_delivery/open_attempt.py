"""The attempt that a delivery is at: its phase, and passing its records on."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Mapping

from trackhub._contract.data import RecordId, Status
from trackhub._contract.info import Identity
from trackhub._delivery.console import ConsolePace
from trackhub._delivery.cursor import AttemptCursor, Cursor
from trackhub._delivery.host import Host
from trackhub._delivery.instance import Instance
from trackhub._delivery.late_axes import LateAxes
from trackhub._journal.folder import RunFolder, source_name
from trackhub._journal.records import FILES, ROWS, Kind
from trackhub._journal.replay import Replay, RunSoFar

TURN_SECONDS = 1.0


class AttemptPhase(enum.Enum):
    FOLLOWING = enum.auto()
    """Records are passed on as they come."""
    REOPENING = enum.auto()
    """A reopened run has begun to train. A new instance must be opened, to be told the new command and commit."""
    CATCHING_UP = enum.auto()
    """The attempt is over with records still to send, and the tracker has been told its status ahead of them."""
    ENDING = enum.auto()
    """The tracker has been told of the end. Only uploads are left, unless a late record comes."""


class OpenAttempt:
    """One attempt on its way through one instance of the plugin."""

    def __init__(
        self, folder: RunFolder, number: int, identity: Identity, cursor: Cursor, instance: Instance
    ) -> None:
        self._folder = folder
        self.number = number
        self.identity = identity
        self.cursor = cursor
        self.attempt = cursor.attempts.setdefault(number, AttemptCursor())
        # An attempt that is opened after its end has had late records, and gets its end again after them.
        self._had_ended, self.attempt.ended = self.attempt.ended, False
        self.instance = instance
        self.replay = Replay(instance, cursor.so_far, self.attempt.so_far, identity.started)
        # A tracker that draws no axes has none to wait for.
        self._late_axes = LateAxes(cursor.so_far if instance.has("on_axes") else RunSoFar())
        self.console = ConsolePace(folder, number) if instance.has("on_console") else None
        self.phase = AttemptPhase.FOLLOWING
        self.uploads_at_end: tuple[bool, int] | None = None
        """How the uploads stood when the tracker was last told of the end."""
        self.uploads_acknowledged: tuple[int, str | None] = (0, None)
        self.unacknowledged = True

    @property
    def is_ending(self) -> bool:
        return self.phase is AttemptPhase.ENDING

    def feed(
        self,
        sizes: Mapping[str, int],
        host: Host,
        failed_at: int,
        has_done_enough: Callable[[int], bool],
        *,
        may_wait: bool,
    ) -> bool:
        """Pass on records until it is time to acknowledge. Return whether more can follow at once.

        With `may_wait`, a point whose axis may still come is left for a later turn.
        """
        attempt = self.attempt
        if attempt.seen == sum(sizes.values()):
            return False
        self.unacknowledged = True
        if self.is_ending:
            self.phase = AttemptPhase.FOLLOWING
        sources = {segment: source_name(self.identity, segment) for segment in sizes}
        # After a failure, any of the records that are fed again may be its cause. So records other than scalars
        # are acknowledged one by one, and the next retry repeats little.
        careful = self.cursor.seen < failed_at
        deadline = time.monotonic() + TURN_SECONDS
        fed = enough = False
        entries = self._folder.read(sizes, attempt.offsets, host.warn)
        for (record, segment, start, end), late_axes in self._late_axes.follow(entries, may_wait=may_wait):
            is_file = record.kind in FILES
            if attempt.has_earlier_environment and record.kind is Kind.TRAINS:
                self.phase = AttemptPhase.REOPENING
            is_due = is_file or enough or time.monotonic() > deadline or (careful and record.kind not in ROWS)
            if (fed and is_due) or (self.phase is AttemptPhase.REOPENING and host.hook_deadline is not None):
                self.replay.send_rows()
                attempt.seen = sum(attempt.offsets.values())
                return True
            if record.kind is Kind.END:
                attempt.ending = record.status, record.time
            elif record.kind is Kind.PROVENANCE and attempt.has_earlier_environment:
                attempt.held_provenance = RecordId(sources[segment], start)
            else:
                self.replay.feed(RecordId(sources[segment], start), record, late_axes)
            attempt.offsets[segment] = end
            if not self._had_ended:
                attempt.last_time = record.time
            fed, enough = True, has_done_enough(record.step)
        self.replay.send_rows()
        attempt.seen = sum((attempt.offsets if self._late_axes.is_waiting else sizes).values())
        return False

    def send_status_ahead(self, host: Host) -> None:
        """Send the status before the backlog: a scheduler may kill the worker, and leave the run looking alive."""
        if not self.instance.has("on_early_status"):
            return
        status, ended_at = self._ending_ahead()
        # "finished" waits if it can, so that whoever sees it can count on all the points being there.
        if status != "finished" or host.is_terminating:
            self.instance.call("on_early_status", status=status, time=ended_at)
            self.phase = AttemptPhase.CATCHING_UP

    def _ending_ahead(self) -> tuple[Status, float]:
        """How and when an attempt that is over ended, without reading the records before its last."""
        if end := self._folder.end_of(self.number):
            return end.status, end.time
        ended_at = self._folder.own_segment(self.number).stat().st_mtime
        return self._folder.status_without_end(self.number), ended_at
