"""What a delivery needs of the process that it runs in: a worker, or the trainer itself."""

from __future__ import annotations

from typing import Protocol


class Host(Protocol):
    hook_deadline: float | None
    """For how many seconds a hook may run. None in the trainer, which has no watchdog and starts no threads."""

    @property
    def is_terminating(self) -> bool:
        """Whether the process has had SIGTERM, and so has only seconds left."""

    def warn(self, message: str) -> None: ...

    def allow(self, seconds: float) -> None:
        """The next step may take this much longer than usual."""

    def abort(self) -> None:
        """End the process, as nothing else stops a hung thread or resets an SDK. The trainer starts another."""
