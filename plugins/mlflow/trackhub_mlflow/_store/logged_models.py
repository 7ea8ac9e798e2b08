"""Entries in the list of logged models, which MLflow has had since 3.0.

Each model or checkpoint name has one per run. It points at the run's files, so that no weights are stored twice.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from mlflow import entities

from trackhub.plugin import safe_name
from trackhub_mlflow._format import names
from trackhub_mlflow._store import services
from trackhub_mlflow._store.description import NOTE
from trackhub_mlflow._store.errors import http_status, ignoring, is_denied, is_refusal
from trackhub_mlflow._store.run import StoredRun

_ID = "trackhub.model."
_OURS = "mlflow.trackhub.model"
_EXTERNAL = "mlflow.model.isExternal"
_TO_REGISTER = "To register them, use trackhub's option `register_models`: this entry holds none itself."
_NO_SUCH_REQUEST = (404, 405, 501)


class LoggedModels:
    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._client = run.client
        self._are_kept = hasattr(run.client, "create_logged_model") and not services.is_managed(run.store.uri)

    def point(self, name: str, step: int, paths: Mapping[str, str]) -> None:
        """`paths` has the place of the files for each alias."""
        if not (self._are_kept and paths):
            return
        tags = {_legal(alias): f"runs:/{self._run.id}/{path}" for alias, path in paths.items()}
        # The model's page shows no tags, and its own list of files is empty.
        folder = quote("/".join(next(iter(paths.values())).split("/")[:2]))
        page = f"#/experiments/{self._run.latest.info.experiment_id}/runs/{self._run.id}/artifacts/{folder}"
        tags[NOTE] = f"The files are [among the run's artifacts]({page}). {_TO_REGISTER}"
        try:
            # A person may have deleted the entry.
            with ignoring("RESOURCE_DOES_NOT_EXIST"):
                self._client.set_logged_model_tags(self._id(name, step), tags)
        except Exception as error:
            # The entry is a convenience, and the files are stored without it.
            if not (http_status(error) in _NO_SUCH_REQUEST or is_denied(error) or is_refusal(error)):
                raise
            self._are_kept = False

    def _id(self, name: str, step: int) -> str:
        run, mark = self._run, names.short_hash([self._run.id, name])
        if _ID + mark not in run.tags:
            model = self._find_or_create(name, mark)
            outputs = run.latest.outputs.model_outputs if run.latest.outputs else ()
            if model.model_id not in (output.model_id for output in outputs):
                self._client.log_outputs(run.id, [entities.LoggedModelOutput(model.model_id, step)])
            self._client.finalize_logged_model(model.model_id, "READY")
            run.set_tags({_ID + mark: model.model_id})
        return run.tags[_ID + mark]

    def _find_or_create(self, name: str, mark: str) -> Any:
        run = self._run
        experiment = run.latest.info.experiment_id
        if found := self._client.search_logged_models([experiment], f"tags.`{_OURS}` = '{mark}'"):
            return found[0]
        tags = {_OURS: mark, _EXTERNAL: "true", "mlflow.user": run.latest.info.user_id}
        return self._client.create_logged_model(
            experiment, _legal(name), run.id, tags, run.latest.data.params
        )


def _legal(name: str) -> str:
    return safe_name(name, lambda text: re.sub(r"[^\w -]", "_", text))
