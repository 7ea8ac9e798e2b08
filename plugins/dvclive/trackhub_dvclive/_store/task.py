"""Work that can take longer than a hook may."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Task:
    def __init__(self, work: Callable[[], None], *, after: Task | None) -> None:
        self._error: BaseException | None = None
        self._done = threading.Event()
        try:
            threading.Thread(target=self._run, args=(work, after), name="trackhub-dvc", daemon=True).start()
        except RuntimeError:  # No thread can start while Python shuts down.
            self._run(work, after)

    def wait(self, seconds: float) -> bool:
        """Return whether the work is done, or raise what it has raised."""
        is_done = self._done.wait(seconds)
        if self._error:
            raise self._error
        return is_done

    def join(self) -> None:
        self._done.wait()

    def _run(self, work: Callable[[], None], after: Task | None) -> None:
        try:
            if after:
                after.join()
            work()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()
