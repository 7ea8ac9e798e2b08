"""The trainer's side of its workers: starting, reusing, restarting and ending them."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._delivery.progress import Progress
from trackhub._journal.folder import RunFolder
from trackhub._setup.targets import Choice, Target
from trackhub._workers.cores import is_runnable
from trackhub._workers.credentials import renewed
from trackhub._workers.handles import Handle
from trackhub._workers.protocol import (
    HELD_SIGNALS,
    Alive,
    Deliver,
    FromWorker,
    Hurry,
    Notice,
    Renew,
    ToWorker,
    Waited,
    line,
)

HOOK_DEADLINE = 120.0
_IDLE_SECONDS = 120.0
_STARTUP_SECONDS = 60.0
_NICENESS = 10
# Workers are started with `python -c`, since multiprocessing would import the user's __main__ again.
_BOOTSTRAP = (
    "import os, sys; sys.path[:] = os.environ.pop('TRACKHUB_WORKER_PATH').split(os.pathsep); "
    "from trackhub._workers.worker import main; main()"
)
_keys = itertools.count()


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
    """Fill closed standard streams. A pipe or a journal would get their numbers, and with them stray output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


class WorkerHandle(Handle):
    """Creating one starts the delivery."""

    def __init__(
        self,
        folder: RunFolder,
        target: Target,
        warn: WarnOnce,
        context: Context,
        timeout: float,
        *,
        for_trainer: bool = False,
    ) -> None:
        super().__init__(folder, target, warn)
        self.request = Deliver(next(_keys), str(folder.path), target, timeout, for_trainer)
        self.crashes = self.uploads_before_restart = 0
        self._worker = pool.submit(self, context)

    def update(self, progress: Progress) -> None:
        if progress.acknowledged > self.progress.acknowledged:
            self.crashes = 0
        progress.sent = max(progress.sent, self.progress.sent)
        progress.completed_uploads += self.uploads_before_restart
        self.hear(progress, None)

    def nudge(self) -> None:
        with pool.lock:
            self._worker.send(Hurry())

    def is_working(self) -> bool:
        with pool.lock:
            is_working = self.progress.is_uploading or self._worker.is_working()
            return is_working and self.progress.failures + self.crashes < 3

    def is_queued(self) -> bool:
        with pool.lock:
            # If any run has a fault, they probably all do, and waiting for each to fail in turn could take hours.
            is_sound = not any(each.progress.error for each in self._worker.handles.values())
            return is_sound and self._worker.serving not in (None, self.request.key)

    def give_up(self) -> None:
        """The worker may be stuck in a call, so it is killed, and restarted for its other runs."""
        with pool.lock:
            if self._worker.handles.pop(self.request.key, None):
                self._worker.kill()


