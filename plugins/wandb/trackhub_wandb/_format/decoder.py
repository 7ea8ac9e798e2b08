"""W&B's records as what a source yields. It knows nothing of where they come from."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from trackhub.plugin import Status, copy
from trackhub.sources import Damage, End, File, Item, LeftOut, Params, Summary, Values
from trackhub_wandb._format.names import is_plain_path
from trackhub_wandb._format.steps import Steps, whole
from trackhub_wandb._format.values import (
    FAULTS,
    INTERNAL,
    STRINGS,
    RichValues,
    drop,
    key_of,
    leaves,
    put,
    value_of,
)

_LEFT_OUT = {"stats": "samples of system metrics", "alert": "alerts", "use_artifact": "uses of artifacts"}
_INTERRUPTED = 255


class Decoder:
    """`steps` must have followed a record before it is decoded. `shift` is added to W&B's own `_step`."""

    def __init__(self, folder: Path, inside: Callable[[Path], bool], steps: Steps, shift: int = 0) -> None:
        self.config: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}
        self._folder = folder
        self._inside = inside
        self._rich = RichValues(folder / "files", inside, folder)
        self._steps = steps
        self._shift = shift
        self._latest: dict[tuple[str, ...], Any] = {}
        self._row = -1
        self._step = 0
        self._started = self._time = 0.0
        self._resumed = False
        self._notes = ""
        self._status: Status = "killed"

    def decode(self, record: Any) -> Iterator[Item]:
        kind = record.WhichOneof("record_type")
        if kind == "history":
            yield from self._history(record.history)
        elif kind == "run":
            self._started = self._started or seconds(record.run.start_time)
            self._time = max(self._time, self._started)
            self._resumed |= bool(record.run.resumed)
            self._notes = record.run.notes or self._notes
            yield from self._update(self.config, record.run.config.update)
        elif kind in ("config", "summary"):
            tree, changes = self.config if kind == "config" else self.summary, getattr(record, kind)
            items = (item for item in changes.update if not getattr(item, "latest_from_history", False))
            yield from self._update(tree, items)
            for item in changes.remove:
                drop(tree, key_of(item))
        elif kind == "artifact":
            yield from self._artifact(record.artifact)
        elif kind == "exit":
            self._exit(record.exit)
        elif kind in _LEFT_OUT:
            yield LeftOut(_LEFT_OUT[kind])

    def finish(self) -> Iterator[Item]:
        """What is final only after the last record."""
        yield Params({key: value for key, value in self.config.items() if key != "_wandb"})
        summary = {}
        for key, value in leaves(self.summary):
            if key[0] in INTERNAL:
                continue
            # W&B repeats each series' last value in the summary.
            if isinstance(value, dict):
                if key not in self._latest:
                    yield from self._rich.convert("/".join(key), value, self._step, self._time)
            elif not (key in self._latest and _same(self._latest[key], value)):
                summary["/".join(key)] = value
        yield Summary(summary)
        if self._notes:
            yield File(name="notes.md", content=self._notes.encode())
        yield End(self._status, self._time or None)

    def _update(self, tree: dict[str, Any], items: Iterable[Any]) -> Iterator[Damage]:
        for item in items:
            try:
                put(tree, key_of(item), value_of(item))
            except FAULTS as error:
                yield Damage(f"{self._folder}: {'/'.join(key_of(item))!r:.200} cannot be read: {error}")

    def _history(self, history: Any) -> Iterator[Item]:
        tree: dict[str, Any] = {}
        yield from self._update(tree, history.item)
        own = whole(tree.get("_step"))
        self._row = (history.step.num if history.HasField("step") else self._row + 1) if own is None else own
        time = tree.get("_timestamp")
        time = time if isinstance(time, (int, float)) and 0 < time < 1e11 else self._time
        self._time = max(self._time, time)
        row = dict(leaves(tree))
        by_name = {"/".join(key): value for key, value in row.items()}
        by_step: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, value in row.items():
            if key[0] in INTERNAL:
                continue
            column = self._steps.column(key)
            step = whole(by_name.get(column)) if column else None
            step = self._row + self._shift if step is None else step
            self._step = max(self._step, step)
            if isinstance(value, str):
                put(self.summary, list(key), value)
                yield LeftOut(STRINGS)
                continue
            # A row replaces the summary's value, but not the minimum or the like that define_metric() asks for.
            drop(self.summary, list(key), keep_dicts=True)
            self._latest[key] = None if isinstance(value, dict) else value
            if isinstance(value, dict):
                yield from self._rich.convert("/".join(key), value, step, time)
            else:
                by_step[step]["/".join(key)] = value
        for step, values in by_step.items():
            yield Values(step, time, values)

    def _exit(self, exit: Any) -> None:
        self._status = "killed" if exit.not_complete else status_of(exit.exit_code)
        # A resumed run's `runtime` includes its earlier parts.
        lasted = getattr(exit, "relative_time_ms", 0) / 1000 or exit.runtime
        if self._started and not self._resumed:
            self._time = max(self._time, self._started + lasted)

    def _artifact(self, artifact: Any) -> Iterator[Item]:
        entries = list(artifact.manifest.contents)
        if artifact.type == "run_table" and len(entries) > 1 and all(map(self._is_here, entries)):
            address = f"wandb-client-artifact://{artifact.client_id}"
            self._rich.in_artifacts |= {f"{address}/{each.path}": Path(each.local_path) for each in entries}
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


def status_of(exit_code: int) -> Status:
    return "killed" if exit_code == _INTERRUPTED else "failed" if exit_code else "finished"


def is_sdks_own(artifact_type: str) -> bool:
    """Among these is a table's artifact, since the table is also in the history."""
    return artifact_type in ("run_table", "job") or artifact_type.startswith("wandb-")


def seconds(timestamp: Any) -> float:
    return float(timestamp.seconds + timestamp.nanos / 1e9)


def _same(first: Any, second: Any) -> bool:
    return bool(first == second or (first != first and second != second))


def assemble(members: dict[str, Path], target: Path) -> None:
    for name, path in members.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy(path, target / name)
