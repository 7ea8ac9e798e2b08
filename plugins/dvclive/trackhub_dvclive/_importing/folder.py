"""Reading one folder that DVCLive wrote."""

from __future__ import annotations

import hashlib
import heapq
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from trackhub import Image
from trackhub.sources import Damage, File, FoundRun, Item, LeftOut, Params, Summary, Values, read_yaml
from trackhub_dvclive._format import plots
from trackhub_dvclive._format.params import read_params
from trackhub_dvclive._format.series import Point, points

Layout = Literal["plots/metrics", "scalars", "."]
"""Where the series are: since 1.0, since 0.5, and before that."""
DEEPEST = 50
_FAULTS = (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError)


def files_below(folder: Path, inside: Callable[[Path], bool], *suffixes: str) -> Iterator[Path]:
    if inside(folder):
        for parent, folders, names in os.walk(folder):
            folders.sort()
            paths = (Path(parent, name) for name in sorted(names) if name.lower().endswith(suffixes))
            yield from filter(inside, paths)


def run_name(folder: Path) -> str:
    """Nearly every folder is called dvclive, so such a run takes the name of the folder above."""
    return (folder.name == "dvclive" and folder.parent.name) or folder.name


class LiveFolder:
    def __init__(self, folder: Path, layout: Layout, inside: Callable[[Path], bool]) -> None:
        self._folder = folder
        self._inside = inside
        self._is_old = layout != "plots/metrics"
        self._series = {
            path.relative_to(folder / layout).as_posix()[: -len(".tsv")]: path
            for path in files_below(folder / layout, inside, ".tsv")
        }
        self._metrics = folder.parent / f"{folder.name}.json" if self._is_old else folder / "metrics.json"
        self._params = folder / "params.yaml"
        self._texts = [path for path in (self._metrics, self._params) if inside(path) and path.is_file()]
        self._file_time = max(
            path.stat().st_mtime for path in [*self._series.values(), *self._texts] or [folder]
        )

    def find(self) -> FoundRun:
        firsts = [
            first
            for name, path in self._series.items()
            if (first := next((each for each in points(path, name) if isinstance(each, Point)), None))
        ]
        # The run is known by how it begins: a series that is added later begins later.
        timed = [first for first in firsts if first.time is not None]
        if timed:
            beginning: object = tuple(min(timed, key=lambda first: (first.time, first.name)))
        elif firsts:
            step = min(first.step for first in firsts)
            beginning = sorted(tuple(first) for first in firsts if first.step == step)
        else:
            beginning = [plots.content(path) for path in self._texts]
        return FoundRun(
            key=f"dvclive:{hashlib.sha256(ascii(beginning).encode()).hexdigest()}",
            read=self._read,
            format="DVCLive",
            origin=self._folder,
            name=run_name(self._folder),
            has_times=bool(timed),
            # Without times, a longer training with the same seed looks like the earlier one, grown.
            has_fixed_params=not timed,
        )

    def _read(self) -> Iterator[Item]:
        latest: dict[str, Point] = {}
        yield from self._rows(latest)
        step = max((point.step for point in latest.values()), default=0)
        time = max((point.time for point in latest.values() if point.time), default=self._file_time)
        if self._params in self._texts:
            yield from _guarded(self._params, lambda path: Params(read_params(path)))
        if self._metrics in self._texts:
            yield from _guarded(self._metrics, lambda path: _summary(plots.read_json(path), latest))
        yield from self._rich_values(step, time)
        yield from self._artifacts()

    def _rows(self, latest: dict[str, Point]) -> Iterator[Item]:
        def order(each: Point | Damage) -> tuple[int, float]:
            return (-1, 0) if isinstance(each, Damage) else (each.step, each.time or self._file_time)

        at = (0, 0.0)
        row: dict[str, Any] = {}
        for each in heapq.merge(*(points(path, name) for name, path in self._series.items()), key=order):
            if isinstance(each, Damage):
                yield each
                continue
            if row and (order(each) != at or each.name in row):
                yield Values(*at, row)
                row = {}
            at, row[each.name], latest[each.name] = order(each), each.value, each
        if row:
            yield Values(*at, row)

    def _rich_values(self, last_step: int, time: float) -> Iterator[Item]:
        top = self._folder if self._is_old else self._folder / "plots"
        images = []
        for path in files_below(top / "images", self._inside, *plots.IMAGES):
            inner = PurePosixPath(path.relative_to(top / "images").as_posix())
            name, step = plots.image_name(inner, step_first=self._is_old)
            images.append((last_step if step is None else step, name, path))
        for step, name, path in sorted(images):
            yield from _guarded(path, _value, name, step, time, lambda path: Image(plots.content(path)))
        for folder in [top / "plots"] if self._is_old else [top / "sklearn", top / "custom"]:
            for path in files_below(folder, self._inside, ".json"):
                name = path.relative_to(folder).with_suffix("").as_posix()
                yield from _guarded(path, _value, name, last_step, time, _plot)

    def _artifacts(self) -> Iterator[Item]:
        listed: list[Item] = []
        for folder in (self._folder, *self._folder.parents):
            if self._inside(folder / "dvc.yaml"):
                yield from _guarded(folder / "dvc.yaml", self._list_artifacts, listed)
        yield from listed
        taken = {each.content for each in listed if isinstance(each, File)}
        if self._inside(copies := self._folder / "artifacts") and copies.is_dir():
            for path in sorted(copies.iterdir()):
                if path not in taken and path.name != ".gitignore" and path.suffix != ".dvc":
                    yield File(name=path.name, content=path)

    def _list_artifacts(self, dvcyaml: Path, listed: list[Item]) -> None:
        def place(path: str) -> Path:
            return Path(os.path.normpath(dvcyaml.parent / path))

        entries = read_yaml(dvcyaml, version="1.2") or {}
        metrics = [place(each) for each in entries.get("metrics") or () if isinstance(each, str)]
        runs = {path.parent for path in metrics if path.name == "metrics.json"}
        for name, entry in (entries.get("artifacts") or {}).items():
            path = place(entry["path"])
            # Several runs can share a dvc.yaml, which does not say whose an artifact is.
            if runs != {self._folder} and not path.is_relative_to(self._folder):
                if self._folder in runs and not any(map(path.is_relative_to, runs)):
                    listed.append(LeftOut("artifacts of a dvc.yaml that several runs share"))
            elif not self._inside(path):
                listed.append(LeftOut("artifacts whose files are not in the source"))
            else:
                listed.append(File(name=name, content=path, **artifact_details(entry)))


