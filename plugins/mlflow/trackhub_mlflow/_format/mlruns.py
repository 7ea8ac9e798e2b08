"""Runs in MLflow's file store, `mlruns/<experiment>/<run>/`. Its client would write there, so it is not used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackhub.sources import Damage, FoundRun, Item, LeftOut, read_yaml
from trackhub_mlflow._format import decoder
from trackhub_mlflow._format.decoder import Folder, Point, RunContents
from trackhub_mlflow._format.local_artifacts import ELSEWHERE, Inside, LocalFolder, content, locate

RUN_ID = re.compile(r"[0-9a-f]{32}")
LONGEST_LINE = 10_000
LONGEST_TEXT = 1_000_000
_STATUSES = {"3": "FINISHED", "4": "FAILED"}


def find(folder: Path, inside: Inside) -> FoundRun | LeftOut:
    def lookup(id: str) -> RunContents | None:
        if not RUN_ID.fullmatch(id):
            return None
        experiments = [folder.parent]
        if not inside(folder.parent / id) and inside(folder.parent.parent):
            experiments = sorted(folder.parent.parent.iterdir())
        return next((_RunFolder(each / id, inside).load() for each in experiments if inside(each / id)), None)

    return decoder.found(_RunFolder(folder, inside).load(), lookup)


def points(path: Path, name: str) -> Iterator[Point | Damage]:
    """A line has a time and a value, since 1.0 a step, and since 3.0 sometimes a dataset's name and digest."""
    number = 0
    with path.open("rb") as file:
        while line := file.readline(LONGEST_LINE):
            number += 1
            if not line.endswith(b"\n"):
                problem = "cut short" if len(line) < LONGEST_LINE else f"longer than {LONGEST_LINE:,} bytes"
                yield Damage(f"{path}, line {number}: it is {problem}.")
                while line and not line.endswith(b"\n"):
                    line = file.readline(LONGEST_LINE)
            elif fields := line.split():
                try:
                    milliseconds, value, step = [*fields, b"0"][:3]
                    yield decoder.point(name, milliseconds, step, value)
                except ValueError:
                    yield Damage(f"{path}, line {number}: it is no time, value and step.")
    if not number:
        yield Damage(f"{path} is empty.")


class _RunFolder:
    def __init__(self, folder: Path, inside: Inside) -> None:
        self._folder = folder
        self._inside = inside
        self._faults: list[Item] = []

    def load(self) -> RunContents:
        meta = self._meta(self._folder)
        if not meta and not self._faults:
            self._faults.append(Damage(f"{self._folder / 'meta.yaml'} is missing or empty."))
        experiment = self._meta(self._folder.parent)
        id = self._folder.name
        if not RUN_ID.fullmatch(id):
            id = str(meta.get("run_id") or meta.get("run_uuid") or id)
        stages = (meta.get("lifecycle_stage"), experiment.get("lifecycle_stage"))
        return RunContents(
            id=id,
            origin=self._folder,
            experiment=str(experiment.get("name") or "") or None,
            name=str(meta.get("run_name") or meta.get("name") or ""),
            status=_STATUSES.get(str(meta.get("status")), str(meta.get("status"))),
            start=meta.get("start_time"),
            end=meta.get("end_time"),
            is_deleted="deleted" in stages or self._folder.parent.parent.name == ".trash",
            user=str(meta.get("user_id") or ""),
            tags=self._texts("tags"),
            contents=lambda: self._contents(id, str(meta.get("artifact_uri") or "")),
        )

    def _contents(self, id: str, artifact_uri: str) -> Iterator[Point | tuple[str, Folder] | Item]:
        yield decoder.params(self._texts("params"))
        for name, path in self._files("metrics"):
            try:
                yield from points(path, name)
            except OSError as error:
                yield Damage(f"{path} cannot be read: {error.strerror}")
        own = LocalFolder(self._folder, self._inside)
        if own.names("artifacts"):
            yield "", LocalFolder(self._folder / "artifacts", self._inside)
        elif top := locate(artifact_uri, id, self._folder.parent.parent.parent, self._inside):
            yield "", LocalFolder(top, self._inside)
        elif not re.match(r"file:|[./]|[A-Za-z]:[\\/]|$|[^:]+$", artifact_uri):
            yield LeftOut(ELSEWHERE)
        for model in own.names("outputs"):
            yield self._model(model)
        for name in own.names("inputs"):
            link = self._meta(self._folder / "inputs" / name)
            dataset = self._folder.parent / "datasets" / str(link.get("source_id"))
            if link.get("source_type") != "DATASET":
                yield LeftOut(decoder.INPUT_MODELS)
            elif self._inside(dataset) and (fields := self._meta(dataset)):
                yield decoder.dataset(fields)
            else:
                yield LeftOut("datasets that are not in the source")
        yield from self._faults

    def _model(self, id: str) -> tuple[str, Folder] | LeftOut:
        folder = self._folder.parent / "models" / id
        meta = self._meta(folder)
        top: Path | None = folder / "artifacts"
        if not LocalFolder(folder, self._inside).names("artifacts"):
            base = self._folder.parent.parent.parent
            top = locate(str(meta.get("artifact_location")), id, base, self._inside)
        if meta.get("lifecycle_stage") == "deleted":
            return LeftOut("deleted models")
        return (str(meta.get("name") or id), LocalFolder(top, self._inside)) if top else LeftOut(ELSEWHERE)

    def _meta(self, folder: Path) -> dict[str, Any]:
        path = folder / "meta.yaml"
        try:
            meta = read_yaml(path) if self._inside(path) else None
        except ValueError as error:
            self._faults.append(Damage(str(error)))
            return {}
        if meta and not isinstance(meta, dict):
            self._faults.append(Damage(f"{path} cannot be read: it has no fields."))
        return meta if isinstance(meta, dict) else {}

    def _texts(self, kind: str) -> dict[str, str]:
        texts = {}
        for name, path in self._files(kind):
            try:
                texts[name] = content(path, LONGEST_TEXT).decode(errors="replace")
            except (OSError, ValueError) as error:
                self._faults.append(Damage(f"{path} cannot be read: {error}"))
        return texts

    def _files(self, kind: str) -> Iterator[tuple[str, Path]]:
        """A name with slashes is a file in folders."""
        top = self._folder / kind
        for parent, _, names in os.walk(top) if self._inside(top) else ():
            for path in (Path(parent, name) for name in sorted(names) if name != ".DS_Store"):
                if self._inside(path):
                    name = path.relative_to(top).as_posix()
                    yield os.fsencode(name).decode(errors="replace"), path
                else:
                    self._faults.append(LeftOut("links that lead out of the source"))
