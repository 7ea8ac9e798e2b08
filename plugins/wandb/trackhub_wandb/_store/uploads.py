"""Sends an online run's artifacts and the files of its rich values. Each call may have a thread of its own."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trackhub.plugin import Artifact, Media, RunInfo
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import media_file_name
from trackhub_wandb._store import limits, sdk_files, sdk_transfers
from trackhub_wandb._store.artifacts import native_artifact
from trackhub_wandb._store.media import native_value
from trackhub_wandb._store.online import OnlineStore
from trackhub_wandb._store.versions import describe, to_store

_SLOWEST_BYTES_PER_SECOND = 100_000
_SECONDS_TO_SHOW = 5.0


class Uploads:
    def __init__(self, run: RunInfo, target: Target, entity: str | None) -> None:
        self._run = run
        self._target = replace(target, entity=entity)
        self._id = str(target.id)
        self._unseen: dict[str, float] = {}  # when each file was sent that the server does not show yet

    def artifact(self, artifact: Artifact) -> None:
        store, own = self._store(), describe(self._run, artifact)
        held = store.versions(self._run)
        if (version := to_store(artifact, own, held)) is None:
            return
        built = native_artifact(self._run, self._id, artifact, version, artifact.path, store.type_of)
        sent = sdk_transfers.upload_artifact(
            store.server, self._target, built, version.aliases, _timeout(built.size)
        )
        # A trainer waits only briefly. What is sent again is merged with what is there.
        patience = limits.LAG if limits.in_worker() else _SECONDS_TO_SHOW
        if not (shown := _soon(lambda: store.committed(sent), patience)):
            raise TimeoutError("It was sent, but W&B does not show it yet.")
        store.note_if_merged(self._run, version.own, shown, held)

    def media(self, media: Media) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if (value := native_value(self._run, media, folder)) is None:
                return
            name = media_file_name(media.name)
            cell, table = sdk_files.pack(self._id, value, name, media.step, folder, folder)
            if not (path := cell.get("path")):
                return
            store = self._store()
            if store.missing({path}):
                if path in self._unseen and time.monotonic() - self._unseen[path] < limits.LAG:
                    raise TimeoutError("It was sent, but W&B does not show it yet.")
                # The artifact goes first, so that to see the file is to know of both.
                if table is not None:
                    sdk_transfers.upload_artifact(store.server, self._target, table, [], _timeout(table.size))
                sdk_transfers.upload_file(store.server, self._target, folder, path, _timeout(cell["size"]))
                # On a server that lags, to wait for each file would hold up the next. It is asked again later.
                patience = 0 if self._unseen else _SECONDS_TO_SHOW
                self._unseen[path] = time.monotonic()
                if not _soon(lambda: not store.missing({path}), patience):
                    raise TimeoutError("It was sent, but W&B does not show it yet.")
            self._unseen.pop(path, None)

    def text(self, name: str, text: str) -> None:
        """Store it among the run's files, in place of any file of that name."""
        with tempfile.TemporaryDirectory() as scratch:
            size = Path(scratch, name).write_bytes(text.encode(errors="replace"))
            sdk_transfers.upload_file(self._store().server, self._target, Path(scratch), name, _timeout(size))

    def _store(self) -> OnlineStore:
        """A new one for each upload, which so gets the current credentials."""
        return OnlineStore(self._target)


def _timeout(size: int) -> float | None:
    """A worker has deadlines of its own, which grow for an upload that needs longer."""
    return None if limits.in_worker() else 3 * limits.PATIENCE + size / _SLOWEST_BYTES_PER_SECOND


def _soon(ask: Callable[[], Any], seconds: float) -> Any:
    deadline, pause = time.monotonic() + seconds, 0.25
    while not (answer := ask()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 2)
    return answer
