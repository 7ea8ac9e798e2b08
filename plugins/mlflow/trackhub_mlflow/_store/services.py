"""The managed services that speak MLflow's protocol, and the limits that they document."""

from __future__ import annotations

import importlib.metadata
import re

from msgspec import Struct

from trackhub.plugin import SetupError, safe_name
from trackhub_mlflow._format import names, uris

_PLUGINS = {"azureml": "azureml-mlflow", "arn": "sagemaker-mlflow"}
_UNITY_CATALOG = ("databricks-uc", "uc")
_NO_REGISTERING = "Leave register_models out, or set registry_uri to"


class Limits(Struct, frozen=True, kw_only=True):
    # MLflow takes 1,000 entries a request, and the tags need room.
    points_per_request: int = 900
    params_per_run: int | None = None
    param_length: int = names.MAX_PARAM_LENGTH
    tag_length: int | None = None
    """None if the store has to be asked."""
    tag_key_length: int = names.MAX_KEY_LENGTH
    named_tags: int | None = None
    """How many tags may have a key that is made from a name."""


def limits(tracking_uri: str) -> Limits:
    if uris.scheme(tracking_uri) == "azureml":
        # Of a run's 50 tags, 30 are kept for those with fixed keys.
        return Limits(
            points_per_request=250,
            params_per_run=200,
            param_length=500,
            tag_length=1000,
            tag_key_length=100,
            named_tags=20,
        )
    return Limits()


def is_managed(tracking_uri: str) -> bool:
    """Whether the store is something else than MLflow's own, and may not take all that MLflow does."""
    return not (uris.is_database(tracking_uri) or uris.scheme(tracking_uri) in ("file", "http", "https"))


def experiment_name(tracking_uri: str, name: str) -> str:
    if uris.scheme(tracking_uri) == "azureml":
        return safe_name(name, lambda text: re.sub(r"[^A-Za-z0-9_-]", "_", text).lstrip("_-"), max_bytes=255)
    return safe_name(name, str.strip, max_bytes=500)


def replaces_files(tracking_uri: str, artifact_uri: str) -> bool:
    """Whether an upload can take the place of a file. On DBFS, only the area that Databricks manages allows it."""
    on_dbfs = re.match(r"dbfs:/(?!databricks/mlflow-|Volumes/)", artifact_uri)
    return uris.scheme(tracking_uri) != "azureml" and not on_dbfs


def has_aliases(registry_uri: str | None) -> bool:
    return uris.scheme(registry_uri or "") != "databricks"


def can_register(registry_uri: str | None) -> bool:
    """None is MLflow's default on Databricks, which is Unity Catalog."""
    return registry_uri is not None and uris.scheme(registry_uri) not in (*_UNITY_CATALOG, "azureml")


def check_tracking(uri: str, experiment: str | None) -> None:
    """`experiment` is None if an id says where the run goes."""
    scheme = uris.scheme(uri)
    if scheme in _UNITY_CATALOG:
        raise SetupError(
            f"{uris.without_credentials(uri)} is a model registry, which keeps no runs. Set MLFLOW_TRACKING_URI "
            "to `databricks` or to an MLflow server."
        )
    plugins = importlib.metadata.entry_points
    if scheme in _PLUGINS and not plugins(group="mlflow.tracking_store", name=scheme):
        raise SetupError(f"MLflow needs a plugin for {uri}. Run: pip install {_PLUGINS[scheme]}")
    if scheme == "databricks" and experiment is not None and not experiment.startswith("/"):
        raise SetupError(
            f"On Databricks an experiment's name is a workspace path, which {experiment!r} is not. Set "
            f"MLFLOW_EXPERIMENT_NAME, or the mlflow tracker's experiment option, to /Users/<you>/{experiment}."
        )


def check_registry(uri: str | None) -> None:
    if uris.scheme(uri or "") == "azureml":
        raise SetupError(
            f"trackhub cannot register models in Azure ML. {_NO_REGISTERING} an MLflow server. The files are "
            "stored with the run either way."
        )
    if not can_register(uri):
        raise SetupError(
            "Unity Catalog registers only MLflow models with a signature, and trackhub stores plain files. "
            f"{_NO_REGISTERING} `databricks` for the workspace's own registry. The files are stored with the run "
            "either way."
        )
