"""What an offline run holds: one folder for each time that the run was opened."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trackhub.plugin import TrackerRun, digest, write_atomically
from trackhub_wandb._format.fold import RunContents, run_files, start_time
from trackhub_wandb._format.names import LEDGER, OWN, RECEIPT
from trackhub_wandb._format.records import entries, sound_records
from trackhub_wandb._store.ledger import Labels, Ledger, StoredRun, decode_marks
from trackhub_wandb._store.versions import Version, own_in, series_of

STAGING = "trackhub-artifacts"
TABLES = "trackhub-tables"
_BOOKMARK_EVERY_BYTES = 4_000_000


@dataclass
class _Bookmark:
    """What the run files hold, up to `offsets`. A saved bookmark spares rereading a long run."""

    contents: RunContents = field(default_factory=RunContents)
    offsets: dict[str, int] = field(default_factory=dict)  # by folder name, oldest first
    ended: list[str] = field(default_factory=list)
    last_row: str | None = None  # Taken from the row itself, since W&B writes the summary ahead of it.
    versions: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """By series and key, each with the name of its folder."""


def has_file(files: Iterable[Path], cell: Mapping[str, Any]) -> bool:
    """Tell whether any of a run's folders has the file that a rich value refers to."""
    copies = (file.parent / "files" / cell["path"] for file in files)
    return any(copy.is_file() and digest(copy) == cell["sha256"] for copy in copies)


def mark_synced(folder: Path, wandb_id: str, run: TrackerRun) -> None:
    """Have `wandb sync` pass over an attempt's folders, since it would append their rows again."""
    for file in run_files(folder, wandb_id):
        items = (item for record in sound_records(file) for item in record.summary.update)
        ledger = next((json.loads(item.value_json) for item in items if item.key == LEDGER), None)
        if Ledger.decode(ledger).writer != run.started:
            continue
        # After `trackhub clean`, this folder may have a file's last copy, and `wandb clean` deletes what is marked.
        if run.files_freed and any(file.parent.glob(f"{STAGING}/*")):
            run.warn(
                f"{file.parent} has files that trackhub clean has freed, so it is not marked as synced. "
                "wandb sync would upload them, and the run's rows a second time."
            )
        else:
            file.with_suffix(".wandb.synced").touch()


