"""Files, folders, models, checkpoints and inputs as W&B artifacts."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from trackhub.plugin import Artifact, Input, RecordRejected, RunInfo, safe_name
from trackhub_wandb._format.names import OWN, repair_file
from trackhub_wandb._sdk.artifacts import add_reference
from trackhub_wandb._store.versions import Version

_MAX_METADATA_KEYS = 100


def native_artifact(
    run: RunInfo,
    wandb_id: str,
    artifact: Artifact,
    version: Version,
    path: Path,
    type_of: Callable[[str], str | None] = lambda name: None,
) -> Any:
    """`path` has the files. `type_of` tells the type that a name already has in the project."""
    metadata = dict(artifact.metadata)
    if len(metadata) >= _MAX_METADATA_KEYS:
        metadata = {"metadata": metadata}
    metadata[OWN] = dict(version.own)

    # Artifact names are shared by the project, so the run's id keeps each run's "best" its own.
    wanted = f"{artifact.name}-{wandb_id}" if artifact.slot else artifact.name
    name, kind = _legal(wanted), _legal_type(artifact.type, wanted)
    if name != wanted and not run.state.get("renamed_artifact"):
        run.state["renamed_artifact"] = True
        run.warn(
            f"The artifact {artifact.name!r} is stored as {name!r}, because W&B cannot take the name. "
            "Other such names are changed in the same way."
        )
    if type_of(name) not in (None, kind):
        name = _legal(f"{wanted}-{kind}")
        run.warn(f"W&B has an artifact {wanted!r} of another type, so this one is called {name!r}.")
    try:
        native = wandb.Artifact(name, kind, metadata=metadata)
        add = native.add_dir if path.is_dir() else native.add_file
        # The defaults of `policy` and `skip_cache` would each make a copy in the home folder.
        add(str(path), policy="immutable", skip_cache=True)
    except (TypeError, ValueError) as error:
        raise RecordRejected(f"W&B cannot take the artifact {name!r}: {error}") from error
    return native


def native_input(input: Input) -> Any:
    """Build an artifact that only refers to the input. Runs that read the same bytes share its version."""
    # Under its bare name, a parent model would become the latest version of the model that the run logs.
    name = _legal(f"input-{input.type}-{input.name}")
    metadata = {"uri": input.uri, OWN: {"name": input.name, "digest": input.digest}}
    native = wandb.Artifact(name, _legal_type(input.type, name), metadata=metadata)
    uri = Path(input.uri).as_uri() if Path(input.uri).is_absolute() else input.uri
    add_reference(native, _legal(input.name), uri, input.digest or uri)
    return native


def _legal_type(type: str, name: str) -> str:
    kind = repair_file(type)
    is_reserved = (
        kind in ("job", "run_table") or kind.startswith("wandb-") or (kind, name[:7]) == ("code", "source-")
    )
    return f"user-{kind}" if is_reserved else kind


def _legal(name: str) -> str:
    return safe_name(name, repair_file, max_bytes=128)
