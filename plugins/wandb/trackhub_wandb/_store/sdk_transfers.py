"""The SDK's internals for sending and fetching files.

The SDK sends a run's files in the same queue as its exit code, and none after it. Here they go apart from the
run, so that they hold up nothing, and can be sent after its end.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import wandb

from trackhub.plugin import AccessDenied, RunRefused
from trackhub_wandb import _sdk
from trackhub_wandb._destination import Target
from trackhub_wandb._format.protos import pb
from trackhub_wandb._store import limits
from trackhub_wandb._store.sdk_files import artifact_record

try:
    from wandb.proto import wandb_api_pb2
except ImportError as error:
    raise RunRefused(f"trackhub cannot use wandb {wandb.__version__}: {error}. Install another.") from error

api_pb: Any = wandb_api_pb2

_CREATE_FILES = """mutation CreateRunFiles($entity: String!, $project: String!, $run: String!, $files: [String!]!) {
  createRunFiles(input: {entityName: $entity, projectName: $project, runName: $run, files: $files}) {
    uploadHeaders files { name uploadUrl }
  }
}"""


def download(server: _sdk.Server, url: str, size: int, path: Path) -> None:
    request = {"url": server.settings.base_url + url if url.startswith("/") else url, "size": size}
    with server.faults():
        server.api.send_api_request(
            api_pb.ApiRequest(download_file_request=request | {"path": str(path)}), None
        )


def upload_file(server: _sdk.Server, target: Target, folder: Path, path: str, timeout: float | None) -> None:
    run = {"entity": target.entity, "project": target.project}
    created = server.ask(_CREATE_FILES, run | {"run": target.id, "files": [path]})["createRunFiles"]
    url = created["files"][0]["uploadUrl"]
    upload = {
        "url": server.settings.base_url + url if url.startswith("/") else url,
        "path": str(folder / path),
        "headers": dict(header.split(":", 1) for header in created["uploadHeaders"]),
    }
    with server.faults():
        server.api.send_api_request(api_pb.ApiRequest(upload_file_request=upload), timeout)
        if server.api.feature_enabled(pb.MARK_RUN_FILES_UPLOADED):
            mark = run | {"run_id": target.id, "files": [path]}
            server.api.send_api_request(api_pb.ApiRequest(mark_run_files_uploaded_request=mark), timeout)


def upload_artifact(
    server: _sdk.Server, target: Target, artifact: Any, aliases: Iterable[str], timeout: float | None
) -> str:
    """Send it as an output of the run, over a stream of wandb-core that carries nothing else. Return its id."""
    service, stream = _sdk.wandb_setup.singleton().ensure_service(), f"trackhub-{os.urandom(8).hex()}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        settings = server.settings.model_copy()
        settings.update_from_dict({"run_id": stream, "root_dir": scratch, "x_skip_transaction_log": True})
        settings.finish_timeout = 1  # An upload that has run out of time is cancelled.
        os.makedirs(settings.log_dir)
        interface = service.inform_init(settings.to_proto(), stream)
        try:
            record = artifact_record(artifact, target, aliases)
            # wandb-core deletes the files below the staging folder, so that must hold none.
            request = pb.LogArtifactRequest(artifact=record, staging_dir=scratch)
            result = interface._deliver_artifact(request).wait_or(timeout=timeout)  # noqa: SLF001
        finally:
            # Without a run, an exit reaches no server. To close a stream before it would block wandb-core.
            with contextlib.suppress(TimeoutError):
                interface.deliver_exit(0).wait_or(timeout=limits.REQUEST_TIMEOUT)
                service.inform_finish(stream)
    response = result.response.log_artifact_response
    if message := response.error_message:
        if _sdk.is_denial(message):
            raise AccessDenied(f"W&B refuses it, so check that your key may write artifacts: {message}")
        raise ConnectionError(f"W&B does not take it: {message}")
    return str(response.artifact_id)
