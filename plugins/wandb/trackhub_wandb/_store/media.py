"""Rich values in W&B's own forms."""

from __future__ import annotations

import hashlib
import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from trackhub import Audio, ConfusionMatrix, Curve, Histogram, Image, Table, Text, Video
from trackhub.plugin import Media, RecordRejected, RunInfo

# What W&B plays, by the suffix that it expects.
_VIDEO_SUFFIXES = {"gif": "gif", "mp4": "mp4", "webm": "webm", "ogv": "ogg"}


def native_value(run: RunInfo, media: Media, scratch: Path) -> Any:
    """Return None for a kind of value from a later release. `scratch` must last until the value is logged."""
    try:
        return _convert(run, media, scratch)
    except (TypeError, ValueError) as error:
        raise RecordRejected(f"W&B cannot take {media.name!r}: {error}") from error


def _convert(run: RunInfo, media: Media, scratch: Path) -> Any:
    value = media.value
    if isinstance(value, Image):
        return _image(value, scratch)
    # From a file, the SDK needs neither soundfile nor ffmpeg.
    if isinstance(value, Audio):
        return wandb.Audio(_file(value.data, value.format, scratch), value.sample_rate, value.caption)
    if isinstance(value, Video):
        return _video(value, scratch)
    if isinstance(value, Histogram):
        bins: Any = (list(value.counts), list(value.edges))
        return wandb.Histogram(np_histogram=bins)
    if isinstance(value, Text):
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(value.text)}</pre>'
        return wandb.Html(page, data_is_not_path=True)
    if isinstance(value, Table):
        _check_size(run, media, len(value.rows), wandb.Table.MAX_ARTIFACT_ROWS)
        rows: list[list[Any]] = [list(row) for row in value.rows]
        for (row, column), image in value.images.items():
            rows[row][column] = _image(image, scratch)
        return _table(value.columns, rows)
    if isinstance(value, Curve):
        _check_size(run, media, len(value.x), wandb.Table.MAX_ROWS)
        x, y = value.x_label, value.y_label + " (y)" * (value.y_label == value.x_label)
        return wandb.plot.line(
            _table([x, y], list(zip(value.x, value.y, strict=True))), x, y, title=media.name
        )
    if isinstance(value, ConfusionMatrix):
        return _confusion_matrix(run, media, value)
    return None


def _file(data: bytes, suffix: str, scratch: Path) -> str:
    path = scratch / f"{hashlib.sha256(data).hexdigest()[:20]}.{suffix}"
    path.write_bytes(data)
    return str(path)


def _image(image: Image, scratch: Path) -> Any:
    return wandb.Image(_file(image.data, image.format, scratch), caption=image.caption)


def _video(video: Video, scratch: Path) -> Any:
    played = _VIDEO_SUFFIXES.get(video.format)
    native = wandb.Video(_file(video.data, played or "mp4", scratch), caption=video.caption)
    if not played:
        # The SDK refuses any other suffix. W&B cannot play the file, but offers it for download.
        native._set_file(_file(video.data, video.format, scratch))  # noqa: SLF001
    return native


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
