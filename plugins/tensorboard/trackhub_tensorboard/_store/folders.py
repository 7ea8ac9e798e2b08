"""Where a run's files go."""

from __future__ import annotations

import os
import re
from pathlib import Path

from trackhub.plugin import NameMap, RunInfo, safe_name
from trackhub_tensorboard._store.ledger import LEDGER

_MAX_BYTES = 120


def run_folder(root: Path, run: RunInfo) -> Path:
    """Return the folder that the run has, or else the one that it should get. Nothing is created."""
    above = run_folder(root, run.parent) if run.parent else root / file_name(run.project)
    # No id holds an "@". A resumed run may come with another name.
    suffix = f"@{run.id}"
    existing = [name for name in os.listdir(above) if name.endswith(suffix)] if above.is_dir() else []
    name = folder_name(run.name, run.id)
    # A copy that was under way during a renaming can leave a folder without a ledger behind.
    ranked = [(not (above / each / LEDGER).exists(), each != name, each) for each in existing]
    return above / (min(ranked)[2] if ranked else name)


def folder_name(name: str, id: str) -> str:
    return f"{_repair(name).encode()[:_MAX_BYTES].decode(errors='ignore')}@{id}"


def file_name(name: str) -> str:
    return safe_name(name, _repair, max_bytes=_MAX_BYTES)


def artifact_name(run: RunInfo, name: str) -> str:
    """The same as `file_name`, with a warning: people look for an artifact by its folder."""
    return NameMap(run, _repair, max_bytes=_MAX_BYTES)(name)


def _repair(name: str) -> str:
    # TensorBoard takes whatever has "tfevents" in its name for an event file.
    return re.sub(r"[^\w .,=+-]|^[. ]|[. ]$", "_", name).replace("tfevents", "tf-events")
