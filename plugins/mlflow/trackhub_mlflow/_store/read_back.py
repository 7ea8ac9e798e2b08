"""What MLflow holds for a run, for `trackhub verify`."""

from __future__ import annotations

import contextlib
import functools
import json
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from mlflow.entities import Run

from trackhub import TrackhubError
from trackhub.plugin import NameMap, ReadBack, RunInfo, Status, digest, flatten, safe_name
from trackhub_mlflow._destination import Settings
from trackhub_mlflow._format import earlier, names, pointers, tags, uris
from trackhub_mlflow._format.pointers import Pointer
from trackhub_mlflow._store import (
    artifacts,
    axes,
    description,
    inputs,
    keys,
    logged_models,
    logs,
    media,
    overflow,
    params,
    summary,
)
from trackhub_mlflow._store.files import Entry, Files
from trackhub_mlflow._store.opening import Store


def _reader(settings: Settings, info: RunInfo) -> _Reader | None:
    if not uris.exists(settings.tracking_uri):
        return None
    store = Store(settings)
    run = store.find(info)
    return _Reader(store, info, run) if run and run.info.lifecycle_stage == "active" else None


def fetch(settings: Settings, info: RunInfo, name: str, slot: str | None, target: Path) -> bool:
    reader = _reader(settings, info)
    return reader is not None and reader.fetch(name, slot, target)


def read_back(settings: Settings, info: RunInfo) -> ReadBack | None:
    if (reader := _reader(settings, info)) is None:
        return None
    store, run = reader.store, reader.run
    name = info.name if run.info.run_name == names.run_name(info.name) else run.info.run_name
    status = run.info.status.lower()
    joined = run.info.run_id == settings.run_id and settings.joined
    limits = {"no-rewind", "no-old-files"} | (set() if store.is_file_store else {"no-infinity", "no-repeats"})
    series, latest_time = reader.series()
    return ReadBack(
        series=series,
        latest_time=latest_time,
        params=reader.params(),
        status=None if joined else status if status in get_args(Status) else "running",
        summary=reader.summary(),
        media=reader.media(),
        **reader.axes_and_tables(),
        artifacts=reader.artifacts,
        versions=reader.versions(),
        limits=frozenset(limits),
        # A run that the user made has the user's name.
        name=None if run.info.run_id == settings.run_id else name,
        tags=reader.labels(),
        note=reader.note(),
        inputs=inputs.stored(run),
        **reader.texts(),
    )


