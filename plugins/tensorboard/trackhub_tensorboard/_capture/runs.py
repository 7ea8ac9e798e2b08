"""Which live writers make one run, and under which names. The rules are those of an import where it has one."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trackhub.sources import Capture, Item, Stream, Summary, Values
from trackhub_tensorboard._capture.files import event_files, files_of_run, home_of
from trackhub_tensorboard._capture.restarts import Past, Session, Steps, note
from trackhub_tensorboard._format.events import Decoder
from trackhub_tensorboard._format.names import TRIAL, is_line, line_name


class Writer:
    """One of the script's writers. `owner` returns the SDK's object, or None once the script has dropped it."""

    def __init__(self, logdir: str, owner: Callable[[], object], event_class: Any) -> None:
        self.folder = Path(logdir if "://" in logdir else os.path.abspath(logdir))
        self.owner = owner
        self.event_class = event_class
        self.run: Run | None = None
        self.decode: Callable[[Any], list[Item]] | None = None
        self.series: dict[str, Steps] = {}
        self.scalars: dict[str, tuple[str, Steps]] = {}
        """The name and steps of each tag that needs no more than its number read."""
        self.trial: list[Any] | None = None
        """The events so far, if `add_hparams()` has opened this writer."""
        self.keeps_run_open = True


class Writers:
    """All the writers of this process. They feed one run at a time."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.catch_up: Callable[[bool], None] = lambda flush: None
        """Takes the events that TensorFlow has written, and if asked those in its buffers."""
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self._open: list[Writer] = []
        self._run: Run | None = None

    def opened(self, writer: Writer) -> None:
        with self.lock:
            self.catch_up(False)
            # In a loop, the next trial's writer is made before the last one is dropped. So while
            # another is open, it takes the first event to tell whether this one is of the same run.
            self._open.append(writer)
            if self._still_open() == [writer]:
                self._join(writer)
            elif self._run and writer.folder not in self._run.past.folders:
                writer.series = _earlier(writer.folder, writer.event_class)

    def closed(self, writer: Writer) -> None:
        with self.lock:
            self._close(writer)
            # What TensorFlow has buffered is fetched at exit only while a stream is open.
            if (others := self._still_open()) and not any(each.run for each in others):
                self._join(others[0])

    def take(self, writer: Writer, event: Any) -> None:
        with self.lock:
            (writer.run or self._join(writer)).take(writer, event)

    def _close(self, writer: Writer) -> None:
        if writer in self._open:
            self._open.remove(writer)
        if writer.run:
            writer.run.leave(writer)

    def _still_open(self) -> list[Writer]:
        for dropped in [each for each in self._open if each.owner() is None]:
            self._close(dropped)
        return [each for each in self._open if each.keeps_run_open]

    def _join(self, writer: Writer) -> Run:
        first, run = [*self._still_open(), writer][0], self._run
        if writer not in self._open:
            self._open.append(writer)
        if not run or not (first.run or run.has(first.folder)):
            if run:
                run.end()
            run = self._run = Run(self.capture, first, self._flush)
        for each in list(self._open):
            if each is writer or (not each.run and (each is first or each.folder in writer.folder.parents)):
                run.join(each)
        return run

    def _flush(self) -> None:
        self.catch_up(True)
        with self.lock:
            if self._run:
                self._run.settle()


