"""A run's event files as one stream, with a restart wherever training went back."""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trackhub.sources import Damage, End, Item, Restart, Values
from trackhub_tensorboard._format.records import events_in
from trackhub_tensorboard._importing.file import EventFile


@dataclass
class _Session:
    """The files that one process wrote, or several at the same time."""

    files: list[EventFile]
    began: float = math.inf
    ended: float = -math.inf
    first_steps: dict[str, int] = field(default_factory=dict)
    last_steps: dict[str, int] = field(default_factory=dict)
    """Of the scalars only."""
    purges: dict[Path, int] = field(default_factory=dict)
    """By folder, the step from which the writer declared the earlier values out of date."""


def items_of(files: Sequence[EventFile]) -> Iterator[Item]:
    if len({file.path.parent for file in files}) == len(files):
        return _by_time(files)
    return _with_restarts(files)


def _by_time(files: Sequence[EventFile]) -> Iterator[Item]:
    streams = [file.items() for file in files]
    if len(streams) == 1:
        return streams[0]
    return heapq.merge(*streams, key=lambda item: item.time if type(item) is Values else 0)


def _with_restarts(files: Sequence[EventFile]) -> Iterator[Item]:
    surveys = [_survey(file) for file in files]
    sessions = _sessions(each for each in surveys if each.first_steps)
    # A file without values can still have params, or damage to report.
    for each in surveys:
        if not each.first_steps:
            yield from each.files[0].items()
    folders = {name: each.files[0].path.parent for each in surveys for name in each.first_steps}
    past = _Past(sessions, folders)
    for session in sessions:
        if (step := past.rewind_for(session)) is not None:
            yield Restart(step, session.began)
        elif session is not sessions[0]:
            yield End("finished")  # An earlier session's failure is not this one's.
        for item in _by_time(session.files):
            if type(item) is Values and session is not sessions[-1]:
                past.note(item)
            yield item


def _survey(file: EventFile) -> _Session:
    survey = _Session([file])
    for event in events_in(file.path):
        if type(event) is not Damage:
            if event.session_log.status == event.session_log.START:
                survey.purges[file.path.parent] = event.step
            if any(not value.tag.startswith("_hparams_/") for value in event.summary.value):
                break
    for item in file.items():
        if type(item) is Values:
            survey.began, survey.ended = min(survey.began, item.time), item.time
            for name, value in item.values.items():
                survey.first_steps.setdefault(name, item.step)
                if isinstance(value, (int, float)):
                    survey.last_steps[name] = item.step
    return survey


def _sessions(surveys: Iterable[_Session]) -> list[_Session]:
    sessions: list[_Session] = []
    for survey in sorted(surveys, key=lambda each: each.began):
        last, folder = sessions[-1] if sessions else None, survey.files[0].path.parent
        if not last or (
            survey.began >= last.ended and any(folder == each.path.parent for each in last.files)
        ):
            last = _Session([], survey.began)
            sessions.append(last)
        last.files += survey.files
        last.ended = max(last.ended, survey.ended)
        last.first_steps = survey.first_steps | last.first_steps
        last.last_steps |= survey.last_steps
        last.purges |= survey.purges
    return sessions


class _Past:
    """Where each series has values so far.

    A rewind holds for all series, while one series may count steps and the next epochs. So it goes back only as
    far as it can without hiding a value that the new session does not replace.
    """

    def __init__(self, sessions: Sequence[_Session], folders: dict[str, Path]) -> None:
        self._folders = folders
        # Between two steps at which some session takes a series up, its highest step is all that matters.
        self._cuts = {
            name: sorted({step for each in sessions if (step := self._start(each, name)) is not None})
            for name in folders
        }
        self._highest: dict[str, dict[int, int]] = defaultdict(dict)

    def note(self, row: Values) -> None:
        for name in row.values:
            highest, stretch = self._highest[name], bisect_right(self._cuts.get(name, ()), row.step)
            highest[stretch] = max(row.step, highest.get(stretch, row.step))

    def rewind_for(self, session: _Session) -> int | None:
        tops = {name: max(highest.values()) for name, highest in self._highest.items() if highest}
        starts = {name: self._start(session, name) for name in tops}
        reaches: dict[int, int] = {}
        for name, start in starts.items():
            is_evidence = name in session.last_steps or self._folders.get(name) in session.purges
            if start is not None and start <= tops[name] and is_evidence:
                reaches[start - 1] = max(reaches.get(start - 1, -1), session.last_steps.get(name, -1))
        for step, reach in sorted(reaches.items()):
            if all(self._may_lose(name, step, starts[name], reach) for name in tops):
                for name, highest in self._highest.items():
                    self._highest[name] = {stretch: top for stretch, top in highest.items() if top <= step}
                return step
        return None

    def _may_lose(self, name: str, step: int, start: int | None, reach: int) -> bool:
        """Whether all its values after `step` are replaced, or lie where training has passed again without them."""
        lost = [top for top in self._highest[name].values() if top > step]
        return all(top <= reach if start is None else top >= start for top in lost)

    def _start(self, session: _Session, name: str) -> int | None:
        folder = self._folders.get(name)
        return session.purges[folder] if folder in session.purges else session.first_steps.get(name)
