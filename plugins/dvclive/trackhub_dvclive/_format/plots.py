"""DVCLive's images and plot files as rich values."""

from __future__ import annotations

import json
import math
from pathlib import Path, PurePosixPath
from typing import Any

from trackhub import ConfusionMatrix, Curve, Table

MOST_BYTES = 64_000_000
IMAGES = (".png", ".jpg", ".jpeg", ".gif")
LINES = (None, "linear", "simple", "smooth")
"""DVC's templates that draw a line."""
_CURVES = {
    "roc": ("fpr", "tpr"),
    "precision_recall": ("recall", "precision"),
    "det": ("fpr", "fnr"),
    "calibration": ("prob_pred", "prob_true"),
}


def content(path: Path) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES // 10**6} MB")
    return path.read_bytes()


def read_json(path: Path) -> Any:
    return json.loads(content(path))


def plot(data: Any) -> Curve | ConfusionMatrix | Table:
    if isinstance(data, dict):
        [(kind, rows)] = data.items()
        if kind not in _CURVES:
            return Table(rows)
        x, y = _CURVES[kind]
        return Curve([row[x] for row in rows], [row[y] for row in rows], x_label=x, y_label=y)
    if data and set(data[0]) == {"actual", "predicted"} and isinstance(data[0]["actual"], str):
        return ConfusionMatrix([row["actual"] for row in data], [row["predicted"] for row in data])
    return Table(data)


def line(
    rows: list[dict[str, Any]], x: str, y: object, x_label: str | None, y_label: str | None
) -> Curve | None:
    """Return a custom plot as a curve, if that loses none of its data."""
    if not (rows and isinstance(y, str)) or any(row.keys() != {x, y} for row in rows):
        return None
    if not all(
        isinstance(cell, int | float) and math.isfinite(cell) for row in rows for cell in row.values()
    ):
        return None
    return Curve(
        [row[x] for row in rows], [row[y] for row in rows], x_label=x_label or x, y_label=y_label or y
    )


def image_name(path: PurePosixPath, *, step_first: bool) -> tuple[str, int | None]:
    """The step is in the path as `<step>/<name>.png` before 1.0, and by custom as `<name>/<step>.png` since."""
    parts = list(path.with_suffix("").parts)
    at = 0 if step_first else -1
    step = int(parts.pop(at)) if len(parts) > 1 and parts[at].isdecimal() else None
    return "/".join(parts), step
