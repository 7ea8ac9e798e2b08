"""The process that runs one tracker's SDK, for as many runs as its trainer gives it."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import io
import os
import queue
import select
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from trackhub._base import locks
from trackhub._base.secrets import mask_text
from trackhub._delivery.delivery import Delivery
from trackhub._delivery.progress import Progress
from trackhub._journal.folder import RunFolder
from trackhub._reading.outline import outline_of
from trackhub._setup.discovery import Plugin
from trackhub._values.params import text_of
from trackhub._workers.cores import Cores
from trackhub._workers.pacing import Pace
from trackhub._workers.protocol import (
    HELD_SIGNALS,
    Alive,
    Ask,
    Deliver,
    FromWorker,
    Hurry,
    Notice,
    Renew,
    Reply,
    Report,
    ToWorker,
    Waited,
    line,
)
from trackhub._workers.questions import answer
from trackhub._workers.sdk_import import import_sdk
from trackhub._workers.watchdog import Watchdog

_POLL_SECONDS = 1.0
_POLL_SECONDS_GIVING_WAY = 2.0
"""Beside a busy trainer, waking up with cold caches costs about as much as the batches do."""
# A waiting trainer sends `Hurry` four times a second, so this outlasts the gap between two of them.
_HURRY_SECONDS = 0.6
_QUIET_SECONDS = 3.0
"""A trainer that has logged nothing for this long has left its loop, which is a chance to catch up."""
_IMPORT_CPU_BETWEEN_PAUSES = 0.012
_IMPORT_GIVES_WAY_SECONDS = 60.0
_LONGEST_WAIT_FOR_A_LOCK = 600.0
_SHUTDOWN_SECONDS = 10
_SECONDS_AFTER_SIGTERM = 30
_OUTLINE_EVERY_BYTES = 2_000_000
_SLOWEST_BYTES_PER_SECOND = 1_000_000


class _TrainerConnection:
    """The pipes to the process that started this one."""

    def __init__(self, inbox: int, outbox: int, deadline: float, pid: int) -> None:
        self.gone = False
        self._outbox = outbox
        self._has_room = select.poll()
        self._has_room.register(outbox, select.POLLOUT)
        self.deadline = deadline
        self._sending = threading.Lock()
        self._messages: queue.SimpleQueue[ToWorker | None] = queue.SimpleQueue()
        self._cores = Cores(pid)
        self._hurried_until = 0.0
        self._serving: int | None = None
        self._is_hurried = threading.Event()
        self.watchdog = Watchdog(lambda seconds: self.offer(Waited(seconds)))
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()
        threading.Thread(target=self.watchdog.watch, args=(min(deadline / 4, 2),), daemon=True).start()

    def _listen(self, inbox: int) -> None:
        with os.fdopen(inbox, "rb") as lines:
            for text in lines:
                if text.endswith(b"\n"):
                    message = msgspec.json.decode(text, type=ToWorker)
                    if isinstance(message, Hurry):
                        self.hurry(_HURRY_SECONDS)
                    self._messages.put(message)
        self._hurried_until = float("inf")
        self._messages.put(None)

    def hurry(self, seconds: float) -> None:
        self._hurried_until = max(self._hurried_until, time.monotonic() + seconds)
        self._is_hurried.set()

    def needs_the_cores(self) -> bool:
        if time.monotonic() < self._hurried_until:
            self._cores.forget()
            return False
        # Check for a `Hurry` again, since measuring the cores can take a moment.
        return self._cores.are_taken() and time.monotonic() >= self._hurried_until

    def rest(self, seconds: float) -> None:
        self._is_hurried.clear()
        self._is_hurried.wait(seconds)

    def receive(self, timeout: float) -> list[ToWorker]:
        messages: list[ToWorker] = []
        with contextlib.suppress(queue.Empty):
            while (message := self._messages.get(timeout=0 if messages else timeout)) is not None:
                messages.append(message)
            self.gone = True
        return messages

    def offer(self, message: FromWorker) -> bool:
        """Send unless the pipe is full. A trainer that hangs reads nothing, which must not stop this process."""
        with self._sending:
            has_room = bool(self._has_room.poll(0))
        if has_room:
            self.send(message)
        return has_room

    def send(self, message: FromWorker) -> None:
        with self._sending, contextlib.suppress(BrokenPipeError):
            unsent = memoryview(line(message))
            while unsent:  # A signal can cut a long write short.
                unsent = unsent[os.write(self._outbox, unsent) :]

    def allow(self, seconds: float, serving: int | None = None) -> None:
        self.watchdog.allow(self.deadline + seconds)
        self._serving = serving
        self.offer(Alive(serving, seconds))

    def excuse_lock(self, waited: float) -> None:
        """Waiting for another job, such as the one that creates a tracker's database, is neither a hang nor a stall."""
        if waited < _LONGEST_WAIT_FOR_A_LOCK and threading.current_thread() is threading.main_thread():
            self.allow(2, self._serving)


