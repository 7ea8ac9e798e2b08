"""Rich values in W&B's own forms."""

from __future__ import annotations

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from trackhub import ConfusionMatrix, Curve, Histogram, Image, Table, Text
from trackhub.plugin import Media, RecordRejected, RunInfo


def native_value(run: RunInfo, media: Media, scratch: Path) -> Any:
    """Return None for a kind of value from a later release. `scratch` must last until the value is logged."""
    try:
        return _convert(run, media, scratch)
    except (TypeError, ValueError) as error:
        raise RecordRejected(f"W&B cannot take {media.name!r}: {error}") from error


def _convert(run: RunInfo, media: Media, scratch: Path) -> Any:
    value = media.value
    if isinstance(value, Image):
        path = scratch / f"image.{value.format}"
        path.write_bytes(value.data)
        return wandb.Image(str(path), caption=value.caption)
    if isinstance(value, Histogram):
        bins: Any = (list(value.counts), list(value.edges))
        return wandb.Histogram(np_histogram=bins)
    if isinstance(value, Text):
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(value.text)}</pre>'
        return wandb.Html(page, data_is_not_path=True)
    if isinstance(value, Table):
        _check_size(run, media, len(value.rows), wandb.Table.MAX_ARTIFACT_ROWS)
        return _table(value.columns, value.rows)
    if isinstance(value, Curve):
        _check_size(run, media, len(value.x), wandb.Table.MAX_ROWS)
        x, y = value.x_label, value.y_label + " (y)" * (value.y_label == value.x_label)
        return wandb.plot.line(
            _table([x, y], list(zip(value.x, value.y, strict=True))), x, y, title=media.name
        )
    if isinstance(value, ConfusionMatrix):
        return _confusion_matrix(run, media, value)
    return None


def _confusion_matrix(run: RunInfo, media: Media, matrix: ConfusionMatrix) -> Any:
    """The chart of `wandb.plot.confusion_matrix`, which itself takes only raw samples."""
    sparse = len(matrix.labels) ** 2 > wandb.Table.MAX_ROWS
    rows = [
        (actual, predicted, cell)
        for actual, cells in zip(matrix.labels, matrix.cells, strict=True)
        for predicted, cell in zip(matrix.labels, cells, strict=True)
        if cell or not sparse
    ]
    _check_size(run, media, len(rows), wandb.Table.MAX_ROWS)
    columns = ["Actual", "Predicted", "nPredictions"]
    fields = {column: column for column in columns}
    return wandb.plot_table("wandb/confusion_matrix/v1", _table(columns, rows), fields, {"title": media.name})


def _table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Any:
    data: Any = [list(row) for row in rows[: wandb.Table.MAX_ARTIFACT_ROWS]]
    try:
        return wandb.Table(columns=list(columns), data=data)
    except TypeError:
        # Only as a fallback: W&B cannot sort or plot the columns of such a table by type.
        return wandb.Table(columns=list(columns), data=data, allow_mixed_types=True)


def _check_size(run: RunInfo, media: Media, rows: int, limit: int) -> None:
    if rows > limit:
        run.warn(f"W&B shows only the first {limit:,} rows of {media.name!r}.")
