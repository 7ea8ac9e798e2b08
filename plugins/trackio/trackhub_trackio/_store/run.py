"""Writing a run into a database that trackio has made, and reading it back.

The rows go in by SQL. trackio's own calls take no time and no folder, cannot delete a point, and upload wherever
its variables point. A test compares the rows with trackio's own.
"""

from __future__ import annotations

import hashlib
import html
import json
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from trackhub import Audio, ConfusionMatrix, Curve, Histogram, Image, Table, Text, Video
from trackhub.plugin import (
    Batch,
    Media,
    ReadBack,
    RunInfo,
    RunRefused,
    TextFiles,
    as_image,
    error_message,
    locked,
    require_room,
    safe_name,
    write_atomically,
)
from trackhub_trackio import _format, _sdk
from trackhub_trackio._format import timestamp
from trackhub_trackio._store.artifacts import Artifacts

_KINDS = frozenset(
    {"scalars", "params", "summary", "status", "artifacts"}
    | {"image", "audio", "video", "histogram", "table", "confusion_matrix", "curve", "text"}
)
# trackio has no status, summary, tags or note. In the config, its dashboard can filter and compare them.
_OWN, _SUMMARY, _PARAMS = "trackhub/", "trackhub/summary/", "trackhub/params/"
_PAGE = '<!DOCTYPE html><meta charset="utf-8"><pre style="white-space: pre-wrap">\n'
_BUSY_SECONDS = 30
_TEXTS = TextFiles()


