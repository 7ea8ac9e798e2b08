"""Registered model versions and their aliases."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from mlflow.entities.model_registry import ModelVersion

from trackhub.plugin import NameMap, flatten, safe_name
from trackhub_mlflow._format import names
from trackhub_mlflow._store import services
from trackhub_mlflow._store.errors import ignoring, translated
from trackhub_mlflow._store.run import StoredRun

_FOLDER = "trackhub.folder"
_ALIASES = "trackhub.aliases"
_PLACE = "the model registry"
_NO_REGISTRY = (
    "FEATURE_DISABLED",
    "ENDPOINT_NOT_FOUND",
    "NOT_IMPLEMENTED",
    "PERMISSION_DENIED",
    "INVALID_PARAMETER_VALUE",
)


class Registry:
    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._client = run.client
        self._uri = run.store.settings.registry_uri
        self._wanted = run.store.settings.register_models
        self._legal_model = NameMap(run.info, _repair_model_name)
        self._legal_alias = NameMap(run.info, _repair_alias)

    @translated(_PLACE)
    def register(self, name: str, folder: str, aliases: Sequence[str], metadata: Mapping[str, Any]) -> None:
        """Make the files in `folder` a version, once, if the user asked for that."""
        if (model := self._model_name(name)) is None:
            return
        version = self._version(model, folder) or self._create(model, folder, metadata)
        # MLflow keeps "latest" for itself, with the same meaning.
        aliases = [self._legal_alias(alias) for alias in aliases if alias.lower() != "latest"]
        # Only once: by a later delivery, a person or another run may have moved them.
        if aliases and _ALIASES not in version.tags:
            if services.has_aliases(self._uri):
                for alias in aliases:
                    self._client.set_registered_model_alias(model, alias, version.version)
            else:
                self._run.info.warn(
                    f"This registry has no aliases, so a version's are in its tag {_ALIASES}."
                )
            self._client.set_model_version_tag(model, version.version, _ALIASES, ", ".join(aliases))

    def _version(self, model: str, folder: str) -> ModelVersion | None:
        found = (each for each in self._versions() if each.name == model and each.tags.get(_FOLDER) == folder)
        return min(found, key=lambda each: int(each.version), default=None)

    @translated(_PLACE)
    def unregistered(self, folders: Collection[str]) -> list[str]:
        """Return the folders that no version needs, be it ours or one that the user registered."""
        if not folders or not services.can_register(self._uri):
            return sorted(folders)
        sources: list[str] = []
        with ignoring(*(() if self._wanted else _NO_REGISTRY)):
            sources = [f"{unquote(each.source or '')} {each.tags.get(_FOLDER)}" for each in self._versions()]
        return [folder for folder in folders if not any(folder in source for source in sources)]

    def _model_name(self, artifact_name: str) -> str | None:
        if isinstance(self._wanted, Mapping):
            return self._wanted.get(artifact_name)
        return self._legal_model(f"{self._run.info.project}-{artifact_name}") if self._wanted else None

    def _versions(self) -> Iterator[ModelVersion]:
        token = None
        while True:
            page = self._client.search_model_versions(f"run_id = '{self._run.id}'", page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, model: str, folder: str, metadata: Mapping[str, Any]) -> ModelVersion:
        with ignoring("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(model)
        tags = {
            safe_name(key, self._repair_tag): names.shortened(
                value if isinstance(value, str) else json.dumps(value), names.OLD_TAG_LENGTH
            )
            for key, value in flatten(metadata).items()
        }
        source = f"{self._run.latest.info.artifact_uri}/{folder}"
        return self._client.create_model_version(
            model, source, self._run.id, tags | {_FOLDER: folder}, await_creation_for=0
        )

    def _repair_tag(self, key: str) -> str:
        return re.sub(r"^(mlflow|trackhub)\.", r"\1_", self._run.repair_key(key))


def _repair_model_name(name: str) -> str:
    return re.sub(r"^\.\.|[/:\\%]", "_", name)


def _repair_alias(alias: str) -> str:
    # "v1" is MLflow's own spelling of version 1.
    return re.sub(r"[^\w-]|^(?=[vV]\d+$)", "_", alias)
