"""Logged models, which MLflow has had since 3.0.

Only a folder with an `MLmodel` file becomes one, since MLflow can load nothing else. A logged model has its own
artifact folder, so the files are stored there too.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mlflow import entities

from trackhub.plugin import Artifact, RecordRejected, safe_name
from trackhub_mlflow._format import names
from trackhub_mlflow._store.errors import error_code, http_status, ignoring, is_denied, is_refusal
from trackhub_mlflow._store.files import Files
from trackhub_mlflow._store.metrics import last_points
from trackhub_mlflow._store.run import StoredRun

_OURS = "mlflow.trackhub.version"
_NO_SUCH_REQUEST = (404, 405, 501)


def is_mlflow_model(artifact: Artifact) -> bool:
    return (artifact.path / "MLmodel").is_file()


def is_left_by_loading(path: str) -> bool:
    """MLflow loads from a local store in place, where Python and the registry then add files of their own."""
    return "/__pycache__/" in path or path.endswith("/registered_model_meta")


def add(run: StoredRun, artifact: Artifact, files: Mapping[str, Path]) -> None:
    """`files` has the local file for each path in the model's folder."""
    if not hasattr(run.client, "create_logged_model"):
        return
    try:
        model = _find_or_create(run, artifact)
    except Exception as error:
        # Without an entry, the model still loads from the run and from the registry.
        is_unknown = http_status(error) in _NO_SUCH_REQUEST or error_code(error) == "ENDPOINT_NOT_FOUND"
        if not (is_unknown or is_denied(error) or is_refusal(error)):
            raise
        return
    try:
        Files(model.artifact_location, run.store.uri).put_files(files, share=artifact.is_snapshot)
    except RecordRejected:
        # Nothing will try again, and an entry without its files cannot be loaded.
        run.client.delete_logged_model(model.model_id)
        raise
    if model.status != "READY":
        run.client.finalize_logged_model(model.model_id, "READY")
    if model.model_id not in (output.model_id for output in _outputs(run)):
        run.client.log_outputs(run.id, [entities.LoggedModelOutput(model.model_id, artifact.step)])
    _link(run, model, (point for point in last_points(run.latest).values() if point.step <= artifact.step))


def link_results(run: StoredRun) -> None:
    """Give the newest model of each name the run's params and last values, which can come after it."""
    newest = {}
    for output in _outputs(run):
        with ignoring("RESOURCE_DOES_NOT_EXIST"):  # A person may have deleted the entry.
            model = run.client.get_logged_model(output.model_id)
            if _OURS in model.tags:
                newest[model.creation_timestamp, model.model_id] = model
    for model in {newest[key].name: newest[key] for key in sorted(newest)}.values():
        if params := {key: text for key, text in run.latest.data.params.items() if key not in model.params}:
            run.client.log_model_params(model.model_id, params)
        _link(run, model, last_points(run.latest).values())


def _find_or_create(run: StoredRun, artifact: Artifact) -> Any:
    experiment, mark = run.latest.info.experiment_id, names.short_hash([run.id, str(artifact.id)])
    if found := run.client.search_logged_models([experiment], f"tags.`{_OURS}` = '{mark}'"):
        return found[0]
    name = safe_name(artifact.name, lambda text: re.sub(r"[^\w -]", "_", text))
    tags = {_OURS: mark, "mlflow.user": run.latest.info.user_id}
    return run.client.create_logged_model(experiment, name, run.id, tags, run.latest.data.params)


def _outputs(run: StoredRun) -> list[Any]:
    outputs = getattr(run.latest, "outputs", None)
    return list(outputs.model_outputs) if outputs else []


def _link(run: StoredRun, model: Any, points: Iterable[entities.Metric]) -> None:
    """A point is linked by logging it again with the model's id. The file store would then have it twice."""
    linked = {(each.key, each.step, each.timestamp) for each in model.metrics or ()}
    new = [
        entities.Metric(each.key, each.value, each.timestamp, each.step, model_id=model.model_id)
        for each in points
        if math.isfinite(each.value) and (each.key, each.step, each.timestamp) not in linked
    ]
    if new and not run.store.is_file_store:
        run.refusals.insist(lambda: run.client.log_batch(run.id, new, synchronous=True))
