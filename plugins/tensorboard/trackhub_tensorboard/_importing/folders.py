"""The trainings in a folder of event files, as runs to import."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from trackhub.sources import FoundRun, Item
from trackhub_tensorboard._format.file import EventFile
from trackhub_tensorboard._format.layout import contents_of
from trackhub_tensorboard._format.names import FORMAT
from trackhub_tensorboard._format.records import Reader
from trackhub_tensorboard._format.trainings import Training, final_items, trainings_in


def runs_in(folder: Path, names: list[str], inside: Callable[[Path], bool]) -> Iterator[FoundRun]:
    contents = contents_of(folder, names, Reader(), inside)
    names[:] = [name for name in names if name not in contents.names]
    # The first rules made one run of all a folder's trainings, and a run of its own of some sub-folders.
    former = [
        _key(file, start) for file in contents.files + contents.trials for start in {file.rename(""), ""}
    ]
    for training in trainings_in(contents) if contents.files else ():
        trials: dict[Path, list[EventFile]] = defaultdict(list)
        for file in training.trials:
            trials[file.folder].append(file)
        # One call of add_hparams() describes the run itself. Several are a sweep.
        lone = trials.popitem()[1] if len(trials) == 1 else []
        yield (run := _run(folder, training, lone, former, has_children=bool(trials)))
        for path, files in trials.items():
            yield _run(path, Training(), files, [], parent=run)


def _run(
    folder: Path,
    training: Training,
    final: list[EventFile],
    former_keys: list[str],
    *,
    parent: FoundRun | None = None,
    has_children: bool = False,
) -> FoundRun:
    def read() -> Iterator[Item]:
        yield from training.items()
        for file in final:
            yield from final_items(file.items())

    files = training.files + final
    with_values = [file for file in training.files or final if file.first] or files
    first = min(with_values, key=lambda file: (file.first.wall_time if file.first else 0, file.path.name))
    opened = [file.opened for file in files if file.opened]
    is_a_run = has_children or any(file.first for file in files)
    return FoundRun(
        key=_key(first, first.rename("")),
        former_keys=former_keys,
        read=read,
        format=FORMAT,
        origin=folder,
        name=folder.name,
        parent=parent,
        created=min(opened) if opened and is_a_run else None,
    )


def _key(file: EventFile, prefix: str) -> str:
    """A file's name and its header's time can repeat, so its earliest summary is part of the key."""
    first = file.first
    beginning = (first.wall_time, first.step, first.summary.value[0].tag) if first else file.opened
    return f"tensorboard:{hashlib.sha256(ascii((prefix, file.path.name, beginning)).encode()).hexdigest()}"
