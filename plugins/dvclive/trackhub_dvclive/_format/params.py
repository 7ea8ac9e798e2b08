"""DVCLive's params.yaml."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trackhub.sources import read_yaml


def read_params(path: Path) -> dict[str, Any]:
    return dict(read_yaml(path, version="1.2") or {}) if path.exists() else {}
