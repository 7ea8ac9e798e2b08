"""Waiting for a script to import an SDK. Every captured process loads this, so it imports next to nothing."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

VARIABLE = "TRACKHUB_CAPTURE"
SESSION = "trackhub._capture.session"
_START = "trackhub._run.opening.start"


class ImportWatch:
    """A finder that finds nothing itself, and calls `imported` when one of these modules has been run."""

    def __init__(self, modules: Iterable[str], imported: Callable[[str], None]) -> None:
        self._awaited, self._imported = set(modules), imported
        self._being_found: set[str] = set()
        sys.meta_path.insert(0, self)
        for name in sorted(self._awaited & sys.modules.keys()):
            self.report(name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._awaited or name in self._being_found:
            return None
        from importlib.util import find_spec

        self._being_found.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._being_found.discard(name)
        if spec and spec.origin:  # An output folder such as ./wandb passes for a package without one.
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec

    def report(self, name: str) -> None:
        if name in self._awaited:
            self._awaited.discard(name)
            self._imported(name)


class _Loader:
    def __init__(self, spec: ModuleSpec, watch: ImportWatch) -> None:
        self._spec, self._watch = spec, watch
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._watch.report(self._spec.name)


def plan(modules: Iterable[str], notes: str) -> str:
    """The variable's value: the process that speaks the last line, what to watch for, and where the others report."""
    return f"{os.getpid()}:{','.join(modules)}:{notes}"


def notes_folder() -> str:
    return os.environ.get(VARIABLE, "").split(":", 2)[-1]


def begin(plan: str) -> None:
    speaker, modules, notes = plan.split(":", 2)
    wrapped: list[str] = []

    def logs_itself() -> bool:
        """Whether the script, and not capture, has reached for `trackhub.start()` or an adapter."""
        return _START in sys.modules and not (wrapped or SESSION in sys.modules)

    def imported(name: str) -> None:
        if not logs_itself():
            wrapped.append(name)
            _tell_session(name)

    def at_exit() -> None:
        if logs_itself() or speaker == str(os.getpid()):
            from trackhub._capture.tally import Tally, say_last_line

            if logs_itself():
                Tally(notes).note_own_logging()
            if speaker == str(os.getpid()):
                say_last_line(notes)

    ImportWatch(modules.split(","), imported)
    atexit.register(at_exit)  # The first to be registered runs last.


def _tell_session(module: str) -> None:
    try:
        from importlib import import_module

        import_module(SESSION).launched().wrap_module(module)
    except Exception as error:
        sys.stderr.write(f"trackhub: {module} is not captured ({type(error).__name__}: {error}).\n")
