"""The hooks. TensorBoard is not imported before `on_open`."""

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
    Input,
    Media,
    ReadBack,
    Row,
    RunInfo,
    Status,
    TrackerRun,
    background,
)
from trackhub_tensorboard._destination import destination
from trackhub_tensorboard._store.folders import run_folder

if TYPE_CHECKING:
    from trackhub_tensorboard._store.writer import RunWriter


class TensorBoardTracker:
    """Writes each run to `<dir>/<project>/<name>@<id>`."""

    requires = ("tensorboard", "google_crc32c", "PIL")
    preloads = ("trackhub_tensorboard._store.writer",)
    min_versions: ClassVar = {"tensorboard": "2.8", "google-crc32c": "1.1.5"}

    def __init__(self, *, dir: str | os.PathLike[str] = "runs") -> None:
        self._dir = dir
        self._opened: RunWriter | None = None

    @property
    def native(self) -> Any:
        """TensorBoard's own `EventFileWriter`, for a sub-folder of the run named `native`."""
        return self._opened.native() if self._opened else None

    @property
    def _writer(self) -> RunWriter:
        assert self._opened is not None
        return self._opened

    @hookimpl
    def on_configure(self) -> Destination:
        return destination(self._dir)

    @hookimpl
    def on_open(self, run: TrackerRun) -> str:
        from trackhub_tensorboard._store.writer import RunWriter

        self._root = Path(self._dir).absolute()
        self._opened = RunWriter(self._root, run)
        self._opened.commit()
        # A run's label is its path from this folder, and the page cuts labels after some 15 characters.
        return f"tensorboard --logdir {shlex.quote(str(self._opened.folder.parent))}"

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        number = self._writer.count_call("params")
        self._writer.add(lambda batch: batch.overview.params(params, number))

    @hookimpl
    def on_train_start(self) -> None:
        self._writer.add(lambda batch: batch.overview.begin())

    @hookimpl
    def on_scalars(self, rows: Sequence[Row]) -> None:
        self._writer.add_rows(rows)

    @hookimpl
    def on_media(self, media: Media) -> None:
        self._writer.add_media(media)

    @hookimpl
    @background
    def on_artifact(self, run: RunInfo, artifact: Artifact) -> None:
        from trackhub_tensorboard._store.artifacts import store_artifact

        # This bypasses the writer, since copying a file can outlast `on_close`.
        store_artifact(run, run_folder(self._root, run), artifact)

    @hookimpl
    @background
    def on_table(self, run: RunInfo, path: Path) -> None:
        from trackhub_tensorboard._store.tables import store_table

        store_table(run_folder(self._root, run), path)

    @hookimpl
    def on_summary(self, summary: Mapping[str, float | str], time: float) -> None:
        number = self._writer.count_call("summary")
        self._writer.add(lambda batch: batch.overview.summary(summary, number, time))

    @hookimpl
    def on_rewind(
        self, run: TrackerRun, step: int, time: float, checkpoints: Sequence[tuple[str, str]]
    ) -> None:
        self._writer.add(lambda batch: batch.rewind(step, time))
        if checkpoints:
            # Deferred, since one of these checkpoints may still be being copied.
            run.defer(
                "the removal of rewound checkpoints", {"checkpoints": checkpoints, "before": run.started}
            )

    @hookimpl
    def on_deferred(self, run: RunInfo, work: Mapping[str, Any]) -> None:
        from trackhub_tensorboard._store.artifacts import remove_checkpoints

        remove_checkpoints(run_folder(self._root, run), **work)

    @hookimpl
    def on_input(self, input: Input) -> None:
        self._writer.add(lambda batch: batch.overview.input(input))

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
    def on_edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        number, now = self._writer.count_call("edit"), clock.time()
        self._writer.add(lambda batch: batch.overview.edit(name, tags, note, number, now))

    @hookimpl
    def on_early_status(self, status: Status, time: float) -> None:
        self._writer.add(lambda batch: batch.overview.end(status, time))
        self._writer.commit()

    @hookimpl
    def on_run_end(self, status: Status, time: float, uploading: bool) -> None:
        self._writer.add(lambda batch: batch.overview.end(status, time))
        self._writer.commit(final=True)
        if not uploading:
            self._writer.relabel()

    @hookimpl
    def on_flush(self) -> None:
        self._writer.flush()

    @hookimpl
    def on_close(self) -> None:
        writer, self._opened = self._opened, None
        if writer is not None:
            writer.close()

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        from trackhub_tensorboard._store.read_back import read_back

        return read_back(run_folder(Path(self._dir).absolute(), run))

    @hookimpl
    def on_fetch(self, run: RunInfo, name: str, slot: str | None, path: Path) -> bool:
        from trackhub_tensorboard._store.artifacts import fetch_artifact

        return fetch_artifact(run_folder(Path(self._dir).absolute(), run), name, slot, path)
