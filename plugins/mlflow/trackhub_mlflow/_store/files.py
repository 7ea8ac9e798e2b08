"""A run's artifact store. A file counts as stored when the store shows it, whatever the upload was answered with."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import inspect
import json
import posixpath
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from trackhub.plugin import RecordRejected, copy, write_atomically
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
        self._is_folder = uris.scheme(artifact_uri) in ("", "file")
        self._checked: set[str] = set()
        self._tracking_uri = tracking_uri
        self._place = f"the artifact store {uris.without_credentials(artifact_uri)}"
        self._refusals = Refusals(self._probe)

    @functools.cached_property
    def _repository(self) -> Any:
        """The client has no call that deletes, and it lists files by a route that older servers lack."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
        from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
        from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

        uri = add_databricks_profile_info_to_artifact_uri(self._uri, self._tracking_uri)
        if "tracking_uri" in inspect.signature(get_artifact_repository).parameters:
            return get_artifact_repository(uri, tracking_uri=self._tracking_uri)
        # An older client would ask the process's default server.
        if uris.scheme(uri) == "mlflow-artifacts":
            uri = MlflowArtifactsRepository.resolve_uri(uri, self._tracking_uri)
        return get_artifact_repository(uri)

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
        return self.entries(posixpath.dirname(path)).get(path)

    def below(self, folder: str) -> dict[str, Entry]:
        """Return the files at any depth."""
        found: dict[str, Entry] = {}
        for path, entry in self.entries(folder).items():
            found |= self.below(path) if entry.is_folder else {path: entry}
        return found

    def put(self, content: bytes, path: str) -> None:
        """Store a small file. It is read back and not looked up, since its folder can have very many."""
        # Only the first file of a folder needs MLflow's checks, and the copies on disk that it works with.
        if posixpath.dirname(path) in self._checked and (
            self._write_in_folder(content, path) or self._send_to_server(content, path)
        ):
            return
        with _scratch() as scratch, translated(self._place):
            file = scratch / posixpath.basename(path)
            file.write_bytes(content)
            if self.can_replace or not self._equals(file, path):
                self._upload(file, path)
                if not self._equals(file, path):
                    raise not_shown(path)
        self._checked.add(posixpath.dirname(path))

    def _write_in_folder(self, content: bytes, path: str) -> bool:
        if self._is_folder:
            with contextlib.suppress(AttributeError, OSError):
                write_atomically(Path(self._repository.artifact_dir, path), content)
                return True
        return False

    def _send_to_server(self, content: bytes, path: str) -> bool:
        """Make the client's own two requests from memory. Any doubt is left to the client, which can explain it."""
        if not self.is_served or len(content) > _MOST_SENT_FROM_MEMORY:
            return False
        with translated(self._place), contextlib.suppress(AttributeError, ImportError):
            from mlflow.utils.mime_type_utils import _guess_mime_type
            from mlflow.utils.rest_utils import http_request

            ask = functools.partial(http_request, self._repository._host_creds, quote(f"/{path}"))  # noqa: SLF001
            if ask("PUT", data=content, extra_headers={"Content-Type": _guess_mime_type(path)}).ok:
                return bool((stored := ask("GET")).ok and stored.content == content)
        return False

    def put_json(self, value: object, path: str) -> None:
        self.put(json.dumps(value, ensure_ascii=False, indent=2).encode(), path)

    def put_files(self, files: Mapping[str, Path], *, replacing: bool = False) -> None:
        """Store those that are missing. With `replacing`, the paths may hold other bytes of the same size."""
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
                self._repository.delete_artifacts(path)
            if self.entry(path) is None:
                return True
        return False

    def _look_up(self, files: Mapping[str, Path]) -> dict[str, Entry]:
        folders = sorted(set(map(posixpath.dirname, files)))
        return {
            path: entry for folder in folders for path, entry in self.entries(folder).items() if path in files
        }

    def _upload(self, file: Path, path: str) -> None:
        folder, name = posixpath.split(path)
        with contextlib.ExitStack() as stack, patience_for(file.stat().st_size):
            # MLflow takes the name from the local file.
            named = file if file.name == name else stack.enter_context(_scratch()) / name
            if named != file:
                copy(file, named)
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
        with _scratch() as scratch, patience_for(file.stat().st_size):
            try:
                self._download(path, scratch / "stored")
            except Exception:
                # Each store has its own error for a missing file.
                if self.entry(path) is None:
                    return False
                raise
            return filecmp.cmp(file, scratch / "stored", shallow=False)

    def _download(self, path: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Every store implements this method. The public one adds a listing, threads and a progress bar.
        self._repository._download_file(path, str(target))  # noqa: SLF001


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trackhub-") as folder:
        yield Path(folder)
