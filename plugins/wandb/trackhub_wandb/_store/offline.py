"""An offline run's store: one folder for each time that the run was opened."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from trackhub.plugin import RunInfo, digest, write_atomically
from trackhub_wandb._format import run_file
from trackhub_wandb._format.names import LEDGER, OWN, RECEIPT
from trackhub_wandb._store.ledger import Held, Labels, Ledger, decode_marks
from trackhub_wandb._store.versions import Version, own_in

STAGING = "trackhub-artifacts"
TABLES = "trackhub-tables"
_BOOKMARK_EVERY_BYTES = 4_000_000


@dataclass
class _Seen:
    """What the run files hold, up to `offsets`. Saved now and then, it spares rereading a long run."""

    offsets: dict[str, int] = field(default_factory=dict)  # by folder name, oldest first
    ended: list[str] = field(default_factory=list)
    row_count: int = 0
    last_row: str = "null"  # Taken from the row itself, since W&B writes the summary ahead of it.
    summary: dict[str, str] = field(default_factory=dict)  # as JSON, since most values are never needed
    axes: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    notes: str | None = None
    versions: dict[str, dict[str, Any]] = field(default_factory=dict)  # by key, with the record's place


def run_files(folder: Path, wandb_id: str) -> list[Path]:
    """Return a run's files, oldest first. Folder names cannot tell: they are in local time."""
    return sorted(folder.glob(f"offline-run-*/run-{glob.escape(wandb_id)}.wandb"), key=_start_time)


def _start_time(path: Path) -> int:
    starts = (record.run.start_time for record in records([path]) if record.HasField("run"))
    return next((start.ToMicroseconds() for start in starts), 0)


def records(files: Iterable[Path]) -> Iterator[Any]:
    return (entry.record for file in files for entry in run_file.entries(file))


def values(items: Iterable[Any]) -> dict[str, Any]:
    """Decode the top-level items of a row, a summary or a config."""
    return {key: json.loads(text) for key, text in _texts(items)}


def row_values(items: Iterable[Any]) -> dict[str, Any]:
    """Decode a row, in which a rich value is spread over an item for each of its fields."""
    row: dict[str, Any] = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        inner = row
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = json.loads(item.value_json or "null")
    return row


def _texts(items: Iterable[Any]) -> Iterator[tuple[str, str]]:
    for item in items:
        if item.value_json and (item.key or len(item.nested_key) == 1):
            yield item.key or item.nested_key[0], item.value_json


def staged(run_folder: Path, key: str) -> Path | None:
    """Return the copy of an artifact that waits for `wandb sync`, if it is still there."""
    return next((run_folder / STAGING / key).glob("*"), None)


def staged_versions(files: Iterable[Path]) -> Iterator[Version]:
    for file in files:
        for record in records([file]):
            own = record.HasField("artifact") and own_in(record.artifact.metadata)
            if own and (path := staged(file.parent, own["key"])):
                yield Version(own, (), path=path)


def has_file(files: Iterable[Path], cell: Mapping[str, Any]) -> bool:
    """Tell whether any of a run's folders has the file that a rich value refers to."""
    copies = (file.parent / "files" / cell["path"] for file in files)
    return any(copy.is_file() and digest(copy) == cell["sha256"] for copy in copies)


