"""The texts in `about/`: console, traceback, note, packages and diff.

They are files of their own, since each key of run.yaml is a column of `dvc exp show`. Their names avoid
what projects tell git to ignore, such as `logs/` and `*.log`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trackhub.plugin import RunInfo, TextFiles, TrackerRun, write_atomically
from trackhub_dvclive._store.ledger import Contents, Ledger, remove

TEXTS = TextFiles(
    console="about/console.txt",
    error="about/error.txt",
    packages="about/packages.txt",
    diff="about/diff.txt",
    console_suffix=lambda since: f"-{int(since)}",
)
NOTE = "about/note.txt"
_COLUMN_CHARACTERS = 100


def write(ledger: Ledger, run: RunInfo, files: Mapping[str, bytes]) -> None:
    """Replace each text, unless a newer attempt has written it. An empty one leaves no file."""
    for file, data in files.items():
        writers = ledger.contents.get("about", {})
        if run.started >= writers.get(file, -math.inf) and (data or file in writers):
            ledger.contents["about"] = {**writers, file: run.started}
            # The ledger names the file first, so that a crash leaves none that it does not know.
            ledger.commit()
            store(ledger.folder, {file: data})


def store(folder: Path, files: Mapping[str, bytes]) -> None:
    for file, data in files.items():
        if data:
            (folder / file).parent.mkdir(exist_ok=True)
            write_atomically(folder / file, data)
        else:
            remove(folder, file)


def note_file(note: str) -> dict[str, bytes]:
    return {NOTE: note.encode(errors="backslashreplace")}


def read_back(folder: Path) -> dict[str, Any]:
    """Return the fields of `ReadBack` that the texts fill."""
    files = {f"about/{path.name}": path for path in folder.glob("about/*.txt")}
    note = files[NOTE].read_bytes().decode(errors="replace") if NOTE in files else ""
    return {"note": note, **TEXTS.read_back(files, lambda file: files[file].read_bytes())}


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


def column(text: str) -> str:
    """Shorten a text to what a table's cell can show."""
    line = " ".join(text.split())
    return line if len(line) <= _COLUMN_CHARACTERS else f"{line[: _COLUMN_CHARACTERS - 3]}..."
