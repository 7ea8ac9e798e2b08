"""Putting the segments of one attempt in one order."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path

from trackhub._journal import frames
from trackhub._journal.frames import Entry
from trackhub._journal.records import Kind

_ENOUGH_FOR_A_MARK = 128


def merged(segments: Mapping[Path, Iterator[Entry]], owners: Path) -> Iterator[Entry]:
    """Merge the guests' records into those of `owners`, the owner's segment.

    A guest writes marks (`after` records) that say how long the owner's segment was at that moment, and its records
    are placed there. If any guest's segment has no marks, all records are ordered by time instead.
    """
    if not all(path == owners or _has_marks(path) for path in segments):
        return heapq.merge(*segments.values(), key=lambda entry: entry[0].time)
    placed = [
        (((entry[2], math.inf), entry) for entry in entries) if path == owners else _placed(entries)
        for path, entries in segments.items()
    ]
    return map(itemgetter(1), heapq.merge(*placed, key=itemgetter(0)))


def _has_marks(path: Path) -> bool:
    first = next(frames.read(path, 0, min(path.stat().st_size, _ENOUGH_FOR_A_MARK), lambda _: None), None)
    return first is not None and first[0].kind is Kind.AFTER


def _placed(entries: Iterator[Entry]) -> Iterator[tuple[tuple[int, float], Entry]]:
    # A reader may start between two marks. It has then read the owner's records up to the first mark, so 0 will do.
    offset = 0
    for entry in entries:
        record = entry[0]
        if record.kind is Kind.AFTER and isinstance(record.body.get("offset"), int):
            offset = record.body["offset"]
        yield (offset, record.time), entry
