"""The tracker's hooks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from trackhub import hookimpl
from trackhub.plugin import Destination, background, writable_folder
from trackhub_trackio import _destination

if TYPE_CHECKING:
    from pathlib import Path

    from trackhub.plugin import Artifact, Batch, Media, ReadBack, RunInfo, TrackerRun


class TrackioTracker:
    """Stores runs in trackio's folder on this machine. `dir` is `TRACKIO_DIR` by default, or else trackio's own."""

    requires = ("trackio",)
    preloads = ()
    min_versions: ClassVar = {"trackio": "0.43"}
    # Other packages install trackio, and its default folder lies outside of the user's project.
    discovered_by = "TRACKIO_DIR"

    def __init__(self, *, dir: str | os.PathLike[str] | None = None) -> None:
        self._folder = _destination.folder(dir)

    @hookimpl
    def on_configure(self, run: RunInfo) -> Destination:
        writable_folder(self._folder, fix='Choose another place with trackers={"trackio": {"dir": ...}}.')
        database = _destination.database(self._folder, run.project)
        return Destination(location=str(database), options={"dir": str(self._folder)})

    @hookimpl
    def on_open(self, run: RunInfo) -> str:
        from trackhub_trackio._store.artifacts import Artifacts
        from trackhub_trackio._store.run import Store

        database = _destination.database(self._folder, run.project)
        self._store, self._artifacts = Store(database, run), Artifacts(database, run.id)
        return _destination.show_command(database)

    @hookimpl
    def on_read_bookmark(self) -> str | None:
        return self._store.bookmark()

    @hookimpl
    def on_batch(self, batch: Batch) -> None:
        self._store.add_batch(batch)

    @hookimpl
    def on_media(self, media: Media) -> None:
        self._store.add_media(media)

    @hookimpl
    @background
    def on_artifact(self, artifact: Artifact) -> None:
        self._artifacts.add(artifact, self._store.transaction)

    @hookimpl
    def on_rewind(self, run: TrackerRun, checkpoints: Sequence[tuple[str, str]]) -> None:
        if checkpoints:
            # Deferred, since one of them may still be on its way.
            run.defer(
                "the removal of rewound checkpoints", {"checkpoints": checkpoints, "before": run.started}
            )

    @hookimpl
    def on_deferred(self, work: Mapping[str, Any]) -> None:
        self._artifacts.remove(work["checkpoints"], work["before"], self._store.transaction)

    @hookimpl
    def on_error(self, traceback: str, step: int, time: float) -> None:
        self._store.add_error(traceback, step, time)

    @hookimpl
    @background
    def on_console(self, text: str, since: float) -> None:
        self._store.set_console(text, since)

    @hookimpl
    def on_provenance(self, packages: Sequence[str], diff: str | None) -> None:
        self._store.set_provenance(packages, diff)

    @hookimpl
    def on_alert(self, text: str, step: int, time: float) -> None:
        self._store.add_alert(text, step, time)

    @hookimpl
    def on_edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        self._store.edit(name, tags, note)

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        from trackhub_trackio._store.run import read_back

        return read_back(_destination.database(self._folder, run.project), run.id)

    @hookimpl
    def on_fetch(self, run: RunInfo, name: str, slot: str | None, path: Path) -> bool:
        from trackhub_trackio._store.run import fetch

        return fetch(_destination.database(self._folder, run.project), run.id, name, slot, path)
