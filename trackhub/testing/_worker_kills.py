"""Killing a tracker's worker with SIGKILL just before one of the tracker's writes.

A kill at a random moment would rarely fall between two writes. So the worker counts the calls through which
Python writes to a file, a socket or SQLite, and kills itself before the call that the test has asked for.
"""

from __future__ import annotations

import importlib
import io
import os
import runpy
import signal
import socket
import sqlite3
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from trackhub import hookimpl
from trackhub.testing._faults import Faults, with_faults

_OS_WRITES = {os.write, os.replace, os.rename, os.truncate, os.unlink}


class KillSwitch:
    """Two files through which a test and the worker talk."""

    def __init__(self, folder: Path) -> None:
        self._request, self._report = folder / "kill-before", folder / "writes-counted"

    def request(self, before_write: int) -> None:
        """Ask for a kill during the next delivery of points. If there is no such write, it follows `on_flush`."""
        self._report.unlink(missing_ok=True)
        self._request.write_text(str(before_write), encoding="utf-8")

    def requested(self) -> int | None:
        return int(self._request.read_bytes()) if self._request.exists() else None

    def kill(self, writes: int) -> None:
        self._request.unlink()
        self._report.write_text(str(writes), encoding="utf-8")
        os.kill(os.getpid(), signal.SIGKILL)

    def writes_counted(self) -> int:
        """How many writes the worker had come to when it was killed."""
        return int(self._report.read_bytes())


def worker_module(tracker: type, hooks: Sequence[str], folder: Path) -> str | None:
    """Return the source of a module that has `tracker` for a worker, or None if no other process can find the class."""
    module = sys.modules.get(tracker.__module__)
    file = getattr(module, "__file__", None)
    if not file or getattr(module, tracker.__qualname__, None) is not tracker:
        return None
    arguments = (tracker.__module__, file, tracker.__qualname__, list(hooks), str(folder))
    return f"from {__name__} import killable\n\nTracker = killable{arguments!r}\n"


def killable(module: str, file: str, name: str, hooks: Sequence[str], folder: str) -> type:
    """In the worker: find the class, and return a subclass that obeys the kill switch in `folder`."""
    try:
        found = vars(importlib.import_module(module))
    except ImportError:
        found = {}
    if found.get("__file__") != file:  # pytest can load a test file under a name that no import finds.
        found = runpy.run_path(file)
    counter = _WriteCounter(KillSwitch(Path(folder)))
    wrappers = {
        f"_count_writes_in_{hook}": hookimpl(specname=hook, wrapper=True)(counter.wrapper(hook))
        for hook in ("on_scalars", "on_flush")  # on_batch is called from within these.
    }
    # What a kill leaves behind, such as a lock, may fail a few tries.
    return type(name, (with_faults(found[name], hooks, Faults(errors_to_retry=5)),), wrappers)


class _WriteCounter:
    def __init__(self, switch: KillSwitch) -> None:
        self._switch = switch
        self._kill_before: int | None = None
        self._writes: Counter[object] = Counter()

    def wrapper(self, hook: str) -> Callable[[Any], Generator[None, Any, Any]]:
        def around(tracker: Any) -> Generator[None, Any, Any]:
            if hook == "on_scalars":
                self._kill_before = self._switch.requested()
            if self._kill_before is None:
                return (yield)
            sys.setprofile(self._on_call)
            try:
                results = yield
            finally:
                sys.setprofile(None)
            if hook == "on_flush":
                self._switch.kill(self._writes.total())
            return results

        return around

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or not _is_write(function):
            return
        place = tuple((each.f_code, line) for each, line in traceback.walk_stack(frame))
        # Two turns of a loop show as much as all of them.
        self._writes[place] = min(self._writes[place] + 1, 2)
        if self._writes.total() == self._kill_before:
            self._switch.kill(self._writes.total())


def _is_write(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), function.__name__
    if isinstance(owner, (sqlite3.Connection, sqlite3.Cursor)):
        database = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
        # Within a transaction, a kill has the same effect before any statement.
        return name in ("commit", "__exit__") or (name.startswith("execute") and not database.in_transaction)
    if name in ("write", "writelines", "truncate") and isinstance(owner, io.IOBase):
        return not isinstance(owner, (io.StringIO, io.BytesIO))
    return function in _OS_WRITES or (isinstance(owner, socket.socket) and name.startswith("send"))
