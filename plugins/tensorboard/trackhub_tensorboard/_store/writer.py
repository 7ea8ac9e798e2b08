"""Commits what the hooks have queued, all or nothing, and under a lock.

Each commit starts from the folder and not from memory, since a late sync of an old attempt may be writing to
the same run.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trackhub.plugin import Media, Row, TrackerRun, locked
from trackhub_tensorboard._store.batch import EventBatch, Mark, mark_of
from trackhub_tensorboard._store.event_file import EventFile
from trackhub_tensorboard._store.folders import folder_name, run_folder
from trackhub_tensorboard._store.ledger import Ledger
from trackhub_tensorboard._store.media import render

_MAX_QUEUED_BYTES = 16_000_000
# The memory that a queued value takes, with its name and its share of a row.
_BYTES_PER_QUEUED_VALUE = 200
# Sorting takes longer as the run grows, so it gets at most this share of the time.
_SORTING_SHARE = 0.02
_SORTING_PAUSE_SECONDS = 10
_SYNC_PAUSE_SECONDS = 0.5


class RunWriter:
    def __init__(self, root: Path, run: TrackerRun) -> None:
        self._root = root
        self._folder = run_folder(root, run)
        self._label: str | None = None
        self._run = run
        self._queue: list[Callable[[EventBatch], None]] = []
        self._queued_bytes = 0
        self._reached: dict[str, int] = {}
        self._survivors: set[Mark] | None = None
        self._unsorted = False
        self._native: Any = None
        self._next_sort = self._next_sync = -math.inf

    @property
    def folder(self) -> Path:
        if not self._folder.is_dir():
            # The run, or one above it, may have been renamed.
            self._folder = run_folder(self._root, self._run)
        return self._folder

    def native(self) -> Any:
        if self._native is None:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            # TensorBoard follows only one event file per folder, so a second writer needs its own folder.
            self._native = EventFileWriter(str(self.folder / "native"))
        return self._native

    def count_call(self, kind: str) -> int:
        """Params, summaries and edits carry no record id, so a call that comes again is recognised by its number."""
        attempt, calls = self._run.state.get(kind, (None, 0))
        number: int = calls + 1 if attempt == self._run.started else 1
        self._run.state[kind] = [self._run.started, number]
        return number

    def relabel(self) -> None:
        """Give the folder the name that an edit gave the run, since that is the run's label on the page."""
        if (
            self._label
            and self._native is None
            and not (target := self.folder.with_name(self._label)).exists()
        ):
            self.folder.rename(target)

    def add(self, change: Callable[[EventBatch], None], *, size: int = 0) -> None:
        self._queue.append(change)
        self._queued_bytes += size
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            self.commit()

    def add_rows(self, rows: Sequence[Row]) -> None:
        size = sum(len(row.values) for row in rows) * _BYTES_PER_QUEUED_VALUE
        self.add(lambda batch: batch.scalars(rows), size=size)

    def add_media(self, media: Media) -> None:
        parts = render(media, self.folder)
        self.add(lambda batch: batch.media(media, parts), size=sum(value.ByteSize() for _, value in parts))

    def flush(self) -> None:
        if self._queue:
            self.commit()
        if self._native is not None:
            self._native.flush()

    def close(self) -> None:
        if self._native is not None:
            self._native.close()
        # What is still queued was never acknowledged, and comes again.
        self._queue = []
        if self._unsorted:
            self.commit(final=True)

    def commit(self, *, final: bool = False) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / ".events.lock"):
            ledger = self._load()
            file = EventFile(self.folder, ledger)
            batch = EventBatch(ledger, self._run, self._reached, functools.partial(self._survivors_in, file))
            if file.is_cut_short():
                self._run.warn(
                    f"The event file in {self.folder} lacks some values. "
                    "trackhub sync with --again restores those that the journal has."
                )
                ledger.has_gaps, ledger.marks, self._survivors = True, [], None
                batch.overview.restate()
            for change in self._queue:
                change(batch)
            events = batch.finish(self.folder)
            now = time.monotonic()
            sort = ledger.unsorted_since is not None and (final or now >= self._next_sort)
            if sort or batch.rewound or not file.is_as_committed():
                file.replace(events, batch.is_current, since=batch.disturbed_since, created=self._run.created)
                if sort:
                    spent = time.monotonic() - now
                    self._next_sort = now + max(_SORTING_PAUSE_SECONDS, spent / _SORTING_SHARE)
            elif final or now >= self._next_sync:
                file.append(events, sync=True)
                self._next_sync = now + _SYNC_PAUSE_SECONDS
            else:
                file.append(events, sync=False)
            ledger.save(self.folder)
            file.retire_others()
        self._queue, self._queued_bytes = [], 0
        if "edited" in (newest := ledger.attempts[-1]):
            self._label = folder_name(newest["name"], ledger.id)
        self._reached, self._unsorted = batch.reached, ledger.unsorted_since is not None

    def _survivors_in(self, file: EventFile) -> set[Mark]:
        if self._survivors is None:
            self._survivors = {mark_of(event) for event in file.events()}
        return self._survivors

    def _load(self) -> Ledger:
        ledger = Ledger.load(self.folder)
        if ledger is not None and (not ledger.size or EventFile(self.folder, ledger).path.exists()):
            return ledger
        # A new stamp, so that event files that have lost their ledger are left as they are.
        stamp = int(time.time())
        while any(self.folder.glob(f"events.out.tfevents.{stamp}.*")):
            stamp += 1
        ledger = Ledger(id=self._run.id, name=self._run.name, stamp=stamp)
        ledger.save(self.folder)
        return ledger
