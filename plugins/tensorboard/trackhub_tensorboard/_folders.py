"""Where a run's files go."""

from __future__ import annotations

import os
import re
from pathlib import Path

from trackhub.plugin import RunInfo, safe_name


def run_folder(root: Path, run: RunInfo) -> Path:
    """Return the folder that the run has, or else the one that it should get. Nothing is created."""
    above = run_folder(root, run.parent) if run.parent else root / file_name(run.project)
    # No id holds an "@". A resumed run may come with another name.
    suffix = f"@{run.id}"
    existing = [name for name in os.listdir(above) if name.endswith(suffix)] if above.is_dir() else []
    name = _repair(run.name).encode()[:120].decode(errors="ignore")
    return above / min(existing, key=lambda each: (each != name + suffix, each), default=name + suffix)


def file_name(name: str) -> str:
    return safe_name(name, _repair, max_bytes=120)


def _repair(name: str) -> str:
    # TensorBoard takes whatever has "tfevents" in its name for an event file.
    return re.sub(r"[^\w .,=+-]|^[. ]|[. ]$", "_", name).replace("tfevents", "tf-events")
