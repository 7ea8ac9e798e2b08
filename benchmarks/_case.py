"""Running each case in a process and a folder of its own, since the SDKs have threads and global state."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Turns = Callable[..., Iterator[Any]]


class Case:
    """A generator function that runs in another process, one turn at a time, so that cases can take turns."""

    def __init__(self, turns: Turns, *arguments: Any) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
        self._began = time.perf_counter()
        self._log = self.folder / "output.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, __file__, turns.__module__, turns.__name__, json.dumps(arguments)],
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.pid = self._process.pid

    def turn(self) -> Any:
        """Run up to the next `yield`, and return its value."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        if not (line := self._process.stdout.readline()):
            sys.exit(self._log.read_text(encoding="utf-8"))
        return json.loads(line)

    def finish(self) -> float:
        """Run to the end, and return the seconds that the whole process took."""
        assert self._process.stdin
        self._process.stdin.close()
        if self._process.wait():
            sys.exit(self._log.read_text(encoding="utf-8"))
        return time.perf_counter() - self._began


def peak_memory() -> float:
    """This process's own, in MB. `getrusage` would begin at its parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0]) / 1000


def _serve(module: str, function: str, arguments: str) -> None:
    # The SDKs print, so the answers get a descriptor of their own.
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)
        turns = getattr(__import__(module), function)(*json.loads(arguments))
        for _ in sys.stdin:
            print(json.dumps(next(turns)), file=answers)
    for _ in turns:
        pass


if __name__ == "__main__":
    _serve(*sys.argv[1:])