class Run:
    def __init__(self, capture: Capture, first: Writer, flush: Callable[[], None]) -> None:
        self._home = home_of(first.folder)
        self.past = Past()
        self.past.read(files_of_run(self._home, first.event_class), first.event_class)
        self._first_file = event_files(first.folder)[:1]
        self._open = partial(
            capture.open, tracker="tensorboard", points_elsewhere=partial(_points_elsewhere, self._home)
        )
        self._own = partial(self._open, folder=self._home, name=self._home.name, is_run=False, flush=flush)
        self._stream = self._own(resumes=any(self.past.folders.values()))
        self._session = Session(self.past)
        self._writing: set[Writer] = set()
        self._used: set[Path] = set()
        """The folders that this session has written to."""
        self._prefixes = {self._home: ""}
        self._trials: dict[Path, list[Item]] = {}
        self._children: dict[Path, Stream] = {}

    def has(self, folder: Path) -> bool:
        """A folder that the script has deleted in the meantime is that of a new run."""
        is_same = folder in self._prefixes or home_of(folder) == self._home
        return is_same and all(path.exists() for path in self._first_file)

    def join(self, writer: Writer) -> None:
        folder = writer.folder
        if self._used and not self._writing:
            self._stream = self._own(resumes=True)
        if folder in self._used and all(each.folder != folder for each in self._writing):
            self.settle()
            self._session, self._used = Session(self.past), {each.folder for each in self._writing}
        self._used.add(folder)
        self._writing.add(writer)
        writer.run, writer.series = self, self.past.folders.setdefault(folder, writer.series)

    def leave(self, writer: Writer) -> None:
        self._writing.discard(writer)
        writer.run, writer.scalars = None, {}
        if child := self._children.pop(writer.folder, None):
            child.close("finished")
        if not self._writing:
            self.settle()
            self._stream.close()

    def settle(self) -> None:
        for item in self._session.look(time.time()):
            self._stream.add(item)

    def end(self) -> None:
        for writer in list(self._writing):
            self.leave(writer)

    def take(self, writer: Writer, event: Any) -> None:
        values = event.summary.value
        is_scalar = len(values) == 1 and (value := values[0]).HasField("simple_value")
        if is_scalar and (known := writer.scalars.get(value.tag)) and not self._session.is_open:
            # This is add_scalar(), for which each microsecond counts.
            known[1].add(step := event.step)
            return self._stream.log({known[0]: value.simple_value}, step, event.wall_time)
        if writer.decode is None and values:
            writer.decode = Decoder(writer.folder, self._naming(writer, values[0].tag)).decode
        items = (writer.decode or Decoder(writer.folder).decode)(event)
        if writer.trial is not None:
            return self._take_trial(writer, writer.trial, event, items)
        if self._session.is_open:
            items = self._session.before(writer.folder, event, items) + items
        note(writer.series, event)
        for item in items:
            self._stream.add(item)
        if is_scalar and value.tag in writer.series and isinstance(item, Values):
            writer.scalars[value.tag] = next(iter(item.values)), writer.series[value.tag]

    def _naming(self, writer: Writer, tag: str) -> Callable[[str], str]:
        """A writer's first tag tells whether the SDK has opened it for `add_scalars()` or `add_hparams()`."""
        folder = writer.folder
        above = next((each for each in folder.parents if each in self._used), None)
        if above and folder not in self._prefixes:
            relative = folder.relative_to(above).as_posix()
            if tag == TRIAL:
                writer.trial = []
                return str
            if is_line(relative, tag):
                # tensorboardX holds on to these until the process ends.
                writer.keeps_run_open = False
                prefix = self._prefix(above)
                return lambda tag: prefix + line_name(relative, tag)
        return self._prefix(folder).__add__

    def _prefix(self, folder: Path) -> str:
        if folder not in self._prefixes:
            if self._home in folder.parents:
                label = folder.relative_to(self._home).as_posix()
            else:
                # What tells it from the run's own folder: `val` for logs/val/3 beside logs/train/3.
                label = next(
                    (part for part in folder.parts[::-1] if part not in self._home.parts), folder.name
                )
            if f"{label}/" in self._prefixes.values():
                label = os.path.relpath(folder, os.path.commonpath([folder, self._home]))
            self._prefixes[folder] = f"{label}/"
        return self._prefixes[folder]

    def _take_trial(self, writer: Writer, events: list[Any], event: Any, items: list[Item]) -> None:
        """One call of `add_hparams()` describes the run itself. Several are a sweep, with a child for each."""
        tags = {value.tag for each in events for value in each.summary.value}
        events.append(event)
        if any(value.tag in tags and not value.tag.startswith("_hparams_/") for value in event.summary.value):
            # It has curves, so it is a writer of the script's that merely began with hparams.
            writer.trial, writer.decode = (
                None,
                Decoder(writer.folder, self._prefix(writer.folder).__add__).decode,
            )
            for each in events:
                self.take(writer, each)
            return
        items = [Summary(item.values) if type(item) is Values else item for item in items]
        if len(self._trials) == 1 and writer.folder not in self._trials:
            [(folder, earlier)] = self._trials.items()
            child = self._child(folder)
            for item in earlier:
                child.add(item)
            child.close("finished")
        held = self._trials.setdefault(writer.folder, [])
        if len(self._trials) == 1:
            held += items
        elif writer.folder not in self._children:
            self._children[writer.folder] = self._child(writer.folder)
        for item in items:
            self._children.get(writer.folder, self._stream).add(item)

    def _child(self, folder: Path) -> Stream:
        return self._open(folder=folder, name=folder.name, parent=self._stream)


def _earlier(folder: Path, event_class: Any) -> dict[str, Steps]:
    past = Past()
    past.read(event_files(folder), event_class)
    return past.folders.get(folder, {})


def _points_elsewhere(home: Path, options: Any) -> bool:
    """A server on a folder above the script's own would show the run twice."""
    return "dir" in options and not home.is_relative_to(os.path.abspath(os.path.expanduser(options["dir"])))
