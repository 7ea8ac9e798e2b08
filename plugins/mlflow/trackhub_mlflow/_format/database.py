"""Runs in an SQLite file, read by SQL from a copy.

MLflow's client would upgrade an old schema in place, and even a reader puts files beside a database in WAL mode.
"""

from __future__ import annotations

import contextlib
import math
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackhub.sources import Damage, FoundRun, Item, LeftOut, open_database_copy
from trackhub_mlflow._format import decoder
from trackhub_mlflow._format.decoder import Folder, Point, RunContents
from trackhub_mlflow._format.local_artifacts import ELSEWHERE, Inside, LocalFolder, is_below, locate

SUFFIXES = (".db", ".sqlite", ".sqlite3")
COMPANIONS = ("-wal", "-journal", "-shm")
_TABLES = {"experiments", "runs", "metrics", "params", "tags"}
_NOT_CARRIED = {"model_versions": "versions in the model registry", "trace_info": "traces"}


def is_mlflows(path: Path) -> bool:
    """A file that is named for MLflow counts even when it is damaged, so that the report names it."""
    if path.stem in ("mlflow", "mlruns"):
        return True
    # With `immutable`, SQLite takes no lock and writes no file beside the database.
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    with (
        contextlib.suppress(sqlite3.Error, ValueError),
        contextlib.closing(sqlite3.connect(uri, uri=True)) as db,
    ):
        return _tables(db) >= {*_TABLES, "alembic_version"}
    return False


def find(path: Path, inside: Inside) -> Iterator[FoundRun | LeftOut | Damage]:
    try:
        yield from _Database(path, inside).find()
    except (OSError, ValueError, sqlite3.Error) as error:
        yield Damage(f"{path} cannot be read: {error}")


class _Database:
    def __init__(self, path: Path, inside: Inside) -> None:
        self._path = path
        self._inside = inside
        self._db = open_database_copy(path, inside)
        self._tables = _tables(self._db)
        if missing := _TABLES - self._tables:
            raise ValueError(f"it has no table {min(missing)}" if self._tables else "it is empty")
        for table in ("metrics", "params", "tags"):
            # Old schemas have no such index, so reading each run would scan the whole table.
            with contextlib.suppress(sqlite3.Error):
                self._db.execute(f"CREATE INDEX IF NOT EXISTS index_{table}_run_uuid ON {table} (run_uuid)")

    def find(self) -> Iterator[FoundRun | LeftOut | Damage]:
        faults: list[Damage] = []
        experiments = {row.get("experiment_id"): row for row in self._rows("experiments", faults)}
        runs = {
            str(row.get("run_uuid")): self._stored(row, experiments.get(row.get("experiment_id"), {}))
            for row in self._rows("runs", faults)
        }
        yield from (decoder.found(run, runs.get) for run in runs.values())
        for table, kind in _NOT_CARRIED.items():
            if count := sum(1 for _ in self._rows(table, faults)):
                yield LeftOut(kind, count)
        yield from faults

    def _rows(self, table: str, faults: list[Damage], **where: str) -> Iterator[dict[str, Any]]:
        """Select every column, since the schemas differ in which they have."""
        if table not in self._tables:
            return
        condition = " AND ".join(f"{column} = :{column}" for column in where) or "1"
        try:
            yield from map(dict, self._db.execute(f"SELECT * FROM {table} WHERE {condition}", where))
        except (sqlite3.Error, ValueError) as error:
            faults.append(Damage(f"{self._path}: its table {table} cannot be read in full: {error}"))

    def _texts(self, table: str, id: str, faults: list[Damage]) -> dict[str, str]:
        return {
            str(row.get("key")): str(row.get("value") or "") for row in self._rows(table, faults, run_uuid=id)
        }

    def _stored(self, row: dict[str, Any], experiment: dict[str, Any]) -> RunContents:
        id = str(row.get("run_uuid"))
        faults: list[Damage] = []
        return RunContents(
            id=id,
            origin=self._path,
            experiment=str(experiment.get("name") or "") or None,
            name=str(row.get("name") or ""),
            status=str(row.get("status")),
            start=row.get("start_time"),
            end=row.get("end_time"),
            is_deleted="deleted" in (row.get("lifecycle_stage"), experiment.get("lifecycle_stage")),
            user=str(row.get("user_id") or ""),
            tags=self._texts("tags", id, faults),
            contents=lambda: self._contents(id, str(row.get("artifact_uri") or ""), list(faults)),
        )

    def _contents(
        self, id: str, uri: str, faults: list[Damage]
    ) -> Iterator[Point | tuple[str, Folder] | Item]:
        yield decoder.params(self._texts("params", id, faults))
        for row in self._rows("metrics", faults, run_uuid=id):
            value = math.nan if row.get("is_nan") else row.get("value")
            try:
                yield decoder.point(row.get("key"), row.get("timestamp"), row.get("step", 0), value)
            except ValueError:
                yield Damage(f"{self._path}: a point of {row.get('key')!r:.200} in the run {id} is damaged.")
        yield from self._folder("", uri, id)
        for model in self._rows("logged_models", faults, source_run_id=id):
            if model.get("lifecycle_stage") == "deleted":
                yield LeftOut("deleted models")
            else:
                name, place, model_id = (
                    str(model.get(key)) for key in ("name", "artifact_location", "model_id")
                )
                yield from self._folder(name, place, model_id)
        for link in self._rows("inputs", faults, destination_type="RUN", destination_id=id):
            for row in self._rows("datasets", faults, dataset_uuid=str(link.get("source_id"))):
                yield decoder.dataset({key.removeprefix("dataset_"): value for key, value in row.items()})
        for _ in self._rows("inputs", faults, source_type="RUN_INPUT", source_id=id):
            yield LeftOut(decoder.INPUT_MODELS)
        yield from faults

    def _folder(self, name: str, uri: str, id: str) -> Iterator[tuple[str, Folder] | LeftOut]:
        if top := locate(uri, id, self._path.parent, self._inside):
            yield name, LocalFolder(top, self._inside)
        elif not is_below(uri, self._path.parent):
            yield LeftOut(ELSEWHERE)


def _tables(db: sqlite3.Connection) -> set[str]:
    """Only plain tables count. A view or a virtual table would run a stranger's query."""
    return {
        row[0] for row in db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
    }
