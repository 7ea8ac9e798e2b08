"""How much of a run one tracker has acknowledged."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from trackhub._base.files import without_fsync, write_atomically
from trackhub._base.locks import locked
from trackhub._contract.data import RecordId, Status
from trackhub._delivery.state import DeliveryState
from trackhub._journal.folder import RunFolder, segment_name
from trackhub._journal.replay import AttemptSoFar, RunSoFar, Version
from trackhub._setup.targets import Target


class AttemptCursor(msgspec.Struct):
    offsets: dict[str, int] = {}
    seen: int = 0
    """How many bytes have been dealt with. Unlike the offsets, this counts a half-written last record."""
    ending: tuple[Status, float] | None = None
    last_time: float = 0.0
    ended: bool = False
    so_far: AttemptSoFar = msgspec.field(default_factory=AttemptSoFar)
    has_earlier_environment: bool = False
    """Whether trackers are shown the run's earlier command and commit, as they are until a reopened run trains."""
    held_provenance: RecordId | None = None
    """The record of the packages and the diff, which is held back until the attempt trains."""
    console: int = 0
    """The position in the attempt's console up to which the tracker has it."""


class Upload(msgspec.Struct, omit_defaults=True, eq=False):
    """A file or rich value that the cursor has passed, and that the tracker does not hold yet."""

    attempt: int
    id: RecordId
    label: str
    version: Version | None = None
    """None for a rich value, which is read from the journal again when its turn comes."""
    overruns: int = 0
    """How often the upload has run out of time. Each overrun doubles its time limit."""
    work: str | None = None
    """The JSON given to `run.defer()`, if the upload is deferred work."""
    is_console: bool = False
    table: str | None = None
    """The table's name, if the upload is the whole of a growing table."""


class Cursor(msgspec.Struct):
    location: str
    fingerprint: str
    attempts: dict[int, AttemptCursor] = {}
    so_far: RunSoFar = msgspec.field(default_factory=RunSoFar)
    state: dict[str, Any] = {}
    link: str | None = None
    rejected: int = 0
    uploads: list[Upload] = []
    upload_error: str | None = None

    @classmethod
    def load(cls, run: RunFolder, target: Target) -> Cursor:
        """A cursor that is missing, damaged or about another place is no error: delivery starts over."""
        try:
            cursor = cls.decode((target.folder_in(run) / "cursor.json").read_bytes())
            if (cursor.location, cursor.fingerprint) == (target.location, target.fingerprint):
                return cursor
        except (FileNotFoundError, ValueError, msgspec.ValidationError):
            pass
        return cls(target.location, target.fingerprint)

    @classmethod
    def decode(cls, data: bytes) -> Cursor:
        return msgspec.convert(json.loads(data), cls, str_keys=True)

    def encode(self) -> bytes:
        # msgspec would write a NaN in the summary as null.
        return json.dumps(msgspec.to_builtins(self)).encode()

    def save(self, run: RunFolder, target: Target) -> None:
        write_cursor(self.encode(), run, target)

    def forget_removed(self, segments: Mapping[int, Mapping[str, int]]) -> None:
        """Stop waiting for what was removed with the run's folder. Keep the offsets: a guest may restore a segment."""
        self.attempts = {number: each for number, each in self.attempts.items() if number in segments}
        for number, attempt in self.attempts.items():
            attempt.seen = sum(attempt.offsets.get(name, 0) for name in segments[number])
        left = [
            each
            for each in self.uploads
            if segment_name(each.attempt, each.id) in segments.get(each.attempt, ())
            or each.version
            or each.is_console
        ]
        self.uploads, self.rejected = left, self.rejected + len(self.uploads) - len(left)

    @staticmethod
    def discard(run: RunFolder, target: Target) -> None:
        with locked(target.folder_in(run) / "lock"):
            (target.folder_in(run) / "cursor.json").unlink(missing_ok=True)

    @property
    def seen(self) -> int:
        return sum(attempt.seen for attempt in self.attempts.values())

    def next_attempt(self, segments: Mapping[int, Mapping[str, int]], last: int) -> int | None:
        """Return the oldest attempt that has records or its end still to deliver."""
        for number, sizes in segments.items():
            cursor = self.attempts.get(number)
            if number <= last and not (cursor and cursor.ended and cursor.seen >= sum(sizes.values())):
                return number
        return None


def write_cursor(data: bytes, run: RunFolder, target: Target) -> None:
    # No fsync: a lost cursor only makes delivery start over, while a cursor that survives a power cut which
    # the tracker's data does not would hide a gap.
    with without_fsync():
        write_atomically(target.folder_in(run) / "cursor.json", data)


def stored_state(run: RunFolder, target: Target) -> DeliveryState:
    cursor = Cursor.load(run, target)
    done = cursor.next_attempt(run.segments(), target.last_attempt) is None
    return DeliveryState(
        state="delivered" if done else "pending",
        pending_bytes=max(run.size(target.last_attempt) - cursor.seen, 0),
        error=cursor.upload_error,
        pending_uploads=len(cursor.uploads),
        rejected=cursor.rejected,
        link=cursor.link or target.location or None,
    )
