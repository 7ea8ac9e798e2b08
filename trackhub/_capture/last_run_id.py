"""Remembering the run into which an SDK's run or folder was last captured, for other processes and later scripts."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from trackhub._base.files import write_atomically
from trackhub._base.locks import locked
from trackhub._journal.folder import make_root


class LastRunId:
    def __init__(self, root: Path, key: str) -> None:
        self._root = root
        self._path = root / ".captured" / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]

    def read(self) -> str | None:
        try:
            return self._path.read_text(encoding="utf-8")
        except OSError:
            return None

    def write(self, run_id: str) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            write_atomically(self._path, run_id.encode())

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the file, so that only one of several processes that begin at the same time starts a run."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # If the folder is not writable, starting the run reports it.
                make_root(self._root)
                self._path.parent.mkdir(exist_ok=True)
                stack.enter_context(locked(self._path.with_suffix(".lock")))
            yield
