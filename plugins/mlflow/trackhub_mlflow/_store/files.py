"""A run's artifact store. A file counts as stored when the store shows it, whatever the upload was answered with."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import json
import os
import posixpath
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.plugin import RecordRejected, copy, require_room, write_atomically
from trackhub_mlflow import _sdk
from trackhub_mlflow._format import names, uris
from trackhub_mlflow._store import services
from trackhub_mlflow._store.errors import not_shown, translated
from trackhub_mlflow._store.refusals import PAUSES, Refusals
from trackhub_mlflow._store.timeouts import patience_for

_MOST_SENT_FROM_MEMORY = 1 << 20


class Entry(NamedTuple):
    is_folder: bool
    size: int | None
    """None where the store does not tell."""

    def could_be(self, file: Path) -> bool:
        return not self.is_folder and self.size in (None, file.stat().st_size)


class Files:
    def __init__(self, artifact_uri: str, tracking_uri: str) -> None:
        self.can_replace = services.replaces_files(tracking_uri, artifact_uri)
        self.is_served = uris.scheme(artifact_uri) in ("mlflow-artifacts", "http", "https")
        self._uri = artifact_uri
        self._is_local = self.can_replace and uris.scheme(artifact_uri) in ("", "file")
        self._checked: set[str] = set()
        self._tracking_uri = tracking_uri
        self._place = f"the artifact store {uris.without_credentials(artifact_uri)}"
        self._refusals = Refusals(self._probe)

    @functools.cached_property
    def _repository(self) -> Any:
        return _sdk.artifact_repository(self._uri, self._tracking_uri)

    def entries(self, folder: str) -> dict[str, Entry]:
        with translated(self._place):
            listed = self._repository.list_artifacts(folder or None)
        # Azure ML gives every size as -1, and also lists what merely begins with the folder's name.
        return {
            each.path: Entry(each.is_dir, None if each.file_size in (None, -1) else each.file_size)
            for each in listed
            if posixpath.dirname(each.path) == folder
        }

    def entry(self, path: str) -> Entry | None:
        return self._look_up([path]).get(path)

    def below(self, folder: str) -> dict[str, Entry]:
        """Return the files at any depth."""
        found: dict[str, Entry] = {}
        for path, entry in self.entries(folder).items():
            found |= self.below(path) if entry.is_folder else {path: entry}
        return found

    def put(self, content: bytes, path: str) -> None:
        """Store a small file. Check it by reading it back, since listing its folder can take long."""
        folder = posixpath.dirname(path)
        with translated(self._place):
            if self._is_local:
                require_room(target := self._local(path), len(content))
                write_atomically(target, content)
                return
            # Only the first file of a folder needs MLflow's checks, and the copies on disk that it works with.
            is_quick = self.is_served and folder in self._checked and len(content) <= _MOST_SENT_FROM_MEMORY
            if is_quick and _sdk.put_from_memory(self._repository, path, content):
                return
            with _scratch() as scratch:
                file = scratch / posixpath.basename(path)
                file.write_bytes(content)
                if self.can_replace or not self._equals(file, path):
                    self._upload(file, path)
                    if not self._equals(file, path):
                        raise not_shown(path)
        self._checked.add(folder)

    def _local(self, path: str) -> Path:
        """Return where a file goes in a store on this machine, and make its folder."""
        target = Path(self._repository.artifact_dir, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def _copy(self, file: Path, path: str, *, share: bool) -> None:
        """Unlike MLflow's own copy, trackhub's leaves a disk its reserve, and shares the bytes where it can."""
        target = self._local(path)
        # A kill leaves the draft behind, and its fixed name lets the next try remove it.
        draft = target.with_name(f".{names.short_hash(target.name)}.tmp")
        draft.unlink(missing_ok=True)
        try:
            copy(file, draft, share=share)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    def put_json(self, value: object, path: str) -> None:
        self.put(json.dumps(value, ensure_ascii=False, indent=2).encode(), path)

    def put_files(self, files: Mapping[str, Path], *, share: bool, replacing: bool = False) -> None:
        """Store those that are missing. With `replacing`, the paths may hold other bytes of the same size.

        `share` is as for `trackhub.plugin.copy`.
        """
        with translated(self._place):
            before = self._look_up(files)
            alike = {path for path, entry in before.items() if entry.could_be(files[path])}
            unsure = {path for path in alike if replacing or before[path].size is None}
            missing = {
                path: file
                for path, file in files.items()
                if path not in alike or (path in unsure and not self._equals(file, path))
            }
            for path, file in missing.items():
                if self._is_local:
                    self._copy(file, path, share=share)
                else:
                    self._upload(file, path)
            after = self._look_up(missing)
            for path, file in missing.items():
                is_listed = path in after and after[path].could_be(file)
                if not is_listed or (path in unsure and not self._equals(file, path)):
                    raise not_shown(path)

    def fetch(self, path: str, entry: Entry, target: Path) -> Path:
        with translated(self._place):
            self._download(path, target)
        if not entry.could_be(target):
            raise not_shown(path)
        return target

    def read(self, path: str, entry: Entry) -> bytes:
        with _scratch() as scratch:
            return self.fetch(path, entry, scratch / "file").read_bytes()

    def delete(self, path: str) -> bool:
        """Return False if the store works, but keeps the path. Stores say so in many ways, or not at all."""
        for pause in (0, *PAUSES):
            time.sleep(pause)
            with contextlib.suppress(Exception):
                if self._is_local and self._local(path).is_file():
                    self._local(path).unlink()  # MLflow 2.13 deletes only folders.
                else:
                    self._repository.delete_artifacts(path)
            if self.entry(path) is None:
                return True
        return False

    def _look_up(self, paths: Collection[str]) -> dict[str, Entry]:
        if self._is_local:  # Listing a folder for each file that is added to it would take quadratic time.
            with translated(self._place):
                files = {path: Path(self._repository.artifact_dir, path) for path in paths}
                return {
                    path: Entry(True, None) if file.is_dir() else Entry(False, file.stat().st_size)
                    for path, file in files.items()
                    if file.exists()
                }
        folders = sorted(set(map(posixpath.dirname, paths)))
        return {
            path: entry for folder in folders for path, entry in self.entries(folder).items() if path in paths
        }

    def _upload(self, file: Path, path: str) -> None:
        folder, name = posixpath.split(path)
        with contextlib.ExitStack() as stack, patience_for(file.stat().st_size):
            # MLflow takes the name from the local file.
            named = file if file.name == name else stack.enter_context(_scratch()) / name
            if named != file:
                named.symlink_to(file.absolute())
            if error := self._refusals.insist(lambda: self._repository.log_artifact(str(named), folder)):
                raise RecordRejected(
                    f"MLflow, or a gateway before it, does not take {path}. Once it does, run trackhub sync "
                    f"--to mlflow --again. ({error})"
                ) from error

    def _probe(self) -> None:
        folder = f"trackhub-probe-{names.short_hash(id(self))}"
        with _scratch() as scratch:
            file = scratch / "probe.txt"
            file.write_bytes(b"trackhub checks that uploads work. You can delete this file.\n")
            try:
                self._repository.log_artifact(str(file), folder)
                if not self._equals(file, f"{folder}/{file.name}"):
                    raise not_shown(folder)
            finally:
                with contextlib.suppress(Exception):
                    self._repository.delete_artifacts(folder)

    def _equals(self, file: Path, path: str) -> bool:
        if self._is_local:
            return self._local(path).is_file() and _have_same_bytes(file, self._local(path))
        with _scratch() as scratch, patience_for(file.stat().st_size):
            try:
                self._download(path, scratch / "stored")
            except Exception:
                # Each store has its own error for a missing file.
                if self.entry(path) is None:
                    return False
                raise
            return _have_same_bytes(file, scratch / "stored")

    def _download(self, path: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        _sdk.download(self._repository, path, target)


def _have_same_bytes(file: Path, other: Path) -> bool:
    filecmp.clear_cache()  # It goes by size and time, which two versions of a file can share.
    return filecmp.cmp(file, other, shallow=False)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trackhub-") as folder:
        yield Path(folder)