class _WorkerHost:
    """Gives one delivery its turns, and reports on it to the trainer."""

    def __init__(self, request: Deliver, trainer: _TrainerConnection) -> None:
        self.hook_deadline: float | None = trainer.deadline
        self._request = request
        self._trainer = trainer
        folder = self._folder = RunFolder(Path(request.folder))
        self._log = request.target.folder_in(folder) / "worker.log"
        self._pace = Pace()
        self.delivery = Delivery(
            folder,
            request.target,
            self,
            for_trainer=request.for_trainer,
            preload=self._preload,
            has_done_enough=self._pace.has_done_enough,
        )
        self.is_giving_way = False
        self._size, self._grew_at = 0, 0.0
        self._reported, self._is_report_due = Progress(), False
        self._advanced_at = self._next_outline_at = time.monotonic()
        self._outlined = 0

    @property
    def is_terminating(self) -> bool:
        return signal.getitimer(signal.ITIMER_REAL)[0] > 0  # SIGTERM sets the alarm.

    def warn(self, message: str) -> None:
        self._trainer.send(Notice(self._request.key, text_of(message)[:2000]))

    def allow(self, seconds: float) -> None:
        self._trainer.allow(seconds, self._request.key)

    def abort(self) -> None:
        faulthandler.dump_traceback(file=2)
        os._exit(1)

    def take_turn(self) -> bool:
        with contextlib.suppress(OSError), self._log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        self.allow(0)
        if self.delivery.heartbeats.awaited.is_beating():
            self._trainer.hurry(_POLL_SECONDS + _HURRY_SECONDS)
            self.delivery.hurry()
        self.is_giving_way, more = self._gives_way(), False
        if self._pace.begin_turn(cores_are_taken=self.is_giving_way):
            self.delivery.note_cpu_wait(self._trainer.watchdog.waited)
            more = self.delivery.advance()
            self._pace.end_turn(has_more=more, has_failed=self.delivery.progress.error is not None)
        elif self.delivery.is_unacknowledged:
            # Otherwise a tracker that stores in the background would be acknowledged a whole rest late.
            self.delivery.advance(sends=False)
        self._folder.owner_lease(self._request.target.last_attempt).beat_for_holder()
        progress, reported = self.delivery.progress, self._reported
        advanced = progress.reach > reported.reach or progress.is_uploading
        if advanced or not self._trainer.gone:
            self._advanced_at = time.monotonic()
        if progress != reported:
            self._reported, self._is_report_due = msgspec.structs.replace(progress), True
        if self._is_report_due and self.delivery.over:
            self._trainer.send(Report(self._request.key, progress))
        elif self._is_report_due:
            self._is_report_due = not self._trainer.offer(Report(self._request.key, progress))
        if not (more or self.is_giving_way or self.delivery.over):
            self._extend_outline(progress.acknowledged)
        return more

    def _gives_way(self) -> bool:
        """Whether the run is in its training loop, and delivering would slow that down."""
        attempt, now = self._request.target.last_attempt, time.monotonic()
        if not self._request.for_trainer:
            return False
        with contextlib.suppress(OSError):  # The delivery reports a folder that cannot be read.
            if (size := self._folder.size(attempt)) != self._size:
                self._size, self._grew_at = size, now
            is_logging = now - self._grew_at < _QUIET_SECONDS
            return is_logging and self._folder.is_live(attempt) and self._trainer.needs_the_cores()
        return False

    def _preload(self, plugin: Plugin) -> None:
        until, next_at = time.monotonic() + _IMPORT_GIVES_WAY_SECONDS, 0.0

        def pause() -> None:
            nonlocal next_at
            if time.monotonic() < until and time.process_time() > next_at:
                if self._gives_way():
                    self._trainer.rest(_POLL_SECONDS)
                next_at = time.process_time() + _IMPORT_CPU_BETWEEN_PAUSES

        import_sdk(plugin, pause)

    def _extend_outline(self, size: int) -> None:
        """Update the outline's cache, in at most a tenth of the time, so that `trackhub runs` has little to read."""
        began = time.monotonic()
        if size - self._outlined > _OUTLINE_EVERY_BYTES and began >= self._next_outline_at:
            self.allow(size / _SLOWEST_BYTES_PER_SECOND)
            # A fault in the cache must not stop the delivery. `trackhub runs` will meet it too, and report it.
            with contextlib.suppress(Exception):
                outline_of(self._folder)
            self._outlined, self._next_outline_at = size, began + 10 * (time.monotonic() - began)

    @property
    def over(self) -> bool:
        # With no trainer left, an outage must not keep this process for ever. `trackhub sync` sends the rest.
        return self.delivery.over or time.monotonic() - self._advanced_at > max(self._request.timeout, 10)


