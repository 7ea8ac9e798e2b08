"""The scalars that a fork begins with.

A fork holds hard links to its parent's segments, so that it starts at once however long the parent is, and stays
whole when the parent is removed. Segments are only appended to, so the sizes at the time of the fork fix what it
holds. Readers see all of them as one further segment of the fork's first attempt, with only the scalars that count.
"""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from trackhub._base.files import write_atomically
from trackhub._journal import frames
from trackhub._journal.frames import Entry
from trackhub._journal.records import ROWS, Kind, Record

FOLDER = "past"
SEGMENT = "0001-0.journal"
"""The segment name under which readers see the whole past. No file has this name."""

_INDEX = "index.json"
_BYTES_BETWEEN_MARKS = 1 << 20


class AncestorAttempt(msgspec.Struct, frozen=True):
    sizes: list[int]
    """The size of each of the attempt's segments, the owner's first."""
    is_later: bool
    """Whether it began after the attempt that saved the fork's state."""


class Ancestor(msgspec.Struct, frozen=True):
    step: int
    """The step at which this ancestor's child was forked from it."""
    attempts: list[AncestorAttempt]


class _Segment(NamedTuple):
    path: Path
    size: int
    offset: int
    """Where this segment begins if all segments of the past are laid end to end."""
    attempt: int


class _Cut(NamedTuple):
    """A rewind or a fork: what was logged before it, at steps after `step`, does not count."""

    step: int
    attempt: int
    path: Path | None = None
    offset: int = 0
    time: float = math.inf


class Past:
    def __init__(self, journal: Path) -> None:
        self._path = journal / FOLDER

    def take_from(self, parents: Past, parent: Ancestor, segments: Sequence[Path]) -> None:
        """Link in the parent's own past, and then the parent's `segments`. Raises `OSError`."""
        self._path.mkdir()
        inherited = [each.path for each in parents._segments()]
        for number, source in enumerate([*inherited, *segments]):
            try:
                os.link(source, self._file(number))
            except OSError:  # Not every disk has hard links.
                shutil.copyfile(source, self._file(number))
        write_atomically(self._path / _INDEX, msgspec.json.encode([*parents._ancestors, parent]))

    @property
    def size(self) -> int:
        """The size in bytes. It is at least 1, so that readers still call `read()` and report a damaged index."""
        return sum(each.size for each in self._segments()) or 1

    def read(self, offset: int, warn: Callable[[str], None]) -> Iterator[Entry]:
        """Yield the scalars and their axes from `offset` on. Empty records mark progress over what is skipped."""
        if not self._ancestors:
            warn(f"{self._path / _INDEX} is damaged, so the fork lacks its parent's scalars.")
        segments, cuts = self._lineage
        for segment in segments:
            if offset >= segment.offset + segment.size:
                continue
            if not segment.path.exists():
                warn(f"{segment.path} is gone, so the fork lacks some of its parent's scalars.")
                continue
            limit = min(cut.step for cut in cuts if cut.attempt > segment.attempt)
            own_cuts = [cut for cut in cuts if cut.attempt == segment.attempt]
            base = segment.offset
            for record, _, start, end in frames.read(segment.path, max(offset - base, 0), segment.size, warn):
                if record.kind in ROWS and record.step <= limit:
                    if not (own_cuts and _is_cut(record, segment.path, start, own_cuts)):
                        # The fork did not take these steps, so they fire no training events.
                        record.kind, offset = Kind.LOG, base + end
                        yield record, SEGMENT, base + start, offset
                elif record.kind is Kind.AXES and record.step <= limit:
                    offset = base + end
                    yield record, SEGMENT, base + start, offset
                elif base + start - offset > _BYTES_BETWEEN_MARKS:
                    offset = base + end
                    yield _mark(offset)
        if offset < self.size:
            yield _mark(self.size)

    def _file(self, number: int) -> Path:
        return self._path / f"{number}.journal"

    @cached_property
    def _ancestors(self) -> list[Ancestor]:
        """The runs that the fork descends from, oldest first."""
        try:
            return msgspec.json.decode((self._path / _INDEX).read_bytes(), type=list[Ancestor])
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return []

    def _segments(self) -> list[_Segment]:
        segments: list[_Segment] = []
        offset, attempts = 0, (each for ancestor in self._ancestors for each in ancestor.attempts)
        for number, attempt in enumerate(attempts):
            for size in attempt.sizes:
                segments.append(_Segment(self._file(len(segments)), size, offset, number))
                offset += size
        return segments

    @cached_property
    def _lineage(self) -> tuple[list[_Segment], list[_Cut]]:
        """The segments that led to the fork's state, and the cuts among them. This reads every segment."""
        everything, numbers = self._segments(), count()
        segments: list[_Segment] = []
        cuts: list[_Cut] = []
        for ancestor in self._ancestors:
            has_diverged, number = False, -1
            for attempt, number in zip(ancestor.attempts, numbers, strict=False):
                own = [each for each in everything if each.attempt == number]
                rewinds = [cut for each in own for cut in _rewinds(each)]
                # The parent went back to before the state, so its later values are of another training.
                has_diverged |= attempt.is_later and any(cut.step < ancestor.step for cut in rewinds)
                if not has_diverged:
                    segments += own
                    cuts += rewinds
            cuts.append(_Cut(ancestor.step, number + 1, time=-math.inf))
        return segments, cuts


def _rewinds(segment: _Segment) -> Iterator[_Cut]:
    entries = frames.read(segment.path, 0, segment.size, lambda _: None) if segment.path.exists() else ()
    for record, _, start, _ in entries:
        if record.kind is Kind.REWIND:
            yield _Cut(record.step, segment.attempt, segment.path, start, record.time)


def _is_cut(record: Record, path: Path, offset: int, cuts: Sequence[_Cut]) -> bool:
    return any(
        record.step > cut.step and (offset < cut.offset if path == cut.path else record.time < cut.time)
        for cut in cuts
    )


def _mark(offset: int) -> Entry:
    return Record(Kind.UNKNOWN, 0.0, 0, None, {}), SEGMENT, offset, offset