class Store:
    def __init__(self, path: Path, run: RunInfo) -> None:
        self._path, self._run, self._name = path, run, run.name
        self._media = Path(path.stem, f"trackhub-{run.id}")
        self._bookmark_key = f"trackhub/{run.id}"
        _sdk.make_tables(path)

    def bookmark(self) -> str | None:
        with self.transaction() as db:
            found = db.execute("SELECT value FROM project_metadata WHERE key = ?", (self._bookmark_key,))
            return next((row["value"] for row in found), None)

    def add_batch(self, batch: Batch) -> None:
        with self.transaction() as db:
            if batch.rewind:
                step, until = batch.rewind
                db.execute(
                    "DELETE FROM metrics WHERE run_id = ? AND step > ? AND timestamp <= ?",
                    (self._run.id, step, timestamp(until)),
                )
            for row in batch.rows:
                self._add_row(db, row.id, row.step, row.time, row.values)
            # trackio hides the keys that begin with an underscore, and has some of its own.
            changes = {
                _PARAMS + key if key.startswith(("_", _OWN)) else key: _param(value)
                for key, value in batch.params.items()
            }
            changes |= {_SUMMARY + key: value for key, value in batch.summary.items()}
            self._configure(db, changes | ({f"{_OWN}status": batch.status} if batch.status else {}))
            db.execute("REPLACE INTO project_metadata VALUES (?, ?)", (self._bookmark_key, batch.bookmark))

    def add_media(self, media: Media) -> None:
        if stored := self._stored(media.value, str(media.id)):
            with self.transaction() as db:
                self._add_row(db, media.id, media.step, media.time, {media.name: stored})

    def add_alert(self, text: str, step: int, time: float) -> None:
        title, _, rest = text.partition("\n")
        self._add_alert((time, text), "warn", title, rest or None, step, time)

    def add_error(self, traceback: str, step: int, time: float) -> None:
        title = error_message(traceback).partition("\n")[0]
        self._add_alert(("error", self._run.started), "error", title, traceback, step, time)

    def set_provenance(self, packages: Sequence[str], diff: str | None) -> None:
        (folder := _files_folder(self._path, self._run.id)).mkdir(parents=True, exist_ok=True)
        for name, data in _TEXTS.for_provenance(packages, diff).items():
            if data:
                write_atomically(folder / name, data)
            else:
                (folder / name).unlink(missing_ok=True)

    def set_console(self, text: str, since: float) -> None:
        """trackio joins a run's files in the order of their names, so each machine's part has its own."""
        with self.transaction():
            (folder := _console_folder(self._path, self._name)).mkdir(parents=True, exist_ok=True)
            began = re.sub(r"[-:.]|\+.*", "", timestamp(since))
            write_atomically(
                folder / _console_name(self._run.id, began), text.encode(errors="backslashreplace")
            )

    def edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        with self.transaction() as db:
            if name != self._name:
                for table in ("metrics", "configs", "alerts", "run_artifact_links"):
                    db.execute(f"UPDATE {table} SET run_name = ? WHERE run_id = ?", (name, self._run.id))
                db.execute(
                    "UPDATE artifact_versions SET producer_run_name = ? WHERE producer_run_id = ?",
                    (name, self._run.id),
                )
                for file in _console_files(self._path, self._run.id, self._name):
                    (folder := _console_folder(self._path, name)).mkdir(parents=True, exist_ok=True)
                    file.replace(folder / file.name)
            self._name = name
            self._configure(db, {f"{_OWN}tags": list(tags)} | ({} if note is None else {f"{_OWN}note": note}))

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """The connection lasts only while trackio's lock is held, so that machines can share a network disk."""
        with locked(self._path.with_suffix(".lock")), closing(_connect(self._path)) as db, db:
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("BEGIN IMMEDIATE")
            # A newer trackio can upgrade the database in the middle of a run.
            if (layout := _format.layout(db)) != _format.LAYOUT:
                raise RunRefused(
                    f"{self._path} has trackio's layout {layout}, and this trackhub writes layout "
                    f"{_format.LAYOUT}. Upgrade trackhub."
                )
            # The user can rename or delete the run in the dashboard at any time.
            stored = next(_format.select(db, "configs", self._run.id), None)
            self._name = stored["run_name"] if stored else self._run.name
            if not stored:
                db.execute("DELETE FROM project_metadata WHERE key = ?", (self._bookmark_key,))
                self._configure(db, self._first_config())
            yield db
            # trackio lists only the runs that have a row, so an empty row stands in while there is no other.
            db.execute("DELETE FROM metrics WHERE log_id = ?", (f"{self._run.id}/empty",))
            if not db.execute("SELECT 1 FROM metrics WHERE run_id = ?", (self._run.id,)).fetchone():
                self._add_row(db, "empty", 0, self._run.created, {})

    def _add_alert(
        self, key: tuple[object, ...], level: str, title: str, text: str | None, step: int, time: float
    ) -> None:
        id = hashlib.sha256(repr((self._run.id, *key)).encode()).hexdigest()
        with self.transaction() as db:
            db.execute(
                "REPLACE INTO alerts (run_id, run_name, timestamp, step, level, title, text, alert_id)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (self._run.id, self._name, timestamp(time), step, level, title, text, id),
            )

    def _first_config(self) -> dict[str, Any]:
        run = self._run
        config = {
            "_Created": timestamp(run.created),
            "_Group": run.group or (run.parent.name if run.parent else None),
            "_Username": run.environment.get("user"),
            "_Command": run.environment.get("command"),
            _format.OWN_MARK: run.id,
            f"{_OWN}tags": list(run.tags),
            f"{_OWN}parent": run.parent and run.parent.id,
            f"{_OWN}forked_from": run.environment.get("forked_from"),
        }
        return {key: value for key, value in config.items() if value}

    def _configure(self, db: sqlite3.Connection, changes: Mapping[str, Any]) -> None:
        if changes:
            config = _encode({**_format.config(db, self._run.id), **changes})
            db.execute(
                "REPLACE INTO configs (run_id, run_name, config, created_at) VALUES (?, ?, ?, ?)",
                (self._run.id, self._name, config, timestamp(self._run.created)),
            )

    def _add_row(
        self, db: sqlite3.Connection, id: object, step: int, time: float, values: Mapping[str, Any]
    ) -> None:
        stored = _encode({_format.stored_name(name): value for name, value in values.items()})
        db.execute(
            "INSERT OR IGNORE INTO metrics (run_id, run_name, log_id, step, timestamp, metrics)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (self._run.id, self._name, f"{self._run.id}/{id}", step, timestamp(time), stored),
        )

    def _stored(self, value: object, file_stem: str) -> dict[str, Any] | None:
        """Write a rich value's files, and return what stands for it in a row."""
        if isinstance(value, ConfusionMatrix | Curve):
            value = as_image(value)
        if isinstance(value, Image | Audio | Video):
            # The dashboard's video player cannot play a GIF, but its gallery of images can.
            shown_as = Image if value.format == "gif" else type(value)
            kind = next(kind for kind, cls in _format.MEDIA.items() if issubclass(shown_as, cls))
            return self._file(kind, f"{file_stem}.{value.format}", value.data, value.caption)
        if isinstance(value, Histogram):
            return {"_type": "trackio.histogram", "bins": value.edges, "values": value.counts}
        if isinstance(value, Text):
            # The dashboard would take a report for Markdown, and cut a table's cell short.
            return self._file(
                "trackio.html", f"{file_stem}.html", f"{_PAGE}{html.escape(value.text)}".encode()
            )
        if isinstance(value, Table):
            rows: list[dict[str, Any]] = [dict(zip(value.columns, row, strict=True)) for row in value.rows]
            for (row, column), image in value.images.items():
                rows[row][value.columns[column]] = self._stored(image, f"{file_stem}-{row}-{column}")
            return {"_type": "trackio.table", "_value": rows}
        return None

    def _file(self, kind: str, name: str, data: bytes, caption: str | None = None) -> dict[str, Any]:
        (path := self._path.parent / "media" / self._media / name).parent.mkdir(parents=True, exist_ok=True)
        require_room(path, len(data))
        write_atomically(path, data)
        return {"_type": kind, "file_path": (self._media / name).as_posix(), "caption": caption}


