"""The SDK's internals for making the files of rich values and the records of artifacts, without an open run."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import wandb

from trackhub.plugin import RunRefused
from trackhub_wandb._destination import Target
from trackhub_wandb._format.protos import pb

try:
    from wandb.plot.custom_chart import CustomChart as CustomChart
    from wandb.sdk.artifacts._internal_artifact import InternalArtifact
    from wandb.sdk.data_types.utils import val_to_json
    from wandb.sdk.interface.interface_queue import InterfaceQueue
except ImportError as error:
    raise RunRefused(f"trackhub cannot use wandb {wandb.__version__}: {error}. Install another.") from error


class Packed(NamedTuple):
    """A rich value as W&B stores it. Every delivery makes the same."""

    cell: dict[str, Any]
    """For the row. Its "path", if it has one, names a file below the folder that it was packed in."""
    table: Any
    """The artifact from which W&B draws a table or a chart, or None."""


def pack(wandb_id: str, value: Any, name: str, step: int, folder: Path, tables: Path) -> Packed:
    """Write a value's file below `folder` and a table's artifact below `tables`, and send nothing."""

    class Detached(wandb.Run):
        dir, id, offline = str(folder), wandb_id, True
        _settings: Any = SimpleNamespace(allow_media_symlink=False, run_id=wandb_id)

        def __init__(self) -> None: ...

        def _publish_file(self, *_: Any, **__: Any) -> None: ...

        def _telemetry_callback(self, *_: Any, **__: Any) -> None: ...

    run, media, table = Detached(), getattr(value, "table", value), None
    if isinstance(media, wandb.Table):
        table = _table_artifact(wandb_id, media, name, step, tables)
        media.bind_to_run(run, name, step)
    return Packed(json.loads(json.dumps(val_to_json(run, name, media, namespace=step))), table)


def _table_artifact(wandb_id: str, table: Any, name: str, step: int, folder: Path) -> Any:
    """The SDK's own would be staged in the home folder, and get random ids, by which the row refers to it."""
    artifact = InternalArtifact(f"run-{wandb_id}-{name}", "run_table")
    # An image that the artifact already has is not staged.
    cells = (cell for row in table.data for cell in row)
    for image in {str(cell._path) for cell in cells if isinstance(cell, wandb.Image)}:  # noqa: SLF001
        entry_name = f"media/images/{Path(image).name}"
        (kept := folder / entry_name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, kept)
        added = artifact.add_file(str(kept), entry_name, policy="immutable", skip_cache=True)
        artifact._added_local_paths[image] = added  # noqa: SLF001
    data = json.dumps(table.to_json(artifact), sort_keys=True).encode()
    identity = hashlib.sha512(f"{wandb_id} {name} {step} ".encode() + data)
    file = folder / identity.hexdigest()[:16] / f"{name}.table.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    entry = artifact.add_file(str(file), policy="immutable", skip_cache=True)
    artifact._client_id = identity.hexdigest()  # noqa: SLF001
    artifact._sequence_client_id = hashlib.sha512(identity.digest()).hexdigest()  # noqa: SLF001
    artifact.finalize()
    table._set_artifact_target(artifact, entry.path)  # noqa: SLF001
    return artifact


def artifact_record(artifact: Any, target: Target, aliases: Iterable[str]) -> Any:
    """Return it as an output of that run."""
    artifact.finalize()
    made = InterfaceQueue()._make_artifact(artifact)  # noqa: SLF001
    record = pb.ArtifactRecord.FromString(made.SerializeToString())
    record.entity, record.project, record.run_id = target.entity or "", target.project, target.id
    record.finalize = True
    record.aliases.extend(dict.fromkeys([*aliases, "latest"]))
    return record