class _Reader:
    def __init__(self, store: Store, info: RunInfo, run: Run) -> None:
        self.store = store
        self._info = info
        self.run = run
        self._files = Files(run.info.artifact_uri, store.uri)
        self._tags = earlier.converted(run.data.tags, names.OLD_TAG_LENGTH)
        if tags.HAS_OVERFLOW in self._tags:
            self._tags |= overflow.read(self._json_in(overflow.FOLDER))
        self._claimed = keys.claimed(tags.entries(self._tags, tags.NOTES))
        self._original = NameMap(info, names.repair_key).original

    def series(self) -> tuple[dict[str, list[tuple[int, float]]], float | None]:
        """Return the points by name, and the time of the latest."""
        series, latest = {}, 0
        for key in self.run.data.metrics:
            if not (self._is_summary(key) or (name := self._name("series", key)).startswith(axes.PREFIX)):
                history = self.store.client.get_metric_history(self.run.info.run_id, key)
                series[name] = [(point.step, point.value) for point in history]
                latest = max([latest, *(point.timestamp for point in history)])
        return series, latest / 1000 or None

    def _is_summary(self, key: str) -> bool:
        return key.startswith(names.SUMMARY) or ("summary", key) in self._claimed

    def _name(self, kind: keys.Kind, key: str) -> str:
        bare = key.removeprefix(names.SUMMARY) if kind == "summary" else key
        return self._claimed.get((kind, key)) or self._original(bare)

    def labels(self) -> list[str]:
        return list(map(self._original, description.stored_labels(self._tags).values()))

    def note(self) -> str:
        return self._in_full({"note": self._tags.get(names.NOTE, "")}, description.FOLDER)["note"]

    def texts(self) -> dict[str, Any]:
        # These files are optional, so `verify` goes on if the artifact store cannot be reached.
        with contextlib.suppress(TrackhubError):
            return logs.read(self._files)
        return {}

    def params(self) -> dict[str, Any]:
        limits = self.store.limits
        texts = {
            key: self._tags.get(params.changed_tag(key, limits), text)
            for key, text in self.run.data.params.items()
        }
        found: dict[str, Any] = {}
        for file in self._json_in(params.OVERFLOW) if tags.HAS_OVERFLOW in self._tags else ():
            found |= file
        found |= self._in_full(texts, params.FOLDER)
        return {self._name("param", key): value for key, value in found.items()}

    def summary(self) -> dict[str, float | str]:
        texts = {key: text for key, text in self._tags.items() if self._is_summary(key)}
        return {
            self._name("summary", key): value
            for key, value in (self.run.data.metrics | self._in_full(texts, summary.FOLDER)).items()
            if self._is_summary(key)
        }

    def axes_and_tables(self) -> dict[str, Any]:
        tables = media.table_digests(self._files) if names.TABLES in self._tags else {}
        return {"axes": axes.stored(self._tags), "tables": tables}

    def media(self) -> list[tuple[str, int]]:
        try:
            return [(self._original(each.name), each.step) for each in media.stored(self._files)]
        except Exception:
            # A run without files can be checked although its artifact store is out of reach.
            if media.has_any(self._tags):
                raise
            return []

    @functools.cached_property
    def artifacts(self) -> dict[tuple[str, str | None], str | None]:
        found: dict[tuple[str, str | None], str | None] = {}
        for pointer in pointers.current(self._tags):
            if entry := self._entry(pointer):
                names_are_lost = pointer.renamed_inside and not self._info.state.get("renamed")
                found[pointer.name, pointer.slot] = (
                    None if names_are_lost else self._digest(pointer.path, entry, pointer.is_pristine)
                )
        return found

    def versions(self) -> dict[str, list[str | None]]:
        """The store is asked and not the tags, since a kill can come between an upload and its tag."""
        newest = [each for each in pointers.current(self._tags) if not each.slot]
        try:
            folders = [*self._files.entries("models"), *self._files.entries("versions")]
        except Exception:
            if newest:
                raise
            return {}
        found = {name: [content] for (name, slot), content in self.artifacts.items() if not slot}
        originals = {
            safe_name(each.name, names.repair_file_name, max_bytes=artifacts.NAME_BYTES): each.name
            for each in newest
        }
        tagged = {each.path for each in newest}
        for folder in folders:
            name = originals.get(stored := posixpath.basename(folder)) or self._original(stored)
            for version in filter(artifacts.is_version, self._files.entries(folder)):
                kept = (each for each in self._files.entries(version).items() if each[0] not in tagged)
                for path, entry in kept:
                    # An older version has no pointer to say whether such files were logged with it.
                    inner = self._files.below(path) if entry.is_folder else ()
                    guesses = {False, any(map(logged_models.is_left_by_loading, inner))}
                    found.setdefault(name, []).extend(self._digest(path, entry, each) for each in guesses)
        return found

    def fetch(self, name: str, slot: str | None, target: Path) -> bool:
        for pointer in pointers.current(self._tags):
            if (pointer.name, pointer.slot) == (name, slot) and (entry := self._entry(pointer)):
                self._download(pointer.path, entry, target, pointer.is_pristine)
                return True
        return False

    def _entry(self, pointer: Pointer) -> Entry | None:
        """Most stores keep no empty folder."""
        return self._files.entry(pointer.path) or (
            Entry(is_folder=True, size=None) if pointer.is_empty else None
        )

    def _digest(self, path: str, entry: Entry, is_pristine: bool) -> str:
        with tempfile.TemporaryDirectory(prefix="trackhub-") as scratch:
            return digest(self._download(path, entry, Path(scratch, "stored"), is_pristine))

    def _download(self, path: str, entry: Entry, target: Path, is_pristine: bool) -> Path:
        if not entry.is_folder:
            return self._files.fetch(path, entry, target)
        target.mkdir()
        for inner, file in self._files.below(path).items():
            if is_pristine and logged_models.is_left_by_loading(inner):
                continue
            parts = map(self._original, posixpath.relpath(inner, path).split("/"))
            # The state has come from disk, and must not lead out of the folder.
            self._files.fetch(
                inner, file, Path(target, *(part.replace("/", "_") for part in parts if part != ".."))
            )
        return target

    def _in_full(self, texts: Mapping[str, str], folder: str) -> dict[str, str]:
        """Replace each shortened text by the whole, if that is in a file of the folder."""
        marks = {key: mark for key, text in texts.items() if (mark := names.mark_in(text))}
        values = (str(value) for each in self._json_in(folder) for value in flatten(each).values())
        whole = {names.mark(text): text for text in values} if marks else {}
        return {key: whole.get(marks.get(key, ""), text) for key, text in texts.items()}

    def _json_in(self, folder: str) -> Iterator[dict[str, Any]]:
        for path, entry in sorted(self._files.entries(folder).items()):
            if path.endswith(".json"):
                yield json.loads(self._files.read(path, entry))
