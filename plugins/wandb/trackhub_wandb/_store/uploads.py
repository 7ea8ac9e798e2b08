"""Sends an online run's artifacts and files apart from the run, so that they hold up nothing and can follow its end."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from trackhub.plugin import AccessDenied, Artifact, Input, Media, TrackerRun
from trackhub_wandb._destination import Target
from trackhub_wandb._sdk import artifacts, runs
from trackhub_wandb._store import limits
from trackhub_wandb._store.artifacts import native_artifact, native_input
from trackhub_wandb._store.media import pack
from trackhub_wandb._store.online import OnlineStore
from trackhub_wandb._store.server import QueryRefused
from trackhub_wandb._store.session import Session
from trackhub_wandb._store.versions import Version, describe, series_of, to_store

_T = TypeVar("_T")

# The SDK's own two requests for a file that is uploaded from outside its run.
_CREATE_FILES = """mutation CreateRunFiles($entity: String!, $project: String!, $run: String!, $files: [String!]!) {
  createRunFiles(input: {entityName: $entity, projectName: $project, runName: $run, files: $files}) {
    uploadHeaders files { name uploadUrl }
  }
}"""
_MARK_FILES = """mutation MarkRunFilesUploaded($entity: String!, $project: String!, $run: String!, $files: [String!]!) {
  markRunFilesUploaded(input: {entityName: $entity, projectName: $project, runName: $run, files: $files}) { success }
}"""
_FILES_PER_REQUEST = 100
_MARK_EVERY_SECONDS = 15


class Uploads:
    """Its methods can be called from several threads at once."""

    def __init__(self, run: TrackerRun, target: Target, entity: str | None, session: Session) -> None:
        self.goes_apart = artifacts.can_upload_apart()
        """Otherwise artifacts go through the session's run, whose exit code waits for them."""
        self._run = run
        self._target = replace(target, entity=entity)
        self._id = str(target.id)
        self._session = session
        self._store = OnlineStore(self._target, patient=False)
        self._names = {"entity": entity, "project": target.project, "run": self._id}
        self._series: dict[str, list[Version]] | None = None
        self._types: dict[str, str | None] = {}
        self._may_ask_at = 0.0
        self._lock = threading.Lock()
        self._expected: dict[str, None] = {}  # the files whose rows are logged, and which have no address yet
        self._addresses: dict[str, tuple[str, dict[str, str]]] = {}
        self._unmarked: list[str] = []
        self._mark_at = 0.0
        self._server_wants_marks: bool | None = None

    def artifact(self, artifact: Artifact) -> None:
        own = describe(self._run, artifact)
        series = self._versions().setdefault(series_of(own), [])
        if (version := to_store(artifact, own, series)) is None:
            return
        built = native_artifact(self._run, self._id, artifact, version, artifact.path, self._type_of)
        id = self._send_artifact(built, version.aliases)
        self._types[built.name] = built.type
        series.append(version._replace(id=id))
        # W&B makes no second version of the same bytes, and a version's metadata can describe only one record.
        # So `verify` needs a note of the others, and of each one for which the server does not say.
        shown = self._ask_if_possible(lambda: self._store.committed(id))
        sharing = [
            each.own for slot in self._slots(own) for each in slot if each.id == id and each.own is not own
        ]
        if sharing or not shown or shown.own.get("key") != own["key"]:
            notes = {f"{id} {each['slot']}": [id, dict(each)] for each in [*sharing, own]}
            self._run.state["merged"] = self._run.state.get("merged", {}) | notes

    def input(self, input: Input) -> None:
        """Put the input into the run's lineage. W&B keeps one version of the same reference, and one use of it."""
        self._send_artifact(native_input(input), [], is_input=True)

    def _slots(self, own: Mapping[str, Any]) -> list[list[Version]]:
        """The series that share one name in W&B."""
        if own["slot"] is None:
            return [self._versions()[series_of(own)]]
        return [each for each in self._versions().values() if each and each[0].own["name"] == own["name"]]

    def _versions(self) -> dict[str, list[Version]]:
        """The server is asked once. Without an answer a version may be sent again, and W&B merges it with its twin."""
        if self._series is None:
            self._series = {}
            for version in self._ask_if_possible(lambda: self._store.versions(self._run)) or ():
                self._series.setdefault(series_of(version.own), []).append(version)
        return self._series

    def _type_of(self, name: str) -> str | None:
        if name not in self._types:
            self._types[name] = self._ask_if_possible(lambda: self._store.type_of(name))
        return self._types[name]

    def _ask_if_possible(self, ask: Callable[[], _T]) -> _T | None:
        if time.monotonic() >= self._may_ask_at:
            with contextlib.suppress(ConnectionError, AccessDenied):
                return ask()
            self._may_ask_at = time.monotonic() + limits.ASK_EVERY
        return None

    def _send_artifact(self, built: Any, aliases: Iterable[str], *, is_input: bool = False) -> str:
        if not self.goes_apart:
            with self._session.lock:
                native = self._session.open()
                logged = (native.use_artifact if is_input else native.log_artifact)(
                    built, aliases=list(aliases)
                )
            return str(logged.wait().id)
        id, error = artifacts.upload_apart(self._target, built, aliases, is_input=is_input)
        if runs.is_denial(error):
            raise AccessDenied(
                f"W&B refuses the artifact, so check that your key may write artifacts: {error}"
            )
        if error:
            self._types.pop(built.name, None)
            raise ConnectionError(f"W&B does not take the artifact: {error}")
        return id

    def expect(self, path: str) -> None:
        """Say that this file will come, so that one request can get the addresses of many."""
        with self._lock:
            self._expected[path] = None

    def media(self, media: Media) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            packed = pack(self._run, self._id, media, Path(scratch))
            if packed and packed.table is not None:
                self._send_artifact(packed.table, [])
        if packed and packed.data is not None:
            self.file(packed.cell["path"], packed.data)

    def file(self, path: str, data: bytes) -> None:
        """Store the data among the run's files, in place of any file of that name."""
        server = self._store.server
        if path not in self._addresses:
            with self._lock:
                paths = [
                    *{path: None} | dict.fromkeys(itertools.islice(self._expected, _FILES_PER_REQUEST - 1))
                ]
                for each in paths:
                    self._expected.pop(each, None)
            created = server.ask(_CREATE_FILES, self._names | {"files": paths})["createRunFiles"]
            headers = dict(header.split(":", 1) for header in created["uploadHeaders"])
            self._addresses |= {each["name"]: (each["uploadUrl"], headers) for each in created["files"]}
        # An address expires, so it is tried once.
        url, headers = self._addresses.pop(path)
        server.put(url, data, {name: value.strip() for name, value in headers.items()})
        with self._lock:
            self._unmarked.append(path)

    def defer_marks(self, *, now: bool) -> None:
        """Have the files that were sent marked, many at a time."""
        with self._lock:
            if self._unmarked and (now or time.monotonic() > self._mark_at):
                self._run.defer("the list of uploaded files", {"uploaded": self._unmarked})
                self._unmarked, self._mark_at = [], time.monotonic() + _MARK_EVERY_SECONDS

    def mark(self, paths: Sequence[str]) -> None:
        """Newer servers list a file only once it is marked as uploaded."""
        if (
            self._server_wants_marks is None
            and (answer := self._ask_if_possible(self._store.features)) is not None
        ):
            self._server_wants_marks = "MARK_RUN_FILES_UPLOADED" in answer
        if self._server_wants_marks is not False:
            with contextlib.suppress(QueryRefused):
                self._store.server.ask(_MARK_FILES, self._names | {"files": paths})
