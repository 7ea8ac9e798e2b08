"""The tracker's hooks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from trackhub import hookimpl
from trackhub.plugin import Destination, writable_folder
from trackhub_trackio import _destination

if TYPE_CHECKING:
    from trackhub.plugin import Batch, Media, ReadBack, RunInfo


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
        from trackhub_trackio._store import Store

        database = _destination.database(self._folder, run.project)
        self._store = Store(database, run)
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
    def on_alert(self, text: str, step: int, time: float) -> None:
        self._store.add_alert(text, step, time)

    @hookimpl
    def on_edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        self._store.edit(name, tags, note)

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        from trackhub_trackio._store import read_back

        return read_back(_destination.database(self._folder, run.project), run.id)
