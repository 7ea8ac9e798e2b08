"""One run's folder, kept in step with its ledger."""

from __future__ import annotations

import contextlib
import copy
import math
import time as clock
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from trackhub.plugin import (
    Artifact,
    Attempts,
    Input,
    Media,
    Row,
    RunInfo,
    TrackerRun,
    error_message,
    flatten,
    rank_version,
    write_atomically,
)
from trackhub_dvclive._format.params import read_params
from trackhub_dvclive._store import about, dvcyaml, former, ledger, repository
from trackhub_dvclive._store.artifacts import ArtifactWriter, warn_if_renamed
from trackhub_dvclive._store.axes import AxisPlots
from trackhub_dvclive._store.git import RepositoryError
from trackhub_dvclive._store.ledger import Ledger, Version
from trackhub_dvclive._store.media import MediaWriter, render
from trackhub_dvclive._store.overview import Overview
from trackhub_dvclive._store.series import SeriesWriter, summary_key
from trackhub_dvclive._store.workspace import Mode, Workspace

if TYPE_CHECKING:
    from trackhub_dvclive._store.live import ManagedLive
    from trackhub_dvclive._store.studio import Studio

# Rewriting dvc.yaml takes time for each artifact in it, so with many of them it is done more rarely.
_MANY_ARTIFACTS, _PAUSE_PER_ARTIFACT_SECONDS = 20, 0.1
_LARGE_BYTES = 20_000_000