class OfflineStore:
    def __init__(self, folder: Path, wandb_id: str) -> None:
        self._folder = folder
        self._id = wandb_id
        self._bookmark = folder / "trackhub" / f"{wandb_id}.json"
        self.drafts = folder / "trackhub" / f"{wandb_id}.drafts"
        """The folder of the copies that are still being made."""
        self.files: list[Path] = []
        """The run files from before this opening."""
        self._is_locked = False
        self._seen = _Bookmark()
        self._unsaved_bytes = 0
        self._following: Path | None = None
        # By their keys. Only the summary is wanted, so only the newest row with the same keys is decoded.
        self._newest_rows: dict[frozenset[str], Any] = {}

    def lock(self, cleanup: contextlib.ExitStack) -> None:
        """Become the run's only writer. The journal's own lock does not cover a copy of the journal."""
        self._bookmark.parent.mkdir(parents=True, exist_ok=True)
        lock = cleanup.enter_context(self._bookmark.with_suffix(".lock").open("ab"))
        deadline = time.monotonic() + 2
        while not self._is_locked:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._is_locked = True
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Another process is writing the W&B run {self._id}.") from None
                time.sleep(0.05)

    def load(self, *, repair: bool) -> None:
        """Read the folders so far, with the lock held. `repair` clears up after a kill."""
        files = run_files(self._folder, self._id)
        while repair and files and not start_time(files[0]):
            shutil.rmtree(files.pop(0).parent)  # A folder without a run would stop `wandb sync`.
        self.files, seen = files, self._bookmarked(files)
        if repair and files and files[-1].parent.name not in seen.ended:
            _cut_back(files[-1], seen.offsets.get(files[-1].parent.name, 0))
        self._seen = seen
        for file in files:
            self._read(file)
        if repair:
            shutil.rmtree(self.drafts, ignore_errors=True)
            wanted = {(at["folder"], key) for series in seen.versions.values() for key, at in series.items()}
            for copy in (copy for file in self.files for copy in file.parent.glob(f"{STAGING}/*")):
                if (copy.parent.parent.name, copy.name) not in wanted:
                    shutil.rmtree(copy)

    def check_clock(self) -> None:
        """`wandb sync` takes folders in the order of their start, and the last one decides the run's status."""
        last = self._following or next(reversed(self.files), None)
        if last and (start := start_time(last)) > time.time():
            raise ConnectionError(
                f"This machine's clock is behind the start of the run's last W&B folder, {time.ctime(start)}. "
                "Correct the clock or wait, since `wandb sync` would take the folders in the wrong order."
            )

    def follow(self, file: Path) -> None:
        """Read on in the file that the SDK has begun."""
        if self._following and self._following not in self.files:
            self.files.append(self._following)
        self._following = file

    @property
    def has_ended(self) -> bool:
        """Whether the last look found the end of the followed file."""
        return self._following is not None and self._following.parent.name in self._seen.ended

    @property
    def axes(self) -> Mapping[str, str]:
        return dict(self._seen.contents.axes)

    def look(self) -> StoredRun:
        if self._following is not None and self._following.exists() and self._read(self._following):
            _sync_to_disk(self._following)
        contents = self._seen.contents
        return StoredRun(
            last_row=decode_marks(self._seen.last_row),
            summary=dict(contents.summary),
            config=contents.config,
            labels=Labels(contents.name or None, contents.tags, contents.notes or None),
            exists=bool(self._seen.offsets),
        )

    def versions(self, series: str) -> list[Version]:
        """Return the versions that the last look found, and whose copies are still there."""
        return [
            Version(at["own"], at["aliases"], path=path)
            for key, at in self._seen.versions.get(series, {}).items()
            for path in (self._folder / at["folder"] / STAGING / key).glob("*")
        ]

    def read_versions(self) -> list[Version]:
        """Return all versions, without changing anything."""
        self.load(repair=False)
        return [version for series in self._seen.versions for version in self.versions(series)]

    def _bookmarked(self, files: list[Path]) -> _Bookmark:
        """The bookmark is only a shortcut, so it is dropped unless it fits the folders that are there."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads(self._bookmark.read_bytes())
            seen = _Bookmark(**saved | {"contents": RunContents(**saved["contents"])})
            known = files[: len(seen.offsets)]
            same_folders = [file.parent.name for file in known] == list(seen.offsets)
            if same_folders and all(file.stat().st_size >= seen.offsets[file.parent.name] for file in known):
                return seen
        return _Bookmark()

    def _read(self, file: Path) -> bool:
        seen, folder = self._seen, file.parent.name
        before = seen.offsets.setdefault(folder, 0)
        for entry in entries(file, before):
            record = entry.record
            match record.WhichOneof("record_type"):
                case "history":
                    keys = frozenset([item.key or item.nested_key[0] for item in record.history.item])
                    self._newest_rows.pop(keys, None)
                    self._newest_rows[keys] = record
                case "summary" if _only_follows_a_row(record.summary.update):
                    pass
                case "summary" | "config" | "metric" | "run":
                    self._add_rows()
                    seen.contents.add(record)
                case "artifact":
                    self._add_artifact(folder, record.artifact)
                case "exit":
                    seen.ended.append(folder)
            self._unsaved_bytes += entry.end - seen.offsets[folder]
            seen.offsets[folder] = entry.end
            if self._unsaved_bytes > _BOOKMARK_EVERY_BYTES and self._is_locked:
                self._add_rows()
                _sync_to_disk(file)
                write_atomically(self._bookmark, json.dumps(asdict(seen)).encode())
                self._unsaved_bytes = 0
        self._add_rows()
        return seen.offsets[folder] > before

    def _add_rows(self) -> None:
        for record in self._newest_rows.values():
            self._seen.last_row = (self._seen.contents.add(record) or {}).get(OWN, self._seen.last_row)
        self._newest_rows.clear()

    def _add_artifact(self, folder: str, artifact: Any) -> None:
        if not (own := own_in(artifact.metadata)):
            return
        series = self._seen.versions.setdefault(series_of(own), {})
        # A checkpoint replaces the one in its slot, and a restored version the one that lost its files.
        # `wandb sync` commits no version for a record whose files are gone.
        for key in list(series) if own["slot"] else series.keys() & {own["key"]}:
            old = series.pop(key)["folder"]
            if (self._is_locked or self._following) and (old, key) != (folder, own["key"]):
                shutil.rmtree(self._folder / old / STAGING / key, ignore_errors=True)
        series[own["key"]] = {"folder": folder, "own": own, "aliases": list(artifact.aliases)}


def _only_follows_a_row(items: Sequence[Any]) -> bool:
    """Tell whether a summary record only repeats a row. The SDK writes two of those for each row."""
    return bool(items) and (items[-1].key == "_runtime" or items[-1].latest_from_history)


def _cut_back(file: Path, end: int) -> None:
    """Replace a file that a crash has left by a copy of its sound beginning, which has at least `end` bytes.

    A killed process's wandb-core goes on writing the rows that are about to be delivered again. And after a power
    cut the file can end in junk, at which `wandb sync` stops and leaves out the run's later folders.
    """
    for entry in entries(file, end):
        record = entry.record
        kind = record.WhichOneof("record_type")
        if kind == "exit":
            return
        # What follows the last row, receipt or version comes again, such as a table's files without its row.
        is_receipt = kind == "summary" and any(item.key == RECEIPT for item in record.summary.update)
        is_version = kind == "artifact" and own_in(record.artifact.metadata)
        if kind in ("run", "history") or is_receipt or is_version:
            end = entry.end
    draft = shutil.copyfile(file, file.with_name(".trackhub-draft"))
    os.truncate(draft, end)
    _sync_to_disk(draft)
    os.replace(draft, file)


def _sync_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