def mark_synced(folder: Path, wandb_id: str, run: RunInfo) -> None:
    """Have `wandb sync` pass over an attempt's folders, since it would append their rows again."""
    for file in run_files(folder, wandb_id):
        summaries = (values(record.summary.update) for record in records([file]))
        ledger = Ledger.decode(next((each[LEDGER] for each in summaries if LEDGER in each), None))
        if (ledger.writer or ledger.started) != run.started:
            continue
        # After `trackhub clean`, this folder may have a file's last copy, and `wandb clean` deletes what is marked.
        if (run.dir / "freed.json").exists() and any(file.parent.glob(f"{STAGING}/*")):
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
        """For copies that are still being made."""
        self.files: list[Path] = []
        """The run files from before this opening."""
        self._lock: IO[bytes] | None = None
        self._seen = _Seen()
        self._unsaved_bytes = 0
        self._following: Path | None = None
        self._spared: dict[int, tuple[int, int, str]] = {}

    def lock(self, cleanup: contextlib.ExitStack) -> None:
        """Become the run's only writer. The journal's own lock does not cover a copy of the journal."""
        self._bookmark.parent.mkdir(parents=True, exist_ok=True)
        self._lock = cleanup.enter_context(self._bookmark.with_suffix(".lock").open("ab"))
        deadline = time.monotonic() + 2
        while True:
            try:
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Another process is writing the W&B run {self._id}.") from None
                time.sleep(0.05)

    def load(self, *, repair: bool) -> None:
        """Read the folders so far, with the lock held. `repair` clears up after a kill."""
        files = run_files(self._folder, self._id)
        seen = self._seen = self._bookmarked(files)
        for file in files:
            if repair and file.parent.name not in seen.ended:
                _repair(file, seen.offsets.get(file.parent.name, 0))
            if file.exists():
                self._read(file)
        self.files = [file for file in files if file.exists()]
        if repair:
            shutil.rmtree(self.drafts, ignore_errors=True)
            for copy in (copy for file in self.files for copy in file.parent.glob(f"{STAGING}/*")):
                if seen.versions.get(copy.name, {}).get("folder") != copy.parent.parent.name:
                    shutil.rmtree(copy)

    def follow(self, file: Path, opened: float) -> None:
        """Read on in the file that was begun just after `opened`."""
        self._following, self._spared = file, {}
        # `wandb sync` takes folders in the order of their start, so a clock that stepped back must not show.
        if self.files and opened * 1e6 <= (previous := _start_time(self.files[-1])):
            deadline = time.monotonic() + 10
            while not (file.exists() and run_file.move_start(file, previous // 10**6 + 1)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The SDK has written nothing to {file}.")
                time.sleep(0.02)

    def spare(self, start: int, end: int, count: int, marks: str) -> None:
        """Pass over rows that this process has itself written to the followed file, the last one with `marks`."""
        self._spared[start] = (end, count, marks)

    def look(self) -> Held:
        if self._following is not None and self._following.exists() and self._read(self._following):
            run_file.sync_to_disk(self._following)
        seen = self._seen
        return Held(
            ledger=Ledger.decode(json.loads(seen.summary.get(LEDGER, "null"))),
            last_row=decode_marks(json.loads(seen.last_row)),
            row_count=seen.row_count,
            receipt=json.loads(seen.summary.get(RECEIPT, "null")),
            config=seen.config,
            labels=Labels(seen.name, seen.tags, seen.notes),
            exists=bool(seen.offsets),
        )

    def summary(self) -> dict[str, Any]:
        return {key: json.loads(text) for key, text in self._seen.summary.items()}

    def axes(self) -> Mapping[str, str]:
        return dict(self._seen.axes)

    def versions(self) -> list[Version]:
        """Return those that the last look found, and whose files are there."""
        paths = {key: staged(self._folder / at["folder"], key) for key, at in self._seen.versions.items()}
        return [
            Version(at["own"], at["aliases"], path=paths[key])
            for key, at in self._seen.versions.items()
            if paths[key]
        ]

    def _bookmarked(self, files: list[Path]) -> _Seen:
        """The bookmark is only a shortcut, so it is dropped unless it fits the folders that are there."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            seen = _Seen(**json.loads(self._bookmark.read_bytes()))
            known = files[: len(seen.offsets)]
            same_folders = [file.parent.name for file in known] == list(seen.offsets)
            if same_folders and all(file.stat().st_size >= seen.offsets[file.parent.name] for file in known):
                return seen
        return _Seen()

    def _read(self, file: Path) -> bool:
        seen, folder = self._seen, file.parent.name
        before = seen.offsets.setdefault(folder, 0)
        for entry in self._entries(file, before):
            record = entry.record
            match record.WhichOneof("record_type"):
                case "history":
                    seen.row_count += 1
                    row = dict(_texts(record.history.item))
                    seen.summary.update(row)
                    seen.last_row = row.get(OWN, seen.last_row)
                    if spread := [item for item in record.history.item if len(item.nested_key) > 1]:
                        seen.summary.update(
                            {key: json.dumps(cell) for key, cell in row_values(spread).items()}
                        )
                case "metric" if record.metric.step_metric:
                    seen.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
                case "summary":
                    seen.summary.update(_texts(record.summary.update))
                case "run":
                    seen.name, seen.notes = record.run.display_name or None, record.run.notes or None
                    seen.tags = list(record.run.tags)
                    seen.config.update(values(record.run.config.update))
                case "config":
                    seen.config.update(values(record.config.update))
                case "artifact":
                    self._add_artifact(folder, entry)
                case "exit":
                    seen.ended.append(folder)
            seen.offsets[folder] = entry.end
            self._unsaved_bytes += entry.size
            if self._unsaved_bytes > _BOOKMARK_EVERY_BYTES and self._lock is not None:
                run_file.sync_to_disk(file)
                write_atomically(self._bookmark, json.dumps(asdict(seen)).encode())
                self._unsaved_bytes = 0
        return seen.offsets[folder] > before

    def _entries(self, file: Path, offset: int) -> Iterator[run_file.Entry]:
        """Yield those that are not spared, and count the others as seen."""
        entries, seen = run_file.entries(file, offset), self._seen
        while entry := next(entries, None):
            yield entry
            if file == self._following and entry.end in self._spared:
                end, count, marks = self._spared.pop(entry.end)
                seen.row_count += count
                seen.offsets[file.parent.name], seen.last_row = end, json.dumps(marks)
                self._unsaved_bytes += end - entry.end
                entries = run_file.entries(file, end)

    def _add_artifact(self, folder: str, entry: run_file.Entry) -> None:
        artifact, versions = entry.record.artifact, self._seen.versions
        if not (own := own_in(artifact.metadata)):
            return
        slot = own["slot"] and f"{artifact.name}:{own['slot']}"
        # A checkpoint replaces the one in its slot, and a restored version the record that lost its files.
        for key in [
            key for key, at in versions.items() if key == own["key"] or (slot and at["slot"] == slot)
        ]:
            old = versions.pop(key)
            # The record goes first: `wandb sync` would fail on one whose files are gone.
            run_file.blank(self._folder / old["folder"] / f"run-{self._id}.wandb", old["start"], old["size"])
            if (old["folder"], key) != (folder, own["key"]):
                shutil.rmtree(self._folder / old["folder"] / STAGING / key, ignore_errors=True)
        place = {"folder": folder, "start": entry.start, "size": entry.size}
        versions[own["key"]] = place | {"own": own, "slot": slot, "aliases": list(artifact.aliases)}


def _repair(file: Path, end: int) -> None:
    for entry in run_file.entries(file, end):
        kind = entry.record.WhichOneof("record_type")
        if kind == "exit" and end:
            return
        # What follows the last of these was not acknowledged, such as a table's files without its row.
        is_receipt = RECEIPT in dict(_texts(entry.record.summary.update))
        if kind in ("run", "history") or is_receipt or own_in(entry.record.artifact.metadata):
            end = entry.end
    if end:
        run_file.close_off(file, end)
    else:
        shutil.rmtree(file.parent)  # It was killed while opening, and `wandb sync` would fail on it.
