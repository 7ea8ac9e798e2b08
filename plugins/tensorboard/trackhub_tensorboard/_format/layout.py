"""Which folders are one run. Writers put parts of a run in sub-folders, which TensorBoard shows as runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from trackhub_tensorboard._format.file import EventFile
from trackhub_tensorboard._format.names import (
    DEEPEST,
    ESTIMATORS_SIDE,
    SIDE,
    event_files,
    is_event_file,
    only_events,
)
from trackhub_tensorboard._format.records import Reader

TRIAL = "_hparams_/experiment"
"""The first tag that `add_hparams()` writes, in a sub-folder for each call."""
_MOST_FINAL_VALUES = 1000


class Place(NamedTuple):
    """Where a writer's folder belongs."""

    home: Path
    """The folder of its run."""
    prefix: str = ""
    line: str = ""
    """For a line of `add_scalars()`: its folder, relative to that of the script's own writer."""
    is_trial: bool = False

    def rename(self, tag: str) -> str:
        return f"{self.prefix}{tag}/{self.line[len(tag) + 1 :]}" if self.line else self.prefix + tag


def place_of(folder: Path, tag: str = "", *, is_trial: bool = False, top: Path | None = None) -> Place:
    """`tag` is the first that the folder's writer has. No run is looked for above `top`."""
    above = [each for each in folder.parents[:DEEPEST] if not top or each.is_relative_to(top)]
    for each in above if tag else ():
        # add_scalars("loss", {"a": 1}) writes the tag `loss` in `loss_a`, or with tensorboardX in `loss/a`.
        relative = folder.relative_to(each).as_posix()
        if relative.startswith((tag.replace("/", "_") + "_", tag + "/")) and event_files(each):
            return place_of(each, top=top)._replace(line=relative)
    if not above or not (is_trial or SIDE.fullmatch(folder.name) or ESTIMATORS_SIDE.fullmatch(folder.name)):
        return Place(folder)
    outer = place_of(folder.parent, top=top) if event_files(folder.parent) else None
    if outer and is_trial:
        return Place(outer.home, is_trial=True)
    if (outer or SIDE.fullmatch(folder.name)) and only_events(folder) is not None:
        outer = outer or Place(folder.parent)
        return Place(outer.home, f"{outer.prefix}{folder.name}/")
    return Place(folder)


def is_trial(events: Iterable[Any]) -> bool:
    """Whether `add_hparams()` wrote these: an experiment, and one value for each metric."""
    every_tag = (value.tag for event in events for value in event.summary.value)
    if next(every_tag, None) != TRIAL:
        return False
    tags = list(islice(every_tag, _MOST_FINAL_VALUES))
    return len(set(tags)) == len(tags) < _MOST_FINAL_VALUES


class Contents(NamedTuple):
    files: list[EventFile]
    trials: list[EventFile]
    names: set[str]
    """The names of the run's sub-folders that hold the files."""


def contents_of(
    home: Path, names: list[str], reader: Reader, inside: Callable[[Path], bool] = Path.exists
) -> Contents:
    """The event files among and below `names` that belong to `home`. A sub-folder is never split."""
    own = [name for name in names if is_event_file(name) and (home / name).is_file()]
    contents = Contents([EventFile(home / name, reader) for name in own], [], set(own))
    for name in names:
        below = only_events(home / name, inside) if own or SIDE.fullmatch(name) else None
        files = [EventFile(path, reader) for path in below or ()]
        places = {file: _place_of_file(file, home) for file in files}
        homes = {place.home for file, place in places.items() if file.first or place.home == home}
        if homes == {home}:
            contents.names.add(name)
            for file, place in places.items():
                file.rename = place.rename
                (contents.trials if place.is_trial else contents.files).append(file)
    return contents


def _place_of_file(file: EventFile, top: Path) -> Place:
    tag = file.first.summary.value[0].tag if file.first else ""
    return place_of(file.folder, tag, is_trial=tag == TRIAL and is_trial(file.events()), top=top)
