"""A run's state in a file of its own, for trainers whose checkpoints have no room for it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trackhub._base.files import write_atomically
from trackhub._base.messages import describe, warn
from trackhub._run.controls import controls
from trackhub._run.logging.file_log import StrPath
from trackhub._run.opening.resume import read_state
from trackhub._run.ranks import detect_rank
from trackhub._run.run import Run

NAME = "trackhub-state.json"


class Saved(msgspec.Struct):
    """A run's state. An adapter's subclass adds the trainer's own counts at that moment."""

    trackhub: dict[str, Any]

    def __post_init__(self) -> None:
        read_state(self.trackhub)


_Kind = TypeVar("_Kind", bound=Saved)
_Content = TypeVar("_Content")


def _put_on_disk(path: str, content: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(path), content)


def _get_from_disk(path: str) -> bytes:
    return Path(path).read_bytes()


def save(run: Run, folder: StrPath, *, epoch_done: bool = True) -> None:
    """Write the state alone, for a trainer that needs nothing beside it."""
    write(run, Path(folder, NAME), run.state_dict(epoch_done=epoch_done))


def load(folder: StrPath) -> dict[str, Any] | None:
    """Return what `save()` wrote."""
    return _read(Path(folder, NAME), _get_from_disk, lambda content: Saved(content).trackhub)


def write(
    run: Run,
    path: StrPath,
    content: Saved | Mapping[str, Any],
    *,
    put: Callable[[str, bytes], None] = _put_on_disk,
) -> None:
    """Replace a JSON file beside the trainer's checkpoints. A process that does not record writes nothing.

    `put` replaces a file atomically in another kind of storage, such as a bucket.
    """
    # A copy of a run keeps its owner's rank, in whichever process it is.
    if not controls(run).records or not (controls(run).is_owner or detect_rank(lambda _: None) == 0):
        return
    fields = msgspec.structs.asdict(content) if isinstance(content, Saved) else content
    try:
        put(os.fspath(path), json.dumps(fields).encode())
    except Exception as error:  # Each kind of storage has errors of its own.
        reason = getattr(error, "strerror", None) or describe(error)
        run.warn(f"Cannot write {path} ({reason}), so a resumed training may start a new run.")


def read_as(
    kind: type[_Kind], path: StrPath, *, get: Callable[[str], bytes] = _get_from_disk
) -> _Kind | None:
    """Return None if there is no file, and with a warning if it is not a whole `kind`.

    `get` reads from another kind of storage, and raises `FileNotFoundError` for a missing file.
    """
    return _read(path, get, lambda content: msgspec.convert(content, kind))


def read(path: StrPath) -> dict[str, Any] | None:
    """Return any JSON object, unchecked."""
    return _read(path, _get_from_disk, dict)


def _read(path: StrPath, get: Callable[[str], bytes], parse: Callable[[Any], _Content]) -> _Content | None:
    try:
        return parse(json.loads(get(os.fspath(path))))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:
        warn(f"Cannot read {path} ({describe(error)}), so the training goes on in a new run.")
        return None
