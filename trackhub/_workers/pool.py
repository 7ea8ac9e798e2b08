"""The trainer's side of its workers: starting, reusing, restarting and ending them."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable

import msgspec

from trackhub._base.messages import WarnOnce
from trackhub._delivery.progress import Progress
from trackhub._journal.folder import RunFolder
from trackhub._setup.targets import Choice, Target
from trackhub._workers.cores import is_runnable
from trackhub._workers.credentials import renewed
from trackhub._workers.handles import Handle
from trackhub._workers.process import Context, WorkerProcess
from trackhub._workers.protocol import (
    Alive,
    Deliver,
    FromWorker,
    Hurry,
    Notice,
    Renew,
    Report,
    ToWorker,
    Waited,
)

HOOK_DEADLINE = 120.0
_IDLE_SECONDS = 120.0
_STARTUP_SECONDS = 60.0
_NICENESS = 10
_LAST_NOTICE_SECONDS = 2.0
_keys = itertools.count()


class WorkerHandle(Handle):
    """A delivery that runs in a worker. Creating the handle starts the delivery."""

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
        self._process: WorkerProcess | None = None
        self._heard_at = self._extra_seconds = self._waited = self._restart_at = 0.0

    def send(self, message: ToWorker) -> None:
        if self._process:
            self._process.send(message)

    def renew_credentials(self) -> None:
        if variables := renewed(self.context.environ, dict(os.environ)):
            self.context = msgspec.structs.replace(self.context, environ=self.context.environ | variables)
            self.send(Renew(variables))

    def poll(self) -> None:
        if self._process:
            exited = self._process.exit_status()
            for message in self._process.exchange():
                self._hear(message)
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

    def dismiss(self) -> WorkerProcess | None:
        process, self._process, self.serving = self._process, None, None
        if process:
            process.dismiss()
        return process

    def kill(self) -> None:
        if process := self.dismiss():
            process.kill()

    def _is_hung(self, pid: int) -> bool:
        silence = time.monotonic() - self._heard_at - self._extra_seconds - self._waited
        # A runnable worker gets far longer, since it may have had no core. Its own watchdog ends an endless loop.
        return silence > HOOK_DEADLINE + 2 and (silence > 30 * HOOK_DEADLINE or not is_runnable(pid))

    def _start(self) -> None:
        first = next(iter(self.handles.values()))
        home = first.target.folder_in(first.folder)
        log = home / "worker.log" if home.is_dir() else None
        self._process = WorkerProcess(self.choice.name, self.context, deadline=HOOK_DEADLINE, log=log)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + _NICENESS)
        self._heard_at, self._extra_seconds, self._waited = time.monotonic(), _STARTUP_SECONDS, 0.0
        for handle in self.handles.values():
            handle.uploads_before_restart = handle.progress.completed_uploads
            self.send(handle.request)

    def _hear(self, message: FromWorker) -> None:
        if isinstance(message, Waited):
            self._waited += message.seconds
            return
        self._heard_at, self._waited = time.monotonic(), 0.0
        if isinstance(message, Alive):
            self.serving, self._extra_seconds = message.serving, message.extra_seconds
            if message.serving in self.handles:
                self.handles[message.serving].turns += 1
        elif isinstance(message, Notice) and (handle := self.handles.get(message.key)):
            handle.hear(handle.progress, message.message)
        elif isinstance(message, Report) and (handle := self.handles.get(message.key)):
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


class Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._workers: list[_Worker] = []
        self._leaving: list[WorkerProcess] = []
        self._supervising = False

    def submit(self, handle: WorkerHandle, context: Context) -> _Worker:
        """Hand a run to a worker. An SDK takes seconds to import, so a worker with the same options is reused."""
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
                # No thread can start while Python shuts down. `wait()` polls the pool itself.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._supervise, name="trackhub-supervisor", daemon=True).start()
                    self._supervising = True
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
            self._leaving = [process for process in self._leaving if process.exit_status() is None]

    def shut_down(self) -> None:
        """End the idle workers and wait for them. Those with work left, as after Ctrl-C in `finish()`, go on alone."""
        # A container or a scheduler ends the workers with this process, so give notifiers a moment to post the end.
        deadline = time.monotonic() + _LAST_NOTICE_SECONDS
        while time.monotonic() < deadline and any(
            each.choice.notifies and each.handles for each in self._workers
        ):
            time.sleep(0.01)
            self.poll()
        with self.lock:
            self._retire(lambda _: True)
            for worker in self._workers:
                worker.dismiss()
            leaving, self._leaving, self._workers = self._leaving, [], []
        for process in leaving:
            process.kill(patience=10)

    def forget_inherited(self) -> None:
        # A fork that kept the pipes open would hide the trainer's death from the workers.
        for worker in self._workers:
            if process := worker.dismiss():
                process.disown()
        Pool.__init__(self)

    def _is_newest(self, worker: _Worker) -> bool:
        """False if a later `start()` had other options and new credentials, which may be for another server."""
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
