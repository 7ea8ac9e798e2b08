"""A script's open writers, and the run folder that each belongs to."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trackhub.sources import Capture, LeftOut
from trackhub_tensorboard._capture.home import CapturedFolder, ScriptWriter, points_elsewhere
from trackhub_tensorboard._format.events import Decoder
from trackhub_tensorboard._format.file import EventFile
from trackhub_tensorboard._format.layout import is_trial, place_of
from trackhub_tensorboard._format.names import event_files


class ScriptWriters:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.catch_up: Callable[[bool], None] = lambda flush: None
        """Reads the events that TensorFlow has written. With `flush`, it first flushes TensorFlow's buffers."""
        self._clock = itertools.count()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self._open: list[ScriptWriter] = []
        self._homes: dict[Path, CapturedFolder] = {}

    def opened(self, writer: ScriptWriter) -> None:
        with self.lock:
            self.catch_up(False)
            self._close_dropped()
            writer.opened = next(self._clock)
            newest = max(event_files(writer.folder), key=os.path.getmtime, default=None)
            writer.file = newest if newest and not EventFile(newest, writer.reader).first else None
            self._open.append(writer)
            elsewhere = partial(points_elsewhere, place_of(writer.folder).home)
            self.capture.expect("tensorboard", points_elsewhere=elsewhere, flush=self._flush)

    def closed(self, writer: ScriptWriter) -> None:
        with self.lock:
            if writer not in self._open:
                return
            self._place(writer, is_whole=True)
            self._open.remove(writer)
            home = self._homes.get(writer.place.home)
            others = (each for each in self._open if not each.place.line and each.owner() is not None)
            if home and not writer.place.line and all(each.place.home != home.path for each in others):
                home.close()

    def take(self, writer: ScriptWriter, event: Any, *, has_step: bool = True) -> None:
        with self.lock:
            if writer.home:
                return writer.home.take(writer, event, has_step)
            if writer not in self._open:
                self._open.append(writer)
            writer.early.append((event, has_step))
            self._place(writer, is_whole=False)

    def _place(self, writer: ScriptWriter, *, is_whole: bool) -> None:
        """Assign a writer to its run. Its first tags show if the SDK opened it for `add_scalars` or `add_hparams`."""
        events = [event for event, _ in writer.early]
        tag = next((value.tag for event in events for value in event.summary.value), None)
        if tag is None:
            if is_whole:  # A writer without values makes no run, so its graph is only counted.
                writer.early, decode = [], Decoder(writer.folder).decode
                for item in itertools.chain.from_iterable(map(decode, events)):
                    if isinstance(item, LeftOut):
                        self.capture.leave_out(item.kind)
            return
        place = place_of(writer.folder, tag, is_trial=is_trial(events))
        if place.is_trial and not is_whole:
            return  # Wait: it may be the script's own writer, which began with hparams and logs curves next.
        # In a loop, the next trial's writer is made before the last one is dropped.
        self._close_dropped(but=writer)
        writer.place, writer.decode = place, Decoder(writer.folder, place.rename).decode
        home = self._homes.get(place.home)
        if not home or not home.exists():
            if home:
                home.close()
            own = {each.file for each in self._open}
            home = self._homes[place.home] = CapturedFolder(
                self.capture, place.home, writer.reader, own, self._clock
            )
        for each in self._open:
            if each is writer or (
                not each.home and each.place.home == home.path and each.folder in writer.folder.parents
            ):
                home.join(each)
        early, writer.early, writer.home = writer.early, [], home
        if place.is_trial:
            return home.take_trial(writer, events)
        for event, has_step in early:
            home.take(writer, event, has_step)

    def _close_dropped(self, but: ScriptWriter | None = None) -> None:
        for dropped in [each for each in self._open if each is not but and each.owner() is None]:
            self.closed(dropped)

    def _flush(self) -> None:
        self.catch_up(True)
        with self.lock:
            for writer in list(self._open):
                self._place(writer, is_whole=True)
            for home in self._homes.values():
                home.end_session()
