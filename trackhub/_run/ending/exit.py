"""Finishing the runs that a script leaves open, with the status that its ending deserves."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import dis
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, NoReturn

from trackhub._base.messages import describe, warn
from trackhub._contract.data import Status
from trackhub._journal.status import status_after
from trackhub._workers.pool import pool


class _WatchedExit:
    def __init__(self, original: Callable[[Any], NoReturn], note: Callable[[Any], None]) -> None:
        self.original = original
        self._note = note

    def __call__(self, code: Any = None) -> NoReturn:
        self._note(code)
        self.original(code)

    def __repr__(self) -> str:
        return repr(self.original)


class _ExitWatch:
    """Stands in for `exit()` while a run is open outside a `with`: atexit is not told the exit status."""

    def __init__(self) -> None:
        self._call: tuple[SystemExit, FrameType] | None = None
        self._replaced: list[tuple[dict[str, Any], str, _WatchedExit]] = []

    def install(self) -> None:
        if self._replaced:
            return
        self._call = None
        places = [(vars(builtins), name) for name in ("exit", "quit") if hasattr(builtins, name)]
        for namespace, name in [*places, *_bindings_of(sys.exit)]:
            if not isinstance(namespace[name], _WatchedExit):
                namespace[name] = watched = _WatchedExit(namespace[name], self._note)
                self._replaced.append((namespace, name, watched))

    def uninstall(self) -> None:
        replaced, self._replaced = self._replaced, []
        for namespace, name, watched in replaced:
            if namespace.get(name) is watched:
                namespace[name] = watched.original

    def ending(self) -> SystemExit | None:
        if not self._call:
            return None
        request, script = self._call
        # If the script's outermost frame ran on to its `return`, something caught the `SystemExit`.
        was_caught = dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN_")
        return None if was_caught else request

    def _note(self, code: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            *_, (script, _) = traceback.walk_stack(inspect.currentframe())
            self._call = SystemExit(code), script


def _bindings_of(exit: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Find it as `exit` in any module, and under any name in the modules that are calling."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars()`, which would make a lazy module load.
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get("exit") is exit:
                yield namespace, "exit"
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield from ((frame.f_globals, name) for name, value in list(frame.f_globals.items()) if value is exit)


class _OpenRuns:
    def __init__(self) -> None:
        self.ending: BaseException | None = None
        """The exception that has ended the script, while the finishers are called."""
        self._finishers: dict[int, Callable[[Status], object]] = {}
        self._unguarded: set[int] = set()
        self._watch = _ExitWatch()
        self._finalised_pid = 0
        self._older_error: BaseException | None = None

    def add(self, key: int, finish: Callable[[Status], object]) -> None:
        self._finishers[key] = finish
        self._unguarded.add(key)
        self._older_error = getattr(sys, "last_value", None)
        self._watch.install()
        self._finish_with_child_process()
        # atexit calls the newest handler first, and this one must run before those of an inline tracker's SDK.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def guard(self, key: int) -> None:
        """The run's own `with` will see how the script ends."""
        self._unguarded.discard(key)
        if not self._unguarded:
            self._watch.uninstall()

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
            # They run while an exception of the process's target is on its way out.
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
        # At a prompt or in a notebook, an exception ends nothing.
        if error is not self._older_error and not hasattr(sys, "ps1"):
            return error
        return self._watch.ending()


open_runs = _OpenRuns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_runs.forget_inherited)
