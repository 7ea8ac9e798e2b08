"""The console, and each attempt's traceback, packages and diff, as files under `logs/`."""

from __future__ import annotations

import datetime
import re
from collections.abc import Sequence

from trackhub import TrackhubError
from trackhub_mlflow._format import names
from trackhub_mlflow._store.errors import Fault
from trackhub_mlflow._store.files import Files
from trackhub_mlflow._store.run import StoredRun

FOLDER = "logs"
_CONSOLE = f"{FOLDER}/console"
TRACEBACK = "traceback.txt"
PACKAGES = "requirements.txt"
_DIRTY = "mlflow.source.git.dirty"


def note_error(run: StoredRun, traceback: str) -> None:
    _defer(run, TRACEBACK, traceback)
    if not run.attempts.is_late:
        # What follows the last frame is the exception and its message.
        message = re.split(r'(?m)^  File ".*\n(?:  .*\n)*', traceback)[-1].strip() or traceback
        run.set_tags({names.ERROR: message if len(message) <= 250 else f"{message[:247]}..."})


def note_provenance(run: StoredRun, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
    _defer(run, PACKAGES, "".join(f"{package}\n" for package in packages))
    if diff:
        _defer(run, "diff.txt", diff)
    if dirty is not None and not run.attempts.is_late:
        run.set_tags({_DIRTY: str(dirty).lower()})


def _defer(run: StoredRun, name: str, text: str) -> None:
    run.info.defer(f"the file {name}", {"log": f"{FOLDER}/{_stamp(run.info.started)}/{name}", "text": text})


def put(run: StoredRun, path: str, text: str, *, only_longer: bool = False) -> None:
    """Nobody asked for these files, so a store that only they need does not keep a run pending."""
    content = text.encode(errors="replace")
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


class Console:
    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._held: list[str] = []

    def write(self, text: str, since: float) -> None:
        run = self._run
        if not run.files.can_replace:
            self._held[:] = [text]
            return
        path = f"{_CONSOLE}.log" if since == run.info.created else f"{_CONSOLE}_{_stamp(since)}.log"
        put(run, path, text, only_longer=run.attempts.is_late)

    def end(self) -> None:
        """A store that replaces nothing gets the console once."""
        if self._held:
            text = self._held.pop()
            path = f"{_CONSOLE}_{_stamp(self._run.info.started)}-{len(text)}.log"
            self._run.info.defer("the console", {"log": path, "text": text})


def read(files: Files) -> dict[str, str]:
    """Return the whole console under "console", and the newest of each other kind of file under its name."""
    entries = dict(sorted(files.below(FOLDER).items()))
    newest = {path.rpartition("/")[2]: path for path in entries if path.endswith((TRACEBACK, PACKAGES))}
    consoles = [path for path in entries if path.startswith(_CONSOLE)]
    texts = {
        path: files.read(path, entries[path]).decode(errors="replace")
        for path in [*consoles, *newest.values()]
    }
    return {name: texts[path] for name, path in newest.items()} | {
        "console": "".join(map(texts.__getitem__, consoles))
    }


def _stamp(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z"