class _MaskedOutput(io.TextIOWrapper):
    """Masks the worker's output, since SDKs print the URIs that they use, passwords included."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            super().write(mask_text(text))
        return len(text)


def _serve(trainer: _TrainerConnection) -> None:
    hosts: list[_WorkerHost] = []
    busy = False
    while not (trainer.gone and all(host.delivery.is_superseded() for host in hosts)):
        trainer.allow(0)
        pause = _POLL_SECONDS_GIVING_WAY if any(host.is_giving_way for host in hosts) else _POLL_SECONDS
        for message in trainer.receive(0 if busy else _POLL_SECONDS / 4 if trainer.gone else pause):
            if isinstance(message, Deliver):
                hosts.append(_WorkerHost(message, trainer))
            elif isinstance(message, Ask):
                trainer.allow(0)
                trainer.send(Reply(answer(message.question)))
            else:
                if isinstance(message, Renew):
                    os.environ.update(message.variables)
                for host in hosts:
                    host.delivery.hurry()
        busy = sum(host.take_turn() for host in hosts) > 0
        for host in [host for host in hosts if host.over]:
            host.delivery.close()
            hosts.remove(host)


def main() -> None:
    _, inbox, outbox, deadline, trainer_pid = sys.argv[1:]
    for pipe in (inbox, outbox):
        os.set_inheritable(int(pipe), False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # A scheduler signals every process of a job at once. Living on for a while lets this one mark the run killed.
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_SECONDS_AFTER_SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)
    sys.stdout, sys.stderr = (
        _MaskedOutput(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    # At the default threshold, garbage collection takes a seventh of the time of MLflow's worker.
    gc.set_threshold(20_000)
    # Importing NumPy would start a thread for each core, and each would spin for a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    trainer = _TrainerConnection(int(inbox), int(outbox), float(deadline), int(trainer_pid))
    locks.while_waiting.append(trainer.excuse_lock)
    _serve(trainer)

    trainer.watchdog.allow(_SHUTDOWN_SECONDS)
    atexit._run_exitfuncs()  # noqa: SLF001
    # This also ends what an SDK has left running, and spares the trainer the seconds of a tidy shutdown.
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
