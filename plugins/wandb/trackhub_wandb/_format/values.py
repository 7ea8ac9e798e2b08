"""W&B's JSON as plain data, and its rich values as trackhub's."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from trackhub import Audio, Histogram, Image, Table, Video
from trackhub.plugin import copy
from trackhub.sources import Damage, File, Item, LeftOut, Values

MOST_BYTES = 64_000_000
DEEPEST = 50
INTERNAL = frozenset({"_step", "_timestamp", "_runtime", "_wandb", "_client_id"})
STRINGS = "strings in the history, of which the summary has the last"
_MOST_BINS = 100_000
_PLAYED: dict[str, type[Audio | Video]] = {"audio-file": Audio, "video-file": Video}
FAULTS = (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError)
"""What data of an unexpected shape raises."""


def read_json(path: Path) -> Any:
    return json.loads(_content(path))


def read_text(path: Path) -> str:
    return _content(path).decode(errors="replace")


def key_of(item: Any) -> list[str]:
    """Old releases put a nested value whole under `key`. New ones give each leaf a `nested_key`."""
    return item.nested_key[:] or [item.key]


def value_of(item: Any) -> Any:
    """New releases give a row's plain values a field for each type."""
    if text := item.value_json:
        try:
            return msgspec.json.decode(text)
        except ValueError:
            return json.loads(text)  # `json` is several times slower, but reads NaN and Infinity.
    fields = {field.name: value for field, value in item.ListFields()}
    if "json" in fields:
        return json.loads(fields["json"])
    return next((fields[name] for name in ("number", "integer", "boolean", "text") if name in fields), None)


def put(tree: dict[str, Any], key: Sequence[str], value: Any, *, keep_statistics: bool = False) -> None:
    """`keep_statistics` leaves a summary's dict of the minimum or the like, which `define_metric()` asked for."""
    for part in key[:-1]:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    if not (keep_statistics and isinstance(old := tree.get(key[-1]), dict) and "_type" not in old):
        tree[key[-1]] = value


def drop(tree: Any, key: Sequence[str]) -> None:
    for part in key[:-1]:
        tree = tree.get(part) if isinstance(tree, dict) else None
    if isinstance(tree, dict):
        tree.pop(key[-1], None)


