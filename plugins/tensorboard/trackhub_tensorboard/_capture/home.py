"""Putting the live events of one run's folder into a captured run, by the rules of an import."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.sources import Capture, Item, Restart, SpareRun, Stream, Values
from trackhub_tensorboard._format.events import Decoder
from trackhub_tensorboard._format.layout import contents_of, place_of
from trackhub_tensorboard._format.names import names_in
from trackhub_tensorboard._format.records import Reader
from trackhub_tensorboard._format.restarts import Steps, WritingSession
from trackhub_tensorboard._format.trainings import final_items, trainings_in


class ScriptWriter:
    """One of the script's writers. `owner` returns the SDK's object, or None once the script has dropped it."""

    def __init__(self, logdir: str, owner: Callable[[], object], event_class: Any) -> None:
        self.folder = Path(logdir if "://" in logdir else os.path.abspath(logdir))
        self.owner = owner
        self.reader = Reader(event_class)
        self.opened = 0
        self.file: Path | None = None
        self.place = place_of(self.folder)
        self.decode = Decoder(self.folder).decode
        self.home: CapturedFolder | None = None
        self.has_joined = False
        self.early: list[tuple[Any, bool]] = []
        """The events that came before the writer's run was known, each with whether the script gave a step."""


class _Trial(NamedTuple):
    folder: Path
    items: list[Item]


_Entry = tuple[Item | _Trial, bool]


class CapturedFolder:
    """The writers of one run's folder. Their events wait until it is clear whether they resume or replace a run."""

    def __init__(
        self, capture: Capture, path: Path, reader: Reader, own: set[Path | None], clock: Iterator[int]
    ) -> None:
        """`own` has the files of the script's open writers, which must not be read as an earlier training."""
        self.path = path
        self._capture = capture
        self._clock = clock
        self._open = partial(
            capture.open, tracker="tensorboard", points_elsewhere=partial(points_elsewhere, path)
        )
        contents = contents_of(path, names_in(path), reader)
        self._first_file = [file.path for file in contents.files[:1]]
        for files in contents.files, contents.trials:
            files[:] = [file for file in files if file.path not in own]
        past = trainings_in(contents, with_series=True)[-1]
        self._trials = [_Trial(file.folder, list(final_items(file.items()))) for file in past.trials]
        self._resumes = bool(past.sessions or past.trials)
        self._stream: Stream | None = None
        self._session = WritingSession(past.series)
        self._began: int | None = None
        self._first_folder: Path | None = None
        self._folders: set[Path] = set()
        """The folders that the session has written to."""
        self._is_part = self._is_settled = False
        self._waiting: list[_Entry] = []
        self._spare: SpareRun | None = None
        """A temporary run with a copy of the waiting items, in case the script is killed."""
        self._sent: list[_Entry] = []
        """What was sent while a rewind or a new run was still possible. If either happens, this is sent again."""
        self._scalars: dict[tuple[ScriptWriter, str], tuple[str, Steps]] = {}
        """The series name and steps of each plain scalar tag, for the fast path in `take()`."""

    def exists(self) -> bool:
        """Whether the folder is still the same. If the script has deleted it, what follows is a new run."""
        return all(path.exists() for path in self._first_file)

    def join(self, writer: ScriptWriter) -> None:
        if writer.has_joined:
            return
        writer.has_joined = True
        self._first_folder = self._first_folder or writer.folder
        is_again = writer.folder in self._folders or writer.folder == self._first_folder
        if self._began is None or (is_again and writer.opened > self._began):
            if self._began is not None:
                self.end_session()
            self._session, self._began = WritingSession(self._session.series), next(self._clock)
            self._folders, self._scalars, self._is_settled = set(), {}, False
            # If another SDK's run or a training is under way, the writer joins that run, whatever its folder holds.
            self._is_part = self._capture.is_in_run
            if self._is_part:
                self._close_stream()
        self._folders.add(writer.folder)

    def take(self, writer: ScriptWriter, event: Any, has_step: bool) -> None:
        values = event.summary.value
        is_scalar = len(values) == 1 and (value := values[0]).HasField("simple_value")
        if is_scalar and has_step and self._stream and (known := self._scalars.get((writer, value.tag))):
            # The fast path for add_scalar(), where each microsecond counts.
            known[1].add(step := event.step)
            return self._stream.log({known[0]: value.simple_value}, step, event.wall_time)
        self._session.see(writer.folder, event)
        self._advance([(item, has_step) for item in writer.decode(event)])
        if is_scalar and self._is_settled and (steps := self._session.series.get((writer.folder, value.tag))):
            self._scalars[writer, value.tag] = writer.place.rename(value.tag), steps

    def take_trial(self, writer: ScriptWriter, events: list[Any]) -> None:
        items = final_items(item for event in events for item in writer.decode(event))
        self._advance([(_Trial(writer.folder, list(items)), True)])

    def end_session(self) -> None:
        self._session.end()
        self._advance([])

    def close(self) -> None:
        self.end_session()
        self._close_stream()

    def _close_stream(self) -> None:
        if stream := self._stream:
            self._stream = None
            stream.close()

    def _advance(self, new: list[_Entry]) -> None:
        session = self._session
        self._waiting += new
        if session.is_in_doubt and not self._is_part:
            for entry, _ in new:
                self._spare = self._spare or self._capture.spare_run(self.path)
                for held in entry.items if isinstance(entry, _Trial) else [entry]:
                    self._spare.add(held)
            return
        if not (self._is_settled or session.is_open):
            self._is_settled, sent, self._sent = True, self._sent, []
            if session.starts_over and not self._is_part:
                self._close_stream()
                self._resumes, self._trials = False, []
                self._waiting[:0] = sent
            elif (step := session.rewind) is not None:
                times = (item.time for item, _ in sent + self._waiting if type(item) is Values)
                again = [each for each in sent if type(each[0]) is Values and each[0].step > step]
                self._waiting[:0] = [(Restart(step, next(times, time.time())), True), *again]
        waiting, self._waiting = self._waiting, []
        if not self._is_settled:
            self._sent += waiting
        for item, has_step in waiting:
            self._send(item, has_step)
        if spare := self._spare:
            self._spare = None
            spare.discard()

    def _send(self, item: Item | _Trial, has_step: bool) -> None:
        if not self._stream:
            self._stream = self._open(
                folder=self.path, name=self.path.name, is_run=False, resumes=self._resumes
            )
            self._resumes = True
        if isinstance(item, Values):
            self._stream.log(item.values, item.step, item.time, step_was="given" if has_step else "missing")
        elif isinstance(item, _Trial):
            self._send_trial(self._stream, item)
        else:
            self._stream.add(item)

    def _send_trial(self, parent: Stream, trial: _Trial) -> None:
        """One call of `add_hparams()` describes the run itself. Several are a sweep, with a child for each."""
        folders = {each.folder for each in self._trials}
        self._trials.append(trial)
        if folders <= {trial.folder}:
            for item in trial.items:
                parent.add(item)
            return
        for each in self._trials if len(folders) == 1 else [trial]:
            child = self._open(folder=each.folder, name=each.folder.name, parent=parent)
            for item in each.items:
                child.add(item)
            child.close("finished")


def points_elsewhere(home: Path, options: Any) -> bool:
    """Whether the tracker's `dir` is given and does not contain the script's folder, or a server would show both."""
    return "dir" in options and not home.is_relative_to(os.path.abspath(os.path.expanduser(options["dir"])))
