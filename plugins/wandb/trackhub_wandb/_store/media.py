"""Rich values in W&B's own forms: a cell in a row, and mostly a file that the cell names.

The SDK's classes would have the run upload the file, ahead of its exit code and without saying whether it arrived.
"""

from __future__ import annotations

import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import wandb

from trackhub import Audio, ConfusionMatrix, Curve, Histogram, Image, Table, Text, Video
from trackhub.plugin import Media, RecordRejected, RunInfo, require_room
from trackhub_wandb._format.names import media_file_name
from trackhub_wandb._sdk import artifacts

# W&B plays a video only under the suffix that it expects.
_VIDEO_SUFFIXES = {"ogv": "ogg"}
_PAGE = (
    '<base target="_blank"><link rel="stylesheet" type="text/css" href="https://app.wandb.ai/normalize.css" />'
    '<meta charset="utf-8"><pre style="white-space: pre-wrap">{}</pre>'
)


class Packed(NamedTuple):
    """A rich value in W&B's form. Every delivery makes the same, so file and row can come from two processes."""

    cell: dict[str, Any]
    data: bytes | None = None
    """For the file that the cell's "path" names."""
    table: Any = None
    """The artifact from which W&B draws a table or a chart."""
    chart: Any = None


def pack(run: RunInfo, wandb_id: str, media: Media, tables: Path) -> Packed | None:
    """Return None for a kind of value from a later release. A table's artifact has its files below `tables`."""
    try:
        return _Packer(run, wandb_id, media, tables).pack()
    except (TypeError, ValueError) as error:
        raise RecordRejected(f"W&B cannot take {media.name!r}: {error}") from error


class _Packer:
    def __init__(self, run: RunInfo, wandb_id: str, media: Media, tables: Path) -> None:
        self._run, self._id, self._media, self._tables = run, wandb_id, media, tables
        self._name = media_file_name(media.name)

    def pack(self) -> Packed | None:
        match value := self._media.value:
            case Image():
                size = {"format": value.format, "width": value.width, "height": value.height}
                return self._file("image", "images", value.data, value.format, caption=value.caption, **size)
            case Audio():
                return self._file("audio", "audio", value.data, value.format, caption=value.caption)
            case Video():
                suffix = _VIDEO_SUFFIXES.get(value.format, value.format)
                return self._file("video", "videos", value.data, suffix, caption=value.caption)
            case Text():
                return self._file("html", "html", _PAGE.format(html.escape(value.text)).encode(), "html")
            case Histogram():
                bins: Any = (list(value.counts), list(value.edges))
                return Packed(wandb.Histogram(np_histogram=bins).to_json())
            case Table():
                self._check_size(len(value.rows), wandb.Table.MAX_ARTIFACT_ROWS)
                return self._table(value.columns, value.rows, value.images)[0]
            case Curve():
                x, y = value.x_label, value.y_label + " (y)" * (value.y_label == value.x_label)
                self._check_size(len(value.x), wandb.Table.MAX_ROWS)
                packed, table = self._table([x, y], list(zip(value.x, value.y, strict=True)), {})
                return packed._replace(chart=wandb.plot.line(table, x, y, title=self._media.name))
            case ConfusionMatrix():
                return self._confusion_matrix(value)
        return None

    def _file(self, kind: str, folder: str, data: bytes, suffix: str, **facts: Any) -> Packed:
        sha256 = hashlib.sha256(data).hexdigest()
        path = f"media/{folder}/{self._name}_{self._media.step}_{sha256[:20]}.{suffix}"
        cell = {"_type": f"{kind}-file", "path": path, "sha256": sha256, "size": len(data)}
        return Packed(cell | {key: fact for key, fact in facts.items() if fact is not None}, data)

    def _confusion_matrix(self, matrix: ConfusionMatrix) -> Packed:
        """The chart of `wandb.plot.confusion_matrix`, which itself takes only raw samples."""
        sparse = len(matrix.labels) ** 2 > wandb.Table.MAX_ROWS
        rows = [
            (actual, predicted, cell)
            for actual, cells in zip(matrix.labels, matrix.cells, strict=True)
            for predicted, cell in zip(matrix.labels, cells, strict=True)
            if cell or not sparse
        ]
        self._check_size(len(rows), wandb.Table.MAX_ROWS)
        columns = ["Actual", "Predicted", "nPredictions"]
        packed, table = self._table(columns, rows, {})
        fields, title = {column: column for column in columns}, {"title": self._media.name}
        return packed._replace(chart=wandb.plot_table("wandb/confusion_matrix/v1", table, fields, title))

    def _table(
        self, columns: Sequence[str], rows: Sequence[Sequence[Any]], images: Mapping[tuple[int, int], Image]
    ) -> tuple[Packed, Any]:
        artifact = artifacts.table_artifact(f"run-{self._id}-{self._name}")
        cells: Any = [list(row) for row in rows[: wandb.Table.MAX_ARTIFACT_ROWS]]
        added: dict[str, Path] = {}
        for (row, column), image in images.items():
            if row < len(cells):
                name = f"media/images/{hashlib.sha256(image.data).hexdigest()[:20]}.{image.format}"
                added[name] = added.get(name) or self._add(artifact, name, self._tables / name, image.data)
                cells[row][column] = wandb.Image(str(added[name]), caption=image.caption)
        try:
            table = wandb.Table(columns=list(columns), data=cells)
        except TypeError:
            # Only as a fallback: W&B cannot sort or plot the columns of such a table by type.
            table = wandb.Table(columns=list(columns), data=cells, allow_mixed_types=True)

        whole, name = json.dumps(table.to_json(artifact), sort_keys=True).encode(), f"{self._name}.table.json"
        own_id, series_id = artifacts.fix_ids(
            artifact, f"{self._id} {self._name} {self._media.step} ".encode() + whole
        )
        self._add(artifact, name, self._tables / own_id[:16] / name, whole)
        head = {"columns": list(columns), "data": cells[: wandb.Table.MAX_ROWS]}
        packed = self._file(
            "table",
            "table",
            json.dumps(
                head, default=lambda image: "Image", ensure_ascii=False, separators=(",", ":")
            ).encode(),
            "table.json",
            ncols=len(columns),
            nrows=len(cells),
            artifact_path=f"wandb-client-artifact://{own_id}/{name}",
            _latest_artifact_path=f"wandb-client-artifact://{series_id}:latest/{name}",
        )
        return packed._replace(table=artifact), table

    def _add(self, artifact: Any, name: str, path: Path, data: bytes) -> Path:
        write_file(path, data)
        # The defaults of `policy` and `skip_cache` would each make a copy in the home folder.
        artifact.add_file(str(path), name, policy="immutable", skip_cache=True)
        return path

    def _check_size(self, rows: int, limit: int) -> None:
        if rows > limit:
            self._run.warn(f"W&B shows only the first {limit:,} rows of {self._media.name!r}.")


def write_file(path: Path, data: bytes) -> None:
    require_room(path, len(data))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
