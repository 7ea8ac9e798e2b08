"""Registered model versions and their aliases."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from mlflow.entities.model_registry import ModelVersion

from trackhub.plugin import NameMap, flatten, safe_name
from trackhub_mlflow._format import names
from trackhub_mlflow._format.pointers import Pointer
from trackhub_mlflow._store import services
from trackhub_mlflow._store.errors import ignoring, translated
from trackhub_mlflow._store.run import StoredRun

_FOLDER = "trackhub.folder"
_ALIASES = "trackhub.aliases"
"""The aliases that a version was given. Each is given once, since a person may move it afterwards."""
_PASSED_OVER = "trackhub.passed_over"
"""Why a checkpoint did not get the alias of its rank."""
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
        self._has_aliases = services.has_aliases(self._uri)
        self._wanted = run.store.settings.register_models
        self._legal_model = NameMap(run.info, _repair_model_name)
        self._legal_alias = NameMap(run.info, _repair_alias)

    def model_name(self, pointer: Pointer) -> str | None:
        """Return the registered model that the user wants the artifact in."""
        if not isinstance(self._wanted, Mapping):
            return self._legal_model(f"{self._run.info.project}-{pointer.name}") if self._wanted else None
        # A checkpoint without a name of its own is called after its criterion, as in "checkpoint-loss-min".
        is_unnamed = pointer.slot and pointer.name.startswith("checkpoint-")
        return self._wanted.get(pointer.name) or (self._wanted.get("checkpoint") if is_unnamed else None)

    @translated(_PLACE)
    def register_model(self, pointer: Pointer, aliases: Sequence[str], metadata: Mapping[str, Any]) -> None:
        if version := self._version(pointer, metadata):
            # MLflow keeps "latest" for itself, with the same meaning.
            self._give(version, [self._legal_alias(alias) for alias in aliases if alias.lower() != "latest"])

    @translated(_PLACE)
    def register_checkpoint(self, pointer: Pointer, *, has_failed: bool) -> None:
        if not (version := self._version(pointer, pointer.metadata)):
            return
        if pointer.slot == "last":
            self._give(version, ["last"])
        elif not (has_failed or _ALIASES in version.tags or _PASSED_OVER in version.tags):
            self._compete(version, str(pointer.slot))

    @translated(_PLACE)
    def promote(self, folder: str, metadata: Mapping[str, Any], model: str, alias: str | None) -> str:
        """Return the version's number. What was created is deleted again if a later step is refused."""
        with contextlib.ExitStack() as undo:
            if not (version := self._find(model, folder)):
                with ignoring("RESOURCE_ALREADY_EXISTS"):
                    self._client.create_registered_model(model)
                    undo.callback(self._delete_if_empty, model)
                version = self._create(model, folder, metadata)
                undo.callback(self._client.delete_model_version, model, version.version)
            if alias:
                self._client.set_registered_model_alias(model, alias, version.version)
            undo.pop_all()
        return str(version.version)

    def _delete_if_empty(self, model: str) -> None:
        if not self._client.get_registered_model(model).latest_versions:
            self._client.delete_registered_model(model)

    @translated(_PLACE)
    def unregistered(self, folders: Collection[str]) -> list[str]:
        """Return the folders that no version needs, be it ours or one that the user registered."""
        if not folders or not services.can_register(self._uri):
            return sorted(folders)
        sources: list[str] = []
        with ignoring(*(() if self._wanted else _NO_REGISTRY)):
            sources = [f"{unquote(each.source or '')} {each.tags.get(_FOLDER)}" for each in self._of_run()]
        return [folder for folder in folders if not any(folder in source for source in sources)]

    def _compete(self, version: ModelVersion, alias: str) -> None:
        """Move the alias of a rank, such as `best`, only to a better score by the same criterion."""
        earlier = self._once_given(version.name, alias)
        holder = self._holder(version.name, alias, earlier)
        if holder and holder.version != version.version and not _beats(version, holder):
            reason = f"version {holder.version} scores as well or better"
            if _criterion(holder) != _criterion(version):
                reason = f"version {holder.version} was not chosen by the same metric and mode"
                self._run.info.warn(
                    f"{version.name}@{alias} stays where it is, since {reason}. Move or delete the alias in MLflow, "
                    "or give register_models another name."
                )
            self._client.set_model_version_tag(version.name, version.version, _PASSED_OVER, reason)
            return
        self._give(version, [alias])
        # MLflow cannot compare and set in one step, so of the runs that end together each corrects the others.
        known = {each.version for each in earlier}
        rivals = [each for each in self._once_given(version.name, alias) if each.version not in known]
        winner = version
        for rival in rivals:
            winner = rival if _beats(rival, winner) else winner
        if self._has_aliases and len(rivals) > 1:
            self._client.set_registered_model_alias(version.name, alias, winner.version)

    def _holder(self, model: str, alias: str, once_given: Sequence[ModelVersion]) -> ModelVersion | None:
        if not self._has_aliases:
            return max(once_given, key=lambda each: int(each.version), default=None)
        number = self._client.get_registered_model(model).aliases.get(alias)
        return self._client.get_model_version(model, str(number)) if number else None

    def _once_given(self, model: str, alias: str) -> list[ModelVersion]:
        # A filter has no way to escape a quote, but "_" stands for any character.
        pattern = re.sub("['\"]", "_", model)
        found = self._search(f"name {'=' if pattern == model else 'LIKE'} '{pattern}'")
        return [
            each for each in found if each.name == model and alias in each.tags.get(_ALIASES, "").split(", ")
        ]

    def _give(self, version: ModelVersion, aliases: Sequence[str]) -> None:
        if not aliases or _ALIASES in version.tags:
            return
        if self._has_aliases:
            for alias in aliases:
                self._client.set_registered_model_alias(version.name, alias, version.version)
        else:
            self._run.info.warn(f"This registry has no aliases, so a version's are in its tag {_ALIASES}.")
        self._client.set_model_version_tag(version.name, version.version, _ALIASES, ", ".join(aliases))

    def _version(self, pointer: Pointer, metadata: Mapping[str, Any]) -> ModelVersion | None:
        """Make the files a version, once, if the user asked for that."""
        if (model := self.model_name(pointer)) is None:
            return None
        if version := self._find(model, pointer.folder):
            return version
        with ignoring("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(model)
        return self._create(model, pointer.folder, metadata)

    def _find(self, model: str, folder: str) -> ModelVersion | None:
        found = [each for each in self._of_run() if each.name == model and each.tags.get(_FOLDER) == folder]
        return min(found, key=lambda each: int(each.version), default=None)

    def _of_run(self) -> Iterator[ModelVersion]:
        return self._search(f"run_id = '{self._run.id}'")

    def _search(self, condition: str) -> Iterator[ModelVersion]:
        token = None
        while True:
            page = self._client.search_model_versions(condition, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, model: str, folder: str, metadata: Mapping[str, Any]) -> ModelVersion:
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


def _criterion(version: ModelVersion) -> tuple[str | None, str | None]:
    return version.tags.get("metric"), version.tags.get("mode")


def _beats(version: ModelVersion, other: ModelVersion) -> bool:
    return _criterion(version) == _criterion(other) and _merit(version) > _merit(other)


def _merit(version: ModelVersion) -> float:
    """Higher is better. A checkpoint whose score was not finite has none."""
    try:
        return float(version.tags["score"]) * (-1 if version.tags.get("mode") == "min" else 1)
    except (KeyError, ValueError):
        return float("-inf")


def _repair_model_name(name: str) -> str:
    return re.sub(r"^\.\.|[/:\\%]", "_", name)


def _repair_alias(alias: str) -> str:
    # "v1" is MLflow's own spelling of version 1.
    return re.sub(r"[^\w-]|^(?=[vV]\d+$)", "_", alias)
