"""Waiting for a script to import an SDK. Every captured process loads this, so it imports little."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterable

import wrapt

from trackhub._base.exit_watch import exit_watch

VARIABLE = "TRACKHUB_CAPTURE"
SESSION = "trackhub._capture.session"
_START = "trackhub._run.opening.start"


def watch_imports(modules: Iterable[str], imported: Callable[[str], None]) -> None:
    """Call `imported` with the name of each of these modules, as soon as the module has been run."""
    for name in sorted(set(modules)):
        wrapt.register_post_import_hook(lambda module: imported(module.__name__), name)


def plan(modules: Iterable[str], notes: str) -> str:
    """Return `VARIABLE`'s value: the pid that prints the last line, the modules to watch, and the notes folder."""
    return f"{os.getpid()}:{','.join(modules)}:{notes}"


def notes_folder() -> str:
    return os.environ.get(VARIABLE, "").split(":", 2)[-1]


def begin(plan: str) -> None:
    speaker, modules, notes = plan.split(":", 2)
    wrapped: list[str] = []

    def logs_itself() -> bool:
        """Whether the script itself, and not capture, has imported `trackhub.start()` or an adapter."""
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

    watch_imports(modules.split(","), imported)
    if "WORLD_SIZE" in os.environ:  # Often only rank 0 imports an SDK.
        watch_imports(["torch.distributed"], _report_failure_to_rank_zero)
    exit_watch.install_before_script()
    atexit.register(at_exit)  # The first to be registered runs last.


def _report_failure_to_rank_zero(_: str) -> None:
    from trackhub._run.other_ranks.link import link

    link.watch()


def _tell_session(module: str) -> None:
    try:
        from importlib import import_module

        import_module(SESSION).launched().wrap_module(module)
    except Exception as error:
        sys.stderr.write(f"trackhub: {module} is not captured ({type(error).__name__}: {error}).\n")