class LiveFolder:
    def __init__(self, workspace: Workspace, run: TrackerRun) -> None:
        self._workspace = workspace
        self._shown: dict[str, str] = {}
        self._run = run
        self._live: ManagedLive | None = None
        self.studio: Studio | None = None
        self._is_closed = False
        self._declared_at = -math.inf
        with workspace.lock():
            self.path, mode = workspace.settle(run)
            self.is_new = ledger.holder(self.path) != run.id
            self._ledger = _take_over(self.path, run, mode) if self.is_new else Ledger.load(self.path)
            self._ledger.commit()
            self._ledger.sweep()
            self._contents = self._ledger.contents
            self._overview = Overview(self.path)
            self._series = SeriesWriter(self._ledger)
            former.defuse_headers(self._ledger)
            self._media = MediaWriter(self._ledger)
            self._axis_plots = AxisPlots(self._ledger)
            # An edit is no attempt at training, so the one before it stays the newest.
            is_edit = run.edit_only and not self.is_new
            if run.started > self._contents["attempt"] and not is_edit:
                note = None if self.is_new else self._contents["run"].get("note")
                self._contents["run"] = _description(run, note)
            notes = self._contents.copy() if is_edit else self._contents
            self._attempts = Attempts(run, cast(dict[str, Any], notes))
            self._artifacts = ArtifactWriter(self._ledger, in_repository=workspace.root is not None)
            self.flush()

    def native(self) -> ManagedLive:
        from trackhub_dvclive._store.live import ManagedLive

        self._live = self._live or ManagedLive(self.path, self._run, self._overview)
        return self._live

    def add_params(self, params: Mapping[str, Any]) -> None:
        old = flatten(self._contents["params"])
        for key, value in flatten(params).items():
            # Compared as text, since NaN differs from itself.
            if key in old and repr(old[key]) != repr(value):
                seen = self._contents["changed_params"].setdefault(key, [old[key]])
                if repr(value) not in map(repr, seen):
                    seen.append(value)
        self._contents["params"] = self._attempts.merge(self._contents["params"], copy.deepcopy(dict(params)))

    def add_rows(self, rows: Sequence[Row]) -> None:
        self._series.add(rows, self._attempts)
        if self._series.is_full:
            self.flush()

    def add_summary(self, summary: Mapping[str, float | str]) -> None:
        self._contents["summary"] = self._attempts.merge(self._contents["summary"], summary)

    def add_media(self, media: Media) -> None:
        if self._attempts.is_rewound(media.step):
            return
        is_held = self._media.holds(media)
        if is_held and self._was_trimmed(media):
            return
        if files := render(media.value):
            # Only the lock is needed to choose a place. The ledger is checked before anything is written.
            with self._workspace.lock():
                if (
                    stem := self._media.gap_for(media, files)
                    if is_held
                    else self._media.new_stem(self._run, media)
                ):
                    self._media.add(media, files, stem)
            if self._media.is_full:
                self.flush()

    def add_axes(self, axes: Mapping[str, str]) -> None:
        self._contents["axes"] = self._attempts.merge(self._contents.get("axes", {}), axes)

    def add_table(self, path: Path) -> None:
        with self._writing():
            # The ledger names a file before it exists, so that a crash leaves none that it does not know.
            self._contents["tables"] = sorted({*self._contents.get("tables", ()), f"tables/{path.name}"})
            self._ledger.commit()
            (self.path / "tables").mkdir(exist_ok=True)
            write_atomically(self.path / "tables" / path.name, path.read_bytes())

    def add_artifact(self, artifact: Artifact) -> None:
        """Runs in a thread beside the other hooks, and holds their lock only to rename files and commit."""
        with self._writing():
            earlier = self._artifacts.versions(artifact)
        if version := next((each for each in earlier if former.is_same(each, artifact)), None):
            if not self._artifacts.is_intact(version, artifact):
                with self._placing(artifact):
                    self._artifacts.restore(version)
            return
        rank = rank_version(artifact, [(former.order(each, artifact), each["aliases"]) for each in earlier])
        if rank.is_newest or (rank.aliases and not artifact.slot):
            with self._placing(artifact):
                version = self._artifacts.write(artifact, rank)
                warn_if_renamed(self._run, version)
        # Most files are cached together when the attempt ends, since DVC's cache keeps every version and each call
        # reads every .dvc file. But `finish()` waits for an upload however long it takes, so slow caching belongs
        # here: a large file's first version, and everything at the last checkpoint, which announces the end.
        if artifact.slot == "last":
            self.cache_artifacts()
        elif version and not earlier and artifact.slot != "best" and _size(artifact.path) >= _LARGE_BYTES:
            self.cache_artifacts(only=version)

    def add_console(self, text: str, since: float) -> None:
        with self._writing():
            about.write(self._ledger, self._run, about.TEXTS.for_console(self._run, text, since))

    def add_input(self, input: Input) -> None:
        entry = {"name": input.name, "type": input.type, "uri": input.uri, "digest": input.digest}
        with self._writing():
            held = self._contents.get("inputs", [])
            if not any((each["name"], each["digest"]) == (input.name, input.digest) for each in held):
                self._contents["inputs"] = [*held, entry]

    def add_error(self, traceback: str) -> None:
        with self._writing():
            if not self._attempts.is_late:
                self._contents["run"]["error"] = about.column(error_message(traceback).partition("\n")[0])
            elif self._contents["run"].get("status") == "finished":
                return
            about.write(self._ledger, self._run, about.TEXTS.for_error(traceback))

    def add_provenance(self, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
        with self._writing():
            if self._attempts.is_late and about.TEXTS.packages in self._contents.get("about", ()):
                return
            if dirty is not None and not self._attempts.is_late:
                self._contents["run"]["dirty"] = dirty
            about.write(self._ledger, self._run, about.TEXTS.for_provenance(packages, diff))

    def edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        with self._writing():
            # Before the commit, after which this edit counts as made.
            if about.edit(self._contents, self._run, name, tags, note) and note is not None:
                about.store(self.path, about.note_file(note))
            self.flush()

    def rewind(self, step: int, time: float, checkpoints: Sequence[tuple[str, str]]) -> None:
        if checkpoints:
            # Deferred, since one of these checkpoints may still be being copied.
            work = {"checkpoints": checkpoints, "before": self._run.started}
            self._run.defer("the removal of rewound checkpoints", work)
        with self._writing():
            self.flush()
            if (logged_before := self._attempts.rewind(step, time)) is not None:
                self._series.trim(step, logged_before if self._attempts.is_late else math.inf)
                self._media.trim(step, logged_before)
                self.flush(prune=True)

    def remove_checkpoints(self, checkpoints: list[list[str]], before: float) -> None:
        """Empty these slots, unless an attempt that started at `before` or later has filled them."""
        with self._workspace.cache_lock(), self._writing():
            versions = (each for each in self._ledger.artifacts if each["order"][0] < before)
            self._artifacts.remove([each for each in versions if [each["name"], each["slot"]] in checkpoints])
            self.flush(prune=True)

    def end(self, status: str) -> None:
        with self._writing():
            if not self._attempts.is_late:
                self._contents["run"]["status"] = status
                if status == "finished":
                    about.write(self._ledger, self._run, about.TEXTS.for_error(""))
            self.flush(prune=True)

    def cache_artifacts(self, only: Version | None = None) -> None:
        if self._workspace.root is None:
            return
        with self._workspace.cache_lock():
            versions = [only] if only else self._ledger.artifacts
            versions = [
                each for each in versions if not each["cached"] and (self.path / each["path"]).exists()
            ]
            if versions and self._cache(
                [self.path / each["path"] for each in versions], self.path / "artifacts"
            ):
                with self._writing():
                    self._artifacts.note_cached(versions, True)

    def cache_images(self, *, wanted: bool) -> None:
        if wanted or ledger.has_cached_images(self.path):
            with self._workspace.cache_lock():
                if (images := self.path / ledger.IMAGES).is_dir():
                    self._cache([images], images)
                else:
                    ledger.remove(self.path, f"{ledger.IMAGES}.dvc")

    def close(self) -> None:
        """Make an upload that is still under way fail, so that the next instance repeats it."""
        with self._workspace.one_thread:
            self._is_closed = True

    def flush(self, *, prune: bool = False) -> None:
        contents = self._contents
        with self._writing():
            points = self._series.write(self._run)
            pictures = self._media.write()
            self._axis_plots.write(everything=prune)
            if self._live:
                contents["plots"].update(self._live.take_plots())
                contents["native"] = sorted({*contents["native"], *self._live.take_files()})
            self._ledger.commit(compact=prune)

            if self._has_changed("params", contents["params"]) and contents["params"]:
                self._overview.add_params(contents["params"])
            if self._has_changed(
                "run", [contents["run"], contents["changed_params"], contents.get("inputs")]
            ):
                self._overview.describe(contents)
            summary = self._overview.run_summary = _summary(contents)
            native = self._live.summary if self._live else {}
            if self._has_changed("summary", [native, summary]):
                self._overview.write_summary(native)
            self._declare(prune=prune)
        if self.studio and self._has_changed("studio", contents):
            self.studio.send(contents["params"], summary, points, pictures)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._workspace.lock():
            if self._is_closed:
                raise RuntimeError(f"{self.path} was closed.")
            self._ledger.check()
            yield

    @contextlib.contextmanager
    def _placing(self, artifact: Artifact) -> Iterator[None]:
        with self._artifacts.drafted(artifact), self._workspace.cache_lock(), self._writing():
            yield

    def _was_trimmed(self, media: Media) -> bool:
        return any(
            started == self._run.started and media.time < time and media.step > step
            for started, time, step in self._contents["rewinds"]
        )

    def _has_changed(self, what: str, value: object) -> bool:
        before, self._shown[what] = self._shown.get(what), repr(value)
        return before != self._shown[what]

    def _declare(self, *, prune: bool) -> None:
        file, count = self._workspace.dvcyaml_of(self.path), len(self._ledger.keys)
        pause = count * _PAUSE_PER_ARTIFACT_SECONDS if count > _MANY_ARTIFACTS and not prune else 0
        if file is None or clock.monotonic() < self._declared_at + pause:
            return
        folders: dict[str, dict[str, Any] | None] = {"plots/metrics": {"x": "step"}, "plots/images": None}
        plots = {path: definition for path, definition in folders.items() if (self.path / path).is_dir()}
        entries = dvcyaml.Entries(
            params=[name for name in ("params.yaml", "run.yaml") if (self.path / name).exists()],
            metrics=["metrics.json"],
            plots={**plots, **self._contents["plots"]},
            artifacts=self._artifacts.definitions(),
        )
        self._declared_at = clock.monotonic()
        if self._has_changed("dvc.yaml", entries) or prune:
            try:
                dvcyaml.declare(file, self.path, entries, prune=prune)
            except dvcyaml.UnreadableError as error:
                self._run.warn(f"{file} was left as it is, and does not list this run: {error}")

    def _cache(self, paths: list[Path], place: Path) -> bool:
        try:
            if self._workspace.root:
                repository.cache(self._workspace.root, paths)
        except RepositoryError as error:
            self._run.warn(f"The files are in {place}, but DVC did not cache them: {error}")
            return False
        return True


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _take_over(folder: Path, run: RunInfo, mode: Mode) -> Ledger:
    folder.mkdir(parents=True, exist_ok=True)
    earlier, files = ledger.read(folder), ledger.run_files(folder)
    new = Ledger(folder, ledger.empty(run.id, run.parent.id if run.parent else None))
    if mode != "continue":
        files += [version["path"] for version in earlier["artifacts"]] if earlier else []
        new.contents["loose"] = [file for file in files if file != ledger.FILE]
    elif earlier:
        # The texts describe the earlier run alone.
        texts = list(earlier.pop("about", ()))
        new = Ledger(folder, {**earlier, "id": run.id, "attempt": 0.0, "loose": [*earlier["loose"], *texts]})
    else:
        SeriesWriter(new).adopt(files)
        new.contents["native"] = files
        new.contents["params"] = read_params(folder / "params.yaml")
    return new


def _description(run: RunInfo, note: str | None) -> dict[str, Any]:
    description = {
        "id": run.id,
        "project": run.project,
        "name": run.name,
        "group": run.group,
        "tags": list(run.tags),
        "note": note,
        "parent": run.parent.id if run.parent else None,
        "status": "running",
        "environment": dict(run.environment),
    }
    return {key: value for key, value in description.items() if value}


def _summary(contents: ledger.Contents) -> dict[str, Any]:
    """Lay out metrics.json as DVCLive does: the latest values, nested at each "/", and the step."""
    series = contents["series"]
    latest = {each["stored"]: each["latest"] for each in series.values() if each["latest"]}
    flat = {name: value for name, (_, value) in latest.items()}
    for name, value in contents["summary"].items():
        flat[summary_key(contents, name)] = value
    if latest:
        flat["step"] = max(step for step, _ in latest.values())

    summary: dict[str, Any] = {}
    for name, value in flat.items():
        *groups, key = name.split("/")
        place = summary
        for depth, group in enumerate(groups):
            if "/".join(groups[: depth + 1]) in flat:
                # "time" is a number, so "time/load" cannot go inside it.
                key = "/".join([*groups[depth:], key])
                break
            place = place.setdefault(group, {})
        place[key] = str(value) if isinstance(value, float) and not math.isfinite(value) else value
    return summary
