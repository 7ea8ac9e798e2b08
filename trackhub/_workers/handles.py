"""A handle is the trainer's view of one delivery, which runs in a worker or inline."""

from __future__ import annotations

import os
import shlex
import threading
import time
from collections.abc import Callable

from trackhub._base.messages import WarnOnce
from trackhub._delivery.progress import Progress
from trackhub._delivery.state import DeliveryState
from trackhub._journal.folder import RunFolder
from trackhub._setup.targets import Target

_QUIET_SECONDS = 600.0


class Handle:
    def __init__(self, folder: RunFolder, target: Target, warn: WarnOnce) -> None:
        self.folder = folder
        self.target = target
        self.progress = Progress()
        self.first_fault: str | None = None
        self.turns = 0
        """How many turns the worker has given this delivery."""
        self._warn = warn
        self._outage_at = (0, float("-inf"))

    def size(self) -> int:
        return self.folder.size(self.target.last_attempt)

    def has_reached(self, goal: int | None) -> bool:
        """Whether `goal` bytes are acknowledged, or with None the whole run and its end."""
        progress = self.progress
        return progress.done or (
            goal is not None and progress.acknowledged >= goal and not progress.pending_uploads
        )

    def state(self, goal: int | None) -> DeliveryState:
        progress, reached = self.progress, self.has_reached(goal)
        return DeliveryState(
            state="delivered" if reached else "refused" if progress.refused else "pending",
            pending_bytes=0 if reached else max(self.size() - progress.acknowledged, 0),
            error=None if reached else progress.error or progress.upload_error,
            pending_uploads=0 if reached else progress.pending_uploads,
            rejected=progress.rejected,
            link=progress.link or self.target.location or None,
        )

    def sync_command(self) -> str:
        path = self.folder.path
        is_default = str(path.parent) == os.path.abspath(".trackhub")
        return f"trackhub sync {path.name if is_default else shlex.quote(str(path))}"

    def hear(self, progress: Progress, notice: str | None) -> None:
        self.progress = progress
        name = self.target.name
        if fault := progress.error or progress.upload_error:
            self.first_fault = self.first_fault or f"{name}: {fault}"
        if notice:
            self._warn(f"{name}: {notice}")
        elif progress.error:
            outlook = "Delivery has stopped." if progress.refused else "It is tried again."
            # Warn once for each kind of fault, since the full text often differs from one try to the next.
            key = (name, self._outage(), progress.refused, progress.error.partition(":")[0])
            self._warn(f"{name}: {progress.error.rstrip('.')}. {outlook}", key=key)

    def _outage(self) -> int:
        """Identify the current outage by its position in the journal. Outages in quick succession count as one."""
        position, began = self._outage_at
        if self.progress.acknowledged > position and time.monotonic() - began > _QUIET_SECONDS:
            self._outage_at = self.progress.acknowledged, time.monotonic()
        return self._outage_at[0]

    def nudge(self) -> None:
        """Have the delivery look at the journal now."""
        raise NotImplementedError

    def is_working(self) -> bool:
        """Whether the delivery has a good reason for showing no progress."""
        return False

    def is_queued(self) -> bool:
        """Whether its worker is busy with another run."""
        return False

    def give_up(self) -> None:
        raise NotImplementedError


class InlineHandle(Handle):
    hook_deadline: float | None = None
    is_terminating = False

    def __init__(self, folder: RunFolder, target: Target, warn: WarnOnce) -> None:
        from trackhub._delivery.delivery import Delivery  # Otherwise only workers need it.

        super().__init__(folder, target, warn)
        self.delivery = Delivery(folder, target, self, for_trainer=True)
        self._lock = threading.RLock()
        self._delivering = False
        self.after_hook: Callable[[], object] | None = None
        """The rest of a `finish()` that a signal handler began in the middle of one of this tracker's hooks."""

    @property
    def is_in_hook(self) -> bool:
        with self._lock:
            return self._delivering

    def deliver(self) -> None:
        with self._lock:
            # An SDK's hook may itself call code that logs.
            if self._delivering:
                return
            self._delivering = True
            try:
                while self.delivery.advance():
                    pass
            finally:
                self._delivering = False
                self._complete_finish()
        self.hear(self.delivery.progress, None)

    def _complete_finish(self) -> None:
        finish, self.after_hook = self.after_hook, None
        if finish:
            fault = self.delivery.last_fault
            finish()
            if isinstance(
                fault, SystemExit
            ):  # The signal handler raised it, and the delivery blamed the SDK.
                raise fault

    def nudge(self) -> None:
        self.delivery.hurry()
        self.deliver()

    def give_up(self) -> None:
        with self._lock:
            self.delivery.close()

    def warn(self, message: str) -> None:
        self.hear(self.progress, message)

    def allow(self, seconds: float) -> None:
        """Inline, nothing has a deadline."""

    def abort(self) -> None:
        """Inline, nothing has a deadline."""
