"""Sorting the event files of one folder into the trainings that wrote them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat

from trackhub.sources import End, Item, Restart, Summary, Values
from trackhub_tensorboard._format.file import EventFile
from trackhub_tensorboard._format.layout import Contents
from trackhub_tensorboard._format.restarts import Key, Steps, WritingSession


@dataclass
class Training:
    sessions: list[tuple[list[EventFile], int | None]] = field(default_factory=list)
    """The files that were written together, each time with the step that they went back to."""
    without_values: list[EventFile] = field(default_factory=list)
    """Files without values can still have a graph, or damage to report."""
    trials: list[EventFile] = field(default_factory=list)
    series: dict[Key, Steps] = field(default_factory=dict)

    @property
    def files(self) -> list[EventFile]:
        return [file for files, _ in self.sessions for file in files] + self.without_values

    def items(self) -> Iterator[Item]:
        for file in self.without_values:
            yield from file.items()
        for number, (files, rewind) in enumerate(self.sessions):
            if rewind is not None:
                yield Restart(rewind, min(file.first.wall_time for file in files))
            elif number:
                yield End("finished")  # An earlier session's failure is not this one's.
            streams = (file.items() for file in files)
            yield from heapq.merge(*streams, key=lambda item: item.time if type(item) is Values else 0)


def trainings_in(contents: Contents, *, with_series: bool = False) -> list[Training]:
    """Oldest first. `with_series` reads the last session to its end, for a script that is about to add another."""
    sessions, trainings = _sessions([file for file in contents.files if file.first]), [Training()]
    for files in sessions:
        session = WritingSession(trainings[-1].series)
        streams = (zip(file.events(), repeat(file.folder)) for file in files)
        for event, folder in heapq.merge(*streams, key=lambda each: each[0].wall_time):
            if files is sessions[-1] and not (session.is_open or with_series):
                break
            session.see(folder, event)
        session.end()
        if session.starts_over:
            trainings.append(Training())
        trainings[-1].sessions.append((files, session.rewind))
        trainings[-1].series = session.series

    def owner(file: EventFile) -> Training:
        begun = (each for each in trainings[1:] if _opened(each.sessions[0][0][0]) <= _opened(file))
        return [trainings[0], *begun][-1]

    for file in contents.files:
        if not file.first:
            owner(file).without_values.append(file)
    for file in contents.trials:
        owner(file).trials.append(file)
    return trainings


def final_items(items: Iterator[Item]) -> Iterator[Item]:
    """The values of a trial are its summary."""
    return (Summary(item.values) if type(item) is Values else item for item in items)


def _sessions(files: list[EventFile]) -> list[list[EventFile]]:
    """Group the files that one process wrote, or several at the same time."""
    files = sorted(files, key=lambda each: (_opened(each), each.first.wall_time))
    if len({file.folder for file in files}) == len(files):
        return [files] if files else []
    sessions: list[list[EventFile]] = [[]]
    ended = -math.inf
    for file in files:
        is_again = any(file.folder in (each.folder, files[0].folder) for each in sessions[-1])
        if is_again and file.first.wall_time >= ended:
            sessions.append([])
            ended = -math.inf
        sessions[-1].append(file)
        ended = max(ended, file.last_time())
    return sessions


def _opened(file: EventFile) -> float:
    return file.opened or 0.0
