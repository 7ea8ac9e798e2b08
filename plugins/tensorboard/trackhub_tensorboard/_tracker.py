"""The hooks. They only translate, and import TensorBoard no sooner than `on_open`."""

from __future__ import annotations

import os
import shlex
import time as clock
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trackhub import hookimpl
from trackhub.plugin import (
    Artifact,
    Destination,
    Media,
    ReadBack,
    Row,
    RunInfo,
    SetupError,
    Status,
    background,
    writable_folder,
)
from trackhub_tensorboard._store.artifacts import fetch_artifact, store_artifact
from trackhub_tensorboard._store.folders import run_folder

if TYPE_CHECKING:
    from trackhub_tensorboard._store.writer import Writer

# A value in memory, with its name and its share of a row.
_BYTES_PER_QUEUED_VALUE = 200
_FIX = 'Choose another with trackers={"tensorboard": {"dir": ...}}.'


class TensorBoardTracker:
    """Writes each run to `<dir>/<project>/<name>@<id>`."""

    requires = ("tensorboard", "google_crc32c", "PIL")
    preloads = ("trackhub_tensorboard._store.writer",)
    min_versions: ClassVar = {"tensorboard": "2.8", "google-crc32c": "1.1.5", "pillow": "10.1"}

    def __init__(self, *, dir: str | os.PathLike[str] = "runs") -> None:
        self._dir = dir
        self._opened: Writer | None = None
        self._native: Any = None

    @property
    def native(self) -> Any:
        """TensorBoard's own `EventFileWriter`, for a sub-folder of the run named `native`."""
        if self._native is None and self._opened is not None:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            # TensorBoard follows only one event file per folder, so a second writer needs its own folder.
            self._native = EventFileWriter(str(self._opened.folder / "native"))
        return self._native

    @property
    def _writer(self) -> Writer:
        assert self._opened is not None
        return self._opened

    @hookimpl
    def on_configure(self) -> Destination:
        if not isinstance(self._dir, (str, os.PathLike)) or "://" in str(self._dir):
            raise SetupError(f"TensorBoard's dir must be the path of a folder on a mounted disk. {_FIX}")
        root = str(writable_folder(self._dir, fix=_FIX))
        return Destination(location=root, options={"dir": root})

    @hookimpl
    def on_open(self, run: RunInfo) -> str:
        from trackhub_tensorboard._store.writer import Writer

        self._root = Path(self._dir).absolute()
        self._opened = Writer(self._root, run)
        self._opened.commit()
        # A run's label is its path from this folder, and the page cuts labels after some 15 characters.
        return f"tensorboard --logdir {shlex.quote(str(self._opened.folder.parent))}"

    @hookimpl
    def on_params(self, run: RunInfo, params: Mapping[str, Any]) -> None:
        number = _count_call(run, "params")
        self._writer.add(lambda batch: batch.overview.params(params, number))

    @hookimpl
    def on_train_start(self) -> None:
        self._writer.add(lambda batch: batch.overview.begin())

    @hookimpl
    def on_scalars(self, rows: Sequence[Row]) -> None:
        size = sum(len(row.values) for row in rows) * _BYTES_PER_QUEUED_VALUE
        self._writer.add(lambda batch: batch.scalars(rows), size=size)

    @hookimpl
    def on_media(self, media: Media) -> None:
        from trackhub_tensorboard._store.media import render

        parts = render(media, self._writer.folder)
        size = sum(value.ByteSize() for _, value in parts)
        self._writer.add(lambda batch: batch.media(media, parts), size=size)

    @hookimpl
    @background
    def on_artifact(self, run: RunInfo, artifact: Artifact) -> None:
        # Apart from the writer, since a copy can outlast `on_close`.
        store_artifact(run, run_folder(self._root, run), artifact)

    @hookimpl
    def on_summary(self, run: RunInfo, summary: Mapping[str, float | str], time: float) -> None:
        number = _count_call(run, "summary")
        self._writer.add(lambda batch: batch.overview.summary(summary, number, time))

    @hookimpl
    def on_rewind(self, step: int, time: float) -> None:
        self._writer.add(lambda batch: batch.rewind(step, time))

    @hookimpl
    def on_error(self, traceback: str, time: float) -> None:
        self._writer.add(lambda batch: batch.overview.error(traceback, time))

    @hookimpl
    def on_console(self, text: str, since: float, time: float) -> None:
        self._writer.add(lambda batch: batch.overview.console(text, since, time), size=len(text))

    @hookimpl
    def on_provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        self._writer.add(lambda batch: batch.overview.provenance(packages, dirty, diff))

    @hookimpl
    def on_edit(self, run: RunInfo, name: str, tags: Sequence[str], note: str | None) -> None:
        number, now = _count_call(run, "edit"), clock.time()
        self._writer.add(lambda batch: batch.overview.edit(name, tags, note, number, now))

    @hookimpl
    def on_run_end(self, status: Status, time: float, uploading: bool = False) -> None:
        self._writer.add(lambda batch: batch.overview.end(status, time))
        self._writer.commit(final=True)
        if not uploading and self._native is None:
            self._writer.relabel()

    @hookimpl
    def on_flush(self) -> None:
        self._writer.flush()
        if self._native is not None:
            self._native.flush()

    @hookimpl
    def on_close(self) -> None:
        writer, native, self._opened, self._native = self._opened, self._native, None, None
        if native is not None:
            native.close()
        if writer is not None:
            writer.close()

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        from trackhub_tensorboard._store.read_back import read_back

        return read_back(run_folder(Path(self._dir).absolute(), run))

    @hookimpl
    def on_fetch(self, run: RunInfo, name: str, slot: str | None, path: Path) -> bool:
        return fetch_artifact(run_folder(Path(self._dir).absolute(), run), name, slot, path)


def _count_call(run: RunInfo, kind: str) -> int:
    """Params, summaries and edits carry no record id, so a call that comes again is recognised by its number."""
    attempt, calls = run.state.get(kind, (None, 0))
    number: int = calls + 1 if attempt == run.started else 1
    run.state[kind] = [run.started, number]
    return number