def artifact_details(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the fields of an artifact in dvc.yaml into those of a `File`."""
    return {
        "type": entry.get("type") or "file",
        "aliases": list(entry.get("labels") or ()),
        "metadata": dict(entry.get("meta") or {}) | {key: entry[key] for key in ["desc"] if key in entry},
    }


def _guarded(path: Path, read: Callable[..., Item | None], *arguments: Any) -> Iterator[Item]:
    try:
        if item := read(path, *arguments):
            yield item
    except _FAULTS as error:
        yield Damage(str(error) if str(path) in str(error) else f"{path} cannot be read: {error}")


def _value(path: Path, name: str, step: int, time: float, convert: Callable[[Path], object]) -> Values:
    return Values(step, time, {name: convert(path)})


def _plot(path: Path) -> object:
    return plots.plot(plots.read_json(path))


def _summary(metrics: dict[str, Any], latest: dict[str, Point]) -> Summary:
    """metrics.json repeats each series' last value, or after a kill an older one, unless the script set another."""
    step = metrics.pop("step", 0)
    summary = {}
    for name, value in leaves(metrics):
        last = latest.get(name)
        if last and not isinstance(last.value, str):
            is_same = value == last.value or str(value) == str(last.value)
            if is_same or step < last.step:
                continue
        summary[name] = value
    return Summary(summary)


def leaves(tree: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if len(above) > DEEPEST:
        raise ValueError(f"it is nested more than {DEEPEST} deep")
    # A copy, since the thread of a captured script's system monitor can add to it.
    for key, value in list(tree.items()):
        if isinstance(value, dict):
            yield from leaves(value, (*above, str(key)))
        else:
            yield "/".join((*above, str(key))), value
