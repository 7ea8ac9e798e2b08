"""Recording what a run reads. A large input is hashed in a thread, so that training does not wait for it."""

from __future__ import annotations

import os
import re
import threading
import time
from pathlib import Path
from typing import Any

import msgspec

from trackhub._base import files
from trackhub._base.messages import WarnOnce, describe, say
from trackhub._contract.data import Input
from trackhub._journal.inputs import plain_input
from trackhub._journal.records import Kind
from trackhub._run.logging.recorder import Recorder
from trackhub._values.params import text_of

_HASHED_AT_ONCE_BYTES = 16_000_000
_URI = re.compile(r"[A-Za-z][\w+.-]+:")


class InputLog:
    def __init__(self, recorder: Recorder, warn: WarnOnce) -> None:
        self._recorder = recorder
        self._warn = warn
        self._hashing: list[tuple[threading.Thread, Path]] = []

    def use(self, source: object, name: str | None, type: str, digest: str | None) -> None:
        if not self._recorder.needs_values:
            return
        if not (isinstance(source, (str, os.PathLike)) and (given := os.fsdecode(source))):
            self._warn(f"use_artifact() takes a path or a URI, so {text_of(source)[:80]!r} is not recorded.")
            return
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if _URI.match(given) and not os.path.exists(path):
            self.add(plain_input(name, type, given, digest))
            return
        input, now = plain_input(name, type, str(path), digest), time.time_ns()
        if digest:
            self.add(input)
        elif not (os.path.isfile(path) or os.path.isdir(path)):
            self._warn(f"The input {input.name} is not recorded, since there is no file or folder at {path}.")
        elif path.is_file() and path.stat().st_size <= _HASHED_AT_ONCE_BYTES:
            self._recorder.emit(Kind.INPUT, self._hashed(input, path, now))
        else:
            # Write a record without the digest at once, so that a run that is killed meanwhile still says what it read.
            self._recorder.emit(Kind.INPUT, {**msgspec.to_builtins(input), "hashing": True})
            thread = threading.Thread(target=self._add_hashed, args=(input, path, now), daemon=True)
            self._hashing.append((thread, path))
            thread.start()

    def add(self, input: Input) -> None:
        self._recorder.emit(Kind.INPUT, msgspec.to_builtins(input))

    def wait(self) -> None:
        for thread, path in self._hashing:
            thread.join(2)
            if thread.is_alive():
                say(f"waiting for the digest of {path}. To skip this, give use_artifact() a digest.")
                thread.join()
            self._recorder.settle()

    def _add_hashed(self, input: Input, path: Path, since: int) -> None:
        body = self._hashed(input, path, since)
        # Not `emit()`, which would run the callbacks in this thread.
        with self._recorder.lock:
            if not self._recorder.closed:
                self._recorder.write(Kind.INPUT, body)

    def _hashed(self, input: Input, path: Path, since: int) -> dict[str, Any]:
        """Return the body of the input's record, with its hashes unless the input cannot be read or has changed."""
        body: dict[str, Any] = msgspec.to_builtins(input)
        try:
            hashes = {"digest": files.digest(path), "sample": files.sample(path)}
            if since < files.modified(path) <= time.time_ns():
                raise OSError("it changed while it was read")
        except OSError as error:
            self._warn(f"The input {input.name} is recorded without a digest ({describe(error)}).")
            return body
        return body | hashes
