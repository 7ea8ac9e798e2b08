"""A run file's records as what a source yields."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from trackhub.sources import Axes, Console, Damage, End, File, Item, LeftOut, Params, Summary, Values
from trackhub_wandb._format.fold import RunContents
from trackhub_wandb._format.names import is_plain_path, used_artifact
from trackhub_wandb._format.steps import Steps, whole
from trackhub_wandb._format.values import (
    FAULTS,
    INTERNAL,
    STRINGS,
    RichValues,
    assemble,
    is_same,
    is_sdks_own,
    leaves,
    time_of,
)

_LEFT_OUT = {"stats": "samples of system metrics", "alert": "alerts"}


class Placer:
    """Folds a file's records, and gives each value of its rows a step. `shift` is added to W&B's own `_step`."""

    def __init__(self, steps: Steps, shift: int = 0) -> None:
        self.contents = RunContents()
        self.steps = steps
        self.first_row: int | None = None
        self.last_row = -1
        """The first and the latest `_step`."""
        self.time = 0.0
        """Of the latest row."""
        self._shift = shift

    def place(self, record: Any) -> list[tuple[str, Any, int]]:
        """Return the name, value and step of all that the record has as a row."""
        if (tree := self.contents.add(record)) is None:
            if (metric := record.metric).step_metric:
                self.steps.define(metric.glob_name or metric.name, metric.step_metric)
            return []
        self.last_row = self.last_row + 1 if (own := whole(tree.get("_step"))) is None else own
        self.first_row = self.last_row if self.first_row is None else self.first_row
        self.time = time_of(tree) or self.time or self.contents.started
        row = {"/".join(key): value for key, value in leaves(tree) if key[0] not in INTERNAL}
        self.steps.follow(row)
        own = self.last_row + self._shift
        return [(name, value, self.steps.step(name, row, own)) for name, value in row.items()]


class Decoder:
    def __init__(self, folder: Path, inside: Callable[[Path], bool], placer: Placer) -> None:
        self._folder = folder
        self._inside = inside
        self._rich = RichValues(folder / "files", inside, folder)
        self._placer = placer
        self._contents = placer.contents
        self._latest: dict[str, Any] = {}
        self._step = 0
        self._time = 0.0

    def decode(self, record: Any) -> Iterator[Item]:
        contents, placed = self._contents, self._placer.place(record)
        self._time = max(self._time, self._placer.time, contents.started, contents.ended)
        if placed:
            yield from self._row(placed, self._placer.time)
        elif record.HasField("use_artifact"):
            yield used_artifact(record.use_artifact.name, record.use_artifact.type)
        elif kind := _LEFT_OUT.get(record.WhichOneof("record_type")):
            yield LeftOut(kind)
        # The lists are emptied as they fill, so that a long run needs no more memory than a short one.
        while contents.output:
            yield Console(contents.output.pop(0))
        while contents.artifacts:
            yield from self._artifact(contents.artifacts.pop(0))
        while contents.unreadable:
            yield Damage(f"{self._folder}: {contents.unreadable.pop(0)}")

    def finish(self) -> Iterator[Item]:
        """What is final only after the last record."""
        contents, summary = self._contents, {}
        yield Params({key: value for key, value in contents.config.items() if key != "_wandb"})
        for key, value in leaves(contents.summary):
            if key[0] in INTERNAL:
                continue
            # W&B repeats each series' last value in the summary.
            name = "/".join(key)
            if isinstance(value, dict):
                if name not in self._latest:
                    yield from self._rich.convert(name, value, self._step, self._time)
            elif not (name in self._latest and is_same(self._latest[name], value)):
                summary[name] = value
        yield Summary(summary)
        if axes := self._placer.steps.axes():
            yield Axes(axes)
        yield End(contents.status or "killed", self._time or None)

    def _row(self, placed: list[tuple[str, Any, int]], time: float) -> Iterator[Item]:
        by_step: dict[int, dict[str, Any]] = defaultdict(dict)
        for name, value, step in placed:
            self._step = max(self._step, step)
            if isinstance(value, str):
                yield LeftOut(STRINGS)
                continue
            self._latest[name] = value
            if isinstance(value, dict):
                yield from self._rich.convert(name, value, step, time)
            else:
                by_step[step][name] = value
        for step, values in by_step.items():
            yield Values(step, time, values)

    def _artifact(self, artifact: Any) -> Iterator[Item]:
        entries = list(artifact.manifest.contents)
        if artifact.type == "run_table" and len(entries) > 1 and all(map(self._is_here, entries)):
            address = f"wandb-client-artifact://{artifact.client_id}"
            self._rich.in_artifacts |= {f"{address}/{each.path}": Path(each.local_path) for each in entries}
            self._rich.newest_tables |= {each.path: f"{address}/{each.path}" for each in entries}
        elif artifact.type == "run_table" and len(entries) > 1:
            yield LeftOut("rich values of tables whose artifacts are not in the source", len(entries) - 1)
        if is_sdks_own(artifact.type):
            return
        if not entries or not all(map(self._is_here, entries)):
            yield LeftOut("artifacts whose files are not in the source")
            return
        try:
            metadata = dict(json.loads(artifact.metadata or "{}"))
        except FAULTS as error:
            metadata = {}
            yield Damage(f"{self._folder}: the metadata of {artifact.name!r} cannot be read: {error}")
        yield File(
            name=artifact.name,
            content=partial(assemble, {entry.path: Path(entry.local_path) for entry in entries}),
            stamp=artifact.digest,
            type=artifact.type,
            aliases=[alias for alias in artifact.aliases if alias != "latest"],
            metadata=metadata,
            step=self._step,
            time=self._time,
        )

    def _is_here(self, entry: Any) -> bool:
        """The digest is checked since a trainer overwrites its checkpoints."""
        path = Path(entry.local_path)
        if not (is_plain_path(entry.path) and path.is_absolute() and self._inside(path) and path.is_file()):
            return False
        digest = hashlib.md5(usedforsecurity=False)
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        return bool(base64.b64encode(digest.digest()).decode() == entry.digest)
