"""One MLflow run of a captured script."""

from __future__ import annotations

import os
import posixpath
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trackhub import Text
from trackhub.sources import File, Item, Stream
from trackhub_mlflow._format import decoder, names
from trackhub_mlflow._format.local_artifacts import content

_LONGEST_TEXT = 100_000


class RunRecording:
    def __init__(self, stream: Stream, run: Any, list_artifacts: Callable[[str], Any] | None) -> None:
        """`list_artifacts` is the client's method. It is given if an earlier script may have logged files here."""
        self.stream = stream
        self._list_artifacts = list_artifacts
        self._tags: dict[str, str] = dict(run.data.tags)
        self._step = 0
        self._model_steps: set[int] = set()
        self._repeats: set[tuple[str, int, int, str]] = set()
        self._folders: dict[str, set[Path]] = {}
        self._cells: tempfile.TemporaryDirectory[str] | None = None
        if run.data.params:
            stream.add(decoder.params(run.data.params))
        if note := self._tags.get(names.NOTE):
            stream.describe(note=note)

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            self.stream.add(item)

    def log(self, values: Mapping[str, Any], step: int | None, milliseconds: int | None) -> None:
        step = int(step or 0)
        if step > self._step:
            self._step = step
        numbers = {name: value if type(value) is float else _number(value) for name, value in values.items()}
        self.stream.log(numbers, step, milliseconds / 1000 if milliseconds else None)

    def log_points(self, points: Sequence[Any]) -> None:
        # Filter only a model's own batch: MLflow's system metrics thread can log between the read and the resend.
        if not points or getattr(points[0], "model_id", None):
            # MLflow sends a point once for each model that it is linked to.
            points = list(
                {key: each for each in points if (key := _identity(each)) not in self._repeats}.values()
            )
            self._repeats, self._model_steps = set(), set()
        at, row = (0, 0), dict[str, Any]()
        for point in points:
            place = point.step, point.timestamp
            if row and (place != at or point.key in row):
                self.log(row, *at)
                row = {}
            at, row[point.key] = place, point.value
        if row:
            self.log(row, *at)

    def expect_repeats(self, steps: set[int]) -> None:
        """Note a model's steps. `log_model()` reads the run's points there, and resends them to link them to it."""
        self._model_steps = steps

    def note_history(self, history: Iterable[Any]) -> None:
        if steps := self._model_steps:
            self._repeats.update(_identity(each) for each in history if each.step in steps)

    def set_tags(self, changes: Mapping[str, str | None]) -> None:
        before = self._tags
        after = self._tags = {key: value for key, value in {**before, **changes}.items() if value is not None}
        changed = {key: after.get(key, "") for key in changes if after.get(key) != before.get(key)}
        name, note = changed.get(names.NAME), changed.get(names.NOTE)
        tags = decoder.labels(after) if decoder.labels(changed) else None
        if name or note is not None or tags is not None:
            self.stream.describe(name=name or None, tags=tags, note=note)

    def end(self, status: str) -> None:
        # Ignore MLflow's exit hook, which calls every run finished. trackhub uses the script's own status.
        main = threading.main_thread()
        is_exit_hook = threading.current_thread() is main and not main.is_alive()
        if status == "FINISHED" and not is_exit_hook:
            self.stream.close()
        elif status == "FAILED":
            # MLflow also reports FAILED for Ctrl-C and sys.exit(0), so let the current exception decide.
            self.stream.close(None if sys.exc_info()[1] else "failed")
        elif status == "KILLED":
            self.stream.close("killed")

    def add_file(self, local_path: str, folder: str | None) -> None:
        path = Path(os.path.abspath(local_path))
        name = _joined(folder, path.name)
        if path.is_dir():
            self.add_contents(str(path), name)
        elif folder == "images" and decoder.IMAGE.fullmatch(path.name):
            self.add(decoder.image(path.name, lambda: path))
        elif name.startswith(decoder.CELLS):
            self._keep_cell(path, name)
        else:
            self.stream.add(File(name=name, content=path, replaces=True))
            self._show(path, name)

    def add_contents(self, local_dir: str, folder: str | None) -> None:
        path, name = Path(os.path.abspath(local_dir)), _joined(folder)
        inner = sorted(path.iterdir())
        if (path / "MLmodel").is_file():
            self.stream.add(File(name=name or "model", content=path, type="model"))
            return
        if name:
            self._add_folder(path, name)
        else:
            for each in inner:
                if (each / "MLmodel").is_file():
                    self.stream.add(File(name=each.name, content=each, type="model"))
                elif each.is_dir():
                    self._add_folder(each, each.name)
                else:
                    self.stream.add(File(name=each.name, content=each, replaces=True))
        shown = [each for each in inner if each.suffix.lower() in decoder.SHOWN and each.is_file()]
        for each in shown if len(shown) <= decoder.MOST_SHOWN else ():
            self._show(each, _joined(name, each.name))

    def _add_folder(self, path: Path, name: str) -> None:
        """Log a folder. MLflow merges folders, so it replaces the older version only if it has all of its files."""
        files = {each.relative_to(path) for each in path.rglob("*")}
        replaces = False
        try:
            if name not in self._folders:
                self._folders[name] = {each.relative_to(name) for each in self._stored_files(name)}
            if replaces := files >= self._folders[name]:
                self._folders[name] = files
        finally:  # If the store cannot be listed, both versions stay.
            self.stream.add(File(name=name, content=path, replaces=replaces))

    def _stored_files(self, folder: str) -> Iterator[Path]:
        for each in self._list_artifacts(folder) if self._list_artifacts else ():
            yield from self._stored_files(each.path) if each.is_dir else [Path(each.path)]

    def add_text(self, text: str, artifact_file: str) -> None:
        stem, suffix = posixpath.splitext(_joined(artifact_file))
        if suffix in ("", ".txt", ".md", ".log") and len(text) <= _LONGEST_TEXT:
            self.stream.log({stem: Text(text)}, self._step)

    def _show(self, path: Path, name: str) -> None:
        """Also log a picture, clip or table as a rich value, since most trackers would not show the file."""
        if path.suffix.lower() in decoder.SHOWN:
            self.add(decoder.shown(name, lambda: content(path), self._step, time.time()))
        elif path.suffix == ".json" and _is_table(path):
            self.add(decoder.table(name, content(path), self._read_cell, self._step, time.time()))

    def _keep_cell(self, path: Path, name: str) -> None:
        """Keep a copy of a table's image. MLflow sends it once, before the table, which is resent as it grows."""
        if path.suffix == ".png":
            self._cells = self._cells or tempfile.TemporaryDirectory(prefix="trackhub-")
            shutil.copyfile(path, Path(self._cells.name, path.name))

    def _read_cell(self, name: str) -> bytes:
        if self._cells is None:
            raise FileNotFoundError(name)
        return content(Path(self._cells.name, posixpath.basename(name)))


def _identity(point: Any) -> tuple[str, int, int, str]:
    # The value is compared as text, since NaN != NaN.
    return point.key, point.step, point.timestamp, str(point.value)


def _is_table(path: Path) -> bool:
    """Whether `log_table()` wrote this file. It uses pandas, whose compact JSON differs from `log_dict()`'s."""
    with path.open("rb") as file:
        return file.read(12) == b'{"columns":[' and path.stat().st_size <= decoder.MOST_BYTES


def _joined(*parts: str | None) -> str:
    path = posixpath.normpath("/".join(str(part) for part in parts if part)).strip("/")
    return "" if path == "." else path


def _number(value: Any) -> Any:
    """Return the number in a string or a one-element array, both of which MLflow accepts as a metric."""
    if isinstance(value, str):
        return float(value)
    return value.item() if hasattr(value, "item") else value
