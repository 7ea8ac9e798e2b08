"""Finishing the runs that a script leaves open, with a status that matches how the script ended."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable

from trackhub._base.exit_watch import exit_watch
from trackhub._base.messages import describe, warn
from trackhub._contract.data import Status
from trackhub._journal.status import status_after
from trackhub._workers.pool import pool


class _OpenRuns:
    def __init__(self) -> None:
        self.ending: BaseException | None = None
        """The exception that has ended the script, while the finishers are called."""
        self._finishers: dict[int, Callable[[Status], object]] = {}
        self._unguarded: set[int] = set()
        self._finalised_pid = 0
        self._older_error: BaseException | None = None

    def add(self, key: int, finish: Callable[[Status], object]) -> None:
        self._finishers[key] = finish
        self._unguarded.add(key)
        self._older_error = getattr(sys, "last_value", None)
        exit_watch.install()
        self._register()

    def add_last(self, key: int, finish: Callable[[Status], object]) -> None:
        """Add a finisher that is called after all runs, for something that they need while they finish."""
        self._finishers = {key: finish, **self._finishers}
        self._register()

    def _register(self) -> None:
        self._finish_with_child_process()
        # atexit calls the newest handler first, and this one must run before those of an inline tracker's SDK.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def guard(self, key: int) -> None:
        """Note that a `with` block will see this run's exception, so the script's exit need not be watched for it."""
        self._unguarded.discard(key)
        if not self._unguarded:
            exit_watch.uninstall()

    def remove(self, key: int) -> None:
        self._finishers.pop(key, None)
        self.guard(key)

    def _at_exit(self) -> None:
        self._finish_all(self._ending())

    def _finish_with_child_process(self) -> None:
        """A process that multiprocessing has forked calls its finalizers, and skips atexit."""
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process() and self._finalised_pid != os.getpid():
            from multiprocessing.util import Finalize

            self._finalised_pid = os.getpid()
            # Finalizers run while an exception from the process's target is still being handled.
            Finalize(None, lambda: self._finish_all(sys.exc_info()[1]), exitpriority=100)

    def _finish_all(self, ending: BaseException | None) -> None:
        self.ending, status = ending, status_after(ending)
        with contextlib.suppress(KeyboardInterrupt):
            for finish in reversed(list(self._finishers.values())):
                try:
                    finish(status)
                except Exception as error:
                    warn(f"Finishing a run at exit failed ({describe(error)}).")
            pool.shut_down()

    def forget_inherited(self) -> None:
        for key in list(self._finishers):
            self.remove(key)

    def _ending(self) -> BaseException | None:
        error: BaseException | None = getattr(sys, "last_value", None)
        # At a prompt or in a notebook, an exception does not end the process, so it is no failure.
        if error is not self._older_error and not hasattr(sys, "ps1"):
            return error
        return exit_watch.ending()


open_runs = _OpenRuns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_runs.forget_inherited)