class _Worker:
    def __init__(self, choice: Choice, context: Context) -> None:
        self.choice = choice
        self.serving: int | None = None
        self.handles: dict[int, WorkerHandle] = {}
        self.idle_since = time.monotonic()
        self.context = context
        self._process: subprocess.Popen[bytes] | None = None
        self._inbox = self._outbox = -1
        self._received, self._unsent = b"", b""
        self._heard_at = self._extra_seconds = self._waited = self._restart_at = 0.0

    def send(self, message: ToWorker) -> None:
        if self._process:
            self._unsent += line(message)
            self._write()

    def renew_credentials(self) -> None:
        if variables := renewed(self.context.environ, dict(os.environ)):
            self.context = msgspec.structs.replace(self.context, environ=self.context.environ | variables)
            self.send(Renew(variables))

    def poll(self) -> None:
        if self._process:
            self._write()
            exited = self._process.poll()
            self._read()
            if exited is not None:
                self._restart_later(f"Its worker ended with status {exited}")
            elif self._is_hung(self._process.pid):
                self._restart_later("Its worker hung")
        if not self._process and self.handles and time.monotonic() >= self._restart_at:
            try:
                self._start()
            except OSError as error:
                self._restart_later(f"Its worker cannot start ({error})")

    def is_working(self) -> bool:
        if not self._process:
            return False
        if time.monotonic() < self._heard_at + self._extra_seconds:
            return True
        # At low priority on a busy machine, a healthy worker can wait long for its turn on a core.
        return is_runnable(self._process.pid)

    def dismiss(self) -> subprocess.Popen[bytes] | None:
        """Close the pipes. The worker then delivers what it can, and exits."""
        process, self._process, self.serving = self._process, None, None
        if process:
            os.close(self._inbox)
            os.close(self._outbox)
        return process

    def kill(self) -> None:
        if process := self.dismiss():
            _kill(process)

    def _is_hung(self, pid: int) -> bool:
        silence = time.monotonic() - self._heard_at - self._extra_seconds - self._waited
        # One that gets no core at all cannot say so. One that computes for ever is ended by its own watchdog.
        return silence > HOOK_DEADLINE + 2 and (silence > 30 * HOOK_DEADLINE or not is_runnable(pid))

    def _start(self) -> None:
        first = next(iter(self.handles.values()))
        log_path = first.target.folder_in(first.folder) / "worker.log"
        own = {"TRACKHUB_WORKER": "1", "TRACKHUB_WORKER_PATH": os.pathsep.join(self.context.path)}
        # A group of its own keeps Ctrl-C and a launcher's clean-up away from it.
        group: dict[str, Any] = (
            {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
        )
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            their_inbox, outbox = os.pipe()
            theirs.callback(os.close, their_inbox)
            ours.callback(os.close, outbox)
            inbox, their_outbox = os.pipe()
            theirs.callback(os.close, their_outbox)
            ours.callback(os.close, inbox)
            log = theirs.enter_context(open(log_path if log_path.parent.is_dir() else os.devnull, "ab"))
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOTSTRAP,
                    self.choice.name,
                    str(their_inbox),
                    str(their_outbox),
                    str(HOOK_DEADLINE),
                ],
                cwd=self.context.cwd if os.path.isdir(self.context.cwd) else None,
                env=self.context.environ | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(their_inbox, their_outbox),
                **group,
            )
            ours.pop_all()
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + _NICENESS)
        self._inbox, self._outbox = inbox, outbox
        os.set_blocking(inbox, False)
        os.set_blocking(outbox, False)
        self._received, self._unsent = b"", b""
        self._heard_at, self._extra_seconds, self._waited = time.monotonic(), _STARTUP_SECONDS, 0.0
        for handle in self.handles.values():
            handle.uploads_before_restart = handle.progress.completed_uploads
            self.send(handle.request)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while self._unsent:
                self._unsent = self._unsent[os.write(self._outbox, self._unsent) :]

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._inbox, 1 << 16):
                self._received += chunk
        *lines, self._received = self._received.split(b"\n")
        for text in lines:
            message = msgspec.json.decode(text, type=FromWorker)
            if isinstance(message, Waited):
                self._waited += message.seconds
                continue
            self._heard_at, self._waited = time.monotonic(), 0.0
            if isinstance(message, Alive):
                self.serving, self._extra_seconds = message.serving, message.extra_seconds
                if message.serving in self.handles:
                    self.handles[message.serving].turns += 1
            elif handle := self.handles.get(message.key):
                if isinstance(message, Notice):
                    handle.hear(handle.progress, message.message)
                    continue
                handle.update(message.progress)
                if handle.progress.done or handle.progress.refused:
                    del self.handles[message.key]
                    self.idle_since = time.monotonic()

    def _restart_later(self, reason: str) -> None:
        self.kill()
        for handle in self.handles.values():
            handle.crashes += 1
            handle.hear(msgspec.structs.replace(handle.progress, error=reason, is_uploading=False), None)
        crashes = min((handle.crashes for handle in self.handles.values()), default=0)
        self._restart_at = time.monotonic() + min(0.1 * (2 ** min(crashes, 10) - 2), 30)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)


class Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._workers: list[_Worker] = []
        self._leaving: list[subprocess.Popen[bytes]] = []
        self._supervising = False

    def submit(self, handle: WorkerHandle, context: Context) -> _Worker:
        """Hand a run to a worker. An SDK takes seconds to import, so one that fits is used again."""
        choice = handle.target.choice
        with self.lock:
            worker = next(
                (each for each in self._workers if (each.choice, each.context) == (choice, context)), None
            )
            if not worker:
                self._retire(lambda each: each.choice.name == choice.name)
                worker = _Worker(choice, context)
                self._workers.append(worker)
            worker.handles[handle.request.key] = handle
            worker.send(handle.request)
            worker.poll()
            if not self._supervising:
                self._supervising = True
                threading.Thread(target=self._supervise, name="trackhub-supervisor", daemon=True).start()
        return worker

    def poll(self) -> None:
        with self.lock:
            for worker in self._workers:
                worker.poll()
                if any(
                    each.progress.needs_credentials for each in worker.handles.values()
                ) and self._is_newest(worker):
                    worker.renew_credentials()
            self._retire(lambda each: time.monotonic() - each.idle_since > _IDLE_SECONDS)
            self._leaving = [process for process in self._leaving if process.poll() is None]

    def shut_down(self) -> None:
        """See the idle workers out. Those with work left, as after Ctrl-C in `finish()`, go on alone."""
        with self.lock:
            self._retire(lambda _: True)
            for worker in self._workers:
                worker.dismiss()
            leaving, self._leaving, self._workers = self._leaving, [], []
        for process in leaving:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                _kill(process)

    def forget_inherited(self) -> None:
        # A fork that kept the pipes open would hide the trainer's death from the workers.
        for worker in self._workers:
            if process := worker.dismiss():
                process.returncode = 0
        Pool.__init__(self)

    def _is_newest(self, worker: _Worker) -> bool:
        """Credentials that a later `start()` took along with other options may be for another server."""
        later = self._workers[self._workers.index(worker) + 1 :]
        return not any(
            each.choice.plugin == worker.choice.plugin
            and each.choice.options != worker.choice.options
            and renewed(worker.context.environ, each.context.environ)
            for each in later
        )

    def _retire(self, chosen: Callable[[_Worker], bool]) -> None:
        for worker in [each for each in self._workers if not each.handles and chosen(each)]:
            self._workers.remove(worker)
            if process := worker.dismiss():
                self._leaving.append(process)

    def _supervise(self) -> None:
        while True:
            time.sleep(0.5)
            with self.lock:
                self.poll()
                if not self._workers and not self._leaving:
                    self._supervising = False
                    return


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.forget_inherited)
