"""One worker process, and the pipes to it."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from trackhub._workers.detached import Detached
from trackhub._workers.protocol import HELD_SIGNALS, FromWorker, ToWorker, line

# Workers are started with `python -c`, since multiprocessing would import the user's __main__ again.
_BOOTSTRAP = (
    "import os, sys; sys.path[:] = os.environ.pop('TRACKHUB_WORKER_PATH').split(os.pathsep); "
    "from trackhub._workers.worker import main; main()"
)


class Context(msgspec.Struct, frozen=True):
    """What a worker inherits, as it was at `start()`."""

    cwd: str
    environ: dict[str, str]
    path: list[str]

    @classmethod
    def current(cls) -> Context:
        # What a worker gives to a tracker's SDK must not be captured.
        environ = {name: value for name, value in os.environ.items() if name != "TRACKHUB_CAPTURE"}
        return cls(os.getcwd(), environ, [os.path.abspath(entry) for entry in sys.path])


def reserve_standard_streams() -> None:
    """Open /dev/null on closed standard streams. Otherwise a pipe or journal gets their numbers, and stray output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


class WorkerProcess:
    """A worker process, which starts when this is created. Only `kill` and `wait_for_pipes` block."""

    detaches = False
    """Whether to start workers as `Detached`. Capture sets this, since a captured script expects no extra children."""

    def __init__(self, name: str, context: Context, *, deadline: float, log: Path | None = None) -> None:
        """The worker ends itself if one hook takes longer than `deadline` seconds."""
        own = {"TRACKHUB_WORKER": "1", "TRACKHUB_WORKER_PATH": os.pathsep.join(context.path)}
        # A group of its own keeps Ctrl-C and a launcher's clean-up away from it.
        group: dict[str, Any] = (
            {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
        )
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            their_inbox, self._outbox = os.pipe()
            theirs.callback(os.close, their_inbox)
            ours.callback(os.close, self._outbox)
            self._inbox, their_outbox = os.pipe()
            theirs.callback(os.close, their_outbox)
            ours.callback(os.close, self._inbox)
            output = theirs.enter_context(open(log or os.devnull, "ab"))
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            start = Detached if self.detaches else subprocess.Popen
            self._process: Detached | subprocess.Popen[bytes] = start(
                [
                    sys.executable,
                    "-c",
                    _BOOTSTRAP,
                    name,
                    *map(str, (their_inbox, their_outbox, deadline, os.getpid())),
                ],
                cwd=context.cwd if os.path.isdir(context.cwd) else None,
                env=context.environ | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(their_inbox, their_outbox),
                **group,
            )
            self._pipes = ours.pop_all()
        self.pid = self._process.pid
        os.set_blocking(self._inbox, False)
        os.set_blocking(self._outbox, False)
        self._received, self._unsent = bytearray(), b""

    def send(self, message: ToWorker) -> None:
        self._unsent += line(message)
        self._write()

    def exchange(self) -> list[FromWorker]:
        """Send what the pipe had no room for, and return the messages that have come."""
        self._write()
        known = len(self._received)
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._inbox, 1 << 16):
                self._received += chunk
        # Only the new bytes are searched, since one answer can be many megabytes.
        end = self._received.rfind(b"\n", known) + 1
        lines = self._received[:end].splitlines()
        del self._received[:end]
        return [msgspec.json.decode(text, type=FromWorker) for text in lines]

    def wait_for_pipes(self, seconds: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._inbox, selectors.EVENT_READ)
            if self._unsent:
                selector.register(self._outbox, selectors.EVENT_WRITE)
            selector.select(seconds)

    def exit_status(self) -> int | str | None:
        return self._process.poll()

    def dismiss(self) -> None:
        """Close the pipes. The worker then delivers what it can, and exits."""
        self._pipes.close()

    def disown(self) -> None:
        """Let go of the worker in a forked process, which is not its parent and so cannot wait for it."""
        self.dismiss()
        self._process.returncode = 0

    def kill(self, *, patience: float = 0) -> None:
        """End the worker and whatever its SDK has started, unless it leaves within `patience` seconds."""
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            if patience:
                self._process.wait(patience)
                return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while self._unsent:
                self._unsent = self._unsent[os.write(self._outbox, self._unsent) :]
