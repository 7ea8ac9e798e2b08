"""A run's one event file, which is appended to, and replaced when that cannot give the right picture.

TensorBoard has two loaders. The fast one drops a tag's points when a lower step follows, and ignores restart
markers; the Python one does the opposite. Both show a file right if its steps rise and nothing in it is out
of date. A running server follows a replacement too: the fast loader because each tag starts over, the Python
loader because of the restart marker at the head of the new file.
"""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from trackhub_tensorboard._format.framing import framed
from trackhub_tensorboard._format.records import Reader
from trackhub_tensorboard._store.ledger import Ledger

_MARK_EVERY_BYTES = 16_000_000
_KEEP_EMPTIED_SECONDS = 600


def version_event(wall_time: float) -> Any:
    return Event(wall_time=wall_time, file_version="brain.Event:2")


class EventFile:
    """Writes the event file. The methods update the ledger, which the caller then saves."""

    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self._folder = folder
        self._ledger = ledger
        self._prefix = f"events.out.tfevents.{ledger.stamp}.trackhub-"

    @property
    def path(self) -> Path:
        return self._folder / f"{self._prefix}{self._ledger.generation:06}"

    def is_as_committed(self) -> bool:
        if not self.path.exists() or self.path.stat().st_size != self._ledger.size:
            return False
        return max(self._generations()) == self._ledger.generation

    def is_cut_short(self) -> bool:
        return self._ledger.size > 0 and self.path.stat().st_size < self._ledger.size

    def events(self) -> Iterator[Any]:
        return (event for event, _, _ in self._records(0))

    def append(self, events: list[Any], *, sync: bool) -> None:
        data = framed(events)
        with self.path.open("ab") as writer:
            writer.write(data)
            if sync:
                _sync(writer)
        self._ledger.size += len(data)
        self._mark(self._ledger.size, max((event.step for event in events), default=0))

    def replace(self, more: list[Any], keep: Callable[[Any], bool], *, since: float, created: float) -> None:
        """Write the next generation: the committed events that pass `keep`, and `more`, by rising step.

        Nothing below the step `since` is out of date or out of order.
        """
        ledger = self._ledger
        generation = max([ledger.generation, *self._generations()]) + 1
        # The Python loader ignores a run's first marker, so the first file has one that purges nothing.
        restart = -(2**63) if generation > 1 else 2**63 - 1
        marker = Event(wall_time=created, step=restart, session_log=SessionLog(status=SessionLog.START))
        draft = self._folder / ".events.draft"
        try:
            with (
                draft.open("wb") as new,
                self.path.open("rb") if self.path.exists() else io.BytesIO() as old,
            ):
                new.write(framed([version_event(created), marker]))
                self._copy_settled(old, new, since)
                self._copy_sorted(old, new, more, keep)
                _sync(new)
                size = new.tell()
            ledger.generation, ledger.size, ledger.unsorted_since = generation, size, None
            draft.rename(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _copy_settled(self, old: BinaryIO, new: BinaryIO, since: float) -> None:
        """Copy the stretch that stays as it is without parsing it. In a long run, that is nearly all."""
        ledger, available = self._ledger, old.seek(0, os.SEEK_END)
        start = next((offset for _, offset, _ in self._records(0)), available)
        marks = [(offset, step) for offset, step in ledger.marks if step < since and offset <= available]
        end, ledger.highest_step = marks[-1] if marks else (start, 0)
        ledger.marks = [[offset - start + new.tell(), step] for offset, step in marks]
        old.seek(start)
        while old.tell() < end and (chunk := old.read(min(end - old.tell(), 1 << 20))):
            new.write(chunk)

    def _copy_sorted(
        self, old: BinaryIO, new: BinaryIO, more: list[Any], keep: Callable[[Any], bool]
    ) -> None:
        records = [
            (event.step, event.wall_time, offset, length)
            for event, offset, length in self._records(old.tell())
            if keep(event)
        ]
        end = self._ledger.size
        records += [(event.step, event.wall_time, end + index, 0) for index, event in enumerate(more)]
        # A clock can step back, so times decide only where the order of arrival cannot.
        records.sort(key=itemgetter(0, 1) if self._ledger.interleaved else itemgetter(0))
        size = new.tell()
        for step, _, offset, length in records:
            if length:
                old.seek(offset)
            size += new.write(old.read(length) if length else framed([more[offset - end]]))
            self._mark(size, step)

    def _mark(self, offset: int, step: int) -> None:
        ledger = self._ledger
        ledger.highest_step = max(ledger.highest_step, step)
        if offset - (ledger.marks[-1][0] if ledger.marks else 0) >= _MARK_EVERY_BYTES:
            ledger.marks.append([offset, ledger.highest_step])

    def retire_others(self) -> None:
        """Empty the earlier generations. A running Python loader would be stuck on a file that is gone."""
        for generation, path in self._generations().items():
            if generation < self._ledger.generation:
                status = path.stat()
                if status.st_size:
                    os.truncate(path, 0)
                elif time.time() - status.st_mtime > _KEEP_EMPTIED_SECONDS:
                    path.unlink()

    def _generations(self) -> dict[int, Path]:
        names = [name for name in os.listdir(self._folder) if name.startswith(self._prefix)]
        numbers = [name.removeprefix(self._prefix) for name in names]
        return {
            int(number): self._folder / (self._prefix + number) for number in numbers if number.isdecimal()
        }

    def _records(self, start: int) -> Iterator[tuple[Any, int, int]]:
        """Yield each committed event that has values, from the byte `start` on, with its record's offset and length."""
        for event, offset, length in Reader().events(self.path, start):
            if offset + length > self._ledger.size:
                return
            if event.summary.value:
                yield event, offset, length


def _sync(writer: BinaryIO) -> None:
    writer.flush()
    os.fsync(writer.fileno())