def read_back(path: Path, run: str) -> ReadBack | None:
    if not path.exists():
        return None
    series: dict[str, list[tuple[int, float]]] = {}
    media, latest = [], None
    with closing(_connect(path)) as db:
        if not (stored := next(_format.select(db, "configs", run), None)):
            return None
        for row in _format.select(db, "metrics", run):
            for key, value in json.loads(row["metrics"]).items():
                name = _format.logged_name(key)
                if not isinstance(value, dict):
                    series.setdefault(name, []).append((row["step"], _format.number(value)))
                    latest = max(latest or "", row["timestamp"])
                elif "file_path" not in value or (path.parent / "media" / value["file_path"]).is_file():
                    media.append((name, row["step"]))
        errors = [row["text"] for row in _format.select(db, "alerts", run) if row["level"] == "error"]
        artifacts = Artifacts(path, run).read_back(db)
    config = _format.params(json.loads(stored["config"]))

    def below(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): each for key, each in config.items() if key.startswith(prefix)}

    console = b"".join(map(Path.read_bytes, _console_files(path, run, stored["run_name"])))
    own, packages = below(_OWN), _files_folder(path, run) / _TEXTS.packages
    return ReadBack(
        series=series,
        latest_time=_format.seconds(latest) if latest else None,
        media=media,
        params={key: each for key, each in config.items() if not key.startswith(_OWN)} | below(_PARAMS),
        summary={key: _format.number(each) for key, each in below(_SUMMARY).items()},
        status=own.get("status"),
        name=stored["run_name"],
        tags=own.get("tags", ()),
        note=own.get("note", ""),
        error=errors[-1] if errors else "",
        console=console.decode(errors="replace"),
        packages=packages.read_text(encoding="utf-8").splitlines() if packages.exists() else (),
        kinds=_KINDS,
        **artifacts,
    )


def fetch(database: Path, run: str, name: str, slot: str | None, path: Path) -> bool:
    if not database.exists():
        return False
    with closing(_connect(database)) as db:
        return Artifacts(database, run).fetch(db, name, slot, path)


def _files_folder(database: Path, run: str) -> Path:
    """The run's place among the project's files, where `trackio.save()` puts them."""
    return Path(database.parent, "media", database.stem, "files", f"trackhub-{run}")


def _console_folder(database: Path, run_name: str) -> Path:
    """trackio looks in the folder that has the run's name. For a name that is no such path, it shows no console."""
    parts = [
        safe_name(part, lambda part: re.sub(r"\0|^\.\.$", "_", part)) for part in run_name.split("/") if part
    ]
    return Path(database.parent, "media", database.stem, *parts)


def _console_name(run: str, began: str) -> str:
    return f"console-{began}-{hashlib.sha256(run.encode()).hexdigest()}-0000.log"


def _console_files(database: Path, run: str, run_name: str) -> list[Path]:
    return sorted(_console_folder(database, run_name).glob(_console_name(run, "*")))


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.as_uri()}?mode=rw", _BUSY_SECONDS, uri=True)
    db.row_factory = sqlite3.Row
    return db


def _encode(values: Mapping[str, Any]) -> bytes:
    return json.dumps(_format.storable(values), separators=(",", ":"), allow_nan=False).encode()


def _param(value: Any) -> Any:
    """A param with a NaN or an infinity is stored as its `str()`, which `trackhub verify` accepts."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return str(value)
    return value
