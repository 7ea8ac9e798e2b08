"""Reading a captured script's event files, with the SDK that it has loaded and nothing else."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from trackhub_tensorboard._format.names import ESTIMATORS_SIDE, SIDE, is_event_file, is_line, only_events

_HEAD, _TAIL = 12, 4


class Tail:
    """An event file that may still be growing. Checksums are not read, since that needs a further library."""

    def __init__(self, path: Path, event_class: Any) -> None:
        self._path = path
        self._parse = event_class.FromString
        self._offset = 0

    def new_events(self) -> Iterator[Any]:
        with contextlib.suppress(OSError, DecodeError), self._path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(self._offset)
            while len(head := file.read(_HEAD)) == _HEAD:
                length = int.from_bytes(head[:8], "little") + _TAIL
                if self._offset + _HEAD + length > size:
                    return
                self._offset += _HEAD + length
                yield self._parse(file.read(length)[:-_TAIL])


def event_files(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(_names_in(folder)) if is_event_file(name)]


def first_tag(path: Path, event_class: Any) -> str:
    events = Tail(path, event_class).new_events()
    return next((str(value.tag) for event in events for value in event.summary.value), "")


def home_of(folder: Path) -> Path:
    """The folder of the run that a writer's folder is part of."""
    return folder.parent if SIDE.fullmatch(folder.name) and only_events(folder) is not None else folder


def files_of_run(home: Path, event_class: Any) -> Iterator[Path]:
    """The files that an import would read as the run in `home`."""
    yield from (own := event_files(home))
    for name in _names_in(home):
        is_side = SIDE.fullmatch(name) or (own and ESTIMATORS_SIDE.fullmatch(name))
        for path in (only_events(home / name) if own or is_side else None) or ():
            if is_side or is_line(path.parent.relative_to(home).as_posix(), first_tag(path, event_class)):
                yield path


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
