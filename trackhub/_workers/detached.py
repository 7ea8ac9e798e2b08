"""A process that this one starts, but that is not its child.

A captured script may reap its children with `os.wait()` until none is left, and would then wait for a worker for ever.
"""

from __future__ import annotations

import os
import selectors
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_LAUNCHER = (
    "import os, sys; "
    "print(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, setpgroup=0, "
    "file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)]))"
)


class Detached:
    """Stands in for `subprocess.Popen`. The process leads its own group, and its stdout goes to its stderr."""

    def __init__(
        self, command: Sequence[str], *, pass_fds: Sequence[int], stdout: object, **options: Any
    ) -> None:
        self.returncode: int | str | None = None
        # Only a parent can wait for a process, so the exit is noticed by a pipe that closes with it.
        watched, held = os.pipe()
        self._pipe = os.fdopen(watched, "rb", buffering=0)
        try:
            launcher = [sys.executable, "-I", "-S", "-c", _LAUNCHER, *command]
            with subprocess.Popen(
                launcher, stdout=subprocess.PIPE, pass_fds=(*pass_fds, held), **options
            ) as process:
                answer = process.communicate()[0]
        finally:
            os.close(held)
        if not answer:
            self._pipe.close()
            raise OSError(f"{command[0]} could not be started")
        self.pid = int(answer)

    def poll(self, timeout: float = 0) -> int | str | None:
        if self.returncode is None:
            with selectors.DefaultSelector() as selector:
                selector.register(self._pipe, selectors.EVENT_READ)
                if selector.select(timeout):
                    self.returncode = "unknown"
        return self.returncode

    def wait(self, timeout: float) -> None:
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)

    def __del__(self) -> None:
        self._pipe.close()
