"""Snapshots of the user's files, from the call that logs them to the hook that reads them."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trackhub._base import files
from trackhub._contract.data import Artifact, RecordId
from trackhub._journal.folder import RunFolder
from trackhub._values.params import text_of

_SLOW_BYTES = 5_000_000


class StoredFile(msgspec.Struct, frozen=True, kw_only=True):
    token: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]+\Z")]
    """Names the snapshot: `files/<token>/<filename>` in the run's folder."""
    filename: Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00]+\Z")]
    original: str | None = None
    """The user's own path, when there is no snapshot."""
    fingerprint: str | None = None
    """The run folder's fingerprint. If the run has moved since, `original` is not trusted and is never read."""
    modified: int | None = None
    """The file's modification time in nanoseconds, kept where a later write must be noticed. That is for an
    `original` that there was no room to copy, and for a snapshot that a tracker may share by a hard link."""
    size: int
    name: str
    type: str
    step: int
    time: float
    aliases: tuple[str, ...] = ()
    metadata: dict[str, Any] = {}

    def path_in(self, run_folder: Path) -> Path:
        return Path(self.original) if self.original else run_folder / "files" / self.token / self.filename

    def has_changed(self, path: Path) -> bool:
        # The size alone is not enough, since a model's next checkpoint has the same size.
        return files.size(path) != self.size or bool(self.original and self._is_rewritten(path))

    def may_be_edited(self, folder: RunFolder) -> bool:
        """Whether a snapshot's modification time has changed. It may only have been touched, so it is still sent."""
        is_at_home = not self.original and self.fingerprint == folder.fingerprint()
        return is_at_home and self._is_rewritten(self.path_in(folder.path))

    def _is_rewritten(self, path: Path) -> bool:
        return self.modified is not None and files.modified(path) != self.modified

    def as_artifact(self, id: RecordId, path: Path, slot: str | None, order: tuple[float, int]) -> Artifact:
        return Artifact(
            id=id,
            step=self.step,
            time=self.time,
            name=self.name,
            type=self.type,
            path=path,
            aliases=(slot,) if slot else self.aliases,
            metadata=self.metadata,
            slot=slot,
            order=order,
            is_snapshot=not self.original,
        )


def store(
    source: str | os.PathLike[str],
    folder: RunFolder | None,
    *,
    copy: bool,
    name: str | None,
    type: str,
    step: int,
    aliases: Sequence[str] = (),
    metadata: dict[str, Any],
    earlier: Mapping[int, Path] | None = None,
) -> StoredFile:
    """Snapshot a file or folder into the run's folder, or without `copy` just point to it. Raises `OSError`.

    `earlier` maps sizes to earlier snapshots. If one of those has the same bytes, the new snapshot shares them.
    """
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if not (path.is_file() or path.is_dir()):
        raise FileNotFoundError(f"there is no file or folder at {path}")
    token, filename = os.urandom(8).hex(), text_of(path.name) or "root"
    snapshot = folder.path / "files" / token / filename if folder and copy else None
    if folder and snapshot:
        try:
            if not _share(path, (earlier or {}).get(path.stat().st_size), snapshot):
                # Skip the journals if they lie inside the user's folder, since they hold every earlier snapshot.
                files.copy_except(path, snapshot, folder.path.parent)
        except BaseException:
            shutil.rmtree(snapshot.parent, ignore_errors=True)
            raise
    size = files.size(snapshot or path)
    return StoredFile(
        token=token,
        filename=filename,
        original=None if snapshot else text_of(path),
        fingerprint=folder.fingerprint() if folder else None,
        modified=files.modified(snapshot) if snapshot and size >= files.SHARED_FROM_BYTES else None,
        size=size,
        name=name or filename,
        type=type,
        step=step,
        time=time.time(),
        aliases=tuple(aliases),
        metadata=metadata,
    )


def _share(path: Path, earlier: Path | None, snapshot: Path) -> bool:
    with contextlib.suppress(OSError):  # The earlier snapshot has been discarded, or either is a folder.
        if earlier and files.have_same_bytes(path, earlier):
            files.copy(earlier, snapshot, share=True)
            return True
    return False


def discard(
    older: Sequence[StoredFile], newer: StoredFile | None, run_folder: Path
) -> threading.Thread | None:
    """Delete snapshots once the one that replaces them is on the disk, so that a power cut cannot take both.

    With large files that takes as long as a copy, and is done in the thread that is returned.
    """
    if not (older := [each for each in older if not each.original]):
        return None

    def work() -> None:
        with contextlib.suppress(OSError):
            if newer and not newer.original:
                files.sync_all(newer.path_in(run_folder))
        for file in older:
            snapshot = run_folder / "files" / file.token
            with contextlib.suppress(OSError):
                # Renamed first, so that a worker finds all of a folder or none of it.
                shutil.rmtree(snapshot.rename(snapshot.with_suffix(".discarded")), ignore_errors=True)

    if max(each.size for each in (newer, *older) if each) > _SLOW_BYTES:
        thread = threading.Thread(target=work, name="trackhub-discard")
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            thread.start()
            return thread
    work()
    return None


@contextlib.contextmanager
def pinned(snapshot: Path, scratch: Path) -> Iterator[Path | None]:
    """Keep a checkpoint's snapshot readable during an upload, even if the trainer discards it meanwhile."""
    shutil.rmtree(scratch, ignore_errors=True)
    pin = scratch / snapshot.name
    try:
        try:
            scratch.mkdir()
            if snapshot.is_dir():
                shutil.copytree(snapshot, pin, copy_function=os.link)
            else:
                os.link(snapshot, pin)
        except OSError:
            pin = snapshot  # Not every disk has hard links.
        yield pin if snapshot.exists() else None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
