"""trackio as a source: finding its databases for `trackhub import`, and reading their runs."""

from __future__ import annotations

import json
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from types import ModuleType

from trackhub import hookimpl
from trackhub.sources import (
    Alert,
    Capture,
    Damage,
    FoundRun,
    Item,
    LeftOut,
    Params,
    Values,
    open_database_copy,
)
from trackhub_trackio import _format

_ARTIFACTS = """
    SELECT name, type, manifest, metadata, versions.created_at,
        (SELECT json_group_array(alias) FROM artifact_aliases WHERE artifact_version_id = versions.id) AS aliases
    FROM run_artifact_links AS links
    JOIN artifact_versions AS versions ON versions.id = links.artifact_version_id
    JOIN artifacts ON artifacts.id = versions.artifact_id
    WHERE links.run_id = ? AND direction = 'output' ORDER BY links.id
"""
_LATER_LAYOUT = "Its database is of a later trackio than this trackhub knows, so parts of it may be missing."


class TrackioSource:
    formats = ("trackio",)
    captures = ("trackio",)

    @hookimpl
    def on_import(self, module: ModuleType, capture: Capture) -> None:
        from trackhub_trackio._capture import TrackioCapture

        TrackioCapture(module, capture).attach()

    @hookimpl
    def find_in_folder(
        self, folder: Path, names: list[str], inside: Callable[[Path], bool]
    ) -> Iterator[FoundRun | LeftOut | Damage]:
        for name in [name for name in names if name.endswith(".db") and _is_trackios(folder / name)]:
            names[:] = [each for each in names if each not in (name, "media", "artifacts")]
            try:
                yield from _runs(open_database_copy(folder / name, inside), folder / name)
            except (OSError, ValueError, sqlite3.Error) as error:
                yield Damage(f"{folder / name} cannot be read: {error}")
        # On a network disk trackio appends to these files, and its dashboard moves the rows into the database.
        if "inbox" in names and any((folder / "inbox").glob("*/" + "[0-9]" * 8 + ".jsonl")):
            yield Damage(f"{folder / 'inbox'} has rows that are in no database yet. Run `trackio show` once.")


def _is_trackios(path: Path) -> bool:
    # As immutable, it is opened without a lock or a file beside it.
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as db:
        if {"run_name", "step", "metrics"} <= {row[1] for row in db.execute("PRAGMA table_info(metrics)")}:
            return True
    # A damaged database counts too, so that the report names it.
    return path.with_suffix(".lock").exists() and path.parent.name == "trackio"


def _runs(db: sqlite3.Connection, path: Path) -> Iterator[FoundRun | LeftOut]:
    # Only plain tables are read, since a view or a virtual table would run a stranger's query.
    db.executescript("DELETE FROM sqlite_master WHERE rootpage = 0; PRAGMA writable_schema = RESET")
    key = "run_id" if "run_id" in next(_format.select(db, "metrics"), ()) else "run_name"
    firsts = f"SELECT {key}, run_name, MIN(timestamp) FROM metrics GROUP BY 1 ORDER BY 3"
    for id, name, first in db.execute(firsts).fetchall():
        config = _format.config(db, id)
        if _format.OWN_MARK in config:
            yield LeftOut("runs that trackhub wrote")
            continue
        # Early releases gave no id to a run or a row. A later one adds the run's when it opens their database.
        has_own_id = re.fullmatch("[0-9a-f]{32}", id) and next(_format.select(db, "metrics", id)).get(
            "log_id"
        )
        by_name = f"trackio:{path.stem}/{name}/{first}"
        yield FoundRun(
            key=f"trackio:{id}" if has_own_id else by_name,
            key_before_upgrade=by_name,
            read=partial(_read, db, path, id),
            format="trackio",
            origin=path,
            name=name,
            project=path.stem,
            group=config.get("_Group"),
            created=_format.seconds(config.get("_Created") or first),
            environment={"command": config["_Command"]} if "_Command" in config else {},
            remarks=[_LATER_LAYOUT] if _format.layout(db) > _format.LAYOUT else [],
        )


def _read(db: sqlite3.Connection, path: Path, id: str) -> Iterator[Item]:
    folder, samples = _format.Folder(path.parent), Counter[str]()
    yield Params(_format.params(_format.config(db, id)))
    for table in ("metrics", "system_metrics"):
        for row in _format.select(db, table, id):
            notes: list[Item] = []
            try:
                time, stored = _format.seconds(row["timestamp"]), dict(json.loads(row["metrics"]))
            except (TypeError, ValueError):
                yield Damage(f"{path}: row {row['id']} of the table {table} is damaged.")
                continue
            if table == "metrics":
                named = {_format.logged_name(name): value for name, value in stored.items()}
                yield Values(row["step"], time, folder.values(named, notes.append))
            else:
                yield from (Values(step, time, each) for step, each in _format.system_values(stored, samples))
            yield from notes
    for row in _format.select(db, "alerts", id):
        yield Alert(
            _format.alert_text(row["title"], row["text"]), row["step"], _format.seconds(row["timestamp"])
        )
    if count := sum(1 for _ in _format.select(db, "traces", id)):
        yield LeftOut("traces", count)
    if any(_format.select(db, "run_artifact_links", id)):
        for name, type, manifest, metadata, created, aliases in db.execute(_ARTIFACTS, (id,)).fetchall():
            yield from folder.artifact(
                path.stem,
                json.loads(manifest),
                name=name,
                type=type,
                aliases=[alias for alias in json.loads(aliases) if alias != "latest"],
                metadata=json.loads(metadata or "{}"),
                time=_format.seconds(created),
            )
