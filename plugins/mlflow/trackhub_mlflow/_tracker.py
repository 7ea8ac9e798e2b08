"""The hooks. MLflow is imported only once a run is opened or read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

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
from trackhub_mlflow._destination import Settings, as_text, pin
from trackhub_mlflow._store.errors import translated

if TYPE_CHECKING:
    from mlflow import MlflowClient

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _hook(method: _Method) -> _Method:
    """Mark a hook, and turn MLflow's errors in it into those that trackhub acts on."""
    return hookimpl(translated()(method))


class MLflowTracker:
    """Stores a run in MLflow. Each option that is left out follows MLflow's own variable.

    Args:
        tracking_uri: A server, a database or a path. The default is `sqlite:///mlflow.db`.
        registry_uri: Where models are registered. The default is the tracking store.
        experiment: The experiment's name. The default is the project.
        experiment_id: An existing experiment, instead of a name.
        run_id: An existing MLflow run to log to.
        artifact_location: Where an experiment that has yet to be created keeps its files.
        register_models: True registers each model as `<project>-<artifact name>`. A mapping from artifact
            names to registered models' names registers only those. "checkpoint" stands for the checkpoints
            that have no name of their own.
        plain_names: Drop the characters that MLflow does not take, and give the summary no `summary/` prefix,
            wherever no two names would then be one.
    """

    requires = ("mlflow",)
    # MLflow imports these only because they are installed. mlflow-skinny is the same code without them.
    unused_imports = ("numpy", "pandas", "polars", "pyarrow", "scipy")
    min_versions: ClassVar[Mapping[str, str]] = {"mlflow": "2.13.0", "mlflow-skinny": "2.13.0"}

    def __init__(
        self,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        registry_uri: str | os.PathLike[str] | None = None,
        experiment: str | None = None,
        experiment_id: str | int | None = None,
        run_id: str | None = None,
        artifact_location: str | os.PathLike[str] | None = None,
        register_models: bool | Mapping[str, str] = False,
        plain_names: bool = False,
        _joined: bool | None = None,
        _workspace: str | None = None,
    ) -> None:
        self.native: MlflowClient | None = None
        self._settings = Settings(
            tracking_uri=as_text(tracking_uri) or "",
            registry_uri=as_text(registry_uri),
            experiment=as_text(experiment),
            experiment_id=as_text(experiment_id),
            run_id=run_id,
            artifact_location=as_text(artifact_location),
            register_models=dict(register_models)
            if isinstance(register_models, Mapping)
            else register_models,
            plain_names=plain_names,
            joined=_joined,
            workspace=_workspace,
        )

    @hookimpl
    def on_configure(self, run: RunInfo | None = None) -> Destination:
        # A child goes to its parent's experiment.
        while run and run.parent:
            run = run.parent
        return pin(self._settings, run.project if run else None)

    @_hook
    def on_open(self, run: TrackerRun) -> str:
        from trackhub_mlflow._store.writers import Writers

        self._writers = Writers(self._settings, run)
        self.native = self._writers.store.client
        return self._writers.store.link(self._writers.run.latest)

    @_hook
    def on_pretrain_routine_start(self) -> None:
        self._writers.run.begin_attempt()

    @_hook
    def on_params(self, params: Mapping[str, Any]) -> None:
        self._writers.params.log(params)

    @_hook
    def on_scalars(self, rows: Sequence[Row]) -> None:
        self._writers.metrics.add(self._writers.axes.filled(rows))

    @_hook
    def on_axes(self, axes: Mapping[str, str]) -> None:
        self._writers.axes.define(axes)

    @_hook
    def on_summary(self, summary: Mapping[str, float | str], step: int, time: float) -> None:
        self._writers.summary.add(summary, step, time)

    @_hook
    @background
    def on_media(self, media: Media) -> None:
        self._writers.media.log(media)

    @_hook
    @background
    def on_table(self, path: Path) -> None:
        self._writers.media.log_whole_table(path)

    @_hook
    @background
    def on_artifact(self, artifact: Artifact) -> None:
        self._writers.artifacts.log(artifact)

    @_hook
    @background
    def on_console(self, text: str, since: float) -> None:
        self._writers.texts.console(text, since)

    @_hook
    def on_input(self, input: Input) -> None:
        from trackhub_mlflow._store import inputs

        inputs.log(self._writers.run, input)

    @_hook
    def on_error(self, traceback: str) -> None:
        self._writers.texts.error(traceback)

    @_hook
    def on_provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        self._writers.texts.provenance(packages, dirty, diff)

    @_hook
    def on_edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        from trackhub_mlflow._store import description

        description.edit(self._writers.run, name, tags, note)

    @_hook
    def on_rewind(self, step: int, time: float, checkpoints: Sequence[tuple[str, str]]) -> None:
        self._writers.rewind(step, time, checkpoints)

    @_hook
    def on_early_status(self, status: Status, time: float) -> None:
        self._writers.run.end_attempt(status, time)

    @_hook
    def on_run_end(self, status: Status, time: float, uploading: bool) -> None:
        self._writers.end(status, time, uploading=uploading)

    @_hook
    def on_deferred(self, work: Mapping[str, Any]) -> None:
        self._writers.do_deferred(work)

    @_hook
    def on_flush(self) -> None:
        self._writers.flush()

    @_hook
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        from trackhub_mlflow._store.read_back import read_back

        return read_back(self._settings, run)

    @_hook
    def on_fetch(self, run: RunInfo, name: str, slot: str | None, path: Path) -> bool:
        from trackhub_mlflow._store.read_back import fetch

        return fetch(self._settings, run, name, slot, path)

    @_hook
    def on_promote(self, run: RunInfo, artifact: Artifact, model: str, alias: str | None) -> str:
        from trackhub_mlflow._store.promotion import promote

        return promote(self._settings, run, artifact, model, alias)
