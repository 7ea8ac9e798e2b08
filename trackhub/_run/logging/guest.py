"""A forked or unpickled copy of a run keeps up with the trainer by reading its journal, at no cost to the trainer."""

from __future__ import annotations

import contextlib
from pathlib import Path

import msgspec

from trackhub._journal import frames
from trackhub._journal.records import Kind, Record
from trackhub._run.logging.clock import Clock

_FIRST_LOOK_BYTES = 4096
_MOVES = (Kind.STEP, Kind.EPOCH_START, Kind.REWIND)


class Leader(msgspec.Struct, frozen=True):
    """The segment of the process whose clock a copy follows, and how much of it the copy's clock reflects."""

    segment: str
    offset: int


def follow(leader: Leader, journal: Path, clock: Clock) -> Leader:
    """Move `clock` to where the leader is now."""
    path = journal / leader.segment
    with contextlib.suppress(OSError):
        move, offset = _last_move(path, leader.offset, frames.fresh_size(path))
        if move:
            clock.epochs_begun = 0 if move.epoch is None else move.epoch + 1
            if move.kind is Kind.STEP or clock.position != move.step:
                clock.step, clock.stepped = move.step, True
        return Leader(leader.segment, offset)
    return leader


def _last_move(path: Path, known: int, size: int) -> tuple[Record | None, int]:
    """Search from the end backwards, so that a copy that seldom logs reads little. Also return how far it read."""
    look = _FIRST_LOOK_BYTES
    while True:
        start, move, end = max(known, size - look), None, known
        for entry in frames.read(path, start, size, lambda _: None):
            move, end = entry[0] if entry[0].kind in _MOVES else move, entry[3]
        if move or start == known:
            return move, end
        look *= 16
