"""A guest is a process that has joined a run, or has a forked or unpickled copy of it.

A guest writes segments of its own. It learns the trainer's step from the journal, at no cost to the trainer.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from trackhub._journal import frames
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind, Record
from trackhub._journal.roles import Joiner
from trackhub._journal.writer import SegmentWriter
from trackhub._run.logging.clock import Clock

if TYPE_CHECKING:
    from trackhub._workers.guest_delivery import GuestDelivery

_FIRST_LOOK_BYTES = 4096
MOVES = (Kind.STEP, Kind.EPOCH_START, Kind.REWIND, Kind.POSITION)
_OWNERS_ALONE = (Kind.PRETRAIN_ROUTINE_END, Kind.TRAIN_START, Kind.EPOCH_START, Kind.EPOCH_END)


class Guest:
    def __init__(
        self, folder: RunFolder, joiner: Joiner | None, delivery: GuestDelivery, warn: Callable[[str], None]
    ) -> None:
        self.delivery = delivery
        self.writer: SegmentWriter | None = None
        self.trains = False
        """Whether this guest has counted a step or an epoch of the run."""
        self._folder = folder
        self._joiner = joiner
        self._warn = warn
        self._attempt = self._counts_in = 0
        self._marked = -1

    def append(self, attempt: int, fields: tuple[Kind, float, int, int | None, dict[str, Any]]) -> None:
        kind, when, step, epoch, body = fields
        if self._joiner and kind in _OWNERS_ALONE:
            return
        is_new = attempt != self._attempt
        if writer := self._open(attempt) if is_new else self.writer:
            self._mark_place(writer, attempt, step)
            if is_new and self._joiner and kind is not Kind.JOINED:
                writer.append((Kind.JOINED, when, step, None, msgspec.to_builtins(self._joiner)))
            if self._joiner and kind is Kind.STEP:
                kind = Kind.LOG
                if self._counts_in != attempt:
                    self._counts_in = attempt
                    writer.append((Kind.COUNTS, when, step, None, {}))
            writer.append((kind, when, step, epoch, body))

    def _open(self, attempt: int) -> SegmentWriter | None:
        writers, key = self.delivery.writers, (attempt, self._joiner)
        try:
            writer = writers[key] = writers.get(key) or self._folder.join_attempt(attempt, self._warn)
        except OSError as error:
            self._warn(
                f"This process cannot write to {self._folder.path} ({error.strerror}), and what it logs is lost."
            )
            return None
        if self.writer:
            self.writer.sync()
        self.writer, self._attempt, self._marked = writer, attempt, -1
        return writer

    def _mark_place(self, writer: SegmentWriter, attempt: int, step: int) -> None:
        """Record the size of the owner's segment, by which readers order the two. Times could step back."""
        with contextlib.suppress(OSError):
            size = frames.fresh_size(self._folder.own_segment(attempt))
            if not writer.path.exists():  # The owner has put back a folder that was removed.
                writer.restore()
            if size != self._marked:
                self._marked = size
                writer.append((Kind.AFTER, time.time(), step, None, {"offset": size}))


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
            move, end = entry[0] if entry[0].kind in MOVES else move, entry[3]
        if move or start == known:
            return move, end
        look *= 16
