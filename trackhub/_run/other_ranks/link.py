"""A process's link to the other ranks. One thread sends and receives for all of the process's runs.

Training only appends to a queue. A caller that must wait, as at a run's end, waits for that thread for a bounded time.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Protocol

from trackhub._base.messages import describe, warn
from trackhub._contract.data import Status
from trackhub._run.context.console import console
from trackhub._run.ending.exit import open_runs
from trackhub._run.other_ranks import channel
from trackhub._run.other_ranks.channel import Job, Receiver, Sender
from trackhub._run.other_ranks.failures import LastLines, failure_of, is_consequence
from trackhub._run.other_ranks.messages import Message

_TURN_SECONDS = 0.25
_RANKS_PER_SECOND = 1000
"""A larger job takes longer turns, so that the store's load stays the same."""
_HURRIED_TURN_SECONDS = 0.02
_RETRY_SECONDS = 30
_MOST_QUEUED = 1_000_000
_STORE_SECONDS = 5.0
"""How long a process waits for a store or a rank 0 that does not answer."""


class Endpoint(Protocol):
    """A run's side of the link. The link's thread calls these methods."""

    key: str
    id: str

    def progress(self) -> Message | None: ...

    def take(self, rank: int, message: Message) -> None: ...

    def after_turn(self) -> None: ...


