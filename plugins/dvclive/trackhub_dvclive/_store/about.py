"""The texts in `about/`: console, traceback, note, packages and diff.

They are files of their own, since each key of run.yaml is a column of `dvc exp show`. Their names avoid
what projects tell git to ignore, such as `logs/` and `*.log`.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from pathlib import Path

from trackhub.plugin import RunInfo, TrackerRun, write_atomically
from trackhub_dvclive._store.ledger import Contents, Ledger, remove

CONSOLE = "about/console.txt"
ERROR = "about/error.txt"
NOTE = "about/note.txt"
PACKAGES = "about/packages.txt"
DIFF = "about/diff.txt"
_COLUMN_CHARACTERS = 100


def write(ledger: Ledger, run: RunInfo, file: str, text: str) -> None:
    """Replace a text, unless a newer attempt has written it. An empty one leaves no file."""
    writers = ledger.contents.get("about", {})
    if run.started >= writers.get(file, -math.inf) and (text or file in writers):
        ledger.contents["about"] = {**writers, file: run.started}
        # The ledger names the file first, so that a crash leaves none that it does not know.
        ledger.commit()
        store(ledger.folder, file, text)


def store(folder: Path, file: str, text: str) -> None:
    if text:
        (folder / file).parent.mkdir(exist_ok=True)
        write_atomically(folder / file, encoded(text))
    else:
        remove(folder, file)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def read(folder: Path, file: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        return (folder / file).read_bytes().decode(errors="replace")
    return ""


def console_file(run: RunInfo, since: float) -> str:
    """A machine that lacks the earlier attempts' journal must not overwrite their console."""
    return CONSOLE if since == run.created else f"about/console-{int(since)}.txt"


def read_console(folder: Path, contents: Contents) -> str:
    writers = contents.get("about", {})
    files = sorted((file for file in writers if file.startswith("about/console")), key=writers.__getitem__)
    return "".join(read(folder, file) for file in files)


def edit(contents: Contents, run: TrackerRun, name: str, tags: Sequence[str], note: str | None) -> bool:
    """Change the description, unless this edit has been made or overtaken. If True, the caller stores the note."""
    edits = contents.get("edits", [])
    if run.edit_only:
        if run.started in edits:
            return False
        contents["edits"] = [*edits, run.started]
    elif run.started < max([contents["attempt"], *edits]):
        return False
    changes: dict[str, object] = {"name": name, "tags": list(tags)}
    if note is not None:
        changes["note"] = column(note)
        contents["about"] = {**contents.get("about", {}), NOTE: run.started}
    merged = {**contents["run"], **changes}
    contents["run"] = {key: value for key, value in merged.items() if value or key not in changes}
    return True


def cause(traceback: str) -> str:
    """Find the line that names the exception. Its message can go on for more lines."""
    # The members of an exception group stand behind a bar.
    lines = re.sub(r"(?m)^ +\| ", "", traceback).splitlines()
    frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
    after = lines[frames[-1] :] if frames else lines
    return column(next((line for line in after if line[:1].strip()), lines[-1] if lines else ""))


def column(text: str) -> str:
    """Shorten a text to what a table's cell can show."""
    line = " ".join(text.split())
    return line if len(line) <= _COLUMN_CHARACTERS else f"{line[: _COLUMN_CHARACTERS - 3]}..."
