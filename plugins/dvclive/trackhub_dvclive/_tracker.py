"""The hooks. Modules that need ruamel.yaml or DVC are imported inside them, so that the trainer loads neither."""

from __future__ import annotations

import os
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
from trackhub_dvclive._destination import LiveAction, Options, destination

if TYPE_CHECKING:
    from dvclive.live import Live

    from trackhub_dvclive._store.open_run import OpenRun


class DVCLiveTracker:
    """Writes a run in DVCLive's layout, for `dvc metrics`, `dvc params`, `dvc plots` and `dvc exp`.

    `dir` is the folder; a run that would overwrite a live or unsaved one gets `<dir>-<name>`. `dvcyaml` is
    the file that lists it, or False for none. `save_dvc_exp`, `exp_name` and `exp_message` concern the
    experiment that is saved at the end, in a DVC repository, by default only if the tracker was named.
    `cache_images` puts pictures in DVC's cache, and not in git.
    """

    requires = ("dvclive",)
    preloads = ()
    min_versions: ClassVar = {"dvclive": "3.4", "dvc": "3.50"}

    def __init__(
        self,
        *,
        dir: str | os.PathLike[str] = "dvclive",
        dvcyaml: str | os.PathLike[str] | bool = True,
        save_dvc_exp: bool | None = None,
        exp_name: str | None = None,
        exp_message: str | None = None,
        cache_images: bool = False,
        _home: str | None = None,
        _live: Sequence[LiveAction] = (),
    ) -> None:
        self._options = Options(
            dir=dir,
            dvcyaml=dvcyaml,
            save_dvc_exp=save_dvc_exp,
            exp_name=exp_name,
            exp_message=exp_message,
            cache_images=cache_images,
            home=_home,
            live=_live,
        )
        self._opened: OpenRun | None = None

    @property
    def native(self) -> Live | None:
        """The `dvclive.Live` for the run's folder."""
        return self._opened.folder.native() if self._opened else None

    @property
    def _run(self) -> OpenRun:
        assert self._opened is not None
        return self._opened

    @hookimpl
    def on_configure(self, run: RunInfo, named: bool) -> Destination:
        return destination(run, self._options, named=named)

    @hookimpl
    def on_open(self, run: TrackerRun) -> str:
        from trackhub_dvclive._store.open_run import OpenRun

        self._opened = OpenRun(run, self._options)
        return self._opened.command

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        self._run.folder.add_params(params)

    @hookimpl
    def on_scalars(self, rows: Sequence[Row]) -> None:
        self._run.folder.add_rows(rows)

    @hookimpl
    def on_media(self, media: Media) -> None:
        self._run.folder.add_media(media)

    @hookimpl
    def on_table(self, path: Path) -> None:
        self._run.folder.add_table(path)

    @hookimpl
    def on_axes(self, axes: Mapping[str, str]) -> None:
        self._run.folder.add_axes(axes)

    @hookimpl
    @background
    def on_artifact(self, artifact: Artifact) -> None:
        self._run.folder.add_artifact(artifact)

    @hookimpl
    def on_input(self, input: Input) -> None:
        self._run.folder.add_input(input)

    @hookimpl
    def on_summary(self, summary: Mapping[str, float | str]) -> None:
        self._run.folder.add_summary(summary)

    @hookimpl
    def on_rewind(self, step: int, time: float, checkpoints: Sequence[tuple[str, str]]) -> None:
        self._run.folder.rewind(step, time, checkpoints)

    @hookimpl
    def on_deferred(self, work: Mapping[str, Any]) -> None:
        self._run.folder.remove_checkpoints(**work)

    @hookimpl
    def on_console(self, text: str, since: float) -> None:
        self._run.folder.add_console(text, since)

    @hookimpl
    def on_error(self, traceback: str) -> None:
        self._run.folder.add_error(traceback)

    @hookimpl
    def on_provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        self._run.folder.add_provenance(packages, dirty, diff)

    @hookimpl
    def on_edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        self._run.edit(name, tags, note)

    @hookimpl
    def on_flush(self) -> bool:
        return self._run.flush()

    @hookimpl
    def on_early_status(self, status: Status) -> None:
        self._run.folder.end(status)

    @hookimpl
    def on_run_end(self, status: Status, uploading: bool) -> None:
        self._run.end(status, uploading=uploading)

    @hookimpl
    def on_close(self) -> None:
        if self._opened:
            self._opened.close()

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        from trackhub_dvclive._store.read_back import read_back

        folder = self._options.workspace().find(run.id)
        return read_back(folder) if folder else None

    @hookimpl
    def on_fetch(self, run: RunInfo, name: str, slot: str | None, path: Path) -> bool:
        from trackhub_dvclive._store.fetch import fetch

        return fetch(self._options.workspace(), run.id, name, slot, path)

    @hookimpl
    def on_promote(self, run: RunInfo, artifact: Artifact, model: str, alias: str | None) -> str | None:
        from trackhub_dvclive._store.promotion import promote

        root = self._options.workspace().root
        return promote(root, run.id, artifact, model, alias) if root else None
