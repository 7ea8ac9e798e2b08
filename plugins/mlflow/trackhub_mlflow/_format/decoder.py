"""An MLflow run as what a source yields, whichever kind of store it comes from."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import posixpath
import re
import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trackhub import Audio, Image, Table, Video
from trackhub.plugin import Input, Status
from trackhub.sources import Damage, End, File, FoundRun, Item, LeftOut, Params, Values
from trackhub_mlflow._format.names import ENVIRONMENT, ID, NAME, NOTE, PARENT, TABLES

MOST_BYTES = 64_000_000
DEEPEST = 50
REGISTERED = "versions in the model registry"
INPUT_MODELS = "links to input models"
CELLS = "table_images/"
_CLIPS = dict.fromkeys((".wav", ".mp3", ".flac", ".ogg", ".m4a"), Audio) | dict.fromkeys(
    (".gif", ".mp4", ".mov", ".webm", ".mkv", ".avi"), Video
)
SHOWN: dict[str, Any] = _CLIPS | dict.fromkeys((".png", ".jpg", ".jpeg"), Image)
MOST_SHOWN = 32
"""A folder with more pictures or clips than this is data, and not something to look at."""
_STATUSES: dict[str, Status] = {"FINISHED": "finished", "FAILED": "failed"}
_WORDS = {"True": True, "False": False, "None": None}
# What log_image(key=...) writes. The separators, and what stands for a slash, have changed over the releases.
IMAGE = re.compile(r"(.+)[+%]step[+%](\d+)[+%]timestamp[+%](\d+)[+%][\w-]+(\.png|[+%]compressed\.webp)")


class Point(NamedTuple):
    milliseconds: int
    step: int
    name: str
    value: float


class Folder(Protocol):
    """Artifacts, on this machine or behind a server. Paths are relative, and "" is the folder itself."""

    def names(self, path: str) -> list[str]:
        """Empty for a file, and for a path that is not there."""

    def read(self, path: str) -> bytes: ...

    def file(self, path: str, name: str, type: str) -> File | LeftOut: ...


@dataclass(kw_only=True)
class RunContents:
    id: str
    origin: Path | str
    experiment: str | None
    name: str
    status: str
    start: Any
    end: Any
    """In milliseconds, where they are numbers."""
    is_deleted: bool
    user: str
    tags: Mapping[str, str]
    contents: Callable[[], Iterable[Point | tuple[str, Folder] | Item]]
    """Points in any order, params, and folders: "" with the run's artifacts, and each model with its name."""


def found(run: RunContents, lookup: Callable[[str], RunContents | None]) -> FoundRun | LeftOut:
    if run.is_deleted:
        return LeftOut("deleted runs")
    if ID in run.tags:
        return LeftOut("runs that trackhub wrote")
    return _found(run, lookup, ())


def _found(run: RunContents, lookup: Callable[[str], RunContents | None], below: tuple[str, ...]) -> FoundRun:
    below, parent_id = (*below, run.id), run.tags.get(PARENT)
    parent = lookup(parent_id) if parent_id and parent_id not in below and len(below) < DEEPEST else None
    if parent and (parent.is_deleted or ID in parent.tags):
        parent = None
    facts = {"user": run.user} | {fact: run.tags[tag] for fact, tag in ENVIRONMENT.items() if tag in run.tags}
    return FoundRun(
        key=f"mlflow:{run.id}",
        read=lambda: _read(run, is_orphan=bool(parent_id and not parent)),
        format="MLflow",
        origin=run.origin,
        name=run.tags.get(NAME) or run.name or run.id[:8],
        project=run.experiment,
        tags=labels(run.tags),
        parent=_found(parent, lookup, below) if parent else None,
        note=run.tags.get(NOTE) or None,
        created=_seconds(run.start),
        environment={key: fact for key, fact in facts.items() if fact},
    )


def labels(tags: Mapping[str, str]) -> list[str]:
    own = ((key, value) for key, value in sorted(tags.items()) if not key.startswith("mlflow."))
    return [f"{key}={value}" if value else key for key, value in own]


def _read(run: RunContents, *, is_orphan: bool) -> Iterator[Item]:
    if is_orphan:
        yield LeftOut("links to a parent that is not imported")
    folders: list[tuple[str, Folder]] = []
    # Stores order points differently, and a nameless database sorts on disk what does not fit in memory.
    with contextlib.closing(sqlite3.connect("")) as sorter:
        sorter.execute("CREATE TABLE points (milliseconds, step, name, value)")
        try:
            for each in run.contents():
                if isinstance(each, Point):
                    sorter.execute("INSERT INTO points VALUES (?, ?, ?, ?)", each)
                elif isinstance(each, tuple):
                    folders.append(each)
                else:
                    yield each
        except Exception as error:
            # A part of a history could differ from the whole, and the next import would take it for another run.
            yield Damage(f"{run.origin}: the run {run.id} cannot be read: {error}")
            return
        query = "SELECT *, count(*) FROM points GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4"
        step = yield from _rows(sorter.execute(query))
    time = _seconds(run.end) or _seconds(run.start) or 0.0
    for name, folder in folders:
        yield from _guarded(run, name or "its artifacts", _artifacts(run, name, folder, step, time))
    yield End(_STATUSES.get(run.status, "killed"), _seconds(run.end))


