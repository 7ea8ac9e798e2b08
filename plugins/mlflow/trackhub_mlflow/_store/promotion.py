"""`trackhub promote`: a stored model or checkpoint becomes a version in the registry."""

from __future__ import annotations

from typing import cast

from trackhub.plugin import Artifact, RunInfo, SetupError, TrackerRun
from trackhub_mlflow._destination import Settings
from trackhub_mlflow._format import uris
from trackhub_mlflow._store import services
from trackhub_mlflow._store.artifacts import Artifacts
from trackhub_mlflow._store.opening import Store
from trackhub_mlflow._store.registry import Registry
from trackhub_mlflow._store.run import StoredRun

_NO_MLFLOW_MODEL = ". MLflow can download these files, but to load a model it needs one from log_model()."


def promote(settings: Settings, info: RunInfo, artifact: Artifact, model: str, alias: str | None) -> str:
    if not services.can_register(settings.registry_uri):
        raise SetupError("trackhub cannot register models in Unity Catalog or Azure ML.")
    if alias and not services.has_aliases(settings.registry_uri):
        raise SetupError("This registry has no aliases. Leave --alias out.")
    store = Store(settings) if uris.exists(settings.tracking_uri) else None
    found = store and store.find(info)
    if not (store and found and found.info.lifecycle_stage == "active"):
        raise SetupError("MLflow no longer has the run.")
    # The run is only read, which needs nothing that a delivery adds to `RunInfo`.
    run = StoredRun(store, cast("TrackerRun", info), found)
    if (folder := Artifacts(run).folder_of(artifact)) is None:
        is_model = artifact.type == "model"
        raise SetupError(
            "MLflow lacks its files." if is_model else 'The file was not logged with type="model".'
        )
    caveat = "" if run.files.entry(f"{folder}/MLmodel") else _NO_MLFLOW_MODEL
    number = Registry(run).promote(folder, artifact.metadata, model, alias)
    return f"models:/{model}/{number}" + (f" and models:/{model}@{alias}" if alias else "") + caveat
