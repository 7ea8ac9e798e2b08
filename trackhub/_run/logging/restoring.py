"""Putting a run's folder back when something removes it during the run, as `git clean` does."""

from __future__ import annotations

from collections.abc import Sequence

from trackhub._base.leases import Lease
from trackhub._base.messages import WarnOnce, describe, warn
from trackhub._journal import past
from trackhub._journal.folder import RunFolder, make_root
from trackhub._journal.writer import SegmentWriter
from trackhub._setup.targets import Target


class Restorer:
    def __init__(
        self,
        folder: RunFolder,
        attempt: int,
        lease: Lease,
        writer: SegmentWriter,
        targets: Sequence[Target],
        warn_once: WarnOnce,
    ) -> None:
        self.had_files = self.had_guests = False
        self._folder = folder
        self._attempt = attempt
        self._lease = lease
        self._writer = writer
        self._targets = targets
        self._warn_once = warn_once
        self._fingerprint = folder.fingerprint()
        self._had_attempts = len(folder.segments()) > 1
        self._had_past = self._has_past()

    def is_needed(self) -> bool:
        try:
            is_whole = self._writer.path.exists() and all(
                each.is_saved(self._folder) for each in self._targets
            )
            return not is_whole or self._lease.is_lost
        except OSError:
            return False

    def restore(self) -> None:
        """Put back the lease, segment and targets. Deliveries pause until then, and so never see a dead run."""
        folder, writer = self._folder, self._writer
        try:
            was_removed = not writer.path.exists()
            make_root(folder.path.parent)
            writer.path.parent.mkdir(parents=True, exist_ok=True)
            folder.keep_fingerprint(self._fingerprint)
            if self._lease.is_lost and not self._lease.regain():
                raise OSError("another process has taken its place")
            if was_removed:
                warn(self._describe(is_whole=writer.restore()))
            for target in self._targets:
                if not target.is_saved(folder):
                    target.save(folder)
        except OSError as error:
            self._warn_once(
                f"{folder.path} was removed, and cannot be put back ({describe(error)}). It is tried again. "
                "Unless that works, what the trackers lack of this run is lost.",
                key="restore",
            )

    def _has_past(self) -> bool:
        return past.SEGMENT in self._folder.segments().get(1, ())

    def _describe(self, *, is_whole: bool) -> str:
        has_older = any(number < self._attempt for number in self._folder.segments())
        lost_files = self.had_files and not any(self._folder.path.glob("files/*"))
        losses = {
            "the records so far": not is_whole,
            "the artifacts and checkpoints so far": lost_files,
            "the earlier attempts": self._had_attempts and not has_older,
            "the scalars of the run that it is a fork of": self._had_past and not self._has_past(),
            "anything logged by child processes that log no more": self.had_guests,
        }
        self._had_attempts, self.had_files = has_older, self.had_files and not lost_files
        gone = "; ".join(what for what, is_gone in losses.items() if is_gone)
        outcome = (
            f"Gone, except where a tracker already has them: {gone}."
            if gone
            else "It has every record again."
        )
        return (
            f"{self._folder.path} was removed during the run, and has been put back. {outcome} "
            f"To see what the trackers hold, run trackhub verify {self._folder.path.name} after the run."
        )
