"""What the SDK's public calls cannot do for an artifact."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable
from typing import Any

import wandb

from trackhub.plugin import in_worker
from trackhub_wandb._destination import Target
from trackhub_wandb._sdk import runs
from trackhub_wandb._store import limits

_SLOWEST_BYTES_PER_SECOND = 100_000


def table_artifact(name: str) -> Any:
    """W&B draws a table from an artifact of the type `run_table`, which newer releases reserve for themselves."""
    try:
        from wandb.sdk.artifacts._internal_artifact import InternalArtifact
    except ImportError:
        return wandb.Artifact(name, "run_table")
    return InternalArtifact(name, "run_table")


def fix_ids(artifact: Any, identity: bytes) -> tuple[str, str]:
    """A row names its table's artifact by these ids. The SDK's are random, so a later upload would not fit the row."""
    own = hashlib.sha512(identity)
    ids = own.hexdigest(), hashlib.sha512(own.digest()).hexdigest()
    artifact._client_id, artifact._sequence_client_id = ids  # noqa: SLF001
    return ids


def add_reference(artifact: Any, name: str, uri: str, digest: str) -> None:
    """The public `add_reference()` opens the URI or needs its cloud's library, even with `checksum=False`."""
    from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry
    from wandb.sdk.lib.paths import LogicalPath

    artifact.manifest.add_entry(ArtifactManifestEntry(path=LogicalPath(name), ref=uri, digest=digest, size=0))


def can_upload_apart() -> bool:
    try:
        from wandb.sdk.interface.interface_shared import InterfaceShared
    except ImportError:
        return False
    needed = ("_make_artifact", "_deliver_artifact", "deliver_exit")
    return runs.RUNS_SIDE_BY_SIDE and all(hasattr(InterfaceShared, name) for name in needed)


def upload_apart(target: Target, artifact: Any, aliases: Iterable[str], *, is_input: bool) -> tuple[str, str]:
    """Have wandb-core send an artifact of the run over a stream of its own. Return the version's id, and any error.

    After `log_artifact()`, the run's exit code would wait for the upload, and nothing could follow the exit code.
    """
    setup, stream = runs.process(), f"trackhub-{os.urandom(8).hex()}"
    service = setup.ensure_service()
    # A worker has deadlines of its own, which grow for an upload that needs longer.
    timeout = None if in_worker() else 3 * limits.PATIENCE + artifact.size / _SLOWEST_BYTES_PER_SECOND
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        settings = setup.settings.model_copy()
        own = runs.settings_for(
            target,
            mode="online",
            run_id=stream,
            root_dir=scratch,
            x_skip_transaction_log=True,
            finish_timeout=1,  # An upload that has run out of time is cancelled.
            x_graphql_retry_max=3,
            x_file_transfer_retry_max=3,
        )
        settings.update_from_dict(own)
        os.makedirs(settings.log_dir)
        os.makedirs(settings.files_dir)
        # Older releases return nothing.
        interface = service.inform_init(settings.to_proto(), stream) or service.make_interface(stream)
        try:
            artifact.finalize()
            record = interface._make_artifact(artifact)  # noqa: SLF001
            record.entity, record.project, record.run_id = target.entity or "", target.project, target.id
            record.finalize, record.user_created, record.use_after_commit = True, is_input, is_input
            record.aliases.extend(dict.fromkeys([*aliases, "latest"]))
            # wandb-core deletes the files below the staging folder, so that must hold none.
            request = runs.pb.LogArtifactRequest(artifact=record, staging_dir=scratch)
            result = interface._deliver_artifact(request).wait_or(timeout=timeout)  # noqa: SLF001
        finally:
            # Without a run, an exit reaches no server. To close a stream before it would block wandb-core.
            with contextlib.suppress(TimeoutError):
                interface.deliver_exit(0).wait_or(timeout=limits.PATIENCE)
                service.inform_finish(stream)
    response = result.response.log_artifact_response
    return response.artifact_id, response.error_message