def leaves(tree: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A rich value, which is a dict with a `_type`, is one leaf. So is what lies too deep."""
    for key, value in tree.items():
        if isinstance(value, dict) and "_type" not in value and len(above) < DEEPEST:
            yield from leaves(value, (*above, key))
        else:
            yield (*above, key), value


def is_same(first: Any, second: Any) -> bool:
    return bool(first == second or (first != first and second != second))


def time_of(row: Mapping[str, Any]) -> float | None:
    time = row.get("_timestamp")
    return time if isinstance(time, (int, float)) and 0 < time < 1e11 else None


def is_sdks_own(artifact_type: str) -> bool:
    """Among these is a table's artifact, since the table is also in the history."""
    return artifact_type in ("run_table", "job") or artifact_type.startswith("wandb-")


def assemble(members: dict[str, Path], target: Path) -> None:
    for name, path in members.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy(path, target / name)


class RichValues:
    """Converts the rich values of one run, whose files lie below `files`.

    `place` names the run in messages. Without one they name no step either, so that a live run warns once.
    """

    def __init__(self, files: Path, inside: Callable[[Path], bool], place: Path | None = None) -> None:
        self.in_artifacts: dict[str, Path] = {}
        """The files of tables' artifacts that are at hand, by the address that a row gives."""
        self.newest_tables: dict[str, str] = {}
        """The addresses of those files by their names, since the rows of older releases can lack the address."""
        self._files = files
        self._inside = inside
        self._place = place

    def convert(self, name: str, value: dict[str, Any], step: int, time: float) -> list[Item]:
        try:
            return list(self._convert(name, value, step, time))
        except FAULTS as error:
            where = f"{self._place}: {name!r} at step {step}" if self._place else repr(name)
            return [Damage(f"{where} cannot be read: {error}")]

    def _convert(self, name: str, value: dict[str, Any], step: int, time: float) -> Iterator[Item]:
        if "_type" not in value:
            raise ValueError(f"it is nested more than {DEEPEST} deep")
        kind = value["_type"]
        if overlays := sum(key in value for key in ("masks", "boxes", "all_masks", "all_boxes")):
            yield LeftOut("masks and boxes on images", overlays)
        if kind == "histogram":
            yield _histogram(name, value, step, time)
        elif kind == "image-file":
            yield Values(step, time, {name: self._image(value["path"], value.get("caption"))})
        elif kind == "images/separated" and "filenames" in value:
            captions = dict(enumerate(value.get("captions") or ()))
            for index, path in enumerate(value["filenames"]):
                image = {"_type": "image-file", "path": path, "caption": captions.get(index)}
                yield from self.convert(f"{name}/{index}", image, step, time)
        elif kind in ("audio", "videos"):
            for index, each in enumerate(value[kind]):
                yield from self.convert(f"{name}/{index}", each, step, time)
        elif kind in ("table", "table-file", "incremental-table-file"):
            yield from self._table(name, value, step, time)
        elif played := self._played(value):
            yield Values(step, time, {name: played})
        elif str(kind).endswith("-file") and "path" in value:
            yield File(name=name, content=self._path(value["path"]), step=step, time=time)
        else:
            yield LeftOut(f"W&B values of the type {kind!s:.40}")

    def _table(self, name: str, value: dict[str, Any], step: int, time: float) -> Iterator[Item]:
        # The file in the run's folder has only a word in place of each image.
        newest = self.newest_tables.pop(f"{name}.table.json", None)
        address, append = str(value.get("artifact_path", newest)), value["_type"] == "incremental-table-file"
        if "data" not in value:
            value = read_json(self.in_artifacts.get(address) or self._path(value["path"]))
        artifact = "/".join(address.split("/")[:3])
        rows, lost = [list(row) for row in value["data"]], 0
        for row in rows:
            for column, cell in enumerate(row):
                if isinstance(cell, dict) and cell.get("_type") == "image-file":
                    path = self.in_artifacts.get(f"{artifact}/{cell['path']}", cell["path"])
                    row[column] = self._image(str(path), cell.get("caption"))
                elif isinstance(cell, dict) and "_type" in cell:
                    row[column], lost = f"[{cell['_type']}]", lost + 1
        if lost:
            yield LeftOut("rich values in tables, other than images", lost)
        yield Values(step, time, {name: Table(rows, columns=value["columns"], append=append)})

    def _played(self, value: dict[str, Any]) -> Audio | Video | None:
        """None also for a file that is too large or of a format that trackhub does not know."""
        if kind := _PLAYED.get(str(value["_type"])):
            with contextlib.suppress(ValueError):
                played = kind(_content(self._path(value["path"])), caption=value.get("caption") or None)
                return played if played.format else None
        return None

    def _image(self, path: str, caption: str | None) -> Image:
        return Image(_content(self._path(path)), caption=caption or None)

    def _path(self, given: str) -> Path:
        path = self._files / given.replace("\\", "/")
        if not self._inside(path):
            raise ValueError(f"the source has no file {given:.300}")
        return path


def _histogram(name: str, value: dict[str, Any], step: int, time: float) -> Item:
    counts, edges = value["values"], value.get("bins")
    if edges is None:
        packed = value["packedBins"]
        edges = [packed["min"] + index * packed["size"] for index in range(min(len(counts), _MOST_BINS) + 1)]
    # wandb.watch() makes bins of no width for a constant tensor.
    if len(edges) == len(counts) + 1 and len(set(edges)) < len(edges):
        return LeftOut("histograms with bins of no width")
    return Values(step, time, {name: Histogram.from_counts(counts, edges)})


def _content(path: Path) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES // 10**6} MB")
    return path.read_bytes()
