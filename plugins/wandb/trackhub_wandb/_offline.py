"""An offline run's store: one folder for each time that the run was opened."""

from __future__ import annotations

import fcntl
import glob
import json
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from trackhub_wandb import _run_file
from trackhub_wandb._ledger import Held, Ledger, Mark, decode_marks, furthest
from trackhub_wandb._names import LEDGER, OWN, RECEIPT

STAGING = "trackhub-artifacts"


class _Checkpoint(NamedTuple):
    file: Path
    start: int
    size: int
    staged: str


def run_files(folder: Path, wandb_id: str) -> list[Path]:
    """Return a run's files, oldest first. Folder names cannot tell: they are in local time."""
    return sorted(folder.glob(f"offline-run-*/run-{glob.escape(wandb_id)}.wandb"), key=_start_time)


def _start_time(path: Path) -> int:
    records = (entry.record for entry in _run_file.entries(path))
    return next((record.run.start_time.ToMicroseconds() for record in records if record.HasField("run")), 0)


def records(files: Iterable[Path]) -> Iterator[Any]:
    return (entry.record for file in files for entry in _run_file.entries(file))


def values(items: Iterable[Any]) -> dict[str, Any]:
    """Decode the top-level items of a row, a summary or a config."""
    return {
        item.key or item.nested_key[0]: json.loads(item.value_json)
        for item in items
        if item.value_json and (item.key or len(item.nested_key) == 1)
    }


def own_metadata(artifact: Any) -> dict[str, Any]:
    return dict(json.loads(artifact.metadata or "{}").get(OWN, {}))


class OfflineStore:
    def __init__(self, folder: Path, wandb_id: str) -> None:
        self._folder = folder
        self._id = wandb_id
        self._lock: IO[bytes] | None = None
        self._held = Held()
        self._offsets: dict[Path, int] = {}
        self._following: Path | None = None
        self._checkpoints: dict[tuple[str, str], _Checkpoint] = {}
        self._staged: set[Path] = set()

    def lock(self) -> None:
        """Become the run's only writer. The journal's own lock does not cover a copy of the journal."""
        path = self._folder / "trackhub-locks" / self._id
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = path.open("ab")
        deadline = time.monotonic() + 2
        while True:
            try:
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Another process is writing the W&B run {self._id}.") from None
                time.sleep(0.05)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def load(self, *, repair: bool) -> None:
        """Read the folders so far. `repair` clears up after a kill, and needs the lock."""
        for file in run_files(self._folder, self._id):
            if repair:
                _repair(file)
            if file.exists():
                self._read(file)
        for file in self._offsets if repair else ():
            for orphan in set(file.parent.glob(f"{STAGING}/*")) - self._staged:
                shutil.rmtree(orphan)

    def follow(self, file: Path) -> None:
        self._following = file

    def look(self) -> Held:
        if self._following is not None and self._following.exists() and self._read(self._following):
            _run_file.sync_to_disk(self._following)
        return self._held

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        for record in records(self._offsets):
            summary.update(values(record.history.item) | values(record.summary.update))
        return summary

    def missing(self, files: set[str]) -> set[str]:
        return set()  # The SDK copies a file before it writes the row.

    def _read(self, file: Path) -> bool:
        held, before = self._held, self._offsets.setdefault(file, 0)
        last_row = None
        for entry in _run_file.entries(file, before):
            record = entry.record
            self._offsets[file] = entry.end
            match record.WhichOneof("record_type"):
                case "history":
                    held.row_count += 1
                    # In a joined run, some rows are the user's own.
                    if OWN.encode() in record.history.SerializeToString():
                        last_row = record.history
                case "summary":
                    update = values(record.summary.update)
                    held.receipt = update.get(RECEIPT, held.receipt)
                    if LEDGER in update:
                        self._add_ledger(Ledger.decode(update[LEDGER]))
                case "run":
                    held.exists = True
                    held.tags = list(record.run.tags)
                    held.config.update(values(record.run.config.update))
                case "config":
                    held.config.update(values(record.config.update))
                case "artifact":
                    self._add_artifact(file, entry)
        if last_row is not None:
            held.last_row = furthest(held.last_row, decode_marks(values(last_row.item).get(OWN)))
        return self._offsets[file] > before

    def _add_ledger(self, ledger: Ledger) -> None:
        old = self._held.ledger
        ledger.rows = furthest(old.rows, ledger.rows)
        ledger.artifacts = furthest(old.artifacts, ledger.artifacts)
        self._held.ledger = ledger

    def _add_artifact(self, file: Path, entry: _run_file.Entry) -> None:
        if not (own := own_metadata(entry.record.artifact)):
            return
        self._held.ledger.artifacts[own["lane"]] = Mark(*own["mark"])
        self._staged.add(file.parent / STAGING / own["key"])
        if own["slot"] is None:
            return
        slot = (entry.record.artifact.name, own["slot"])
        if replaced := self._checkpoints.get(slot):
            # The record goes first: `wandb sync` would fail on one whose files are gone.
            _run_file.blank(replaced.file, replaced.start, replaced.size)
            shutil.rmtree(replaced.file.parent / STAGING / Path(replaced.staged).name, ignore_errors=True)
        self._checkpoints[slot] = _Checkpoint(file, entry.start, entry.size, own["key"])


def _repair(file: Path) -> None:
    end = 0
    for entry in _run_file.entries(file):
        kind = entry.record.WhichOneof("record_type")
        if kind == "exit" and end:
            return
        # What follows the last of these was not acknowledged, such as a table's files without its row.
        if kind in ("run", "history", "summary") or (
            kind == "artifact" and own_metadata(entry.record.artifact)
        ):
            end = entry.end
    if end:
        _run_file.close_off(file, end)
    else:
        shutil.rmtree(file.parent)  # It was killed while opening, and `wandb sync` would fail on it.
