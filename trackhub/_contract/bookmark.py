"""The bookmark: trackhub's notes on what a tracker holds of a run, which the tracker stores as a string.

Trackers have bookmarks on disk, so the fields never change meaning. Another format needs another `format`.
"""

from __future__ import annotations

import hashlib
from typing import Literal

import msgspec

from trackhub._base.errors import RunRefused
from trackhub._contract.data import Rewind

# A tracker may round a point's time by this much.
_ROUNDING_SECONDS = 0.001


class AttemptNotes(msgspec.Struct, omit_defaults=True):
    started: float
    times: tuple[float, float] | None = None
    """The earliest and the latest time of the attempt's rows and rich values."""
    rewinds: list[tuple[float, int]] = []
    """The time and the step of each rewind."""
    keys: set[str] = set()
    """A hash of each param, summary key and overwriting hook whose stored value is this attempt's."""

    def note_time(self, time: float) -> None:
        earliest, latest = self.times or (time, time)
        self.times = min(earliest, time), max(latest, time)


class Bookmark(msgspec.Struct):
    format: Literal[1] = 1
    batches: int = 0
    """How many batches the tracker has stored. Of two bookmarks, the newer has more."""
    positions: dict[str, int] = {}
    """The notes of `Positions`."""
    attempts: list[AttemptNotes] = []

    @classmethod
    def decode(cls, text: str | None) -> Bookmark:
        try:
            return msgspec.json.decode(text, type=cls) if text else cls()
        except (msgspec.DecodeError, TypeError) as error:
            raise RunRefused(
                f"on_read_bookmark returned {text!r:.60}, which is not a bookmark that this release of "
                f"trackhub can read ({error}). The tracker must store batch.bookmark whole and unchanged."
            ) from None

    def encode(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()

    def attempt(self, started: float) -> AttemptNotes:
        """Return the notes on the attempt, which are added if it is new."""
        if all(each.started != started for each in self.attempts):
            self.attempts.append(AttemptNotes(started))
        return next(each for each in self.attempts if each.started == started)

    def newer_than(self, started: float) -> list[AttemptNotes]:
        return [each for each in self.attempts if each.started > started]

    def last_current_step(self, started: float, time: float) -> float:
        """The highest step that no later rewind takes back, for what an attempt logged at `time`."""
        later = (
            step
            for each in self.attempts
            for rewound_at, step in each.rewinds
            if (each.started, rewound_at) > (started, time)
        )
        return min(later, default=float("inf"))

    def claim(self, started: float, key: str) -> bool:
        """Note that the attempt sets `key`, or return False if a newer attempt has set it."""
        hashed = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:10]
        if any(hashed in each.keys for each in self.newer_than(started)):
            return False
        for each in self.attempts:
            each.keys.discard(hashed)
        self.attempt(started).keys.add(hashed)
        return True

    def rewind(self, started: float, step: int, time: float) -> Rewind | None:
        """Note a rewind and return what it takes back, or None if it has been noted before."""
        if any((time, step) in each.rewinds for each in self.attempts):
            return None
        self.attempt(started).rewinds.append((time, step))
        # Machines' clocks differ, so the limit comes from the times that the tracker holds: it takes in the
        # points of this attempt and of older ones, and stops short of a newer attempt's.
        older = [each.times[1] for each in self.attempts if each.times and each.started <= started]
        newer = [each.times[0] for each in self.newer_than(started) if each.times]
        until = max([time, *older]) + _ROUNDING_SECONDS
        return Rewind(step, min([until, *(earliest - _ROUNDING_SECONDS for earliest in newer)]))
