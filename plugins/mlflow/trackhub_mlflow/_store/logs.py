"""The console, and each attempt's traceback, packages and diff, as files under `logs/`."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from trackhub import TrackhubError
from trackhub.plugin import TextFiles, error_message
from trackhub_mlflow._format import names
from trackhub_mlflow._store.errors import Fault
from trackhub_mlflow._store.files import Files
from trackhub_mlflow._store.run import StoredRun

FOLDER = "logs"
_DIRTY = "mlflow.source.git.dirty"
_FILES = TextFiles(
    error="traceback.txt",
    packages="requirements.txt",
    diff="diff.txt",
    console_suffix=lambda since: f"_{_stamp(since)}",
)


class Texts:
    def __init__(self, run: StoredRun, for_console: StoredRun) -> None:
        self._run = run
        self._for_console = for_console
        self._unsent_console: list[str] = []

    def error(self, traceback: str) -> None:
        self._defer(_FILES.for_error(traceback))
        if not self._run.attempts.is_late:
            message = error_message(traceback)
            self._run.set_tags({names.ERROR: message if len(message) <= 250 else f"{message[:247]}..."})

    def provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        self._defer(_FILES.for_provenance(packages, diff))
        if dirty is not None and not self._run.attempts.is_late:
            self._run.set_tags({_DIRTY: str(dirty).lower()})

    def console(self, text: str, since: float) -> None:
        run = self._for_console
        if not run.files.can_replace:
            self._unsent_console[:] = [text]
            return
        for name, content in _FILES.for_console(run.info, text, since).items():
            put(run, f"{FOLDER}/{name}", content, only_longer=run.attempts.is_late)

    def end(self) -> None:
        """A store that replaces nothing gets the console once."""
        if self._unsent_console:
            text = self._unsent_console.pop()
            path = f"{FOLDER}/console_{_stamp(self._run.info.started)}-{len(text)}.log"
            self._run.info.defer("the console", {"log": path, "text": text})

    def _defer(self, files: Mapping[str, bytes]) -> None:
        info = self._run.info
        for name, content in files.items():
            if content:
                path = f"{FOLDER}/{_stamp(info.started)}/{name}"
                info.defer(f"the file {name}", {"log": path, "text": content.decode()})


def put(run: StoredRun, path: str, content: bytes, *, only_longer: bool = False) -> None:
    """Nobody asked for these files, so a store that only they need does not keep a run pending."""
    try:
        if not (only_longer and (there := run.files.entry(path)) and (there.size or 0) >= len(content)):
            run.files.put(content, path)
    except TrackhubError as error:
        # A server that takes the numbers is likely to take a file at the next try.
        if isinstance(error, Fault) and run.files.is_served:
            raise
        run.info.warn(
            "MLflow's artifact store does not take the console, tracebacks and packages. They are in the "
            f"journal, and `trackhub sync --to mlflow --again` sends them. ({str(error).partition('. ')[0]})"
        )


def read(files: Files) -> dict[str, Any]:
    """Return `ReadBack`'s `console`, `error` and `packages`."""
    entries = files.below(FOLDER)
    return _FILES.read_back(entries, lambda path: files.read(path, entries[path]))


def _stamp(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z"
