"""Every use of MLflow's private names, each with its reason. MLflow is imported only when one is needed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

# What capture wraps, as "module:Class.method". The fluent calls, `MlflowClient` and autolog share no public
# layer: all pass through this inner client.
INNER_CLIENT = "mlflow.tracking._tracking_service.client:TrackingServiceClient"
# An asynchronous `log_image()` does not pass through `log_artifact()`.
QUEUE_IMAGE = f"{INNER_CLIENT}._log_artifact_async"
# `start_run()` resumes a run without the client.
START_RUN = "mlflow.tracking.fluent:ActiveRun.__init__"
# Traces and registered versions are only counted, each where all ways to make one meet.
REGISTER_TRACE = "mlflow.tracing.trace_manager:InMemoryTraceManager.register_trace"
REGISTER_VERSION = "mlflow.tracking._model_registry.client:ModelRegistryClient.create_model_version"


def default_inner_client() -> Any:
    """Return the client behind the script's fluent calls, the same kind that the wrapped calls are given."""
    return sys.modules["mlflow"].MlflowClient()._tracking_client  # noqa: SLF001


def create_database(uri: str, artifact_root: str) -> None:
    """The client would keep the file open for as long as the process lives, and this one is about to be renamed."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(uri, artifact_root).engine.dispose()


def post_batch(client: Any, batch: Mapping[str, Any]) -> bool:
    """Send a batch as JSON. Return False, with nothing sent, unless the store is MLflow's own client of a server.

    `log_batch()` spends over 100 µs a point on protobuf. Its errors also drop the HTTP status, which is all that
    tells a gateway's "too large" from its "try later". The errors here have the `response`.
    """
    try:
        from mlflow.store.tracking.rest_store import RestStore
        from mlflow.utils.rest_utils import http_request, verify_rest_response

        store = client._tracking_client.store  # noqa: SLF001
    except (AttributeError, ImportError):
        return False
    if not (isinstance(store, RestStore) and type(store).__module__.startswith("mlflow.")):
        return False
    endpoint = "/api/2.0/mlflow/runs/log-batch"
    response = http_request(store.get_host_creds(), endpoint, "POST", json=batch, raise_on_status=False)
    try:
        verify_rest_response(response, endpoint)
    except Exception as error:
        vars(error)["response"] = response
        raise
    return True


def request(server: str, method: str, endpoint: str, **options: Any) -> Any:
    """Ask a server with MLflow's credential variables. The client can neither page a history nor stream a file."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    return http_request(get_default_host_creds(server), endpoint, method, **options)


def artifact_repository(artifact_uri: str, tracking_uri: str) -> Any:
    """The client has no call that deletes, and it lists files by a route that older servers lack."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

    uri = add_databricks_profile_info_to_artifact_uri(artifact_uri, tracking_uri)
    if "tracking_uri" in inspect.signature(get_artifact_repository).parameters:
        return get_artifact_repository(uri, tracking_uri=tracking_uri)
    # An older client would ask the process's default server.
    if uri.startswith("mlflow-artifacts:"):
        uri = MlflowArtifactsRepository.resolve_uri(uri, tracking_uri)
    return get_artifact_repository(uri)


def download(repository: Any, path: str, target: Path) -> None:
    """Every store implements this method. The public one adds a listing, threads and a progress bar."""
    repository._download_file(path, str(target))  # noqa: SLF001


def put_from_memory(repository: Any, path: str, content: bytes) -> bool:
    """Upload to a server and read back, without the client's copies on disk, which cost more than a small file.

    Return whether the server has the content. Any doubt is left to the client, which can explain it.
    """
    try:
        from mlflow.utils.mime_type_utils import _guess_mime_type
        from mlflow.utils.rest_utils import http_request

        place = repository._host_creds, quote(f"/{path}")  # noqa: SLF001
    except (AttributeError, ImportError):
        return False
    if not http_request(
        *place, "PUT", data=content, extra_headers={"Content-Type": _guess_mime_type(path)}
    ).ok:
        return False
    stored = http_request(*place, "GET")
    return bool(stored.ok and stored.content == content)
