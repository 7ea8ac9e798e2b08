"""One `wandb.init()` of a captured script. The methods that stand for the SDK's take the same arguments."""

from __future__ import annotations

import glob as globbing
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trackhub.plugin import Input
from trackhub.sources import File, LeftOut, Params, Stream, Summary
from trackhub_wandb._capture.rows import Rows
from trackhub_wandb._capture.values import Converter
from trackhub_wandb._format.fold import status_of
from trackhub_wandb._format.values import assemble, is_sdks_own

# What the SDK itself puts into a run's folder.
_SDKS_FILES = (
    "config.yaml",
    "requirements.txt",
    "output*.log",
    "wandb-*.json",
    "*diff*.patch",
    "conda-*.yaml",
)
_SDKS_FOLDERS = ("media", "code", "logs")


class Recording:
    def __init__(self, run: Any, stream: Stream, converter: Converter) -> None:
        self.run = run
        self.run_config = run.config
        self.rows = Rows(stream, converter)
        self._stream = stream
        self._converter = converter
        self._config: dict[str, Any] = {}
        self._labels: dict[str, Any] = {"name": run.name, "tags": tuple(run.tags or ()), "note": run.notes}
        self._last_defined: str | None = None
        self._patterns: dict[str, Path] = {}  # given to `save()`, each with the folder that names start at
        self._saved: dict[str, tuple[int, int]] = {}  # the time and size of each file when it was taken

    def begin(self, note: str | None) -> None:
        if self.run.settings.sync_tensorboard:
            self.rows.follow_tensorboard()
        self.config()
        self._stream.describe(note=note or None)

    def define(
        self,
        name: str,
        step_metric: Any = None,
        step_sync: object = None,
        hidden: object = None,
        summary: str | None = None,
        *_: object,
        **__: object,
    ) -> None:
        # A disabled run's `define_metric()` returns a metric that has lost its name.
        axis = getattr(step_metric, "name", step_metric)
        axis = self._last_defined if axis == "dummy" and self.run.disabled else axis
        self.rows.define(name, axis, summary, repeats_axis=step_sync is not False)
        if step_metric is None:
            self._last_defined = name

    def config(self) -> None:
        now = {key: self.run_config[key] for key in self.run_config if key != "_wandb"}
        before, self._config = self._config, now
        changed = {key: value for key, value in now.items() if key not in before or before[key] is not value}
        self._stream.add(Params(changed))

    def relabel(self, *_: object) -> None:
        now = {"name": self.run.name, "tags": tuple(self.run.tags or ()), "note": self.run.notes}
        before, self._labels = self._labels, now
        self._stream.describe(**{key: each for key, each in self._labels.items() if each != before[key]})

    def summary_record(self, summary_record: Any) -> None:
        self.summary({"/".join(item.key): item.value for item in summary_record.update})
        if summary_record.remove:
            self._stream.add(LeftOut("deletions from the summary", len(summary_record.remove)))

    def summary(self, summary: Mapping[str, Any]) -> None:
        numbers, texts, items = self._converter.split(summary, self.rows.last_step)
        self.rows.forget(numbers)
        for item in (Summary(numbers | texts), *(item for _, item in items)):
            self._stream.add(item)

    def model(self, path: Any, name: str | None = None, aliases: Sequence[str] | None = None) -> None:
        self.artifact(path, name, "model", aliases)

    def artifact(
        self,
        artifact_or_path: Any,
        name: str | None = None,
        type: str | None = None,
        aliases: Sequence[str] | str | None = None,
        tags: object = None,
    ) -> None:
        aliases = [
            each for each in ([aliases] if isinstance(aliases, str) else aliases or ()) if each != "latest"
        ]
        artifact = artifact_or_path
        if isinstance(artifact, (str, os.PathLike)):
            if os.path.exists(path := Path(artifact).absolute()):
                self._stream.add(
                    File(name=name or path.name, content=path, type=type or "file", aliases=aliases)
                )
            else:
                self._stream.add(LeftOut("references in artifacts"))
        elif not is_sdks_own(artifact.type):
            entries = artifact.manifest.entries
            members = {path: Path(entry.local_path) for path, entry in entries.items() if entry.local_path}
            if len(members) < len(entries):
                self._stream.add(LeftOut("references in artifacts", len(entries) - len(members)))
            if members:
                facts = {"type": artifact.type, "aliases": aliases, "metadata": artifact.metadata}
                self._stream.add(File(name=artifact.name, content=partial(assemble, members), **facts))

    def use(self, input: Input) -> None:
        self._stream.add(input)

    def save(self, glob_str: Any, base_path: Any = None, policy: object = None, glob: bool = True) -> None:
        if "://" in (given := os.fsdecode(glob_str)):
            self._stream.add(LeftOut("files in cloud storage"))
            return
        path = Path(os.path.abspath(given))
        # As in the SDK, an absolute path keeps the name of its folder.
        base = Path(os.path.abspath(base_path or (path.parent.parent if os.path.isabs(given) else ".")))
        if path.is_relative_to(self.run.dir):
            base = Path(self.run.dir)
        pattern = str(path) if glob else globbing.escape(str(path))
        self._patterns[pattern] = base
        for name, file in _matches(pattern, base):
            self._take(name, file)

    def flush(self) -> None:
        """Like W&B at a run's end, take the saved files as they are now, and what was put into `run.dir`."""
        self.rows.flush()
        folder = Path(self.run.dir)
        found = _matches(f"{globbing.escape(str(folder))}/**", folder) if has_own_folder(self.run) else ()
        files = {
            name: file
            for name, file in found
            if name.partition("/")[0] not in _SDKS_FOLDERS
            and "tfevents" not in name
            and not (file.parent == folder and any(map(file.match, _SDKS_FILES)))
        }
        for pattern, base in self._patterns.items():
            files.update(_matches(pattern, base))
        for name, file in files.items():
            self._take(name, file)

    def finish(self, exit_code: int | None) -> None:
        try:
            self.flush()
        finally:
            self._stream.close(None if exit_code is None else status_of(exit_code))

    def _take(self, name: str, file: Path) -> None:
        stat = file.stat()
        if self._saved.get(name) != (stamp := (stat.st_mtime_ns, stat.st_size)):
            self._saved[name] = stamp
            self._stream.add(File(name=name, content=file, replaces=True))


def has_own_folder(run: Any) -> bool:
    """Whether all that lies in `run.dir` is this run's. A setting can point it at any folder."""
    return Path(run.dir).parent.name.endswith(f"-{run.id}")


def _matches(pattern: str, base: Path) -> Iterator[tuple[str, Path]]:
    for file in map(Path, sorted(globbing.glob(pattern, recursive=True))):
        if file.is_file():
            yield file.relative_to(base).as_posix() if file.is_relative_to(base) else file.name, file
