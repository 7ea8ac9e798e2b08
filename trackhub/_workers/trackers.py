"""All the trackers of one live run."""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Sequence

from trackhub._base.errors import DeliveryError, SetupError
from trackhub._base.files import without_fsync
from trackhub._base.messages import WarnOnce, say, suggest, warn
from trackhub._delivery.state import DeliveryState
from trackhub._journal.folder import RunFolder
from trackhub._setup.targets import Target
from trackhub._workers.handles import Handle, InlineHandle
from trackhub._workers.pool import WorkerHandle
from trackhub._workers.process import Context
from trackhub._workers.waiting import wait


class Trackers:
    def __init__(
        self,
        folder: RunFolder,
        targets: Sequence[Target],
        warn_once: WarnOnce,
        context: Context,
        timeout: float,
        strict: bool,
    ) -> None:
        self._timeout = timeout
        self._strict = strict
        self._handles: list[Handle] = [
            InlineHandle(folder, target, warn_once)
            if target.inline
            else WorkerHandle(folder, target, warn_once, context, timeout, for_trainer=True)
            for target in targets
        ]
        # A notifier's worker carries on by itself, so that a chat server holds up no `finish()`.
        self._notifiers = [
            each for each in self._handles if each.target.choice.notifies and not each.target.inline
        ]
        self._handles = [each for each in self._handles if each not in self._notifiers]
        self._inline = [handle for handle in self._handles if isinstance(handle, InlineHandle)]
        self._children: list[Handle] = []
        self._ended = False
        self.need_each_call = bool(self._inline) or strict

    def add(self, folder: RunFolder, target: Target, warn_once: WarnOnce, context: Context) -> None:
        (self._notifiers if target.choice.notifies else self._handles).append(
            WorkerHandle(folder, target, warn_once, context, self._timeout, for_trainer=True)
        )

    def without_any(self) -> Trackers:
        """Return a copy that has no trackers. It only waits for the child runs that are handed over to it."""
        empty = copy.copy(self)
        empty._handles, empty._inline, empty._children = [], [], []  # noqa: SLF001
        return empty

    def after_call(self) -> None:
        if self._inline:
            with without_fsync():
                for handle in self._inline:
                    handle.deliver()
        self.raise_if_strict()

    def raise_if_strict(self) -> None:
        if not self._strict:
            return
        for handle in self._handles:
            if handle.first_fault or handle.progress.rejected:
                # Raised once, so that the run can still be finished.
                self._strict = False
                raise DeliveryError(handle.first_fault or f"{handle.target.name} rejected a record.")

    def native(self, name: str) -> object:
        handles = {handle.target.name: handle for handle in self._handles}
        handle = handles.get(name.lower())
        if not handle:
            raise SetupError(f"This run has no tracker {name!r}. {suggest(name, handles)}")
        if not isinstance(handle, InlineHandle):
            raise SetupError(
                f'{name} runs in another process. Start it with {{"{name}": {{"inline": True}}}}.'
            )
        return handle.delivery.native

    def links(self) -> dict[str, str]:
        return {each.target.name: each.progress.link or each.target.location for each in self._handles}

    def wait(self, limit: float | None) -> dict[str, DeliveryState]:
        goals = [(handle, None if self._ended else handle.size()) for handle in self._handles]
        if limit is None:
            wait(goals, patience=self._timeout)
        else:
            wait(goals, patience=limit, limit=limit)
        return {handle.target.name: handle.state(goal) for handle, goal in goals}

    def hand_over(self, parent: Trackers) -> dict[str, DeliveryState]:
        """End a child run without waiting: its parent's `finish()` does that."""
        self._ended = True
        for handle in self._handles + self._notifiers:
            handle.nudge()
        parent._children += [each for each in self._handles + self._children if not each.progress.done]
        return {handle.target.name: handle.state(None) for handle in self._handles}

    def finish(self) -> dict[str, DeliveryState]:
        self._ended = True
        for handle in self._notifiers:
            handle.nudge()
        handles = self._handles + self._children
        if interrupted := [each for each in handles if isinstance(each, InlineHandle) and each.is_in_hook]:
            # An SDK cannot be called in the middle of its own call.
            wait([(each, None) for each in handles if each not in interrupted], patience=self._timeout)
            interrupted[0].after_hook = self.finish
            return {handle.target.name: handle.state(None) for handle in self._handles}
        status_line = _StatusLine()
        try:
            wait([(handle, None) for handle in handles], patience=self._timeout, show=status_line.show)
        finally:
            status_line.clear()
        for handle in handles:
            if not handle.progress.done:
                handle.give_up()
                handle.first_fault = handle.first_fault or f"{handle.target.name} did not answer in time."
                if not handle.folder.segments():
                    warn(
                        f"{handle.folder.path} was removed, and what {handle.target.name} still lacks is lost."
                    )
                    continue
                warn(f"{describe_pending(handle)} To send it, run: {handle.sync_command()}")
        return {handle.target.name: handle.state(None) for handle in self._handles}


def describe_pending(handle: Handle) -> str:
    state = handle.state(None)
    amounts = [f"{max(state.pending_bytes // 1000, 1):,} kB"] if state.pending_bytes else []
    if state.pending_uploads:
        amounts.append(f"{state.pending_uploads:,} upload{'s' * (state.pending_uploads > 1)}")
    amount = " and ".join(amounts) or "the end"
    cause = (state.error or "it did not answer in time").rstrip(".")
    return (
        f"{handle.target.name} still lacks {amount} of the run ({cause}). It is kept in {handle.folder.path}."
    )


class _StatusLine:
    """Says what `finish()` is waiting for: in place on a terminal, and seldom in a log."""

    def __init__(self) -> None:
        self._in_place = bool(sys.stderr and not sys.stderr.closed and sys.stderr.isatty())
        self._next_at = time.monotonic() + 2
        self._shown = False

    def show(self, waiting: list[Handle]) -> None:
        if time.monotonic() < self._next_at:
            return
        self._next_at = time.monotonic() + (0.5 if self._in_place else 15)
        shares: dict[str, float] = {}
        for handle in waiting:
            share = min(handle.progress.sent / max(handle.size(), 1), 0.99)
            shares[handle.target.name] = min(share, shares.get(handle.target.name, 1))
        parts = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        say(f"delivering to {parts}", end="\x1b[K\r" if self._in_place else "\n")
        self._shown = True

    def clear(self) -> None:
        if self._shown and self._in_place:
            say("", end="\r\x1b[K")
