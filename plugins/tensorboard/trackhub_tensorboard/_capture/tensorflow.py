"""TensorFlow 2 writes its events in C++, where nothing can be wrapped, so a thread follows the files."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from trackhub_tensorboard import _sdk
from trackhub_tensorboard._capture.home import ScriptWriter
from trackhub_tensorboard._capture.writers import ScriptWriters
from trackhub_tensorboard._format.file import EventFile
from trackhub_tensorboard._format.names import event_files

_PAUSE_SECONDS = 0.2


@dataclass
class _Followed:
    writer: ScriptWriter
    owner: Callable[[], object]
    suffix: str
    earlier: set[Path]
    path: Path | None = None
    """None until the file exists. In graph mode, it is created only when a session runs."""
    offset: int = 0
    was_dropped: bool = False


class Follower:
    def __init__(self, writers: ScriptWriters) -> None:
        self._writers = writers
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        writers.catch_up = self._catch_up

    def _reset(self) -> None:
        self._followed: list[_Followed] = []
        self._claimed: set[Path] = set()
        self._is_running = False

    def follow(self, own: Any, arguments: Mapping[str, Any]) -> None:
        logdir, suffix = (tf.get_static_value(arguments[name]) for name in ("logdir", "filename_suffix"))
        if logdir is None or "://" in _text(logdir):
            self._writers.capture.leave_out("TensorFlow writers whose folder is remote or computed")
            return
        # In graph mode, the writer's object can be dropped while its operations keep writing.
        owner = weakref.ref(own) if tf.executing_eagerly() else lambda: True
        # The `ScriptWriter` counts as open until its file has been read to the end.
        writer = ScriptWriter(_text(logdir), lambda: True, tf.compat.v1.Event)
        # Skip files that have values already. In a container, an earlier process can have had the same pid.
        earlier = {path for path in event_files(writer.folder) if EventFile(path, writer.reader).first}
        followed = _Followed(writer, owner, _text(suffix or ""), earlier)
        with self._writers.lock:
            self._writers.opened(writer)
            self._followed.append(followed)
            self._claim(followed)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._keep_reading, name="trackhub-tensorflow", daemon=True).start()

    def read(self, *, in_background: bool = False) -> None:
        with self._writers.lock:
            for each in self._followed:
                self._claim(
                    each
                )  # Claim all files before reading, so that none is taken for an earlier training's.
            for each in list(self._followed):
                own = each.owner()
                if own is None and in_background and not each.was_dropped:
                    # Wait one more round, since the script's thread may be in the middle of the writer's last flush.
                    each.was_dropped = True
                    return
                is_done = own is None or _sdk.is_closed(own)
                for event, offset, length in (
                    each.writer.reader.events(each.path, each.offset) if each.path else ()
                ):
                    each.offset = offset + length
                    if not event.file_version:
                        self._writers.take(each.writer, event)
                if is_done:
                    self._followed.remove(each)
                    self._writers.closed(each.writer)

    def _claim(self, followed: _Followed) -> None:
        for path in () if followed.path else reversed(event_files(followed.writer.folder)):
            is_ours = f".{os.getpid()}." in path.name and path.name.endswith(followed.suffix)
            if is_ours and path not in self._claimed and path not in followed.earlier:
                self._claimed.add(path)
                followed.path = followed.writer.file = path
                break

    def _keep_reading(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            with self._writers.capture.guard("tf.summary"):
                self.read(in_background=True)

    def _catch_up(self, flush: bool) -> None:
        for each in list(self._followed) if flush else ():
            if hasattr(own := each.owner(), "flush"):
                own.flush()
        self.read()


def _text(value: Any) -> str:
    return os.fsdecode(value.item() if hasattr(value, "item") else value)
