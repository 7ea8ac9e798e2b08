"""Sending a cursor's pending uploads apart from the rest of the run, and trying the failed ones again."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from trackhub._base.errors import AccessDenied
from trackhub._base.messages import describe
from trackhub._contract.data import RecordId
from trackhub._delivery.back_off import BackOff
from trackhub._delivery.cursor import Upload
from trackhub._delivery.host import Host
from trackhub._delivery.instance import Instance, seconds_to_upload

# Shared by all the runs of a worker, so that a sweep's children do not swamp the server or the link.
# Files come last, since their lane also does the deferred work, which waits for all.
_at_once = {kind: threading.Semaphore(4) for kind in ("console", "media", "files")}


class Uploads:
    """Files, rich values and the console each have a lane, so that a large checkpoint holds up no image."""

    def __init__(self, host: Host, log: Callable[[BaseException], None]) -> None:
        self.instance: Instance | None = None
        """The open instance. An upload that has begun goes on even if the instance is replaced."""
        self.denied = False
        self.holds_work = False
        """Deferred work waits while `on_run_end` is about to fire, which may defer the same work again."""
        self.cpu_wait = 0.0
        self._host = host
        self._log = log
        self._faults: set[type] = set()
        self._lanes = [_Lane(self, kind) for kind in _at_once]

    @property
    def completed(self) -> int:
        return sum(lane.completed for lane in self._lanes)

    @property
    def is_under_way(self) -> bool:
        """Whether any upload is left that is not merely waiting to be tried again."""
        return any(lane.is_under_way() for lane in self._lanes)

    @property
    def is_running(self) -> bool:
        return any(lane.is_running() for lane in self._lanes)

    @property
    def is_working(self) -> bool:
        """Whether an upload is waiting for its turn, or has taken no longer than its size explains."""
        return any(lane.is_working() for lane in self._lanes)

    def now(self) -> float:
        return time.monotonic() - self.cpu_wait

    def advance(self) -> None:
        for lane in self._lanes:
            lane.advance(in_thread=self._host.hook_deadline is not None)

    def hurry(self) -> None:
        for lane in self._lanes:
            lane.back_off.hurry()

    def overdue(self) -> RecordId | None:
        deadline = self._host.hook_deadline
        return (
            next(filter(None, (lane.overdue(deadline) for lane in self._lanes)), None) if deadline else None
        )

    def report(self, instance: Instance, upload: Upload, error: BaseException) -> None:
        instance.cursor.upload_error = f"{upload.label}: {describe(error)}"
        self.denied = isinstance(error, AccessDenied)
        # Warn once for each kind of fault, since a store that refuses one image refuses the next thousand too.
        if type(error) not in self._faults:
            self._faults.add(type(error))
            self._log(error)
            self._host.warn(
                f"{upload.label} is not stored yet ({describe(error).rstrip('.')}). It is tried again while the "
                "rest of the run goes on; after the run, trackhub sync sends it."
            )


class _Lane:
    """Sends one upload at a time. New uploads go first, and those that have failed take turns after a pause."""

    def __init__(self, uploads: Uploads, kind: str) -> None:
        self.completed = 0
        self.back_off = BackOff()
        self._uploads = uploads
        self._kind = kind
        self._failures: Counter[RecordId] = Counter()
        self._thread: threading.Thread | None = None
        self._in_flight: tuple[Upload, float] | None = None

    def advance(self, *, in_thread: bool) -> None:
        if self.is_running() or not self._due():
            return
        if in_thread:
            self._thread = threading.Thread(target=self._work, name=f"trackhub-{self._kind}", daemon=True)
            self._thread.start()
        else:
            self._work()

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def is_under_way(self) -> bool:
        upload = self._next(self._uploads.instance)
        return upload is not None and not (self._failures[upload.id] and self.back_off.failures)

    def is_working(self) -> bool:
        if not (flight := self._in_flight):
            return self.is_running()  # The thread is waiting for the uploads of other runs.
        upload, began = flight
        allowed = seconds_to_upload(upload.version) * 2**upload.overruns
        return self._failures[upload.id] < 2 and self._uploads.now() < began + allowed

    def overdue(self, deadline: float) -> RecordId | None:
        if not (flight := self._in_flight):
            return None
        upload, began = flight
        allowed = (deadline + seconds_to_upload(upload.version)) * 2**upload.overruns
        return upload.id if self._uploads.now() > began + allowed else None

    def _work(self) -> None:
        while True:
            with _at_once[self._kind]:
                if not (due := self._due()):
                    return
                self._send(*due)

    def _send(self, instance: Instance, upload: Upload) -> None:
        self._in_flight = upload, self._uploads.now()
        try:
            instance.upload(upload)
        except (Exception, SystemExit) as error:
            # Closing an instance can break its upload, which says nothing about the store.
            if instance is self._uploads.instance:
                self._failures[upload.id] += 1
                self.back_off.fail(error)
                self._uploads.report(instance, upload, error)
        else:
            self.completed += 1
            self._failures.pop(upload.id, None)
            self.back_off.reset()
        finally:
            self._in_flight = None

    def _due(self) -> tuple[Instance, Upload] | None:
        instance = self._uploads.instance
        upload = self._next(instance)
        if not (instance and upload) or (self._failures[upload.id] and self.back_off.is_waiting):
            return None
        return instance, upload

    def _next(self, instance: Instance | None) -> Upload | None:
        pending = list(instance.cursor.uploads) if instance else []
        ready: Iterable[Upload]
        if self._kind == "console":
            # Only the oldest console, since the last to arrive overwrites the others.
            ready = [each for each in pending if each.is_console][:1]
        elif self._kind == "media":
            ready = (each for each in pending if not (each.version or each.is_console) and each.work is None)
        elif all(each.work is not None for each in pending):
            ready = [] if self._uploads.holds_work else pending
        else:
            ready = _oldest_versions(pending)
        # The search ends at the first that has had no trouble, or a long backlog would take quadratic time.
        troubled = []
        for each in ready:
            if not (self._failures[each.id] or each.overruns):
                return each
            troubled.append(each)
        return min(troubled, key=lambda each: (self._failures[each.id], each.overruns), default=None)


def _oldest_versions(pending: list[Upload]) -> Iterator[Upload]:
    """Only the oldest version of each artifact may go, since the last to arrive counts as the newest."""
    seen = set()
    for each in pending:
        if each.version and (key := (each.version.file.name, each.version.slot)) not in seen:
            seen.add(key)
            yield each
