"""Which event files make one run. Writers put parts of a run in sub-folders, which TensorBoard shows as runs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from trackhub.sources import Damage, FoundRun, Item, Summary, Values
from trackhub_tensorboard._format.names import (
    ESTIMATORS_SIDE,
    FORMAT,
    SIDE,
    TRIAL,
    is_event_file,
    is_line,
    line_name,
    only_events,
)
from trackhub_tensorboard._format.records import events_in
from trackhub_tensorboard._importing.file import EventFile
from trackhub_tensorboard._importing.restarts import items_of

_MOST_FINAL_VALUES = 1000


@dataclass
class Folder:
    path: Path
    inside: Callable[[Path], bool]

    def runs(self, names: list[str]) -> Iterator[FoundRun]:
        own = [self.path / name for name in names if is_event_file(name) and (self.path / name).is_file()]
        files, trials, taken = [EventFile(path) for path in own], {}, {path.name for path in own}
        for name in names:
            is_side = SIDE.fullmatch(name) or (own and ESTIMATORS_SIDE.fullmatch(name))
            below = only_events(self.path / name, self.inside) if own or is_side else None
            if not below:
                continue
            direct = [path for path in below if path.parent.name == name]
            if own and (lines := self._lines_of_charts(below)):
                files += lines
            elif own and below == direct and all(map(_is_trial, below)):
                trials[name] = [EventFile(path) for path in below]
            elif is_side and below == direct:
                files += [EventFile(path, partial("{}/{}".format, name)) for path in below]
            else:
                continue
            taken.add(name)
        names[:] = [name for name in names if name not in taken]
        if not files:
            return
        # One call of add_hparams() describes the run itself. Several are a sweep.
        lone = trials.popitem()[1] if len(trials) == 1 else []
        run = self._run(self.path, files, lone, None, has_children=bool(trials))
        yield run
        for name, trial in trials.items():
            yield self._run(self.path / name, [], trial, run)

    def _run(
        self,
        folder: Path,
        files: list[EventFile],
        final: list[EventFile],
        parent: FoundRun | None,
        *,
        has_children: bool = False,
    ) -> FoundRun:
        def read() -> Iterator[Item]:
            yield from items_of(files)
            for file in final:
                yield from (Summary(item.values) if type(item) is Values else item for item in file.items())

        # A file's name and its header's time can repeat, so the earliest summary is part of the key.
        heads = [(file, *_head(file.path)) for file in files + final]
        with_data = [each for each in heads[: len(files) or None] if each[2]] or heads
        file, _, first = min(
            with_data, key=lambda each: (each[2].wall_time if each[2] else 0, each[0].path.name)
        )
        beginning = (first.wall_time, first.step, first.summary.value[0].tag) if first else heads[0][1]
        key = hashlib.sha256(ascii((file.rename(""), file.path.name, beginning)).encode()).hexdigest()
        opened = [time for _, time, _ in heads if time]
        is_a_run = has_children or any(first for _, _, first in heads)
        return FoundRun(
            key=f"tensorboard:{key}",
            read=read,
            format=FORMAT,
            origin=folder,
            name=folder.name,
            parent=parent,
            created=min(opened) if opened and is_a_run else None,
        )

    def _lines_of_charts(self, paths: list[Path]) -> list[EventFile] | None:
        files, is_known = [], False
        for path in paths:
            first, relative = _head(path)[1], path.parent.relative_to(self.path).as_posix()
            tag = first.summary.value[0].tag if first else ""
            if first and not is_line(relative, tag):
                return None
            is_known = is_known or bool(first)
            files.append(EventFile(path, partial(line_name, relative)))
        return files if is_known else None


def _head(path: Path) -> tuple[float | None, Any]:
    """When a file was opened, and its first event with a summary."""
    opened = None
    for event in events_in(path):
        if type(event) is not Damage:
            opened = opened or event.wall_time
            if event.summary.value:
                return opened, event
    return opened, None


def _is_trial(path: Path) -> bool:
    """Whether `add_hparams()` wrote this: an experiment, and one value for each metric."""
    events = (each for each in events_in(path) if type(each) is not Damage)
    tags = list(islice((value.tag for each in events for value in each.summary.value), _MOST_FINAL_VALUES))
    return tags[:1] == [TRIAL] and len(set(tags)) == len(tags) < _MOST_FINAL_VALUES
