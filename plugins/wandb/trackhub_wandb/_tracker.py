"""The hooks. Modules that need the SDK are imported inside them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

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
from trackhub_wandb._destination import Target, destination, upload_command

if TYPE_CHECKING:
    from trackhub_wandb._store.session import Session
    from trackhub_wandb._store.uploads import Uploads
    from trackhub_wandb._store.writer import Writer


class WandbTracker:
    """Stores a run in Weights & Biases. Each option overrides the `WANDB_` variable of the same name."""

    requires = ("wandb",)
    min_versions: ClassVar = {"wandb": "0.19.0"}

    def __init__(
        self,
        *,
        mode: Literal["online", "offline", "disabled"] | None = None,
        dir: str | os.PathLike[str] | None = None,
        base_url: str | None = None,
        entity: str | None = None,
        project: str | None = None,
        job_type: str | None = None,
        notes: str | None = None,
        _target: Mapping[str, Any] | None = None,
        _join: bool = False,
    ) -> None:
        self._options = {
            "mode": mode,
            "dir": dir,
            "base_url": base_url,
            "entity": entity,
            "project": project,
            "job_type": job_type,
            "notes": notes,
        }
        self._target = _target or {}
        self._join = _join
        # The session and the writer stay None when W&B is disabled, the writer also for an edit of an online run.
        self._session: Session | None = None
        self._writer: Writer | None = None
        self._uploads: Uploads | None = None  # for an online run, whose files go apart from it

    @property
    def native(self) -> Any:
        """The SDK's `wandb.Run`, once the tracker is open."""
        return self._session.native if self._session else None

    @hookimpl
    def on_configure(self, run: RunInfo, named: bool) -> Destination:
        return destination(run, self._options, named=named)

    @hookimpl
    def on_open(self, run: TrackerRun) -> str | None:
        target = Target(**self._target).of(run)
        if target.mode == "disabled":
            return None
        import wandb

        from trackhub_wandb._store.session import Session
        from trackhub_wandb._store.uploads import Uploads
        from trackhub_wandb._store.writer import Writer

        # The user may have finished their run by the time that a failed tracker is opened again.
        joins = self._join and target.joined and wandb.run is not None and wandb.run.id == target.id
        session = self._session = Session(run, target, wandb.run if joins else None)
        # To open an online run would mark it as running, and move its end.
        if session.online and run.edit_only:
            from trackhub_wandb._store.editing import find

            self._uploads = Uploads(run, target, find(run, target)[0].entity, session)
            return None
        self._writer = Writer(session)
        with session.lock:
            native = session.open()
            if not (joins or session.is_late or run.edit_only):
                self._writer.describe_trainer()
        if not session.online:
            return upload_command(target.folder, str(target.id))
        self._uploads = Uploads(run, target, native.entity, session)
        return str(native.url)

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        if self._writer:
            self._writer.params(params)

    @hookimpl
    def on_scalars(self, rows: Sequence[Row]) -> None:
        if self._writer:
            self._writer.rows(rows)

    @hookimpl
    def on_media(self, media: Media) -> None:
        if self._writer and (path := self._writer.media(media)) and self._uploads:
            self._uploads.expect(path)

    @hookimpl(specname="on_media")
    @background
    def _upload_media(self, media: Media) -> None:
        if self._uploads:
            self._uploads.media(media)

    @hookimpl
    @background
    def on_table(self, run: TrackerRun, path: Path) -> None:
        if self._uploads:
            self._uploads.file(f"tables/{path.name}", path.read_bytes())
        elif self._writer:
            self._writer.table(path)
        run.state["tables"] = sorted({*run.state.get("tables", ()), path.name})

    @hookimpl
    def on_axes(self, axes: Mapping[str, str]) -> None:
        if self._writer:
            self._writer.axes(axes)

    @hookimpl
    @background
    def on_artifact(self, artifact: Artifact) -> None:
        if self._uploads:
            self._uploads.artifact(artifact)
        elif self._session:
            from trackhub_wandb._store.staging import keep

            keep(self._session, artifact)

    @hookimpl
    def on_console(self, new: str, position: int) -> None:
        # The SDK of a joined run fills the Logs tab itself.
        if self._writer and new and not self._writer.session.target.joined:
            self._writer.console(new, position)

    @hookimpl
    def on_input(self, run: TrackerRun, input: Input) -> None:
        if self._writer:
            self._writer.input(input)
        if self._uploads:
            fields = {"name": input.name, "type": input.type, "uri": input.uri, "digest": input.digest}
            run.defer(f"the input {input.name}", {"input": fields})

    @hookimpl
    def on_error(self, traceback: str) -> None:
        if self._writer:
            self._writer.error(traceback)

    @hookimpl
    def on_provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        if self._writer:
            self._writer.provenance(packages, dirty, diff)

    @hookimpl
    def on_deferred(self, work: Mapping[str, Any]) -> None:
        if self._uploads and "uploaded" in work:
            self._uploads.mark(work["uploaded"])
        elif self._uploads and "input" in work:
            self._uploads.input(Input(**work["input"]))
        elif self._uploads:
            self._uploads.file(work["name"], work["text"].encode(errors="replace"))

    @hookimpl
    def on_edit(self, run: TrackerRun, name: str, tags: Sequence[str], note: str | None) -> None:
        if self._writer:
            self._writer.edit(name, tags, note)
        elif self._uploads:
            from trackhub_wandb._store.editing import edit

            edit(run, Target(**self._target).of(run), name, tags, note)

    @hookimpl
    def on_summary(self, summary: Mapping[str, float | str]) -> None:
        if self._writer and summary:
            self._writer.summary(summary)

    @hookimpl
    def on_train_end(self, summary: Mapping[str, float | str]) -> None:
        # Again, since W&B lets a later point of the same name replace a summary value.
        self.on_summary(summary)

    @hookimpl
    def on_rewind(self, step: int, time: float) -> None:
        if self._writer:
            self._writer.rewind(step, time)

    @hookimpl
    def on_early_status(self, status: Status) -> None:
        if self._writer:
            self._writer.session.foresee_end(status)

    @hookimpl
    def on_run_end(self, status: Status, uploading: bool) -> None:
        if self._writer:
            goes_apart = self._uploads is not None and self._uploads.goes_apart
            self._writer.session.end(status, keep_open=uploading and not goes_apart)
        if self._uploads:
            self._uploads.defer_marks(now=not uploading)

    @hookimpl
    def on_flush(self) -> bool:
        is_stored = self._session is None or self._session.flush()
        if self._uploads:
            self._uploads.defer_marks(now=False)
        return is_stored

    @hookimpl
    def on_close(self) -> None:
        if self._session:
            self._session.close()

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        target = Target(**self._target).of(run)
        if target.mode == "disabled":
            return ReadBack()
        from trackhub_wandb._store.read_back import read_back

        return read_back(run, target)

    @hookimpl
    def on_fetch(self, run: RunInfo, name: str, slot: str | None, path: Path) -> bool:
        from trackhub_wandb._store.fetch import fetch

        target = Target(**self._target).of(run)
        return target.mode != "disabled" and fetch(run, target, name, slot, path)

    @hookimpl
    def on_promote(self, run: RunInfo, artifact: Artifact, model: str, alias: str | None) -> str | None:
        from trackhub_wandb._store.promotion import promote

        target = Target(**self._target).of(run)
        return promote(run, target, artifact, model, alias) if target.mode == "online" else None