def _rows(points: Iterable[tuple[int, int, str, float | None, int]]) -> Generator[Item, None, int]:
    """Returns the highest step."""
    at, highest = (0, 0.0), 0
    row: dict[str, float] = {}
    for milliseconds, step, name, value, count in points:
        if row and (at != (step, milliseconds / 1000) or name in row):
            yield Values(*at, row)
            row = {}
        # SQLite has NULL for NaN.
        at, row[name] = (step, milliseconds / 1000), math.nan if value is None else value
        highest = max(highest, step)
        if count > 1:
            yield LeftOut("exact repeats of a point", count - 1)
    if row:
        yield Values(*at, row)
    return highest


def point(name: Any, milliseconds: Any, step: Any, value: Any) -> Point:
    """Raises `ValueError` for fields that are no point."""
    try:
        result = Point(int(milliseconds), int(step), str(name), float(value))
    except (OverflowError, TypeError) as error:
        raise ValueError(error) from None
    if max(abs(result.milliseconds), abs(result.step)) >= 2**63:
        raise ValueError("a number is too large")
    return result


def dataset(fields: Mapping[str, Any]) -> Input:
    """`fields` are named as in MLflow's protocol. A dataset that was made in memory has no place of its own."""
    name, place = str(fields.get("name")), None
    with contextlib.suppress(ValueError, AttributeError):
        source = json.loads(str(fields.get("source")))
        place = next(filter(None, map(source.get, ("uri", "url", "path", "table_name"))), None)
    uri = str(place or f"{fields.get('source_type')}:{name}")
    return Input(name=name, type="dataset", uri=uri, digest=str(fields.get("digest") or "") or None)


def params(stored: Mapping[str, str]) -> Params:
    """MLflow keeps strings. One becomes a number, a bool or None if that is written the same way."""
    return Params({key: _typed(text) for key, text in stored.items()})


def _typed(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if repr(value := kind(text)) == text and abs(value) < 2**63:
                return value
    return _WORDS.get(text, text)


def _artifacts(run: RunContents, model: str, folder: Folder, step: int, time: float) -> Iterator[Item]:
    if model:
        yield folder.file("", model, "model")
        return
    for name in folder.names(""):
        inner = folder.names(name)
        images = [match for each in inner if (match := IMAGE.fullmatch(each))] if name == "images" else []
        if not images:
            yield folder.file(name, name, "model" if "MLmodel" in inner else "file")
            yield from _clips(run, folder, [f"{name}/{each}" for each in inner] or [name])
            continue
        for match in sorted(images, key=lambda match: (int(match[3]), int(match[2]), match[0])):
            read = functools.partial(folder.read, f"images/{match[0]}")
            yield from _guarded(run, match[0], image(match[0], read))
        for each in inner:
            if not IMAGE.fullmatch(each):
                yield folder.file(f"images/{each}", f"images/{each}", "file")
    for entry in listed_tables(run.tags):
        if entry["type"] == "table" and entry["path"].endswith(".json"):
            yield from _guarded(run, entry["path"], _table(folder, entry["path"], step, time))


def listed_tables(tags: Mapping[str, str]) -> list[dict[str, str]]:
    """An older server may have cut the list short, in the middle of an entry."""
    text = tags.get(TABLES, "[]")
    return list(json.loads(text if text.endswith("]") else text.rpartition("}")[0] + "}]"))


def _clips(run: RunContents, folder: Folder, paths: list[str]) -> Iterator[Item]:
    """A file has no step or time. It gets the run's first, which stay as they are when the run grows."""
    clips = [path for path in paths if posixpath.splitext(path)[1].lower() in _CLIPS]
    for path in clips if len(clips) <= MOST_SHOWN else ():
        yield from shown(path, functools.partial(folder.read, path), 0, _seconds(run.start) or 0.0)


def shown(path: str, read: Callable[[], bytes], step: int, time: float) -> Iterator[Item]:
    """Yield a file as a rich value. One that is too large, or not what its name says, is still stored as a file."""
    stem, suffix = posixpath.splitext(path)
    with contextlib.suppress(OSError, ValueError):
        if (value := SHOWN[suffix.lower()](read())).data:
            yield Values(step, time, {stem: value})


def image(file_name: str, read: Callable[[], Any]) -> Iterator[Item]:
    """Yield what `log_image(key=...)` has written, unless it is the preview."""
    if (match := IMAGE.fullmatch(file_name)) and match[4] == ".png":
        yield Values(int(match[2]), int(match[3]) / 1000, {re.sub("[#~]", "/", match[1]): Image(read())})


def _table(folder: Folder, path: str, step: int, time: float) -> Iterator[Item]:
    yield from table(path, folder.read(path), folder.read, step, time)


def table(path: str, data: bytes, read: Callable[[str], bytes], step: int, time: float) -> Iterator[Item]:
    """`read` gives the image that a cell names."""
    stored = json.loads(data)
    rows = [[_cell(cell, read) for cell in row] for row in stored["data"]]
    yield Values(step, time, {path.removesuffix(".json"): Table(rows, columns=stored["columns"])})


def _cell(cell: Any, read: Callable[[str], bytes]) -> Any:
    path = str(cell.get("filepath")) if isinstance(cell, dict) and cell.get("type") == "image" else ""
    if path.startswith(CELLS) and ".." not in path.split("/"):
        with contextlib.suppress(OSError, ValueError):
            return Image(read(path))
    return cell


def _guarded(run: RunContents, what: str, items: Iterator[Item]) -> Iterator[Item]:
    try:
        yield from items
    except Exception as error:
        yield Damage(f"{run.origin}: {what} of the run {run.id} cannot be read: {error}")


def _seconds(milliseconds: Any) -> float | None:
    try:
        return int(milliseconds) / 1000 or None
    except (OverflowError, TypeError, ValueError):
        return None
