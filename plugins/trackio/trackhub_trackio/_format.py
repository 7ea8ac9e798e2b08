"""The one reader of trackio's folder, for read-back, import and capture alike. It does not need trackio.

Each project is an SQLite file. A row of its table `metrics` has one call's values as JSON, and media are files.
"""

from __future__ import annotations

import json
import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from trackhub import Audio, Histogram, Image, Table, Text, Video
from trackhub.plugin import copy
from trackhub.sources import Damage, File, LeftOut, is_inside
from trackhub_trackio._destination import project_name

LAYOUT = 2
"""The layout of trackio's databases that this package knows."""
OWN_MARK = "trackhub/id"
"""The key in the config of each run that trackhub wrote."""
MEDIA = {"trackio.image": Image, "trackio.audio": Audio, "trackio.video": Video}
_RESERVED = {"project", "run", "timestamp", "step", "time", "metrics"}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_LEFT_OUT = {"trackio.html": "HTML pages and figures", "trackio.object3d": "3D objects"}


def stored_name(name: str) -> str:
    """trackio's rows have fields of their own, and `trackio.log()` renames a value in this way."""
    return f"__{name}" if name in _RESERVED or name.startswith("__") else name


def logged_name(stored: str) -> str:
    return stored[2:] if stored == stored_name(stored[2:]) and stored.startswith("__") else stored


def number(value: Any) -> Any:
    """JSON has no NaN or infinity, so trackio stores those as text."""
    return float(value) if value in _NOT_FINITE else value


def seconds(timestamp: str) -> float:
    time = datetime.fromisoformat(timestamp.replace("Z", "+00:00"))
    return (time if time.tzinfo else time.replace(tzinfo=timezone.utc)).timestamp()


def timestamp(time: float) -> str:
    return datetime.fromtimestamp(time, timezone.utc).isoformat(timespec="microseconds")


def storable(value: Any) -> Any:
    """The reverse of `number()`, at any depth."""
    if isinstance(value, Mapping):
        return {key: storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(storable, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def layout(db: sqlite3.Connection) -> int:
    """trackio's `SCHEMA_VERSION` when it last upgraded this database, or 0 from before it had one."""
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def blob(project: str, digest: str) -> str:
    """Where an artifact's file lies in trackio's folder."""
    return f"artifacts/{project_name(project)}/blobs/sha256/{digest[:2]}/{digest}"


def member(artifact: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"its file {name!r} lies outside of it")
    return artifact / name


def alert_text(title: str, text: str | None) -> str:
    return f"{title}\n{text}" if text else str(title)


def params(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keys that begin with an underscore are trackio's own, such as `_Group`."""
    return {key: value for key, value in config.items() if not str(key).startswith("_")}


def select(db: sqlite3.Connection, table: str, run: str | None = None) -> Iterator[dict[str, Any]]:
    """A table's rows in the order written. Early releases had fewer tables, and knew a run only by its name."""
    columns = {row[1] for row in db.execute(f"PRAGMA table_info({table})")}
    key = "run_id" if "run_id" in columns else "run_name"
    if columns:
        where, values = ("", ()) if run is None else (f"WHERE {key} = ?", (run,))
        yield from map(dict, db.execute(f"SELECT * FROM {table} {where} ORDER BY id", values))


def config(db: sqlite3.Connection, run: str) -> dict[str, Any]:
    return next((json.loads(row["config"]) for row in select(db, "configs", run)), {})


def system_values(sample: Mapping[str, Any], counts: Counter[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """trackio gives system metrics no step, so each series counts its own samples."""
    by_step: dict[int, dict[str, Any]] = {}
    for name, value in sample.items():
        by_step.setdefault(counts[name], {})[f"system/{name}"] = number(value)
        counts[name] += 1
    yield from by_step.items()


class Folder:
    """Turns what trackio has stored into trackhub's values."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def values(self, stored: Mapping[str, Any], note: Callable[[LeftOut | Damage], object]) -> dict[str, Any]:
        values = {}
        for name, value in stored.items():
            try:
                decoded = self._value(value)
            except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
                decoded = Damage(f"{self.path}: a value of {name!r} cannot be read: {error}")
            if isinstance(decoded, LeftOut | Damage):
                note(decoded)
            else:
                values[name] = decoded
        return values

    def artifact(self, project: str, manifest: list[Any], **details: Any) -> Iterator[File | LeftOut]:
        digests = {each["path"]: each["digest"] for each in manifest if "ref" not in each}

        def write(target: Path) -> None:
            for name, digest in digests.items():
                is_alone = len(digests) == 1 and "/" not in name
                copy(self.file(blob(project, digest)), target if is_alone else member(target, name))

        if len(digests) < len(manifest):
            yield LeftOut("references to outside files", len(manifest) - len(digests))
        if digests:
            yield File(content=write, stamp=json.dumps(digests), **details)

    def file(self, name: str) -> Path:
        if not is_inside(self.path, self.path / name):
            raise ValueError(f"the folder has no file {name}")
        return self.path / name

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict) and "_type" not in value:
            return {key: self._value(each) for key, each in value.items()}
        if not isinstance(value, dict):
            return number(value) if isinstance(value, str) else value
        kind = value["_type"]
        if kind in MEDIA:
            return MEDIA[kind](self.file(f"media/{value['file_path']}"), caption=value.get("caption"))
        if kind == "trackio.histogram" and value["values"]:
            return Histogram.from_counts(value["values"], value["bins"])
        if kind == "trackio.markdown":
            return Text(value["_value"])
        if kind == "trackio.table" and value["_value"]:
            return Table([{str(key): self._cell(row[key]) for key in row} for row in value["_value"]])
        return LeftOut(_LEFT_OUT.get(kind, "empty or unknown rich values"))

    def _cell(self, cell: Any) -> Any:
        is_image = isinstance(cell, dict) and cell.get("_type") == "trackio.image"
        return self._value(cell) if is_image or isinstance(cell, str) else cell