class Link:
    def __init__(self) -> None:
        self._reset()
        self._inherited: list[object] = []

    def leave_to_parent(self) -> None:
        """Call it in the child after a fork. The child inherits a rank's process group, but is not that rank."""
        # Destroying the parent's store here would wait for a thread that was not forked.
        self._inherited += [self.held_store, self._channel]
        self._reset()
        self._is_stopping = Job.find() is not None

    def _reset(self) -> None:
        self.job: Job | None = None
        self.outbox: deque[Message] = deque(maxlen=_MOST_QUEUED)
        self.keeps_lines = True
        self._last_lines: LastLines | None = None
        self.runs_opened: Counter[str] = Counter()
        self.held_store: Any = None
        self._ends: dict[str, Endpoint] = {}
        self._early: deque[tuple[int, Message]] = deque(maxlen=_MOST_QUEUED)
        """Messages for runs that rank 0 has yet to open."""
        self._ended: set[str] = set()
        self._channel: Sender | Receiver | None = None
        self._connected_to: Job | None = None
        self._keys_served: set[str] = set()
        self._retry_at = 0.0
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._turned = threading.Condition()
        self._turns = self._waiters = 0
        self._is_watching = self._is_stopping = self._has_reported = False

    def watch(self) -> None:
        """From now on, an exception that ends this process reaches rank 0, even if no run is open here."""
        with self._turned:
            if not self._is_watching:
                self._is_watching = True
                open_runs.add_last(id(self), self._at_exit)
            if self._thread or self._is_stopping:
                return
            # A script may set up its process group after it has started a run.
            if self.find_job() or "WORLD_SIZE" in os.environ or ("torch" in sys.modules and self._ends):
                self._thread = threading.Thread(target=self._serve, name="trackhub-ranks", daemon=True)
                self._thread.start()

    def find_job(self) -> Job | None:
        """Return the last job that this process was in, since a script may destroy its group before its run ends."""
        return self._note(None if self._is_stopping else Job.find())

    def _note(self, found: Job | None) -> Job | None:
        self.job = found or self.job
        if found and found.rank and self.keeps_lines and not self._last_lines:
            self._last_lines = LastLines()
            console.add(self._last_lines)
        return self.job

    def open(self, end: Endpoint) -> None:
        if not self._ends:
            self.job = None if self._is_stopping else Job.find()
        self._ends[end.key] = end
        self.find_job()
        self.watch()
        self._wake.set()

    def close(self, end: Endpoint, *, is_final: bool) -> None:
        """Stop serving a run. Without `is_final`, a later run may take over its key and its messages."""
        if is_final:
            self._ended.add(end.key)
        self._ends.pop(end.key, None)
        if not self._ends:
            self.held_store = None
            self._wake.set()

    def hurry(self) -> None:
        self._wake.set()

    def hold_store(self) -> None:
        """Keep rank 0's store alive. Without torchrun it ends with the group, before the last values are in."""
        self.held_store = self.held_store or channel.default_store()

    def wait(self, seconds: float, is_done: Callable[[], bool] = lambda: True) -> bool:
        """Wait for one whole turn of the thread, and then until `is_done()`. Return whether the link is working."""
        self.watch()
        with self._turned:
            if not self._thread or self._is_stopping:
                return False
            first = self._turns + 2
            self._waiters += 1
            self._wake.set()
            try:
                self._turned.wait_for(
                    lambda: self._turns >= first and (not self._is_up or is_done()), seconds
                )
            finally:
                self._waiters -= 1
            return self._turns >= first and self._is_up

    def flush(self) -> None:
        self.wait(_STORE_SECONDS, lambda: not isinstance(self._channel, Sender) or self._channel.is_stored)

    def report(self, error: BaseException | None, run: str | None) -> None:
        """Send a failure, and wait until rank 0 has recorded it. Once this process exits, the launcher kills rank 0."""
        if (job := self.find_job()) and job.rank:
            console.flush()
            failure = failure_of(error, job.rank, run, str(self._last_lines or ""))
            self.outbox.append(failure)
            if is_consequence(failure) or (run is None and self._has_reported):
                self.flush()
            else:
                self.wait(
                    _STORE_SECONDS, lambda: not isinstance(self._channel, Sender) or self._channel.is_received
                )
            self._has_reported = True

    @property
    def _is_up(self) -> bool:
        return self._channel is not None

    def _at_exit(self, status: Status) -> None:
        try:
            if status == "failed":
                self.report(open_runs.ending, None)
        finally:
            # A thread that returns from PyTorch's C++ while Python shuts down aborts the process.
            self._is_stopping = True
            self._wake.set()
            if thread := self._thread:
                thread.join(_STORE_SECONDS)

    def _serve(self) -> None:
        while True:
            self._wake.clear()
            try:
                self._turn()
            except Exception as error:
                if self._channel and self.held_store:
                    warn(f"The other ranks cannot be heard ({describe(error)}).")
                self._channel, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
            with self._turned:
                self._turns += 1
                self._turned.notify_all()
                if self._is_stopping or not (self._ends or self.job or "WORLD_SIZE" in os.environ):
                    self._thread = None
                    return
            seconds = max(_TURN_SECONDS, self.job.size / _RANKS_PER_SECOND if self.job else 0)
            self._wake.wait(_HURRIED_TURN_SECONDS if self._waiters else seconds)

    def _turn(self) -> None:
        ends, found = dict(self._ends), Job.find()
        if not (job := self._note(found)):
            return
        # Progress is read before the queue is emptied, so that a rank's progress never overtakes its values.
        news: list[Message] = [message for end in ends.values() if (message := end.progress())]
        news[:0] = [self.outbox.popleft() for _ in range(len(self.outbox))]
        if job.rank:
            self._send(job, news)
            return
        if ends.keys() != self._keys_served:
            self._keys_served = set(ends)
            for _ in range(len(self._early)):
                self._hand_over(*self._early.popleft(), ends)
        try:
            for message in news:
                self._hand_over(0, message, ends)
            if ends and (found or self.held_store or job.has_lasting_store):
                self._connect(job)
                if isinstance(self._channel, Receiver):
                    self._channel.publish({key: end.id for key, end in ends.items()})
                    for rank, message in self._channel.receive():
                        self._hand_over(rank, message, ends)
            elif ends:
                self._channel = None  # The store has ended with the process group.
        finally:
            for end in ends.values():
                end.after_turn()

    def _send(self, job: Job, news: list[Message]) -> None:
        try:
            if news:
                self._connect(job)
        finally:
            if not self._channel:
                self.outbox.extendleft(reversed(news))
        sender = self._channel
        if isinstance(sender, Sender) and (
            news or not (sender.is_received if self._waiters else sender.is_stored)
        ):
            sender.send(news)

    def _connect(self, job: Job) -> None:
        if job != self._connected_to or (not self._channel and time.monotonic() >= self._retry_at):
            self._channel, self._connected_to = None, job
            store = job.connect()
            self._channel = Sender(store, job.rank) if job.rank else Receiver(store, job.size)

    def _hand_over(self, rank: int, message: Message, ends: dict[str, Endpoint]) -> None:
        if message.run is None:
            for end in ends.values():
                end.take(rank, message)
        elif message.run in ends:
            ends[message.run].take(rank, message)
        elif message.run not in self._ended:
            self._early.append((rank, message))


link = Link()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=link.leave_to_parent)
